//! The rate limit headers.

use std::cmp::Reverse;
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::caching;
use super::report::Report;
use super::text::{Text, number_header, whole_millis, whole_seconds};
use crate::Decision;

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

/// Which rate limit headers responses carry. A 429 has `Retry-After` in every style.
///
/// The IETF's `RateLimit` fields are still a draft, so the styles name its versions.
///
/// ```
/// use tower_sliding_window::{Headers, Quota, SlidingWindowLayer, key};
///
/// let layer = SlidingWindowLayer::new(Quota::per_minute(100), key::ClientIp::new())
///     .headers(Headers::XRateLimit);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Headers {
    /// `RateLimit-Policy: "api";q=100;w=60` and `RateLimit: "api";r=50;t=30`.
    #[default]
    Draft11,
    /// `RateLimit-Policy: "api";q=100;w=60` and `RateLimit: "api";a=50;w=30`.
    Draft12,
    /// `X-RateLimit-Limit`, `X-RateLimit-Remaining`, and `X-RateLimit-Reset` in seconds from now.
    XRateLimit,
    /// No rate limit headers.
    None,
    /// `x-ratelimit-limit-<name>`, `x-ratelimit-remaining-<name>`, and `x-ratelimit-reset-<name>` as
    /// in `1m30s`. Limiters named `requests` and `tokens` give the fields of OpenAI's API.
    ///
    /// A refusal's body also has the `error` member that OpenAI's clients read. A 429 has
    /// `retry-after-ms`, and `x-should-retry: false` if the request cannot fit within a minute.
    OpenAi,
}

/// [`write()`] for an admitted request, whose response a cache might serve to other clients.
#[inline(always)]
pub(crate) fn write_unless_shared(
    reports: &mut [Report<'_>],
    allows_heuristic_caching: bool,
    headers: &mut HeaderMap,
) {
    if !caching::may_be_shared(headers, allows_heuristic_caching) {
        write(reports, headers);
    }
}

/// Writes each limit's fields, in its own style.
#[inline(always)]
pub(crate) fn write(reports: &mut [Report<'_>], headers: &mut HeaderMap) {
    if reports.iter().any(|report| ietf_keys(report.style).is_some()) {
        write_ietf(reports, headers);
    }
    let legacy = reports.iter().filter(|report| report.style == Headers::XRateLimit);
    if let Some(tightest) = legacy.min_by_key(|report| tightness(&report.decision)) {
        write_legacy(tightest, headers);
    }
    for report in reports.iter().filter(|report| report.style == Headers::OpenAi) {
        write_openai(report, headers);
    }
}

/// What a draft calls the remaining units and the reset time.
#[inline]
fn ietf_keys(style: Headers) -> Option<(&'static [u8; 3], &'static [u8; 3])> {
    match style {
        Headers::Draft11 => Some((b";r=", b";t=")),
        Headers::Draft12 => Some((b";a=", b";w=")),
        _ => None,
    }
}

#[inline(always)]
fn write_ietf(reports: &mut [Report<'_>], headers: &mut HeaderMap) {
    let mut text = Text::new();
    // A pass over a response's few names is quicker than hashing this one.
    let has_policy = headers.keys().any(|name| name == POLICY);
    for report in reports.iter_mut().filter(|report| ietf_keys(report.style).is_some()) {
        while has_policy && is_name_taken(report, headers) {
            report.ordinal += u32::from(report.same_name_count);
        }
    }
    let ready_made = if let [only] = &*reports { only.header_parts() } else { None };
    let policy = match ready_made {
        Some(header_parts) => header_parts.policy.clone(),
        None => {
            let in_a_draft = reports.iter().filter(|report| ietf_keys(report.style).is_some());
            in_a_draft.for_each(|report| push_policy(report, &mut text));
            text.take_header()
        }
    };
    append(headers, POLICY, policy);

    for report @ Report { decision, .. } in &*reports {
        let Some((remaining, reset)) = ietf_keys(report.style) else { continue };
        report.push_name(text.next_item(), decision.window);
        text.push_bytes(remaining).number(decision.remaining);
        if decision.has_reset() {
            text.push_bytes(reset).number(whole_seconds(decision.wait));
        }
    }
    append(headers, STATE, text.take_header());
}

pub(super) fn push_policy(report: &Report<'_>, text: &mut Text) {
    if let Some(policy) =
        report.header_parts().and_then(|header_parts| header_parts.policy.as_ref())
    {
        text.next_item().push_bytes(policy.as_bytes());
        return;
    }
    for window in report.quota.windows() {
        report.push_name(text.next_item(), window.length);
        text.push(";q=").number(window.limit);
        if report.quota.is_in_flight() {
            text.push(";qu=\"concurrent-requests\"");
        } else if window.length().subsec_nanos() == 0 {
            // The draft has no way to state a window that is not whole seconds.
            text.push(";w=").number(window.length().as_secs());
        }
    }
}

/// Whether an inner layer has used one of this limit's names.
fn is_name_taken(report: &Report<'_>, headers: &HeaderMap) -> bool {
    headers.get_all(POLICY).iter().any(|line| {
        report.quota.windows().iter().any(|window| {
            let mut name = Text::new();
            report.push_name(&mut name, window.length);
            let name = name.as_bytes();
            line.as_bytes().windows(name.len()).any(|part| part.eq_ignore_ascii_case(name))
        })
    })
}

#[inline]
fn number_in(headers: &HeaderMap, name: &HeaderName) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

/// The least room, and then the latest reset, comes first. No reset is the latest of all.
fn tightness(decision: &Decision) -> (u64, Reverse<u64>) {
    let reset = if decision.has_reset() { whole_seconds(decision.wait) } else { u64::MAX };
    (decision.remaining, Reverse(reset))
}

/// These fields can describe only one limit, so the one with the least room wins.
#[inline(always)]
fn write_legacy(Report { decision, .. }: &Report<'_>, headers: &mut HeaderMap) {
    let reset = whole_seconds(decision.wait);
    let other_is_tighter = number_in(headers, &X_REMAINING).is_some_and(|other| {
        (other, reset) <= (decision.remaining, number_in(headers, &X_RESET).unwrap_or(u64::MAX))
    });
    if !other_is_tighter {
        let reset = decision.has_reset().then(|| number_header(reset));
        replace(headers, [X_LIMIT, X_REMAINING, X_RESET], decision, reset);
    }
}

/// If an upstream or an inner layer has written the same fields, the one with less room wins.
fn write_openai(report @ Report { decision, .. }: &Report<'_>, headers: &mut HeaderMap) {
    let mut text = Text::new();
    let names =
        ["x-ratelimit-limit-", "x-ratelimit-remaining-", "x-ratelimit-reset-"].map(|start| {
            report.push_ordinal(text.push(start).token(report.limiter));
            text.take_header_name()
        });
    let [Some(limit), Some(remaining), Some(reset)] = names else { return };
    if number_in(headers, &remaining).is_none_or(|other| other >= decision.remaining) {
        let wait = text.go_duration(decision.wait).take_header().filter(|_| decision.has_reset());
        replace(headers, [limit, remaining, reset], decision, wait);
    }
}

#[inline(always)]
fn replace(
    headers: &mut HeaderMap,
    [limit, remaining, reset]: [HeaderName; 3],
    decision: &Decision,
    wait: Option<HeaderValue>,
) {
    let _ = headers.try_insert(limit, number_header(decision.limit));
    let _ = headers.try_insert(remaining, number_header(decision.remaining));
    match wait {
        Some(wait) => drop(headers.try_insert(reset, wait)),
        None => drop(headers.remove(reset)),
    }
}

#[inline]
pub(crate) fn write_retry_after(wait: Duration, with_millis: bool, headers: &mut HeaderMap) {
    let wait = wait.as_nanos() as u64;
    append(headers, RETRY_AFTER, Some(number_header(whole_seconds(wait))));
    if with_millis && !headers.contains_key(RETRY_AFTER_MS) {
        append(headers, RETRY_AFTER_MS, Some(number_header(whole_millis(wait))));
    }
}

/// OpenAI's clients retry every 429 unless they are told not to. Above a minute, some ignore the wait
/// and retry at once, and others sleep for all of it.
pub(crate) fn forbid_useless_retry(decision: &Decision, headers: &mut HeaderMap) {
    if decision.retry_after().is_none_or(|wait| wait > Duration::from_secs(60)) {
        let _ = headers.try_insert(SHOULD_RETRY, HeaderValue::from_static("false"));
    }
}

/// A response whose header map is at its maximum size goes without, where `append` would panic.
#[inline(always)]
fn append(headers: &mut HeaderMap, name: HeaderName, value: Option<HeaderValue>) {
    if let Some(value) = value {
        let _ = headers.try_append(name, value);
    }
}
