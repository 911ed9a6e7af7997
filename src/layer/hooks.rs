//! The closures that a program gives a layer, and how a later one adds to an earlier one.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request};

use crate::Decision;

pub(super) type Hook<In, Out> = Arc<dyn Fn(&In) -> Out + Send + Sync>;
pub(super) type DecisionHook = Arc<dyn Fn(&request::Parts, &str, &Decision) + Send + Sync>;
pub(super) type RefusalHook =
    Arc<dyn Fn(&request::Parts, Response<Bytes>) -> Response<Bytes> + Send + Sync>;

/// Holds if either hook does.
pub(super) fn any<In: 'static>(earlier: Hook<In, bool>, later: Hook<In, bool>) -> Hook<In, bool> {
    Arc::new(move |input| earlier(input) || later(input))
}

/// Asks `later`, and `earlier` if that has no answer.
pub(super) fn last_to_answer<In: 'static, Out: 'static>(
    earlier: Hook<In, Option<Out>>,
    later: Hook<In, Option<Out>>,
) -> Hook<In, Option<Out>> {
    Arc::new(move |input| later(input).or_else(|| earlier(input)))
}

pub(super) fn both(earlier: DecisionHook, later: DecisionHook) -> DecisionHook {
    Arc::new(move |request, limiter, decision| {
        earlier(request, limiter, decision);
        later(request, limiter, decision);
    })
}

pub(super) fn chained(earlier: RefusalHook, later: RefusalHook) -> RefusalHook {
    Arc::new(move |request, response| later(request, earlier(request, response)))
}

/// Keeps a refusal's cause in its extensions, even if `hook` builds a response from nothing.
pub(super) fn keeping_cause<B: Into<Bytes>>(
    hook: impl Fn(&request::Parts, Response<Bytes>) -> Response<B> + Send + Sync + 'static,
) -> RefusalHook {
    Arc::new(move |request, response| {
        let cause = response.extensions().clone();
        let mut response = hook(request, response).map(Into::into);
        let added = std::mem::replace(response.extensions_mut(), cause);
        response.extensions_mut().extend(added);
        response
    })
}

/// Puts `hook` in `slot`, combined with the one that is already there.
pub(super) fn add<H>(slot: &mut Option<H>, hook: H, combine: fn(H, H) -> H) {
    *slot = Some(match slot.take() {
        Some(earlier) => combine(earlier, hook),
        None => hook,
    });
}
