//! The rate limit headers.

use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::text::{Text, whole_seconds};
use crate::{Decision, Quota};

const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const STATE: HeaderName = HeaderName::from_static("ratelimit");
const X_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const X_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const X_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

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
}

/// A decision, with what it takes to describe it.
pub(crate) struct Report<'a> {
    pub(crate) limiter: &'a str,
    pub(crate) quota: &'a Quota,
    pub(crate) decision: &'a Decision,
}

impl Report<'_> {
    pub(crate) fn write(&self, style: Headers, headers: &mut HeaderMap) {
        match style {
            Headers::Draft11 => self.write_ietf(";r=", ";t=", headers),
            Headers::Draft12 => self.write_ietf(";a=", ";w=", headers),
            Headers::XRateLimit => self.write_legacy(headers),
            Headers::None => {}
        }
    }

    fn write_ietf(&self, remaining: &str, reset: &str, headers: &mut HeaderMap) {
        let mut text = Text::new();
        let copy = self.first_free_copy(headers);
        for (index, window) in self.quota.windows().iter().enumerate() {
            text.push(if index == 0 { "" } else { ", " });
            self.push_name(&mut text, window.length, copy);
            text.push(";q=").number(window.limit);
            // The draft has no way to state a window that is not whole seconds.
            if window.length().subsec_nanos() == 0 {
                text.push(";w=").number(window.length().as_secs());
            }
        }
        append(headers, POLICY, text.take_header());

        self.push_name(&mut text, self.decision.window, copy);
        text.push(remaining).number(self.decision.remaining);
        if !self.decision.never_fits() {
            text.push(reset).number(whole_seconds(self.decision.wait));
        }
        append(headers, STATE, text.take_header());
    }

    /// A window's quoted name: `"api"` alone, or `"api-1s"` and `"api-1d"` for several. A name that
    /// an inner layer has used becomes `"api-2"`.
    pub(super) fn push_name(&self, text: &mut Text, window: u64, copy: u64) {
        text.push("\"").escaped(self.limiter);
        if copy > 1 {
            text.push("-").number(copy);
        }
        if self.quota.windows().len() > 1 {
            text.push("-").span(window);
        }
        text.push("\"");
    }

    fn first_free_copy(&self, headers: &HeaderMap) -> u64 {
        if !headers.contains_key(POLICY) {
            return 1;
        }
        let is_taken = |window: u64, copy: u64| {
            let mut name = Text::new();
            self.push_name(&mut name, window, copy);
            let name = name.as_bytes();
            headers.get_all(POLICY).iter().any(|line| {
                line.as_bytes().windows(name.len()).any(|part| part.eq_ignore_ascii_case(name))
            })
        };
        let is_free = |&copy: &u64| !self.quota.windows().iter().any(|w| is_taken(w.length, copy));
        (1..u64::MAX).find(is_free).unwrap_or(1)
    }

    /// These fields hold one limit, so of stacked layers the tightest speaks.
    fn write_legacy(&self, headers: &mut HeaderMap) {
        let number = |name| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
        let reset = whole_seconds(self.decision.wait);
        let inner_is_tighter = number(X_REMAINING).is_some_and(|inner| {
            (inner, reset) <= (self.decision.remaining, number(X_RESET).unwrap_or(u64::MAX))
        });
        if inner_is_tighter {
            return;
        }
        let _ = headers.try_insert(X_LIMIT, self.decision.limit.into());
        let _ = headers.try_insert(X_REMAINING, self.decision.remaining.into());
        if !self.decision.never_fits() {
            let _ = headers.try_insert(X_RESET, reset.into());
        }
    }
}

/// Leaves a value that the user's hook has set.
pub(crate) fn write_retry_after(wait: Option<Duration>, headers: &mut HeaderMap) {
    if let Some(wait) = wait.filter(|_| !headers.contains_key(RETRY_AFTER)) {
        append(headers, RETRY_AFTER, Some(whole_seconds(wait.as_nanos() as u64).into()));
    }
}

/// A response whose header map is at its maximum size goes without, where `append` would panic.
fn append(headers: &mut HeaderMap, name: HeaderName, value: Option<HeaderValue>) {
    if let Some(value) = value {
        let _ = headers.try_append(name, value);
    }
}
