//! Searches in sorted sequences, tuned for answers near the front.

use crate::quota::Nanos;

/// Up to this length, searching from the front is quicker than working out where to start.
const SHORT: usize = 32;
/// How many entries to check one by one. Under steady traffic, at most two expire between calls.
pub(super) const NEAR: usize = 3;

/// The first index in `start..end` where `reached` holds, or `end`. Once true, it must stay true.
///
/// A galloping search, since the answer is usually next to `start`.
#[inline]
pub(super) fn search(start: usize, end: usize, reached: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (start, start);
    while high < end && !reached(high) {
        low = high + 1;
        high = end.min(low + (high - start) / 2);
    }
    while low < high {
        let middle = low.midpoint(high);
        if reached(middle) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}

/// The first of `len` rising times that is at or after `time`, or `len`.
#[inline(always)]
pub(super) fn first_from(time: Nanos, len: usize, time_at: impl Fn(usize) -> Nanos) -> usize {
    for index in 0..NEAR {
        if index == len || time_at(index) >= time {
            return index;
        }
    }
    search_further(time, len, time_at)
}

/// Interpolation search: gallops outward from where `time` would be if the times were evenly
/// spaced.
#[inline(never)]
fn search_further(time: Nanos, len: usize, time_at: impl Fn(usize) -> Nanos) -> usize {
    let is_from = |index| time_at(index) >= time;
    if len <= SHORT {
        return search(NEAR, len, is_from);
    }
    let (oldest, last) = (time_at(0), len - 1);
    let share = (time - oldest) as f64 / (time_at(last) - oldest) as f64;
    let guess = last.min((share * last as f64) as usize);
    if is_from(guess) {
        guess - search(0, guess, |back| !is_from(guess - 1 - back))
    } else {
        search(guess + 1, len, is_from)
    }
}
