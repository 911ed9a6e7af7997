//! What the layer writes: rate limit headers, and its own answers to HTTP and RPC clients.

pub(super) mod caching;
pub(super) mod headers;
pub(super) mod outcome;
pub(super) mod problem;
pub(super) mod report;
pub(super) mod rpc;
mod text;
