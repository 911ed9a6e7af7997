//! The evictions of one period, counted in a sketch.

use super::short_window::ShortWindow;
use super::sketch::Sketch;
use crate::log::Summary;
use crate::quota::{Nanos, Window};

/// A window that is not this many times shorter than the period gains nothing by its own counters.
const MIN_SPAN_RATIO: u64 = 16;
const MAX_SHORT_WINDOWS: usize = 3;

/// A sketch cannot forget single admissions. It takes evictions for one retention, and is dropped
/// whole when the last of them has expired.
pub(super) struct Period {
    opened: Nanos,
    /// The sum of everything in the sketch.
    whole: Summary,
    sketch: Sketch,
    /// For the short windows that new keys have asked about, the shortest first.
    short_windows: Vec<ShortWindow>,
}

impl Period {
    pub(super) fn new(now: Nanos, bytes: usize) -> Self {
        Self {
            opened: now,
            whole: Summary::default(),
            sketch: Sketch::new(bytes),
            short_windows: Vec::new(),
        }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        let short_windows = self
            .short_windows
            .iter()
            .map(|short_window| size_of::<ShortWindow>() + short_window.heap_bytes());
        self.sketch.heap_bytes() + short_windows.sum::<usize>()
    }

    pub(super) fn is_open(&self, now: Nanos) -> bool {
        now - self.opened < self.whole.retention
    }

    pub(super) fn expiry(&self) -> Nanos {
        self.whole.expiry()
    }

    pub(super) fn add(&mut self, hash: u64, summary: Summary, now: Nanos) {
        self.whole = self.whole.plus(summary);
        self.sketch.add(hash, summary.units);
        self.short_windows
            .iter_mut()
            .for_each(|short_window| short_window.add(hash, summary.units, summary.latest, now));
    }

    /// Adds a key's count to `parts`, split by age. Units that no short window holds must be older
    /// than that window, so they can expire sooner.
    pub(super) fn push_summaries(&self, hash: u64, now: Nanos, parts: &mut Vec<Summary>) {
        let total = self.sketch.count(hash);
        if total == 0 || self.expiry() <= now {
            return;
        }
        let (mut assigned, mut latest) = (0, self.whole.latest);
        for short_window in &self.short_windows {
            let Some(count) = short_window.count(hash, now) else { continue };
            let younger = count.clamp(assigned, total);
            parts.push(Summary { units: younger - assigned, latest, ..self.whole });
            (assigned, latest) = (younger, latest.min(now - short_window.span));
        }
        parts.push(Summary { units: total - assigned, latest, ..self.whole });
    }

    /// Gives `window` its own counters, with a quarter of the sketch's memory, if it is short
    /// enough.
    pub(super) fn track_window(&mut self, window: &Window, now: Nanos) {
        let span = window.length + window.slot;
        let (Err(at), true) = (
            self.short_windows.binary_search_by_key(&span, |short_window| short_window.span),
            self.is_open(now),
        ) else {
            return;
        };
        let quarter = self.sketch.heap_bytes() / 4;
        let is_worth_it = span.saturating_mul(MIN_SPAN_RATIO) <= self.whole.retention
            && quarter > 2 * size_of::<ShortWindow>();
        if is_worth_it && self.short_windows.len() < MAX_SHORT_WINDOWS {
            self.sketch.shrink_to(3 * quarter);
            self.short_windows.reserve_exact(1);
            self.short_windows
                .insert(at, ShortWindow::new(span, now, quarter - size_of::<ShortWindow>()));
        }
    }

    pub(super) fn shrink_to(&mut self, bytes: usize) {
        if bytes < 4 * self.short_windows.len() * size_of::<ShortWindow>() {
            self.short_windows = Vec::new();
        }
        let fixed = self.short_windows.len() * size_of::<ShortWindow>();
        let scale = (bytes - fixed) as f64 / (self.heap_bytes() - fixed) as f64;
        for sketch in
            self.short_windows.iter_mut().flat_map(ShortWindow::sketches).chain([&mut self.sketch])
        {
            sketch.shrink_to((sketch.heap_bytes() as f64 * scale) as usize);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 64 << 10;

    fn evict(period: &mut Period, units: u64, now: Nanos) {
        period.add(7, Summary { units, latest: now, retention: 100_000 }, now);
    }

    /// A period that opened at 1,000,000, and tracks windows of these lengths and slots.
    fn tracking(windows: &[(Nanos, Nanos)]) -> Period {
        let mut period = Period::new(1_000_000, BYTES);
        evict(&mut period, 1, 1_000_000);
        for &(length, slot) in windows {
            period.track_window(&Window { limit: 1, length, slot }, 1_000_000);
        }
        period
    }

    #[test]
    fn units_are_dated_before_each_short_window_that_does_not_hold_them() {
        let mut period = tracking(&[(90, 10), (1_000, 0)]);
        for (units, now) in [(20, 1_005_000), (300, 1_005_450)] {
            evict(&mut period, units, now);
        }
        let mut parts = Vec::new();
        period.push_summaries(7, 1_005_500, &mut parts);
        let parts: Vec<_> = parts.iter().map(|part| (part.units, part.latest)).collect();
        assert_eq!(parts, [(300, 1_005_450), (20, 1_005_400), (1, 1_004_500)]);
    }

    #[test]
    fn up_to_three_short_windows_share_the_memory_and_shrink_with_it() {
        let mut period = tracking(&[(50_000, 0), (1, 0), (2, 0), (3, 0), (4, 0)]);
        assert!(period.short_windows.iter().map(|it| it.span).eq([1, 2, 3]));
        let fixed = 3 * size_of::<ShortWindow>();
        for (bytes, windows) in [(BYTES, 3), (8_000, 3), (4 * fixed, 3), (4 * fixed - 1, 0)] {
            period.shrink_to(bytes);
            assert_eq!(period.short_windows.len(), windows);
            let least = if windows > 0 { bytes - 32 } else { 1 };
            assert!((least..=bytes).contains(&period.heap_bytes()), "{bytes}");
        }
    }

    #[test]
    fn it_takes_evictions_for_one_retention_and_counts_until_the_last_expires() {
        let (period, mut parts) = (tracking(&[]), Vec::new());
        assert_eq!([period.is_open(1_099_999), period.is_open(1_100_000)], [true, false]);
        period.push_summaries(7, 1_100_000, &mut parts);
        assert!(parts.is_empty());
    }
}
