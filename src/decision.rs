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
///
/// A refusal is not an error, so `?` lets it through. The compiler warns of a decision that nobody
/// looks at:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// # async fn send(limiter: tower_sliding_window::Limiter) -> Result<(), tower_sliding_window::Error> {
/// limiter.check("user-7").await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Eq)]
#[must_use = "a refusal is not an error, so look at `is_allowed`; after `acquire`, which never refuses, write `let _ =`"]
pub struct Decision {
    pub(crate) limit: u64,
    pub(crate) window: Nanos,
    pub(crate) remaining: u64,
    pub(crate) wait: Nanos,
    /// One bit for each window that refused, shortest first, and then the flags below. A `u64`, to
    /// avoid a store-forwarding stall.
    pub(crate) flags: u64,
}

const NEVER_FITS: u64 = 1 << Quota::MAX_WINDOWS;
const STORE_DOWN: u64 = NEVER_FITS << 1;
const STORE_BUSY: u64 = NEVER_FITS << 2;
const BANNED: u64 = NEVER_FITS << 3;
/// This refusal started a ban. `PartialEq` ignores it, since a custom store cannot set it.
const STARTS_BAN: u64 = NEVER_FITS << 4;
/// Other replicas may return prefetched units before the wait is over, so a waiter should poll.
const MAY_END_EARLY: u64 = NEVER_FITS << 5;
const LOCAL: u64 = STORE_DOWN | STORE_BUSY;

/// The wait to advise for a slot in flight, since the real one cannot be known.
const IN_FLIGHT_WAIT: Nanos = 1_000_000_000;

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
    /// For a request that no limit applies to.
    pub(crate) const UNLIMITED: Self =
        Self { limit: 0, window: 0, remaining: u64::MAX, wait: 0, flags: 0 };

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
        let mut decision = Self::UNLIMITED;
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
        if quota.is_in_flight() {
            decision.window = 0;
            decision.wait = if decision.retry_after().is_some() { IN_FLIGHT_WAIT } else { 0 };
        }
        decision
    }

    /// For stores: this decision for a key whose ban has `left` to run. Zero changes nothing.
    #[inline]
    pub fn with_ban(self, left: Duration) -> Self {
        let left = left.as_nanos().try_into().unwrap_or(Nanos::MAX);
        if left == 0 {
            return self;
        }
        let wait = match self.retry_after() {
            _ if self.never_fits() => 0,
            Some(_) if self.window > 0 => self.wait.max(left),
            _ => left,
        };
        Self { remaining: 0, wait, flags: self.flags | BANNED, ..self }
    }

    /// Turns this into a refusal by the window at `index`, because waiters ahead will take its
    /// room.
    pub(crate) fn behind_others(self, quota: &Quota, index: usize, wait: Nanos) -> Self {
        let window = &quota.windows()[index];
        let (length, wait) = match self.window {
            0 if !self.is_banned() => (0, IN_FLIGHT_WAIT),
            0 => (0, wait),
            _ => (window.length, wait),
        };
        let flags = self.flags | 1 << index;
        Self { limit: window.limit, window: length, remaining: 0, wait, flags }
    }

    /// Adds `cost` back to `remaining`, for a request that fitted but ended up not being charged.
    pub(crate) fn uncharged(self, cost: u64) -> Self {
        let unspent = if self.is_allowed() { cost } else { 0 };
        Self { remaining: self.remaining.saturating_add(unspent), ..self }
    }

    pub(crate) fn most_important_of<'a>(
        limiter: &str,
        named: impl Iterator<Item = (&'a str, Self)>,
    ) -> Option<Self> {
        let own = named.filter(|(name, _)| *name == limiter.trim());
        own.map(|(_, decision)| decision).max_by_key(Self::importance)
    }

    /// A sort key. The greatest is the decision that a group reports: the longest wait among
    /// refusals, or else the least room.
    #[inline]
    pub(crate) fn importance(&self) -> impl Ord + use<> {
        let lack_of_room = if self.is_allowed() { u64::MAX - self.remaining } else { 0 };
        (!self.is_allowed(), self.never_fits(), lack_of_room, self.wait)
    }

    /// Whether the request was admitted, and so charged.
    ///
    /// For one limit of a group, whether that limit had room. The request is charged only if all had.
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

    /// How long until room returns to the window that this decision describes: until its oldest
    /// entry expires or, after a refusal, until the request fits. The headers give the same time.
    ///
    /// It is zero if the request can never fit, and for an admission in flight.
    #[inline]
    pub fn reset_after(&self) -> Duration {
        Duration::from_nanos(self.wait)
    }

    /// Whether the key is under a [ban](Quota::ban), which this refusal may have started.
    #[inline]
    pub fn is_banned(&self) -> bool {
        self.flags & BANNED != 0
    }

    /// The limit of the window that this decision describes.
    pub fn limit(&self) -> u64 {
        self.limit
    }

    /// The length of the window that this decision describes. It is zero for a quota in flight.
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

    /// Marks a decision under a ban as the one that started it.
    #[inline]
    pub(crate) fn starting_ban(self, starts: bool) -> Self {
        Self { flags: self.flags | if starts && self.is_banned() { STARTS_BAN } else { 0 }, ..self }
    }

    /// Marks a refusal that may be due to prefetched units, which can come back early.
    #[cfg(feature = "redis")]
    pub(crate) fn marked_may_end_early(self) -> Self {
        let is_for_room = self.retry_after().is_some() && !self.is_banned();
        Self { flags: self.flags | if is_for_room { MAY_END_EARLY } else { 0 }, ..self }
    }

    pub(crate) fn may_end_early(&self) -> bool {
        self.flags & MAY_END_EARLY != 0
    }

    /// For a cached refusal, so that the metrics count its ban only once.
    #[cfg(feature = "redis")]
    pub(crate) fn without_starting_ban(self) -> Self {
        Self { flags: self.flags & !STARTS_BAN, ..self }
    }

    #[cfg(any(feature = "metrics", feature = "redis"))]
    pub(crate) fn starts_ban(&self) -> bool {
        self.flags & STARTS_BAN != 0
    }

    pub(crate) fn never_fits(&self) -> bool {
        self.flags & NEVER_FITS != 0
    }

    /// Whether there is a reset time to put in the headers.
    pub(crate) fn has_reset(&self) -> bool {
        !self.never_fits() && self.wait > 0
    }

    /// Whether the quota's window at `index` refused.
    pub(crate) fn violates(&self, index: usize) -> bool {
        self.flags & 1 << index != 0
    }
}

impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        let fields = |it: &Self| {
            (it.limit, it.window, it.remaining, it.wait, it.flags | STARTS_BAN | MAY_END_EARLY)
        };
        fields(self) == fields(other)
    }
}

impl fmt::Debug for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decision")
            .field("is_allowed", &self.is_allowed())
            .field("remaining", &self.remaining)
            .field("retry_after", &self.retry_after())
            .field("reset_after", &self.reset_after())
            .field("is_banned", &self.is_banned())
            .field("limit", &self.limit)
            .field("window", &self.window())
            .field("is_local", &self.is_local())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3_600);

    fn decide(quota: &str, used: u64, cost: u64) -> Decision {
        Decision::from_tallies(&quota.parse().unwrap(), cost, [Tally { used, wait_nanos: 7 }; 2])
    }

    #[test]
    fn a_ban_gives_no_wait_to_a_cost_that_never_fits_and_can_be_added_twice() {
        assert_eq!(decide("5/s", 0, 6).with_ban(HOUR).reset_after(), Duration::ZERO);
        assert!(decide("5/s", 0, 1).with_ban(HOUR).with_ban(HOUR).is_banned());
    }

    #[test]
    fn a_forecast_refuses_by_the_window_whose_room_others_will_take() {
        let quota = "5/s, 9/hour".parse().unwrap();
        let decision = decide("5/s, 9/hour", 0, 1).behind_others(&quota, 1, 40);
        assert_eq!((decision.violates(0), decision.violates(1)), (false, true));
        assert_eq!((decision.limit(), decision.window(), decision.wait), (9, HOUR, 40));

        let (slots, free) = (Quota::in_flight(2), decide("2 in flight", 0, 1));
        for (decision, wait) in [(free, IN_FLIGHT_WAIT), (free.with_ban(HOUR), 40)] {
            let decision = decision.behind_others(&slots, 0, 40);
            assert_eq!((decision.window, decision.wait), (0, wait));
        }
    }

    #[test]
    fn equality_sees_a_ban_but_not_who_started_it() {
        let full = decide("5/s", 5, 1);
        let banned = full.with_ban(Duration::from_nanos(1));
        assert_ne!(full, banned);
        assert_eq!(banned, banned.starting_ban(true));
        assert_eq!(full, Decision { flags: full.flags | MAY_END_EARLY, ..full });
    }

    #[cfg(feature = "redis")]
    #[test]
    fn only_a_refusal_for_room_may_end_early_and_a_cached_one_starts_no_ban() {
        let (full, banned) = (decide("5/s", 5, 1), decide("5/s", 5, 1).with_ban(HOUR));
        let may_end_early = |it: Decision| it.marked_may_end_early().may_end_early();
        let cases = [full, full.marked_may_end_early(), banned, decide("5/s", 0, 1)];
        assert_eq!(cases.map(may_end_early), [true, true, false, false]);

        for decision in [banned, banned.starting_ban(true).starting_ban(true)] {
            assert_eq!(decision.without_starting_ban().flags, banned.flags);
        }
        assert!(banned.starting_ban(true).starting_ban(true).starts_ban());
        assert!(full.into_local(ErrorKind::StoreBusy).is_local());
        #[cfg(feature = "metrics")]
        for cause in [ErrorKind::StoreBusy, ErrorKind::StoreUnavailable] {
            assert_eq!(full.into_local(cause).local_cause(), Some(cause));
        }
    }
}
