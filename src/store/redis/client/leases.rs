//! The slots in flight that this replica holds.
//!
//! On Redis a slot is an entry in a window of [`Quota::LEASE`], so a dead replica's slots expire. A
//! live one renews each in good time, by recording it anew and refunding the old entry.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use foldhash::HashMap;
use futures_util::FutureExt;
use tokio::sync::{Notify, oneshot};

use super::job::Job;
use super::router::Router;
use crate::Quota;
use crate::few::Few;
use crate::log::Stamp;
use crate::quota::Nanos;
use crate::store::redis::script::{Answer, Call, Request};
use crate::sync::lock;

/// A third of a lease, so that one survives an outage of twice this.
const RENEW_AFTER: Nanos = Quota::LEASE.as_nanos() as Nanos / 3;
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Leases {
    router: Arc<Router>,
    table: Mutex<LeaseTable>,
    taken: Notify,
}

#[derive(Default)]
struct LeaseTable {
    by_id: HashMap<u64, Lease>,
    last_id: u64,
}

struct Lease {
    key: String,
    slots: u64,
    /// Its entry on Redis, unless that is being renewed, has been lost or was never made.
    entry: Option<Stamp>,
    /// `None` while it is being renewed.
    due: Option<Nanos>,
}

impl Leases {
    pub(super) fn start(router: Arc<Router>) -> Arc<Self> {
        let leases = Arc::new(Self { router, table: Mutex::default(), taken: Notify::new() });
        leases.router.runtime.spawn(leases.clone().keep_renewing());
        leases
    }

    fn table(&self) -> MutexGuard<'_, LeaseTable> {
        lock(&self.table)
    }

    /// Returns the lease's id. Slots that were admitted in an outage get their entry after it.
    pub(crate) fn take(&self, key: String, slots: u64, entry: Option<Stamp>) -> u64 {
        let due = Some(entry.map_or(0, |_| self.router.settings.now() + RENEW_AFTER));
        let LeaseTable { by_id, last_id } = &mut *self.table();
        *last_id += 1;
        by_id.insert(*last_id, Lease { key, slots, entry, due });
        self.taken.notify_one();
        *last_id
    }

    /// Gives up some of a lease's slots, and returns the entry to refund them from.
    pub(crate) fn release(&self, id: u64, slots: u64) -> Option<Stamp> {
        let by_id = &mut self.table().by_id;
        let lease = by_id.get_mut(&id)?;
        lease.slots = lease.slots.saturating_sub(slots);
        if lease.slots > 0 { lease.entry } else { by_id.remove(&id)?.entry }
    }

    async fn keep_renewing(self: Arc<Self>) {
        loop {
            if self.table().by_id.is_empty() {
                self.taken.notified().await;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            let now = self.router.settings.now();
            let by_id = &mut self.table().by_id;
            for (&id, lease) in by_id.iter_mut() {
                if lease.due.is_some_and(|due| due <= now) && !self.router.is_down_for(&lease.key) {
                    lease.due = None;
                    let (key, slots, old) = (lease.key.clone(), lease.slots, lease.entry.take());
                    // Slots that are released meanwhile are refunded only when this ends.
                    let (work, renewal) =
                        (self.router.backlog.begin_work(), self.clone().renew(id, key, slots, old));
                    tokio::spawn(renewal.map(|()| drop(work)));
                }
            }
            by_id.shrink_to(2 * by_id.len());
        }
    }

    /// If the answer is lost, the old entry is never refunded, because that may have happened. The
    /// slots then count twice until it expires.
    async fn renew(self: Arc<Self>, id: u64, key: String, slots: u64, old: Option<Stamp>) {
        let record = Request::record(&Quota::in_flight(1), slots);
        let requests = [Some(record), old.map(|old| Request::refund(slots, old))];
        let requests: Few<_> = requests.into_iter().flatten().map(|it| (key.clone(), it)).collect();
        let (waiter, answers) = oneshot::channel();
        let mut job = Job::new(Call::of(requests, true), Some(waiter), &self.router.backlog);
        job.needs_answer = true;
        self.router.submit(job);
        let answer = answers.await.ok().and_then(|answers| answers.ok()?.first().cloned());

        let was_reset = answer.as_ref().zip(old).is_some_and(|(answer, old)| {
            answer.version().follows_reset && answer.stamp().generation != old.generation
        });
        let entry = answer.as_ref().map(Answer::stamp);
        let released = slots - self.renewed(id, entry, was_reset);
        if let Some(entry) = entry.filter(|_| released > 0) {
            self.router.submit_detached(Call::new(key, Request::refund(released, entry)));
        }
    }

    /// Returns the slots that the lease still has.
    fn renewed(&self, id: u64, entry: Option<Stamp>, was_reset: bool) -> u64 {
        // After a failure, the next try comes soon, but not at once.
        let pause = if entry.is_some() { RENEW_AFTER } else { RENEW_AFTER / 4 };
        let due = Some(self.router.settings.now() + pause);
        let by_id = &mut self.table().by_id;
        if was_reset {
            by_id.remove(&id);
        }
        by_id.get_mut(&id).map_or(0, |lease| {
            (lease.entry, lease.due) = (entry, due);
            lease.slots
        })
    }
}
