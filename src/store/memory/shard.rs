//! The keys behind one lock.

use std::hash::BuildHasher;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::table::Tenant;
use crate::quota::Nanos;

/// Values lie packed in a `Vec` that grows by an eighth, and the hash table holds only their
/// positions. A table of whole slots would stand up to half empty, at 64 bytes a hole.
pub(super) struct Shard<V> {
    index: HashTable<u32>,
    slots: Vec<Slot<V>>,
    /// The latest time that anything here was judged at.
    latest: Nanos,
    /// No sweep before this time can free anything.
    next_expiry: Nanos,
    last_sweep: Nanos,
    /// The sum of the values' own allocations.
    pub(super) value_bytes: usize,
}

/// Aligned so that a log and its key are fetched together.
#[repr(align(64))]
struct Slot<V> {
    id: u128,
    value: V,
}

impl<V: Tenant> Shard<V> {
    pub(super) fn new() -> Self {
        Self {
            index: HashTable::new(),
            slots: Vec::new(),
            latest: 0,
            next_expiry: Nanos::MAX,
            last_sweep: 0,
            value_bytes: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.slots.len()
    }

    pub(super) fn bytes(&self) -> usize {
        let slots = self.slots.capacity() * size_of::<Slot<V>>();
        slots + self.index.allocation_size() + self.value_bytes
    }

    /// The time to judge at. Clocks are read before the lock is taken, so a reading can be older
    /// than one that has already expired entries; recording at it could admit too much.
    #[inline]
    pub(super) fn advance_to(&mut self, reading: Nanos) -> Nanos {
        self.latest = self.latest.max(reading);
        self.latest
    }

    #[inline]
    pub(super) fn find(&mut self, hash: u64, id: u128) -> Option<&mut V> {
        let at = *self.index.find(hash, |&at| self.slots[at as usize].id == id)?;
        Some(&mut self.slots[at as usize].value)
    }

    /// The bytes that the shard must grow by to take one more key.
    pub(super) fn growth(&self) -> usize {
        let slots = if self.len() == self.slots.capacity() { self.spare() } else { 0 };
        let index_is_full = self.len() == self.index.capacity();
        let index = if index_is_full { self.index.allocation_size() } else { 0 };
        slots * size_of::<Slot<V>>() + index
    }

    fn spare(&self) -> usize {
        self.len() / 8 + 1
    }

    pub(super) fn insert(&mut self, id: u128, value: V, expiry: Nanos, hasher: &RandomState) {
        if self.len() == self.slots.capacity() {
            self.slots.reserve_exact(self.spare());
        }
        self.next_expiry = self.next_expiry.min(expiry);
        self.value_bytes += value.heap_bytes();
        self.slots.push(Slot { id, value });
        self.add_to_index(self.len() - 1, hasher);
    }

    fn add_to_index(&mut self, at: usize, hasher: &RandomState) {
        let hash = |&at: &u32| hasher.hash_one(self.slots[at as usize].id);
        self.index.insert_unique(hash(&(at as u32)), at as u32, hash);
    }

    /// Has the next sweep look at this shard, because a value has left early.
    pub(super) fn expect_expiry(&mut self) {
        self.next_expiry = self.latest;
    }

    /// Drops idle keys and gives spare memory back, unless that was done within `pause`.
    pub(super) fn sweep(&mut self, pause: Nanos, hasher: &RandomState) {
        let now = self.latest;
        if now < self.next_expiry || now - self.last_sweep < pause {
            return;
        }
        let len_before = self.len();
        (self.last_sweep, self.next_expiry, self.value_bytes) = (now, Nanos::MAX, 0);
        self.slots.retain_mut(|slot| {
            let Some(expiry) = slot.value.tidy(now) else { return false };
            self.next_expiry = self.next_expiry.min(expiry);
            self.value_bytes += slot.value.heap_bytes();
            true
        });
        if self.len() == len_before {
            return;
        }
        self.index.clear();
        if self.len() <= self.slots.capacity() / 2 {
            self.slots.shrink_to_fit();
            self.index = HashTable::with_capacity(self.len());
        }
        (0..self.len()).for_each(|at| self.add_to_index(at, hasher));
    }
}
