//! Where a shard counts the keys that it has evicted.
//!
//! Each limiter has periods of its own, two at most, so that its counts do not raise another's.

use super::bans::Bans;
use super::period::Period;
use crate::log::{EvictedBound, Summary};
use crate::quota::{Nanos, Window};
use crate::store::id::LimiterTag;

/// When periods would be smaller than this, further limiters share theirs.
const MIN_PERIOD_BYTES: usize = 256;

/// Whose evictions a period takes. `None` if limiters share it.
type Owner = Option<LimiterTag>;

#[derive(Default)]
pub(super) struct Overflow {
    periods: Vec<(Owner, Period)>,
    bans: Vec<(LimiterTag, Bans)>,
}

fn covers(owner: Owner, limiter: LimiterTag) -> bool {
    owner.is_none_or(|owner| owner == limiter)
}

impl Overflow {
    pub(super) fn heap_bytes(&self) -> usize {
        let periods = self.periods.iter().map(|(_, period)| period.heap_bytes());
        size_of_val(&*self.periods) + periods.sum::<usize>() + self.bans_bytes()
    }

    fn bans_bytes(&self) -> usize {
        size_of_val(&*self.bans)
            + self.bans.iter().map(|(_, bans)| bans.heap_bytes()).sum::<usize>()
    }

    /// An upper bound on this key's evicted units and ban, or `None` if there are none.
    #[inline]
    pub(super) fn evicted_bound(
        &self,
        limiter: LimiterTag,
        hash: u64,
        now: Nanos,
    ) -> Option<EvictedBound> {
        let mut parts = Vec::new();
        for (_, period) in self.periods.iter().filter(|(owner, _)| covers(*owner, limiter)) {
            period.push_summaries(hash, now, &mut parts);
        }
        let bans = self.bans.iter().find(|(owner, _)| *owner == limiter);
        EvictedBound::new(parts, bans.map(|(_, bans)| bans.end(hash)).filter(|&end| end > now))
    }

    /// Gives the short ones among `windows` their own counters in this limiter's periods.
    pub(super) fn track_windows(&mut self, limiter: LimiterTag, windows: &[Window], now: Nanos) {
        for (_, period) in self.periods.iter_mut().filter(|(owner, _)| covers(*owner, limiter)) {
            windows.iter().for_each(|window| period.track_window(window, now));
        }
    }

    /// Counts an evicted key, within `max_bytes` for all periods together.
    pub(super) fn add(
        &mut self,
        (limiter, hash): (LimiterTag, u64),
        summary: Summary,
        now: Nanos,
        max_bytes: usize,
    ) {
        let open = |wanted| {
            self.periods.iter().position(|(owner, period)| *owner == wanted && period.is_open(now))
        };
        let is_crowded = self.periods.len() >= max_bytes / MIN_PERIOD_BYTES;
        let at = match open(Some(limiter)).or_else(|| open(None).filter(|_| is_crowded)) {
            Some(at) => at,
            None => self.open((!is_crowded).then_some(limiter), now, max_bytes),
        };
        self.periods[at].1.add(hash, summary, now);
    }

    fn open(&mut self, owner: Owner, now: Nanos, max_bytes: usize) -> usize {
        let share = self.divide_memory(max_bytes, self.periods.len() + 1);
        self.periods.reserve_exact(1);
        self.periods.push((owner, Period::new(now, share)));
        self.periods.len() - 1
    }

    /// Shrinks each period to an equal share for `periods` of them, and returns that share.
    fn divide_memory(&mut self, max_bytes: usize, periods: usize) -> usize {
        let share = max_bytes.saturating_sub(self.bans_bytes()) / periods.max(1);
        let share = share.saturating_sub(size_of::<(Owner, Period)>());
        self.periods.iter_mut().for_each(|(_, period)| period.shrink_to(share));
        share
    }

    /// Keeps an evicted key's ban. Bans may take two thirds of `max_bytes`, and each limiter's
    /// table gets half of what is left of that.
    pub(super) fn add_ban(
        &mut self,
        (limiter, hash): (LimiterTag, u64),
        end: Nanos,
        now: Nanos,
        max_bytes: usize,
    ) {
        let at = self.bans.iter().position(|(owner, _)| *owner == limiter).unwrap_or_else(|| {
            let bytes = (max_bytes / 3 * 2).saturating_sub(self.bans_bytes()) / 2;
            self.bans.reserve_exact(1);
            self.bans.push((limiter, Bans::new(bytes)));
            self.divide_memory(max_bytes, self.periods.len());
            self.bans.len() - 1
        });
        self.bans[at].1.add(hash, end, now);
    }

    /// Drops what has expired, and returns when more will.
    pub(super) fn tidy(&mut self, now: Nanos) -> Option<Nanos> {
        self.periods.retain(|(_, period)| now < period.expiry());
        self.periods.shrink_to_fit();
        self.bans.retain(|(_, bans)| now < bans.expiry);
        self.bans.shrink_to_fit();
        let bans_expiry = self.bans.iter().map(|(_, bans)| bans.expiry);
        self.periods.iter().map(|(_, period)| period.expiry()).chain(bans_expiry).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limiters_bans_take_half_of_what_is_left_of_two_thirds() {
        let mut overflow = Overflow::default();
        for (limiter, kilobytes) in [(1, 100), (2, 150)] {
            overflow.add_ban(([limiter; 2], 7), 9, 0, 300_000);
            assert_eq!((overflow.heap_bytes() + 500) / 1_000, kilobytes);
        }
    }
}
