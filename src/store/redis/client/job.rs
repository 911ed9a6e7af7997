//! A call, from when it is queued until it has an answer.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use crate::Error;
use crate::store::redis::script::{Answer, Form, Kind, Request};
use crate::telemetry::LostRefunds;

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Call {
    pub(crate) key: String,
    pub(crate) request: Request,
}

impl Call {
    pub(crate) fn new(key: String, request: Request) -> Arc<Self> {
        Arc::new(Self { key, request })
    }

    /// The refund of whatever this call charged.
    pub(crate) fn undo(&self, answer: &Answer) -> Option<Arc<Self>> {
        self.request.undo(answer).map(|refund| Self::new(self.key.clone(), refund))
    }
}

/// While a cluster moves a slot, its keys are on two nodes and cannot share a script run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Routing {
    Batched,
    Alone,
    /// Alone, and after `ASKING`.
    Asking,
}

type Waiter = oneshot::Sender<Result<Answer, Error>>;

pub(super) struct Job {
    pub(super) call: Arc<Call>,
    pub(super) routing: Routing,
    pub(super) form: Form,
    /// When it came to its server, on that server's clock.
    pub(super) queued: Duration,
    /// Its place in the order of arrival at its server's queue.
    pub(super) arrival: u64,
    /// How often it has been sent.
    pub(super) tries: u8,
    /// Whether it has been sent again after its server failed.
    pub(super) has_failed: bool,
    waiter: Option<Waiter>,
    /// Set for as long as this is a refund whose fate nobody has been told.
    owed: Option<Arc<LostRefunds>>,
}

impl Job {
    pub(super) fn new(
        call: Arc<Call>,
        waiter: Option<Waiter>,
        lost_refunds: &Arc<LostRefunds>,
    ) -> Self {
        Self {
            owed: (call.request.kind == Kind::Refund).then(|| lost_refunds.clone()),
            call,
            routing: Routing::Batched,
            form: Form::Hash,
            queued: Duration::ZERO,
            arrival: 0,
            tries: 0,
            has_failed: false,
            waiter,
        }
    }

    pub(super) fn is_refund(&self) -> bool {
        self.owed.is_some()
    }

    /// Whether a caller is queueing this now, and not the client itself.
    pub(super) fn is_from_caller(&self) -> bool {
        self.tries == 0 && self.waiter.is_some()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }

    /// Gives the caller its answer. If the caller has gone, returns the refund of what was charged.
    pub(super) fn answer(mut self, answer: Answer) -> Option<Arc<Call>> {
        self.owed = None;
        let unheard = self.tell(Ok(answer))?;
        self.call.undo(&unheard.ok()?)
    }

    pub(super) fn fail(mut self, error: &Error) {
        let is_unheard = self.tell(Err(error.clone())).is_some();
        if let Some(lost_refunds) = self.owed.take().filter(|_| is_unheard) {
            lost_refunds.report(error);
        }
    }

    /// Lets the caller go before there is an answer. A refund is still owed, so that is no error.
    pub(super) fn release(&mut self, cause: &Error) {
        if self.waiter.is_some() {
            self.tell(if self.is_refund() { Ok(Answer::default()) } else { Err(cause.clone()) });
        }
    }

    /// Returns the news if nobody is there to hear it.
    fn tell(&mut self, news: Result<Answer, Error>) -> Option<Result<Answer, Error>> {
        match self.waiter.take() {
            Some(waiter) => waiter.send(news).err(),
            None => Some(news),
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        if let Some(lost_refunds) = &self.owed {
            lost_refunds.report("Redis never confirmed it");
        }
    }
}
