use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, request, response};

use super::policy::Policy;
use super::respond::{caching, headers, outcome, report};
use super::{Headers, Meter};
use crate::Error;
use crate::limiter::{Boxed, Group, Part};

/// An admitted request whose response still needs its charge: to refund it, to settle it, or for
/// headers that are not ready-made.
///
/// Dropping it settles, so that happens however the request ends.
pub(super) struct Admission {
    /// `None` if `style` is all that the response needs, which saves a contended reference count.
    policy: Option<Arc<Policy>>,
    style: Headers,
    allows_heuristic_caching: bool,
    group: Group<'static>,
    meter: Option<Meter>,
}

impl Admission {
    #[inline(always)]
    pub(super) fn new(
        policy: &Arc<Policy>,
        request: &request::Parts,
        group: &mut Group,
        meter: Option<Meter>,
    ) -> Box<Self> {
        let (style, policy) = match policy.members() {
            [only] if !policy.refunds => (only.headers, None),
            _ => (Headers::None, Some(policy.clone())),
        };
        let allows_heuristic_caching = caching::allows_heuristic_caching(request);
        // Allocating first lets the group be written straight into the box, with one copy less.
        Box::write(
            Box::new_uninit(),
            Self { policy, style, allows_heuristic_caching, group: group.take(), meter },
        )
    }

    #[inline]
    pub(super) fn may_refund(&self) -> bool {
        self.policy.as_ref().is_some_and(|policy| policy.refunds)
    }

    /// Starts the refunds that this response earns, and returns them if they take time. Slots in
    /// flight are held until the body ends, whatever the response.
    pub(super) fn refund(
        &mut self,
        response: &mut response::Parts,
    ) -> Option<Boxed<Result<(), Error>>> {
        let members = self.policy.as_ref()?.members();
        // A refused or failed call must not pass for a success.
        let true_status = outcome::true_status(response);
        let status = std::mem::replace(&mut response.status, true_status);
        let is_earned = |part: &Part| {
            let refund_if = members[part.member_index].refund_if.as_ref();
            refund_if.is_some_and(|refund| !part.quota().is_in_flight() && refund(response))
        };
        let refunds = self.group.refund_now(is_earned);
        response.status = status;
        refunds
    }

    pub(super) fn count_refunds(&mut self, result: Result<(), Error>) {
        self.group.count_refunds(result);
    }

    #[inline]
    pub(super) fn write_headers(&self, response: &mut HeaderMap) {
        let style = |member_index: usize| {
            self.policy.as_ref().map_or(self.style, |it| it.members()[member_index].headers)
        };
        let mut reports = report::of(&self.group, style);
        headers::write_unless_shared(&mut reports, self.allows_heuristic_caching, response);
    }

    /// Whether it must be kept until the response's body ends, to settle or to free slots.
    #[inline]
    pub(super) fn outlives_headers(&self) -> bool {
        self.meter.is_some() || self.group.has_unsettled_parts()
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if let Some(cost) = self.meter.as_ref().and_then(Meter::close) {
            self.group.settle_in_background(cost);
        }
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("meter", &self.meter).finish_non_exhaustive()
    }
}
