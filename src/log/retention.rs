//! How much history a log keeps, when the quota that it is checked under changes.

use super::Log;
use crate::Quota;
use crate::quota::{Nanos, Retention};

/// Tracks a run of checks that all needed less history than the log keeps, until retention may
/// shrink.
#[derive(Clone, Copy)]
pub(super) struct PendingShrink {
    since: Nanos,
    /// The most that any of them needed.
    retention: Retention,
}

impl Log {
    /// Retention grows at once. It shrinks only after a full old window, so that switching plans
    /// cannot erase history.
    pub(super) fn keep_for(&mut self, wanted: Retention, now: Nanos) {
        let (kept, kept_from) = (self.retention, self.kept_from(now));
        let is_empty = self.oldest().is_none() && self.inherited_from(kept_from).next().is_none();
        if wanted.length() >= kept.length() || is_empty {
            self.retention = if is_empty { wanted } else { wanted.max(kept) };
            if let Some(extras) = &mut self.extras {
                extras.pending_shrink = None;
                // What has expired stays gone.
                extras.merged_from = extras.merged_from.map(|time| time.max(kept_from));
            }
            return;
        }
        let fresh = PendingShrink { since: now, retention: wanted };
        let extras = self.extras.get_or_insert_default();
        let mut run = extras.pending_shrink.unwrap_or(fresh);
        run.retention = run.retention.max(wanted);
        if now - run.since >= kept.length() {
            (self.retention, run) = (run.retention, fresh);
        }
        extras.pending_shrink = (wanted.length() < self.retention.length()).then_some(run);
    }

    /// How many of the newest units must stay unmerged, for earlier quotas that are longer than
    /// `quota`.
    pub(super) fn exact_units(&self, quota: &Quota) -> u64 {
        let pending_shrink = self.extras.as_ref().and_then(|extras| extras.pending_shrink);
        let intermediate =
            pending_shrink.filter(|run| run.retention.length() > quota.retention().length());
        1 << self
            .retention
            .exact_bits()
            .max(intermediate.map_or(0, |run| run.retention.exact_bits()))
    }
}
