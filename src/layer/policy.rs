//! What a layer does with each request, apart from the futures that carry it there.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request, response};

use super::respond::headers::{Headers, Report, write_retry_after};
use super::respond::{grpc, problem};
use super::rules::routes::Routes;
use crate::store::{Receipt, Reply};
use crate::telemetry::Throttle;
use crate::{Decision, Error, ErrorKind, Key, KeyExtractor, Limiter, Quota};

type RequestHook<T> = Option<Arc<dyn Fn(&request::Parts) -> T + Send + Sync>>;
type ResponseHook = Option<Arc<dyn Fn(&response::Parts) -> bool + Send + Sync>>;
type DecisionHook = Option<Arc<dyn Fn(&request::Parts, &str, &Decision) + Send + Sync>>;
type RefusalHook =
    Option<Arc<dyn Fn(&request::Parts, Response<Bytes>) -> Response<Bytes> + Send + Sync>>;

pub(super) type Answer = Result<(Decision, Receipt), Error>;

#[derive(Clone)]
pub(super) struct Policy {
    pub(super) limiter: Limiter,
    pub(super) extractor: Arc<dyn KeyExtractor>,
    pub(super) routes: Routes,
    pub(super) routes_only: bool,
    pub(super) headers: Headers,
    pub(super) dry_run: bool,
    pub(super) quota_fn: RequestHook<Option<Quota>>,
    pub(super) cost_fn: RequestHook<u64>,
    pub(super) skip_if: RequestHook<bool>,
    pub(super) refund_if: ResponseHook,
    pub(super) on_decision: DecisionHook,
    pub(super) on_refusal: RefusalHook,
    error_lines: Arc<Throttle>,
    dry_run_lines: Arc<Throttle>,
}

/// What is asked of the store for one request.
pub(super) struct Check<L> {
    pub(super) limiter: L,
    pub(super) key: Key,
    pub(super) quota: Quota,
    pub(super) cost: u64,
}

impl Check<&Limiter> {
    pub(super) fn owned(&self) -> Check<Limiter> {
        Check { limiter: self.limiter.clone(), key: self.key, quota: self.quota, cost: self.cost }
    }
}

impl Check<Limiter> {
    pub(super) fn borrowed(&self) -> Check<&Limiter> {
        Check { limiter: &self.limiter, key: self.key, quota: self.quota, cost: self.cost }
    }
}

pub(super) enum Verdict {
    Pass(Option<Box<Admission>>),
    Refuse(Response<Bytes>),
}

/// An admitted request whose response still needs headers or a refund.
pub(super) struct Admission {
    check: Check<Limiter>,
    decision: Decision,
    receipt: Receipt,
    headers: Headers,
    refund_if: ResponseHook,
}

impl Policy {
    pub(super) fn new(limiter: Limiter, extractor: Arc<dyn KeyExtractor>) -> Self {
        Self {
            limiter,
            extractor,
            routes: Routes::default(),
            routes_only: false,
            headers: Headers::default(),
            dry_run: false,
            quota_fn: None,
            cost_fn: None,
            skip_if: None,
            refund_if: None,
            on_decision: None,
            on_refusal: None,
            error_lines: Arc::default(),
            dry_run_lines: Arc::default(),
        }
    }

    /// The check that a request needs, if it needs one.
    #[inline]
    pub(super) fn plan(&self, request: &request::Parts) -> Result<Option<Check<&Limiter>>, Error> {
        if self.skip_if.as_ref().is_some_and(|skip| skip(request)) {
            return Ok(None);
        }
        let (limiter, quota) = match self.routes.find(&request.method, request.uri.path()) {
            Some(limiter) => (limiter, None),
            None if self.routes_only => return Ok(None),
            None => (&self.limiter, self.quota_fn.as_ref().and_then(|quota| quota(request))),
        };
        Ok(Some(Check {
            limiter,
            key: self.extractor.extract(request)?,
            quota: quota.unwrap_or_else(|| limiter.quota()),
            cost: self.cost_fn.as_ref().map_or(1, |cost| cost(request)),
        }))
    }

    #[inline]
    pub(super) fn judge(
        &self,
        request: &mut request::Parts,
        check: &Check<&Limiter>,
        answer: Answer,
    ) -> Verdict {
        check.limiter.observe(&answer, self.dry_run);
        let (decision, receipt) = match answer {
            Ok(answer) => answer,
            Err(error) => return self.fail(request, check.limiter, error),
        };
        self.announce(request, check, &decision);
        if !decision.is_allowed() && !self.dry_run {
            return Verdict::Refuse(self.refuse(request, check, decision));
        }
        // A dry run must not change what handlers see of a limit that is enforced outside it.
        if !self.dry_run || request.extensions.get::<Decision>().is_none() {
            request.extensions.insert(decision);
            request.extensions.insert(check.key);
        }
        let headers = if self.dry_run { Headers::None } else { self.headers };
        let refund_if = self.refund_if.clone().filter(|_| decision.is_allowed());
        let is_needed = headers != Headers::None || refund_if.is_some();
        Verdict::Pass(is_needed.then(|| {
            Box::new(Admission { check: check.owned(), decision, receipt, headers, refund_if })
        }))
    }

    #[inline]
    fn announce(&self, request: &request::Parts, check: &Check<&Limiter>, decision: &Decision) {
        let (limiter, cost) = (check.limiter.name(), check.cost);
        if decision.is_allowed() {
            tracing::trace!(limiter, cost, remaining = decision.remaining(), "admitted");
        } else if !self.dry_run {
            tracing::debug!(limiter, cost, retry_after = ?decision.retry_after(), "refused");
        } else if self.dry_run_lines.is_due() {
            tracing::info!(limiter, cost, retry_after = ?decision.retry_after(), "would refuse");
        } else {
            tracing::debug!(limiter, cost, retry_after = ?decision.retry_after(), "would refuse");
        }
        if let Some(on_decision) = &self.on_decision {
            on_decision(request, limiter, decision);
        }
    }

    fn refuse(
        &self,
        request: &request::Parts,
        check: &Check<&Limiter>,
        decision: Decision,
    ) -> Response<Bytes> {
        let report =
            Report { limiter: check.limiter.name(), quota: &check.quota, decision: &decision };
        let mut response = match grpc::Call::of(request) {
            Some(call) => with_cause(call.over_limit(&decision), decision),
            None => self.customize(request, with_cause(problem::over_limit(&report), decision)),
        };
        write_retry_after(decision.retry_after(), response.headers_mut());
        report.write(self.headers, response.headers_mut());
        response
    }

    #[cold]
    pub(super) fn fail(
        &self,
        request: &request::Parts,
        limiter: &Limiter,
        error: Error,
    ) -> Verdict {
        let limiter = limiter.name();
        match error.kind() {
            // The client's mistake.
            ErrorKind::MissingKey | ErrorKind::InvalidKey => {
                tracing::debug!(limiter, "cannot decide: {error}");
            }
            _ if self.error_lines.is_due() => tracing::error!(limiter, "cannot decide: {error}"),
            _ => {}
        }
        if self.dry_run {
            return Verdict::Pass(None);
        }
        let wait = error.retry_after();
        let mut response = match grpc::Call::of(request) {
            Some(call) => with_cause(call.failed(&error), error),
            None => self.customize(request, with_cause(problem::failed(&error), error)),
        };
        write_retry_after(wait, response.headers_mut());
        Verdict::Refuse(response)
    }

    fn customize(&self, request: &request::Parts, response: Response<Bytes>) -> Response<Bytes> {
        match &self.on_refusal {
            Some(on_refusal) => on_refusal(request, response),
            None => response,
        }
    }
}

fn with_cause<T>(mut response: Response<Bytes>, cause: T) -> Response<Bytes>
where
    T: Clone + Send + Sync + 'static,
{
    response.extensions_mut().insert(cause);
    response
}

impl Admission {
    /// Starts the refund, if this response earns one.
    pub(super) fn refund(&self, response: &response::Parts) -> Option<Reply<()>> {
        let Check { limiter, key, cost, .. } = &self.check;
        self.refund_if.as_ref()?(response).then(|| limiter.give_back(*key, self.receipt, *cost))
    }

    /// Takes note of how a refund went. One that failed leaves the request charged.
    pub(super) fn refunded(&mut self, result: Result<(), Error>) {
        if result.is_ok() {
            self.decision.remaining += self.check.cost;
        }
    }

    pub(super) fn write_headers(&self, response: &mut response::Parts) {
        let Check { limiter, quota, .. } = &self.check;
        let report = Report { limiter: limiter.name(), quota, decision: &self.decision };
        report.write(self.headers, &mut response.headers);
    }
}
