//! The refunds, settlements and bans that wait for one server, in their order of arrival.

use std::collections::VecDeque;
use std::hash::BuildHasher;

use foldhash::HashMap;

use super::job::Job;
use crate::store::redis::script::Call;

/// They wait for as long as an outage lasts, so only their number bounds their memory.
const MAX_CORRECTIONS: usize = 262_144;

#[derive(Default)]
pub(super) struct Corrections {
    jobs: VecDeque<Job>,
    /// How many have ever left.
    taken: u64,
    /// By the hash of a key: the value of `taken` at which its last correction will have been sent.
    last_position: HashMap<u64, u64>,
}

impl Corrections {
    pub(super) fn len(&self) -> usize {
        self.jobs.len()
    }

    fn hash(&self, key: &str) -> u64 {
        self.last_position.hasher().hash_one(key)
    }

    /// Queues a job, or gives it back if there are too many.
    pub(super) fn push(&mut self, job: Job) -> Option<Job> {
        if self.len() >= MAX_CORRECTIONS {
            return Some(job);
        }
        self.last_position.insert(self.hash(job.call.key()), self.taken + self.len() as u64 + 1);
        self.jobs.push_back(job);
        None
    }

    pub(super) fn pop(&mut self) -> Option<Job> {
        let job = self.jobs.pop_front()?;
        self.taken += 1;
        let hash = self.hash(job.call.key());
        if self.last_position.get(&hash) == Some(&self.taken) {
            self.last_position.remove(&hash);
        }
        Some(job)
    }

    /// A mark for [`Self::has_passed`], which is reached once the queued corrections for the keys
    /// of `call` have been sent.
    pub(super) fn mark_for(&self, call: &Call) -> u64 {
        let keys = call.requests.iter().filter(|_| !self.jobs.is_empty());
        keys.filter_map(|(key, _)| self.last_position.get(&self.hash(key)).copied())
            .max()
            .unwrap_or(0)
    }

    pub(super) fn has_passed(&self, mark: u64) -> bool {
        self.taken >= mark
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.jobs.iter_mut()
    }

    pub(super) fn take_all(&mut self) -> impl Iterator<Item = Job> + use<> {
        self.taken += self.len() as u64;
        self.last_position = HashMap::default();
        std::mem::take(&mut self.jobs).into_iter()
    }

    pub(super) fn shrink_if_empty(&mut self, capacity: usize) {
        if self.jobs.is_empty() {
            self.jobs.shrink_to(capacity);
            self.last_position.shrink_to(capacity);
        }
    }
}
