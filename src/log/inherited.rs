//! The count that a new log inherits from the shared counters, because its key may have been
//! evicted at the memory cap.

use super::Log;
use super::pages::Pages;
use crate::Quota;
use crate::decision::Tally;
use crate::few::Few;
use crate::heap::footprint;
use crate::quota::{Nanos, Retention, Window};

/// An upper bound on some evicted admissions, whose individual times are lost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Summary {
    pub(crate) units: u64,
    /// None of them came later than this.
    pub(crate) latest: Nanos,
    pub(crate) retention: Nanos,
}

impl Summary {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            units: self.units.saturating_add(other.units),
            latest: self.latest.max(other.latest),
            retention: self.retention.max(other.retention),
        }
    }

    pub(crate) fn expiry(&self) -> Nanos {
        self.latest + self.retention
    }
}

/// The most that a key can have held before it was evicted.
pub(crate) struct EvictedBound {
    /// The oldest first.
    parts: Few<Summary>,
    /// 0 if there is no ban.
    banned_until: Nanos,
}

impl EvictedBound {
    /// `None` if there are no units and no ban.
    pub(crate) fn new(mut parts: Vec<Summary>, banned_until: Option<Nanos>) -> Option<Self> {
        parts.retain(|part| part.units > 0);
        parts.sort_by_key(|part| part.latest);
        let is_something = !parts.is_empty() || banned_until.is_some();
        // A copy of the right size. Shrinking `parts` would leave a scrap of heap for each key.
        let parts = parts.iter().copied().collect();
        is_something.then(|| Self { parts, banned_until: banned_until.unwrap_or(0) })
    }

    fn total(&self) -> Summary {
        self.parts.iter().copied().fold(Summary::default(), Summary::plus)
    }
}

pub(super) enum Inherited {
    Counted(EvictedBound),
    /// The key was reset. Its empty log is kept until the shared counters have expired, or the key
    /// would inherit their count again.
    Reset {
        units: u64,
        until: Nanos,
    },
}

impl Inherited {
    pub(super) fn heap_bytes(&self) -> usize {
        let parts = match self {
            Self::Counted(EvictedBound { parts: Few::Several(parts), .. }) => size_of_val(&**parts),
            _ => 0,
        };
        footprint(size_of::<Self>()) + footprint(parts)
    }

    pub(super) fn after_reset(evicted_bound: &EvictedBound, now: Nanos) -> Self {
        // A sketch takes evictions for one retention, and is dropped one retention later.
        let Summary { units, retention, .. } = evicted_bound.total();
        let until = now + 2 * retention;
        match evicted_bound.banned_until {
            0 => Self::Reset { units, until },
            ban_end => Self::Reset { units: BAN_WEIGHT, until: until.max(ban_end) },
        }
    }
}

/// Heavier than any log that is within its limit, so that banned keys are evicted last.
const BAN_WEIGHT: u64 = Quota::MAX_LIMIT;

/// How much would be lost by evicting a log.
#[derive(Clone, Copy)]
pub(crate) struct Weight {
    pub(crate) entries: usize,
    pub(crate) units: u64,
    pub(crate) latest: Nanos,
}

impl Log {
    /// Starts an empty log from `evicted_bound`.
    pub(crate) fn inherit(&mut self, evicted_bound: EvictedBound) {
        self.retention = Retention::all_exact(evicted_bound.total().retention);
        self.ban(evicted_bound.banned_until);
        self.extras.get_or_insert_default().inherited =
            Some(Box::new(Inherited::Counted(evicted_bound)));
    }

    #[inline]
    fn inherited(&self) -> Option<&Inherited> {
        self.extras.as_ref()?.inherited.as_deref()
    }

    /// The inherited parts that are dated `from` or later, the oldest first.
    #[inline]
    pub(super) fn inherited_from(&self, from: Nanos) -> impl Iterator<Item = &Summary> {
        let parts = match self.inherited() {
            Some(Inherited::Counted(EvictedBound { parts, .. })) => &parts[..],
            _ => &[],
        };
        parts.iter().filter(move |part| part.latest >= from)
    }

    fn inherited_units(&self, from: Nanos) -> u64 {
        self.inherited_from(from).fold(0, |units, part| part.units.saturating_add(units))
    }

    /// Adds what was inherited to the tally of the log's `own` entries, which are all newer.
    pub(super) fn with_inherited(
        &self,
        own: Tally,
        window: &Window,
        cost: u64,
        now: Nanos,
    ) -> Tally {
        let from = self.counted_from(window, now);
        let used = own.used.saturating_add(self.inherited_units(from));
        let mut left = used;
        let awaited = self.inherited_from(from).find(|part| {
            left = left.saturating_sub(part.units);
            window.fits(left, cost)
        });
        let wait_nanos = awaited.map_or(own.wait_nanos, |part| window.expiry(part.latest) - now);
        Tally { used, wait_nanos }
    }

    /// Drops the inherited count if it has expired, and otherwise returns when it will.
    pub(super) fn tidy_inherited(&mut self, now: Nanos) -> Option<Nanos> {
        let expiry = match self.inherited()? {
            Inherited::Counted(evicted_bound) => {
                evicted_bound.total().latest + self.retention.length()
            }
            Inherited::Reset { until, .. } => *until,
        };
        if expiry <= now {
            self.extras.as_mut()?.inherited = None;
        }
        (expiry > now).then_some(expiry)
    }

    /// What to add to the shared counters when this log is evicted.
    pub(crate) fn summary(&self) -> Summary {
        let retention = self.retention.length();
        let own = Summary { units: self.count_from(0).0, latest: self.latest(), retention };
        // Inherited units are still in the counters. Add them again only if this log's quota keeps
        // them for longer than the counters do.
        let outlived = self.inherited_from(0).filter(|part| part.retention < retention);
        outlived.copied().fold(own, Summary::plus)
    }

    /// `None` while slots are in flight, because shared counters could never free them.
    pub(crate) fn weight(&self, now: Nanos) -> Option<Weight> {
        let (units, latest) = match self.inherited() {
            _ if self.slots_held() > 0 => return None,
            _ if self.banned_until() > now => (BAN_WEIGHT, 0),
            Some(Inherited::Reset { units, .. }) => (*units, 0),
            Some(Inherited::Counted(evicted_bound)) => (0, evicted_bound.total().latest),
            None => (0, 0),
        };
        Some(Weight {
            entries: self.newest.len() + self.older().map_or(0, Pages::len),
            units: self.count_from(0).0.max(units),
            latest: self.latest().max(latest),
        })
    }

    fn latest(&self) -> Nanos {
        self.newest.latest().or_else(|| self.older()?.latest()).unwrap_or(0)
    }
}
