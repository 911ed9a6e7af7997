//! The rule, as pure code. Time is an argument, and never goes back from one call to the next.
//!
//! The Lua in `store/redis/script` follows this step for step, and the model test holds both to it.

mod entries;
mod inherited;
mod ring;
mod slots;

use self::entries::{Costs, search};
use self::inherited::Inherited;
pub(crate) use self::inherited::{Estimate, Summary, Weight};
use self::ring::Ring;
use crate::decision::Tally;
use crate::quota::{Nanos, Window};
use crate::{Decision, Quota, Usage};

/// One key's admissions. With the key, it fills one cache line.
#[derive(Default)]
pub(crate) struct Log {
    times: Ring,
    /// How long an entry is kept: as long as the longest quota in recent use needs.
    retention: Nanos,
    extras: Option<Box<Extras>>,
}

/// What a log needs only with costs, counter mode, a reset, a change of quota or an eviction.
#[derive(Default)]
struct Extras {
    costs: Costs,
    /// Admissions before this time are gone. Merged entries have lost the times that would tell.
    holds_from: Nanos,
    /// Counts resets, to tell apart admissions on either side of one within a tick of the clock.
    generation: u64,
    shorter: Option<Shorter>,
    inherited: Option<Box<Inherited>>,
}

/// A run of checks that all needed less history than the log keeps.
#[derive(Clone, Copy)]
struct Shorter {
    since: Nanos,
    retention: Nanos,
}

/// The cap does not allow an allocation.
pub(crate) struct NoRoom;

/// Finds an admission again.
#[derive(Clone, Copy, Default)]
pub(crate) struct Stamp {
    pub(crate) time: Nanos,
    pub(crate) generation: u64,
}

impl Log {
    /// Fast path: one exact window, every cost 1. It allocates nothing, and leaves any other case
    /// to [`Self::check`].
    #[inline]
    pub(crate) fn check_plain(&mut self, quota: &Quota, cost: u64, now: Nanos) -> Option<Decision> {
        let ([window], 1, None) = (quota.windows(), cost, &self.extras) else { return None };
        if !window.is_exact() || window.length != self.retention || window.limit == 0 {
            return None;
        }
        self.expire(now);
        let room = window.limit.checked_sub(self.len() as u64)?;
        if room > 0 {
            if self.times.is_full() {
                return None;
            }
            self.times.push(now);
        }
        Some(Decision {
            limit: window.limit,
            window: window.length,
            remaining: room.saturating_sub(1),
            wait: self.times.get(0) + window.length - now,
            flags: (room == 0).into(),
        })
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
        self.age(quota, now);
        let tallies = quota.windows().iter().map(|window| self.tally(window, cost, now));
        let decision = Decision::from_tallies(quota, cost, tallies);
        if decision.is_allowed() {
            self.record(quota, cost, now, may_grow)?;
        }
        Ok(decision)
    }

    #[inline]
    pub(crate) fn tally(&self, window: &Window, cost: u64, now: Nanos) -> Tally {
        let first = self.first_from(window.counts_from(now));
        let used = self.units_from(first);
        // The entry whose expiry makes room, which is simply the oldest if there is room already.
        let awaited = if window.fits(used, cost) {
            first
        } else {
            search(first, self.len(), |index| window.fits(self.units_from(index + 1), cost))
        };
        let time = if awaited < self.len() { self.times.get(awaited) } else { now };
        let own = Tally { used, wait_nanos: window.expiry(time) - now };
        if self.extras.is_some() { self.with_inherited(own, window, cost, now) } else { own }
    }

    /// Adds an admission, whether or not it fits. [`Self::age`] comes first.
    #[inline]
    pub(crate) fn record(
        &mut self,
        quota: &Quota,
        cost: u64,
        now: Nanos,
        may_grow: &impl Fn(usize) -> bool,
    ) -> Result<(), NoRoom> {
        let longest = quota.longest();
        match cost {
            0 => Ok(()),
            _ if longest.is_exact() => self.push(now, cost, longest.limit, may_grow),
            _ => self.record_in_slot(quota, cost, now, may_grow),
        }
    }

    /// Drops what has expired, and then keeps the rest for as long as `quota` needs it.
    #[inline]
    pub(crate) fn age(&mut self, quota: &Quota, now: Nanos) {
        self.expire(now);
        if self.retention != quota.retention() || self.extras.is_some() {
            self.keep_for(quota.retention(), now);
        }
    }

    #[inline]
    fn kept_from(&self, now: Nanos) -> Nanos {
        (now + 1).saturating_sub(self.retention)
    }

    /// The earliest time that counts in `window` and is still kept.
    #[inline]
    fn counted_from(&self, window: &Window, now: Nanos) -> Nanos {
        window.counts_from(now).max(self.kept_from(now))
    }

    #[inline]
    fn expire(&mut self, now: Nanos) {
        let expired = self.first_from(self.kept_from(now));
        if expired > 0 {
            self.drop_oldest(expired);
        }
    }

    /// Retention grows at once. It shrinks only after a full old window, so that switching plans
    /// cannot erase history.
    fn keep_for(&mut self, retention: Nanos, now: Nanos) {
        let fresh = Shorter { since: now, retention };
        let is_empty = self.len() == 0 && self.inherited_from(self.kept_from(now)).next().is_none();
        if retention >= self.retention || is_empty {
            self.retention = retention;
            if let Some(extras) = &mut self.extras {
                extras.shorter = None;
            }
            return;
        }
        let mut run = self.extras_mut(now).shorter.unwrap_or(fresh);
        run.retention = run.retention.max(retention);
        if now - run.since >= self.retention {
            (self.retention, run) = (run.retention, fresh);
        }
        self.extras_mut(now).shorter = (retention < self.retention).then_some(run);
    }

    fn extras_mut(&mut self, now: Nanos) -> &mut Extras {
        let holds_from = if self.len() > 0 { self.times.get(0) } else { now };
        self.extras.get_or_insert_with(|| Box::new(Extras { holds_from, ..Extras::default() }))
    }

    pub(crate) fn usage(&self, quota: &Quota, now: Nanos) -> Usage {
        let counts = quota.windows().iter().map(|window| {
            let from = self.counted_from(window, now);
            self.units_from(self.first_from(from)).saturating_add(self.inherited_units(from))
        });
        Usage::from_counts(quota, counts)
    }

    /// The stamp of an admission that was just recorded.
    #[inline]
    pub(crate) fn stamp(&self, now: Nanos) -> Stamp {
        Stamp { time: now, generation: self.extras.as_ref().map_or(0, |extras| extras.generation) }
    }

    /// Returns the units that were taken back.
    pub(crate) fn refund(&mut self, stamp: Stamp, cost: u64, now: Nanos) -> u64 {
        self.expire(now);
        let index = self.first_from(stamp.time);
        let is_held = match &self.extras {
            Some(extras) => {
                stamp.generation == extras.generation && stamp.time >= extras.holds_from
            }
            None => {
                stamp.generation == 0 && index < self.len() && self.times.get(index) == stamp.time
            }
        };
        // Entries of one time are interchangeable, so the units may be spread over several.
        let mut taken = 0;
        while is_held && taken < cost && index < self.len() {
            taken += self.take(index, cost - taken);
        }
        taken
    }

    /// Empties the log, and forgives what the shared counters hold for its key.
    pub(crate) fn reset(&mut self, estimate: Option<&Estimate>, now: Nanos) {
        let generation = self.stamp(now).generation + 1;
        *self = Self::default();
        let extras = self.extras_mut(now);
        extras.generation = generation;
        extras.inherited = estimate.map(|estimate| Box::new(Inherited::forgiven(estimate, now)));
    }

    #[inline]
    pub(crate) fn heap_bytes(&self) -> usize {
        let extras = |extras: &Extras| {
            let inherited = extras.inherited.as_deref().map_or(0, Inherited::heap_bytes);
            size_of::<Extras>() + extras.costs.before.heap_bytes() + inherited
        };
        self.times.heap_bytes() + self.extras.as_deref().map_or(0, extras)
    }

    /// Drops what has expired. Returns when more will, or `None` if nothing is left to keep.
    pub(crate) fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.expire(now);
        let inherited_until = self.tidy_inherited(now);
        self.times.shrink();
        if let Some(extras) = &mut self.extras {
            extras.costs.before.shrink();
        }
        if self.len() > 0 {
            return Some(self.times.get(0) + self.retention);
        }
        // The generation matters until the clock has moved on from the reset.
        let just_reset = |extras: &Extras| extras.generation > 0 && extras.holds_from >= now;
        inherited_until.or(self.extras.as_deref().is_some_and(just_reset).then_some(now + 1))
    }
}
