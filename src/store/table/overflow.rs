//! Where a shard counts the keys that it has evicted.
//!
//! Each limiter has sketches of its own, so that a flood on one does not cost another's clients.
//! A sketch cannot forget single admissions. It takes evictions for one retention, and is dropped
//! whole when the last of them has expired, so a limiter has two at most.

use super::sketch::Sketch;
use crate::log::{Estimate, Summary};
use crate::quota::Nanos;
use crate::store::id::LimiterTag;

/// When sketches would be smaller than this, further limiters share theirs.
const MIN_SKETCH_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct Overflow {
    periods: Vec<Period>,
}

/// The evictions of one stretch of time.
struct Period {
    /// `None` if limiters share it.
    limiter: Option<LimiterTag>,
    opened: Nanos,
    /// Of everything in the sketch together.
    whole: Summary,
    sketch: Sketch,
}

impl Overflow {
    pub(super) fn heap_bytes(&self) -> usize {
        let sketches = self.periods.iter().map(|period| period.sketch.heap_bytes());
        self.periods.capacity() * size_of::<Period>() + sketches.sum::<usize>()
    }

    /// The most that evictions can have taken from this key, if that is anything.
    #[inline]
    pub(super) fn estimate(&self, limiter: LimiterTag, hash: u64, now: Nanos) -> Option<Estimate> {
        let mut parts = self.periods.iter().filter_map(|period| {
            let applies = period.limiter.is_none_or(|owner| owner == limiter);
            let units =
                if applies && now < period.whole.expiry() { period.sketch.count(hash) } else { 0 };
            (units > 0).then_some(Summary { units, ..period.whole })
        });
        let mut estimate = [parts.next()?, parts.fold(Summary::default(), Summary::plus)];
        estimate.sort_by_key(|part| part.latest);
        Some(Estimate(estimate))
    }

    /// Counts an evicted key, within `max_bytes` for all sketches together.
    pub(super) fn add(
        &mut self,
        (limiter, hash): (LimiterTag, u64),
        summary: Summary,
        now: Nanos,
        max_bytes: usize,
    ) {
        let open = |limiter| {
            let is_open = |period: &Period| now - period.opened < period.whole.retention;
            self.periods.iter().position(|period| period.limiter == limiter && is_open(period))
        };
        let is_crowded = self.periods.len() >= max_bytes / MIN_SKETCH_BYTES;
        let at = match (open(Some(limiter)), open(None)) {
            (Some(at), _) => at,
            (None, Some(shared)) if is_crowded => shared,
            (None, _) => self.open((!is_crowded).then_some(limiter), now, max_bytes),
        };
        let period = &mut self.periods[at];
        period.whole = period.whole.plus(summary);
        period.sketch.add(hash, summary.units);
    }

    fn open(&mut self, limiter: Option<LimiterTag>, now: Nanos, max_bytes: usize) -> usize {
        let share = (max_bytes / (self.periods.len() + 1)).saturating_sub(size_of::<Period>());
        self.periods.iter_mut().for_each(|period| period.sketch.shrink_to(share));
        self.periods.reserve_exact(1);
        let (whole, sketch) = (Summary::default(), Sketch::new(share));
        self.periods.push(Period { limiter, opened: now, whole, sketch });
        self.periods.len() - 1
    }

    /// Drops the sketches that have expired, and returns when the next will.
    pub(super) fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.periods.retain(|period| now < period.whole.expiry());
        self.periods.shrink_to_fit();
        self.periods.iter().map(|period| period.whole.expiry()).min()
    }
}
