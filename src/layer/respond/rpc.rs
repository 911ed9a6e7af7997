//! Refusals for gRPC and Connect clients, which would take a bare 429 for `UNAVAILABLE`.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::problem::{explain, explain_refusal};
use super::text::{Text, whole_millis};
use crate::{Decision, Error};

pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
const CONNECT_VERSION: HeaderName = HeaderName::from_static("connect-protocol-version");
const PUSHBACK: &str = "grpc-retry-pushback-ms";
const NOT_PLAIN: &AsciiSet = &CONTROLS.add(b'%');
/// Marks the last message of a Connect stream.
const END_STREAM: u8 = 2;

/// A call's protocol, with the content type to answer it with.
pub(crate) enum Call {
    /// Also gRPC-Web. The answer has status 200, the gRPC status in its headers, and no body.
    Grpc(HeaderValue),
    /// The answer has the usual HTTP status, and a JSON error.
    ConnectUnary,
    /// The answer has status 200, and the error in its only message.
    ConnectStream(HeaderValue),
}

impl Call {
    #[inline]
    pub(crate) fn of(request: &Parts) -> Option<Self> {
        // Only a POST is recognised by its content type. Otherwise any client could turn its 429
        // into a 200, which a proxy might take as permission.
        match request.method {
            Method::POST => Self::of_post(request),
            Method::GET => {
                let mut pairs = request.uri.query()?.split('&');
                pairs.any(|pair| pair == "connect=v1").then_some(Self::ConnectUnary)
            }
            _ => None,
        }
    }

    fn of_post(request: &Parts) -> Option<Self> {
        const GRPC: [&str; 3] =
            ["application/grpc", "application/grpc-web", "application/grpc-web-text"];
        let content_type = request.headers.get(CONTENT_TYPE)?.as_bytes();
        let mut words =
            content_type.split(|&byte| byte == b';').next()?.splitn(2, |&it| it == b'+');
        let (family, codec) = (words.next()?.trim_ascii(), words.next().map(<[u8]>::trim_ascii));
        let is = |known: &str| family.eq_ignore_ascii_case(known.as_bytes());

        if let Some(family) = GRPC.into_iter().find(|known| is(known)) {
            // The bare type means protobuf, and every client takes it.
            let codec = codec.filter(|codec| !codec.eq_ignore_ascii_case(b"proto"));
            Some(Self::Grpc(content_type_of(family, codec)))
        } else if is("application/connect") {
            Some(Self::ConnectStream(content_type_of("application/connect", codec)))
        } else {
            let is_unary = is("application/proto") || request.headers.contains_key(CONNECT_VERSION);
            is_unary.then_some(Self::ConnectUnary)
        }
    }

    pub(crate) fn over_limit(self, decision: &Decision) -> Response<Bytes> {
        let mut message = Text::new();
        explain_refusal(decision, &mut message);
        // A negative pushback tells the client not to retry.
        let millis = whole_millis(decision.wait).try_into().unwrap_or(i32::MAX);
        let pushback = if decision.never_fits() { -1 } else { millis };
        let message = String::from_utf8_lossy(message.as_bytes());
        self.answer(StatusCode::TOO_MANY_REQUESTS, &message, Some(pushback))
    }

    pub(crate) fn failed(self, error: &Error) -> Response<Bytes> {
        let (status, message) = explain(error);
        self.answer(status, &message, error.retry_after().map(|wait| wait.as_millis() as i32))
    }

    fn answer(self, status: StatusCode, message: &str, pushback: Option<i32>) -> Response<Bytes> {
        let (number, name) = match status {
            StatusCode::BAD_REQUEST => ("3", "invalid_argument"),
            StatusCode::TOO_MANY_REQUESTS => ("8", "resource_exhausted"),
            StatusCode::SERVICE_UNAVAILABLE => ("14", "unavailable"),
            _ => ("13", "internal"),
        };
        let connect_error = |before: &str, after: &str| {
            let mut json = Text::new();
            json.push(r#"{"code":""#).push(name).push(r#"","message":""#).escaped(message);
            json.push(r#""}"#).push(after).body_after(before)
        };
        let mut response = Response::new(Bytes::new());
        let content_type = match self {
            Self::Grpc(content_type) => {
                let headers = response.headers_mut();
                headers.insert(GRPC_STATUS, HeaderValue::from_static(number));
                let message = percent_encode(message.as_bytes(), NOT_PLAIN).to_string();
                if let Ok(message) = message.try_into() {
                    headers.insert("grpc-message", message);
                }
                if let Some(millis) = pushback {
                    headers.insert(PUSHBACK, millis.into());
                }
                content_type
            }
            Self::ConnectUnary => {
                *response.status_mut() = status;
                *response.body_mut() = connect_error("", "");
                HeaderValue::from_static("application/json")
            }
            Self::ConnectStream(content_type) => {
                let end = connect_error(r#"{"error":"#, "}");
                let length = (end.len() as u32).to_be_bytes();
                *response.body_mut() = [&[END_STREAM][..], &length, &end].concat().into();
                content_type
            }
        };
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }
}

/// The client's codec is repeated only if it is a plain word.
fn content_type_of(family: &'static str, codec: Option<&[u8]>) -> HeaderValue {
    let is_word = |codec: &&[u8]| {
        (1..=64).contains(&codec.len())
            && codec.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+".contains(byte))
    };
    let with_codec = codec.filter(is_word).and_then(|codec| {
        HeaderValue::from_bytes(&[family.as_bytes(), b"+", &codec.to_ascii_lowercase()].concat())
            .ok()
    });
    with_codec.unwrap_or(HeaderValue::from_static(family))
}
