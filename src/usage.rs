use std::time::Duration;

use crate::Quota;
use crate::decision::Tally;

/// What a key has used, from [`Limiter::usage`](crate::Limiter::usage) or
/// [`Ask::usage`](crate::Ask::usage).
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_sliding_window::Error> {
/// use std::time::Duration;
/// use tower_sliding_window::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_second(10).and(Quota::per_minute(100)));
/// limiter.check_n("user-7", 4).await?;
/// tokio::time::sleep(Duration::from_secs(5)).await;
///
/// let usage = limiter.usage("user-7").await?;
/// assert_eq!((usage.used(), usage.remaining()), (4, 10));
/// assert_eq!(usage.used_in(Duration::from_secs(1)), Some(0));
///
/// let minute = usage.windows()[1];
/// assert_eq!((minute.limit(), minute.used(), minute.reset_after().as_secs()), (100, 4, 55));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    windows: [WindowUsage; Quota::MAX_WINDOWS],
    count: usize,
    ban_left: Duration,
}

/// One window of a [`Usage`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowUsage {
    limit: u64,
    length: Duration,
    used: u64,
    reset_after: Duration,
}

impl Usage {
    /// For stores: the usage that follows from a tally for each of [`Quota::windows`], taken for a
    /// cost of 1.
    pub fn from_tallies(quota: &Quota, tallies: impl IntoIterator<Item = Tally>) -> Self {
        let mut tallies = tallies.into_iter();
        let mut windows = [WindowUsage::default(); Quota::MAX_WINDOWS];
        for (usage, window) in windows.iter_mut().zip(quota.windows()) {
            let Tally { used, wait_nanos } = tallies.next().unwrap_or_default();
            (usage.limit, usage.used) = (window.limit, used);
            if !quota.is_in_flight() {
                usage.length = window.length();
                let has_return = used > 0 && window.limit > 0;
                usage.reset_after = Duration::from_nanos(if has_return { wait_nanos } else { 0 });
            }
        }
        Self { windows, count: quota.windows().len(), ban_left: Duration::ZERO }
    }

    /// For stores that know only a count for each of [`Quota::windows`]. Each
    /// [`WindowUsage::reset_after`] is then the longest that it can be.
    pub fn from_counts(quota: &Quota, counts: impl IntoIterator<Item = u64>) -> Self {
        let longest_waits = quota.windows().iter().map(|window| window.length + window.slot);
        let tallies =
            longest_waits.zip(counts).map(|(wait_nanos, used)| Tally { used, wait_nanos });
        Self::from_tallies(quota, tallies)
    }

    /// For stores: this usage for a key whose ban has `left` to run. Zero changes nothing.
    #[must_use]
    pub fn with_ban(self, left: Duration) -> Self {
        Self { ban_left: left, ..self }
    }

    /// Each window of the quota, shortest first.
    pub fn windows(&self) -> &[WindowUsage] {
        &self.windows[..self.count]
    }

    /// The units that count in the longest window, or the slots that are in flight.
    pub fn used(&self) -> u64 {
        self.windows[self.count - 1].used
    }

    /// The units that count in the quota's window of this length, if it has one.
    pub fn used_in(&self, window: Duration) -> Option<u64> {
        self.windows().iter().find(|usage| usage.length == window).map(WindowUsage::used)
    }

    /// The units that could be admitted now, which is none under a ban.
    pub fn remaining(&self) -> u64 {
        let room = self.windows().iter().map(WindowUsage::remaining).min();
        room.filter(|_| self.ban_left.is_zero()).unwrap_or(0)
    }

    /// How long the key's ban has to run, if it is under one.
    pub fn banned_for(&self) -> Option<Duration> {
        Some(self.ban_left).filter(|left| !left.is_zero())
    }
}

impl WindowUsage {
    /// The most units that the window may hold.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// How long an admission counts. It is zero for a quota in flight.
    pub fn length(&self) -> Duration {
        self.length
    }

    /// The units that count now. A settlement can take this past the limit.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The units that the window has room for.
    pub fn remaining(&self) -> u64 {
        self.limit.saturating_sub(self.used)
    }

    /// How long until [`Self::remaining`] next grows. It is zero if nothing is used, and for a
    /// quota in flight.
    pub fn reset_after(&self) -> Duration {
        self.reset_after
    }
}
