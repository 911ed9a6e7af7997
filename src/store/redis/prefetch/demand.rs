//! How much a key has been asked for lately.

use crate::quota::Nanos;

/// The units admitted in this period and in the one before.
#[derive(Default)]
pub(super) struct Demand {
    start: Nanos,
    current: u64,
    previous: u64,
}

impl Demand {
    #[inline]
    fn move_to(&mut self, now: Nanos, period: Nanos) {
        match now.saturating_sub(self.start) {
            age if age < period => {}
            age if age < 2 * period => {
                *self = Self { start: self.start + period, current: 0, previous: self.current }
            }
            _ => *self = Self { start: now, current: 0, previous: 0 },
        }
    }

    #[inline]
    pub(super) fn add(&mut self, units: u64, now: Nanos, period: Nanos) {
        self.move_to(now, period);
        self.current = self.current.saturating_add(units);
    }

    pub(super) fn remove(&mut self, units: u64) {
        self.current = self.current.saturating_sub(units);
    }

    /// About how many were admitted in the `period` up to `now`.
    pub(super) fn recent(&mut self, now: Nanos, period: Nanos) -> u64 {
        self.move_to(now, period);
        let overlap = 1.0 - now.saturating_sub(self.start) as f64 / period as f64;
        self.current.saturating_add((self.previous as f64 * overlap) as u64)
    }
}
