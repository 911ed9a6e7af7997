//! What this replica knows by itself, kept up while Redis answers and used when it does not.

use crate::log::{Log, Stamp};
use crate::quota::Nanos;
use crate::store::clock::Clock;
use crate::store::table::{Expiring, Table};
use crate::{Decision, Error, Quota};

/// Matches no log, for an admission that there was no room to remember.
const NOT_RECORDED: Stamp = Stamp { time: 0, generation: u64::MAX };

pub(super) struct Fallback {
    table: Table<Known>,
    clock: Clock,
}

#[derive(Default)]
struct Known {
    /// This replica's own admissions.
    log: Log,
    refusal: Option<Refusal>,
}

/// Redis's last refusal, which also accounts for the other replicas' admissions.
struct Refusal {
    decision: Decision,
    until: Nanos,
    /// Replies can be handled out of order, and only Redis's clock tells which came last.
    redis_time: u64,
}

impl Fallback {
    pub(super) fn new(max_bytes: usize, clock: Clock) -> Self {
        Self { table: Table::new(max_bytes), clock }
    }

    /// Takes note of a decision that Redis made.
    pub(super) fn learn(
        &self,
        id: u128,
        (quota, cost): (&Quota, u64),
        decision: Decision,
        redis_time: u64,
    ) -> Stamp {
        let learned = self.table.entry(id, self.clock.now()).update(|known, now| {
            known.log.age(quota, now);
            if !decision.is_allowed() {
                if !decision.never_fits() {
                    known.refusal =
                        Some(Refusal { decision, until: now + decision.wait, redis_time });
                }
                return Ok(NOT_RECORDED);
            }
            if known.refusal.as_ref().is_some_and(|refusal| refusal.redis_time < redis_time) {
                known.spend(cost);
            }
            known.log.record(quota, cost, now, &|bytes| self.table.may_grow(bytes))?;
            Ok(known.log.stamp(now))
        });
        learned.unwrap_or(NOT_RECORDED)
    }

    pub(super) fn check(
        &self,
        id: u128,
        quota: &Quota,
        cost: u64,
    ) -> Result<(Decision, Stamp), Error> {
        let can_fit = quota.can_fit(cost);
        self.table.entry(id, self.clock.now()).update(|known, now| {
            known.refusal.take_if(|refusal| refusal.until <= now);
            let room =
                known.refusal.as_ref().map_or(u64::MAX, |refusal| refusal.decision.remaining);
            if let Some(refusal) = known.refusal.as_ref().filter(|_| can_fit && cost > room) {
                let decision = Decision { wait: refusal.until - now, ..refusal.decision };
                return Ok((decision, NOT_RECORDED));
            }
            let mut decision =
                known.log.check(quota, cost, now, &|bytes| self.table.may_grow(bytes))?;
            if decision.is_allowed() {
                known.spend(cost);
                decision.remaining = decision.remaining.min(room - cost);
            }
            Ok((decision, known.log.stamp(now)))
        })
    }

    pub(super) fn refund(&self, id: u128, stamp: Stamp, cost: u64) {
        self.table.entry(id, self.clock.now()).visit(|known, now| {
            let refunded = known.log.refund(stamp, cost, now);
            if let Some(refusal) = &mut known.refusal {
                refusal.decision.remaining += refunded;
            }
        });
    }

    pub(super) fn reset(&self, id: u128) {
        self.table.entry(id, self.clock.now()).visit(|known, now| {
            known.log.reset(now);
            known.refusal = None;
        });
    }
}

impl Known {
    /// Counts an admission against the room that the last refusal left. One that Redis fitted in
    /// beyond that room shows the refusal to be out of date.
    fn spend(&mut self, cost: u64) {
        self.refusal.take_if(|refusal| cost > refusal.decision.remaining);
        if let Some(refusal) = &mut self.refusal {
            refusal.decision.remaining -= cost;
        }
    }
}

impl Expiring for Known {
    fn heap_bytes(&self) -> usize {
        self.log.heap_bytes()
    }

    fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.refusal.take_if(|refusal| refusal.until <= now);
        let refused_until = self.refusal.as_ref().map(|refusal| refusal.until);
        self.log.tidy(now).into_iter().chain(refused_until).min()
    }
}
