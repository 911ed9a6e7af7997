//! The keys behind one lock.

use std::hash::BuildHasher;

use foldhash::quality::RandomState;

use super::overflow::Overflow;
use super::value::Expiring;
use super::victims::{self, Candidate, EvictionTag};
use crate::log::EvictedBound;
use crate::quota::{Nanos, Window};
use crate::store::id::LimiterTag;

/// A hash table with linear probing. Library tables double in size, and so can be half empty at 64
/// bytes a slot. This one grows by a sixth, and usually finds a key with one cache miss.
///
/// Keys leave only in a sweep or an eviction, which close the gaps, so it needs no tombstones.
pub(super) struct Shard<V> {
    slots: Box<[Slot<V>]>,
    /// The latest time that anything here was judged at.
    latest: Nanos,
    len: usize,
    /// No sweep before this time can free anything.
    next_expiry: Nanos,
    last_sweep: Nanos,
    /// The sum of the values' own allocations.
    pub(super) value_bytes: usize,
    /// One for each slot. Only evictions read them, so they stay out of the slots' cache lines.
    tags: Box<[EvictionTag]>,
    overflow: Overflow,
    /// Below this many slots, two thirds stay empty. A probe then rarely needs a second step.
    sparse_slots: usize,
}

/// Aligned so that a log and its key are fetched together.
#[derive(Default)]
#[repr(align(64))]
struct Slot<V> {
    id: u128,
    value: V,
}

/// Ids are masked with 128 secret bits, so no key has this one.
const EMPTY: u128 = 0;

impl<V: Expiring> Shard<V> {
    const SLOT_BYTES: usize = size_of::<Slot<V>>() + size_of::<EvictionTag>();

    /// Up to `spare_bytes` go to making a small table quick.
    pub(super) fn new(spare_bytes: usize) -> Self {
        Self {
            sparse_slots: spare_bytes / Self::SLOT_BYTES,
            slots: Box::default(),
            latest: 0,
            len: 0,
            next_expiry: Nanos::MAX,
            last_sweep: 0,
            value_bytes: 0,
            tags: Box::default(),
            overflow: Overflow::default(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The memory of the keys and their values.
    pub(super) fn bytes(&self) -> usize {
        self.slots.len() * Self::SLOT_BYTES + self.value_bytes
    }

    pub(super) fn overflow_bytes(&self) -> usize {
        self.overflow.heap_bytes()
    }

    #[inline]
    pub(super) fn evicted_bound(&self, limiter: LimiterTag, hash: u64) -> Option<EvictedBound> {
        self.overflow.evicted_bound(limiter, hash, self.latest)
    }

    pub(super) fn track_windows(&mut self, limiter: LimiterTag, windows: &[Window]) {
        self.overflow.track_windows(limiter, windows, self.latest);
    }

    /// The time to decide at, which never goes back. Clocks are read before the lock is taken, so a
    /// reading can be stale, and recording at it could admit too much.
    #[inline]
    pub(super) fn advance_to(&mut self, reading: Nanos) -> Nanos {
        self.latest = self.latest.max(reading);
        self.latest
    }

    /// Where `id` is, or else where it would go.
    #[inline]
    fn probe(&self, hash: u64, id: u128) -> Result<usize, usize> {
        let mut at = ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize;
        loop {
            match self.slots.get(at) {
                Some(slot) if slot.id == id => return Ok(at),
                Some(slot) if slot.id != EMPTY => at += 1,
                None if at > 0 => at = 0,
                _ => return Err(at),
            }
        }
    }

    #[inline]
    pub(super) fn find(&self, hash: u64, id: u128) -> Option<usize> {
        self.probe(hash, id).ok()
    }

    #[inline]
    pub(super) fn value(&mut self, at: usize) -> &mut V {
        &mut self.slots[at].value
    }

    /// Past 85%, probes grow long; and one slot must stay empty to end them.
    fn most_keys(&self) -> usize {
        let slots = self.slots.len();
        if slots < self.sparse_slots { slots / 3 } else { slots * 17 / 20 }
    }

    /// The size of a new table for this many keys, which leaves a large one 72% full.
    fn slots_for(&self, keys: usize) -> usize {
        (keys * 25).div_ceil(18).max(self.sparse_slots.min((keys * 4).saturating_sub(2)))
    }

    /// The bytes that the shard must grow by to take one more key.
    pub(super) fn growth(&self) -> usize {
        if self.len < self.most_keys() {
            return 0;
        }
        (self.slots_for(self.len + 1) - self.slots.len()) * Self::SLOT_BYTES
    }

    pub(super) fn insert(
        &mut self,
        (id, tag): (u128, EvictionTag),
        value: V,
        expiry: Nanos,
        hasher: &RandomState,
    ) {
        if self.growth() > 0 {
            self.rebuild(self.slots_for(self.len + 1), hasher);
        }
        self.expect_expiry(expiry);
        self.value_bytes += value.heap_bytes();
        self.len += 1;
        self.place(Slot { id, value }, tag, hasher);
    }

    fn place(&mut self, slot: Slot<V>, tag: EvictionTag, hasher: &RandomState) {
        let (Ok(at) | Err(at)) = self.probe(hasher.hash_one(slot.id), slot.id);
        (self.slots[at], self.tags[at]) = (slot, tag);
    }

    fn rebuild(&mut self, size: usize, hasher: &RandomState) {
        let empty = std::iter::repeat_with(Slot::default).take(size).collect();
        let tags = std::mem::replace(&mut self.tags, vec![EvictionTag::default(); size].into());
        for (slot, tag) in std::mem::replace(&mut self.slots, empty).into_iter().zip(tags) {
            if slot.id != EMPTY {
                self.place(slot, tag, hasher);
            }
        }
    }

    /// Makes sure that sweeps from `expiry` on do not skip this shard.
    pub(super) fn expect_expiry(&mut self, expiry: Nanos) {
        self.next_expiry = self.next_expiry.min(expiry);
    }

    /// Drops expired keys and frees spare memory, unless the last sweep was too recent.
    pub(super) fn sweep(&mut self, pause_per_key: Nanos, hasher: &RandomState) {
        let now = self.latest;
        if now < self.next_expiry || now - self.last_sweep < pause_per_key * self.len as Nanos {
            return;
        }
        let (len_before, empty) = (self.len, self.first_empty());
        (self.last_sweep, self.value_bytes) = (now, 0);
        self.next_expiry = self.overflow.tidy(now).unwrap_or(Nanos::MAX);
        for slot in self.slots.iter_mut().filter(|slot| slot.id != EMPTY) {
            if let Some(expiry) = slot.value.tidy(now) {
                self.next_expiry = self.next_expiry.min(expiry);
                self.value_bytes += slot.value.heap_bytes();
            } else {
                *slot = Slot::default();
                self.len -= 1;
            }
        }
        if self.len < len_before {
            self.close_gaps(empty, hasher);
        }
    }

    /// Moves the lightest keys to the shared counters, and returns how many. A sweep comes first.
    pub(super) fn evict(&mut self, max_overflow_bytes: usize, hasher: &RandomState) -> usize {
        let held = self.slots.iter().enumerate().filter(|(_, slot)| slot.id != EMPTY);
        let mut candidates = Vec::with_capacity(self.len);
        candidates.extend(held.filter_map(|(at, slot)| {
            Some(Candidate { at, tag: self.tags[at], weight: slot.value.weight(self.latest)? })
        }));
        let (victims, empty) = (victims::choose(candidates), self.first_empty());
        for &Candidate { at, tag, .. } in &victims {
            let Slot { id, value } = std::mem::take(&mut self.slots[at]);
            self.value_bytes -= value.heap_bytes();
            let (key, summary) = ((tag.limiter, hasher.hash_one(id)), value.summary());
            if value.banned_until() > self.latest {
                self.overflow.add_ban(key, value.banned_until(), self.latest, max_overflow_bytes);
                self.expect_expiry(value.banned_until());
            }
            if summary.units > 0 {
                self.overflow.add(key, summary, self.latest, max_overflow_bytes);
                self.expect_expiry(summary.expiry());
            }
        }
        self.len -= victims.len();
        self.close_gaps(empty, hasher);
        victims.len()
    }

    fn first_empty(&self) -> usize {
        self.slots.iter().position(|slot| slot.id == EMPTY).unwrap_or(0)
    }

    /// Closes the gaps that keys have left, which would end a probe too early. The slot `empty` was
    /// so before they left, and so no probe passes it.
    ///
    /// The slots are kept unless a sixth of them is spare. A new array at each eviction would leave
    /// the heap full of holes that are just too small for the next.
    fn close_gaps(&mut self, empty: usize, hasher: &RandomState) {
        if self.slots_for(self.len) * 6 < self.slots.len() * 5 {
            return self.shrink(hasher);
        }
        for at in (empty..self.slots.len()).chain(0..empty) {
            let id = self.slots[at].id;
            if id != EMPTY
                && let Err(gap) = self.probe(hasher.hash_one(id), id)
            {
                self.slots.swap(at, gap);
                self.tags.swap(at, gap);
            }
        }
    }

    /// Gives up the slots that the keys do not need.
    pub(super) fn shrink(&mut self, hasher: &RandomState) {
        if self.slots_for(self.len) < self.slots.len() {
            self.rebuild(self.slots_for(self.len), hasher);
        }
    }
}
