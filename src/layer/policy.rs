//! What a layer does with each request, apart from the futures that carry it there.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_LENGTH, RETRY_AFTER};
use http::{Extensions, HeaderMap, Method, Response, StatusCode, request};

use super::admission::Admission;
use super::after_response::AfterResponse;
use super::hooks::RefusalHook;
use super::member::Member;
use super::respond::headers::{self, Headers};
use super::respond::{caching, outcome, problem, report, rpc};
use super::selector::Selector;
use super::upload::Uploads;
use super::{Decisions, Meter, single_limit};
use crate::description::Description;
use crate::limiter::Group;
use crate::{Decision, Error};

pub(super) struct Policy {
    /// There is at least one.
    members: Vec<Member>,
    selector: Option<Selector>,
    /// Set if requests can take the fast path in `single_limit.rs`.
    pub(super) single_limit: Option<&'static Description>,
    /// Whether handlers get [`Decisions`].
    is_joined: bool,
    // Whether any member does each of these, so that a request need not look.
    pub(super) may_wait: bool,
    is_metered: bool,
    pub(super) refunds: bool,
    sends_headers: bool,
    uses_openai_headers: bool,
    pub(super) uploads: Uploads,
}

pub(super) enum Verdict {
    Pass(AfterResponse),
    Refuse(Response<Bytes>),
}

impl Policy {
    pub(super) fn new(members: Vec<Member>, is_joined: bool) -> Self {
        Self {
            selector: Selector::new(&members),
            single_limit: members
                .first()
                .filter(|_| !is_joined)
                .and_then(single_limit::description),
            is_joined,
            may_wait: members.iter().any(|member| !member.max_wait.is_zero()),
            is_metered: members.iter().any(|member| member.is_metered),
            refunds: members.iter().any(|member| member.refund_if.is_some()),
            sends_headers: members.iter().any(|member| member.style() != Headers::None),
            uses_openai_headers: members.iter().any(|member| member.style() == Headers::OpenAi),
            uploads: Uploads::default(),
            members,
        }
    }

    #[inline]
    pub(super) fn members(&self) -> &[Member] {
        &self.members
    }

    /// Adds each limit that applies to `group`. Returns the refusal of a request without a key.
    #[inline]
    pub(super) fn select_limits<'a>(
        &'a self,
        request: &mut request::Parts,
        group: &mut Group<'a>,
    ) -> Option<Verdict> {
        group.reserve(self.selector.as_ref().map_or(self.members.len(), Selector::expected_limits));
        let selected = match &self.selector {
            Some(selector) => selector.select_limits(&self.members, request, group),
            None => (self.members.iter().enumerate()).try_for_each(|(member_index, member)| {
                let key = |_: &Group| member.extractor.extract(request);
                member
                    .ask((member_index, None), request, key, (group, false))
                    .or_else(|error| member.handle_key_error(member_index, error))
            }),
        };
        let (member_index, error) = selected.err()?;
        Some(self.fail(request, &self.members[member_index], error))
    }

    /// Turns a decided group into a refusal, or fills the request's extensions. The group's charges
    /// are moved out if the response will need them.
    #[inline]
    pub(super) fn apply_decisions(
        self: &Arc<Self>,
        request: &mut request::Parts,
        group: &mut Group,
    ) -> Verdict {
        for part in group.parts() {
            let (member, limiter) = (&self.members[part.member_index], part.limiter.name());
            match &part.answer {
                Some(Ok(decision)) => {
                    member.report_decision(request, (limiter, part.cost), decision)
                }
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
                return self.refuse(request, &self.members[part.member_index], group, *decision);
            }
            Some((part, Err(error))) => {
                return self.fail(request, &self.members[part.member_index], error.clone());
            }
            None => show_dry_run(extensions, group),
        }
        if self.is_joined {
            extensions.get_or_insert_default::<Decisions>().add(group);
        }
        // Stacked layers share one, so that a handler reports to all of them.
        let meter = self.is_metered.then(|| extensions.get_or_insert_default::<Meter>().clone());
        let has_parts = !group.parts().is_empty();
        let needs_charge =
            (self.refunds || self.is_metered) && has_parts || group.has_unsettled_parts();
        if !needs_charge {
            if !(self.sends_headers && has_parts) {
                return Verdict::Pass(AfterResponse::Nothing);
            }
            if let Some(headers) =
                AfterResponse::headers(request, group, |at| self.members[at].headers)
            {
                return Verdict::Pass(headers);
            }
        }
        Verdict::Pass(AfterResponse::Admission(Admission::new(self, request, group, meter)))
    }

    fn refuse(
        &self,
        request: &request::Parts,
        member: &Member,
        group: &Group,
        decision: Decision,
    ) -> Verdict {
        let mut reports = report::of(group, |member_index| self.members[member_index].headers);
        let (mut response, hook) = match rpc::Call::of(request) {
            Some(call) => (call.over_limit(&decision), None),
            None => (
                problem::over_limit(&decision, &reports, self.uses_openai_headers),
                member.on_refusal.as_ref(),
            ),
        };
        response.extensions_mut().insert(decision);
        if self.is_joined {
            response.extensions_mut().get_or_insert_default::<Decisions>().add(group);
        }
        let status_and_wait = (StatusCode::TOO_MANY_REQUESTS, decision.retry_after());
        self.finish(&mut response, status_and_wait, request, hook);
        if self.uses_openai_headers {
            headers::forbid_useless_retry(&decision, response.headers_mut());
        }
        headers::write(&mut reports, response.headers_mut());
        Verdict::Refuse(response)
    }

    #[cold]
    pub(super) fn fail(&self, request: &request::Parts, member: &Member, error: Error) -> Verdict {
        let (mut response, hook) = match rpc::Call::of(request) {
            Some(call) => (call.failed(&error), None),
            None => (problem::failed(&error, self.uses_openai_headers), member.on_refusal.as_ref()),
        };
        let status_and_wait = (problem::explain(&error).0, error.retry_after());
        response.extensions_mut().insert(error);
        self.finish(&mut response, status_and_wait, request, hook);
        Verdict::Refuse(response)
    }

    /// Runs the refusal hook, and adds the headers that every refusal has, unless the hook has set
    /// them.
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
            headers::write_retry_after(wait, self.uses_openai_headers, fields);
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
