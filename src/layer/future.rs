use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{Request, Response, request, response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::ResponseBody;
use super::policy::{Admission, Check, Policy, Verdict};
use crate::store::{Pending, Receipt, Reply};
use crate::{Decision, Limiter};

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
        Deciding { answer: Pending<(Decision, Receipt)>, waiting: Option<Box<Deciding<S, B>>> },
        Called { #[pin] future: F, admission: Option<Box<Admission>> },
        Refunding { refund: Pending<()>, waiting: Option<Box<Refunding<ResBody>>> },
        Refused { response: Option<Response<Bytes>> },
    }
}

/// A request that waits for its decision, with the service that was readied for it.
pub(super) struct Deciding<S, B> {
    pub(super) inner: S,
    pub(super) policy: Arc<Policy>,
    pub(super) check: Check<Limiter>,
    pub(super) head: request::Parts,
    pub(super) body: B,
}

/// A response that waits for its refund, so that the client's next request finds the room.
type Refunding<ResBody> = (response::Parts, ResBody, Box<Admission>);

impl<S: Service<Request<B>>, B, ResBody> ResponseFuture<S, B, ResBody> {
    pub(super) fn deciding(answer: Pending<(Decision, Receipt)>, waiting: Deciding<S, B>) -> Self {
        Self { state: State::Deciding { answer, waiting: Some(Box::new(waiting)) } }
    }

    #[inline]
    pub(super) fn called(future: S::Future, admission: Option<Box<Admission>>) -> Self {
        Self { state: State::Called { future, admission } }
    }

    pub(super) fn refused(response: Response<Bytes>) -> Self {
        Self { state: State::Refused { response: Some(response) } }
    }
}

impl<S, B, ResBody> Future for ResponseFuture<S, B, ResBody>
where
    S: Service<Request<B>, Response = Response<ResBody>>,
{
    type Output = Result<Response<ResponseBody<ResBody>>, S::Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.project().state;
        loop {
            let next = match state.as_mut().project() {
                StateProjection::Deciding { answer, waiting } => {
                    let answer = ready!(answer.as_mut().poll(cx));
                    let Deciding { mut inner, policy, check, mut head, body } =
                        *waiting.take().expect(POLLED_AGAIN);
                    match policy.judge(&mut head, &check.borrowed(), answer) {
                        Verdict::Refuse(response) => State::Refused { response: Some(response) },
                        Verdict::Pass(admission) => {
                            let future = inner.call(Request::from_parts(head, body));
                            State::Called { future, admission }
                        }
                    }
                }
                StateProjection::Called { future, admission } => {
                    let response = ready!(future.poll(cx))?;
                    let Some(mut admission) = admission.take() else {
                        return Poll::Ready(Ok(response.map(ResponseBody::inner)));
                    };
                    let (head, body) = response.into_parts();
                    match admission.refund(&head) {
                        None => return Poll::Ready(Ok(finish(head, body, &admission))),
                        Some(Reply::Ready(result)) => {
                            admission.refunded(result);
                            return Poll::Ready(Ok(finish(head, body, &admission)));
                        }
                        Some(Reply::Later(refund)) => {
                            let waiting = Some(Box::new((head, body, admission)));
                            State::Refunding { refund, waiting }
                        }
                    }
                }
                StateProjection::Refunding { refund, waiting } => {
                    let result = ready!(refund.as_mut().poll(cx));
                    let (head, body, mut admission) = *waiting.take().expect(POLLED_AGAIN);
                    admission.refunded(result);
                    return Poll::Ready(Ok(finish(head, body, &admission)));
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

fn finish<B>(
    mut head: response::Parts,
    body: B,
    admission: &Admission,
) -> Response<ResponseBody<B>> {
    admission.write_headers(&mut head);
    Response::from_parts(head, ResponseBody::inner(body))
}

impl<S: Service<Request<B>>, B, ResBody> fmt::Debug for ResponseFuture<S, B, ResBody> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
