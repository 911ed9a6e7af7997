//! Logs an outage when it starts, every 10 s while it lasts, and when it ends.

use std::time::Duration;

use tokio::time::Instant;

use crate::telemetry::{self, Throttle};
use crate::{Error, ErrorKind};

/// The gauge counts the server as down for as long as this lives.
pub(super) struct Outage {
    start: Instant,
    throttle: Throttle,
    last_kind: Option<ErrorKind>,
}

impl Outage {
    pub(super) fn begin() -> Self {
        telemetry::servers_down_changed(1);
        Self { start: Instant::now(), throttle: Throttle::default(), last_kind: None }
    }

    /// It is an error, not a warning, if it is unlikely to pass by itself.
    pub(super) fn report(&mut self, cause: &Error, has_worked: bool) {
        let is_new_cause = self.last_kind.replace(cause.kind()) != Some(cause.kind());
        if !(self.throttle.is_due() | is_new_cause) {
            return;
        }
        let is_set_up = cause.kind() == ErrorKind::Config;
        let effect = match (is_set_up && !has_worked, is_new_cause) {
            (true, _) => "checks fail until that is put right".to_owned(),
            (false, true) => "the failure policy applies until it answers a probe".to_owned(),
            (false, false) => {
                let lasted = Duration::from_secs(self.start.elapsed().as_secs());
                format!("limits have not been shared for {}", humantime::format_duration(lasted))
            }
        };
        if is_set_up || !has_worked {
            tracing::error!("{cause}; {effect}");
        } else {
            tracing::warn!("{cause}; {effect}");
        }
    }

    pub(super) fn end(self, server: &str) {
        tracing::info!("Redis at {server} is back, and limits are shared again");
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        telemetry::servers_down_changed(-1);
    }
}
