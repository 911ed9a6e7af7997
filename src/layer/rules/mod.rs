//! Which limit applies to a request.

pub(super) mod routes;
