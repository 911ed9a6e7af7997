//! Appends admissions to a log. One call allocates at most a page, and compacts at most a few.

use super::merge::Merge;
use super::page::{Entry, Page};
use super::pages::{PAGE_ENTRIES, Pages};
use super::{Extras, Log, NoRoom};
use crate::Quota;
use crate::quota::Nanos;

/// A log of up to this many entries is a single page, which wastes no memory when it is full.
pub(super) const SHORT_LOG: usize = 2_048;

impl Log {
    /// Adds an admission, whether or not it fits. [`Self::advance_under`] comes first.
    #[inline]
    pub(crate) fn record(
        &mut self,
        quota: &Quota,
        cost: u64,
        now: Nanos,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let (entry, longest) = (Entry { time: now, cost }, quota.longest());
        match cost {
            0 => Ok(()),
            _ if quota.is_in_flight() => self.take_slots(cost, now, may_grow),
            _ if longest.is_exact() => self.push(quota, entry, longest.limit, may_grow),
            _ => self.record_in_slot(quota, entry, may_grow),
        }
    }

    /// [`Self::record`], whatever memory that takes.
    pub(crate) fn record_uncapped(&mut self, quota: &Quota, cost: u64, now: Nanos) {
        let _always_room = self.record(quota, cost, now, &|_| true);
    }

    /// `expected_len` is the most entries that the quota should need, so the page does not grow
    /// past it.
    #[inline]
    fn push(
        &mut self,
        quota: &Quota,
        entry: Entry,
        expected_len: u64,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let (len, is_long) = (self.newest.len(), self.older().is_some());
        let most = if is_long { PAGE_ENTRIES } else { SHORT_LOG };
        if len >= most {
            return self.push_on_new_page(quota, entry, may_grow);
        }
        let is_as_expected = !is_long && expected_len > len as u64;
        let expected_len =
            if is_as_expected { expected_len.min(most as u64) as usize } else { most };
        self.newest.push(entry, expected_len, may_grow)
    }

    #[cold]
    fn push_on_new_page(
        &mut self,
        quota: &Quota,
        entry: Entry,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let (merge, oldest) = (self.merge(quota, entry.time), self.oldest());
        if let Some(Extras { older: Some(older), merged_from, .. }) = self.extras.as_deref_mut() {
            let merge = |entries: &mut Vec<Entry>, later| {
                if merge.apply(entries, later) {
                    *merged_from = merged_from.or(oldest);
                }
            };
            older.sweep(merge, may_grow)?;
        }

        let spare = self.change_older(Pages::take_expired).flatten().unwrap_or_default();
        let (spare_bytes, page) = (spare.heap_bytes(), spare.refill(entry, PAGE_ENTRIES));
        let growth = self.older().map_or(size_of::<Extras>() + size_of::<Pages>(), Pages::growth);
        if !may_grow((page.heap_bytes() + growth).saturating_sub(spare_bytes)) {
            return Err(NoRoom);
        }
        let full = std::mem::replace(&mut self.newest, page);
        let extras = self.extras.get_or_insert_default();
        let may_merge = !quota.longest().is_exact() || extras.pending_shrink.is_some();
        extras.older.get_or_insert_default().seal(full, may_merge);
        Ok(())
    }

    /// Records an admission under a quota whose longest window counts in slots.
    fn record_in_slot(
        &mut self,
        quota: &Quota,
        entry: Entry,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let (windows, now) = (quota.windows(), entry.time);
        let shares_slot =
            |latest| windows.iter().all(|w| !w.is_exact() && w.slot_end(latest) >= now);
        if self.newest.latest().is_some_and(shares_slot) {
            self.note_merge(may_grow)?;
            return self.newest.add_to_newest(entry, may_grow);
        }

        // With a finer window as well, entries can be merged only once they have left it. Merging
        // whenever the log is a quarter too large keeps the amortised cost constant.
        let exact_from = windows.iter().filter(|w| w.is_exact()).map(|w| w.counts_from(now)).min();
        let exact = exact_from.map_or(0, |time| self.newest.len() - self.newest.first_from(time));
        let needed = quota.slots_in(self.retention.length()).saturating_add(exact as u64);
        let allowed = needed.saturating_add(needed / 4);
        if self.older().is_none() && self.newest.len() as u64 >= allowed {
            self.note_merge(may_grow)?;
            let mut entries = self.newest.entries().collect();
            self.merge(quota, now).apply(&mut entries, 0);
            let merged = Page::of(&entries, self.newest.capacity().min(allowed as usize));
            if !may_grow(merged.heap_bytes().saturating_sub(self.newest.heap_bytes())) {
                return Err(NoRoom);
            }
            self.newest = merged;
        }
        self.push(quota, entry, allowed.min(quota.longest().limit), &may_grow)
    }

    fn note_merge(&mut self, may_grow: &dyn Fn(usize) -> bool) -> Result<(), NoRoom> {
        let oldest = self.oldest();
        let merged_from = &mut self.extras_if_room(may_grow)?.merged_from;
        *merged_from = merged_from.or(oldest);
        Ok(())
    }

    /// Lets the refund of any admission since `time` match a later entry, as after a merge.
    #[cfg(feature = "redis")]
    pub(crate) fn merged_since(&mut self, time: Nanos) {
        let merged_from = &mut self.extras.get_or_insert_default().merged_from;
        *merged_from = Some(merged_from.map_or(time, |from| from.min(time)));
    }

    pub(super) fn extras_if_room(
        &mut self,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<&mut Extras, NoRoom> {
        if self.extras.is_none() && !may_grow(size_of::<Extras>()) {
            return Err(NoRoom);
        }
        Ok(self.extras.get_or_insert_default())
    }

    fn merge<'a>(&self, quota: &'a Quota, now: Nanos) -> Merge<'a> {
        Merge {
            quota,
            now,
            retention: self.retention.length(),
            exact_units: self.exact_units(quota),
        }
    }
}
