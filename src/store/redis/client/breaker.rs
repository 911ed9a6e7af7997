//! Stops calls from waiting on a server that keeps failing.

use crate::{Error, ErrorKind, telemetry};

/// One lost connection is routine. This many failures in a row are an outage.
const FAILURES_TO_OPEN: u32 = 3;

#[derive(Default)]
pub(super) struct Breaker {
    failures: u32,
    successes: u64,
    /// What calls fail with while the server is down.
    outage: Option<Error>,
}

impl Breaker {
    pub(super) fn outage(&self) -> Option<&Error> {
        self.outage.as_ref()
    }

    /// How many round trips have ever succeeded.
    pub(super) fn successes(&self) -> u64 {
        self.successes
    }

    pub(super) fn succeed(&mut self, server: &str) {
        self.failures = 0;
        self.successes += 1;
        if self.outage.take().is_some() {
            telemetry::servers_down_changed(-1);
            tracing::info!("Redis at {server} is back, and limits are shared again");
        }
    }

    pub(super) fn fail(&mut self, error: &Error) {
        self.failures = self.failures.saturating_add(1);
        if self.failures < FAILURES_TO_OPEN {
            return;
        }
        let before = self.outage.replace(error.clone());
        if before.is_none() {
            telemetry::servers_down_changed(1);
        }
        if before.is_none_or(|before| before.kind() != error.kind())
            && error.kind() != ErrorKind::Config
        {
            tracing::warn!("{error}; the failure policy applies until it answers a probe");
        }
    }
}

impl Drop for Breaker {
    fn drop(&mut self) {
        if self.outage.is_some() {
            telemetry::servers_down_changed(-1);
        }
    }
}
