//! A call, from when it is queued until it has an answer.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::backlog::{Backlog, Owed};
use crate::Error;
use crate::store::redis::script::{Answers, Call, Form, Kind};

/// While a cluster moves a slot, its keys are on two nodes and cannot share a script run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Routing {
    Batched,
    Alone,
    /// Alone, and after `ASKING`.
    Asking,
}

type Waiter = oneshot::Sender<Result<Answers, Error>>;

pub(super) struct Job {
    pub(super) call: Arc<Call>,
    pub(super) routing: Routing,
    pub(super) form: Form,
    /// When it came to its server, on that server's clock.
    pub(super) queued: Duration,
    /// Its sequence number in its server's queue.
    pub(super) arrival: u64,
    /// It must not be sent until this many corrections have left the queue, so that it sees earlier
    /// refunds of its keys.
    pub(super) corrections_mark: u64,
    /// How often it has been sent.
    pub(super) tries: u8,
    /// Whether it has been sent again after its server failed.
    pub(super) has_failed: bool,
    waiter: Option<Waiter>,
    /// Whether its caller stays for the answer, however long an outage holds it up.
    pub(super) needs_answer: bool,
    /// Set for a correction: a refund, a settlement or a ban.
    owed: Option<Owed>,
}

impl Job {
    pub(super) fn new(call: Arc<Call>, waiter: Option<Waiter>, backlog: &Arc<Backlog>) -> Self {
        Self {
            owed: matches!(call.kind(), Kind::Refund | Kind::Record | Kind::Ban)
                .then(|| backlog.owe()),
            call,
            routing: Routing::Batched,
            form: Form::Hash,
            queued: Duration::ZERO,
            arrival: 0,
            corrections_mark: 0,
            tries: 0,
            has_failed: false,
            waiter,
            needs_answer: false,
        }
    }

    /// Whether it is a refund, a settlement or a ban. Those wait out an outage, and are sent even
    /// if their caller has gone.
    pub(super) fn is_correction(&self) -> bool {
        self.owed.is_some()
    }

    /// Whether a caller is queueing this now, and not the client itself.
    pub(super) fn is_from_caller(&self) -> bool {
        self.tries == 0 && self.waiter.is_some()
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.waiter.as_ref().is_some_and(|waiter| !waiter.is_closed())
    }

    /// Gives the caller its answer. If the caller has gone, returns the refunds of what was charged.
    pub(super) fn answer(mut self, answers: Answers) -> Vec<Arc<Call>> {
        if let Some(owed) = self.owed.take() {
            owed.confirm();
        }
        match self.send_result(Ok(answers)) {
            Some(Ok(unread)) => self.call.undo(&unread),
            _ => Vec::new(),
        }
    }

    pub(super) fn fail(mut self, error: &Error) {
        let is_unread = self.send_result(Err(error.clone())).is_some();
        if let Some(owed) = self.owed.take() {
            owed.fail(is_unread.then_some(error));
        }
    }

    /// Stops the caller's wait with `cause`. A correction stays queued, so its caller gets `Ok`.
    pub(super) fn release(&mut self, cause: &Error) {
        if self.waiter.is_some() && !self.needs_answer {
            self.send_result(if self.is_correction() {
                Ok(Answers::default())
            } else {
                Err(cause.clone())
            });
        }
    }

    /// Sends the result to the caller, or returns it if the caller has gone.
    fn send_result(&mut self, result: Result<Answers, Error>) -> Option<Result<Answers, Error>> {
        match self.waiter.take() {
            Some(waiter) => waiter.send(result).err(),
            None => Some(result),
        }
    }
}
