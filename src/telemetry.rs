//! Rationed log lines, and the metrics of the `metrics` feature.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;

pub(crate) use meters::*;

/// Lets one log line through every ten seconds, so that a flood of requests is not one of lines.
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

    /// Takes note of `events`. When a line is due, returns how many there were since the last.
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
    pub(crate) fn report(&self, cause: impl std::fmt::Display) {
        refund_lost();
        if let Some(refunds) = self.0.count(1) {
            tracing::warn!(refunds, "a refund was lost, or a settlement or a ban: {cause}");
        }
    }
}

#[cfg(feature = "metrics")]
mod meters {
    use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

    use metrics::{Key, Label, Level, Metadata};

    use crate::{Decision, ErrorKind};

    /// One limiter's counters. Their keys are built once, so that counting allocates nothing.
    pub(crate) struct Counters {
        limiter: Label,
        allowed: Key,
        refused: Key,
        would_refuse: Key,
    }

    impl Counters {
        pub(crate) fn new(limiter: &str) -> Self {
            let limiter = Label::new("limiter", limiter.to_owned());
            let key = |outcome: &'static str| {
                let labels = vec![limiter.clone(), Label::new("outcome", outcome)];
                Key::from_parts("sliding_window_decisions_total", labels)
            };
            Self {
                allowed: key("allowed"),
                refused: key("refused"),
                would_refuse: key("would_refuse"),
                limiter,
            }
        }

        pub(crate) fn decision(&self, decision: &Decision, dry_run: bool) {
            static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);
            let key = match (decision.is_allowed(), dry_run) {
                (true, _) => &self.allowed,
                (false, false) => &self.refused,
                (false, true) => &self.would_refuse,
            };
            metrics::with_recorder(|to| to.register_counter(key, &METADATA).increment(1));
            if let Some(cause) = decision.local_cause() {
                self.error(cause);
            }
        }

        pub(crate) fn error(&self, cause: ErrorKind) {
            let kind = match cause {
                ErrorKind::StoreBusy => "busy",
                ErrorKind::StoreFull => "full",
                ErrorKind::StoreDamaged => "damaged",
                ErrorKind::Config => "config",
                _ => "unavailable",
            };
            let labels = vec![self.limiter.clone(), Label::new("kind", kind)];
            metrics::counter!("sliding_window_store_errors_total", labels).increment(1);
        }
    }

    /// Totals are kept here, so that a recorder that is installed late still sees true values.
    fn add(total: &AtomicIsize, change: isize) -> f64 {
        (total.fetch_add(change, Relaxed) + change) as f64
    }

    pub(crate) fn keys_changed(change: isize) {
        static KEYS: AtomicIsize = AtomicIsize::new(0);
        metrics::gauge!("sliding_window_keys").set(add(&KEYS, change));
    }

    pub(crate) fn keys_evicted(keys: usize) {
        metrics::counter!("sliding_window_keys_evicted_total").increment(keys as u64);
    }

    pub(super) fn refund_lost() {
        metrics::counter!("sliding_window_refunds_lost_total").increment(1);
    }

    #[cfg(feature = "redis")]
    pub(crate) fn redis_log_lost() {
        metrics::counter!("sliding_window_redis_logs_lost_total").increment(1);
    }

    pub(crate) fn bytes_changed(change: isize) {
        static BYTES: AtomicIsize = AtomicIsize::new(0);
        metrics::gauge!("sliding_window_bytes").set(add(&BYTES, change));
    }

    #[cfg(feature = "redis")]
    pub(crate) fn servers_down_changed(change: isize) {
        static DOWN: AtomicIsize = AtomicIsize::new(0);
        metrics::gauge!("sliding_window_redis_servers_down").set(add(&DOWN, change));
    }
}

#[cfg(not(feature = "metrics"))]
mod meters {
    use crate::{Decision, ErrorKind};

    pub(crate) struct Counters;

    impl Counters {
        pub(crate) fn new(_limiter: &str) -> Self {
            Self
        }

        #[inline]
        pub(crate) fn decision(&self, _decision: &Decision, _dry_run: bool) {}

        pub(crate) fn error(&self, _cause: ErrorKind) {}
    }

    pub(crate) fn keys_changed(_change: isize) {}

    pub(crate) fn keys_evicted(_keys: usize) {}

    pub(super) fn refund_lost() {}

    #[cfg(feature = "redis")]
    pub(crate) fn redis_log_lost() {}

    pub(crate) fn bytes_changed(_change: isize) {}

    #[cfg(feature = "redis")]
    pub(crate) fn servers_down_changed(_change: isize) {}
}
