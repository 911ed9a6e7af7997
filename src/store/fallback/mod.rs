//! What this replica knows by itself: its own admissions, and the refusals and bans it has seen.
//!
//! It is kept up while Redis answers. It decides alone when Redis does not, and has a say beside
//! Redis for a key whose log Redis has lost.

mod known;

use std::time::Duration;

use self::known::Known;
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
pub(super) struct Heard<'a> {
    pub(super) sighting: Sighting,
    pub(super) tallies: &'a [Tally],
    pub(super) ban_left: Duration,
}

pub(super) struct Verdict {
    pub(super) decision: Decision,
    /// Finds the admission here again.
    pub(super) stamp: Stamp,
}

impl Verdict {
    pub(super) fn new(decision: Decision, stamp: Stamp) -> Self {
        Self { decision, stamp }
    }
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
        entry.known().is_some_and(|known| known.notices_loss(sighting))
    }

    /// Has what this replica knows count beside Redis's answers, until what was lost has expired.
    pub(super) fn cover_loss(&self, id: LocalId) {
        self.visit(id, |known, _| known.cover_loss());
    }

    /// Fast path: [`Self::decide`] for one check of a known key, unless Redis may have lost its log.
    pub(super) fn confirm_known(&self, check: &LocalCheck, heard: &Heard<'_>) -> Option<Verdict> {
        let reading = self.clock.now();
        let verdict = self.table.entry(check.id, reading).force_known(|known, now| {
            let verdict =
                (!known.notices_loss(heard.sighting)).then(|| known.confirm(check, heard, now))?;
            if verdict.decision.is_allowed() {
                known.admitted(check, Some(heard.sighting.time), now);
            }
            Some(verdict)
        });
        self.table.keep_to_the_cap(reading);
        verdict?
    }

    /// Decides a group, and records it if all of it is admitted. What was `heard` from Redis stands
    /// unless a log is incomplete. If nothing was, this replica decides alone.
    pub(super) fn decide(
        &self,
        checks: &[LocalCheck],
        heard: &[Heard<'_>],
        may_charge: bool,
    ) -> Few<Verdict> {
        let keys = checks.iter().map(|check| (check.id, check.quota.windows()));
        self.table.update_all(keys, self.clock.now(), |logs, now| {
            let each = checks.iter().zip(&mut *logs).enumerate();
            let verdicts: Few<_> = each
                .map(|(at, (check, log))| match heard.get(at) {
                    Some(heard) => log.value.confirm(check, heard, now),
                    None => log.value.decide_alone(check, now),
                })
                .collect();
            if may_charge && verdicts.iter().all(|verdict| verdict.decision.is_allowed()) {
                for (at, (check, log)) in checks.iter().zip(logs).enumerate() {
                    log.value.admitted(check, heard.get(at).map(|it| it.sighting.time), now);
                }
            }
            verdicts
        })
    }

    /// What Redis has counted, raised to this replica's counts if Redis's log is incomplete.
    pub(super) fn confirm_usage(&self, check: &LocalCheck, heard: &Heard<'_>) -> Usage {
        let usage = |known: &mut Known, now| {
            let is_complete = known.observe(heard, now);
            let usage = Usage::from_tallies(
                &check.quota,
                known.joint_tallies(check, heard, is_complete, now),
            );
            usage.with_ban(if is_complete { heard.ban_left } else { known.log.ban_left(now) })
        };
        self.table.force((check.id, check.quota.windows()), self.clock.now(), usage)
    }

    pub(super) fn record(&self, check: &LocalCheck) {
        let key = (check.id, check.quota.windows());
        self.table.force(key, self.clock.now(), |known, now| known.record(check, now));
    }

    /// Records units that were admitted since `first`, and that are refunded with its stamp.
    pub(super) fn record_since(&self, check: &LocalCheck, first: Stamp) {
        self.table.force((check.id, check.quota.windows()), self.clock.now(), |known, now| {
            known.record(check, now);
            known.log.merged_since(first.time);
        });
    }

    pub(super) fn ban(&self, id: LocalId, length: Duration) {
        self.table.force((id, &[]), self.clock.now(), |known, now| known.log.ban_for(length, now));
    }

    pub(super) fn ban_left(&self, id: LocalId) -> Duration {
        self.visit(id, |known, now| known.log.ban_left(now))
    }

    pub(super) fn refund(&self, id: LocalId, stamp: Stamp, cost: u64) {
        self.visit(id, |known, now| known.refund(stamp, cost, now));
    }

    pub(super) fn reset(&self, id: LocalId) -> Result<(), Error> {
        self.table.entry(id, self.clock.now()).reset(Known::reset)
    }
}
