//! Deals with an answer that arrives just as its caller goes away.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::backlog::Backlog;
use super::failure::stopped;
use super::router::Router;
use crate::Error;
use crate::store::redis::script::{Answers, Call};

pub(super) type Receiver = oneshot::Receiver<Result<Answers, Error>>;

/// Awaits `answer`. If the future is dropped with the answer already there, `if_unread` gets it.
fn guarded(
    answer: Receiver,
    if_unread: impl FnMut(Result<Answers, Error>),
) -> impl Future<Output = Result<Answers, Error>> {
    let mut guard = Guard { answer, if_unread };
    async move {
        let guard = &mut guard;
        (&mut guard.answer).await.unwrap_or_else(|_| Err(stopped()))
    }
}

struct Guard<F: FnMut(Result<Answers, Error>)> {
    answer: Receiver,
    if_unread: F,
}

impl<F: FnMut(Result<Answers, Error>)> Drop for Guard<F> {
    fn drop(&mut self) {
        self.answer.close();
        if let Ok(unread) = self.answer.try_recv() {
            (self.if_unread)(unread);
        }
    }
}

/// Awaits a check's answer, or else refunds what it has charged.
pub(super) fn check(
    answer: Receiver,
    call: &Call,
    router: &Router,
) -> impl Future<Output = Result<Answers, Error>> {
    guarded(answer, |unread| {
        let refunds = unread.iter().flat_map(|answers| call.undo(answers));
        refunds.for_each(|refund| router.submit_detached(refund));
    })
}

/// Awaits a correction's answer, or else reports its failure.
pub(super) fn correction(
    answer: Receiver,
    backlog: Arc<Backlog>,
) -> impl Future<Output = Result<Answers, Error>> {
    guarded(answer, move |unread| _ = unread.inspect_err(|it| backlog.report_lost(it)))
}
