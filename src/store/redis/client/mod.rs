//! A call goes through the `router` to a `server`, waits in its `queue`, and runs in a `batch`.

mod batch;
mod breaker;
mod connection;
mod queue;
mod router;
mod server;
mod stagger;

pub(super) use self::router::Router;
