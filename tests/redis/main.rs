//! `RedisStore` against real servers, which each test starts on free loopback ports and stops.
//!
//! They run `redis-server` from the `PATH`, or the program that `REDIS_SERVER` names.

mod bans;
mod cluster;
mod connecting;
#[cfg(feature = "metrics")]
mod counters;
mod eviction;
mod exactness;
mod exit;
mod format;
mod groups;
mod hosted;
mod load;
mod long_logs;
mod migration;
mod moving_slots;
mod outages;
mod overload;
mod prefetch;
mod prefetch_model;
mod refunds;
mod relay;
#[cfg(feature = "serde")]
mod rules;
mod sentinel;
mod servers;
mod settling;
mod sharing;
mod slots;
#[path = "../support/mod.rs"]
mod support;
#[cfg(feature = "redis-tls")]
mod tls;
mod urls;
mod verify;
mod waiting;
