mod body;
mod builder;
mod future;
pub mod key;
mod policy;
mod respond;
mod rules;
mod service;

pub use body::ResponseBody;
pub use builder::{Limit, SlidingWindowLayer};
pub use future::ResponseFuture;
pub use respond::headers::Headers;
pub use service::SlidingWindow;
