//! Reads and changes one key's value, within the table's cap.

use std::hash::BuildHasher;

use super::shard::Shard;
use super::victims::EvictionTag;
use super::{Expiring, Guard, Table};
use crate::Error;
use crate::log::{EvictedBound, NoRoom};
use crate::quota::{Nanos, Window};
use crate::store::id::LocalId;

/// A shard is swept before it grows, but at most once in 50 µs × its keys. That keeps sweeps to a
/// small share of a flood's time.
const SWEEP_PAUSE_PER_KEY: Nanos = 50_000;

impl<V: Expiring> Table<V> {
    /// Locks a key's shard, and looks the key up.
    #[inline(always)]
    pub(in crate::store) fn entry(&self, id: LocalId, reading: Nanos) -> Entry<'_, V> {
        self.sweep_if_due(reading);
        let hash = self.hasher.hash_one(id.bits);
        // The shard's own table uses the highest bits.
        self.entry_in(self.lock(hash as usize), (id, hash), reading)
    }

    /// [`Self::entry`] for a caller that may hold other locks. `None` if it would have to wait or
    /// to sweep.
    #[inline(always)]
    pub(in crate::store) fn try_entry(&self, id: LocalId, reading: Nanos) -> Option<Entry<'_, V>> {
        let hash = self.hasher.hash_one(id.bits);
        let shard = self.shards[self.shard_index(hash as usize)].0.try_lock()?;
        (!self.is_sweep_due(reading)).then(|| self.entry_in(shard, (id, hash), reading))
    }

    #[inline(always)]
    fn entry_in<'a>(
        &'a self,
        mut shard: Guard<'a, Shard<V>>,
        (id, hash): (LocalId, u64),
        reading: Nanos,
    ) -> Entry<'a, V> {
        let (now, at) = (shard.advance_to(reading), shard.find(hash, id.bits));
        Entry { table: self, shard, id, at, now }
    }

    /// What the shared counters hold for this key.
    fn evicted_bound(&self, shard: &Shard<V>, id: LocalId) -> Option<EvictedBound> {
        shard.evicted_bound(id.limiter, self.hasher.hash_one(id.bits))
    }

    /// The value that an unknown key starts from.
    pub(super) fn first_value(&self, shard: &Shard<V>, id: LocalId) -> V {
        let mut value = V::default();
        if let Some(evicted_bound) = self.evicted_bound(shard, id) {
            value.inherit(evicted_bound);
        }
        value
    }

    /// Gets a shard ready to take one more key. This may move or evict its other keys.
    pub(super) fn prepare_insert(&self, shard: &mut Shard<V>, id: LocalId, windows: &[Window]) {
        if shard.growth() > 0 {
            self.track_size(shard, |shard| shard.sweep(SWEEP_PAUSE_PER_KEY, &self.hasher));
        }
        // At the cap, a full shard empties slots of its own, which takes no allocation. Without the
        // margin, it would grow into the room that each eviction leaves, only to shrink at the next.
        let margin = if shard.overflow_bytes() > 0 { self.max_bytes / 16 } else { 0 };
        if shard.growth() > 0 && shard.len() > 0 && !self.may_grow(shard.growth() + margin) {
            let keys = shard.len();
            self.thin_out(shard, |shard| shard.len() < keys - keys / 16);
        }
        if shard.overflow_bytes() > 0 {
            self.track_size(shard, |shard| shard.track_windows(id.limiter, windows));
        }
    }

    pub(super) fn insert(
        &self,
        shard: &mut Shard<V>,
        (id, windows): (LocalId, &[Window]),
        value: V,
        expiry: Nanos,
    ) {
        let limit_log2 =
            windows.last().and_then(|longest| longest.limit.checked_ilog2()).unwrap_or(0) as u8;
        let key = (id.bits, EvictionTag { limiter: id.limiter, limit_log2 });
        self.track_size(shard, |shard| shard.insert(key, value, expiry, &self.hasher));
    }

    /// Accounts for a value whose own allocations have changed.
    #[inline]
    pub(super) fn resized(&self, shard: &mut Shard<V>, before: usize, after: usize) {
        if after != before {
            self.track_size(shard, |shard| shard.value_bytes = shard.value_bytes + after - before);
        }
    }
}

/// A key's place in a [`Table`], locked.
pub(in crate::store) struct Entry<'a, V: Expiring> {
    table: &'a Table<V>,
    shard: Guard<'a, Shard<V>>,
    id: LocalId,
    at: Option<usize>,
    /// The time to judge at.
    pub(in crate::store) now: Nanos,
}

impl<V: Expiring> Entry<'_, V> {
    /// A known key's value, for changes that neither allocate nor free.
    #[inline]
    pub(in crate::store) fn known(&mut self) -> Option<&mut V> {
        self.at.map(|at| self.shard.value(at))
    }

    /// Runs `change` on a known key's value. It may allocate freely, so [`Table::keep_to_the_cap`]
    /// must follow once no lock is held.
    #[inline]
    pub(in crate::store) fn update_known_uncapped<R>(
        &mut self,
        change: impl FnOnce(&mut V, Nanos) -> R,
    ) -> Option<R> {
        Some(self.resize(self.at?, change))
    }

    /// Runs `change` on the key's value. If it fails for lack of room, other keys are evicted and
    /// it runs again, so it must record nothing before it fails.
    #[inline]
    pub(in crate::store) fn update<R>(
        mut self,
        windows: &[Window],
        change: impl Fn(&mut V, Nanos) -> Result<R, NoRoom>,
    ) -> Result<R, Error> {
        loop {
            let result = match self.at {
                Some(at) => self.resize(at, &change),
                None => self.insert(windows, &change),
            };
            if let Ok(result) = result {
                self.keep_to_the_cap();
                return Ok(result);
            }
            // One lock at a time, so that two threads that make room cannot deadlock.
            let Self { table, shard, id, now, .. } = self;
            drop(shard);
            table.make_room(now)?;
            self = table.entry(id, now);
        }
    }

    /// Like [`Self::update`] for calls that add nothing. An unknown key is not inserted.
    pub(in crate::store) fn visit<R>(mut self, visit: impl FnOnce(&mut V, Nanos) -> R) -> R {
        let Some(at) = self.at else {
            return visit(&mut self.table.first_value(&self.shard, self.id), self.now);
        };
        let (result, expiry) = self.resize(at, |value, now| (visit(value, now), value.tidy(now)));
        self.shard.expect_expiry(expiry.unwrap_or(self.now));
        self.keep_to_the_cap();
        result
    }

    /// Empties the key's value with `reset`, which is told what the shared counters hold for it.
    pub(in crate::store) fn reset(
        self,
        reset: impl Fn(&mut V, Option<&EvictedBound>, Nanos),
    ) -> Result<(), Error> {
        let evicted_bound = self.table.evicted_bound(&self.shard, self.id);
        if evicted_bound.is_none() {
            self.visit(|value, now| reset(value, None, now));
            return Ok(());
        }
        self.update(&[], |value, now| {
            reset(value, evicted_bound.as_ref(), now);
            Ok(())
        })
    }

    /// A reset, a ban or a change of quota allocates without checking the cap, so evict afterwards.
    #[inline]
    fn keep_to_the_cap(self) {
        drop(self.shard);
        self.table.keep_to_the_cap(self.now);
    }

    #[inline(never)]
    fn insert<R>(
        &mut self,
        windows: &[Window],
        change: impl Fn(&mut V, Nanos) -> Result<R, NoRoom>,
    ) -> Result<R, NoRoom> {
        let (table, id) = (self.table, self.id);
        table.prepare_insert(&mut self.shard, id, windows);
        let mut value = table.first_value(&self.shard, id);
        let result = change(&mut value, self.now)?;
        if let Some(expiry) = value.tidy(self.now) {
            if !table.may_grow(self.shard.growth() + value.heap_bytes()) {
                return Err(NoRoom);
            }
            table.insert(&mut self.shard, (id, windows), value, expiry);
        }
        Ok(result)
    }

    /// Runs a change that may allocate or free, and accounts for that.
    #[inline]
    fn resize<R>(&mut self, at: usize, change: impl FnOnce(&mut V, Nanos) -> R) -> R {
        let value = self.shard.value(at);
        let (before, result) = (value.heap_bytes(), change(value, self.now));
        let after = value.heap_bytes();
        self.table.resized(&mut self.shard, before, after);
        result
    }
}
