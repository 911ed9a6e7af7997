//! An exact sliding window.

mod decision;
mod error;
mod limiter;
mod quota;
pub mod store;
mod telemetry;

pub use decision::{Decision, Usage};
pub use error::{Error, ErrorKind};
pub use limiter::{Charge, Limiter};
pub use quota::Quota;
pub use store::Store;
pub use store::key::Key;
pub use store::memory::MemoryStore;
