//! Changes the values of several keys in one atomic step.

use std::hash::BuildHasher;

use super::{Expiring, Table};
use crate::few::Few;
use crate::quota::{Nanos, Window};
use crate::store::id::LocalId;

/// A key of the group, and its value while that is out of the table.
pub(in crate::store) struct GroupKey<'a, V> {
    pub(in crate::store) value: V,
    id: LocalId,
    windows: &'a [Window],
    hash: u64,
    /// Which of the group's locks guards it.
    lock: usize,
    /// Its index in its shard and its heap size, unless it is a new key.
    held: Option<(usize, usize)>,
}

impl<V: Expiring> Table<V> {
    /// Runs `change` on the values of `keys`, which all differ.
    ///
    /// It cannot stop halfway to evict, so it may pass the cap, and evicts afterwards.
    pub(in crate::store) fn update_all<'a, R>(
        &self,
        keys: impl Iterator<Item = (LocalId, &'a [Window])>,
        reading: Nanos,
        change: impl FnOnce(&mut [GroupKey<'a, V>], Nanos) -> R,
    ) -> R {
        self.sweep_if_due(reading);
        let key = |(id, windows): (LocalId, _)| {
            let hash = self.hasher.hash_one(id.bits);
            GroupKey { value: V::default(), id, windows, hash, lock: 0, held: None }
        };
        let mut group: Few<_> = keys.map(key).collect();

        // Every group locks its shards in rising order, so no two can deadlock.
        let shard_of = |key: &GroupKey<V>| self.shard_index(key.hash as usize);
        let mut locks = Few::default();
        let mut lowest = 0;
        while let Some(index) = group.iter().map(shard_of).filter(|&it| it >= lowest).min() {
            let guarded = group.iter_mut().filter(|key| shard_of(key) == index);
            guarded.for_each(|key| key.lock = locks.len());
            locks.push(self.lock(index));
            lowest = index + 1;
        }
        let now = locks.iter_mut().fold(reading, |now, shard| shard.advance_to(now));

        // Preparing and inserting can move keys, so neither happens while a value is out.
        for GroupKey { id, windows, hash, lock, .. } in group.iter_mut() {
            let shard = &mut locks[*lock];
            shard.advance_to(now);
            if shard.find(*hash, id.bits).is_none() {
                self.prepare_insert(shard, *id, windows);
            }
        }
        for GroupKey { value, id, hash, lock, held, .. } in group.iter_mut() {
            if let Some(at) = locks[*lock].find(*hash, id.bits) {
                std::mem::swap(value, locks[*lock].value(at));
                *held = Some((at, value.heap_bytes()));
            } else {
                *value = self.first_value(&locks[*lock], *id);
            }
        }
        let result = change(&mut group, now);
        for GroupKey { value, lock, held, .. } in group.iter_mut() {
            if let Some((at, bytes)) = *held {
                self.resized(&mut locks[*lock], bytes, value.heap_bytes());
                std::mem::swap(value, locks[*lock].value(at));
            }
        }
        for key in group.iter_mut().filter(|key| key.held.is_none()) {
            if let Some(expiry) = key.value.tidy(now) {
                let value = std::mem::take(&mut key.value);
                self.insert(&mut locks[key.lock], (key.id, key.windows), value, expiry);
            }
        }

        drop(locks);
        self.keep_to_the_cap(now);
        result
    }

    /// [`Self::update_all`] for one key, and a change that must not fail for lack of room.
    #[inline]
    pub(in crate::store) fn update_uncapped<R>(
        &self,
        key: (LocalId, &[Window]),
        reading: Nanos,
        mut change: impl FnMut(&mut V, Nanos) -> R,
    ) -> R {
        let known = self.entry(key.0, reading).update_known_uncapped(&mut change);
        known.inspect(|_| self.keep_to_the_cap(reading)).unwrap_or_else(|| {
            self.update_all([key].into_iter(), reading, |one, now| change(&mut one[0].value, now))
        })
    }
}
