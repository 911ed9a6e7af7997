//! One layer's own settings. A policy has a member for each layer that was joined into it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use http::{request, response};

use super::Headers;
use super::hooks::{DecisionHook, Hook, RefusalHook};
use super::routes::Pattern;
use super::selector::{Choice, Failure};
use crate::limiter::Group;
use crate::telemetry::Throttle;
use crate::{Decision, Error, ErrorKind, Key, KeyExtractor, Limiter, Quota};

#[derive(Clone)]
pub(super) struct Member {
    pub(super) limiter: Limiter,
    pub(super) extractor: Arc<dyn KeyExtractor>,
    /// Each route's pattern, and its own limiter if it has one.
    pub(super) routes: Vec<(Arc<Pattern>, Option<Limiter>)>,
    /// Where each of the routes from [`Self::add_route`] is, by its pattern's identity.
    route_places: HashMap<String, usize>,
    pub(super) routes_only: bool,
    /// The rules' `route`, if it is a part of the key. No other part differs between the readings of
    /// a path.
    pub(super) route_key: Option<Arc<dyn KeyExtractor>>,
    pub(super) headers: Headers,
    pub(super) dry_run: bool,
    pub(super) max_wait: Duration,
    pub(super) quota_fn: Option<Hook<request::Parts, Option<Quota>>>,
    pub(super) cost_fn: Option<Hook<request::Parts, u64>>,
    /// Whether `cost_fn` gives an estimate.
    pub(super) is_metered: bool,
    pub(super) skip_if: Option<Hook<request::Parts, bool>>,
    pub(super) refund_if: Option<Hook<response::Parts, bool>>,
    pub(super) on_decision: Option<DecisionHook>,
    pub(super) on_refusal: Option<RefusalHook>,
    error_throttle: Arc<Throttle>,
    dry_run_throttle: Arc<Throttle>,
}

impl Member {
    pub(super) fn new(limiter: Limiter, extractor: Arc<dyn KeyExtractor>) -> Self {
        Self {
            limiter,
            extractor,
            routes: Vec::new(),
            route_places: HashMap::default(),
            routes_only: false,
            route_key: None,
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
            error_throttle: Arc::default(),
            dry_run_throttle: Arc::default(),
        }
    }

    /// Whether it has a hook that could treat two spellings of a path differently.
    pub(super) fn has_hooks(&self) -> bool {
        self.skip_if.is_some() || self.quota_fn.is_some() || self.cost_fn.is_some()
    }

    pub(super) fn add_route(&mut self, pattern: Pattern, limiter: Limiter) -> Result<(), Error> {
        let (method, shape) = pattern.identity();
        let place = *self.route_places.entry([method, shape].concat()).or_insert(self.routes.len());
        if let Some((twin, _)) = self.routes.get(place) {
            let (pattern, twin) = (pattern.as_str(), twin.as_str());
            return Err(Error::config(format!("the route `{pattern}` clashes with `{twin}`")));
        }
        self.routes.push((Arc::new(pattern), Some(limiter)));
        Ok(())
    }

    /// Adds this member's limit, the chosen route's, or both to `group`, unless the request is
    /// skipped. `key` finds their key. `may_repeat` says that they may have been added for another
    /// reading of the path, and must then be merged with that.
    #[inline(always)]
    pub(super) fn ask<'a>(
        &'a self,
        (member_index, route): Choice<'a>,
        request: &request::Parts,
        key: impl FnOnce(&Group) -> Result<Key, Error>,
        (group, may_repeat): (&mut Group<'a>, bool),
    ) -> Result<(), Error> {
        if self.skips(request) {
            return Ok(());
        }
        let (key, plan_quota) = (key(group)?, self.plan_quota(request));
        let cost = self.cost_fn.as_ref().map(|cost| cost(request));
        let own = (!self.is_replaced_by(route, plan_quota.as_ref())).then_some(&self.limiter);
        for (limiter, quota) in [(own, plan_quota.as_ref()), (route, None)] {
            let Some(limiter) = limiter else { continue };
            let part = group.add(limiter, key);
            (part.member_index, part.is_dry_run) = (member_index, self.dry_run);
            if let Some(quota) = quota {
                part.set_quota(*quota);
            }
            if let Some(cost) = cost {
                part.set_cost(cost, self.is_metered);
            }
            if !self.dry_run {
                part.max_wait = self.max_wait;
            }
            if may_repeat {
                group.merge_last_if_repeated();
            }
        }
        Ok(())
    }

    /// A route's quota replaces the layer's only if both are of one kind. A limit on open streams
    /// says nothing of how many may be opened in a minute.
    #[inline(always)]
    fn is_replaced_by(&self, route: Option<&Limiter>, plan_quota: Option<&Quota>) -> bool {
        let is_in_flight = |limiter: &Limiter| limiter.quota().is_in_flight();
        let own = || plan_quota.map_or_else(|| is_in_flight(&self.limiter), Quota::is_in_flight);
        route.is_some_and(|route| self.routes_only || is_in_flight(route) == own())
    }

    /// The quota and the cost that the hooks give a request, unless they skip it.
    pub(super) fn hook_results(
        &self,
        route: Option<&Limiter>,
        request: &request::Parts,
    ) -> Option<(Option<Quota>, Option<u64>)> {
        let quota = || self.plan_quota(request).filter(|it| !self.is_replaced_by(route, Some(it)));
        let cost = || self.cost_fn.as_ref().map(|cost| cost(request));
        (!self.skips(request)).then(|| (quota(), cost()))
    }

    #[inline(always)]
    fn plan_quota(&self, request: &request::Parts) -> Option<Quota> {
        self.quota_fn.as_ref().and_then(|quota| quota(request))
    }

    #[inline(always)]
    fn skips(&self, request: &request::Parts) -> bool {
        self.skip_if.as_ref().is_some_and(|skip| skip(request))
    }

    #[cold]
    pub(super) fn handle_key_error(
        &self,
        member_index: usize,
        error: Error,
    ) -> Result<(), Failure> {
        self.log_error(self.limiter.name(), &error);
        if self.dry_run { Ok(()) } else { Err((member_index, error)) }
    }

    /// The style of the headers that this limit sends.
    #[inline]
    pub(super) fn style(&self) -> Headers {
        if self.dry_run { Headers::None } else { self.headers }
    }

    #[inline]
    pub(super) fn report_decision(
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
        } else if self.dry_run_throttle.is_due() {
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
            _ if self.error_throttle.is_due() => tracing::error!(limiter, "cannot decide: {error}"),
            _ => {}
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
