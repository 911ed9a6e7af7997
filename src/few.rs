use std::ops::{Deref, DerefMut};

/// A list that usually has one item, and then needs no allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Few<T> {
    One(T),
    /// Never of length 1, so that equal lists compare equal.
    Other(Vec<T>),
}

impl<T> Few<T> {
    #[inline]
    pub(crate) fn push(&mut self, item: T) {
        match self {
            Self::Other(items) if items.is_empty() => *self = Self::One(item),
            Self::Other(items) => items.push(item),
            Self::One(_) => {
                let mut items = Vec::with_capacity(4);
                if let Self::One(first) = std::mem::take(self) {
                    items.push(first);
                }
                items.push(item);
                *self = Self::Other(items);
            }
        }
    }
}

impl<T> Default for Few<T> {
    #[inline]
    fn default() -> Self {
        Self::Other(Vec::new())
    }
}

impl<T> FromIterator<T> for Few<T> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut few = Self::default();
        items.into_iter().for_each(|item| few.push(item));
        few
    }
}

impl<T> Deref for Few<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::One(item) => std::slice::from_ref(item),
            Self::Other(items) => items,
        }
    }
}

impl<T> DerefMut for Few<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::One(item) => std::slice::from_mut(item),
            Self::Other(items) => items,
        }
    }
}
