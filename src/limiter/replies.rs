//! Ways to wait for a store's replies.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

use tokio::runtime::Handle;

use crate::Error;
use crate::store::Reply;

pub(crate) type Boxed<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Waits for all at once, so that they share a round trip.
pub(super) async fn join<T>(mut replies: Vec<Reply<T>>) -> Vec<Result<T, Error>> {
    poll_fn(|context| {
        let mut progress = Poll::Ready(());
        for reply in &mut replies {
            let Reply::Later(later) = reply else { continue };
            match later.as_mut().poll(context) {
                Poll::Ready(answer) => *reply = Reply::Ready(answer),
                Poll::Pending => progress = Poll::Pending,
            }
        }
        progress
    })
    .await;
    let answer = |reply| if let Reply::Ready(answer) = reply { Some(answer) } else { None };
    replies.into_iter().filter_map(answer).collect()
}

/// One reply for all, which is the first error if there is any.
#[inline]
pub(super) fn all_done(replies: impl IntoIterator<Item = Reply<()>>) -> Reply<()> {
    let mut open = replies.into_iter().filter(|reply| !matches!(reply, Reply::Ready(Ok(()))));
    let Some(first) = open.next() else { return Reply::Ready(Ok(())) };
    let Some(second) = open.next() else { return first };
    let open = [first, second].into_iter().chain(open).collect();
    Reply::later(async { join(open).await.into_iter().collect() })
}

/// Awaits `call`. If the returned future is dropped first, a task sees the call through and gives
/// its answer to `unclaimed`.
pub(super) fn finish_even_if_dropped<T: Send + 'static>(
    call: Boxed<T>,
    unclaimed: fn(T),
) -> impl Future<Output = T> {
    let mut guard = FinishOnDrop { call, unclaimed: Some(unclaimed) };
    poll_fn(move |context| {
        let guard = &mut guard;
        // A call that panics must not be polled again.
        let unclaimed = guard.unclaimed.take();
        let answer = guard.call.as_mut().poll(context);
        guard.unclaimed = unclaimed.filter(|_| answer.is_pending());
        answer
    })
}

struct FinishOnDrop<T: Send + 'static> {
    call: Boxed<T>,
    unclaimed: Option<fn(T)>,
}

impl<T: Send + 'static> Drop for FinishOnDrop<T> {
    fn drop(&mut self) {
        if let Some(unclaimed) = self.unclaimed.take()
            && let Ok(runtime) = Handle::try_current()
        {
            let call = std::mem::replace(&mut self.call, Box::pin(std::future::pending()));
            runtime.spawn(async move { unclaimed(call.await) });
        }
    }
}
