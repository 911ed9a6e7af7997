//! A sharded map that keeps to a memory cap and cleans up after itself.
//!
//! At the cap, its lightest keys are evicted to shared counters, from which unknown keys then start.

mod bans;
mod entry;
mod group;
mod overflow;
mod period;
mod shard;
mod short_window;
mod sketch;
mod slack;
mod value;
mod victims;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use foldhash::quality::RandomState;
use spin::mutex::{SpinMutex, SpinMutexGuard};

pub(super) use self::entry::Entry;
use self::shard::Shard;
use self::slack::Slack;
pub(super) use self::value::Expiring;
use crate::quota::Nanos;
use crate::telemetry::{self, Throttle};
use crate::{Error, ErrorKind};

/// Enough that threads rarely contend, and that one is quick to sweep even with ten million keys.
const MAX_SHARDS: usize = 256;
/// A small cap gets fewer shards, so that their own size stays a small part of it.
const BYTES_PER_SHARD: usize = 16 << 10;
/// Calls take turns to sweep, at a pace that visits every shard in this time.
const SWEEP_ROUND: Nanos = 30_000_000_000;
/// After a lull, one call catches up on at most this fraction of a round.
const SWEEP_CATCH_UP: usize = 8;
/// The shared counters come on top of the cap, and take up to this fraction of it.
const OVERFLOW_SHARE: usize = 5;
/// What small tables may spend on empty slots, which make lookups quicker: 1/128 of the cap, up to
/// 4 MiB.
const SPARE_SHARE: usize = 128;
const MAX_SPARE_BYTES: usize = 4 << 20;

pub(super) struct Table<V: Expiring> {
    shards: Box<[Padded<Lock<Shard<V>>>]>,
    /// Not foldhash's `fast` kind: one seed in a hundred makes that pile up consecutive keys.
    hasher: RandomState,
    max_bytes: usize,
    next_sweep: AtomicU64,
    next_to_sweep: AtomicUsize,
    next_to_evict: AtomicUsize,
    /// The memory of keys and values, which stays within `max_bytes`.
    bytes: Padded<AtomicUsize>,
    overflow_bytes: AtomicUsize,
    slack: Slack,
    full_warning: Throttle,
}

/// A spin lock that yields when contended, since it is held for nanoseconds. A sleeping lock needs
/// a second atomic write to unlock, and is a third slower on a contended key.
pub(super) type Lock<T> = SpinMutex<T, spin::Yield>;
pub(super) type Guard<'a, T> = SpinMutexGuard<'a, T, spin::Yield>;

/// Aligns to a cache line, to avoid false sharing.
#[repr(align(64))]
pub(super) struct Padded<T>(pub(super) T);

impl<V: Expiring> Table<V> {
    pub(super) fn new(max_bytes: usize) -> Self {
        let shards = (max_bytes / BYTES_PER_SHARD).clamp(1, MAX_SHARDS).next_power_of_two();
        let spare_bytes = (max_bytes / SPARE_SHARE).min(MAX_SPARE_BYTES) / shards;
        Self {
            shards: (0..shards).map(|_| Padded(Lock::new(Shard::new(spare_bytes)))).collect(),
            hasher: RandomState::default(),
            max_bytes,
            next_sweep: AtomicU64::new(0),
            next_to_sweep: AtomicUsize::new(0),
            next_to_evict: AtomicUsize::new(0),
            bytes: Padded(AtomicUsize::new(0)),
            overflow_bytes: AtomicUsize::new(0),
            slack: Slack::default(),
            full_warning: Throttle::default(),
        }
    }

    pub(super) fn max_bytes(&self) -> usize {
        self.max_bytes
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes.0.load(Relaxed) + self.overflow_bytes.load(Relaxed)
    }

    pub(super) fn len(&self) -> usize {
        (0..self.shards.len()).map(|index| self.lock(index).len()).sum()
    }

    #[inline]
    pub(super) fn may_grow(&self, bytes: usize) -> bool {
        self.bytes.0.load(Relaxed).saturating_add(bytes) <= self.max_bytes
    }

    #[inline]
    fn shard_index(&self, number: usize) -> usize {
        number & (self.shards.len() - 1)
    }

    #[inline]
    fn lock(&self, number: usize) -> Guard<'_, Shard<V>> {
        self.shards[self.shard_index(number)].0.lock()
    }

    #[inline]
    fn is_sweep_due(&self, reading: Nanos) -> bool {
        reading >= self.next_sweep.load(Relaxed)
    }

    #[inline]
    fn sweep_if_due(&self, reading: Nanos) {
        if self.is_sweep_due(reading) {
            self.sweep(reading);
        }
    }

    /// Sweeps the shards that are due. Elapsed time sets how many, so that a few calls can clean up
    /// after a flood.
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
        let before = self.bytes();
        for _ in first..end {
            let mut shard = self.lock(self.next_to_sweep.fetch_add(1, Relaxed));
            shard.advance_to(now);
            self.track_size(&mut shard, |shard| shard.sweep(0, &self.hasher));
        }
        self.slack.swept(before, self.bytes());
    }

    /// Evicts until the table is within the cap again, after a change that ignored it.
    #[inline]
    pub(super) fn keep_to_the_cap(&self, now: Nanos) {
        while !self.may_grow(0) && self.make_room(now).is_ok() {}
    }

    /// Frees some memory in the next shard that can spare any.
    #[cold]
    fn make_room(&self, now: Nanos) -> Result<(), Error> {
        let first = self.next_to_evict.fetch_add(1, Relaxed);
        let mut shards = (0..self.shards.len()).map(|step| first.wrapping_add(step));
        if shards.any(|index| self.make_room_in(index, now)) {
            return Ok(());
        }
        let message = "the rate limiter's memory cap is too small for one key, or for the keys in \
                       flight; raise `max_bytes`";
        Err(Error::new(ErrorKind::StoreFull, message))
    }

    /// Returns whether it has freed anything.
    fn make_room_in(&self, index: usize, now: Nanos) -> bool {
        let mut shard = self.lock(index);
        let (keys, bytes) = (shard.len(), shard.bytes());
        if keys == 0 {
            return false;
        }
        shard.advance_to(now);
        let is_enough = |shard: &Shard<V>| shard.bytes() <= bytes - bytes / 16;
        self.thin_out(&mut shard, is_enough);
        if !is_enough(&shard) {
            self.track_size(&mut shard, |shard| shard.shrink(&self.hasher));
        }
        self.slack.evicted(bytes.saturating_sub(shard.bytes()));
        shard.len() < keys || shard.bytes() < bytes
    }

    /// Drops a shard's expired keys, and evicts live ones unless that `is_enough`.
    fn thin_out(&self, shard: &mut Shard<V>, is_enough: impl Fn(&Shard<V>) -> bool) {
        let max_overflow_bytes = self.max_bytes / OVERFLOW_SHARE / self.shards.len();
        let evicted = self.track_size(shard, |shard| {
            shard.sweep(0, &self.hasher);
            if is_enough(shard) { 0 } else { shard.evict(max_overflow_bytes, &self.hasher) }
        });
        if evicted > 0 {
            self.report_evictions(evicted);
        }
    }

    fn report_evictions(&self, keys: usize) {
        telemetry::keys_evicted(keys);
        if let Some(evicted) = self.full_warning.count(keys as u64) {
            tracing::warn!(
                evicted,
                max_bytes = self.max_bytes,
                "the rate limiter's memory is full, so light keys may be counted too high; \
                 raise `max_bytes`, or `max_local_bytes` on Redis",
            );
        }
    }

    /// Runs `change`, and adds its effect on the shard's size to the table's totals and the metrics.
    fn track_size<R>(&self, shard: &mut Shard<V>, change: impl FnOnce(&mut Shard<V>) -> R) -> R {
        let (keys, bytes, overflow_bytes) = (shard.len(), shard.bytes(), shard.overflow_bytes());
        let result = change(shard);
        if shard.len() != keys {
            telemetry::keys_changed(shard.len() as isize - keys as isize);
        }
        for (total, before, after) in [
            (&self.bytes.0, bytes, shard.bytes()),
            (&self.overflow_bytes, overflow_bytes, shard.overflow_bytes()),
        ] {
            if after != before {
                // If the size shrank, the wrapping addition subtracts.
                total.fetch_add(after.wrapping_sub(before), Relaxed);
                telemetry::bytes_changed(after.wrapping_sub(before) as isize);
            }
        }
        result
    }
}

impl<V: Expiring> Drop for Table<V> {
    fn drop(&mut self) {
        let before = self.bytes();
        for index in 0..self.shards.len() {
            self.track_size(&mut self.lock(index), |shard| *shard = Shard::new(0));
        }
        self.slack.swept(before, 0);
    }
}
