//! Shrinks a log by merging entries that expire together under every quota in use. A merged entry
//! takes the latest of their times, so nothing expires early.

use super::page::Entry;
use crate::Quota;
use crate::quota::Nanos;

/// History that only a former quota needs is merged into this many parts of its retention.
const FORMER_PARTS: u64 = 4_096;

pub(super) struct Merge<'a> {
    /// The quota of this check.
    pub(super) quota: &'a Quota,
    pub(super) now: Nanos,
    /// How much history the log keeps, which is more than `quota` needs after a change of plan.
    pub(super) retention: Nanos,
    /// How many of the newest units the former quotas need with their own times.
    pub(super) exact_units: u64,
}

impl Merge<'_> {
    /// `later` is the cost of the entries that follow these. Returns whether any were merged.
    pub(super) fn apply(&self, entries: &mut Vec<Entry>, later: u64) -> bool {
        let len = entries.len();
        let mut later =
            entries.iter().skip(1).fold(later, |sum, entry| sum.wrapping_add(entry.cost));
        entries.dedup_by(|entry, previous| {
            later = later.wrapping_sub(entry.cost);
            let merges = self.is_alike(previous.time, entry.time)
                || later >= self.exact_units
                    && self.in_same_coarse_bucket(previous.time, entry.time);
            if merges {
                *previous =
                    Entry { time: entry.time, cost: previous.cost.wrapping_add(entry.cost) };
            }
            merges
        });
        entries.len() < len
    }

    /// Whether no window of the quota tells these two times apart.
    fn is_alike(&self, earlier: Nanos, later: Nanos) -> bool {
        let longest = self.quota.longest();
        self.quota.windows().iter().all(|window| {
            // Never merge across the longest window's slots, even expired ones: a longer quota may
            // count them.
            let has_left = window != longest && later < window.counts_from(self.now);
            has_left || window.slot_end(earlier) >= later
        })
    }

    fn in_same_coarse_bucket(&self, earlier: Nanos, later: Nanos) -> bool {
        later + self.quota.retention().length() <= self.now
            && earlier.next_multiple_of(self.retention / FORMER_PARTS + 1) >= later
    }
}
