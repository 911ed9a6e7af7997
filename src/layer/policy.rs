//! What a layer does with each request, apart from the futures that carry it there.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, RETRY_AFTER};
use http::{Extensions, HeaderMap, Method, Response, StatusCode, request};

use super::admission::Admission;
use super::hooks::RefusalHook;
use super::member::Member;
use super::respond::headers::{self, Headers};
use super::respond::{caching, outcome, problem, report, rpc};
use super::selector::Selector;
use super::sequel::Sequel;
use super::{Decisions, Meter, lone};
use crate::description::Description;
use crate::limiter::Group;
use crate::{Decision, Error};

pub(super) struct Policy {
    /// There is at least one.
    members: Vec<Member>,
    selector: Option<Selector>,
    /// Set if requests can take the fast path for a lone limit.
    pub(super) lone: Option<&'static Description>,
    /// Whether handlers get [`Decisions`].
    is_joined: bool,
    // Whether any member does each of these, so that a request need not look.
    pub(super) holds_requests: bool,
    is_metered: bool,
    pub(super) refunds: bool,
    sends_headers: bool,
    speaks_openai: bool,
}

pub(super) enum Verdict {
    Pass(Sequel),
    Refuse(Response<Bytes>),
}

impl Policy {
    pub(super) fn new(members: Vec<Member>, is_joined: bool) -> Self {
        Self {
            selector: Selector::new(&members),
            lone: members.first().filter(|_| !is_joined).and_then(lone::description),
            is_joined,
            holds_requests: members.iter().any(|member| !member.max_wait.is_zero()),
            is_metered: members.iter().any(|member| member.is_metered),
            refunds: members.iter().any(|member| member.refund_if.is_some()),
            sends_headers: members.iter().any(|member| member.style() != Headers::None),
            speaks_openai: members.iter().any(|member| member.style() == Headers::OpenAi),
            members,
        }
    }

    #[inline]
    pub(super) fn members(&self) -> &[Member] {
        &self.members
    }

    /// Adds each limit that applies to `group`. Returns the refusal of a request without a key.
    #[inline]
    pub(super) fn gather<'a>(
        &'a self,
        request: &mut request::Parts,
        group: &mut Group<'a>,
    ) -> Option<Verdict> {
        group.reserve(self.selector.as_ref().map_or(self.members.len(), Selector::usual_limits));
        let gathered = match &self.selector {
            Some(selector) => selector.gather(&self.members, request, group),
            None => (self.members.iter().enumerate()).try_for_each(|(place, member)| {
                member
                    .ask((place, None), request, group, false)
                    .or_else(|error| member.without_key(place, error))
            }),
        };
        let (place, error) = gathered.err()?;
        Some(self.fail(request, &self.members[place], error))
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
        if self.is_joined {
            extensions.get_or_insert_default::<Decisions>().add(group);
        }
        // Stacked layers share one, so that a handler reports to all of them.
        let meter = self.is_metered.then(|| extensions.get_or_insert_default::<Meter>().clone());
        let has_parts = !group.parts().is_empty();
        let needs_charge = (self.refunds || self.is_metered) && has_parts || group.has_open_parts();
        if !needs_charge {
            if !(self.sends_headers && has_parts) {
                return Verdict::Pass(Sequel::Nothing);
            }
            if let Some(headers) = Sequel::headers(request, group, |at| self.members[at].headers) {
                return Verdict::Pass(headers);
            }
        }
        Verdict::Pass(Sequel::More(Admission::new(self, request, group, meter)))
    }

    fn refuse(
        &self,
        request: &request::Parts,
        member: &Member,
        group: &Group,
        decision: Decision,
    ) -> Verdict {
        let mut reports = report::of(group, |origin| self.members[origin].headers);
        let (mut response, hook) = match rpc::Call::of(request) {
            Some(call) => (call.over_limit(&decision), None),
            None => (problem::over_limit(&decision, &reports), member.on_refusal.as_ref()),
        };
        response.extensions_mut().insert(decision);
        if self.is_joined {
            response.extensions_mut().get_or_insert_default::<Decisions>().add(group);
        }
        let meaning = (StatusCode::TOO_MANY_REQUESTS, decision.retry_after());
        self.finish(&mut response, meaning, request, hook);
        if self.speaks_openai && decision.never_fits() {
            headers::forbid_retry(response.headers_mut());
        }
        headers::write(&mut reports, response.headers_mut());
        Verdict::Refuse(response)
    }

    #[cold]
    pub(super) fn fail(&self, request: &request::Parts, member: &Member, error: Error) -> Verdict {
        let (mut response, hook) = match rpc::Call::of(request) {
            Some(call) => (call.failed(&error), None),
            None => (problem::failed(&error), member.on_refusal.as_ref()),
        };
        let meaning = (problem::explain(&error).0, error.retry_after());
        response.extensions_mut().insert(error);
        self.finish(&mut response, meaning, request, hook);
        Verdict::Refuse(response)
    }

    /// What each of the layer's own answers goes through. Fields that the hook sets stay.
    #[inline(always)]
    fn finish(
        &self,
        response: &mut Response<Bytes>,
        (status, wait): (StatusCode, Option<Duration>),
        request: &request::Parts,
        hook: Option<&RefusalHook>,
    ) {
        if let Some(hook) = hook {
            *response = hook(request, std::mem::take(response));
        }
        outcome::mark_refusal(response, status);
        let is_unset = |name, fields: &HeaderMap| hook.is_none() || !fields.contains_key(name);
        let fields = response.headers_mut();
        if is_unset(&CACHE_CONTROL, fields) {
            caching::forbid_storing(fields);
        }
        if let Some(wait) = wait.filter(|_| is_unset(&RETRY_AFTER, fields)) {
            headers::write_retry_after(wait, self.speaks_openai, fields);
        }
        // hyper leaves this to the service on HTTP/2.
        if request.method == Method::HEAD {
            let length = std::mem::take(response.body_mut()).len();
            let _ = response.headers_mut().try_insert(CONTENT_LENGTH, length.into());
        }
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
