//! Brings Redis's answer to a check back to its key's stock.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Prefetch;
use super::stock::{CachedAnswer, Fetch};
use crate::quota::Nanos;
use crate::store::Receipt;
use crate::store::fallback::LocalCheck;
use crate::store::id::LocalId;
use crate::store::redis::replica::Checked;
use crate::{Decision, Quota};

/// Units expire 1/1000 of their lifetime early, to allow for clock drift.
const DRIFT: Nanos = 1_000;

pub(super) struct Ticket {
    pub(super) prefetch: Arc<Prefetch>,
    pub(super) id: LocalId,
    /// A time before the script reads Redis's clock.
    pub(super) sent: Nanos,
    /// The units to take ahead.
    pub(super) ahead: u64,
    pub(super) version: u32,
    pub(super) is_new_key: bool,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ahead > 0
            && let Some(stock) = self.prefetch.stocks.shard(self.id).get(self.id)
        {
            stock.fetch = Fetch::None;
        }
    }
}

impl Ticket {
    /// Returns the caller's answer. `is_charged` is for the check's whole group.
    pub(super) fn complete(
        &mut self,
        key: &str,
        check: &LocalCheck,
        checked: &Checked,
        is_charged: bool,
    ) -> (Decision, Receipt) {
        let checked = Checked { decision: checked.decision.marked_may_end_early(), ..*checked };
        self.keep(key, check, &checked, is_charged);
        (checked.decision, checked.receipt)
    }

    /// Caches the answer, if it has prefetched units or is a refusal.
    fn keep(&mut self, key: &str, check: &LocalCheck, checked: &Checked, is_charged: bool) {
        let (prefetch, &Checked { decision, receipt, ahead }) = (&self.prefetch, checked);
        let Some(period) = prefetch.period(&check.quota) else { return };
        let is_lasting_refusal =
            decision.retry_after().is_some() && !decision.is_local() && !self.is_new_key;
        let lasts = match ahead {
            0 if is_lasting_refusal => decision.wait,
            0 => 0,
            _ => rest_of_slot(&check.quota, checked.redis_micros()),
        };
        let now = prefetch.replica.settings.now();
        if is_charged && !decision.is_local() {
            prefetch.clock_offset.store(checked.redis_micros().wrapping_sub(now / 1_000), Relaxed);
        }
        let until = self.sent + (lasts - lasts / DRIFT).min(prefetch.time);
        let mut unused = (ahead > 0 || now < until).then(|| {
            let (key, check, decision) =
                (key.into(), check.clone(), decision.without_starting_ban());
            let (received, taken, left) = (now, ahead, ahead);
            Box::new(CachedAnswer { key, check, decision, receipt, received, until, taken, left })
        });

        let mut shard = prefetch.stocks.shard(self.id);
        if let Some(stock) = shard.get(self.id) {
            if is_charged {
                stock.demand.add(check.cost, now, period);
            }
            let is_current = match ahead {
                0 => stock.version == self.version && stock.cached.is_none(),
                _ => stock.fetch == Fetch::Running,
            };
            if std::mem::take(&mut self.ahead) > 0 {
                stock.fetch = Fetch::None;
            }
            if is_current && now < until {
                std::mem::swap(&mut stock.cached, &mut unused);
                if ahead > 0 {
                    shard.return_at(self.id, until);
                }
            }
        }
        drop(shard);
        prefetch.return_unspent(unused);
    }
}

/// The time from an admission until the first of its slots ends, as the script rounds them.
pub(super) fn rest_of_slot(quota: &Quota, micros: u64) -> Nanos {
    let slots = quota.windows().iter().map(|window| window.slot.div_ceil(1_000));
    slots.map(|slot| (slot - micros % slot) % slot).min().unwrap_or(0) * 1_000
}
