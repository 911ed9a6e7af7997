//! The metrics. Each is described, and set to zero, before its first event.

use std::sync::atomic::{AtomicBool, AtomicIsize, Ordering::Relaxed};

use metrics::{Counter, Gauge, Histogram, Key, Label, Level, Metadata, Unit, with_recorder};
use tokio::time::Instant;

use super::Correction;
use super::label::LimiterLabel;
use crate::{Decision, ErrorKind};

static METADATA: Metadata = Metadata::new(module_path!(), Level::INFO, None);

/// Declares each metric's name as a constant, and `describe` for all of them.
macro_rules! catalog {
    ($($constant:ident = $describe:ident($name:literal, $unit:ident, $description:literal);)+) => {
        $(const $constant: &str = concat!("sliding_window_", $name);)+

        fn describe() {
            $(metrics::$describe!($constant, Unit::$unit, $description);)+
        }
    };
}

catalog! {
    DECISIONS = describe_counter("decisions_total", Count, "Requests decided, by outcome.");
    ERRORS = describe_counter("store_errors_total", Count, "Calls that the store did not answer.");
    CHARGED = describe_counter("units_charged_total", Count, "Units admitted, estimates included.");
    REFUNDED = describe_counter("units_refunded_total", Count, "Units given back by refunds.");
    SETTLED = describe_counter("units_settled_total", Count, "Units by which estimates were off.");
    BANS = describe_counter("bans_total", Count, "Bans started, by a quota or by hand.");
    WAITING = describe_gauge("waiting", Count, "Requests held until their turn.");
    WAITS = describe_histogram("wait_seconds", Seconds, "How long each held request waited.");
    SLOTS = describe_gauge("slots_in_flight", Count, "Slots that this process holds.");
    RELOADS = describe_counter("reloads_total", Count, "Reloads of the rules, by outcome.");
    REFUNDS_LOST = describe_counter("refunds_lost_total", Count, "Lost refunds, settlements, bans.");
    EVICTED = describe_counter("keys_evicted_total", Count, "Keys evicted at the memory cap.");
    LOGS_LOST = describe_counter("redis_logs_lost_total", Count, "Live logs that Redis lost.");
    KEYS = describe_gauge("keys", Count, "Keys held in this process.");
    BYTES = describe_gauge("bytes", Bytes, "Memory that those keys take.");
    SERVERS_DOWN = describe_gauge("redis_servers_down", Count, "Redis servers that do not answer.");
}

const ERROR_KINDS: [&str; 5] = ["busy", "full", "damaged", "config", "unavailable"];

// Handles are not cached, so that metrics still work if the recorder is installed late or replaced.
fn counter(key: &Key) -> Counter {
    with_recorder(|recorder| recorder.register_counter(key, &METADATA))
}

fn gauge(key: &Key) -> Gauge {
    with_recorder(|recorder| recorder.register_gauge(key, &METADATA))
}

fn histogram(key: &Key) -> Histogram {
    with_recorder(|recorder| recorder.register_histogram(key, &METADATA))
}

/// One limiter's metrics. Their keys are built once, so that counting allocates nothing.
pub(crate) struct Counters(Box<Keys>);

struct Keys {
    label: LimiterLabel,
    /// Allowed, refused, and refused in a dry run.
    decisions: [Key; 3],
    errors: [Key; ERROR_KINDS.len()],
    charged: Key,
    /// In the order of [`Correction`].
    corrections: [Key; 3],
    bans: Key,
    waiting: Key,
    waits: Key,
    slots: Key,
    has_decided: AtomicBool,
}

impl Counters {
    pub(crate) fn named(limiter: &str) -> Self {
        Self::new(LimiterLabel::named(limiter))
    }

    /// For a limiter that has only the default `name`, and must not share its series with others.
    pub(crate) fn unnamed(name: &str) -> Self {
        Self::new(LimiterLabel::numbered(name))
    }

    /// For the limiter of one of this one's routes.
    pub(crate) fn for_route(&self, route: &str) -> Self {
        Self::new(self.0.label.with_suffix(route))
    }

    fn new(label: LimiterLabel) -> Self {
        let limiter = Label::new("limiter", label.text.clone());
        let plain = |name| Key::from_parts(name, vec![limiter.clone()]);
        let labelled = |name, label: &'static str, value: &'static str| {
            Key::from_parts(name, vec![limiter.clone(), Label::new(label, value)])
        };
        let settled = |direction| labelled(SETTLED, "direction", direction);
        Self(Box::new(Keys {
            label,
            decisions: ["allowed", "refused", "would_refuse"]
                .map(|outcome| labelled(DECISIONS, "outcome", outcome)),
            errors: ERROR_KINDS.map(|kind| labelled(ERRORS, "kind", kind)),
            charged: plain(CHARGED),
            corrections: [plain(REFUNDED), settled("down"), settled("up")],
            bans: plain(BANS),
            waiting: plain(WAITING),
            waits: plain(WAITS),
            slots: plain(SLOTS),
            has_decided: AtomicBool::new(false),
        }))
    }

    /// Registers every series at zero. Otherwise Prometheus's `rate` would miss its first
    /// increment.
    #[cold]
    pub(crate) fn register(&self) {
        describe();
        let Keys { decisions, errors, charged, corrections, bans, .. } = &*self.0;
        for key in decisions.iter().chain(errors).chain(corrections).chain([charged, bans]) {
            counter(key).increment(0);
        }
        for key in [&self.0.waiting, &self.0.slots] {
            gauge(key).increment(0);
        }
        drop(histogram(&self.0.waits));
        for name in [REFUNDS_LOST, EVICTED, LOGS_LOST] {
            metrics::counter!(name).increment(0);
        }
        reloads(0, 0);
        for total in [&KEYS_HELD, &BYTES_HELD, &DOWN] {
            total.add(0);
        }
    }

    pub(crate) fn decision(&self, decision: &Decision, dry_run: bool) {
        // The recorder may have been installed after the limiter was made.
        if !self.0.has_decided.load(Relaxed) && !self.0.has_decided.swap(true, Relaxed) {
            self.register();
        }
        let [allowed, refused, would_refuse] = &self.0.decisions;
        let outcome = match (decision.is_allowed(), dry_run) {
            (true, _) => allowed,
            (false, false) => refused,
            (false, true) => would_refuse,
        };
        counter(outcome).increment(1);
        if decision.starts_ban() {
            self.ban();
        }
        if let Some(cause) = decision.local_cause() {
            self.error(cause);
        }
    }

    pub(crate) fn error(&self, cause: ErrorKind) {
        let [busy, full, damaged, config, unavailable] = &self.0.errors;
        let kind = match cause {
            ErrorKind::StoreBusy => busy,
            ErrorKind::StoreFull => full,
            ErrorKind::StoreDamaged => damaged,
            ErrorKind::Config => config,
            _ => unavailable,
        };
        counter(kind).increment(1);
    }

    pub(crate) fn charged(&self, units: u64) {
        counter(&self.0.charged).increment(units);
    }

    pub(crate) fn corrected(&self, correction: Correction, units: u64) {
        counter(&self.0.corrections[correction as usize]).increment(units);
    }

    pub(crate) fn slots_changed(&self, change: f64) {
        gauge(&self.0.slots).increment(change);
    }

    pub(crate) fn ban(&self) {
        counter(&self.0.bans).increment(1);
    }

    /// Counts a request as waiting, until the result is dropped.
    pub(crate) fn start_waiting(&self) -> Waiting {
        let waiting = gauge(&self.0.waiting);
        waiting.increment(1);
        Waiting { waiting, waits: histogram(&self.0.waits), since: Instant::now() }
    }
}

pub(crate) struct Waiting {
    waiting: Gauge,
    waits: Histogram,
    since: Instant,
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.waiting.decrement(1);
        self.waits.record(self.since.elapsed());
    }
}

/// A process-wide gauge. The total is kept here, so that a recorder installed late still gets it.
struct Total(&'static str, AtomicIsize);

static KEYS_HELD: Total = Total(KEYS, AtomicIsize::new(0));
static BYTES_HELD: Total = Total(BYTES, AtomicIsize::new(0));
static DOWN: Total = Total(SERVERS_DOWN, AtomicIsize::new(0));

impl Total {
    fn add(&self, change: isize) {
        let total = self.1.fetch_add(change, Relaxed) + change;
        gauge(&Key::from_static_name(self.0)).set(total as f64);
    }
}

pub(crate) fn keys_changed(change: isize) {
    KEYS_HELD.add(change);
}

pub(crate) fn bytes_changed(change: isize) {
    BYTES_HELD.add(change);
}

pub(crate) fn keys_evicted(keys: usize) {
    metrics::counter!(EVICTED).increment(keys as u64);
}

pub(super) fn refunds_lost(count: u64) {
    metrics::counter!(REFUNDS_LOST).increment(count);
}

#[cfg(feature = "redis")]
pub(crate) fn redis_log_lost() {
    metrics::counter!(LOGS_LOST).increment(1);
}

#[cfg(feature = "redis")]
pub(crate) fn servers_down_changed(change: isize) {
    DOWN.add(change);
}

pub(crate) fn reloads(loaded: u64, rejected: u64) {
    metrics::counter!(RELOADS, "outcome" => "loaded").increment(loaded);
    metrics::counter!(RELOADS, "outcome" => "rejected").increment(rejected);
}
