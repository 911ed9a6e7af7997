//! What a replica knows of one key, and how it reconciles that with Redis's answers.

use super::{LocalCheck, LogVersion, Micros, RedisAnswer, StampedDecision};
use crate::decision::Tally;
use crate::log::{EvictedBound, Log, Stamp, Summary, Weight};
use crate::quota::{Nanos, Window};
use crate::store::table::Expiring;
use crate::{Decision, Quota};

#[derive(Default)]
pub(super) struct KeyState {
    /// This replica's own admissions.
    pub(super) log: Log,
    refusal: Refusal,
    /// The generation of Redis's log in the latest answer, or 0 before the first.
    generation: u64,
    answered_at: Micros,
    /// Redis should keep this log until then. If it is gone sooner, it was lost.
    expected_until: Micros,
    /// Until then, Redis's log lacks admissions that it lost, so this replica's own count too.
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
    answered_at: Micros,
}

impl KeyState {
    /// Whether this answer is the first to show that Redis lost the log: it is a new one, the old
    /// one was not due to expire, and there was no reset.
    pub(super) fn detects_lost_log(&self, version: LogVersion) -> bool {
        self.is_new_log(version)
            && !version.follows_reset
            && (self.incomplete_until..self.expected_until).contains(&version.time)
    }

    pub(super) fn mark_log_lost(&mut self) {
        self.incomplete_until = self.expected_until;
    }

    pub(super) fn decide_alone(&mut self, check: &LocalCheck, now: Nanos) -> StampedDecision {
        self.log.advance_under(&check.quota, now);
        let decision = Decision::from_tallies(&check.quota, check.cost, self.tallies(check, now));
        self.apply_ban(&check.quota, decision, now)
    }

    pub(super) fn record(&mut self, LocalCheck { quota, cost, .. }: &LocalCheck, now: Nanos) {
        self.log.advance_under(quota, now);
        self.log.record_uncapped(quota, *cost, now);
        self.refusal.used = self.refusal.used.saturating_add(*cost);
    }

    pub(super) fn refund(&mut self, stamp: Stamp, cost: u64, now: Nanos) {
        self.refusal.used = self.refusal.used.saturating_sub(self.log.refund(stamp, cost, now));
    }

    fn is_new_log(&self, version: LogVersion) -> bool {
        self.generation != 0
            && self.generation != version.generation
            && self.answered_at <= version.time
    }

    /// Applies the resets and bans that an answer shows. Returns whether Redis's log is complete.
    pub(super) fn observe(
        &mut self,
        &RedisAnswer { version, ban_left, .. }: &RedisAnswer<'_>,
        now: Nanos,
    ) -> bool {
        let is_newer = self.answered_at < version.time;
        if self.is_new_log(version) {
            if version.follows_reset {
                self.reset(None, now);
            } else if version.time < self.incomplete_until {
                self.incomplete_until = self.expected_until;
            }
        }
        if self.answered_at <= version.time {
            (self.generation, self.answered_at) = (version.generation, version.time);
        }
        let is_complete = self.incomplete_until <= version.time;
        if is_complete && is_newer {
            self.log.lift_ban();
        }
        self.log.ban_for(ban_left, now);
        self.expect_log_for(version.time, ban_left.as_nanos() as Nanos);
        is_complete
    }

    /// Records that Redis should keep this log for `length` from `time`.
    fn expect_log_for(&mut self, time: Micros, length: Nanos) {
        self.expected_until = self.expected_until.max(time + length / 1_000);
    }

    pub(super) fn reconcile(
        &mut self,
        check: &LocalCheck,
        from_redis: &RedisAnswer<'_>,
        now: Nanos,
    ) -> StampedDecision {
        let (LocalCheck { quota, cost, .. }, time) = (check, from_redis.version.time);
        let is_complete = self.observe(from_redis, now);
        self.log.advance_under(quota, now);
        let decision = Decision::from_tallies(
            quota,
            *cost,
            self.combined_tallies(check, from_redis, is_complete, now),
        );
        // Other replicas can free their slots at any moment, so a refusal for those proves nothing.
        if decision.retry_after().is_some() && !quota.is_in_flight() {
            self.refusal = Refusal::new(&decision, now, time);
            self.expect_log_for(time, decision.wait);
        }
        if is_complete {
            StampedDecision::new(decision.with_ban(from_redis.ban_left), self.log.stamp(now))
        } else {
            self.apply_ban(quota, decision, now)
        }
    }

    fn apply_ban(&mut self, quota: &Quota, decision: Decision, now: Nanos) -> StampedDecision {
        StampedDecision::new(self.log.apply_ban(quota, decision, now), self.log.stamp(now))
    }

    /// Records an admission. `time` is Redis's, or `None` if this replica decided alone.
    pub(super) fn admitted(
        &mut self,
        LocalCheck { quota, cost, .. }: &LocalCheck,
        time: Option<Micros>,
        now: Nanos,
    ) {
        if *cost == 0 {
            return;
        }
        self.log.record_uncapped(quota, *cost, now);
        if time.is_none_or(|time| self.refusal.answered_at < time) {
            self.refusal.admitted(quota, *cost, now);
        }
        if let Some(time) = time {
            self.expect_log_for(time, quota.longest().length);
        }
    }

    /// This replica's own tallies, raised to what Redis's last refusal showed.
    fn tallies(
        &self,
        LocalCheck { quota, cost, .. }: &LocalCheck,
        now: Nanos,
    ) -> impl Iterator<Item = Tally> {
        let Refusal { used, until, .. } = self.refusal;
        quota.windows().iter().zip(self.log.tallies(quota, *cost, now)).map(move |(window, own)| {
            if now < until && self.refusal.counts_in(window) {
                stricter(window, *cost, own, Tally { used, wait_nanos: until - now })
            } else {
                own
            }
        })
    }

    /// Redis's tallies, or the stricter of those and this replica's if its log is incomplete.
    pub(super) fn combined_tallies(
        &self,
        check: &LocalCheck,
        from_redis: &RedisAnswer<'_>,
        is_complete: bool,
        now: Nanos,
    ) -> impl Iterator<Item = Tally> {
        let mut own = self.tallies(check, now);
        check.quota.windows().iter().zip(from_redis.tallies).map(move |(window, &shared)| {
            let own = if is_complete { None } else { own.next() };
            own.map_or(shared, |own| stricter(window, check.cost, shared, own))
        })
    }

    pub(super) fn reset(&mut self, evicted_bound: Option<&EvictedBound>, now: Nanos) {
        self.log.reset(evicted_bound, now);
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
    fn new(decision: &Decision, now: Nanos, answered_at: Micros) -> Self {
        let used = decision.limit.saturating_sub(decision.remaining);
        Self { window: decision.window, used, until: now + decision.wait, answered_at }
    }

    /// Units that filled one window count in every longer one too, but perhaps not in a shorter.
    fn counts_in(&self, window: &Window) -> bool {
        window.length >= self.window
    }

    /// Counts a later admission. If it could not have fitted, the refusal is out of date, and is
    /// dropped.
    fn admitted(&mut self, quota: &Quota, cost: u64, now: Nanos) {
        let fits = |window: &Window| !self.counts_in(window) || window.fits(self.used, cost);
        if now < self.until && quota.windows().iter().all(fits) {
            self.used = self.used.saturating_add(cost);
        } else {
            *self = Self::default();
        }
    }
}

impl Expiring for KeyState {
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

    fn weight(&self, now: Nanos) -> Option<Weight> {
        let own = self.log.weight(now)?;
        Some(Weight { units: own.units.max(self.refusal.used), ..own })
    }

    fn banned_until(&self) -> Nanos {
        self.log.banned_until()
    }

    fn summary(&self) -> Summary {
        let (own, Refusal { window, used, until, .. }) = (self.log.summary(), &self.refusal);
        let retention = own.retention.max(*window);
        let latest = own.latest.max(until.saturating_sub(retention));
        Summary { units: own.units.max(*used), latest, retention }
    }

    fn inherit(&mut self, evicted_bound: EvictedBound) {
        self.log.inherit(evicted_bound);
    }
}
