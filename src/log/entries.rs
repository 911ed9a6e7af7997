//! A log's entries: times in rising order, each with a cost.

use super::ring::Ring;
use super::{Extras, Log, NoRoom};
use crate::quota::Nanos;

/// Up to this length, searching from the front is quicker than working out where to start.
const SHORT_LOG: usize = 32;

/// The costs of the newest entries, from the first that did not cost 1. All before it cost 1.
///
/// Costs are held as running totals, so the sum over any tail of the log is one subtraction. Only
/// differences are used, so the totals may wrap.
#[derive(Default)]
pub(super) struct Costs {
    /// For each entry, the total before it.
    pub(super) before: Ring,
    total: u64,
}

/// The first index in `start..end` where `reached` holds, or `end`. Once true, it must stay true.
///
/// The answer is usually next to `start`, so this takes growing steps before it bisects.
#[inline]
pub(super) fn search(start: usize, end: usize, reached: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (start, start);
    while high < end && !reached(high) {
        low = high + 1;
        high = end.min(low + (high - start) / 2);
    }
    while low < high {
        let middle = low.midpoint(high);
        if reached(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}

impl Log {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.times.len()
    }

    #[inline]
    fn costs(&self) -> Option<&Costs> {
        self.extras.as_ref().map(|extras| &extras.costs).filter(|costs| costs.before.len() > 0)
    }

    /// How many entries come before the first with a stored cost.
    #[inline]
    fn plain_len(&self) -> usize {
        self.len() - self.costs().map_or(0, |costs| costs.before.len())
    }

    /// The index of the first entry at or after `time`.
    #[inline]
    pub(super) fn first_from(&self, time: Nanos) -> usize {
        let is_from = |index| self.times.get(index) >= time;
        if self.len() <= SHORT_LOG || is_from(0) || is_from(1) {
            return search(0, self.len(), is_from);
        }
        self.search_from_guess(time)
    }

    /// Searches outward from where `time` would be if the entries were evenly spaced.
    fn search_from_guess(&self, time: Nanos) -> usize {
        let (oldest, last) = (self.times.get(0), self.len() - 1);
        let share = (time - oldest) as f64 / (self.times.get(last) - oldest) as f64;
        let guess = last.min((share * last as f64) as usize);
        let is_from = |index| self.times.get(index) >= time;
        if is_from(guess) {
            guess - search(0, guess, |back| !is_from(guess - 1 - back))
        } else {
            search(guess + 1, self.len(), is_from)
        }
    }

    /// The summed cost of the entries from `index` on.
    #[inline]
    pub(super) fn units_from(&self, index: usize) -> u64 {
        let plain = self.plain_len();
        let costed = match self.costs() {
            Some(costs) if index < self.len() => {
                costs.total.wrapping_sub(costs.before.get(index.saturating_sub(plain)))
            }
            _ => 0,
        };
        costed.saturating_add(plain.saturating_sub(index) as u64)
    }

    pub(super) fn cost_of(&self, entries: std::ops::Range<usize>) -> u64 {
        self.units_from(entries.start).wrapping_sub(self.units_from(entries.end))
    }

    /// Appends an entry. A full log doubles, but not past `expected_len`, and only if it `may_grow`
    /// by that many bytes.
    #[inline]
    pub(super) fn push(
        &mut self,
        time: Nanos,
        cost: u64,
        expected_len: u64,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let mut grown = 0;
        if self.times.is_full() {
            grown = grow(&mut self.times, expected_len, may_grow)?;
        }
        if cost != 1 || self.costs().is_some() {
            self.push_cost(time, cost, expected_len, &|bytes| may_grow(grown + bytes))?;
        }
        self.times.push(time);
        Ok(())
    }

    fn push_cost(
        &mut self,
        now: Nanos,
        cost: u64,
        expected_len: u64,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        if self.extras.is_none() && !may_grow(size_of::<Extras>()) {
            return Err(NoRoom);
        }
        let costs = &mut self.extras_mut(now).costs;
        if costs.before.is_full() {
            grow(&mut costs.before, expected_len, may_grow)?;
        }
        costs.before.push(costs.total);
        costs.total = costs.total.wrapping_add(cost);
        Ok(())
    }

    /// Adds `cost` to the newest entry, and moves that entry to `time`.
    pub(super) fn add_to_newest(
        &mut self,
        time: Nanos,
        cost: u64,
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        if self.costs().is_none() {
            self.push_cost(time, 1, 1, may_grow)?;
        }
        let costs = &mut self.extras_mut(time).costs;
        costs.total = costs.total.wrapping_add(cost);
        self.times.set(self.len() - 1, time);
        Ok(())
    }

    /// Drops the oldest `count` entries, in constant time.
    #[inline]
    pub(super) fn drop_oldest(&mut self, count: usize) {
        let costed = count.saturating_sub(self.plain_len());
        if let Some(extras) = &mut self.extras {
            extras.holds_from = self.times.get(count - 1) + 1;
            extras.costs.before.advance(costed);
        }
        self.times.advance(count);
    }

    /// Takes up to `cost` units off the entry at `index`, removes it if that leaves nothing, and
    /// returns the units taken.
    pub(super) fn take(&mut self, index: usize, cost: u64) -> u64 {
        let held = self.cost_of(index..index + 1);
        let taken = held.min(cost);
        if let (Some(at), Some(extras)) = (index.checked_sub(self.plain_len()), &mut self.extras) {
            let Costs { before, total } = &mut extras.costs;
            for later in at + 1..before.len() {
                before.set(later, before.get(later).wrapping_sub(taken));
            }
            *total = total.wrapping_sub(taken);
            if taken == held {
                before.remove(at);
            }
        }
        if taken == held {
            self.times.remove(index);
        }
        taken
    }
}

/// Returns the bytes that the ring grew by.
#[cold]
fn grow(
    ring: &mut Ring,
    expected_len: u64,
    may_grow: &dyn Fn(usize) -> bool,
) -> Result<usize, NoRoom> {
    let len = ring.len();
    let most = if expected_len > len as u64 {
        expected_len.min(Ring::MAX_CAPACITY as u64) as usize
    } else {
        Ring::MAX_CAPACITY
    };
    let bytes = |capacity: usize| (capacity - len) * size_of::<u64>();
    // The first allocation fills one cache line. Near the cap, doubling would evict too many others.
    let capacities = [2 * len, len + len / 4].map(|capacity| capacity.max(9).min(most));
    let fits = |&capacity: &usize| capacity > len && may_grow(bytes(capacity));
    let capacity = capacities.into_iter().find(fits).ok_or(NoRoom)?;
    ring.resize(capacity);
    Ok(bytes(capacity))
}
