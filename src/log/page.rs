//! A run of entries in one allocation: times in rising order, each with a cost.

use super::NoRoom;
use super::ring::Ring;
use super::search::{NEAR, first_from, search};
use crate::quota::Nanos;

/// While every entry costs 1, the ring holds only times. Otherwise it holds `total, time, total,
/// time, total`, with running totals of costs, so the cost of any span is one subtraction. Only
/// differences are used, so the totals may wrap.
#[derive(Default)]
pub(super) struct Page(Ring);

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub(super) time: Nanos,
    pub(super) cost: u64,
}

/// How many `u64`s of the ring this many entries take.
#[inline]
fn words(entries: usize, has_costs: bool) -> usize {
    if has_costs { 2 * entries + 1 } else { entries }
}

impl Page {
    /// A page of `entries`, which has room for `capacity` of them.
    pub(super) fn of(entries: &[Entry], capacity: usize) -> Self {
        let mut page = Self::default();
        let has_costs = entries.iter().any(|entry| entry.cost != 1);
        page.0.resize(words(capacity.max(entries.len()), has_costs));
        if has_costs {
            page.add_totals();
        }
        entries.iter().for_each(|&entry| page.push_within_capacity(entry));
        page
    }

    /// A page of one entry, which reuses this page's allocation if it has the right size.
    pub(super) fn refill(mut self, entry: Entry, capacity: usize) -> Self {
        if self.capacity() != capacity || self.has_costs() != (entry.cost != 1) {
            return Self::of(&[entry], capacity);
        }
        self.drop_oldest(self.len());
        self.push_within_capacity(entry);
        self
    }

    #[inline]
    pub(super) fn has_costs(&self) -> bool {
        self.0.has_totals
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.0.len() >> u8::from(self.has_costs())
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        if self.has_costs() { (self.0.capacity() - 1) / 2 } else { self.0.capacity() }
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        self.0.heap_bytes()
    }

    #[inline]
    pub(super) fn time(&self, index: usize) -> Nanos {
        self.0.get(words(index, self.has_costs()))
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<Nanos> {
        (self.len() > 0).then(|| self.time(0))
    }

    #[inline]
    pub(super) fn latest(&self) -> Option<Nanos> {
        self.len().checked_sub(1).map(|last| self.time(last))
    }

    /// The summed cost of the entries from `index` on.
    #[inline(always)]
    pub(super) fn units_from(&self, index: usize) -> u64 {
        if self.has_costs() {
            self.0.get(2 * self.len()).wrapping_sub(self.0.get(2 * index))
        } else {
            (self.len() - index) as u64
        }
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = Entry> {
        (0..self.len()).map(|index| Entry { time: self.time(index), cost: self.cost(index) })
    }

    fn cost(&self, index: usize) -> u64 {
        self.units_from(index).wrapping_sub(self.units_from(index + 1))
    }

    /// The index of the first entry at or after `time`.
    #[inline(always)]
    pub(super) fn first_from(&self, time: Nanos) -> usize {
        if self.has_costs() {
            first_from(time, self.0.len() / 2, |index| self.0.get(2 * index + 1))
        } else {
            first_from(time, self.0.len(), |index| self.0.get(index))
        }
    }

    /// [`Self::first_from`], starting at a `guess` that is likely to be the answer or just before
    /// it.
    #[inline(always)]
    pub(super) fn first_from_near(&self, time: Nanos, guess: usize) -> usize {
        let is_passed = (1..=self.len()).contains(&guess) && self.time(guess - 1) < time;
        let start = if is_passed { guess } else { 0 };
        start + first_from(time, self.len() - start, |index| self.time(start + index))
    }

    /// The cost of the entries at or after `time`, and the time of the first of them.
    #[inline]
    pub(super) fn count_from(&self, time: Nanos) -> (u64, Option<Nanos>) {
        let first = self.first_from(time);
        (self.units_from(first), (first < self.len()).then(|| self.time(first)))
    }

    /// The time of the last entry that must expire for at most `may_stay` units to remain.
    pub(super) fn time_of_last_to_expire(&self, may_stay: u64) -> Nanos {
        let last = self.len() - 1;
        if !self.has_costs() {
            return self.time(last.saturating_sub(may_stay as usize));
        }
        self.time(search(0, last, |index| self.units_from(index + 1) <= may_stay))
    }

    /// Drops the entries before `time`. An emptied page goes back to holding only times.
    #[inline(always)]
    pub(super) fn expire(&mut self, time: Nanos) {
        if self.expire_few(time) {
            return;
        }
        let expired = self.first_from(time);
        if expired < self.len() {
            self.drop_oldest(expired);
        } else {
            self.0.set_len(0);
            self.0.has_totals = false;
        }
    }

    /// Fast path: under steady traffic, only an entry or two expire between calls. Returns `false`
    /// if the general search is still needed.
    #[inline(always)]
    pub(super) fn expire_few(&mut self, time: Nanos) -> bool {
        !self.has_costs() && self.0.advance_to(time, NEAR)
    }

    #[inline]
    pub(super) fn drop_oldest(&mut self, count: usize) {
        if count > 0 {
            self.0.advance(count << u8::from(self.has_costs()));
        }
    }

    /// Appends an entry to a page that has room for it, and for its cost.
    #[inline(always)]
    pub(super) fn push_within_capacity(&mut self, Entry { time, cost }: Entry) {
        self.0.push(time);
        if self.has_costs() {
            self.0.push(self.0.get(self.0.len() - 2).wrapping_add(cost));
        }
    }

    /// Appends an entry. A full page doubles, but not past `expected_len`, and only if it
    /// `may_grow` by that many bytes.
    #[inline]
    pub(super) fn push(
        &mut self,
        entry: Entry,
        expected_len: usize,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let has_costs = self.has_costs() || entry.cost != 1;
        if self.len() == self.capacity() || has_costs != self.has_costs() {
            self.make_room(self.len() + 1, has_costs, expected_len, may_grow)?;
        }
        self.push_within_capacity(entry);
        Ok(())
    }

    /// Adds the cost of `entry` to the newest one, and moves that to its time.
    pub(super) fn add_to_newest(
        &mut self,
        Entry { time, cost }: Entry,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        if !self.has_costs() {
            self.make_room(self.len(), true, self.len(), may_grow)?;
        }
        let last = self.0.len() - 1;
        self.0.set(last - 1, time);
        self.0.set(last, self.0.get(last).wrapping_add(cost));
        Ok(())
    }

    #[cold]
    fn make_room(
        &mut self,
        len: usize,
        has_costs: bool,
        expected_len: usize,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        if words(len, has_costs) > self.0.capacity() {
            // Start with one cache line, and then double. Near the cap, grow by a quarter, to evict
            // fewer keys.
            let (held, least) = (self.len(), if has_costs { 4 } else { 9 });
            let sizes = [2 * held, held + held / 4]
                .map(|size| words(size.max(least).min(expected_len).max(len), has_costs));
            let fits = |size: &usize| may_grow((size - self.0.capacity()) * size_of::<u64>());
            self.0.resize(sizes.into_iter().find(fits).ok_or(NoRoom)?);
        }
        if has_costs && !self.has_costs() {
            self.add_totals();
        }
        Ok(())
    }

    /// Puts running totals between the times, in a ring that has room for them.
    fn add_totals(&mut self) {
        let len = self.len();
        self.0.set_len(words(len, true));
        for index in (0..len).rev() {
            self.0.set(2 * index + 1, self.0.get(index));
            self.0.set(2 * index + 2, index as u64 + 1);
        }
        self.0.set(0, 0);
        self.0.has_totals = true;
    }

    /// Takes up to `cost` units off the entries from `index` on, and removes those that are left
    /// with none. Returns the units taken.
    pub(super) fn take(&mut self, index: usize, cost: u64) -> u64 {
        let (units, len) = (self.units_from(index), self.len());
        let taken = cost.min(units);
        let removed = search(index, len, |at| self.units_from(at + 1) < units - taken) - index;
        let has_costs = self.has_costs();
        for at in index..len - removed {
            let (to, from) = (words(at, has_costs), words(at + removed, has_costs));
            self.0.set(to, self.0.get(from));
            if has_costs {
                self.0.set(to + 1, self.0.get(from + 1).wrapping_sub(taken));
            }
        }
        self.0.set_len(words(len - removed, has_costs));
        taken
    }

    /// Gives memory back once three quarters of it stand empty.
    pub(super) fn shrink(&mut self) {
        self.0.shrink();
    }
}
