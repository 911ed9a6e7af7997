mod body;
mod builder;
mod future;
mod grpc;
mod headers;
pub mod key;
mod policy;
mod refusal;
mod routes;
mod service;
mod text;

pub use body::ResponseBody;
pub use builder::{Limit, SlidingWindowLayer};
pub use future::ResponseFuture;
pub use headers::Headers;
pub use service::SlidingWindow;
