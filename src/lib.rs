//! Tower middleware that limits requests with an exact sliding window.
//!
//! No interval of one window's length ever holds more than the limit, and the wait that a refusal
//! names is exact.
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
//! # Three levels
//!
//! | Level | Start at | Job |
//! |---|---|---|
//! | HTTP | [`SlidingWindowLayer`], [`key`] | takes a key from each request, and answers 429 |
//! | Limiter | [`Limiter`], [`Quota`] | a named quota, also for work that is not HTTP |
//! | Store | [`MemoryStore`], `RedisStore`, [`store`] | keeps each key's log, and applies the rule |
//!
//! | To | See |
//! |---|---|
//! | charge several limits, all or none | [`SlidingWindowLayer::and`], [`Limiter::charge_all`] |
//! | charge a cost that is known afterwards | [`Meter`], [`Charge::settle`] |
//! | limit open streams | [`Quota::in_flight`] |
//! | ban a key | [`Quota::ban`], [`Limiter::ban`] |
//! | change limits without a deploy | `Rules`, `SlidingWindowLayer::from_rules` |
//! | wait for room | [`SlidingWindowLayer::max_wait`], [`Limiter::acquire`] |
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
//! | `metrics` | metrics for a dashboard, through the `metrics` crate |
//!
//! The `docs` folder of the source has recipes, and pages on proxies, responses and running Redis.
#![cfg_attr(docsrs, feature(doc_cfg))]

mod decision;
mod description;
mod error;
mod few;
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
pub use keys::Key;
#[doc(no_inline)]
pub use layer::key::IpNet;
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

/// Makes each Rust snippet of the manual a doctest.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    mod readme {}
    #[doc = include_str!("../docs/recipes.md")]
    mod recipes {}
    #[doc = include_str!("../docs/groups.md")]
    mod groups {}
    #[cfg(feature = "serde")]
    #[doc = include_str!("../docs/rules.md")]
    mod rules {}
    #[doc = include_str!("../docs/keys.md")]
    mod keys {}
    #[doc = include_str!("../docs/responses.md")]
    mod responses {}
    #[doc = include_str!("../docs/monitoring.md")]
    mod monitoring {}
    #[doc = include_str!("../docs/memory.md")]
    mod memory {}
    #[doc = include_str!("../docs/from-tower-governor.md")]
    mod from_tower_governor {}
    #[cfg(feature = "redis")]
    #[doc = include_str!("../docs/redis.md")]
    mod redis {}
}
