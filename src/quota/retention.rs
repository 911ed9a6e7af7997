use super::{Nanos, Window};

/// The history that a quota needs: how far back, and how many units of it with their exact times.
///
/// Both are packed in one `u64`, so that a log and its key fit in a cache line. The length is in
/// the high bits, so `Ord` compares it first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Retention(u64);

impl Retention {
    /// The exact units are rounded up to one of 16 powers of four, from 2^14 to 2^44.
    const CLASS_BITS: u32 = 4;
    const LEAST_EXACT_BITS: u32 = 14;

    pub(super) const fn of(mut windows: &[Window]) -> Self {
        let (mut length, mut class) = (0, 0);
        while let [window, rest @ ..] = windows {
            if window.length + window.slot > length {
                length = window.length + window.slot;
            }
            while window.is_exact() && window.limit >> Self(class).exact_bits() > 0 {
                class += 1;
            }
            windows = rest;
        }
        Self(length << Self::CLASS_BITS | class)
    }

    /// For history whose quota is unknown, so that all of it stays exact.
    pub(crate) const fn all_exact(length: Nanos) -> Self {
        Self(((length + 1) << Self::CLASS_BITS) - 1)
    }

    #[inline]
    pub(crate) const fn length(self) -> Nanos {
        self.0 >> Self::CLASS_BITS
    }

    /// The base-2 logarithm of how many of the newest units keep their exact times. That many is
    /// above the limit of each exact window.
    pub(crate) const fn exact_bits(self) -> u32 {
        Self::LEAST_EXACT_BITS + 2 * (self.0 % (1 << Self::CLASS_BITS)) as u32
    }
}
