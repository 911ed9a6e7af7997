//! Decides when a table has left so much free memory with the allocator that it asks for a release.
//!
//! A release costs the whole process some time, so a table that stays small or steady asks for none.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::heap;

/// Less than this is not worth a release.
const MIN_BYTES: usize = 16 << 20;
/// Releases go on until the table is this small a part of its largest size. A flood's last few keys
/// are scattered over the heap, and each keeps a whole page.
const LAST_PART: usize = 1_024;

#[derive(Default)]
pub(super) struct Slack {
    largest_ever: AtomicUsize,
    largest_since_release: AtomicUsize,
    evicted_since_release: AtomicUsize,
}

impl Slack {
    /// Takes note of the table's size around a sweep, and asks for a release each time it has halved.
    pub(super) fn swept(&self, before: usize, after: usize) {
        let [ever, lately] = [&self.largest_ever, &self.largest_since_release]
            .map(|largest| largest.fetch_max(before, Relaxed).max(before));
        if ever >= MIN_BYTES && lately > ever / LAST_PART && after <= lately / 2 {
            self.largest_since_release.store(after, Relaxed);
            heap::release_free_pages();
        }
    }

    /// Takes note of what an eviction has freed. Each thread allocates from a heap of its own, so the
    /// keys that come next may not be able to use that.
    pub(super) fn evicted(&self, bytes: usize) {
        if self.evicted_since_release.fetch_add(bytes, Relaxed) + bytes >= MIN_BYTES {
            self.evicted_since_release.store(0, Relaxed);
            heap::release_free_pages();
        }
    }
}
