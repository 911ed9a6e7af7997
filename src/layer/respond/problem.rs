//! The responses that the layer gives in place of the inner service's, for HTTP clients.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};

use super::report::Report;
use super::text::{Text, whole_seconds};
use crate::{Decision, Error, ErrorKind};

const NEVER_FITS: &str = "The request costs more than the quota allows, so it can never fit.";

/// The 429, with an RFC 9457 body of the type that the `RateLimit` draft registers.
#[inline]
pub(crate) fn over_limit(
    decision: &Decision,
    reports: &[Report<'_>],
    is_for_openai: bool,
) -> Response<Bytes> {
    const START: &str = concat!(
        r#"{"type":"https://iana.org/assignments/http-problem-types#quota-exceeded","#,
        r#""title":"Too Many Requests","status":429,"detail":""#,
    );
    let mut body = Text::new();
    explain_refusal(decision, &mut body);
    let mut separator = r#"","violated-policies":["#;
    for report in reports.iter().filter(|report| !report.decision.is_allowed()) {
        for (index, window) in report.quota.windows().iter().enumerate() {
            // A ban stops every window.
            if report.decision.violates(index) || report.decision.is_banned() {
                report.push_name(body.push(separator), window.length);
                separator = ",";
            }
        }
    }
    body.push("]");
    if is_for_openai {
        push_openai_error(&mut body, StatusCode::TOO_MANY_REQUESTS, |message| {
            explain_refusal(decision, message)
        });
    }
    problem(StatusCode::TOO_MANY_REQUESTS, body.push("}").body_after(START))
}

#[inline]
pub(super) fn explain_refusal(decision: &Decision, text: &mut Text) {
    if decision.never_fits() {
        text.push(NEVER_FITS);
    } else {
        text.push(if decision.is_banned() { "Banned for now." } else { "Rate limit exceeded." });
        text.push(" Retry in ").number(whole_seconds(decision.wait)).push(" s.");
    }
}

/// The answer when no decision could be made.
pub(crate) fn failed(error: &Error, is_for_openai: bool) -> Response<Bytes> {
    let (status, detail) = explain(error);
    let mut body = Text::new();
    body.push(status.canonical_reason().unwrap_or(""));
    body.push(r#"","status":"#).push(status.as_str());
    body.push(r#","detail":""#).escaped(&detail).push("\"");
    if is_for_openai {
        push_openai_error(&mut body, status, |message| _ = message.escaped(&detail));
    }
    problem(status, body.push("}").body_after(r#"{"type":"about:blank","title":""#))
}

/// Adds the only member that OpenAI's clients read.
fn push_openai_error(body: &mut Text, status: StatusCode, push_message: impl FnOnce(&mut Text)) {
    let (kind, code) = match status {
        StatusCode::TOO_MANY_REQUESTS => ("rate_limit_error", "rate_limit_exceeded"),
        StatusCode::BAD_REQUEST => ("invalid_request_error", "invalid_request"),
        _ => ("server_error", "rate_limiter_failed"),
    };
    push_message(body.push(r#","error":{"message":""#));
    body.push(r#"","type":""#).push(kind).push(r#"","code":""#).push(code).push(r#""}"#);
}

/// The status and the detail for a client. Its own mistakes are spelled out, and the server's go
/// only to the log.
pub(crate) fn explain(error: &Error) -> (StatusCode, String) {
    let (status, detail) = match error.kind() {
        ErrorKind::MissingKey | ErrorKind::InvalidKey => {
            return (StatusCode::BAD_REQUEST, error.to_string());
        }
        ErrorKind::NeverFits => (StatusCode::TOO_MANY_REQUESTS, NEVER_FITS),
        ErrorKind::Config | ErrorKind::MissingPeer => (
            StatusCode::INTERNAL_SERVER_ERROR,
            "The rate limiter is set up wrongly. The server's log says how.",
        ),
        ErrorKind::StoreFull => (
            StatusCode::SERVICE_UNAVAILABLE,
            "The rate limiter is full and cannot track more clients. Try again later.",
        ),
        ErrorKind::StoreBusy => {
            (StatusCode::SERVICE_UNAVAILABLE, "The rate limiter is overloaded. Try again later.")
        }
        ErrorKind::StoreUnavailable | ErrorKind::StoreDamaged => (
            StatusCode::SERVICE_UNAVAILABLE,
            "The rate limiter cannot reach its counts. Try again later.",
        ),
    };
    (status, detail.to_owned())
}

#[inline(always)]
fn problem(status: StatusCode, body: Bytes) -> Response<Bytes> {
    const PROBLEM_JSON: HeaderValue = HeaderValue::from_static("application/problem+json");
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().append(CONTENT_TYPE, PROBLEM_JSON);
    response
}
