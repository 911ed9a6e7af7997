//! What a layer does with each request, apart from the futures that carry it there.

use std::sync::Arc;

use bytes::Bytes;
use http::{Extensions, Response, request};

use super::admission::Admission;
use super::member::Member;
use super::respond::headers::{self, Headers};
use super::respond::{grpc, problem, report};
use super::{Decisions, Meter};
use crate::limiter::Group;
use crate::{Decision, Error};

#[derive(Clone)]
pub(super) struct Policy {
    /// There is at least one.
    members: Vec<Member>,
    // Whether any member does each of these, so that a request need not look.
    pub(super) holds_requests: bool,
    is_metered: bool,
    pub(super) refunds: bool,
    sends_headers: bool,
}

pub(super) enum Verdict {
    Pass(Option<Box<Admission>>),
    Refuse(Response<Bytes>),
}

impl Policy {
    pub(super) fn new(members: Vec<Member>) -> Self {
        Self {
            holds_requests: members.iter().any(|member| !member.max_wait.is_zero()),
            is_metered: members.iter().any(|member| member.is_metered),
            refunds: members.iter().any(|member| member.refund_if.is_some()),
            sends_headers: members.iter().any(|member| member.style() != Headers::None),
            members,
        }
    }

    #[inline]
    pub(super) fn members(&self) -> &[Member] {
        &self.members
    }

    pub(super) fn into_members(self) -> Vec<Member> {
        self.members
    }

    #[inline]
    fn is_joined(&self) -> bool {
        self.members.len() > 1
    }

    /// Adds each limit that applies to `group`. Returns the refusal of a request without a key.
    #[inline]
    pub(super) fn gather<'a>(
        &'a self,
        request: &request::Parts,
        group: &mut Group<'a>,
    ) -> Option<Verdict> {
        for (place, member) in self.members.iter().enumerate() {
            if let Err(error) = member.ask(place, request, group) {
                member.log_error(member.limiter.name(), &error);
                if !member.dry_run {
                    return Some(self.fail(request, member, error));
                }
            }
        }
        None
    }

    /// Acts on a group that has been decided. If the response will need it, it is taken.
    #[inline]
    pub(super) fn judge(
        self: &Arc<Self>,
        request: &mut request::Parts,
        group: &mut Group,
    ) -> Verdict {
        for part in group.parts() {
            let (member, limiter) = (&self.members[part.origin], part.limiter.name());
            match &part.answer {
                Some(Ok(decision)) => member.announce(request, (limiter, part.cost), decision),
                Some(Err(error)) => member.log_error(limiter, error),
                None => {}
            }
        }
        let extensions = &mut request.extensions;
        match group.deciding_part().and_then(|part| Some((part, part.answer.as_ref()?))) {
            Some((_, Ok(decision))) if decision.is_allowed() => {
                extensions.insert(*decision);
                if let Some(first) = group.parts().iter().find(|part| !part.is_dry_run) {
                    extensions.insert(first.key);
                }
            }
            Some((part, Ok(decision))) => {
                return self.refuse(request, &self.members[part.origin], group, *decision);
            }
            Some((part, Err(error))) => {
                return self.fail(request, &self.members[part.origin], error.clone());
            }
            None => show_dry_run(extensions, group),
        }
        if self.is_joined() {
            extensions.get_or_insert_default::<Decisions>().add(group);
        }
        // Stacked layers share one, so that a handler reports to all of them.
        let meter = self.is_metered.then(|| extensions.get_or_insert_default::<Meter>().clone());
        let is_needed = self.sends_headers || self.refunds || self.is_metered;
        let is_needed = is_needed && !group.parts().is_empty() || group.has_open_parts();
        Verdict::Pass(is_needed.then(|| Admission::new(self, group, meter)))
    }

    fn refuse(
        &self,
        request: &request::Parts,
        member: &Member,
        group: &Group,
        decision: Decision,
    ) -> Verdict {
        let mut reports = report::of(group, |origin| self.members[origin].headers);
        let call = grpc::Call::of(request);
        let mut response = match &call {
            Some(call) => call.over_limit(&decision),
            None => problem::over_limit(&decision, &reports),
        };
        response.extensions_mut().insert(decision);
        if self.is_joined() {
            response.extensions_mut().get_or_insert_default::<Decisions>().add(group);
        }
        if call.is_none() {
            member.customize(request, &mut response);
        }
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
        let call = grpc::Call::of(request);
        let mut response = match &call {
            Some(call) => call.failed(&error),
            None => problem::failed(&error),
        };
        response.extensions_mut().insert(error.clone());
        if call.is_none() {
            member.customize(request, &mut response);
        }
        if let Some(wait) = error.retry_after() {
            headers::write_retry_after(wait, self.speaks_openai(), response.headers_mut());
        }
        Verdict::Refuse(response)
    }

    fn speaks_openai(&self) -> bool {
        self.members.iter().any(|member| member.style() == Headers::OpenAi)
    }
}

/// A dry run must not change what handlers see of a limit that is enforced outside it.
fn show_dry_run(extensions: &mut Extensions, group: &Group) {
    let first = group.parts().iter().find_map(|part| Some((part.key, *part.decision()?)));
    if let Some((key, decision)) = first.filter(|_| extensions.get::<Decision>().is_none()) {
        extensions.insert(decision);
        extensions.insert(key);
    }
}
