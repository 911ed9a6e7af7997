//! What a response says of a limiter, ready-made and never freed.
//!
//! A request can then carry it to its response with no allocation and no reference count.

use std::sync::{LazyLock, Mutex};

use foldhash::HashMap;
use http::HeaderValue;

use crate::Quota;

/// Past this many different names and quotas in one process, limiters go without.
const MAX_KEPT: usize = 10_000;

pub(crate) struct Description {
    pub(crate) name: Box<str>,
    pub(crate) quota: Quota,
    pub(crate) header_parts: HeaderParts,
}

/// Parts of headers.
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
        let mut kept = KEPT.lock().ok()?;
        // The keys are borrowed for less long here, so that these arguments can be looked up.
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
