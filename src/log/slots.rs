//! Counter mode: entries that no window can tell apart are merged into the latest of them.

use super::entries::search;
use super::{Log, NoRoom};
use crate::Quota;
use crate::quota::Nanos;

impl Log {
    /// Records an admission under a quota whose longest window counts in slots.
    pub(super) fn record_in_slot(
        &mut self,
        quota: &Quota,
        cost: u64,
        now: Nanos,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let windows = quota.windows();
        let shares_slot =
            |newest| windows.iter().all(|w| !w.is_exact() && w.slot_end(newest) == w.slot_end(now));
        if self.len() > 0 && shares_slot(self.times.get(self.len() - 1)) {
            return self.add_to_newest(now, cost, may_grow);
        }

        // Beside a finer window, entries can be merged only once they have left it. Doing that
        // after the log has grown by a quarter keeps the average work per request constant.
        let exact_from = windows.iter().filter(|w| w.is_exact()).map(|w| w.counts_from(now)).min();
        let old = exact_from.map_or(self.len(), |time| self.first_from(time));
        let needed = self.slots_needed(quota).saturating_add((self.len() - old) as u64);
        let allowed = needed.saturating_add(needed / 4);
        if self.len() as u64 >= allowed {
            self.merge(quota, old, now, may_grow)?;
        }
        self.push(now, cost, allowed.min(quota.longest().limit), &may_grow)
    }

    /// The most slots that the windows can have in use.
    fn slots_needed(&self, quota: &Quota) -> u64 {
        let shorter = &quota.windows()[..quota.windows().len() - 1];
        let slots = shorter.iter().filter(|w| !w.is_exact()).map(|w| w.length / w.slot + 2);
        slots.sum::<u64>() + self.retention / quota.longest().slot + 2
    }

    /// Rebuilds the log with its first `old` entries merged as far as they can be.
    fn merge(
        &mut self,
        quota: &Quota,
        old: usize,
        now: Nanos,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        // Entries that cost 1 may come back with a stored cost beside their time.
        let stored_costs =
            self.extras.as_ref().map_or(0, |extras| extras.costs.before.heap_bytes());
        if !may_grow(self.times.heap_bytes().saturating_sub(stored_costs)) {
            return Err(NoRoom);
        }
        let mut merged = Self::default();
        let mut start = 0;
        while start < self.len() {
            let mut end = start + 1;
            if start < old {
                let last = last_alike(quota, self.times.get(start), now);
                end = search(end, old, |index| self.times.get(index) > last);
            }
            let (time, cost) = (self.times.get(end - 1), self.cost_of(start..end));
            merged.push(time, cost, self.times.capacity() as u64, &|_| true)?;
            start = end;
        }
        self.extras_mut(now).costs = merged.extras.map(|extras| extras.costs).unwrap_or_default();
        self.times = merged.times;
        Ok(())
    }
}

/// The latest time that every window treats like `time`, from `now` on.
fn last_alike(quota: &Quota, time: Nanos, now: Nanos) -> Nanos {
    let shorter = &quota.windows()[..quota.windows().len() - 1];
    // What has left a shorter window is all alike to it. The longest keeps its slots even then,
    // because a longer quota may still be keeping them.
    let edges = shorter.iter().map(|w| w.slot_end(time).max(w.counts_from(now).saturating_sub(1)));
    edges.fold(quota.longest().slot_end(time), Nanos::min)
}
