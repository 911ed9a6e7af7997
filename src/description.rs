//! Pre-rendered header text for a limiter's name and quota.
//!
//! Each description is leaked, so a request can carry it to its response as a `&'static`, with no
//! allocation and no reference count.

use std::sync::{LazyLock, Mutex};

use foldhash::HashMap;
use http::HeaderValue;

use crate::Quota;
use crate::sync::lock;

/// Bounds the leak. Limiters beyond it render their headers for each response.
const MAX_KEPT: usize = 10_000;

pub(crate) struct Description {
    pub(crate) name: Box<str>,
    pub(crate) quota: Quota,
    pub(crate) header_parts: HeaderParts,
}

pub(crate) struct HeaderParts {
    pub(crate) policy: Option<HeaderValue>,
    /// The quoted name of each window.
    pub(crate) names: Vec<Box<[u8]>>,
}

pub(crate) type Describe = fn(&str, &Quota) -> HeaderParts;

impl Description {
    /// Limiters with the same name and quota share one.
    #[cold]
    pub(crate) fn of(name: &str, quota: &Quota, describe: Describe) -> Option<&'static Self> {
        type Kept = HashMap<(&'static str, &'static Quota), &'static Description>;
        static KEPT: LazyLock<Mutex<Kept>> = LazyLock::new(Mutex::default);
        let mut kept = lock(&KEPT);
        // Shortens the keys' `'static` lifetimes, so that borrowed arguments can be looked up.
        let known: &HashMap<(&str, &Quota), &'static Self> = &kept;
        if let Some(&known) = known.get(&(name, quota)) {
            return Some(known);
        }
        (kept.len() < MAX_KEPT).then(|| {
            let new =
                Self { name: name.into(), quota: *quota, header_parts: describe(name, quota) };
            let new: &'static Self = Box::leak(Box::new(new));
            kept.insert((&new.name, &new.quota), new);
            new
        })
    }
}
