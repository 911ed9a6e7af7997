//! Picks the keys that a full shard evicts.

use foldhash::HashMap;

use crate::log::Weight;
use crate::store::id::LimiterTag;

/// A key's headroom is its limit divided by its units. Anything above this counts as this.
const MAX_HEADROOM: f64 = 64.0;

/// What evictions need to know of a key beside its log.
#[derive(Clone, Copy, Default)]
pub(super) struct EvictionTag {
    pub(super) limiter: LimiterTag,
    /// The base-2 logarithm of the limit that the key was first checked under.
    pub(super) limit_log2: u8,
}

pub(super) struct Candidate {
    /// The key's place in its shard.
    pub(super) at: usize,
    pub(super) tag: EvictionTag,
    pub(super) weight: Weight,
}

/// The lightest keys of one limiter, the oldest first among equals. It is at least one key, and
/// at most a quarter of that limiter's.
pub(super) fn choose(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    // Units of different limiters do not compare: 900 tokens may be less than 5 logins.
    let flooded = most_flooded(&candidates);
    candidates.retain(|candidate| Some(candidate.tag.limiter) == flooded);
    if candidates.is_empty() {
        return candidates;
    }
    // Reversed bits spread ties over the table. Emptying one end would make long probe runs at the
    // other once it shrinks.
    let order = |Candidate { at, weight, .. }: &Candidate| {
        (weight.units.max(1), weight.latest, at.reverse_bits())
    };
    let last = (candidates.len() - 1) / 4;
    candidates.select_nth_unstable_by_key(last, order);
    candidates.truncate(last + 1);

    // If fewer than a quarter of the keys are light, evict only those, and spare the heavy ones.
    let (light, ..) = order(candidates.select_nth_unstable_by_key(last / 4, order).1);
    candidates.retain(|candidate| candidate.weight.units <= light.saturating_mul(2));
    candidates
}

/// The limiter with the most keys, where a key counts for less the more entries it has, and the
/// nearer it is to its limit.
fn most_flooded(candidates: &[Candidate]) -> Option<LimiterTag> {
    let mut scores = HashMap::<LimiterTag, f64>::default();
    for Candidate { tag, weight, .. } in candidates {
        let headroom = (1_u64 << tag.limit_log2) as f64 / weight.units.max(1) as f64;
        *scores.entry(tag.limiter).or_default() +=
            headroom.min(MAX_HEADROOM) / weight.entries.max(1) as f64;
    }
    scores.into_iter().max_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(limiter, _)| limiter)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The units of the victims, among keys given as their limiter, units and entries.
    fn victims(keys: impl Iterator<Item = (u8, u64, usize)>) -> Vec<u64> {
        let candidate = |(at, (limiter, units, entries))| Candidate {
            at,
            tag: EvictionTag { limiter: [limiter; 2], limit_log2: 20 },
            weight: Weight { entries, units, latest: 0 },
        };
        choose(keys.enumerate().map(candidate).collect()).iter().map(|it| it.weight.units).collect()
    }

    #[test]
    fn a_quarter_goes_unless_that_would_take_heavy_keys() {
        assert_eq!(victims((0..8).map(|_| (0, 1, 1))), [1, 1]);
        assert_eq!(victims((0..64).map(|key| (0, if key < 3 { 1 } else { 9 }, 1))).len(), 16);
        assert_eq!(victims((0..68).map(|key| (0, if key < 2 { 1 } else { 9 }, 1))).len(), 17);
        assert_eq!(victims((0..64).map(|key| (0, if key < 4 { 1 } else { 9 }, 1))), [1; 4]);
    }

    #[test]
    fn the_limiter_with_short_logs_goes_before_one_with_long_ones() {
        assert_eq!(victims([(0, 5, 1), (1, 9, 9)].into_iter()), [5]);
    }
}
