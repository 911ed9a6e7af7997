//! The bans of one limiter's evicted keys, in eight bytes each. A lookup can overstate a ban, but
//! never understates one.

use crate::quota::Nanos;

/// Ends are rounded up to about a second, so that any time of a store's clock fits in 32 bits.
const GRAIN: Nanos = 1 << 30;

pub(super) struct Bans {
    buckets: Box<[Bucket]>,
    /// When the last of them ends.
    pub(super) expiry: Nanos,
}

#[derive(Clone, Default)]
struct Bucket {
    /// A key's fingerprint, and the end of its ban.
    own: [(u32, u32); 15],
    /// The latest end of the bans that did not fit in `own`. It applies to every key of this
    /// bucket.
    shared: u32,
}

impl Bans {
    pub(super) fn new(bytes: usize) -> Self {
        let len = (bytes / size_of::<Bucket>()).max(1);
        Self { buckets: vec![Bucket::default(); len].into(), expiry: 0 }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.buckets)
    }

    /// A key's bucket and its fingerprint. The hash's lowest bits have picked the shard.
    fn locate(&self, hash: u64) -> (usize, u32) {
        (((u128::from(hash) * self.buckets.len() as u128) >> 64) as usize, (hash >> 8) as u32)
    }

    pub(super) fn add(&mut self, hash: u64, end: Nanos, now: Nanos) {
        let end = end.div_ceil(GRAIN).try_into().unwrap_or(u32::MAX);
        self.expiry = self.expiry.max(Nanos::from(end) * GRAIN);
        let (at, fingerprint) = self.locate(hash);
        let Bucket { own, shared } = &mut self.buckets[at];
        // The shared end already covers this ban.
        if end <= *shared {
            return;
        }
        let is_free =
            |&(key, end): &(u32, u32)| key == fingerprint || Nanos::from(end) * GRAIN <= now;
        match own.iter_mut().find(|place| is_free(place)) {
            Some(place) => *place = (fingerprint, end.max(place.1)),
            None => *shared = end,
        }
    }

    pub(super) fn end(&self, hash: u64) -> Nanos {
        let (at, fingerprint) = self.locate(hash);
        let Bucket { own, shared } = &self.buckets[at];
        let ends = own.iter().filter(|(key, _)| *key == fingerprint).map(|(_, end)| *end);
        Nanos::from(ends.fold(*shared, u32::max)) * GRAIN
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_of_one_shard_and_bucket_are_told_apart_by_32_more_bits() {
        let mut table = Bans::new(0);
        table.add(0, GRAIN, 0);
        assert!((8..40).all(|bit| table.end(1 << bit) == 0));
    }

    #[test]
    fn no_ban_ends_early_and_strangers_share_one_only_when_it_is_nearly_full() {
        for (bans, most_strangers) in [(4_000, 20), (40_000, 1_000)] {
            let (mut rng, mut table) = (fastrand::Rng::with_seed(1), Bans::new(64 << 10));
            let added: Vec<_> = (0..bans).map(|_| (rng.u64(..), rng.u64(1..1 << 50))).collect();
            added.iter().for_each(|&(hash, end)| table.add(hash, end, 0));
            assert!(added.iter().all(|&(hash, end)| table.end(hash) >= end));
            assert!((0..1_000).filter(|_| table.end(rng.u64(..)) > 0).count() <= most_strangers);
        }
    }
}
