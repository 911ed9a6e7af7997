//! Fast path for a layer of one limit in memory, where every request costs 1 under the same quota.
//! An admission then needs no group.

use std::sync::Arc;

use http::request;

use super::Headers;
use super::after_response::AfterResponse;
use super::member::Member;
use super::policy::{Policy, Verdict};
use super::respond::caching;
use super::respond::report::{self, CompactReport};
use crate::description::Description;
use crate::limiter::Group;

/// The limiter's pre-rendered headers, if this member is simple enough for the fast path.
pub(super) fn description(member: &Member) -> Option<&'static Description> {
    let is_plain = !member.has_hooks()
        && !member.routes_only
        && member.routes.is_empty()
        && !member.dry_run
        && member.max_wait.is_zero()
        && member.refund_if.is_none();
    is_plain.then(|| member.limiter.description(report::describe))?
}

impl Policy {
    /// `None` if the request must take the general path, and then nothing has been done.
    #[inline(always)]
    pub(super) fn try_single_limit(
        self: &Arc<Self>,
        request: &mut request::Parts,
    ) -> Option<Verdict> {
        let (description, member) = (self.single_limit?, &self.members()[0]);
        let limiter = member.limiter.fast_path()?;
        let key = match member.extractor.extract(request) {
            Ok(key) => key,
            Err(error) => {
                member.log_error(&description.name, &error);
                return Some(self.fail(request, member, error));
            }
        };
        let decision = match limiter.check(key) {
            Ok(decision) if decision.is_allowed() => decision,
            answer => {
                let mut group = Group::new();
                group.add(&member.limiter, key).answer = Some(answer);
                return Some(self.refuse_off_the_fast_path(request, &mut group));
            }
        };
        member.report_decision(request, (&description.name, 1), &decision);
        request.extensions.insert(key);
        request.extensions.insert(decision);
        Some(Verdict::Pass(match member.headers {
            Headers::None => AfterResponse::Nothing,
            style => AfterResponse::OneReport {
                report: CompactReport::new(description, &decision, style),
                allows_heuristic_caching: caching::allows_heuristic_caching(request),
            },
        }))
    }

    /// Exists only to keep `apply_decisions` from being inlined into the fast path.
    #[inline(never)]
    fn refuse_off_the_fast_path(
        self: &Arc<Self>,
        request: &mut request::Parts,
        group: &mut Group,
    ) -> Verdict {
        self.apply_decisions(request, group)
    }
}
