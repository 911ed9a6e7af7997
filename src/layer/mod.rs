mod admission;
mod after_response;
mod body;
mod builder;
mod decisions;
mod definition;
mod future;
mod hooks;
pub mod key;
mod member;
mod meter;
mod policy;
#[cfg(feature = "serde")]
mod reload;
mod respond;
mod routes;
#[cfg(feature = "serde")]
mod rules;
mod selector;
mod service;
mod single_limit;
mod upload;

pub use body::ResponseBody;
pub use builder::{Limit, SlidingWindowLayer};
pub use decisions::Decisions;
pub use future::ResponseFuture;
pub use meter::Meter;
pub use respond::headers::Headers;
#[cfg(feature = "serde")]
pub use rules::{Plan, Rules};
pub use service::SlidingWindow;
