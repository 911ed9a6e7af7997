//! What a replica holds for one key, as pure code: units, or a refusal.

use super::demand::Demand;
use crate::quota::Nanos;
use crate::store::Receipt;
use crate::store::fallback::LocalCheck;
use crate::{Decision, Quota};

#[derive(Default)]
pub(super) struct Stock {
    pub(super) demand: Demand,
    pub(super) last_asked: Nanos,
    pub(super) cached: Option<Box<CachedAnswer>>,
    pub(super) fetch: Fetch,
    /// Incremented by each reset, ban and refund to Redis, so that a refusal from before it is not
    /// cached.
    pub(super) version: u32,
}

/// Whether a check that prefetches is in flight. A key has at most one.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Fetch {
    #[default]
    None,
    Running,
    /// The key has been reset or banned since it left.
    Outdated,
}

/// An answer from Redis that serves later checks too.
pub(super) struct CachedAnswer {
    pub(super) key: String,
    /// The check that it was for.
    pub(super) check: LocalCheck,
    /// Its `remaining` follows the units that are spent.
    pub(super) decision: Decision,
    /// Every unit is part of that check's entry, so all are refunded with its receipt.
    pub(super) receipt: Receipt,
    pub(super) received: Nanos,
    pub(super) until: Nanos,
    /// The units that were taken ahead. A refusal has none.
    pub(super) taken: u64,
    pub(super) left: u64,
}

impl CachedAnswer {
    /// Decides a check and spends its cost, if what is held is enough for that.
    #[inline]
    pub(super) fn answer(&mut self, quota: &Quota, cost: u64, now: Nanos) -> Option<Decision> {
        if now >= self.until || self.check.quota != *quota {
            return None;
        }
        if self.decision.is_allowed() {
            // `remaining` can be below `left`, if Redis has lost a log that this replica still
            // counts.
            (self.left, self.decision.remaining) =
                (self.left.checked_sub(cost)?, self.decision.remaining.checked_sub(cost)?);
        } else if cost != self.check.cost {
            return None;
        }
        let wait = self.decision.wait.saturating_sub(now.saturating_sub(self.received));
        Some(Decision { wait, ..self.decision })
    }

    /// Takes back units that were spent from here. Returns whether these were.
    pub(super) fn take_back(&mut self, receipt: Receipt, cost: u64) -> bool {
        let is_from_here = self.taken > 0 && receipt == self.receipt && cost <= self.spent();
        if is_from_here {
            self.left += cost;
            self.decision.remaining += cost;
        }
        is_from_here
    }

    pub(super) fn spent(&self) -> u64 {
        self.taken - self.left
    }
}
