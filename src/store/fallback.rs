//! What this replica knows by itself: its own admissions, and the refusals that it has seen.
//!
//! It is kept up while Redis answers. It decides alone when Redis does not, and has a say beside
//! Redis for a key whose log Redis has lost.

use super::clock::Clock;
use super::id::LocalId;
use super::table::{Expiring, Table};
use crate::decision::Tally;
use crate::log::{Estimate, Log, NoRoom, Stamp, Summary, Weight};
use crate::quota::{Nanos, Window};
use crate::{Decision, Error, Quota};

/// Matches no log, for a check that left no entry here.
pub(super) const NOT_RECORDED: Stamp = Stamp { time: 0, generation: u64::MAX };

/// A time on Redis's clock.
type Micros = u64;

pub(super) struct Fallback {
    table: Table<Known>,
    clock: Clock,
}

/// Which log an answer from Redis was about, and when.
#[derive(Clone, Copy)]
pub(super) struct Sighting {
    pub(super) time: Micros,
    /// Differs each time that a key's log starts afresh.
    pub(super) generation: u64,
    /// Whether it was a reset that started this log.
    pub(super) follows_reset: bool,
}

#[derive(Default)]
struct Known {
    /// This replica's own admissions.
    log: Log,
    refusal: Refusal,
    /// Of the latest sighting, or 0 before the first.
    generation: u64,
    seen: Micros,
    /// Until then, Redis should hold something that this replica has seen.
    expected_until: Micros,
    /// Until then, Redis's log is known to be incomplete.
    incomplete_until: Micros,
}

/// What Redis's last refusal showed, which includes the other replicas' admissions. It is kept as a
/// count, so that a changed quota judges it afresh.
#[derive(Default)]
struct Refusal {
    window: Nanos,
    used: u64,
    until: Nanos,
    /// Answers can be handled out of order, and only Redis's clock tells which came last.
    seen: Micros,
}

impl Fallback {
    pub(super) fn new(max_bytes: usize, clock: Clock) -> Self {
        Self { table: Table::new(max_bytes), clock }
    }

    fn visit<R>(&self, id: LocalId, visit: impl FnOnce(&mut Known, Nanos) -> R) -> R {
        self.table.entry(id, self.clock.now()).visit(visit)
    }

    /// Whether this sighting is the first sign that Redis's log has gone early, with no reset.
    pub(super) fn notices_loss(&self, id: LocalId, sighting: Sighting) -> bool {
        let mut entry = self.table.entry(id, self.clock.now());
        entry.known().is_some_and(|known| {
            known.is_new_log(sighting)
                && !sighting.follows_reset
                && (known.incomplete_until..known.expected_until).contains(&sighting.time)
        })
    }

    /// Has what this replica knows count beside Redis's answers, until what was lost has expired.
    pub(super) fn cover_loss(&self, id: LocalId) {
        self.visit(id, |known, _| known.incomplete_until = known.expected_until);
    }

    /// Takes note of Redis's answer to a check, which stands unless its log is incomplete.
    pub(super) fn confirm(
        &self,
        id: LocalId,
        (quota, cost): (&Quota, u64),
        tallies: impl Iterator<Item = Tally> + Clone,
        sighting: Sighting,
    ) -> Result<(Decision, Stamp), Error> {
        self.table.entry(id, self.clock.now()).update(quota, |known, now| {
            let is_complete = known.observe(sighting, now);
            known.log.age(quota, now);
            let both = quota.windows().iter().zip(tallies.clone()).map(|(window, shared)| {
                if is_complete {
                    shared
                } else {
                    stricter(window, cost, shared, known.tally(window, cost, now))
                }
            });
            let decision = Decision::from_tallies(quota, cost, both);

            let mut lasts = 0;
            if decision.is_allowed() && cost > 0 {
                self.record(known, quota, cost, now)?;
                if known.refusal.seen < sighting.time {
                    known.refusal.admitted(quota, cost, now);
                }
                lasts = quota.longest().length;
            } else if decision.retry_after().is_some() {
                known.refusal = Refusal::new(&decision, now, sighting.time);
                lasts = decision.wait;
            }
            known.expected_until = known.expected_until.max(sighting.time + lasts / 1_000);
            Ok((decision, known.log.stamp(now)))
        })
    }

    /// Redis's counts for each window, raised to this replica's if Redis's log is incomplete.
    pub(super) fn confirm_usage(
        &self,
        id: LocalId,
        quota: &Quota,
        counts: &mut [u64],
        sighting: Sighting,
    ) {
        self.visit(id, |known, now| {
            if !known.observe(sighting, now) {
                for (count, window) in counts.iter_mut().zip(quota.windows()) {
                    *count = known.tally(window, 0, now).used.max(*count);
                }
            }
        });
    }

    /// Decides without Redis.
    pub(super) fn check(
        &self,
        id: LocalId,
        quota: &Quota,
        cost: u64,
    ) -> Result<(Decision, Stamp), Error> {
        self.table.entry(id, self.clock.now()).update(quota, |known, now| {
            known.log.age(quota, now);
            let tallies = quota.windows().iter().map(|window| known.tally(window, cost, now));
            let decision = Decision::from_tallies(quota, cost, tallies);
            if decision.is_allowed() {
                self.record(known, quota, cost, now)?;
                known.refusal.admitted(quota, cost, now);
            }
            Ok((decision, known.log.stamp(now)))
        })
    }

    fn record(
        &self,
        known: &mut Known,
        quota: &Quota,
        cost: u64,
        now: Nanos,
    ) -> Result<(), NoRoom> {
        known.log.record(quota, cost, now, &|bytes| self.table.may_grow(bytes))
    }

    pub(super) fn refund(&self, id: LocalId, stamp: Stamp, cost: u64) {
        self.visit(id, |known, now| {
            let refunded = known.log.refund(stamp, cost, now);
            known.refusal.used = known.refusal.used.saturating_sub(refunded);
        });
    }

    pub(super) fn reset(&self, id: LocalId) -> Result<(), Error> {
        self.table.entry(id, self.clock.now()).reset(Known::reset)
    }
}

impl Known {
    fn is_new_log(&self, sighting: Sighting) -> bool {
        self.generation != 0 && self.generation != sighting.generation && self.seen <= sighting.time
    }

    /// Follows Redis from one log to the next. Returns whether its log has all that is known here.
    fn observe(&mut self, sighting: Sighting, now: Nanos) -> bool {
        if self.is_new_log(sighting) {
            if sighting.follows_reset {
                self.reset(None, now);
            } else if sighting.time < self.incomplete_until {
                self.incomplete_until = self.expected_until;
            }
        }
        if self.seen <= sighting.time {
            (self.generation, self.seen) = (sighting.generation, sighting.time);
        }
        self.incomplete_until <= sighting.time
    }

    fn tally(&self, window: &Window, cost: u64, now: Nanos) -> Tally {
        let own = self.log.tally(window, cost, now);
        let Refusal { used, until, .. } = self.refusal;
        if now < until && self.refusal.counts_in(window) {
            stricter(window, cost, own, Tally { used, wait_nanos: until - now })
        } else {
            own
        }
    }

    fn reset(&mut self, estimate: Option<&Estimate>, now: Nanos) {
        self.log.reset(estimate, now);
        *self = Self { log: std::mem::take(&mut self.log), ..Self::default() };
    }
}

/// Joins two counts of one window, each of which may miss what the other has.
fn stricter(window: &Window, cost: u64, a: Tally, b: Tally) -> Tally {
    let severity = |tally: &Tally| {
        if window.fits(tally.used, cost) { (false, tally.used) } else { (true, tally.wait_nanos) }
    };
    Tally { used: a.used.max(b.used), ..std::cmp::max_by_key(a, b, severity) }
}

impl Refusal {
    fn new(decision: &Decision, now: Nanos, seen: Micros) -> Self {
        let used = decision.limit.saturating_sub(decision.remaining);
        Self { window: decision.window, used, until: now + decision.wait, seen }
    }

    /// What filled one window is in every longer one too, but says nothing of a shorter.
    fn counts_in(&self, window: &Window) -> bool {
        window.length >= self.window
    }

    /// An admission that did not fit in the room that was left shows the refusal to be out of date.
    fn admitted(&mut self, quota: &Quota, cost: u64, now: Nanos) {
        let fits = |window: &Window| !self.counts_in(window) || window.fits(self.used, cost);
        if now < self.until && quota.windows().iter().all(fits) {
            self.used = self.used.saturating_add(cost);
        } else {
            *self = Self::default();
        }
    }
}

impl Expiring for Known {
    fn heap_bytes(&self) -> usize {
        self.log.heap_bytes()
    }

    fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        if self.refusal.until <= now {
            self.refusal = Refusal::default();
        }
        let refused_until = Some(self.refusal.until).filter(|&until| until > 0);
        self.log.tidy(now).into_iter().chain(refused_until).min()
    }

    fn weight(&self) -> Weight {
        let own = self.log.weight();
        Weight { units: own.units.max(self.refusal.used), ..own }
    }

    fn summary(&self) -> Summary {
        let (own, Refusal { window, used, until, .. }) = (self.log.summary(), &self.refusal);
        let retention = own.retention.max(*window);
        let latest = own.latest.max(until.saturating_sub(retention));
        Summary { units: own.units.max(*used), latest, retention }
    }

    fn inherit(&mut self, estimate: Estimate) {
        self.log.inherit(estimate);
    }
}
