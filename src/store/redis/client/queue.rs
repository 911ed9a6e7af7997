//! The calls that wait for one server, served in turns so that no key can starve the others.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::Error;
use crate::store::redis::script::{Answer, Request};
use crate::store::redis::url::Address;

/// Past this, a bigger batch saves little and only holds Redis up for longer.
const MAX_BATCH: usize = 64;
/// About what a server works off within the default deadline.
const MAX_WAITING: usize = 65_536;
const MAX_WAITING_ALIKE: usize = MAX_WAITING / 4;

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Call {
    pub(super) key: String,
    pub(super) request: Request,
    pub(super) manner: Manner,
}

/// While a cluster moves a slot, its keys are on two nodes and cannot share a script run.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Manner {
    Batched,
    Alone,
    /// Alone, and after `ASKING`.
    Asking,
}

#[derive(Clone)]
pub(super) enum Outcome {
    Answered(Answer),
    Failed(Error),
    /// The call did not run, so sending it again is safe.
    Redirected(Option<Address>, Manner),
}

pub(super) type Waiter = oneshot::Sender<Outcome>;
pub(super) type Job = (Arc<Call>, Waiter);

#[derive(Default)]
pub(super) struct Queue {
    /// The callers of each distinct call, with their order of arrival.
    lines: HashMap<Arc<Call>, VecDeque<(u64, Waiter)>>,
    turns: VecDeque<Arc<Call>>,
    waiting: usize,
    arrivals: u64,
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// How many calls have ever been queued.
    pub(super) fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Queues a call, unless the queue is full.
    pub(super) fn push(&mut self, call: Arc<Call>) -> Option<oneshot::Receiver<Outcome>> {
        if self.waiting >= MAX_WAITING {
            return None;
        }
        let line = match self.lines.entry(call) {
            Entry::Occupied(line) if line.get().len() >= MAX_WAITING_ALIKE => return None,
            Entry::Occupied(line) => line.into_mut(),
            Entry::Vacant(place) => {
                self.turns.push_back(place.key().clone());
                place.insert(VecDeque::new())
            }
        };
        let (waiter, outcome) = oneshot::channel();
        line.push_back((self.arrivals, waiter));
        self.arrivals += 1;
        self.waiting += 1;
        Some(outcome)
    }

    /// Takes one caller from each line in turn. Those who have given up are left out, so a call
    /// that timed out here is never sent.
    pub(super) fn take_batch(&mut self) -> Vec<Job> {
        let mut batch = Vec::with_capacity(self.waiting.min(MAX_BATCH));
        while batch.len() < MAX_BATCH
            && let Some(call) = self.turns.pop_front()
        {
            let Entry::Occupied(mut line) = self.lines.entry(call.clone()) else { continue };
            let next = line.get_mut().pop_front();
            if line.get().is_empty() {
                line.remove();
            } else {
                self.turns.push_back(call.clone());
            }
            if let Some((_, waiter)) = next {
                self.waiting -= 1;
                if !waiter.is_closed() {
                    batch.push((call, waiter));
                }
            }
        }
        batch
    }

    /// Gives a refusal to the callers who were already waiting to ask the same when it was sent.
    /// It is their exact answer too, and a flood on one key then costs Redis almost nothing.
    pub(super) fn share_refusal(&mut self, call: &Call, refusal: &Outcome, sent_at_arrival: u64) {
        let Some(line) = self.lines.get_mut(call) else { return };
        let earlier = line.partition_point(|&(arrival, _)| arrival < sent_at_arrival);
        self.waiting -= earlier;
        for (_, waiter) in line.drain(..earlier) {
            let _gave_up = waiter.send(refusal.clone());
        }
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        self.turns.clear();
        self.waiting = 0;
        for (_, waiter) in self.lines.drain().flat_map(|(_, line)| line) {
            let _gave_up = waiter.send(Outcome::Failed(error.clone()));
        }
    }
}
