//! What the client has learned of its servers' fitness, and the log lines about it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::connection::Connection;
use crate::telemetry::Throttle;
use crate::{Error, ErrorKind};

#[derive(Default)]
pub(super) struct Health {
    has_worked: AtomicBool,
    may_evict: AtomicBool,
    set_up_throttle: Throttle,
    pub(super) eviction_throttle: Throttle,
}

impl Health {
    pub(super) fn connected(&self, Connection { address, eviction, .. }: &Connection) {
        self.may_evict.fetch_or(eviction.may_evict(), Relaxed);
        if eviction.is_known_to_evict() && self.eviction_throttle.is_due() {
            tracing::error!("Redis at {address} can give clients a new budget: {eviction}");
        }
    }

    pub(super) fn may_evict(&self) -> bool {
        self.may_evict.load(Relaxed)
    }

    pub(super) fn note_answer(&self) {
        // Written only once, because every caller reads this cache line.
        if !self.has_worked() {
            self.has_worked.store(true, Relaxed);
        }
    }

    pub(super) fn has_worked(&self) -> bool {
        self.has_worked.load(Relaxed)
    }

    /// A set-up that has worked and then breaks, as when a password is rotated, is an outage.
    pub(super) fn for_callers(&self, error: &Error) -> Error {
        if self.has_worked() {
            Error::new(ErrorKind::StoreUnavailable, error.to_string())
        } else {
            error.clone()
        }
    }

    /// Logs what someone must fix, for as long as it happens.
    pub(super) fn report(&self, error: &Error) {
        if error.kind() == ErrorKind::Config && self.set_up_throttle.is_due() {
            tracing::error!("{error}");
        } else {
            tracing::debug!("{error}");
        }
    }
}
