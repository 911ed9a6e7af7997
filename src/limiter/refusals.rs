//! The keys that a limiter has lately refused, or left no room for.
//!
//! A group that spans stores asks such a limit first and alone, so that a client at its own limit
//! does not hold a shared one's room with each retry. A wrong guess only changes the order of asking.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use foldhash::quality::RandomState;

use crate::{Decision, Key};

/// Each key has one cell, which a later key may take over.
const CELLS: usize = 4_096;

#[derive(Default)]
pub(super) struct RecentRefusals {
    /// Fingerprints of keys, or 0. Most limiters never need them.
    cells: OnceLock<Box<[AtomicU32]>>,
    hasher: RandomState,
}

impl RecentRefusals {
    pub(super) fn contains(&self, key: Key) -> bool {
        self.cell_holding(key).is_some()
    }

    #[inline]
    fn cell_holding(&self, key: Key) -> Option<&AtomicU32> {
        let (cells, (at, fingerprint)) = (self.cells.get()?, self.locate(key));
        Some(&cells[at]).filter(|cell| cell.load(Relaxed) == fingerprint)
    }

    /// A key stays marked until half of its limit is free, because a key at its limit gets single
    /// units back, and uses them at once.
    #[inline]
    pub(super) fn note(&self, key: Key, cost: u64, decision: &Decision) {
        if !decision.is_allowed() || decision.remaining() < cost {
            let cells = self.cells.get_or_init(|| (0..CELLS).map(|_| 0.into()).collect());
            let (at, fingerprint) = self.locate(key);
            cells[at].store(fingerprint, Relaxed);
        } else if decision.remaining() >= decision.limit() / 2
            && let Some(cell) = self.cell_holding(key)
        {
            cell.store(0, Relaxed);
        }
    }

    fn locate(&self, key: Key) -> (usize, u32) {
        let hash = self.hasher.hash_one(key);
        (hash as usize % CELLS, (hash >> 32) as u32 | 1)
    }
}
