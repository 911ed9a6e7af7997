//! `RedisStore` against real servers, which each test starts on free loopback ports and stops.
//!
//! They run `redis-server` from the `PATH`, or the program that `REDIS_SERVER` names.

mod cluster;
mod connecting;
mod exactness;
mod format;
mod load;
mod outages;
mod sentinel;
mod servers;
#[path = "../support/mod.rs"]
mod support;
