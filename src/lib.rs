//! Tower middleware that limits requests with an exact sliding window.
//!
//! Start with the example below, and then the [`guide`]. [The guarantee](guide::guarantee) says what
//! "exact" means.
//!
//! ```no_run
//! use std::net::SocketAddr;
//!
//! use axum::{Router, routing::get};
//! use tower_sliding_window::{Quota, SlidingWindowLayer, key};
//!
//! # #[tokio::main]
//! # async fn main() -> std::io::Result<()> {
//! let app = Router::new()
//!     .route("/", get("Hello!"))
//!     .layer(SlidingWindowLayer::new(Quota::per_minute(100), key::ClientIp::new()));
//!
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
//! axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
//! # }
//! ```
//!
//! # Tasks
//!
//! | To | Start at |
//! |---|---|
//! | [protect an API](guide::api) | [`SlidingWindowLayer`], [`key`] |
//! | [stop password guessing](guide::logins) | [`SlidingWindowLayer::refund_if`], [`Quota::ban`] |
//! | [sell plans](guide::plans) | [`SlidingWindowLayer::quota_fn`], [`Ask::usage`] |
//! | [limit LLM tokens](guide::llm) | [`SlidingWindowLayer::and`], [`Meter`], [`Quota::in_flight`] |
//! | [pace outgoing calls](guide::outgoing) | [`SlidingWindowLayer::max_wait`], [`Limiter::acquire`] |
//! | [run several replicas](guide::redis) | `RedisStore` |
//! | [deploy](guide::deploys) | `RedisStore::flush` |
//! | [take limits from a file](guide::rules) | `Rules` |
//!
//! # Three levels
//!
//! | Level | Start at | Job |
//! |---|---|---|
//! | HTTP | [`SlidingWindowLayer`], [`key`] | takes a key from each request, and answers 429 |
//! | Limiter | [`Limiter`], [`Quota`] | a named quota, also for work that is not HTTP |
//! | Store | [`MemoryStore`], `RedisStore`, [`store`] | keeps each key's log, and applies the rule |
//!
//! # Features
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` (default) | the peer's address from axum's connect info, and `key::MatchedRoute` |
//! | `cookie` (default) | `key::Cookie` |
//! | `tonic` | the peer's address from tonic, and wrapping a single gRPC service |
//! | `redis` | `RedisStore`, for Redis 7.0 or later and Valkey |
//! | `redis-tls` | `rediss://` URLs, through rustls |
//! | `serde` (default) | `Rules` for limits from a file, and `Serialize` and `Deserialize` for [`Quota`] |
//! | `metrics` | metrics for a dashboard, through version 0.25 of the `metrics` crate |
#![cfg_attr(docsrs, feature(doc_cfg))]

mod decision;
mod description;
mod error;
mod few;
pub mod guide;
mod heap;
mod keys;
mod layer;
mod limiter;
mod log;
mod quota;
pub mod store;
mod sync;
mod telemetry;
mod usage;

pub use decision::Decision;
pub use error::{Error, ErrorKind};
#[doc(no_inline)]
pub use ipnet::IpNet;
pub use keys::Key;
pub use layer::key::{self, KeyExtractor};
pub use layer::{
    Decisions, Headers, Limit, Meter, ResponseBody, ResponseFuture, SlidingWindow,
    SlidingWindowLayer,
};
#[cfg(feature = "serde")]
pub use layer::{Plan, Rules};
pub use limiter::{Ask, Charge, Limiter};
pub use quota::Quota;
pub use store::Store;
pub use store::memory::MemoryStore;
#[cfg(feature = "redis")]
pub use store::redis::{Credentials, OnFailure, RedisStore};
pub use usage::{Usage, WindowUsage};
