//! The older entries of a long log, in pages, so that no change has to touch many of them.

use std::cell::Cell;
use std::collections::VecDeque;
use std::thread;

use super::NoRoom;
use super::page::{Entry, Page};
use super::search::{first_from, search};
use crate::quota::Nanos;

pub(super) const PAGE_ENTRIES: usize = 256;
/// A sweep compacts this many pages each time that a full page is appended.
const SWEEP_PAGES: usize = 16;
/// Freeing this many pages takes about a millisecond.
const MOST_FREED_IN_A_CALL: usize = 4_096;

/// No page in here is empty. The log drops this once all its pages have expired.
#[derive(Default)]
pub(super) struct Pages {
    pages: VecDeque<Page>,
    /// The first live page. Earlier ones have expired, and wait to be reused or freed.
    first: usize,
    /// For each page, the running total of costs at its end. A refund updates all later ones. They
    /// are few and contiguous, so a tree would gain nothing below millions of entries.
    end_totals: VecDeque<u64>,
    /// The last of `end_totals`.
    total: u64,
    page_bytes: usize,
    /// Search hint: the page after the one that held the last answer. A window's edge stays in one
    /// page for many calls.
    last_found: Cell<usize>,
    /// Search hint: the last answer's index in its page. The next is usually just after it.
    last_index: Cell<usize>,
    /// About how many entries a sweep could save.
    reclaimable: usize,
    /// The page that a sweep has reached.
    swept_to: Option<usize>,
}

impl Pages {
    const INDEX_BYTES: usize = size_of::<Page>() + size_of::<u64>();

    pub(super) fn is_empty(&self) -> bool {
        self.first == self.pages.len()
    }

    /// About how many entries there are.
    pub(super) fn len(&self) -> usize {
        (self.pages.len() - self.first) * PAGE_ENTRIES
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        size_of::<Self>() + self.pages.capacity() * Self::INDEX_BYTES + self.page_bytes
    }

    #[inline]
    fn units_after(&self, page: usize) -> u64 {
        self.total.wrapping_sub(self.end_totals[page])
    }

    /// The cost of all entries, and the time of the first.
    #[inline]
    pub(super) fn count(&self) -> (u64, Nanos) {
        let page = &self.pages[self.first];
        (self.units_after(self.first).saturating_add(page.units_from(0)), page.time(0))
    }

    pub(super) fn latest(&self) -> Option<Nanos> {
        self.pages.back()?.latest()
    }

    /// The page and the index of the first entry at or after `time`.
    #[inline]
    fn find(&self, time: Nanos) -> Option<(usize, usize)> {
        let (oldest_in, end) = (|page: usize| self.pages[page].time(0), self.pages.len());
        let mut next = self.last_found.get();
        let holds = (self.first + 1..end).contains(&next)
            && oldest_in(next - 1) < time
            && time <= oldest_in(next);
        if !holds {
            next = self.first
                + first_from(time, end - self.first, |live| oldest_in(self.first + live));
            self.last_found.set(next);
        }
        if next > self.first {
            let page = &self.pages[next - 1];
            let index = page.first_from_near(time, self.last_index.get());
            self.last_index.set(index);
            if index < page.len() {
                return Some((next - 1, index));
            }
        }
        (next < self.pages.len()).then_some((next, 0))
    }

    /// The cost of the entries at or after `time`, and the time of the first of them.
    #[inline]
    pub(super) fn count_from(&self, time: Nanos) -> Option<(u64, Nanos)> {
        if time <= self.pages[self.first].time(0) {
            return Some(self.count());
        }
        let (number, index) = self.find(time)?;
        let page = &self.pages[number];
        Some((self.units_after(number).saturating_add(page.units_from(index)), page.time(index)))
    }

    /// The time of the last entry that must expire for at most `may_stay` units to remain.
    pub(super) fn time_of_last_to_expire(&self, may_stay: u64) -> Nanos {
        let later = search(self.first, self.pages.len(), |page| self.units_after(page) <= may_stay);
        self.pages[later].time_of_last_to_expire(may_stay - self.units_after(later))
    }

    /// Skips the entries before `time`, without freeing memory. Returns the new [`Self::count`], if
    /// any entries are left.
    #[inline(always)]
    pub(super) fn expire(&mut self, time: Nanos) -> Option<(u64, Nanos)> {
        let page = self.pages.get_mut(self.first)?;
        if !page.expire_few(time) {
            let expired = page.first_from(time);
            if expired == page.len() {
                return self.expire_pages(time);
            }
            page.drop_oldest(expired);
        }
        let (units, oldest) = (page.units_from(0), page.time(0));
        Some((units.saturating_add(self.units_after(self.first)), oldest))
    }

    #[cold]
    fn expire_pages(&mut self, time: Nanos) -> Option<(u64, Nanos)> {
        let found = self.find(time);
        self.first = found.map_or(self.pages.len(), |(page, _)| page);
        self.pages.get_mut(self.first)?.drop_oldest(found?.1);
        Some(self.count())
    }

    fn remove(&mut self, range: std::ops::Range<usize>) {
        self.page_bytes -= self.pages.range(range.clone()).map(Page::heap_bytes).sum::<usize>();
        if let Some(swept_to) = &mut self.swept_to {
            *swept_to -= range.end.min(*swept_to).saturating_sub(range.start);
        }
        self.first -= range.end.min(self.first).saturating_sub(range.start);
        self.end_totals.drain(range.clone());
        if range.len() > MOST_FREED_IN_A_CALL {
            free_elsewhere(self.pages.drain(range).collect());
        } else {
            self.pages.drain(range);
        }
    }

    /// Takes out the oldest page if it has expired.
    pub(super) fn take_expired(&mut self) -> Option<Page> {
        let page = (self.first > 0).then(|| std::mem::take(&mut self.pages[0]))?;
        self.page_bytes -= page.heap_bytes();
        self.remove(0..1);
        Some(page)
    }

    /// The bytes that [`Self::seal`] will add, beside the page's own.
    pub(super) fn growth(&self) -> usize {
        let is_full = self.pages.len() == self.pages.capacity();
        if is_full { self.pages.len().max(4) * Self::INDEX_BYTES } else { 0 }
    }

    /// Appends a full page. `may_merge` counts its entries toward starting a sweep.
    pub(super) fn seal(&mut self, page: Page, may_merge: bool) {
        self.total = self.total.wrapping_add(page.units_from(0));
        self.page_bytes += page.heap_bytes();
        self.reclaimable += if may_merge { page.len() } else { 0 };
        self.end_totals.push_back(self.total);
        self.pages.push_back(page);
    }

    /// Takes up to `cost` units off the first entry at or after `time`, if its time `is_right`, and
    /// off the later ones of its page. Returns the units taken.
    pub(super) fn take(&mut self, time: Nanos, cost: u64, is_right: impl Fn(Nanos) -> bool) -> u64 {
        let found = self.find(time).filter(|&(page, index)| is_right(self.pages[page].time(index)));
        let Some((number, index)) = found else { return 0 };
        let page = &mut self.pages[number];
        let (len, taken) = (page.len(), page.take(index, cost));
        self.reclaimable += len - page.len();
        self.total = self.total.wrapping_sub(taken);
        self.end_totals
            .range_mut(number..)
            .for_each(|end_total| *end_total = end_total.wrapping_sub(taken));
        if page.len() == 0 {
            self.remove(number..number + 1);
        }
        taken
    }

    /// Runs one step of compaction, which starts once it could save a fifth of the entries. A step
    /// passes the entries of a few pages to `merge`, with the cost of all later ones, and repacks
    /// them.
    pub(super) fn sweep(
        &mut self,
        merge: impl FnOnce(&mut Vec<Entry>, u64),
        may_grow: &dyn Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        if self.swept_to.is_none() && 5 * self.reclaimable >= self.len() {
            (self.swept_to, self.reclaimable) = (Some(0), 0);
        }
        let Some(swept_to) = self.swept_to else { return Ok(()) };
        // The last page of the previous step may have room. The log's first page stays as it is,
        // because it may be a whole short log, which would not fit back in its place.
        let start = swept_to.saturating_sub(1).max(self.first + 1);
        let end = self.pages.len().min(start + SWEEP_PAGES);
        if start < end {
            let mut entries = self.pages.range(start..end).flat_map(Page::entries).collect();
            merge(&mut entries, self.units_after(end - 1));
            let packed: Vec<_> = entries.chunks(PAGE_ENTRIES).map(|run| Page::of(run, 0)).collect();

            // A merged entry needs a stored cost, so a page can grow.
            let before = self.pages.range(start..end).map(Page::heap_bytes).sum();
            if !may_grow(packed.iter().map(Page::heap_bytes).sum::<usize>().saturating_sub(before))
            {
                return Err(NoRoom);
            }
            let (mut end_total, spare) = (self.end_totals[start - 1], start + packed.len()..end);
            for (number, page) in (start..).zip(packed) {
                end_total = end_total.wrapping_add(page.units_from(0));
                self.page_bytes =
                    self.page_bytes + page.heap_bytes() - self.pages[number].heap_bytes();
                (self.pages[number], self.end_totals[number]) = (page, end_total);
            }
            self.swept_to = Some(end);
            self.remove(spare);
        }
        self.swept_to = self.swept_to.filter(|&next| start < end && next < self.pages.len());
        Ok(())
    }

    /// Frees the expired pages, and the index's memory once three quarters of it stand empty.
    pub(super) fn shrink(&mut self) {
        self.remove(0..self.first);
        if self.pages.capacity() > 4 * self.pages.len().max(2) {
            self.pages.shrink_to(2 * self.pages.len());
            self.end_totals.shrink_to(2 * self.pages.len());
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.pages.len() > MOST_FREED_IN_A_CALL {
            free_elsewhere(std::mem::take(&mut self.pages));
        }
    }
}

/// Frees pages on a thread of their own, or here if none can be started.
fn free_elsewhere(pages: VecDeque<Page>) {
    // From the newest, so that the allocator can hand its memory back in small steps too.
    let free = move || pages.into_iter().rev().for_each(drop);
    let _freed_either_way = thread::Builder::new().name("sliding-window".into()).spawn(free);
}
