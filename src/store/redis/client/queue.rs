//! The calls that wait for one server, served in turns so that no key can starve the others.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use super::corrections::Corrections;
use super::job::Job;
use crate::Error;
use crate::store::redis::script::{Answers, Call};

/// The most requests in a batch. A bigger one saves little, and blocks Redis for longer.
const MAX_BATCH: usize = 64;
/// The most identical checks that go in one turn. They share a step, and so count as one request.
const MAX_SHARERS: usize = 64;
/// The most callers in a batch. They all wake at once, and Redis may be idle while this process
/// serves them.
const MAX_CALLERS: usize = 128;
/// About what a server works off in the time that a call may wait by default.
const MAX_WAITING: usize = 262_144;
const MAX_WAITING_ALIKE: usize = MAX_WAITING / 4;

#[derive(Default)]
pub(super) struct Queue {
    /// The callers of each distinct call, in their order of arrival.
    lines: HashMap<Arc<Call>, VecDeque<Job>>,
    turns: VecDeque<Arc<Call>>,
    waiting: usize,
    arrivals: u64,
    corrections: Corrections,
    /// No caller has been waiting since before this.
    earliest: Duration,
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.turns.is_empty() && self.corrections.len() == 0
    }

    /// How many calls have ever been queued.
    pub(super) fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Queues a job, or gives it back if the queue is full.
    pub(super) fn push(&mut self, mut job: Job) -> Option<Job> {
        self.earliest = self.earliest.min(job.queued);
        if job.is_correction() {
            return self.corrections.push(job);
        }
        if self.waiting >= MAX_WAITING {
            return Some(job);
        }
        let line = match self.lines.entry(job.call.clone()) {
            Entry::Occupied(line) if line.get().len() >= MAX_WAITING_ALIKE => return Some(job),
            Entry::Occupied(line) => line.into_mut(),
            Entry::Vacant(place) => {
                self.turns.push_back(job.call.clone());
                place.insert(VecDeque::with_capacity(1))
            }
        };
        (job.arrival, job.corrections_mark) = (self.arrivals, self.corrections.mark_for(&job.call));
        line.push_back(job);
        self.arrivals += 1;
        self.waiting += 1;
        None
    }

    /// Takes some corrections, and then callers from each line in turn. A call never overtakes an
    /// earlier correction for its own keys. Callers who have gone are dropped.
    pub(super) fn take_batch(&mut self) -> Vec<Job> {
        let corrections = self.corrections.len().min(MAX_BATCH - self.waiting.min(MAX_BATCH / 2));
        let mut batch = Vec::with_capacity(MAX_CALLERS.min(corrections + self.waiting));
        batch.extend(std::iter::from_fn(|| self.corrections.pop()).take(corrections));
        let (mut requests, mut passed_over) = (corrections, 0);
        while requests < MAX_BATCH
            && batch.len() < MAX_CALLERS
            && passed_over < MAX_BATCH
            && let Some(call) = self.turns.pop_front()
        {
            let Entry::Occupied(mut line) = self.lines.entry(call) else { continue };
            let (most, before) =
                (if line.key().may_share() { MAX_SHARERS } else { 1 }, batch.len());
            let may_go = |job: &&Job| self.corrections.has_passed(job.corrections_mark);
            let going = line.get().iter().take(most).take_while(may_go).count();
            batch.extend(line.get_mut().drain(..going).filter(Job::is_awaited));
            self.waiting -= going;
            passed_over += usize::from(going == 0 && !line.get().is_empty());
            requests += if batch.len() > before { line.key().requests.len() } else { 0 };
            if line.get().is_empty() {
                line.remove();
            } else {
                self.turns.push_back(line.key().clone());
            }
        }
        if self.turns.is_empty() {
            self.give_back_memory();
        }
        batch
    }

    /// Gives a refusal to the callers who were already waiting to ask the same when it was sent.
    /// It is their exact answer too, and a flood on one key then costs Redis almost nothing.
    pub(super) fn share_refusal(&mut self, call: &Call, refusal: &Answers, sent_at_arrival: u64) {
        let Some(line) = self.lines.get_mut(call) else { return };
        let earlier = line.partition_point(|job| job.arrival < sent_at_arrival);
        self.waiting -= earlier;
        let mut refusal = refusal.clone();
        refusal.iter_mut().for_each(|answer| answer.starts_ban = false);
        line.drain(..earlier).for_each(|job| drop(job.answer(refusal.clone())));
    }

    /// Fails the callers who queued before `time`. Corrections stay queued.
    pub(super) fn release_before(&mut self, time: Duration, cause: impl FnOnce() -> Error) {
        if time <= self.earliest {
            return;
        }
        let (cause, mut earliest) = (cause(), Duration::MAX);
        let mut stays = |job: &mut Job| {
            if job.queued < time {
                job.release(&cause);
            } else {
                earliest = earliest.min(job.queued);
            }
            job.is_awaited()
        };
        self.corrections.iter_mut().for_each(|job| _ = stays(job));
        self.lines.retain(|_, line| {
            line.retain_mut(&mut stays);
            !line.is_empty()
        });
        self.turns.retain(|call| self.lines.contains_key(call));
        self.waiting = self.lines.values().map(VecDeque::len).sum();
        self.earliest = earliest;
    }

    pub(super) fn take_corrections(&mut self) -> impl Iterator<Item = Job> + use<> {
        self.corrections.take_all()
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Job> + use<> {
        let lines = std::mem::take(&mut self.lines);
        (self.turns, self.waiting) = (VecDeque::new(), 0);
        self.take_corrections().chain(lines.into_values().flatten())
    }

    /// A burst can leave tens of megabytes of empty tables behind.
    fn give_back_memory(&mut self) {
        const KEPT: usize = 64 * MAX_BATCH;
        self.lines.shrink_to(KEPT);
        self.turns.shrink_to(KEPT);
        self.corrections.shrink_if_empty(KEPT);
    }
}
