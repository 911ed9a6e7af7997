//! The real outcome of a response whose HTTP status is always 200, as in gRPC.

use http::{Response, StatusCode, response};

use super::rpc::GRPC_STATUS;

/// The status that one of the layer's own answers stands for.
#[derive(Clone, Copy)]
struct Refused(StatusCode);

/// Lets outer layers recognise a refusal that has a success status, because of its protocol or a
/// hook.
#[inline]
pub(crate) fn mark_refusal<B>(response: &mut Response<B>, status: StatusCode) {
    if response.status() < StatusCode::BAD_REQUEST {
        response.extensions_mut().insert(Refused(status));
    }
}

/// The status that the response would have had in plain HTTP.
pub(crate) fn true_status(response: &response::Parts) -> StatusCode {
    if let Some(&Refused(status)) = response.extensions.get() {
        return status;
    }
    let code = response.headers.get(GRPC_STATUS).filter(|_| response.status == StatusCode::OK);
    // The mapping is that of `google.rpc.Code`.
    let status = match code.map(|code| code.as_bytes().trim_ascii()) {
        None | Some(b"0") => return response.status,
        Some(b"3" | b"9" | b"11") => 400,
        Some(b"16") => 401,
        Some(b"7") => 403,
        Some(b"5") => 404,
        Some(b"6" | b"10") => 409,
        Some(b"8") => 429,
        Some(b"1") => 499,
        Some(b"12") => 501,
        Some(b"14") => 503,
        Some(b"4") => 504,
        Some(_) => 500,
    };
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}
