//! Counts recent evictions separately, for a window that is much shorter than its limiter's
//! longest.
//!
//! The main sketch dates all its units at its latest eviction, which in a flood is always now.
//! Without this, a day's shared counts would keep a one-second window full.

use super::sketch::Sketch;
use crate::quota::Nanos;

pub(super) struct ShortWindow {
    /// How far back this looks.
    pub(super) span: Nanos,
    opened: Nanos,
    /// When `current` was started. It takes evictions for one span, and `previous` has the span
    /// before.
    rotated_at: Nanos,
    current: Sketch,
    previous: Sketch,
}

impl ShortWindow {
    pub(super) fn new(span: Nanos, now: Nanos, bytes: usize) -> Self {
        let (current, previous) = (Sketch::new(bytes / 2), Sketch::new(bytes / 2));
        Self { span, opened: now, rotated_at: now, current, previous }
    }

    pub(super) fn sketches(&mut self) -> [&mut Sketch; 2] {
        [&mut self.current, &mut self.previous]
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.current.heap_bytes() + self.previous.heap_bytes()
    }

    /// The most units of this key that are younger than the span. `None` in the first span.
    pub(super) fn count(&self, hash: u64, now: Nanos) -> Option<u64> {
        let count = match (now - self.rotated_at) / self.span {
            0 => self.current.count(hash).saturating_add(self.previous.count(hash)),
            1 => self.current.count(hash),
            _ => 0,
        };
        (now - self.opened >= self.span).then_some(count)
    }

    /// Counts an evicted key whose newest unit came at `latest`.
    pub(super) fn add(&mut self, hash: u64, units: u64, latest: Nanos, now: Nanos) {
        if latest + self.span <= now {
            return;
        }
        let rotations = (now - self.rotated_at) / self.span;
        for _ in 0..rotations.min(2) {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        self.rotated_at += rotations * self.span;
        self.current.add(hash, units);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_count_for_one_span_at_least_and_two_at_most() {
        let mut window = ShortWindow::new(100, 5_000, 1_024);
        window.add(7, 3, 5_090, 5_090);
        let counts = [5_099, 5_199, 5_200].map(|now| window.count(7, now));
        assert_eq!(counts, [None, Some(3), Some(0)]);
    }
}
