use crate::log::{EvictedBound, Log, Summary, Weight};
use crate::quota::Nanos;

/// What a table holds for each key: a log, and perhaps more. The default is an empty one.
pub(in crate::store) trait Expiring: Default {
    fn heap_bytes(&self) -> usize;

    /// Drops what has expired. Returns when more will, or `None` if nothing is left to keep.
    fn tidy(&mut self, now: Nanos) -> Option<Nanos>;

    /// Decides who is evicted first. `None` if it must not be.
    fn weight(&self, now: Nanos) -> Option<Weight>;

    /// What must still be counted after an eviction.
    fn summary(&self) -> Summary;

    fn banned_until(&self) -> Nanos;

    /// Starts an empty value from what evicted ones may have held.
    fn inherit(&mut self, evicted_bound: EvictedBound);
}

impl Expiring for Log {
    #[inline]
    fn heap_bytes(&self) -> usize {
        self.heap_bytes()
    }

    fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.tidy(now)
    }

    fn weight(&self, now: Nanos) -> Option<Weight> {
        self.weight(now)
    }

    fn banned_until(&self) -> Nanos {
        self.banned_until()
    }

    fn summary(&self) -> Summary {
        self.summary()
    }

    fn inherit(&mut self, evicted_bound: EvictedBound) {
        self.inherit(evicted_bound);
    }
}
