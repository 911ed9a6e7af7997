//! Named quotas over a store, with no knowledge of HTTP.
//!
//! Anything beyond a plain check is a `group`, which has a `part` for each limit. `batches` charges a
//! group all or nothing. `waiting` holds it in a `line` until it fits, and a `charge` settles or
//! refunds it afterwards.

mod ask;
mod batches;
mod charge;
mod forecast;
mod group;
mod in_memory;
mod line;
mod part;
mod refusals;
mod replies;
mod waiting;

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;

pub use self::ask::Ask;
pub use self::charge::Charge;
pub(crate) use self::group::{Deciding, Group};
use self::line::Lines;
pub(crate) use self::part::Part;
use self::refusals::RecentRefusals;
pub(crate) use self::replies::Boxed;
use self::replies::{all_done, finish_even_if_dropped};
use crate::description::{Describe, Description};
use crate::error::or_panic;
use crate::store::{Extended, LogId, Name, Receipt, Reply};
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
    /// Kept outside the `ArcSwap`, since most limiters never change it, and a load costs a sixth of
    /// a decision.
    initial_quota: Quota,
    changed_quota: OnceLock<ArcSwap<Quota>>,
    /// Pre-rendered headers for the name and the initial quota.
    description: OnceLock<Option<&'static Description>>,
    store: Arc<dyn Store>,
    /// The same store, if it is in memory.
    memory: Option<MemoryStore>,
    counters: Counters,
    lost_refunds: LostRefunds,
    lines: Arc<Lines>,
    refusals: RecentRefusals,
}

impl Limiter {
    /// A limiter named `default`, with a [`MemoryStore`] of its own.
    ///
    /// In [metrics](crate::guide::monitoring#metrics), further ones are `default-2`, `default-3` and so
    /// on. [`Limiter::with_store`] gives a name that does not depend on their order.
    pub fn new(quota: Quota) -> Self {
        let (name, store) = ("default", Arc::new(MemoryStore::new()));
        Self::from_parts(name, quota, store, Counters::unnamed(name), Arc::default()).registered()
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
        let name = Self::valid_name(name.as_ref())?;
        Ok(Self::named(name, quota, Arc::new(store)).registered())
    }

    pub(crate) fn valid_name(name: &str) -> Result<&str, Error> {
        let name = name.trim();
        if name.is_empty() || name.len() > MAX_NAME {
            return Err(Error::config("a limiter's name must be 1 to 128 characters long"));
        }
        if !name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            return Err(Error::config(format!(
                "the limiter name {name:?} is not printable ASCII, which headers need; write one \
                 such as \"login\""
            )));
        }
        Ok(name)
    }

    fn named(name: &str, quota: Quota, store: Arc<dyn Store>) -> Self {
        Self::from_parts(name, quota, store, Counters::named(name), Arc::default())
    }

    fn from_parts(
        name: &str,
        quota: Quota,
        store: Arc<dyn Store>,
        counters: Counters,
        lines: Arc<Lines>,
    ) -> Self {
        Self(Arc::new(Shared {
            name: Name::new(name),
            initial_quota: quota,
            changed_quota: OnceLock::new(),
            description: OnceLock::new(),
            memory: MemoryStore::downcast(&*store).cloned(),
            store,
            counters,
            lost_refunds: LostRefunds::default(),
            lines,
            refusals: RecentRefusals::default(),
        }))
    }

    /// Makes its metrics exist, at zero.
    fn registered(self) -> Self {
        self.0.counters.register();
        self
    }

    /// A limiter that only supplies a name and a store to others. It is never checked, and has no
    /// metrics.
    pub(crate) fn template(name: &str, store: Arc<dyn Store>) -> Result<Self, Error> {
        Ok(Self::named(Self::valid_name(name)?, Quota::per_second(0), store))
    }

    /// A separate budget in the same store, named after this one and the route.
    pub(crate) fn for_route(&self, route: &str, quota: Quota) -> Self {
        let (name, counters) =
            (format!("{} {route}", self.name()), self.0.counters.for_route(route));
        Self::from_parts(&name, quota, self.0.store.clone(), counters, Arc::default()).registered()
    }

    /// Another limiter in the same store. `name` must be valid.
    #[cfg(feature = "serde")]
    pub(crate) fn in_same_store(&self, name: &str, quota: Quota) -> Self {
        Self::named(name, quota, self.0.store.clone()).registered()
    }

    /// A copy under `quota` that shares this one's logs and waiting lines. Unlike [`Self::set_quota`],
    /// it leaves requests that are under way on the old quota.
    #[cfg(feature = "serde")]
    pub(crate) fn with_quota(&self, quota: Quota) -> Self {
        if self.quota() == quota {
            return self.clone();
        }
        let (name, Shared { store, lines, .. }) = (self.name(), &*self.0);
        Self::from_parts(name, quota, store.clone(), Counters::named(name), lines.clone())
    }

    /// The limiter's name.
    pub fn name(&self) -> &str {
        self.0.name.as_str()
    }

    /// The quota in force.
    #[inline]
    pub fn quota(&self) -> Quota {
        self.0.changed_quota.get().map_or(self.0.initial_quota, |quota| **quota.load())
    }

    /// Changes the quota for every clone in this process. Keys keep their history.
    ///
    /// A longer window counts what a key's log still holds at its next check, and keeps that
    /// history from then on.
    pub fn set_quota(&self, quota: Quota) {
        self.0.changed_quota.get_or_init(|| ArcSwap::from_pointee(quota)).store(Arc::new(quota));
        self.0.lines.wake_all();
    }

    /// Admits and records one request, or refuses it and records nothing.
    ///
    /// Under a [quota in flight](Quota::in_flight) this is an error, because only a [`Charge`] can
    /// hold a slot.
    #[inline]
    pub fn check(&self, key: impl Into<Key>) -> impl Future<Output = Result<Decision, Error>> {
        self.check_n(key, 1)
    }

    /// [`Limiter::check`] for a request that costs `cost` units. A cost of 0 records nothing.
    #[inline]
    pub async fn check_n(&self, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
        let reply = {
            let changed = self.0.changed_quota.get().map(|quota| quota.load());
            let quota = changed.as_ref().map_or(&self.0.initial_quota, |quota| &**quota);
            let log = self.log(key.into(), quota);
            if let Some(memory) = self.0.memory.as_ref().filter(|_| !quota.is_in_flight()) {
                return self.counted(memory.check_now(log, quota, cost), cost);
            }
            self.check_through_trait(log, quota, cost)
        };
        self.counted(reply.answer().await, cost)
    }

    /// Counts the answer to a plain check in the metrics, and returns its decision.
    #[inline(always)]
    fn counted(
        &self,
        answer: Result<(Decision, Receipt), Error>,
        cost: u64,
    ) -> Result<Decision, Error> {
        let (decision, _) = answer.inspect_err(|error| self.0.counters.error(error.kind()))?;
        self.0.counters.decision(&decision, false);
        if decision.is_allowed() {
            self.0.counters.charged(cost);
        }
        Ok(decision)
    }

    /// Pre-rendered headers for the name and the initial quota. `describe` is called at most once.
    #[inline]
    pub(crate) fn description(&self, describe: Describe) -> Option<&'static Description> {
        let Shared { description, initial_quota, .. } = &*self.0;
        *description.get_or_init(|| Description::of(self.name(), initial_quota, describe))
    }

    #[inline]
    fn check_through_trait(
        &self,
        log: LogId<'_>,
        quota: &Quota,
        cost: u64,
    ) -> Reply<(Decision, Receipt)> {
        match self.can_check(quota) {
            Ok(()) => self.0.store.check(log, quota, cost),
            Err(error) => Reply::Ready(Err(error)),
        }
    }

    /// What `key` has used. Looking charges nothing. For another plan, see [`Ask::usage`].
    pub async fn usage(&self, key: impl Into<Key>) -> Result<Usage, Error> {
        self.ask(key).usage().await
    }

    /// Forgets what `key` has used, frees its slots in flight, and lifts its ban.
    pub async fn reset(&self, key: impl Into<Key>) -> Result<(), Error> {
        let key = key.into();
        let own_retention =
            |log: LogId| if log.key == key { self.quota().retention().length() } else { 0 };
        let resets = self
            .logs_of(key)
            .map(|log| self.0.store.reset(LogId { retention: own_retention(log), ..log }));
        let result = all_done(resets).await;
        self.logs_of(key).for_each(|log| self.0.lines.wake(log.key));
        result.inspect_err(|error| self.0.counters.error(error.kind()))
    }

    /// Refuses every check of `key` for `length`, under any quota, or until it is
    /// [reset](Self::reset). A ban that ends later stays, and none is longer than
    /// [`Quota::MAX_WINDOW`].
    ///
    /// While Redis is away, the ban holds on this replica at once, and on the others when Redis is
    /// back.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use std::time::Duration;
    /// use tower_sliding_window::{Limiter, Quota};
    ///
    /// let logins = Limiter::new(Quota::per_minute(5));
    /// logins.ban("user-7", Duration::from_secs(3_600)).await?;
    ///
    /// let decision = logins.check("user-7").await?;
    /// assert!(decision.is_banned());
    /// assert_eq!(decision.retry_after(), Some(Duration::from_secs(3_600)));
    /// # Ok(()) }
    /// ```
    pub async fn ban(&self, key: impl Into<Key>, length: Duration) -> Result<(), Error> {
        let store = self.extended("hold bans")?;
        let logs = self.logs_of(key.into()).filter(|_| !length.is_zero());
        let bans = all_done(logs.map(|log| store.ban(log, length.min(Quota::MAX_WINDOW))));
        bans.await.inspect_err(|error| self.0.counters.error(error.kind()))?;
        if !length.is_zero() {
            self.0.counters.ban();
        }
        Ok(())
    }

    #[inline]
    fn log(&self, key: Key, quota: &Quota) -> LogId<'_> {
        let key = if quota.is_in_flight() { key.in_flight() } else { key };
        LogId { name: &self.0.name, key, retention: 0 }
    }

    /// A key's log for windows and, if the store can have one, its log for slots in flight.
    fn logs_of(&self, key: Key) -> impl Iterator<Item = LogId<'_>> {
        let keys = [Some(key), self.0.store.extended().map(|_| key.in_flight())];
        keys.into_iter().flatten().map(|key| LogId { name: &self.0.name, key, retention: 0 })
    }

    /// The store's [`Extended`] side, or an error that says that it cannot do `what`.
    fn extended(&self, what: &str) -> Result<&dyn Extended, Error> {
        self.0.store.extended().ok_or_else(|| {
            let name = self.name();
            Error::config(format!(
                "the store of the limiter {name:?} cannot {what}; see `Store::extended`"
            ))
        })
    }

    #[inline]
    pub(crate) fn can_enforce(&self, quota: &Quota) -> Result<(), Error> {
        if quota.is_in_flight() {
            self.extended("hold slots in flight")?;
        } else if quota.ban > 0 {
            self.extended("hold bans")?;
        }
        Ok(())
    }

    /// As [`Self::can_enforce`], for a call that returns no [`Charge`].
    #[inline]
    fn can_check(&self, quota: &Quota) -> Result<(), Error> {
        if quota.is_in_flight() {
            let message = "only a `Charge` can hold a slot in flight; use `charge` or `charge_all`";
            return Err(Error::config(message));
        }
        self.can_enforce(quota)
    }

    fn refund_units(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        self.run_to_completion(log.key, self.0.store.refund(log, receipt, cost))
    }

    /// Makes a refund or a settlement finish even if its reply is dropped.
    #[inline]
    fn run_to_completion(&self, key: Key, reply: Reply<()>) -> Reply<()> {
        match reply {
            Reply::Ready(result) => Reply::Ready(self.finish_correction(key, result)),
            Reply::Later(result) => {
                let limiter = self.clone();
                let correction =
                    Box::pin(async move { limiter.finish_correction(key, result.await) });
                Reply::later(finish_even_if_dropped(correction, drop))
            }
        }
    }

    /// Wakes the key's waiters after a refund or a settlement, and reports it if it was lost.
    fn finish_correction(&self, key: Key, result: Result<(), Error>) -> Result<(), Error> {
        self.0.lines.wake(key);
        result.inspect_err(|error| {
            self.0.lost_refunds.report(error);
            self.0.counters.error(error.kind());
        })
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
