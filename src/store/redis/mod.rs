//! The `client` runs each call through the Lua `script`. When that fails, the fallback decides.

mod client;
mod script;
mod url;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::client::Router;
use self::script::{Answer, Request};
use self::url::Target;
use super::clock::Clock;
use super::fallback::Fallback;
use super::memory::DEFAULT_MAX_BYTES;
use super::{LogId, Receipt, Reply, Store, Tally};
use crate::log::Stamp;
use crate::{Decision, Error, ErrorKind, Quota, Usage};

/// Keeps logs in Redis or Valkey, so that one exact limit holds over many replicas.
///
/// It gives the same answers as [`MemoryStore`](crate::MemoryStore), to the microsecond. Calls
/// need a Tokio runtime with I/O and timers. Clones share their connections, so set a store up
/// before you clone it.
///
/// ```
/// use tower_sliding_window::{Limiter, Quota, RedisStore, SlidingWindowLayer, key};
///
/// let store = RedisStore::open("redis://127.0.0.1")?.prefix("shop:");
/// let api = Limiter::with_store("api", Quota::per_minute(100), store);
/// let layer = SlidingWindowLayer::new(api, key::ClientIp::new());
/// # Ok::<(), tower_sliding_window::Error>(())
/// ```
#[derive(Clone)]
pub struct RedisStore(Arc<Shared>);

struct Shared {
    settings: Arc<Settings>,
    router: Arc<Router>,
    /// Kept under [`OnFailure::LimitLocally`] only.
    local: Option<Fallback>,
}

#[derive(Clone)]
struct Settings {
    target: Target,
    prefix: String,
    timeout: Duration,
    on_failure: OnFailure,
    max_local_bytes: usize,
    clock: Option<Clock>,
    #[cfg(feature = "redis-tls")]
    root_certificates: Option<Vec<u8>>,
}

/// What a [`RedisStore`] does with a check while Redis does not answer.
///
/// A wrong password or a forbidden command is an [`ErrorKind::Config`] under every policy.
///
/// ```
/// use tower_sliding_window::{OnFailure, RedisStore};
///
/// let store = RedisStore::open("redis://127.0.0.1")?.on_failure(OnFailure::Refuse);
/// # Ok::<(), tower_sliding_window::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnFailure {
    /// Each replica keeps limiting from what it knows: its own admissions still count, and a
    /// client that it saw refused stays refused.
    #[default]
    LimitLocally,
    /// The check fails with [`ErrorKind::StoreUnavailable`], and the layer answers 503.
    Refuse,
    /// The request is admitted, unless its cost could never fit.
    Allow,
}

impl RedisStore {
    /// A store that connects on first use, and reconnects by itself.
    ///
    /// | Server | URL |
    /// |---|---|
    /// | one server | `redis://[[user]:password@]host[:port][/database]` |
    /// | Cluster | the same, with one or more nodes: `redis://host1:7000,host2:7000` |
    /// | Sentinel | `redis+sentinel://[[user]:password@]host1,host2/service[/database]` |
    /// | Unix socket | `unix:///run/redis.sock[?db=1&user=name&pass=password]` |
    ///
    /// `rediss` in place of `redis` means TLS, which needs the `redis-tls` feature. Sentinels that
    /// have a password of their own take `?sentinel_username=..&sentinel_password=..`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed. The message does not quote it.
    pub fn open(url: impl AsRef<str>) -> Result<Self, Error> {
        Ok(Self::new(Settings {
            target: Target::parse(url.as_ref())?,
            prefix: "sliding-window:".to_owned(),
            timeout: Duration::from_millis(250),
            on_failure: OnFailure::default(),
            max_local_bytes: DEFAULT_MAX_BYTES,
            clock: None,
            #[cfg(feature = "redis-tls")]
            root_certificates: None,
        }))
    }

    /// Starts every Redis key with `prefix`, in place of `sliding-window:`.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        self.with(|settings| settings.prefix = prefix.into())
    }

    /// Sets the deadline of each call, in place of 250 ms. It covers queueing and connecting.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero or longer than an hour.
    #[must_use]
    #[track_caller]
    pub fn timeout(self, timeout: Duration) -> Self {
        let is_sane = !timeout.is_zero() && timeout <= Duration::from_secs(3_600);
        assert!(is_sane, "a Redis timeout must be above zero and at most an hour, not {timeout:?}");
        self.with(|settings| settings.timeout = timeout)
    }

    /// Picks what happens while Redis does not answer, in place of [`OnFailure::LimitLocally`].
    #[must_use]
    pub fn on_failure(self, policy: OnFailure) -> Self {
        self.with(|settings| settings.on_failure = policy)
    }

    /// Caps the memory that [`OnFailure::LimitLocally`] uses, in place of 512 MiB.
    ///
    /// Keys that do not fit are served as usual while Redis answers, and get 503 while it does not.
    #[must_use]
    pub fn max_local_bytes(self, max_bytes: usize) -> Self {
        self.with(|settings| settings.max_local_bytes = max_bytes)
    }

    /// Reads the time from `clock` instead of asking Redis, for tests and for servers that forbid
    /// `TIME`. All replicas must then agree on it, as they do on the time since the Unix epoch.
    #[must_use]
    pub fn clock(self, clock: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.clock = Some(Clock::custom(clock)))
    }

    /// Trusts the certificate authorities in `pem`, in place of the system's.
    #[cfg(feature = "redis-tls")]
    #[must_use]
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|settings| settings.root_certificates = Some(pem.into()))
    }

    fn with(self, change: impl FnOnce(&mut Settings)) -> Self {
        let mut settings = Settings::clone(&self.0.settings);
        change(&mut settings);
        Self::new(settings)
    }

    fn new(settings: Settings) -> Self {
        let local = (settings.on_failure == OnFailure::LimitLocally).then(|| {
            Fallback::new(
                settings.max_local_bytes,
                settings.clock.clone().unwrap_or_else(Clock::tokio),
            )
        });
        let settings = Arc::new(settings);
        Self(Arc::new(Shared { router: Router::new(settings.clone()), settings, local }))
    }

    fn call(
        &self,
        log: LogId<'_>,
        request: Request,
    ) -> impl Future<Output = Result<Answer, Error>> + use<> {
        let (shared, key) = (self.0.clone(), script::key_name(&self.0.settings.prefix, log));
        async move { shared.router.call(key, request).await }
    }
}

/// A receipt holds Redis's stamp and then this replica's. Redis never gives out generation 0.
fn receipt(shared: Stamp, local: Stamp) -> Receipt {
    Receipt([shared.time, shared.generation, local.time, local.generation])
}

impl Shared {
    fn answered(&self, id: u128, quota: &Quota, cost: u64, answer: &Answer) -> (Decision, Receipt) {
        let decision = Decision::from_tallies(quota, cost, answer.tallies());
        let shared = Stamp { time: answer.time(), generation: answer.generation() };
        let learn = |local: &Fallback| local.learn(id, (quota, cost), decision, shared.time);
        (decision, receipt(shared, self.local.as_ref().map(learn).unwrap_or_default()))
    }

    fn unanswered(&self, id: u128, quota: &Quota, cost: u64) -> Result<(Decision, Receipt), Error> {
        let (decision, stamp) = match &self.local {
            Some(local) => local.check(id, quota, cost)?,
            None => {
                let empty = quota.windows().iter().map(|w| Tally { used: 0, wait_nanos: w.length });
                (Decision::from_tallies(quota, cost, empty), Stamp::default())
            }
        };
        Ok((decision.into_local(), receipt(Stamp::default(), stamp)))
    }
}

impl Store for RedisStore {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        let answer = self.call(log, Request::check(quota, cost));
        let (shared, id, quota) = (self.0.clone(), log.in_process(), *quota);
        Reply::later(async move {
            let may_go_on = shared.settings.on_failure != OnFailure::Refuse;
            match answer.await {
                Ok(answer) => Ok(shared.answered(id, &quota, cost, &answer)),
                Err(error) if may_go_on && error.kind() == ErrorKind::StoreUnavailable => {
                    shared.unanswered(id, &quota, cost)
                }
                Err(error) => Err(error),
            }
        })
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        let Receipt([time, generation, local_time, local_generation]) = receipt;
        if let Some(local) = &self.0.local {
            let stamp = Stamp { time: local_time, generation: local_generation };
            local.refund(log.in_process(), stamp, cost);
        }
        if generation == 0 || cost == 0 {
            return Reply::Ready(Ok(()));
        }
        let answer = self.call(log, Request::refund(cost, time, generation));
        Reply::later(async move { answer.await.map(drop) })
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        let (answer, quota) = (self.call(log, Request::usage(quota)), *quota);
        Reply::later(async move {
            Ok(Usage::from_counts(&quota, answer.await?.tallies().map(|tally| tally.used)))
        })
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        if let Some(local) = &self.0.local {
            local.reset(log.in_process());
        }
        let answer = self.call(log, Request::reset());
        Reply::later(async move { answer.await.map(drop) })
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { target, prefix, timeout, on_failure, .. } = &*self.0.settings;
        let addresses: Vec<_> = target.addresses.iter().map(ToString::to_string).collect();
        f.debug_struct("RedisStore")
            .field("addresses", &addresses)
            .field("prefix", prefix)
            .field("timeout", timeout)
            .field("on_failure", on_failure)
            .finish_non_exhaustive()
    }
}
