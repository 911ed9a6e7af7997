use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use crate::Key;
use crate::quota::Nanos;

/// A limiter's name.
#[derive(Clone)]
pub(crate) struct Name {
    text: Box<str>,
    /// A keyed hash of the name, which differs in each process.
    mask: u128,
}

impl Name {
    pub(crate) fn new(text: &str) -> Self {
        static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
        let half = |which: u8| u128::from(SECRET.hash_one((which, text)));
        Self { text: text.into(), mask: half(0) << 64 | half(1) }
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }
}

/// Which log a call to a [`Store`](super::Store) is about: a limiter's name and a key.
///
/// The quota is no part of it, so a changed plan keeps its history.
#[derive(Clone, Copy)]
pub struct LogId<'a> {
    pub(crate) name: &'a Name,
    pub(crate) key: Key,
    /// For a reset: how long the limiter's own quota keeps history, and so how long another replica
    /// may remember this key. It is 0 if no replica needs to hear of the reset.
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(crate) retention: Nanos,
}

/// Names a log within this process.
#[derive(Clone, Copy)]
pub(super) struct LocalId {
    pub(super) bits: u128,
    pub(super) limiter: LimiterTag,
}

/// Groups keys by limiter at the memory cap. Two limiters with one tag only share counters.
pub(super) type LimiterTag = [u8; 2];

impl<'a> LogId<'a> {
    /// The limiter's name, in printable ASCII.
    pub fn limiter(&self) -> &'a str {
        self.name.as_str()
    }

    /// 128 bits of a SHA-256 over the key and the name. They are the same in every process and
    /// release, so a shared store can file the log under them.
    pub fn digest(&self) -> u128 {
        let hash =
            Sha256::new().chain_update(self.key.0.to_le_bytes()).chain_update(self.limiter());
        let mut first = [0; 16];
        first.copy_from_slice(&hash.finalize()[..16]);
        u128::from_be_bytes(first)
    }

    /// A cheap replacement for [`Self::digest`], valid in this process only: the key XOR the name's
    /// mask.
    ///
    /// Keys of one limiter never collide. To collide with another limiter's key, a client would
    /// have to guess the difference between two secret masks.
    #[inline]
    pub(super) fn in_process(&self) -> LocalId {
        LocalId {
            bits: self.key.0 ^ self.name.mask,
            limiter: (self.name.mask as u16).to_le_bytes(),
        }
    }
}

impl PartialEq for LogId<'_> {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.key, self.name.mask) == (other.key, other.name.mask)
    }
}

impl std::fmt::Debug for LogId<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LogId").field("limiter", &self.limiter()).finish_non_exhaustive()
    }
}
