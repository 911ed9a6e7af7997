//! A time until which every check of a key is refused.

use std::time::Duration;

use super::Log;
use crate::quota::Nanos;
use crate::{Decision, Quota};

impl Log {
    /// When the ban ends, or some past time if there is none.
    #[inline]
    pub(crate) fn banned_until(&self) -> Nanos {
        self.extras.as_ref().map_or(0, |extras| extras.banned_until)
    }

    #[inline]
    pub(crate) fn ban_left(&self, now: Nanos) -> Duration {
        Duration::from_nanos(self.banned_until().saturating_sub(now))
    }

    /// Bans the key until `end`, unless it is banned for longer.
    pub(super) fn ban(&mut self, end: Nanos) {
        if end > self.banned_until() {
            self.extras.get_or_insert_default().banned_until = end;
        }
    }

    pub(crate) fn ban_for(&mut self, length: Duration, now: Nanos) {
        if !length.is_zero() {
            self.ban(now + length.min(Quota::MAX_WINDOW).as_nanos() as Nanos);
        }
    }

    #[cfg(feature = "redis")]
    pub(crate) fn lift_ban(&mut self) {
        if let Some(extras) = &mut self.extras {
            extras.banned_until = 0;
        }
    }

    /// Adds the key's ban to the `decision` of its windows, which may start one.
    #[inline]
    pub(crate) fn apply_ban(&mut self, quota: &Quota, decision: Decision, now: Nanos) -> Decision {
        let starts =
            quota.ban > 0 && decision.retry_after().is_some() && self.banned_until() <= now;
        if starts {
            self.ban(now + quota.ban);
        }
        decision.with_ban(self.ban_left(now)).starting_ban(starts)
    }
}
