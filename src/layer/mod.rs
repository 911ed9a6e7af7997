//! The HTTP middleware.
//!
//! The `builder` collects one `member` for each joined layer or rule, and turns them into a `policy`.
//! For each request, the `service` has the `selector` put the limits that apply into a group, which
//! the limiter decides. The policy then refuses the request, or passes it on with what is left to do
//! (`after_response`): headers, and for an `admission` also refunds and settling. The `future` and the
//! `body` carry that out.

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
