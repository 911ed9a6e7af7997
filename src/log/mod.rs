//! The sliding-window rule, as pure code: a log of one key's admissions. Time is an argument, and
//! never goes back from one call to the next.
//!
//! The Lua in `store/redis/script` has the same rule, and the model test holds both to it.

mod ban;
mod in_flight;
mod inherited;
mod merge;
mod page;
mod pages;
mod record;
mod retention;
mod ring;
mod search;
#[cfg(test)]
mod tests;

use self::inherited::Inherited;
pub(crate) use self::inherited::{EvictedBound, Summary, Weight};
use self::page::{Entry, Page};
use self::pages::Pages;
use self::record::SHORT_LOG;
use self::retention::PendingShrink;
use crate::decision::Tally;
use crate::heap::footprint;
use crate::quota::{Nanos, Retention, Window};
use crate::{Decision, Quota};

/// One key's admissions. With the key, it fills one cache line.
#[derive(Default)]
pub(crate) struct Log {
    /// All the entries of a short log, or those after the pages of a long one.
    newest: Page,
    /// What the longest quota in recent use needs.
    retention: Retention,
    extras: Option<Box<Extras>>,
}

/// State that few logs need. It is boxed, to keep the others small.
#[derive(Default)]
struct Extras {
    /// The older entries of a long log.
    older: Option<Box<Pages>>,
    /// An admission since this time may have been merged into a later entry.
    merged_from: Option<Nanos>,
    /// Counts resets, so that a refund from before one cannot match an admission after it that has
    /// the same time.
    generation: u64,
    reset_at: Nanos,
    pending_shrink: Option<PendingShrink>,
    inherited: Option<Box<Inherited>>,
    banned_until: Nanos,
    slots_held: u64,
    /// When `slots_held` last rose from zero.
    held_since: Nanos,
}

/// The memory cap forbids the allocation that a change needs.
pub(crate) struct NoRoom;

/// Identifies an admission, for a later refund.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    pub(crate) time: Nanos,
    pub(crate) generation: u64,
}

impl Log {
    /// Fast path: one exact window, every cost 1. It neither allocates nor frees, and returns
    /// `None` for any other case. After an admission, there is capacity for [`Self::record_fast`].
    #[inline(always)]
    pub(crate) fn decide_fast(&mut self, quota: &Quota, cost: u64, now: Nanos) -> Option<Decision> {
        let ([window], 1, false) = (quota.windows(), cost, self.newest.has_costs()) else {
            return None;
        };
        let is_kept =
            window.length == self.retention.length() && quota.retention() <= self.retention;
        if !window.is_exact() || !is_kept || window.limit == 0 || quota.is_in_flight() {
            return None;
        }
        let from = self.kept_from(now);
        let (older_units, oldest) = match self.extras.as_deref_mut() {
            Some(extras) if extras.banned_until > now => return None,
            None | Some(Extras { older: None, pending_shrink: None, inherited: None, .. }) => {
                self.newest.expire(from);
                (0, self.newest.oldest().unwrap_or(now))
            }
            Some(Extras { older: Some(older), pending_shrink: None, inherited: None, .. }) => {
                older.expire(from)?
            }
            Some(_) => return None,
        };
        let room = window.limit.checked_sub(older_units)?.checked_sub(self.newest.len() as u64)?;
        let is_page_full = self.newest.len() >= self.newest.capacity().min(SHORT_LOG);
        if room > 0 && is_page_full || room == 0 && quota.ban > 0 {
            return None;
        }
        Some(Decision {
            limit: window.limit,
            window: window.length,
            remaining: room.saturating_sub(1),
            wait: oldest + window.length - now,
            flags: (room == 0).into(),
        })
    }

    #[inline(always)]
    pub(crate) fn record_fast(&mut self, now: Nanos) {
        self.newest.push_within_capacity(Entry { time: now, cost: 1 });
    }

    /// Decides, and records the request if it is admitted.
    #[inline]
    pub(crate) fn check(
        &mut self,
        quota: &Quota,
        cost: u64,
        now: Nanos,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<Decision, NoRoom> {
        let decision = self.decide(quota, cost, now);
        if decision.is_allowed() {
            self.record(quota, cost, now, may_grow)?;
        }
        Ok(decision)
    }

    /// Decides, and records nothing but a ban that the decision starts.
    #[inline]
    pub(crate) fn decide(&mut self, quota: &Quota, cost: u64, now: Nanos) -> Decision {
        let decision = self.count(quota, cost, now);
        self.apply_ban(quota, decision, now)
    }

    /// The decision by the windows alone, ignoring any ban.
    #[inline]
    pub(crate) fn count(&mut self, quota: &Quota, cost: u64, now: Nanos) -> Decision {
        self.advance_under(quota, now);
        Decision::from_tallies(quota, cost, self.tallies(quota, cost, now))
    }

    #[inline]
    pub(crate) fn tallies(
        &self,
        quota: &Quota,
        cost: u64,
        now: Nanos,
    ) -> impl Iterator<Item = Tally> {
        let slots = quota.is_in_flight().then(|| Tally { used: self.slots_held(), wait_nanos: 0 });
        let tally = move |window| slots.unwrap_or_else(|| self.tally(window, cost, now));
        quota.windows().iter().map(tally)
    }

    #[inline]
    fn tally(&self, window: &Window, cost: u64, now: Nanos) -> Tally {
        let (used, oldest) = self.count_from(window.counts_from(now));
        // Find the entry whose expiry makes room. That is the oldest, unless more than one unit
        // must expire.
        let time = match window.limit.checked_sub(cost) {
            None => now,
            Some(may_stay) if used > may_stay + 1 => self.time_of_last_to_expire(may_stay),
            Some(_) => oldest.unwrap_or(now),
        };
        let own = Tally { used, wait_nanos: window.expiry(time) - now };
        let inherits = self.extras.as_ref().is_some_and(|extras| extras.inherited.is_some());
        if inherits { self.with_inherited(own, window, cost, now) } else { own }
    }

    #[inline]
    fn older(&self) -> Option<&Pages> {
        self.extras.as_ref()?.older.as_deref()
    }

    #[inline]
    fn oldest(&self) -> Option<Nanos> {
        self.older().map(|older| older.count().1).or(self.newest.oldest())
    }

    /// The cost of the entries at or after `time`, and the time of the first of them.
    #[inline]
    fn count_from(&self, time: Nanos) -> (u64, Option<Nanos>) {
        match self.older().and_then(|older| older.count_from(time)) {
            Some((units, first)) => (units.saturating_add(self.newest.units_from(0)), Some(first)),
            None => self.newest.count_from(time),
        }
    }

    /// The time of the last entry that must expire for at most `may_stay` units to remain. The log
    /// must hold more than that.
    fn time_of_last_to_expire(&self, may_stay: u64) -> Nanos {
        match (self.older(), may_stay.checked_sub(self.newest.units_from(0))) {
            (Some(older), Some(may_stay)) => older.time_of_last_to_expire(may_stay),
            _ => self.newest.time_of_last_to_expire(may_stay),
        }
    }

    /// Drops expired entries, and adjusts the log's retention to `quota`.
    #[inline]
    pub(crate) fn advance_under(&mut self, quota: &Quota, now: Nanos) {
        self.expire(now);
        let is_shrinking =
            self.extras.as_ref().is_some_and(|extras| extras.pending_shrink.is_some());
        if self.retention != quota.retention() || is_shrinking {
            self.keep_for(quota.retention(), now);
        }
    }

    #[inline]
    fn kept_from(&self, now: Nanos) -> Nanos {
        (now + 1).saturating_sub(self.retention.length())
    }

    /// The earliest time that counts in `window` and is still kept.
    #[inline]
    fn counted_from(&self, window: &Window, now: Nanos) -> Nanos {
        window.counts_from(now).max(self.kept_from(now))
    }

    #[inline]
    pub(crate) fn expire(&mut self, now: Nanos) {
        let from = self.kept_from(now);
        if self.change_older(|older| older.expire(from)).flatten().is_none() {
            self.newest.expire(from);
        }
    }

    /// Changes the pages, if there are any, and drops them if that leaves none.
    #[inline]
    fn change_older<R>(&mut self, change: impl FnOnce(&mut Pages) -> R) -> Option<R> {
        let older = &mut self.extras.as_mut()?.older;
        let result = change(older.as_mut()?);
        older.take_if(|older| older.is_empty());
        Some(result)
    }

    /// The stamp of an admission that was just recorded.
    #[inline]
    pub(crate) fn stamp(&self, now: Nanos) -> Stamp {
        Stamp { time: now, generation: self.extras.as_ref().map_or(0, |extras| extras.generation) }
    }

    /// Returns the units that were taken back.
    pub(crate) fn refund(&mut self, stamp: Stamp, cost: u64, now: Nanos) -> u64 {
        self.expire(now);
        let Stamp { time, generation } = stamp;
        if generation != self.stamp(now).generation {
            return 0;
        } else if self.slots_held() > 0 {
            return self.free_slots(time, cost);
        } else if time < self.kept_from(now) {
            return 0;
        }
        let merged_from = self.extras.as_ref().and_then(|extras| extras.merged_from);
        let holds_it = |found| found == time || merged_from.is_some_and(|from| from <= time);
        // Entries of one time are interchangeable, so the units may be spread over several pages.
        let mut left = cost;
        while left > 0
            && let Some(taken @ 1..) = self.change_older(|older| older.take(time, left, holds_it))
        {
            left -= taken;
        }
        let index = self.newest.first_from(time);
        if left > 0 && index < self.newest.len() && holds_it(self.newest.time(index)) {
            left -= self.newest.take(index, left);
        }
        cost - left
    }

    /// Empties the log. If the shared counters hold something for its key, marks that as cleared
    /// too.
    pub(crate) fn reset(&mut self, evicted_bound: Option<&EvictedBound>, now: Nanos) {
        let extras = Extras {
            generation: self.stamp(now).generation + 1,
            reset_at: now,
            inherited: evicted_bound
                .map(|evicted_bound| Box::new(Inherited::after_reset(evicted_bound, now))),
            ..Extras::default()
        };
        *self = Self { extras: Some(Box::new(extras)), ..Self::default() };
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        let extras = |extras: &Extras| {
            let inherited = extras.inherited.as_deref().map_or(0, Inherited::heap_bytes);
            let older = extras.older.as_deref().map_or(0, Pages::heap_bytes);
            footprint(size_of::<Extras>()) + older + inherited
        };
        self.newest.heap_bytes() + self.extras.as_deref().map_or(0, extras)
    }

    /// Drops what has expired. Returns when more will, or `None` if nothing is left to keep.
    pub(crate) fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.expire(now);
        let inherited_until = self.tidy_inherited(now);
        if self.change_older(Pages::shrink).is_none() {
            self.newest.shrink();
        }
        if let Some(oldest) = self.oldest() {
            return Some(oldest + self.retention.length());
        } else if self.slots_held() > 0 {
            return Some(Nanos::MAX);
        } else if self.banned_until() > now {
            return Some(self.banned_until());
        }
        // Keep a reset log until the clock ticks, or an older refund could match a new admission.
        let just_reset = |extras: &Extras| extras.generation > 0 && extras.reset_at >= now;
        inherited_until.or(self.extras.as_deref().is_some_and(just_reset).then_some(now + 1))
    }
}
