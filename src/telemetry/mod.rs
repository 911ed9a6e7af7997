//! Throttled log lines, and the metrics of the `metrics` feature.

#[cfg(feature = "metrics")]
mod label;
#[cfg(feature = "metrics")]
mod with_metrics;
#[cfg(not(feature = "metrics"))]
mod without_metrics;

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

#[cfg(feature = "metrics")]
pub(crate) use self::with_metrics::*;
#[cfg(not(feature = "metrics"))]
pub(crate) use self::without_metrics::*;

/// Lets one log line through every ten seconds, so that a flood of requests does not flood the log.
#[derive(Debug)]
pub(crate) struct Throttle {
    start: Instant,
    next_millis: AtomicU64,
    unreported: AtomicU64,
}

impl Throttle {
    const PAUSE: Duration = Duration::from_secs(10);

    pub(crate) fn is_due(&self) -> bool {
        let now = self.start.elapsed();
        let next = self.next_millis.load(Relaxed);
        let later = (now + Self::PAUSE).as_millis() as u64;
        now.as_millis() >= next.into()
            && self.next_millis.compare_exchange(next, later, Relaxed, Relaxed).is_ok()
    }

    /// Counts `events`. When a line is due, returns how many there were since the last one.
    pub(crate) fn count(&self, events: u64) -> Option<u64> {
        self.unreported.fetch_add(events, Relaxed);
        self.is_due().then(|| self.unreported.swap(0, Relaxed))
    }
}

impl Default for Throttle {
    fn default() -> Self {
        Self {
            start: Instant::now(),
            next_millis: AtomicU64::new(0),
            unreported: AtomicU64::new(0),
        }
    }
}

/// Reports the refunds, settlements and bans that could not be applied.
#[derive(Debug, Default)]
pub(crate) struct LostRefunds(Throttle);

impl LostRefunds {
    pub(crate) fn report(&self, cause: impl Display) {
        refunds_lost(1);
        if let Some(refunds) = self.0.count(1) {
            log_lost(refunds, cause);
        }
    }

    /// Reports `count` more without throttling, since no later line will follow.
    #[cfg(feature = "redis")]
    pub(crate) fn report_last(&self, count: u64, cause: impl Display) {
        self.report_held_back();
        if count > 0 {
            refunds_lost(count);
            log_lost(count, cause);
        }
    }

    fn report_held_back(&self) {
        if let count @ 1.. = self.0.unreported.swap(0, Relaxed) {
            log_lost(count, "these came after the last such line");
        }
    }
}

impl Drop for LostRefunds {
    fn drop(&mut self) {
        self.report_held_back();
    }
}

fn log_lost(refunds: u64, cause: impl Display) {
    tracing::warn!(refunds, "a refund was lost, or a settlement or a ban: {cause}");
}

/// How a charge has changed.
#[derive(Clone, Copy)]
pub(crate) enum Correction {
    Refunded,
    SettledDown,
    SettledUp,
}
