//! Quotas: their windows, the history that those need, and their text form.

mod retention;
mod text;
mod window;

use std::time::Duration;

pub(crate) use retention::Retention;
pub(crate) use text::Span;
pub(crate) use window::Nanos;
pub use window::Window;

use crate::Error;

/// How many units a key may use in any window of a given length.
///
/// ```
/// use std::time::Duration;
/// use tower_sliding_window::Quota;
///
/// const LOGINS: Quota = Quota::new(5, Duration::from_secs(900));
/// const FREE: Quota = Quota::per_second(10).and(Quota::per_day(1_000));
///
/// assert_eq!("5/15m".parse(), Ok(LOGINS));
/// assert_eq!("10 per second; 1_000/day".parse(), Ok(FREE));
/// assert_eq!(FREE.to_string(), "10/s, 1000/day");
/// ```
///
/// The constructors panic on a value out of range, which in a `const` is a compile error. For
/// values from configuration, parse text or use [`Quota::try_new`].
///
/// # Text
///
/// A window is a count, then `/` or `per`, then a length such as `s`, `minute`, `15m` or `1h 30m`.
/// `10 rps` and `10-M` are windows too. Windows are separated by `,`, `;`, `|` or `and`. `@` gives a
/// window's [resolution](Self::resolution), as in `1000000/day @ 1m`. `5/15m, ban 1h` has a
/// [ban](Self::ban), and `4 in flight` is [`Quota::in_flight`]. Case and spacing are free. The `serde`
/// feature uses the same text.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quota {
    /// Shortest first, and no two of one length.
    windows: [Window; Self::MAX_WINDOWS],
    count: u8,
    is_in_flight: bool,
    /// Whether a ban was removed from this copy, so that a request can wait without starting it.
    has_deferred_ban: bool,
    /// How long the windows need an entry to be kept.
    retention: Retention,
    /// How long the ban that follows a refusal lasts, or 0.
    pub(crate) ban: Nanos,
}

/// A `const fn` can neither build nor drop an [`Error`], so it names the flaw instead.
type Checked = Result<Quota, &'static str>;

impl Quota {
    /// The largest limit: ten trillion, which Redis's Lua still adds up exactly.
    pub const MAX_LIMIT: u64 = 10_000_000_000_000;
    /// The longest window: ten years.
    pub const MAX_WINDOW: Duration = Duration::from_secs(3_660 * 86_400);
    /// The most windows in one quota.
    pub const MAX_WINDOWS: usize = 4;
    /// How long a shared store keeps a slot in flight whose holder does not renew it.
    pub(crate) const LEASE: Duration = Duration::from_secs(30);

    /// At most `limit` units in any `window`. A limit of 0 refuses everything.
    ///
    /// # Panics
    ///
    /// Where [`Quota::try_new`] returns an error.
    #[track_caller]
    pub const fn new(limit: u64, window: Duration) -> Self {
        or_panic(Self::checked_new(limit, window))
    }

    /// [`Quota::new`] for numbers that are read at run time.
    ///
    /// # Errors
    ///
    /// If `window` is zero or above [`Quota::MAX_WINDOW`], or `limit` is above
    /// [`Quota::MAX_LIMIT`].
    pub fn try_new(limit: u64, window: Duration) -> Result<Self, Error> {
        Self::checked_new(limit, window).map_err(Error::config)
    }

    /// At most `limit` units in any second.
    #[track_caller]
    pub const fn per_second(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(1))
    }

    /// At most `limit` units in any 60 seconds.
    #[track_caller]
    pub const fn per_minute(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(60))
    }

    /// At most `limit` units in any 60 minutes.
    #[track_caller]
    pub const fn per_hour(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(3_600))
    }

    /// At most `limit` units in any 24 hours.
    #[track_caller]
    pub const fn per_day(limit: u64) -> Self {
        Self::new(limit, Duration::from_secs(86_400))
    }

    /// At most `limit` slots held at once, as by open streams.
    ///
    /// A request takes as many slots as it costs. It holds them until its
    /// [`Charge`](crate::Charge) is settled, refunded or dropped; in the layer, until the response's
    /// body ends. Nobody knows when that will be, so a refusal says to retry in a second.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::{Limiter, Quota};
    ///
    /// let exports = Limiter::new(Quota::in_flight(1));
    /// let running = exports.charge("user-7", 1).await?;
    /// assert!(!exports.charge("user-7", 1).await?.decision().is_allowed());
    /// drop(running);
    /// assert!(exports.charge("user-7", 1).await?.decision().is_allowed());
    /// # Ok(()) }
    /// ```
    ///
    /// # Panics
    ///
    /// If `limit` is above [`Quota::MAX_LIMIT`].
    #[track_caller]
    pub const fn in_flight(limit: u64) -> Self {
        or_panic(Self::checked_in_flight(limit))
    }

    /// Bans a key for `length` when one of this quota's windows refuses it.
    ///
    /// Until the ban ends, every check of that key is refused, and none of those refusals lengthens
    /// it. A cost that can never fit starts no ban. [`Limiter::reset`](crate::Limiter::reset) lifts it.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sliding_window::Quota;
    ///
    /// let logins = Quota::new(5, Duration::from_secs(900)).ban(Duration::from_secs(3_600));
    /// assert_eq!(logins.to_string(), "5/15m, ban 1h");
    /// ```
    ///
    /// # Panics
    ///
    /// If `length` is zero or above [`Quota::MAX_WINDOW`], or this is a quota in flight.
    #[must_use]
    #[track_caller]
    pub const fn ban(self, length: Duration) -> Self {
        or_panic(self.checked_ban(length))
    }

    /// Both quotas at once: a request is charged to every window or to none.
    ///
    /// Of two windows with the same length, the lower limit stays. Of two bans, the longer stays,
    /// and any window starts it.
    ///
    /// # Panics
    ///
    /// If that makes more than [`Quota::MAX_WINDOWS`] windows, or joins windows to a quota in
    /// flight. For that, join [layers](crate::SlidingWindowLayer::and) or
    /// [asks](crate::Limiter::charge_all).
    #[must_use]
    #[track_caller]
    pub const fn and(self, other: Self) -> Self {
        or_panic(self.checked_and(other))
    }

    /// Counter mode: counts per `slot` instead of per request, so that a key's memory follows
    /// `window / slot` and not its traffic.
    ///
    /// No window ever holds more than its limit, and the advertised wait is still enough. The
    /// price is that a unit comes back up to `slot` late. Short windows beside a long one stay
    /// exact unless they are longer than `slot`.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sliding_window::Quota;
    ///
    /// let daily = Quota::per_day(1_000_000).resolution(Duration::from_secs(60));
    /// let quota = Quota::per_second(100).and(daily);
    /// assert_eq!(quota.to_string(), "100/s, 1000000/day @ 1m");
    /// ```
    ///
    /// # Panics
    ///
    /// If `slot` is zero or longer than every window, or this is a quota in flight.
    #[must_use]
    #[track_caller]
    pub const fn resolution(self, slot: Duration) -> Self {
        or_panic(self.checked_resolution(slot))
    }

    /// The windows, shortest first. A quota in flight has one, as long as a slot's lease.
    #[inline]
    pub const fn windows(&self) -> &[Window] {
        self.windows.split_at(self.count as usize).0
    }

    /// Whether this was made by [`Quota::in_flight`].
    #[inline]
    pub const fn is_in_flight(&self) -> bool {
        self.is_in_flight
    }

    /// What was given to [`Quota::ban`].
    pub const fn ban_length(&self) -> Option<Duration> {
        if self.ban == 0 { None } else { Some(Duration::from_nanos(self.ban)) }
    }

    /// The highest cost that can ever fit.
    pub(crate) fn smallest_limit(&self) -> u64 {
        self.windows().iter().map(Window::limit).min().unwrap_or(0)
    }

    /// A copy with no ban, and with the limit of the window at `index` lowered by `by`.
    pub(crate) fn lowered(mut self, index: usize, by: u64) -> Self {
        self.windows[index].limit -= by;
        self.with_ban_of(0)
    }

    pub(crate) fn with_ban_of(self, ban: Nanos) -> Self {
        Self { ban, has_deferred_ban: ban == 0 && self.may_ban(), ..self }
    }

    /// Whether this quota has a ban, even a deferred one.
    pub(crate) fn may_ban(&self) -> bool {
        self.ban > 0 || self.has_deferred_ban
    }

    /// Whether `cost` would be admitted into an empty log.
    pub(crate) fn can_fit(&self, cost: u64) -> bool {
        self.windows().iter().all(|window| window.fits(0, cost))
    }

    #[inline]
    pub(crate) const fn longest(&self) -> &Window {
        &self.windows[self.count as usize - 1]
    }

    #[inline]
    pub(crate) const fn retention(&self) -> Retention {
        self.retention
    }

    /// The most counter-mode slots that a log with `length` of history can need.
    pub(crate) fn slots_in(&self, length: Nanos) -> u64 {
        let shorter = self.windows()[..self.count as usize - 1].iter().map(|w| (w.length, w.slot));
        let spans = shorter.chain([(length, self.longest().slot)]);
        spans.filter_map(|(length, slot)| Some(length.checked_div(slot)? + 2)).sum()
    }

    const fn checked_new(limit: u64, window: Duration) -> Checked {
        if window.is_zero() {
            return Err("a quota's window must be longer than zero");
        }
        if window.as_nanos() > Self::MAX_WINDOW.as_nanos() {
            return Err("a quota's window must be at most ten years (3660 days)");
        }
        if limit > Self::MAX_LIMIT {
            return Err("a quota's limit must be at most 10_000_000_000_000");
        }
        let length = window.as_nanos() as Nanos;
        let mut windows = [Window::UNUSED; Self::MAX_WINDOWS];
        windows[0] = Window { limit, length, slot: 0 };
        let retention = Retention::of(windows.split_at(1).0);
        Ok(Self {
            windows,
            count: 1,
            is_in_flight: false,
            has_deferred_ban: false,
            retention,
            ban: 0,
        })
    }

    const fn checked_in_flight(limit: u64) -> Checked {
        match Self::checked_new(limit, Self::LEASE) {
            Ok(quota) => Ok(Self { is_in_flight: true, ..quota }),
            flawed => flawed,
        }
    }

    const fn checked_ban(self, length: Duration) -> Checked {
        if self.is_in_flight {
            return Err("a quota in flight has no window that could start a ban");
        }
        if length.is_zero() || length.as_nanos() > Self::MAX_WINDOW.as_nanos() {
            return Err("a ban must be longer than zero, and at most ten years (3660 days)");
        }
        Ok(Self { ban: length.as_nanos() as Nanos, ..self })
    }

    pub(crate) const fn checked_and(mut self, other: Self) -> Checked {
        if self.is_in_flight != other.is_in_flight {
            return Err("a quota in flight cannot be joined to windows; join layers or asks");
        }
        self.has_deferred_ban |= other.has_deferred_ban;
        if other.ban > self.ban {
            self.ban = other.ban;
        }
        let mut next = 0;
        while next < other.count as usize {
            if !self.insert(other.windows[next]) {
                return Err("a quota has at most four windows");
            }
            next += 1;
        }
        Ok(self.with_retention())
    }

    const fn insert(&mut self, window: Window) -> bool {
        let (mut at, count) = (0, self.count as usize);
        while at < count && self.windows[at].length < window.length {
            at += 1;
        }
        if at < count && self.windows[at].length == window.length {
            let held = self.windows[at];
            if window.limit < held.limit || (window.limit == held.limit && window.slot < held.slot)
            {
                self.windows[at] = window;
            }
            return true;
        }
        if count == Self::MAX_WINDOWS {
            return false;
        }
        let mut hole = count;
        while hole > at {
            self.windows[hole] = self.windows[hole - 1];
            hole -= 1;
        }
        self.windows[at] = window;
        self.count += 1;
        true
    }

    const fn checked_resolution(mut self, slot: Duration) -> Checked {
        if self.is_in_flight {
            return Err("a quota in flight has no window to give a resolution");
        }
        if slot.is_zero() {
            return Err("a quota's resolution must be longer than zero");
        }
        if slot.as_nanos() > self.longest().length as u128 {
            return Err("a quota's resolution must not be longer than its window");
        }
        let slot = slot.as_nanos() as Nanos;
        let mut at = 0;
        while at < self.count as usize {
            if self.windows[at].length > slot || at + 1 == self.count as usize {
                self.windows[at].slot = slot;
            }
            at += 1;
        }
        Ok(self.with_retention())
    }

    const fn with_retention(mut self) -> Self {
        self.retention = Retention::of(self.windows());
        self
    }
}

#[track_caller]
const fn or_panic(checked: Checked) -> Quota {
    match checked {
        Ok(quota) => quota,
        Err(flaw) => panic!("{}", flaw),
    }
}
