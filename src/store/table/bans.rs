//! The ends of evicted bans, in cells that keys share. No key's end comes out too early.

use super::sketch::places;
use crate::quota::Nanos;

/// Ends are rounded up to about a second, so that any time of a store's clock fits in a cell.
const GRAIN: Nanos = 1 << 30;

pub(super) struct Bans {
    cells: Box<[u32]>,
    /// When the last of them ends.
    pub(super) expiry: Nanos,
}

impl Bans {
    pub(super) fn new(bytes: usize) -> Self {
        Self { cells: vec![0; (bytes / size_of::<u32>()).max(1)].into(), expiry: 0 }
    }

    pub(super) fn heap_bytes(&self) -> usize {
        size_of_val(&*self.cells)
    }

    pub(super) fn add(&mut self, hash: u64, end: Nanos) {
        let end = end.div_ceil(GRAIN).try_into().unwrap_or(u32::MAX);
        self.expiry = self.expiry.max(Nanos::from(end) * GRAIN);
        for at in places(hash, self.cells.len()) {
            self.cells[at] = self.cells[at].max(end);
        }
    }

    pub(super) fn end(&self, hash: u64) -> Nanos {
        let ends = places(hash, self.cells.len()).map(|at| self.cells[at]);
        Nanos::from(ends.into_iter().min().unwrap_or(0)) * GRAIN
    }
}
