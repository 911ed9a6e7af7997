//! How many batches may be in flight on one connection.
//!
//! Too few, and a distant server stands idle. Too many, and calls wait in the socket, where keys
//! cannot take turns. So the number follows the round trip of an unloaded connection.

use std::time::{Duration, Instant};

/// With a few batches in flight, Redis works on one while the next is being written.
const MIN_BATCHES: usize = 4;
pub(super) const MAX_BATCHES: usize = 512;
/// A little less than a quick server needs for a full batch.
const TIME_PER_BATCH: Duration = Duration::from_micros(200);
/// A connection that stays full for this long is emptied once, to measure its round trip again.
const MEASURE_EVERY: Duration = Duration::from_secs(1);

pub(super) struct PipelineDepth {
    round_trip: Duration,
    /// The last round trip of a batch with none ahead of it.
    last_unloaded: Duration,
    last_empty: Instant,
    is_draining: bool,
}

impl PipelineDepth {
    pub(super) fn new() -> Self {
        Self {
            round_trip: Duration::ZERO,
            last_unloaded: Duration::MAX,
            last_empty: Instant::now(),
            is_draining: false,
        }
    }

    pub(super) fn has_room(&mut self, in_flight: usize) -> bool {
        if in_flight == 0 {
            (self.last_empty, self.is_draining) = (Instant::now(), false);
        }
        let in_transit = self.round_trip.div_duration_f64(TIME_PER_BATCH) as usize;
        let is_full = in_flight >= MAX_BATCHES.min(MIN_BATCHES + in_transit);
        self.is_draining |= is_full && self.last_empty.elapsed() > MEASURE_EVERY;
        !is_full && !self.is_draining
    }

    /// Updates the round-trip estimate. It can grow only through batches that had none ahead of
    /// them, and only after two in a row, since one may be an outlier.
    pub(super) fn answered(&mut self, after: Duration, was_first: bool) {
        if was_first {
            self.round_trip = std::mem::replace(&mut self.last_unloaded, after);
        }
        self.round_trip = self.round_trip.min(after);
    }
}
