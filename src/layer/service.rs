use std::fmt;
use std::task::{Context, Poll};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::ResponseBody;
use super::definition::PolicyHandle;
use super::future::{PendingRequest, ResponseFuture};
use super::policy::Verdict;
use crate::limiter::Group;

/// The service that a [`SlidingWindowLayer`](super::SlidingWindowLayer) makes.
///
/// Refusals and store failures become responses, so the error type is the inner service's.
#[derive(Clone)]
pub struct SlidingWindow<S> {
    pub(super) inner: S,
    pub(super) policy: PolicyHandle,
}

impl<S, B, ResBody> Service<Request<B>> for SlidingWindow<S>
where
    S: Service<Request<B>, Response = Response<ResBody>> + Clone,
    B: Body + Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, B, ResBody>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let policy = self.policy.load();
        let verdict = 'judged: {
            if let Some(verdict) = policy.try_single_limit(&mut head) {
                break 'judged verdict;
            }
            let mut group = Group::new();
            if let Some(refusal) = policy.select_limits(&mut head, &mut group) {
                break 'judged refusal;
            }
            let Some(decided) = group.decide(policy.may_wait) else {
                break 'judged policy.apply_decisions(&mut head, &mut group);
            };
            let mut inner = take_readied(&mut self.inner);
            // A request that is held must not keep what `poll_ready` reserved from others.
            let is_ready = !policy.may_wait;
            if !is_ready {
                drop(take_readied(&mut inner));
            }
            let pending = PendingRequest { inner, is_ready, policy: policy.clone(), head, body };
            return ResponseFuture::deciding(decided, pending);
        };
        match verdict {
            Verdict::Pass(after_response) => ResponseFuture::called(
                self.inner.call(Request::from_parts(head, body)),
                after_response,
            ),
            Verdict::Refuse(mut response) => {
                policy.uploads.discard(&head, body, &mut response);
                // Gives back what `poll_ready` reserved, such as a concurrency permit.
                drop(take_readied(&mut self.inner));
                ResponseFuture::refused(response)
            }
        }
    }
}

/// A clone is not ready, so the clone stays behind and the service that was polled moves on.
fn take_readied<S: Clone>(inner: &mut S) -> S {
    let clone = inner.clone();
    std::mem::replace(inner, clone)
}

impl<S: fmt::Debug> fmt::Debug for SlidingWindow<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlidingWindow")
            .field("inner", &self.inner)
            .field("limits", &self.policy.load().members())
            .finish_non_exhaustive()
    }
}

/// Lets one tonic service be wrapped by itself, and still be given to `add_service`.
#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for SlidingWindow<S> {
    const NAME: &'static str = S::NAME;
}
