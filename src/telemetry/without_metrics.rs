//! Stands in for `with_metrics.rs` when the `metrics` feature is off.

use super::Correction;
use crate::{Decision, ErrorKind};

pub(crate) struct Counters;

pub(crate) struct Waiting;

impl Counters {
    pub(crate) fn named(_limiter: &str) -> Self {
        Self
    }

    pub(crate) fn unnamed(_name: &str) -> Self {
        Self
    }

    pub(crate) fn for_route(&self, _route: &str) -> Self {
        Self
    }

    pub(crate) fn register(&self) {}

    #[inline]
    pub(crate) fn decision(&self, _decision: &Decision, _dry_run: bool) {}

    pub(crate) fn error(&self, _cause: ErrorKind) {}

    #[inline]
    pub(crate) fn charged(&self, _units: u64) {}

    pub(crate) fn corrected(&self, _correction: Correction, _units: u64) {}

    #[inline]
    pub(crate) fn slots_changed(&self, _change: f64) {}

    pub(crate) fn ban(&self) {}

    pub(crate) fn start_waiting(&self) -> Waiting {
        Waiting
    }
}

pub(crate) fn keys_changed(_change: isize) {}

pub(crate) fn bytes_changed(_change: isize) {}

pub(crate) fn keys_evicted(_keys: usize) {}

pub(super) fn refunds_lost(_count: u64) {}

#[cfg(feature = "redis")]
pub(crate) fn redis_log_lost() {}

#[cfg(feature = "redis")]
pub(crate) fn servers_down_changed(_change: isize) {}

#[cfg(feature = "serde")]
pub(crate) fn reloads(_loaded: u64, _rejected: u64) {}
