//! What the layer writes: rate limit headers, and its own answers to HTTP and gRPC clients.

pub(super) mod grpc;
pub(super) mod headers;
pub(super) mod problem;
pub(super) mod report;
mod text;
