use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response, request};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::admission::Admission;
use super::after_response::AfterResponse;
use super::policy::{Policy, Verdict};
use crate::Error;
use crate::limiter::{Boxed, Deciding, Group};

const POLLED_AGAIN: &str = "a response future was polled after it completed";

pin_project! {
    /// The future of a [`SlidingWindow`](super::SlidingWindow).
    pub struct ResponseFuture<S, B, ResBody>
    where
        S: Service<Request<B>>,
    {
        #[pin]
        state: State<S, B, S::Future, ResBody>,
    }
}

pin_project! {
    // Whatever only some requests need is boxed, because the future is copied several times.
    #[project = StateProjection]
    enum State<S, B, F, ResBody> {
        Deciding { decided: Deciding, pending: Option<Box<PendingRequest<S, B>>> },
        // Admitted after being held, and now waiting for the inner service to be ready.
        Readying { group: Box<RefundOnDrop>, pending: Option<Box<PendingRequest<S, B>>> },
        // Field order matters: dropping the handler may set the meter, so it goes first.
        Called { #[pin] future: F, after_response: AfterResponse },
        Refunding { refunds: Boxed<Result<(), Error>>, pending: Option<Box<Refunding<ResBody>>> },
        Refused { response: Option<Response<Bytes>> },
    }
}

/// A request that waits for its decision, with the service to call.
pub(super) struct PendingRequest<S, B> {
    pub(super) inner: S,
    pub(super) is_ready: bool,
    pub(super) policy: Arc<Policy>,
    pub(super) head: request::Parts,
    pub(super) body: B,
}

/// The charge of a request that has not reached the service, which is refunded if it never does.
struct RefundOnDrop(Group<'static>);

impl Drop for RefundOnDrop {
    fn drop(&mut self) {
        drop(self.0.refund_now(|_| true));
    }
}

/// A response that waits for its refund, so that the client's next request finds the room.
type Refunding<ResBody> = (Response<ResBody>, Box<Admission>);

impl<S: Service<Request<B>>, B: Body + Send + 'static> PendingRequest<S, B> {
    fn proceed<ResBody>(self, group: &mut Group) -> State<S, B, S::Future, ResBody> {
        let Self { mut inner, policy, mut head, body, .. } = self;
        match policy.apply_decisions(&mut head, group) {
            Verdict::Refuse(mut response) => {
                policy.uploads.discard(&head, body, &mut response);
                State::Refused { response: Some(response) }
            }
            Verdict::Pass(after_response) => State::Called {
                future: inner.call(Request::from_parts(head, body)),
                after_response,
            },
        }
    }
}

impl<S: Service<Request<B>>, B, ResBody> ResponseFuture<S, B, ResBody> {
    pub(super) fn deciding(decided: Deciding, pending: PendingRequest<S, B>) -> Self {
        Self { state: State::Deciding { decided, pending: Some(Box::new(pending)) } }
    }

    #[inline]
    pub(super) fn called(future: S::Future, after_response: AfterResponse) -> Self {
        Self { state: State::Called { future, after_response } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response: Some(response) } }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B, ResBody>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
    B: Body + Send + 'static,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let next = match state.as_mut().project() {
                StateProjection::Deciding { decided, pending } => {
                    let mut group = ready!(decided.as_mut().poll(cx));
                    let pending = pending.take().expect(POLLED_AGAIN);
                    if pending.is_ready || !group.may_pass() {
                        pending.proceed(&mut group)
                    } else {
                        State::Readying {
                            group: Box::new(RefundOnDrop(group)),
                            pending: Some(pending),
                        }
                    }
                }
                StateProjection::Readying { group, pending } => {
                    ready!(pending.as_mut().expect(POLLED_AGAIN).inner.poll_ready(cx))?;
                    pending.take().expect(POLLED_AGAIN).proceed(&mut group.0.take())
                }
                StateProjection::Called { future, after_response } => {
                    if !matches!(after_response, AfterResponse::Admission(_)) {
                        let response = ready!(future.poll(cx))?;
                        let mut response = response.map(|body| ResponseBody::inner(body, None));
                        after_response.write_headers(response.headers_mut());
                        return Poll::Ready(Ok(response));
                    }
                    let response = ready!(future.poll(cx));
                    let mut admission = after_response.take_admission().expect(POLLED_AGAIN);
                    if !admission.may_refund() {
                        return Poll::Ready(Ok(finish(response?, admission)));
                    }
                    let (mut head, body) = response?.into_parts();
                    let refunds = admission.refund(&mut head);
                    let response = Response::from_parts(head, body);
                    let Some(refunds) = refunds else {
                        return Poll::Ready(Ok(finish(response, admission)));
                    };
                    State::Refunding { refunds, pending: Some(Box::new((response, admission))) }
                }
                StateProjection::Refunding { refunds, pending } => {
                    let result = ready!(refunds.as_mut().poll(cx));
                    let (response, mut admission) = *pending.take().expect(POLLED_AGAIN);
                    admission.count_refunds(result);
                    return Poll::Ready(Ok(finish(response, admission)));
                }
                StateProjection::Refused { response } => {
                    let response = response.take().expect(POLLED_AGAIN);
                    return Poll::Ready(Ok(response.map(ResponseBody::refusal)));
                }
            };
            state.set(next);
        }
    }
}

#[inline(always)]
fn finish<B>(mut response: Response<B>, admission: Box<Admission>) -> Response<ResponseBody<B>> {
    admission.write_headers(response.headers_mut());
    let admission = Some(admission).filter(|admission| admission.outlives_headers());
    response.map(|body| ResponseBody::inner(body, admission))
}

impl<S: Service<Request<B>>, B, ResBody> fmt::Debug for ResponseFuture<S, B, ResBody> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
