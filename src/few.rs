use std::ops::{Deref, DerefMut};

/// A list that usually has one item, and then needs no allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Few<T> {
    Empty,
    One(T),
    Several(Vec<T>),
}

impl<T> Few<T> {
    #[inline]
    pub(crate) fn push(&mut self, item: T) {
        self.push_with(|| item);
    }

    /// Constructs the item in place, to avoid copying a large one.
    #[inline(always)]
    pub(crate) fn push_with(&mut self, make: impl FnOnce() -> T) -> &mut T {
        match self {
            // Plain assignment would build the item on the stack first. The old value is `Empty`,
            // so forgetting it leaks nothing.
            Self::Empty => std::mem::forget(std::mem::replace(self, Self::One(make()))),
            Self::Several(items) if items.len() < items.capacity() => items.push(make()),
            _ => self.push_another(make()),
        }
        let last = self.len() - 1;
        &mut self[last]
    }

    /// Allocates up front for several items, so that the first is not moved to the heap later.
    #[inline]
    pub(crate) fn reserve(&mut self, items: usize) {
        if items > 1 && matches!(self, Self::Empty) {
            *self = Self::Several(Vec::with_capacity(items));
        }
    }

    pub(crate) fn drop_last(&mut self) {
        match self {
            Self::Several(items) => drop(items.pop()),
            _ => *self = Self::Empty,
        }
    }

    #[inline(never)]
    fn push_another(&mut self, item: T) {
        let mut items = match std::mem::take(self) {
            Self::Empty => Vec::new(),
            Self::One(first) => {
                let mut items = Vec::with_capacity(4);
                items.push(first);
                items
            }
            Self::Several(items) => items,
        };
        items.push(item);
        *self = Self::Several(items);
    }
}

impl<T> Default for Few<T> {
    #[inline]
    fn default() -> Self {
        Self::Empty
    }
}

impl<T> FromIterator<T> for Few<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut items = items.into_iter();
        let Some(first) = items.next() else { return Self::Empty };
        let Some(second) = items.next() else { return Self::One(first) };
        let mut all = Vec::with_capacity(items.size_hint().0 + 2);
        all.extend([first, second]);
        all.extend(items);
        Self::Several(all)
    }
}

impl<T> Deref for Few<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::Empty => &[],
            Self::One(item) => std::slice::from_ref(item),
            Self::Several(items) => items,
        }
    }
}

impl<T> DerefMut for Few<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Empty => &mut [],
            Self::One(item) => std::slice::from_mut(item),
            Self::Several(items) => items,
        }
    }
}
