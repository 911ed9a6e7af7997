mod charge;
mod detach;
mod waiting;

use std::fmt;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

pub use self::charge::Charge;
use self::detach::finish_even_if_dropped;
use self::waiting::Waiters;
use crate::error::or_panic;
use crate::store::{LogId, Name, Receipt, Reply};
use crate::telemetry::{Counters, LostRefunds};
use crate::{Decision, Error, Key, MemoryStore, Quota, Store, Usage};

/// Names go into every response's headers.
const MAX_NAME: usize = 128;

/// A named quota over a store. It knows nothing of HTTP, and clones share one budget.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_sliding_window::Error> {
/// use tower_sliding_window::{Limiter, Quota};
///
/// let emails = Limiter::new(Quota::per_hour(2));
/// assert!(emails.check("user-7").await?.is_allowed());
/// assert!(emails.check("user-7").await?.is_allowed());
/// assert!(!emails.check("user-7").await?.is_allowed());
/// assert_eq!(emails.usage("user-7").await?.used(), 2);
///
/// emails.reset("user-7").await?;
/// assert_eq!(emails.check("user-7").await?.remaining(), 1);
/// # Ok(()) }
/// ```
///
/// Its async methods return an [`Error`] when the store cannot answer.
#[derive(Clone)]
pub struct Limiter(Arc<Shared>);

struct Shared {
    name: Name,
    /// Most limiters keep this for life, and reading it is a sixth of a decision quicker.
    first_quota: Quota,
    later_quota: OnceLock<ArcSwap<Quota>>,
    store: Arc<dyn Store>,
    counters: Counters,
    lost_refunds: LostRefunds,
    waiters: Waiters,
}

impl Limiter {
    /// A limiter named `default`, with a [`MemoryStore`] of its own.
    pub fn new(quota: Quota) -> Self {
        Self::with_store("default", quota, MemoryStore::new())
    }

    /// A limiter that keeps its logs in `store`.
    ///
    /// Limiters with the same name and store share their logs, also across processes on Redis.
    /// The name appears in rate limit headers, log lines and metrics.
    ///
    /// # Panics
    ///
    /// Where [`Limiter::try_with_store`] returns an error.
    #[track_caller]
    pub fn with_store(name: impl AsRef<str>, quota: Quota, store: impl Store) -> Self {
        or_panic(Self::try_with_store(name, quota, store))
    }

    /// [`Limiter::with_store`] for a name that is read at run time.
    ///
    /// # Errors
    ///
    /// Unless the name is 1 to 128 characters of printable ASCII, which is what a header can hold.
    /// Spaces around it are dropped.
    pub fn try_with_store(
        name: impl AsRef<str>,
        quota: Quota,
        store: impl Store,
    ) -> Result<Self, Error> {
        let name = name.as_ref().trim();
        if name.is_empty() || name.len() > MAX_NAME {
            return Err(Error::config("a limiter's name must be 1 to 128 characters long"));
        }
        if !name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(Error::config(format!("the limiter name {name:?} is not printable ASCII")));
        }
        Ok(Self::from_parts(name, quota, Arc::new(store)))
    }

    fn from_parts(name: &str, quota: Quota, store: Arc<dyn Store>) -> Self {
        Self(Arc::new(Shared {
            name: Name::new(name),
            first_quota: quota,
            later_quota: OnceLock::new(),
            store,
            counters: Counters::new(name),
            lost_refunds: LostRefunds::default(),
            waiters: Waiters::default(),
        }))
    }

    /// A separate budget in the same store, named after this one.
    pub(crate) fn child(&self, suffix: &str, quota: Quota) -> Self {
        Self::from_parts(&format!("{} {suffix}", self.name()), quota, self.0.store.clone())
    }

    /// The limiter's name.
    pub fn name(&self) -> &str {
        self.0.name.as_str()
    }

    /// The quota in force.
    #[inline]
    pub fn quota(&self) -> Quota {
        self.0.later_quota.get().map_or(self.0.first_quota, |quota| **quota.load())
    }

    /// Changes the quota for every clone in this process. Keys keep their history.
    ///
    /// A longer window counts what a key's log still holds at its next check, and keeps that
    /// history from then on.
    pub fn set_quota(&self, quota: Quota) {
        self.0.later_quota.get_or_init(|| ArcSwap::from_pointee(quota)).store(Arc::new(quota));
        self.0.waiters.wake_all();
    }

    /// Admits and records one request, or refuses it and records nothing.
    #[inline]
    pub fn check(&self, key: impl Into<Key>) -> impl Future<Output = Result<Decision, Error>> {
        self.check_n(key, 1)
    }

    /// [`Limiter::check`] for a request that costs `cost` units. A cost of 0 records nothing.
    #[inline]
    pub async fn check_n(&self, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
        let settle = |answer: Result<_, _>| {
            self.observe(&answer, false);
            answer.map(|(decision, _)| decision)
        };
        let answer = match self.ask_now(key.into(), cost) {
            Reply::Ready(answer) => return settle(answer),
            Reply::Later(answer) => answer,
        };
        settle(answer.await)
    }

    /// What `key` has used. Looking charges nothing.
    pub async fn usage(&self, key: impl Into<Key>) -> Result<Usage, Error> {
        let reply = self.0.store.usage(self.log(key.into()), &self.quota());
        reply.await.inspect_err(|error| self.0.counters.error(error.kind()))
    }

    /// Forgets what `key` has used.
    pub async fn reset(&self, key: impl Into<Key>) -> Result<(), Error> {
        let key = key.into();
        let reply = self
            .0
            .store
            .reset(LogId { retention: self.quota().retention().length(), ..self.log(key) });
        self.freed(key, reply.await)
    }

    #[inline]
    fn log(&self, key: Key) -> LogId<'_> {
        LogId { name: &self.0.name, key, retention: 0 }
    }

    /// Puts a check to the store. The caller passes the answer to [`Self::observe`].
    #[inline]
    pub(crate) fn ask(&self, key: Key, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        self.0.store.check(self.log(key), quota, cost)
    }

    #[inline(always)]
    fn ask_now(&self, key: Key, cost: u64) -> Reply<(Decision, Receipt)> {
        match self.0.later_quota.get() {
            None => self.ask(key, &self.0.first_quota, cost),
            Some(quota) => self.ask(key, &quota.load(), cost),
        }
    }

    #[inline]
    pub(crate) fn observe(&self, answer: &Result<(Decision, Receipt), Error>, dry_run: bool) {
        match answer {
            Ok((decision, _)) => self.0.counters.decision(decision, dry_run),
            Err(error) => self.0.counters.error(error.kind()),
        }
    }

    /// Starts a refund, which goes on even if the reply is dropped.
    pub(crate) fn give_back(&self, key: Key, receipt: Receipt, cost: u64) -> Reply<()> {
        match self.0.store.refund(self.log(key), receipt, cost) {
            Reply::Ready(result) => Reply::Ready(self.refunded(key, result)),
            Reply::Later(result) => {
                let limiter = self.clone();
                let refund = Box::pin(async move { limiter.refunded(key, result.await) });
                Reply::later(finish_even_if_dropped(refund, drop))
            }
        }
    }

    fn refunded(&self, key: Key, result: Result<(), Error>) -> Result<(), Error> {
        self.freed(key, result.inspect_err(|error| self.0.lost_refunds.report(error)))
    }

    fn freed(&self, key: Key, result: Result<(), Error>) -> Result<(), Error> {
        self.0.waiters.wake(key);
        result.inspect_err(|error| self.0.counters.error(error.kind()))
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter")
            .field("name", &self.name())
            .field("quota", &self.quota())
            .finish_non_exhaustive()
    }
}
