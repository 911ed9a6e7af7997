//! What this replica knows by itself: its own admissions, and the refusals and bans it has seen.
//!
//! It is updated while Redis answers. It decides alone during an outage, and supplements Redis's
//! count for a key whose log Redis has lost.

mod key_state;

use std::time::Duration;

use self::key_state::KeyState;
use super::Check;
use super::clock::Clock;
use super::id::LocalId;
use super::table::Table;
use crate::decision::Tally;
use crate::few::Few;
use crate::log::Stamp;
use crate::quota::Nanos;
use crate::{Decision, Error, Quota, Usage};

/// Matches no log, for a check that left no entry here.
pub(super) const NOT_RECORDED: Stamp = Stamp { time: 0, generation: u64::MAX };

/// A time on Redis's clock.
type Micros = u64;

pub(super) struct Fallback {
    table: Table<KeyState>,
    clock: Clock,
}

/// Which incarnation of a key's log an answer from Redis was about, and when.
#[derive(Clone, Copy)]
pub(super) struct LogVersion {
    pub(super) time: Micros,
    /// Differs each time that a key's log starts afresh.
    pub(super) generation: u64,
    /// Whether it was a reset that started this log.
    pub(super) follows_reset: bool,
}

/// A [`Check`] that owns what it needs.
#[derive(Clone)]
pub(super) struct LocalCheck {
    pub(super) id: LocalId,
    pub(super) quota: Quota,
    pub(super) cost: u64,
}

impl From<&Check<'_>> for LocalCheck {
    fn from(check: &Check<'_>) -> Self {
        Self { id: check.log.in_process(), quota: *check.quota, cost: check.cost }
    }
}

/// Redis's answer about one log.
pub(super) struct RedisAnswer<'a> {
    pub(super) version: LogVersion,
    pub(super) tallies: &'a [Tally],
    pub(super) ban_left: Duration,
}

pub(super) struct StampedDecision {
    pub(super) decision: Decision,
    /// Identifies the admission in this replica's own log, for a refund.
    pub(super) stamp: Stamp,
}

impl StampedDecision {
    pub(super) fn new(decision: Decision, stamp: Stamp) -> Self {
        Self { decision, stamp }
    }
}

impl Fallback {
    pub(super) fn new(max_bytes: usize, clock: Clock) -> Self {
        Self { table: Table::new(max_bytes), clock }
    }

    fn visit<R>(&self, id: LocalId, visit: impl FnOnce(&mut KeyState, Nanos) -> R) -> R {
        self.table.entry(id, self.clock.now()).visit(visit)
    }

    /// Whether this answer is the first to show that Redis lost the log.
    pub(super) fn detects_lost_log(&self, id: LocalId, version: LogVersion) -> bool {
        let mut entry = self.table.entry(id, self.clock.now());
        entry.known().is_some_and(|known| known.detects_lost_log(version))
    }

    /// Makes this replica's own count supplement Redis's, until the lost entries would have
    /// expired.
    pub(super) fn mark_log_lost(&self, id: LocalId) {
        self.visit(id, |known, _| known.mark_log_lost());
    }

    /// Fast path: [`Self::decide`] for one check of a known key, unless Redis may have lost its log.
    pub(super) fn reconcile_known(
        &self,
        check: &LocalCheck,
        from_redis: &RedisAnswer<'_>,
    ) -> Option<StampedDecision> {
        let reading = self.clock.now();
        let stamped = self.table.entry(check.id, reading).update_known_uncapped(|known, now| {
            let stamped = (!known.detects_lost_log(from_redis.version))
                .then(|| known.reconcile(check, from_redis, now))?;
            if stamped.decision.is_allowed() {
                known.admitted(check, Some(from_redis.version.time), now);
            }
            Some(stamped)
        });
        self.table.keep_to_the_cap(reading);
        stamped?
    }

    /// Decides a group, and records it if all of it is admitted. Redis's answers stand unless a log
    /// is incomplete. With no answers, this replica decides alone.
    pub(super) fn decide(
        &self,
        checks: &[LocalCheck],
        from_redis: &[RedisAnswer<'_>],
        may_charge: bool,
    ) -> Few<StampedDecision> {
        let keys = checks.iter().map(|check| (check.id, check.quota.windows()));
        self.table.update_all(keys, self.clock.now(), |logs, now| {
            let each = checks.iter().zip(&mut *logs).enumerate();
            let decisions: Few<_> = each
                .map(|(at, (check, log))| match from_redis.get(at) {
                    Some(from_redis) => log.value.reconcile(check, from_redis, now),
                    None => log.value.decide_alone(check, now),
                })
                .collect();
            if may_charge && decisions.iter().all(|stamped| stamped.decision.is_allowed()) {
                for (at, (check, log)) in checks.iter().zip(logs).enumerate() {
                    log.value.admitted(check, from_redis.get(at).map(|it| it.version.time), now);
                }
            }
            decisions
        })
    }

    /// What Redis has counted, raised to this replica's counts if Redis's log is incomplete.
    pub(super) fn reconcile_usage(
        &self,
        check: &LocalCheck,
        from_redis: &RedisAnswer<'_>,
    ) -> Usage {
        let usage = |known: &mut KeyState, now| {
            let is_complete = known.observe(from_redis, now);
            let usage = Usage::from_tallies(
                &check.quota,
                known.combined_tallies(check, from_redis, is_complete, now),
            );
            usage.with_ban(if is_complete { from_redis.ban_left } else { known.log.ban_left(now) })
        };
        self.table.update_uncapped((check.id, check.quota.windows()), self.clock.now(), usage)
    }

    pub(super) fn record(&self, check: &LocalCheck) {
        let key = (check.id, check.quota.windows());
        self.table.update_uncapped(key, self.clock.now(), |known, now| known.record(check, now));
    }

    /// Records prefetched units that were spent since `first`. Refunds of them carry that stamp.
    pub(super) fn record_since(&self, check: &LocalCheck, first: Stamp) {
        self.table.update_uncapped(
            (check.id, check.quota.windows()),
            self.clock.now(),
            |known, now| {
                known.record(check, now);
                known.log.merged_since(first.time);
            },
        );
    }

    pub(super) fn ban(&self, id: LocalId, length: Duration) {
        self.table.update_uncapped((id, &[]), self.clock.now(), |known, now| {
            known.log.ban_for(length, now)
        });
    }

    pub(super) fn ban_left(&self, id: LocalId) -> Duration {
        self.visit(id, |known, now| known.log.ban_left(now))
    }

    pub(super) fn refund(&self, id: LocalId, stamp: Stamp, cost: u64) {
        self.visit(id, |known, now| known.refund(stamp, cost, now));
    }

    pub(super) fn reset(&self, id: LocalId) -> Result<(), Error> {
        self.table.entry(id, self.clock.now()).reset(KeyState::reset)
    }
}
