//! The stocks of all keys that have been asked about lately.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use tokio::sync::Notify;

use super::stock::{CachedAnswer, Fetch, Stock};
use crate::quota::Nanos;
use crate::store::id::LocalId;
use crate::store::table::{Guard, Lock, Padded};

const SHARDS: usize = 128;
/// Further keys are checked on Redis until some of these have been idle for long enough.
const MAX_KEYS: usize = 131_072;

pub(super) struct Stocks {
    shards: Box<[Padded<Lock<Shard>>]>,
    hasher: RandomState,
    /// Told when a shard gets its first key.
    pub(super) in_use: Notify,
}

#[derive(Default)]
pub(super) struct Shard {
    stocks: HashMap<u128, Stock>,
    /// When each key's units must be returned. These are few, so they can be gone through often.
    deadlines: HashMap<u128, Nanos>,
}

impl Stocks {
    pub(super) fn new() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Padded(Lock::default())).collect(),
            hasher: RandomState::default(),
            in_use: Notify::new(),
        }
    }

    #[inline]
    pub(super) fn shard(&self, id: LocalId) -> Guard<'_, Shard> {
        self.shards[self.hasher.hash_one(id.bits) as usize % SHARDS].0.lock()
    }

    /// Locks each in turn.
    pub(super) fn shards(&self) -> impl Iterator<Item = Guard<'_, Shard>> {
        self.shards.iter().map(|shard| shard.0.lock())
    }
}

impl Shard {
    pub(super) fn is_empty(&self) -> bool {
        self.stocks.is_empty()
    }

    #[inline]
    pub(super) fn get(&mut self, id: LocalId) -> Option<&mut Stock> {
        self.stocks.get_mut(&id.bits)
    }

    /// Starts to follow a key, if there is room.
    pub(super) fn add(&mut self, id: LocalId, now: Nanos) {
        if self.stocks.len() < MAX_KEYS / SHARDS {
            self.stocks.insert(id.bits, Stock { last_asked: now, ..Stock::default() });
        }
    }

    pub(super) fn return_at(&mut self, id: LocalId, deadline: Nanos) {
        self.deadlines.insert(id.bits, deadline);
    }

    /// Takes out the units whose time is up.
    pub(super) fn take_due(&mut self, now: Nanos) -> impl Iterator<Item = Box<CachedAnswer>> {
        let due = self.deadlines.extract_if(move |_, deadline| *deadline <= now);
        let stocks = &mut self.stocks;
        due.filter_map(move |(id, _)| stocks.get_mut(&id)?.cached.take_if(|it| it.until <= now))
    }

    /// Forgets the keys that hold nothing of use, and have not been asked about for `idle`.
    pub(super) fn drop_idle(&mut self, now: Nanos, idle: Nanos) {
        self.stocks.retain(|_, stock| {
            let is_in_use = stock.cached.as_ref().is_some_and(|it| it.taken > 0 || now < it.until);
            is_in_use || stock.fetch != Fetch::None || now < stock.last_asked + idle
        });
        self.stocks.shrink_to(2 * self.stocks.len());
        self.deadlines.shrink_to(2 * self.deadlines.len());
    }
}
