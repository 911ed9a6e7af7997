use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::clock::Clock;
use super::table::{Entry, Table};
use super::{Check, Extended, LogId, Receipt, Reply, Store, Tally, assert_no_clones};
use crate::log::{Log, Stamp};
use crate::quota::Nanos;
use crate::{Decision, Error, Quota, Usage};

pub(super) const DEFAULT_MAX_BYTES: usize = 512 << 20;

/// Keeps logs in this process. Decisions are ready at once, and need no runtime.
///
/// Clones share their logs and settings, so set a store up before you clone it. Idle keys are
/// dropped a few shards at a time in the course of other calls; there is no task to start.
///
/// ```
/// use tower_sliding_window::{Limiter, MemoryStore, Quota};
///
/// // Two limiters with separate budgets, under one memory cap.
/// let store = MemoryStore::new().max_bytes(64 << 20);
/// let reads = Limiter::with_store("reads", Quota::per_second(100), store.clone());
/// let writes = Limiter::with_store("writes", Quota::per_second(10), store);
/// ```
#[derive(Clone)]
pub struct MemoryStore {
    table: Arc<Table<Log>>,
    clock: Clock,
}

impl MemoryStore {
    /// An empty store with a cap of 512 MiB, on Tokio's clock.
    pub fn new() -> Self {
        Self { table: Arc::new(Table::new(DEFAULT_MAX_BYTES)), clock: Clock::tokio() }
    }

    /// An empty store like this one, with another memory cap.
    ///
    /// At the cap, the lightest keys move to counters that they share, which take up to a fifth
    /// more. Those keys, and new ones, may then be counted too high, but never too low. Heavy keys
    /// stay exact for as long as they fit. [Give the process](crate::guide::memory#sizing-it) 1.3 times
    /// the cap.
    ///
    /// # Panics
    ///
    /// If the store has clones, which would no longer share its logs.
    #[must_use]
    #[track_caller]
    pub fn max_bytes(self, max_bytes: usize) -> Self {
        assert_no_clones(&self.table, "MemoryStore::new");
        Self { table: Arc::new(Table::new(max_bytes)), ..self }
    }

    /// An empty store like this one, which reads the time since any fixed moment from `clock`.
    ///
    /// If the clock steps back, the store's time stands still until it has caught up.
    ///
    /// ```
    /// use std::time::Instant;
    /// use tower_sliding_window::MemoryStore;
    ///
    /// let start = Instant::now();
    /// let store = MemoryStore::new().clock(move || start.elapsed());
    /// ```
    ///
    /// # Panics
    ///
    /// If the store has clones, which would no longer share its logs.
    #[must_use]
    #[track_caller]
    pub fn clock(self, clock: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        assert_no_clones(&self.table, "MemoryStore::new");
        Self { table: Arc::new(Table::new(self.table.max_bytes())), clock: Clock::custom(clock) }
    }

    /// How many keys are held, including idle ones that await clean-up.
    pub fn keys_held(&self) -> usize {
        self.table.len()
    }

    /// The heap memory in use, with the counters that keys share at the cap.
    pub fn bytes_held(&self) -> usize {
        self.table.bytes()
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl MemoryStore {
    /// `store` as a `MemoryStore`, if it is one, so that its calls can be inlined.
    pub(crate) fn downcast(store: &dyn Store) -> Option<&Self> {
        let store: &dyn Any = store;
        store.downcast_ref().or_else(|| Self::downcast(&**store.downcast_ref::<Arc<dyn Store>>()?))
    }

    #[inline(always)]
    pub(crate) fn check_now(
        &self,
        id: LogId<'_>,
        quota: &Quota,
        cost: u64,
    ) -> Result<(Decision, Receipt), Error> {
        let reading = self.clock.now();
        let mut entry = self.table.entry(id.in_process(), reading);
        let now = entry.now;
        if let Some(log) = entry.known()
            && let Some(decision) = log.decide_fast(quota, cost, now)
        {
            if decision.is_allowed() {
                log.record_fast(now);
            }
            return Ok(answer(decision, log.stamp(now), reading));
        }
        // Not a tail call: that would force the fast path's result through memory too, which is
        // slower.
        let (decision, receipt) = self.check_slow_path(entry, (quota, cost), reading)?;
        Ok((decision, receipt))
    }

    /// One step of the fast path for groups. If the check fits, calls `others` for the rest of the
    /// group while this key is locked, and records the check if they fit too. Returns `None`, with
    /// nothing recorded, on a refusal, a contended lock or an unknown key.
    ///
    /// [`Self::keep_to_the_cap`] comes next, once the whole group is done.
    #[inline(always)]
    pub(crate) fn admit_with(
        &self,
        Check { log: id, quota, cost }: Check<'_>,
        instant: &mut Option<Instant>,
        others: impl FnOnce(&mut Option<Instant>) -> bool,
    ) -> Option<(Decision, Receipt)> {
        let reading = self.clock.now_with(instant);
        let mut entry = self.table.try_entry(id.in_process(), reading)?;
        let now = entry.now;
        let log = entry.known()?;
        if let Some(decision) = log.decide_fast(quota, cost, now) {
            (decision.is_allowed() && others(instant)).then(|| log.record_fast(now))?;
            return Some(answer(decision, log.stamp(now), reading));
        }
        entry.update_known_uncapped(|log, now| {
            let decision = log.count(quota, cost, now);
            let is_admitted = decision.is_allowed() && log.banned_until() <= now && others(instant);
            is_admitted.then(|| log.record_uncapped(quota, cost, now))?;
            Some(answer(decision, log.stamp(now), reading))
        })?
    }

    #[inline]
    pub(crate) fn keep_to_the_cap(&self) {
        if !self.table.may_grow(0) {
            self.table.keep_to_the_cap(self.clock.now());
        }
    }

    fn entry(&self, id: LogId<'_>) -> Entry<'_, Log> {
        self.table.entry(id.in_process(), self.clock.now())
    }

    #[inline(never)]
    fn check_slow_path(
        &self,
        entry: Entry<'_, Log>,
        (quota, cost): (&Quota, u64),
        reading: Nanos,
    ) -> Result<(Decision, Receipt), Error> {
        entry.update(quota.windows(), |log, now| {
            let decision = log.check(quota, cost, now, &|bytes| self.table.may_grow(bytes))?;
            Ok(answer(decision, log.stamp(now), reading))
        })
    }
}

#[inline]
fn answer(decision: Decision, stamp: Stamp, reading: Nanos) -> (Decision, Receipt) {
    // The log's time is ahead of the clock if that stepped back. Callers wait by the clock, so add
    // the gap.
    let is_timed = decision.window > 0 || decision.is_banned();
    let wait = decision.wait + if is_timed { stamp.time - reading } else { 0 };
    (Decision { wait, ..decision }, Receipt([stamp.time, stamp.generation, 0, 0]))
}

impl Store for MemoryStore {
    fn check(&self, id: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        Reply::Ready(self.check_now(id, quota, cost))
    }

    fn refund(&self, id: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        let Receipt([time, generation, ..]) = receipt;
        let refund = |log: &mut Log, now| log.refund(Stamp { time, generation }, cost, now);
        self.entry(id).visit(refund);
        Reply::Ready(Ok(()))
    }

    fn usage(&self, id: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        let reading = self.clock.now();
        Reply::Ready(Ok(self.table.entry(id.in_process(), reading).visit(|log, now| {
            log.expire(now);
            let by_the_clock =
                |tally: Tally| Tally { wait_nanos: tally.wait_nanos + now - reading, ..tally };
            let tallies = log.tallies(quota, 1, now).map(by_the_clock);
            let ban_left = log.ban_left(if log.banned_until() > now { reading } else { now });
            Usage::from_tallies(quota, tallies).with_ban(ban_left)
        })))
    }

    fn reset(&self, id: LogId<'_>) -> Reply<()> {
        Reply::Ready(self.entry(id).reset(Log::reset))
    }

    fn extended(&self) -> Option<&dyn Extended> {
        Some(self)
    }
}

impl Extended for MemoryStore {
    #[inline]
    fn id(&self) -> usize {
        Arc::as_ptr(&self.table).addr()
    }

    fn check_all(
        &self,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        let reading = self.clock.now();
        let keys = checks.iter().map(|check| (check.log.in_process(), check.quota.windows()));
        let mut answers = Vec::with_capacity(checks.len());
        self.table.update_all(keys, reading, |logs, now| {
            for (Check { quota, cost, .. }, log) in checks.iter().zip(&mut *logs) {
                let decision = log.value.decide(quota, *cost, now);
                answers.push(answer(decision, log.value.stamp(now), reading));
            }
            if may_charge && answers.iter().all(|(decision, _)| decision.is_allowed()) {
                for (Check { quota, cost, .. }, log) in checks.iter().zip(logs) {
                    log.value.record_uncapped(quota, *cost, now);
                }
            }
        });
        Reply::Ready(Ok(Some(answers)))
    }

    fn record(&self, Check { log: id, quota, cost }: Check<'_>) -> Reply<()> {
        self.table.update_uncapped(
            (id.in_process(), quota.windows()),
            self.clock.now(),
            |log, now| {
                log.advance_under(quota, now);
                log.record_uncapped(quota, cost, now);
            },
        );
        Reply::Ready(Ok(()))
    }

    fn ban(&self, id: LogId<'_>, length: Duration) -> Reply<()> {
        let ban = |log: &mut Log, now| log.ban_for(length, now);
        self.table.update_uncapped((id.in_process(), &[]), self.clock.now(), ban);
        Reply::Ready(Ok(()))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("bytes_held", &self.bytes_held())
            .field("max_bytes", &self.table.max_bytes())
            .finish_non_exhaustive()
    }
}
