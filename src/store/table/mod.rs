//! A sharded map that keeps to a memory cap and cleans up after itself.

mod shard;
mod value;

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::quality::RandomState;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use self::shard::Shard;
pub(crate) use self::value::Expiring;
use crate::log::NoRoom;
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
/// Shards are also swept when room runs short. Each then rests this long for every key in it, which
/// keeps a flood at the cap from spending more than a sliver of its time on sweeps.
const SWEEP_PAUSE_PER_KEY: Nanos = 50_000;

pub(crate) struct Table<V: Expiring> {
    shards: Box<[Padded<Lock<Shard<V>>>]>,
    /// Not foldhash's `fast` kind: one seed in a hundred makes that pile up consecutive keys.
    hasher: RandomState,
    max_bytes: usize,
    next_sweep: AtomicU64,
    next_to_sweep: AtomicUsize,
    bytes: Padded<AtomicUsize>,
    full_warning: Throttle,
}

/// Held for nanoseconds, and yields to the scheduler when it is taken. A lock that can put threads
/// to sleep needs a second atomic write to unlock, and was a third slower on a contended key.
type Lock<T> = SpinMutex<T, spin::Yield>;

/// Keeps what threads write to off each other's cache lines.
#[repr(align(64))]
struct Padded<T>(T);

impl<V: Expiring> Table<V> {
    pub(crate) fn new(max_bytes: usize) -> Self {
        let shards = (max_bytes / BYTES_PER_SHARD).clamp(1, MAX_SHARDS).next_power_of_two();
        Self {
            shards: (0..shards).map(|_| Padded(Lock::new(Shard::new()))).collect(),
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

    /// Locks the place of a key, whether or not it is known.
    #[inline(always)]
    pub(crate) fn entry(&self, id: u128, reading: Nanos) -> Entry<'_, V> {
        if reading >= self.next_sweep.load(Relaxed) {
            self.sweep(reading);
        }
        let hash = self.hasher.hash_one(id);
        // The shard's own table uses the highest bits.
        let mut shard = self.lock(hash as usize);
        let (now, at) = (shard.advance_to(reading), shard.find(hash, id));
        Entry { table: self, shard, id, at, now }
    }

    #[inline]
    fn lock(&self, index: usize) -> SpinMutexGuard<'_, Shard<V>> {
        let shard = &self.shards[index & (self.shards.len() - 1)];
        shard.0.lock()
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
            self.account(shard, |shard| shard.sweep(SWEEP_PAUSE_PER_KEY, &self.hasher));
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
            self.sweep_next(now, 0);
        }
    }

    fn sweep_next(&self, now: Nanos, pause_per_key: Nanos) {
        let mut shard = self.lock(self.next_to_sweep.fetch_add(1, Relaxed));
        shard.advance_to(now);
        self.account(&mut shard, |shard| shard.sweep(pause_per_key, &self.hasher));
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

    #[cold]
    fn full(&self, now: Nanos) -> Error {
        self.sweep_next(now, SWEEP_PAUSE_PER_KEY);
        if self.full_warning.is_due() {
            tracing::warn!(
                max_bytes = self.max_bytes,
                "the rate limiter's memory is full, so it cannot take new keys; raise `max_bytes`",
            );
        }
        Error::new(ErrorKind::StoreFull, "the rate limiter's memory is full (`max_bytes`)")
    }
}

/// A key's place in a [`Table`], locked.
pub(crate) struct Entry<'a, V: Expiring> {
    table: &'a Table<V>,
    shard: SpinMutexGuard<'a, Shard<V>>,
    id: u128,
    at: Option<usize>,
    /// The time to judge at.
    pub(crate) now: Nanos,
}

impl<V: Expiring> Entry<'_, V> {
    /// A known key's value, for changes that neither allocate nor free.
    #[inline]
    pub(crate) fn known(&mut self) -> Option<&mut V> {
        self.at.map(|at| self.shard.value(at))
    }

    /// Runs `change` on the key's value. An unknown key starts empty.
    #[inline]
    pub(crate) fn update<R>(
        mut self,
        change: impl Fn(&mut V, Nanos) -> Result<R, NoRoom>,
    ) -> Result<R, Error> {
        let result = match self.at {
            Some(at) => self.resize(at, change),
            None => self.table.insert(&mut self.shard, self.id, self.now, change),
        };
        drop(self.shard);
        result.map_err(|NoRoom| self.table.full(self.now))
    }

    /// Like [`Self::update`] for calls that add nothing, and so leave an unknown key unknown.
    pub(crate) fn visit<R>(mut self, visit: impl FnOnce(&mut V, Nanos) -> R) -> R {
        let Some(at) = self.at else { return visit(&mut V::default(), self.now) };
        let (result, expiry) = self.resize(at, |value, now| (visit(value, now), value.tidy(now)));
        self.shard.expect_expiry(expiry.unwrap_or(self.now));
        result
    }

    /// Runs a change that may allocate or free, and accounts for that.
    #[inline]
    fn resize<R>(&mut self, at: usize, change: impl FnOnce(&mut V, Nanos) -> R) -> R {
        let value = self.shard.value(at);
        let (before, result) = (value.heap_bytes(), change(value, self.now));
        let after = value.heap_bytes();
        if after != before {
            let resize =
                |shard: &mut Shard<V>| shard.value_bytes = shard.value_bytes + after - before;
            self.table.account(&mut self.shard, resize);
        }
        result
    }
}

impl<V: Expiring> Drop for Table<V> {
    fn drop(&mut self) {
        for index in 0..self.shards.len() {
            self.account(&mut self.lock(index), |shard| *shard = Shard::new());
        }
    }
}
