//! What a layer does with each request, apart from the futures that carry it there.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request};

use super::admission::Admission;
use super::member::Member;
use super::respond::headers::{self, Headers};
use super::respond::report::{Report, numbered};
use super::respond::{grpc, problem};
use super::{Decisions, Meter};
use crate::few::Few;
use crate::{Charge, Decision, Error};

#[derive(Clone)]
pub(super) struct Policy {
    /// There is at least one.
    pub(super) members: Vec<Member>,
}

pub(super) enum Verdict {
    Pass(Option<Box<Admission>>),
    Refuse(Response<Bytes>),
}

impl Policy {
    pub(super) fn is_joined(&self) -> bool {
        self.members.len() > 1
    }

    pub(super) fn may_hold_requests(&self) -> bool {
        self.members.iter().any(|member| !member.max_wait.is_zero())
    }

    /// Adds each limit that applies to `charge`. Returns the refusal of a request without a key.
    #[inline]
    pub(super) fn plan(&self, request: &request::Parts, charge: &mut Charge) -> Option<Verdict> {
        for (place, member) in self.members.iter().enumerate() {
            match member.ask(place, request) {
                Ok(Some(ask)) => charge.add(ask),
                Ok(None) => {}
                Err(error) => {
                    member.log_error(member.limiter.name(), &error);
                    if !member.dry_run {
                        return Some(self.fail(request, member, error));
                    }
                }
            }
        }
        None
    }

    /// Acts on a charge that has been decided. If the response will need it, it is taken.
    #[inline]
    pub(super) fn judge(
        self: &Arc<Self>,
        request: &mut request::Parts,
        charge: &mut Charge,
    ) -> Verdict {
        let mut is_needed = charge.is_provisional();
        for part in charge.parts() {
            let (member, limiter) = (&self.members[part.origin], part.limiter.name());
            match &part.answer {
                Some(Ok(decision)) => member.announce(request, (limiter, part.cost), decision),
                Some(Err(error)) => member.log_error(limiter, error),
                None => {}
            }
            is_needed |= member.style() != Headers::None || member.refund_if.is_some();
        }
        if let Some(part) = charge.deciding_part() {
            let member = &self.members[part.origin];
            match &part.answer {
                Some(Err(error)) => return self.fail(request, member, error.clone()),
                Some(Ok(decision)) if !decision.is_allowed() => {
                    return self.refuse(request, member, charge, *decision);
                }
                _ => {}
            }
        }
        let meter = self.inform_handler(request, charge);
        Verdict::Pass(is_needed.then(|| Admission::new(self.clone(), charge.take(), meter)))
    }

    #[inline]
    fn inform_handler(&self, request: &mut request::Parts, charge: &Charge) -> Option<Meter> {
        let extensions = &mut request.extensions;
        if let Some(first) = charge.parts().iter().find(|part| !part.is_dry_run) {
            extensions.insert(charge.decision());
            extensions.insert(first.key);
        } else if let Some((trial, decision)) =
            charge.parts().iter().find_map(|part| Some((part, *part.decision()?)))
            // A dry run must not change what handlers see of a limit that is enforced outside it.
            && extensions.get::<Decision>().is_none()
        {
            extensions.insert(decision);
            extensions.insert(trial.key);
        }
        if self.is_joined() {
            extensions.get_or_insert_default::<Decisions>().add(charge);
        }
        // Stacked layers share one, so that a handler reports to all of them.
        let is_metered = self.members.iter().any(|member| member.is_metered);
        is_metered.then(|| extensions.get_or_insert_default::<Meter>().clone())
    }

    /// The enforced limits that have a decision, each log once.
    #[inline]
    pub(super) fn reports<'a>(&self, charge: &'a Charge) -> Few<Report<'a>> {
        let parts = charge.parts().iter().filter(|part| !part.is_dry_run && !part.is_repeat());
        numbered(parts.filter_map(|part| {
            let style = self.members[part.origin].headers;
            Some(Report::new(part.limiter.name(), &part.quota, part.decision()?, style))
        }))
    }

    fn refuse(
        &self,
        request: &request::Parts,
        member: &Member,
        charge: &Charge,
        decision: Decision,
    ) -> Verdict {
        let with_causes = |mut response: Response<Bytes>| {
            let extensions = response.extensions_mut();
            extensions.insert(decision);
            if self.is_joined() {
                extensions.get_or_insert_default::<Decisions>().add(charge);
            }
            response
        };
        let mut reports = self.reports(charge);
        let mut response = match grpc::Call::of(request) {
            Some(call) => with_causes(call.over_limit(&decision)),
            None => {
                member.customize(request, with_causes(problem::over_limit(&decision, &reports)))
            }
        };
        let is_openai = self.speaks_openai();
        match decision.retry_after() {
            Some(wait) => headers::write_retry_after(wait, is_openai, response.headers_mut()),
            None if is_openai => headers::forbid_retry(response.headers_mut()),
            None => {}
        }
        headers::write(&mut reports, response.headers_mut());
        Verdict::Refuse(response)
    }

    #[cold]
    fn fail(&self, request: &request::Parts, member: &Member, error: Error) -> Verdict {
        let with_cause = |mut response: Response<Bytes>| {
            response.extensions_mut().insert(error.clone());
            response
        };
        let mut response = match grpc::Call::of(request) {
            Some(call) => with_cause(call.failed(&error)),
            None => member.customize(request, with_cause(problem::failed(&error))),
        };
        if let Some(wait) = error.retry_after() {
            headers::write_retry_after(wait, self.speaks_openai(), response.headers_mut());
        }
        Verdict::Refuse(response)
    }

    fn speaks_openai(&self) -> bool {
        self.members.iter().any(|member| member.style() == Headers::OpenAi)
    }
}
