//! Calls to a store that must not stop halfway when their caller goes.

use tokio::runtime::Handle;

use crate::Error;
use crate::store::Pending;

/// Awaits `call`. If the returned future is dropped first, a task sees the call through and gives
/// its answer to `unclaimed`.
pub(super) fn finish_even_if_dropped<T, F>(
    call: Pending<T>,
    unclaimed: F,
) -> impl Future<Output = Result<T, Error>>
where
    T: Send + 'static,
    F: FnOnce(T) + Send + 'static,
{
    let mut guard = Guard { call, unclaimed: Some(unclaimed) };
    std::future::poll_fn(move |context| {
        let guard = &mut guard;
        let answer = guard.call.as_mut().poll(context);
        guard.unclaimed.take_if(|_| answer.is_ready());
        answer
    })
}

struct Guard<T: Send + 'static, F: FnOnce(T) + Send + 'static> {
    call: Pending<T>,
    unclaimed: Option<F>,
}

impl<T: Send + 'static, F: FnOnce(T) + Send + 'static> Drop for Guard<T, F> {
    fn drop(&mut self) {
        if let (Some(unclaimed), Ok(runtime)) = (self.unclaimed.take(), Handle::try_current()) {
            let call = std::mem::replace(&mut self.call, Box::pin(std::future::pending()));
            runtime.spawn(async move { call.await.map(unclaimed) });
        }
    }
}
