use crate::heap::footprint;

/// A ring buffer of up to 65,535 numbers, whose first item is stored inline.
///
/// One item needs no allocation, and most decisions read only the first, so they stay in the
/// table's cache line. It never grows by itself, so that the owner can check the memory cap first.
#[derive(Default)]
pub(super) struct Ring {
    front: u64,
    rest: Box<[u64]>,
    /// Where the second item is in `rest`.
    head: u16,
    len: u16,
    /// Whether the owning page keeps a running total beside each time. The flag is here because it
    /// fits in this struct's padding.
    pub(super) has_totals: bool,
}

impl Ring {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        self.rest.len() + 1
    }

    #[inline]
    pub(super) fn heap_bytes(&self) -> usize {
        footprint(size_of_val(&*self.rest))
    }

    /// Where the item at `index`, which is not the front, is in `rest`.
    #[inline]
    fn position(&self, index: usize) -> usize {
        let position = self.head as usize + index - 1;
        position.checked_sub(self.rest.len()).unwrap_or(position)
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> u64 {
        debug_assert!(index < self.len());
        if index == 0 { self.front } else { self.rest[self.position(index)] }
    }

    #[inline]
    pub(super) fn set(&mut self, index: usize, item: u64) {
        if index == 0 {
            self.front = item;
        } else {
            self.rest[self.position(index)] = item;
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, item: u64) {
        debug_assert!(self.len() < self.capacity());
        self.set(self.len(), item);
        self.len += 1;
    }

    /// Drops the first `count` items, in constant time.
    #[inline(always)]
    pub(super) fn advance(&mut self, count: usize) {
        if count < self.len() {
            self.front = self.get(count);
            self.head = self.position(count + 1) as u16;
        }
        self.len -= count as u16;
    }

    /// Drops up to `most` items below `floor` from the front, but never the last item. Returns
    /// whether the front is now at or above `floor`.
    #[inline(always)]
    pub(super) fn advance_to(&mut self, floor: u64, most: usize) -> bool {
        for _ in 0..most {
            if self.front >= floor || self.len < 2 {
                break;
            }
            let next = usize::from(self.head) + 1;
            self.front = self.rest[next - 1];
            self.head = if next < self.rest.len() { next as u16 } else { 0 };
            self.len -= 1;
        }
        self.len > 0 && self.front >= floor
    }

    /// Truncates, or extends with items that the caller must then set.
    pub(super) fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity());
        self.len = len as u16;
    }

    pub(super) fn resize(&mut self, capacity: usize) {
        let mut rest = Vec::with_capacity(capacity - 1);
        let (wrapped, first) = self.rest.split_at(self.head as usize);
        rest.extend(first.iter().chain(wrapped).take(self.len().saturating_sub(1)));
        rest.resize(capacity - 1, 0);
        (self.rest, self.head) = (rest.into(), 0);
    }

    /// Gives memory back once three quarters of it stand empty.
    pub(super) fn shrink(&mut self) {
        if self.capacity() > 4 * self.len().max(2) {
            self.resize(2 * self.len().max(1));
        }
    }
}
