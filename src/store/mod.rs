//! Where logs are kept, and what it takes to write a store of your own.
//!
//! Most programs need only [`MemoryStore`] or `RedisStore`. A new store implements [`Store`] and
//! proves itself with [`conformance`].

mod clock;
pub mod conformance;
mod extended;
#[cfg(feature = "redis")]
mod fallback;
mod id;
pub(crate) mod memory;
#[cfg(feature = "redis")]
pub(crate) mod redis;
mod table;

use std::any::Any;
use std::fmt;
use std::future::{Future, IntoFuture};
use std::pin::Pin;
use std::sync::Arc;

pub use extended::{Check, Extended};
pub use id::LogId;
pub(crate) use id::Name;

#[cfg(doc)]
use crate::MemoryStore;
pub use crate::decision::Tally;
pub use crate::quota::Window;
use crate::{Decision, Error, Quota, Usage};

/// Keeps a log of admissions for each limiter and key, and applies the rule to it.
///
/// The store owns time. An entry at time `t` counts in a window while `now - t < length`, and a
/// request is admitted when `counted + cost <= limit` in every window and no limit is 0.
///
/// This store wraps another to count the checks:
///
/// ```
/// use std::sync::atomic::{AtomicU64, Ordering};
/// use tower_sliding_window::store::{LogId, Receipt, Reply};
/// use tower_sliding_window::{Decision, Limiter, MemoryStore, Quota, Store, Usage};
///
/// #[derive(Default)]
/// struct Counting(MemoryStore, AtomicU64);
///
/// impl Store for Counting {
///     fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
///         self.1.fetch_add(1, Ordering::Relaxed);
///         self.0.check(log, quota, cost)
///     }
///     fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
///         self.0.refund(log, receipt, cost)
///     }
///     fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
///         self.0.usage(log, quota)
///     }
///     fn reset(&self, log: LogId<'_>) -> Reply<()> {
///         self.0.reset(log)
///     }
/// }
///
/// let limiter = Limiter::with_store("api", Quota::per_minute(100), Counting::default());
/// ```
pub trait Store: Any + Send + Sync {
    /// Decides and, if the request is admitted, records it, in one atomic step.
    ///
    /// Any check, admitted or not, keeps the log's entries for as long as its quota counts them.
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)>;

    /// Takes back the admission that `receipt` came with, unless it has expired or the log was
    /// reset since. Unless the store is [`Extended`], each receipt comes at most once, with its
    /// whole cost.
    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()>;

    /// Counts what each window holds, and changes nothing.
    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage>;

    /// Empties the log, and lifts its ban.
    fn reset(&self, log: LogId<'_>) -> Reply<()>;

    /// The store's other abilities, if it has them. A store that wraps another can pass on that
    /// one's, if it need not see those calls.
    ///
    /// Without them, a group is charged limit by limit and taken back if one refuses. Estimates,
    /// bans and quotas in flight fail with [`ErrorKind::Config`](crate::ErrorKind::Config).
    fn extended(&self) -> Option<&dyn Extended> {
        None
    }
}

/// Lets a program pick its store at run time, as an `Arc<dyn Store>`.
impl<S: Store + ?Sized> Store for Arc<S> {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        S::check(self, log, quota, cost)
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        S::refund(self, log, receipt, cost)
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        S::usage(self, log, quota)
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        S::reset(self, log)
    }

    fn extended(&self) -> Option<&dyn Extended> {
        S::extended(self)
    }
}

/// Guards a store's setters. Each builds a new store, which would silently part from the clones that
/// hold `shared`.
#[track_caller]
fn assert_no_clones<T>(shared: &Arc<T>, constructor: &str) {
    assert!(
        Arc::strong_count(shared) == 1,
        "this store has been cloned, and a setting would part it from its clones; make settings \
         before `clone`, or call `{constructor}` again for a separate store"
    );
}

/// Whatever a store needs to find an admission again. Only the store that made it reads it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt(pub [u64; 4]);

/// A store's answer. Either kind can be awaited.
#[must_use]
pub enum Reply<T> {
    /// Known at once, which spares the layer a box and a clone of the inner service.
    Ready(Result<T, Error>),
    /// Known when the future completes.
    Later(Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>),
}

impl<T> Reply<T> {
    /// Boxes a future as [`Reply::Later`].
    pub fn later(answer: impl Future<Output = Result<T, Error>> + Send + 'static) -> Self {
        Self::Later(Box::pin(answer))
    }

    /// Like awaiting it, but without boxing an answer that is ready.
    #[inline]
    pub(crate) async fn answer(self) -> Result<T, Error> {
        match self {
            Self::Ready(answer) => answer,
            Self::Later(answer) => answer.await,
        }
    }

    #[inline]
    pub(crate) fn and_then<U>(
        self,
        next: impl FnOnce(T) -> Result<U, Error> + Send + 'static,
    ) -> Reply<U>
    where
        T: 'static,
    {
        match self {
            Self::Ready(answer) => Reply::Ready(answer.and_then(next)),
            Self::Later(answer) => Reply::later(async { answer.await.and_then(next) }),
        }
    }
}

impl<T: Send + 'static> IntoFuture for Reply<T> {
    type Output = Result<T, Error>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<T, Error>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        match self {
            Self::Ready(answer) => Box::pin(std::future::ready(answer)),
            Self::Later(answer) => answer,
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ready(answer) => f.debug_tuple("Ready").field(answer).finish(),
            Self::Later(_) => f.write_str("Later(..)"),
        }
    }
}
