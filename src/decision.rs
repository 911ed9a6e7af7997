use std::fmt;
use std::time::Duration;

#[cfg(any(feature = "redis", feature = "metrics"))]
use crate::ErrorKind;
use crate::Quota;
use crate::quota::Nanos;

/// The answer to one check.
///
/// With several windows it describes the one that matters: the one with the longest wait if the
/// request was refused, and otherwise the one with the least room.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_sliding_window::Error> {
/// use std::time::Duration;
/// use tower_sliding_window::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_minute(10));
/// assert_eq!(limiter.check_n("user-7", 8).await?.remaining(), 2);
///
/// let decision = limiter.check_n("user-7", 5).await?;
/// assert!(!decision.is_allowed());
/// assert_eq!(decision.retry_after(), Some(Duration::from_secs(60)));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Decision {
    pub(crate) limit: u64,
    pub(crate) window: Nanos,
    pub(crate) remaining: u64,
    pub(crate) wait: Nanos,
    /// A bit for each window that refused, shortest first, and the flags below. A `u64`, to
    /// avoid a store-forwarding stall.
    pub(crate) flags: u64,
}

const NEVER_FITS: u64 = 1 << Quota::MAX_WINDOWS;
const STORE_DOWN: u64 = NEVER_FITS << 1;
const STORE_BUSY: u64 = NEVER_FITS << 2;
const LOCAL: u64 = STORE_DOWN | STORE_BUSY;

/// What a store found in one window, before it charged the request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The units that count.
    pub used: u64,
    /// If this window refuses, the time until the cost fits. Otherwise the time until its oldest
    /// entry expires, which in an empty window is the request's own.
    pub wait_nanos: u64,
}

impl Decision {
    /// For stores: the decision that follows from one tally for each of [`Quota::windows`].
    ///
    /// A window without a tally counts as full.
    #[inline]
    pub fn from_tallies(
        quota: &Quota,
        cost: u64,
        tallies: impl IntoIterator<Item = Tally>,
    ) -> Self {
        let mut tallies = tallies.into_iter();
        let mut decision = Self { limit: 0, window: 0, remaining: u64::MAX, wait: 0, flags: 0 };
        for (index, window) in quota.windows().iter().enumerate() {
            let full = Tally { used: u64::MAX, wait_nanos: window.length };
            let Tally { used, wait_nanos: wait } = tallies.next().unwrap_or(full);
            let remaining = window.limit.saturating_sub(used);
            let matters_most = if window.fits(used, cost) {
                let tighter = (remaining, decision.wait) <= (decision.remaining, wait);
                decision.is_allowed() && tighter
            } else {
                let never_fits = !window.fits(0, cost);
                let longer = (never_fits, wait) >= (decision.never_fits(), decision.wait);
                let first = decision.is_allowed();
                decision.flags |= 1 << index | if never_fits { NEVER_FITS } else { 0 };
                first || longer
            };
            if matters_most {
                (decision.limit, decision.window) = (window.limit, window.length);
                decision.wait = if decision.never_fits() { 0 } else { wait };
            }
            decision.remaining = decision.remaining.min(remaining);
        }
        if decision.is_allowed() {
            decision.remaining -= cost;
        }
        decision
    }

    /// Whether the request was admitted, and so charged.
    #[inline]
    pub fn is_allowed(&self) -> bool {
        self.flags & !LOCAL == 0
    }

    /// The units that could be admitted right after this decision.
    #[inline]
    pub fn remaining(&self) -> u64 {
        self.remaining
    }

    /// How long until the same request fits. `None` if it was allowed, or if it can never fit.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        (!self.is_allowed() && !self.never_fits()).then(|| Duration::from_nanos(self.wait))
    }

    /// The limit of the window that this decision describes.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The length of the window that this decision describes.
    pub fn window(&self) -> Duration {
        Duration::from_nanos(self.window)
    }

    /// Whether this replica decided by itself, because the shared store did not answer.
    pub fn is_local(&self) -> bool {
        self.flags & LOCAL != 0
    }

    #[cfg(feature = "redis")]
    pub(crate) fn into_local(self, cause: ErrorKind) -> Self {
        let cause = if cause == ErrorKind::StoreBusy { STORE_BUSY } else { STORE_DOWN };
        Self { flags: self.flags | cause, ..self }
    }

    /// Why this replica decided by itself, if it did.
    #[cfg(feature = "metrics")]
    pub(crate) fn local_cause(&self) -> Option<ErrorKind> {
        match self.flags & LOCAL {
            0 => None,
            STORE_BUSY => Some(ErrorKind::StoreBusy),
            _ => Some(ErrorKind::StoreUnavailable),
        }
    }

    pub(crate) fn never_fits(&self) -> bool {
        self.flags & NEVER_FITS != 0
    }

    /// Whether the quota's window at `index` refused.
    pub(crate) fn violates(&self, index: usize) -> bool {
        self.flags & 1 << index != 0
    }
}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("is_allowed", &self.is_allowed())
            .field("remaining", &self.remaining)
            .field("retry_after", &self.retry_after())
            .field("limit", &self.limit)
            .field("window", &self.window())
            .field("is_local", &self.is_local())
            .finish()
    }
}

/// What a key has used, from [`Limiter::usage`](crate::Limiter::usage).
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tower_sliding_window::Error> {
/// use std::time::Duration;
/// use tower_sliding_window::{Limiter, Quota};
///
/// let limiter = Limiter::new(Quota::per_second(10).and(Quota::per_day(1_000)));
/// limiter.check_n("user-7", 4).await?;
/// tokio::time::sleep(Duration::from_secs(5)).await;
///
/// let usage = limiter.usage("user-7").await?;
/// assert_eq!((usage.used(), usage.remaining()), (4, 10));
/// assert_eq!(usage.used_in(Duration::from_secs(1)), Some(0));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    quota: Quota,
    used: [u64; Quota::MAX_WINDOWS],
}

impl Usage {
    /// For stores: the usage that follows from a count for each of [`Quota::windows`].
    pub fn from_counts(quota: &Quota, counts: impl IntoIterator<Item = u64>) -> Self {
        let mut used = [0; Quota::MAX_WINDOWS];
        for (used, count) in used.iter_mut().zip(counts).take(quota.windows().len()) {
            *used = count;
        }
        Self { quota: *quota, used }
    }

    /// The units that count in the longest window.
    pub fn used(&self) -> u64 {
        self.used[self.quota.windows().len() - 1]
    }

    /// The units that count in the quota's window of this length, if it has one.
    pub fn used_in(&self, window: Duration) -> Option<u64> {
        let index = self.quota.windows().iter().position(|held| held.length() == window)?;
        Some(self.used[index])
    }

    /// The units that could be admitted now.
    pub fn remaining(&self) -> u64 {
        let windows = self.quota.windows().iter().zip(self.used);
        windows.map(|(window, used)| window.limit.saturating_sub(used)).min().unwrap_or(0)
    }
}
