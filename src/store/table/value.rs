use crate::log::Log;
use crate::quota::Nanos;

/// What a table holds for each key.
pub(crate) trait Expiring: Default {
    fn heap_bytes(&self) -> usize;

    /// Drops what has expired. Returns when more will, or `None` if nothing is left to keep.
    fn tidy(&mut self, now: Nanos) -> Option<Nanos>;
}

impl Expiring for Log {
    #[inline]
    fn heap_bytes(&self) -> usize {
        self.heap_bytes()
    }

    fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.tidy(now)
    }
}
