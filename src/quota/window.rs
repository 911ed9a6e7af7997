use std::time::Duration;

/// Nanoseconds, as a length or as a time on a store's clock.
pub(crate) type Nanos = u64;

/// One limit of a [`Quota`](crate::Quota), as a store sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Window {
    pub(crate) limit: u64,
    pub(crate) length: Nanos,
    /// The length of a slot in counter mode; 0 when exact.
    pub(crate) slot: Nanos,
}

impl Window {
    pub(super) const UNUSED: Self = Self { limit: 0, length: 0, slot: 0 };

    /// The most units that the window may hold.
    pub const fn limit(&self) -> u64 {
        self.limit
    }

    /// How long an admission counts.
    pub const fn length(&self) -> Duration {
        Duration::from_nanos(self.length)
    }

    /// The slot length in counter mode, where an admission counts as if its time were rounded up
    /// to a multiple of this.
    pub const fn resolution(&self) -> Option<Duration> {
        if self.is_exact() { None } else { Some(Duration::from_nanos(self.slot)) }
    }

    #[inline]
    pub(crate) const fn is_exact(&self) -> bool {
        self.slot == 0
    }

    /// Whether `cost` is admitted beside `used` units.
    #[inline]
    pub(crate) const fn fits(&self, used: u64, cost: u64) -> bool {
        self.limit > 0 && used.saturating_add(cost) <= self.limit
    }

    /// The time from which an admission at `time` starts to age.
    #[inline]
    pub(crate) const fn slot_end(&self, time: Nanos) -> Nanos {
        if self.is_exact() { time } else { time.next_multiple_of(self.slot) }
    }

    /// The first moment at which an admission at `time` no longer counts.
    #[inline]
    pub(crate) const fn expiry(&self, time: Nanos) -> Nanos {
        self.slot_end(time) + self.length
    }

    /// The earliest admission time that still counts at `now`.
    #[inline]
    pub(crate) const fn counts_from(&self, now: Nanos) -> Nanos {
        match now.checked_sub(self.length) {
            None => 0,
            Some(edge) if self.is_exact() => edge + 1,
            Some(edge) => edge - edge % self.slot + 1,
        }
    }
}
