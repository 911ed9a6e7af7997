//! A sharded map that keeps to a memory cap and cleans up after itself.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::fast::RandomState;

use super::shard::Shard;
use crate::quota::Nanos;
use crate::telemetry::{self, Throttle};
use crate::{Error, ErrorKind};

/// Enough that threads rarely meet, and that a sweep of one is short at ten million keys.
const MAX_SHARDS: usize = 256;
/// A small cap gets fewer shards, so that their own size stays a small part of it.
const BYTES_PER_SHARD: usize = 16 << 10;
/// Calls take turns to sweep, at a pace that visits every shard in this time.
const SWEEP_ROUND: Nanos = 30_000_000_000;
/// After a lull, one call catches up on at most this fraction of a round.
const SWEEP_CATCH_UP: usize = 8;
/// A full shard is swept before it grows, but a flood must not pay for that on every request.
const SWEEP_PAUSE: Nanos = 100_000_000;

/// What a [`Table`] holds for each key.
pub(crate) trait Tenant: Default {
    fn heap_bytes(&self) -> usize;

    /// Drops what has expired. Returns when more will, or `None` if nothing is left to keep.
    fn tidy(&mut self, now: Nanos) -> Option<Nanos>;
}

/// The cap does not allow an allocation.
pub(crate) struct NoRoom;

pub(crate) struct Table<V: Tenant> {
    shards: Box<[Padded<Mutex<Shard<V>>>]>,
    hasher: RandomState,
    max_bytes: usize,
    next_sweep: AtomicU64,
    next_to_sweep: AtomicUsize,
    bytes: Padded<AtomicUsize>,
    full_warning: Throttle,
}

/// Keeps what threads write to off each other's cache lines.
#[repr(align(64))]
struct Padded<T>(T);

impl<V: Tenant> Table<V> {
    pub(crate) fn new(max_bytes: usize) -> Self {
        let shards = (max_bytes / BYTES_PER_SHARD).clamp(1, MAX_SHARDS).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| Padded(Mutex::new(Shard::new()))).collect(),
            hasher: RandomState::default(),
            max_bytes,
            next_sweep: AtomicU64::new(0),
            next_to_sweep: AtomicUsize::new(0),
            bytes: Padded(AtomicUsize::new(0)),
            full_warning: Throttle::default(),
        }
    }

    pub(crate) fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes.0.load(Relaxed)
    }

    pub(crate) fn len(&self) -> usize {
        (0..self.shards.len()).map(|index| self.lock(index).len()).sum()
    }

    /// Whether a known key may grow by `bytes`. It may pass the cap by a fifth, so that a flood of
    /// new keys does not stop the clients that were there first.
    pub(crate) fn may_grow(&self, bytes: usize) -> bool {
        self.bytes().saturating_add(bytes) <= self.max_bytes.saturating_add(self.max_bytes / 5)
    }

    /// Runs `change` on a key's value with the time to judge at. An unknown key starts empty.
    #[inline]
    pub(crate) fn update<R>(
        &self,
        id: u128,
        reading: Nanos,
        change: impl Fn(&mut V, Nanos) -> Result<R, NoRoom>,
    ) -> Result<R, Error> {
        let (mut shard, hash, now) = self.enter(id, reading);
        let result = match shard.find(hash, id) {
            Some(value) => {
                let before = value.heap_bytes();
                let result = change(value, now);
                let after = value.heap_bytes();
                self.value_resized(&mut shard, before, after);
                result
            }
            None => self.insert(&mut shard, id, now, change),
        };
        drop(shard);
        result.map_err(|NoRoom| self.full())
    }

    /// Like [`Self::update`] for calls that add nothing, and so leave an unknown key unknown.
    pub(crate) fn visit<R>(
        &self,
        id: u128,
        reading: Nanos,
        visit: impl FnOnce(&mut V, Nanos) -> R,
    ) -> R {
        let (mut shard, hash, now) = self.enter(id, reading);
        let Some(value) = shard.find(hash, id) else {
            return visit(&mut V::default(), now);
        };
        let before = value.heap_bytes();
        let result = visit(value, now);
        let is_spent = value.tidy(now).is_none_or(|expiry| expiry <= now + 1);
        let after = value.heap_bytes();
        self.value_resized(&mut shard, before, after);
        if is_spent {
            shard.expect_expiry();
        }
        result
    }

    #[inline]
    fn enter(&self, id: u128, reading: Nanos) -> (MutexGuard<'_, Shard<V>>, u64, Nanos) {
        if reading >= self.next_sweep.load(Relaxed) {
            self.sweep(reading);
        }
        let hash = self.hasher.hash_one(id);
        // The shard's own table uses the lowest bits and the highest.
        let mut shard = self.lock((hash >> 32) as usize);
        let now = shard.advance_to(reading);
        (shard, hash, now)
    }

    #[inline]
    fn lock(&self, index: usize) -> MutexGuard<'_, Shard<V>> {
        let shard = &self.shards[index & (self.shards.len() - 1)];
        shard.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(never)]
    fn insert<R>(
        &self,
        shard: &mut Shard<V>,
        id: u128,
        now: Nanos,
        change: impl Fn(&mut V, Nanos) -> Result<R, NoRoom>,
    ) -> Result<R, NoRoom> {
        let fits = |bytes| bytes == 0 || self.bytes().saturating_add(bytes) <= self.max_bytes;
        if shard.growth() > 0 || !fits(1) {
            self.account(shard, |shard| shard.sweep(SWEEP_PAUSE, &self.hasher));
        }
        let mut value = V::default();
        let result = change(&mut value, now)?;
        if let Some(expiry) = value.tidy(now) {
            if !fits(shard.growth() + value.heap_bytes()) {
                return Err(NoRoom);
            }
            self.account(shard, |shard| shard.insert(id, value, expiry, &self.hasher));
        }
        Ok(result)
    }

    /// Sweeps the shards whose turn has come. Time says how many, so a few calls clean up
    /// after many.
    #[cold]
    fn sweep(&self, now: Nanos) {
        let turn = SWEEP_ROUND / self.shards.len() as Nanos;
        let claimed = self.next_sweep.load(Relaxed);
        let first = claimed.max(now.saturating_sub(SWEEP_ROUND)) / turn;
        let most = self.shards.len().div_ceil(SWEEP_CATCH_UP) as u64;
        let end = (now / turn + 1).clamp(first, first + most);
        if self.next_sweep.compare_exchange(claimed, end * turn, Relaxed, Relaxed).is_err() {
            return;
        }
        for _ in first..end {
            let mut shard = self.lock(self.next_to_sweep.fetch_add(1, Relaxed));
            shard.advance_to(now);
            self.account(&mut shard, |shard| shard.sweep(0, &self.hasher));
        }
    }

    fn account(&self, shard: &mut Shard<V>, change: impl FnOnce(&mut Shard<V>)) {
        let (keys, bytes) = (shard.len(), shard.bytes());
        change(shard);
        if shard.len() != keys {
            telemetry::keys_changed(shard.len() as isize - keys as isize);
        }
        if shard.bytes() != bytes {
            // A shrinking wraps round to a subtraction.
            let change = shard.bytes().wrapping_sub(bytes);
            self.bytes.0.fetch_add(change, Relaxed);
            telemetry::bytes_changed(change as isize);
        }
    }

    #[inline]
    fn value_resized(&self, shard: &mut Shard<V>, before: usize, after: usize) {
        if before != after {
            self.account(shard, |shard| shard.value_bytes = shard.value_bytes + after - before);
        }
    }

    #[cold]
    fn full(&self) -> Error {
        if self.full_warning.is_due() {
            tracing::warn!(
                max_bytes = self.max_bytes,
                "the rate limiter's memory is full, so it cannot take new keys; raise `max_bytes`",
            );
        }
        Error::new(ErrorKind::StoreFull, "the rate limiter's memory is full (`max_bytes`)")
    }
}

impl<V: Tenant> Drop for Table<V> {
    fn drop(&mut self) {
        for index in 0..self.shards.len() {
            self.account(&mut self.lock(index), |shard| *shard = Shard::new());
        }
    }
}
