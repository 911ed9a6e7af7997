//! Refusals for gRPC clients, which would take a bare 429 for `UNAVAILABLE`.
//!
//! Each is a "trailers-only" response: status 200, the gRPC status in the headers, and no body.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::problem::{explain, explain_refusal};
use super::text::{Text, whole_millis};
use crate::{Decision, Error};

const INVALID_ARGUMENT: u16 = 3;
const RESOURCE_EXHAUSTED: u16 = 8;
const INTERNAL: u16 = 13;
const UNAVAILABLE: u16 = 14;

const PUSHBACK: &str = "grpc-retry-pushback-ms";
const NOT_PLAIN: &AsciiSet = &CONTROLS.add(b'%');

/// A gRPC or gRPC-Web call, by the content type to answer it with.
pub(crate) struct Call(&'static str);

impl Call {
    pub(crate) fn of(request: &Parts) -> Option<Self> {
        const TYPES: [&str; 3] =
            ["application/grpc", "application/grpc-web", "application/grpc-web-text"];
        // Only a POST can be a call. Anything else must not win a 200 by naming a content type.
        if request.method != Method::POST {
            return None;
        }
        let content_type = request.headers.get(CONTENT_TYPE)?.as_bytes();
        let family = content_type.split(|byte| b"+;".contains(byte)).next()?.trim_ascii();
        TYPES.into_iter().find(|known| family.eq_ignore_ascii_case(known.as_bytes())).map(Self)
    }

    pub(crate) fn over_limit(&self, decision: &Decision) -> Response<Bytes> {
        let mut message = Text::new();
        explain_refusal(decision, &mut message);
        // A negative pushback tells the client not to retry.
        let millis = whole_millis(decision.wait).try_into().unwrap_or(i32::MAX);
        let pushback = if decision.never_fits() { -1 } else { millis };
        let mut response = self.status(RESOURCE_EXHAUSTED, message.as_bytes());
        response.headers_mut().insert(PUSHBACK, pushback.into());
        response
    }

    pub(crate) fn failed(&self, error: &Error) -> Response<Bytes> {
        let (status, message) = explain(error);
        let code = match status {
            StatusCode::BAD_REQUEST => INVALID_ARGUMENT,
            StatusCode::TOO_MANY_REQUESTS => RESOURCE_EXHAUSTED,
            StatusCode::SERVICE_UNAVAILABLE => UNAVAILABLE,
            _ => INTERNAL,
        };
        let mut response = self.status(code, message.as_bytes());
        if let Some(wait) = error.retry_after() {
            response.headers_mut().insert(PUSHBACK, (wait.as_millis() as u64).into());
        }
        response
    }

    fn status(&self, code: u16, message: &[u8]) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(self.0));
        headers.insert("grpc-status", code.into());
        if let Ok(message) = percent_encode(message, NOT_PLAIN).to_string().try_into() {
            headers.insert("grpc-message", message);
        }
        response
    }
}
