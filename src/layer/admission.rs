use std::fmt;
use std::sync::Arc;

use http::response;

use super::Meter;
use super::policy::Policy;
use super::respond::headers;
use crate::limiter::{Boxed, Part};
use crate::{Charge, Error};

/// An admitted request whose response still needs headers, a refund or a settlement.
///
/// Dropping it settles, so that happens however the request ends.
pub(super) struct Admission {
    policy: Arc<Policy>,
    charge: Charge,
    meter: Option<Meter>,
}

impl Admission {
    #[inline]
    pub(super) fn new(policy: Arc<Policy>, charge: Charge, meter: Option<Meter>) -> Box<Self> {
        Box::new(Self { policy, charge, meter })
    }

    /// Starts the refunds that this response earns, and returns them if they take time. Slots in
    /// flight are held until the body ends, whatever the response.
    #[inline]
    pub(super) fn refund(
        &mut self,
        response: &response::Parts,
    ) -> Option<Boxed<Result<(), Error>>> {
        let members = &self.policy.members;
        let is_earned = |part: &Part| {
            let refund_if = members[part.origin].refund_if.as_ref();
            refund_if.is_some_and(|refund| !part.quota.is_in_flight() && refund(response))
        };
        let may_refund = members.iter().any(|member| member.refund_if.is_some());
        may_refund.then(|| self.charge.refund_now(is_earned))?
    }

    pub(super) fn count_refunds(&mut self, result: Result<(), Error>) {
        self.charge.count_refunds(result);
    }

    #[inline]
    pub(super) fn write_headers(&self, response: &mut response::Parts) {
        headers::write(&mut self.policy.reports(&self.charge), &mut response.headers);
    }

    /// Whether it must last until the response's body ends.
    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.meter.is_some() || self.charge.is_provisional()
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if let Some(cost) = self.meter.as_ref().and_then(Meter::close) {
            // It goes on without its future, and a failure is logged and counted.
            drop(self.charge.take().settle(cost));
        }
    }
}

impl fmt::Debug for Admission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admission").field("meter", &self.meter).finish_non_exhaustive()
    }
}
