//! One layer's own settings. A policy has a member for each layer that was joined into it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{Response, request, response};

use super::Headers;
use super::rules::routes::Routes;
use crate::limiter::Group;
use crate::telemetry::Throttle;
use crate::{Decision, Error, ErrorKind, KeyExtractor, Limiter, Quota};

type RequestHook<T> = Option<Arc<dyn Fn(&request::Parts) -> T + Send + Sync>>;
type ResponseHook = Option<Arc<dyn Fn(&response::Parts) -> bool + Send + Sync>>;
type DecisionHook = Option<Arc<dyn Fn(&request::Parts, &str, &Decision) + Send + Sync>>;
type RefusalHook =
    Option<Arc<dyn Fn(&request::Parts, Response<Bytes>) -> Response<Bytes> + Send + Sync>>;

#[derive(Clone)]
pub(super) struct Member {
    pub(super) limiter: Limiter,
    pub(super) extractor: Arc<dyn KeyExtractor>,
    pub(super) routes: Routes,
    pub(super) routes_only: bool,
    pub(super) headers: Headers,
    pub(super) dry_run: bool,
    pub(super) max_wait: Duration,
    pub(super) quota_fn: RequestHook<Option<Quota>>,
    pub(super) cost_fn: RequestHook<u64>,
    /// Whether `cost_fn` gives an estimate.
    pub(super) is_metered: bool,
    pub(super) skip_if: RequestHook<bool>,
    pub(super) refund_if: ResponseHook,
    pub(super) on_decision: DecisionHook,
    pub(super) on_refusal: RefusalHook,
    error_lines: Arc<Throttle>,
    dry_run_lines: Arc<Throttle>,
}

impl Member {
    pub(super) fn new(limiter: Limiter, extractor: Arc<dyn KeyExtractor>) -> Self {
        Self {
            limiter,
            extractor,
            routes: Routes::default(),
            routes_only: false,
            headers: Headers::default(),
            dry_run: false,
            max_wait: Duration::ZERO,
            quota_fn: None,
            cost_fn: None,
            is_metered: false,
            skip_if: None,
            refund_if: None,
            on_decision: None,
            on_refusal: None,
            error_lines: Arc::default(),
            dry_run_lines: Arc::default(),
        }
    }

    /// Adds what a request asks of this limit, if anything. `place` is this member's in its policy.
    #[inline(always)]
    pub(super) fn ask<'a>(
        &'a self,
        place: usize,
        request: &request::Parts,
        group: &mut Group<'a>,
    ) -> Result<(), Error> {
        if self.skip_if.as_ref().is_some_and(|skip| skip(request)) {
            return Ok(());
        }
        let (limiter, quota_fn) = match self.routes.find(request) {
            Some(limiter) => (limiter, None),
            None if self.routes_only => return Ok(()),
            None => (&self.limiter, self.quota_fn.as_ref()),
        };
        let part = group.add(limiter, self.extractor.extract(request)?);
        (part.origin, part.is_dry_run) = (place, self.dry_run);
        if let Some(quota) = quota_fn.and_then(|quota| quota(request)) {
            part.set_quota(quota);
        }
        if let Some(cost) = &self.cost_fn {
            part.set_cost(cost(request), self.is_metered);
        }
        if !self.dry_run {
            part.max_wait = self.max_wait;
        }
        Ok(())
    }

    /// The style of the headers that this limit sends.
    #[inline]
    pub(super) fn style(&self) -> Headers {
        if self.dry_run { Headers::None } else { self.headers }
    }

    #[inline]
    pub(super) fn announce(
        &self,
        request: &request::Parts,
        (limiter, cost): (&str, u64),
        decision: &Decision,
    ) {
        let banned = decision.is_banned().then_some(true);
        if decision.is_allowed() {
            tracing::trace!(limiter, cost, remaining = decision.remaining(), "admitted");
        } else if !self.dry_run {
            tracing::debug!(limiter, cost, retry_after = ?decision.retry_after(), banned, "refused");
        } else if self.dry_run_lines.is_due() {
            tracing::info!(limiter, cost, retry_after = ?decision.retry_after(), "would refuse");
        } else {
            tracing::debug!(limiter, cost, retry_after = ?decision.retry_after(), "would refuse");
        }
        if let Some(on_decision) = &self.on_decision {
            on_decision(request, limiter, decision);
        }
    }

    #[cold]
    pub(super) fn log_error(&self, limiter: &str, error: &Error) {
        match error.kind() {
            // The client's mistake.
            ErrorKind::MissingKey | ErrorKind::InvalidKey => {
                tracing::debug!(limiter, "cannot decide: {error}");
            }
            _ if self.error_lines.is_due() => tracing::error!(limiter, "cannot decide: {error}"),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn customize(&self, request: &request::Parts, response: &mut Response<Bytes>) {
        if let Some(on_refusal) = &self.on_refusal {
            *response = on_refusal(request, std::mem::take(response));
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limit")
            .field("limiter", &self.limiter)
            .field("headers", &self.headers)
            .field("dry_run", &self.dry_run)
            .finish_non_exhaustive()
    }
}
