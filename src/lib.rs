//! An exact sliding window.

mod decision;
mod error;
mod layer;
mod limiter;
mod quota;
pub mod store;
mod telemetry;

pub use decision::{Decision, Usage};
pub use error::{Error, ErrorKind};
pub use layer::key::{self, KeyExtractor};
pub use layer::{Headers, Limit, ResponseBody, ResponseFuture, SlidingWindow, SlidingWindowLayer};
pub use limiter::{Charge, Limiter};
pub use quota::Quota;
pub use store::Store;
pub use store::key::Key;
pub use store::memory::MemoryStore;
#[cfg(feature = "redis")]
pub use store::redis::{OnFailure, RedisStore};
