//! The Redis store. The `client` runs each call through the Lua `script`. The `replica` adds what
//! this process knows by itself, and `prefetch` answers busy keys without a call.

mod client;
mod credentials;
mod prefetch;
mod replica;
mod script;
mod settings;
mod url;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

pub use self::credentials::Credentials;
use self::prefetch::{Prefetch, Upkeep};
use self::replica::Replica;
use self::script::Request;
pub use self::settings::OnFailure;
use self::settings::Settings;
use self::url::Target;
use super::clock::Clock;
use super::{Check, Extended, LogId, Receipt, Reply, Store, assert_no_clones};
#[cfg(doc)]
use crate::ErrorKind;
use crate::quota::Nanos;
use crate::{Decision, Error, Quota, Usage};

/// Keeps logs in Redis or Valkey, so that one exact limit holds over many replicas.
///
/// It gives the same answers as [`MemoryStore`](crate::MemoryStore), to the microsecond. Its
/// first call starts a thread for its connections, and a Tokio runtime that calls it must have I/O
/// enabled. Clones share that thread. [The guide](crate::guide::redis) has the server's set-up, and what
/// happens under load and in an outage.
///
/// ```
/// use tower_sliding_window::{Limiter, Quota, RedisStore, SlidingWindowLayer, key};
///
/// let store = RedisStore::open("redis://127.0.0.1")?.prefix("shop:");
/// let api = Limiter::with_store("api", Quota::per_minute(100), store);
/// let layer = SlidingWindowLayer::new(api, key::ClientIp::new());
/// # Ok::<(), tower_sliding_window::Error>(())
/// ```
///
/// Dropping the last clone blocks until Redis has all that is queued, for up to 3 s, and logs what is
/// lost. So a return from `main` [loses nothing](crate::guide::deploys).
///
/// # Panics
///
/// Set a store up before you clone it. Every setter but [`prefix`](Self::prefix) panics on a store
/// that has clones, because it would no longer share their atomic groups, or what they know in an
/// outage. For two sets of settings, [`open`](Self::open) two stores.
#[derive(Clone)]
pub struct RedisStore {
    /// Counts the clones, since the count of `replica` includes calls that are still running. It comes
    /// first, so that the upkeep has stopped when the other fields are dropped.
    clones: Arc<Option<Upkeep>>,
    replica: Arc<Replica>,
    prefetch: Option<Arc<Prefetch>>,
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
    /// `rediss` in place of `redis` means TLS, which needs the `redis-tls` feature; so does
    /// `?ssl=true`. `#insecure` at the end trusts any certificate. Sentinels that
    /// have a password of their own take `?sentinel_username=..&sentinel_password=..`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed. The message does not quote it.
    pub fn open(url: impl AsRef<str>) -> Result<Self, Error> {
        Ok(Self::new(Settings::new(Target::parse(url.as_ref())?)))
    }

    /// Checks that Redis can be reached and is fit for this store: its version, every command that
    /// the scripts need, and its eviction policy. On a cluster it checks each primary.
    ///
    /// It charges nothing, so call it at start-up or from a readiness probe. If the user may read
    /// the policy with neither `INFO` nor `CONFIG`, that part is only logged as a warning.
    ///
    /// ```no_run
    /// # async fn start() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::RedisStore;
    ///
    /// let store = RedisStore::open("redis://127.0.0.1")?;
    /// store.verify().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`], with the fix in its message, or [`ErrorKind::StoreUnavailable`].
    pub async fn verify(&self) -> Result<(), Error> {
        self.replica.client()?.verify().await
    }

    /// Waits until Redis has applied the refunds, settlements and bans that are queued, and has got
    /// back any [prefetched](Self::prefetch) units. It ends even while more calls keep coming.
    ///
    /// Dropping the store does the same. Call this for a store that is never dropped, as in a
    /// `static`, or before a host freezes the process. [Deploys](crate::guide::deploys) has examples.
    ///
    /// ```no_run
    /// # async fn stop(store: tower_sliding_window::RedisStore) -> Result<(), tower_sliding_window::Error> {
    /// store.flush().await?;
    /// std::process::exit(0);
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::StoreUnavailable`] if some are not confirmed within 3 s, or were lost since the
    /// last flush. The message says how many. Those that are only late stay queued.
    pub async fn flush(&self) -> Result<(), Error> {
        self.prefetch.as_ref().inspect(|prefetch| prefetch.return_all());
        self.replica.flush().await
    }

    /// Starts every Redis key with `prefix`, in place of `sliding-window:`.
    ///
    /// Another prefix means other logs, so on a clone this gives a separate store.
    #[must_use]
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        let (prefix, settings) = (prefix.into(), &*self.replica.settings);
        if prefix == settings.prefix {
            return self;
        }
        Self::new(Settings { prefix, ..settings.clone() })
    }

    /// Sets how long Redis may be silent before it counts as down, in place of 250 ms.
    ///
    /// While Redis answers, a call waits its turn for four times this long, and then fails with
    /// [`ErrorKind::StoreBusy`].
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
    #[track_caller]
    pub fn on_failure(self, policy: OnFailure) -> Self {
        self.with(|settings| settings.on_failure = policy)
    }

    /// Caps what this replica remembers for outages, evictions and bans, in place of 512 MiB.
    ///
    /// The cap works as [`MemoryStore::max_bytes`](crate::MemoryStore::max_bytes) does, and changes
    /// none of Redis's own answers.
    #[must_use]
    #[track_caller]
    pub fn max_local_bytes(self, max_bytes: usize) -> Self {
        self.with(|settings| settings.max_local_bytes = max_bytes)
    }

    /// Lets this replica charge a busy key's units ahead, and spend them without Redis for up to
    /// `time`. It is off by default, and for zero.
    ///
    /// It applies to quotas whose windows all have a [resolution](Quota::resolution), and no window
    /// passes its limit. Units go back when their slot ends or the time is up, and until then Redis
    /// counts them as used. A quota with a ban takes none. A refusal is remembered for up to `time`
    /// too, so that is how late this replica may hear of another's reset, ban, refund or settlement.
    ///
    /// [`Decision::remaining`] is then the room that Redis last showed, less what this replica has
    /// spent since.
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sliding_window::{Limiter, RedisStore};
    ///
    /// let store = RedisStore::open("redis://127.0.0.1")?.prefetch(Duration::from_millis(100));
    /// let global = Limiter::with_store("global", "30000000/min @ 1s".parse()?, store);
    /// # Ok::<(), tower_sliding_window::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn prefetch(self, time: Duration) -> Self {
        self.with(|settings| settings.prefetch = time.min(Quota::MAX_WINDOW))
    }

    /// Reads the time from `clock` instead of asking Redis, for tests and for servers that forbid
    /// `TIME`. All replicas must then agree on it, as they do on the time since the Unix epoch.
    /// It is read on several threads.
    #[must_use]
    #[track_caller]
    pub fn clock(self, clock: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        self.with(|settings| settings.clock = Some(Clock::custom(clock)))
    }

    /// Logs in with what `fetch` returns, in place of the URL's password, for passwords that rotate
    /// and tokens that expire.
    ///
    /// It is asked for each new connection, on the store's own Tokio runtime, and has 10 s to
    /// answer. Its error is logged, so keep secrets out of that.
    ///
    /// ```
    /// use tower_sliding_window::{Credentials, RedisStore};
    ///
    /// let store = RedisStore::open("redis://127.0.0.1")?.credentials(async || {
    ///     let token = tokio::fs::read_to_string("/run/secrets/redis").await?;
    ///     Ok(Credentials::new("limiter", token.trim()))
    /// });
    /// # Ok::<(), tower_sliding_window::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn credentials<F>(self, fetch: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Credentials, Box<dyn std::error::Error + Send + Sync>>>
            + Send
            + 'static,
    {
        self.with(|settings| settings.credentials = Some(Arc::new(move || Box::pin(fetch()))))
    }

    /// Trusts the certificate authorities in `pem`, in place of the system's.
    #[cfg(feature = "redis-tls")]
    #[must_use]
    #[track_caller]
    pub fn root_certificates(self, pem: impl Into<Vec<u8>>) -> Self {
        self.with(|settings| settings.root_certificates = Some(pem.into()))
    }

    /// Shows a client certificate to servers that ask for one. Both arguments are PEM, and `chain`
    /// starts with the client's own certificate.
    ///
    /// ```no_run
    /// use std::fs;
    /// use tower_sliding_window::RedisStore;
    ///
    /// let store = RedisStore::open("rediss://redis.example.com")?
    ///     .client_certificate(fs::read("client.crt")?, fs::read("client.key")?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "redis-tls")]
    #[must_use]
    #[track_caller]
    pub fn client_certificate(
        self,
        chain: impl Into<Vec<u8>>,
        private_key: impl Into<Vec<u8>>,
    ) -> Self {
        self.with(|settings| settings.client_certificate = Some((chain.into(), private_key.into())))
    }

    #[track_caller]
    fn with(self, change: impl FnOnce(&mut Settings)) -> Self {
        assert_no_clones(&self.clones, "RedisStore::open");
        let mut settings = Settings::clone(&self.replica.settings);
        change(&mut settings);
        Self::new(settings)
    }

    fn new(settings: Settings) -> Self {
        let (time, replica) = (settings.prefetch, Arc::new(Replica::new(settings)));
        let prefetch = || Arc::new(Prefetch::new(replica.clone(), time.as_nanos() as Nanos));
        let prefetch = (!time.is_zero()).then(prefetch);
        Self { clones: Arc::new(prefetch.as_deref().map(Prefetch::upkeep)), replica, prefetch }
    }
}

impl Store for RedisStore {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        match &self.prefetch {
            Some(prefetch) => prefetch.check(&Check { log, quota, cost }),
            None => self.replica.check_one(&Check { log, quota, cost }),
        }
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        let (key, id) = (|| self.replica.key(log), log.in_process());
        match &self.prefetch {
            Some(prefetch) => prefetch.refund(key, id, receipt, cost),
            None => self.replica.refund(key(), id, receipt, cost),
        }
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        // This replica's unspent units would count as used.
        self.prefetch.as_ref().inspect(|prefetch| prefetch.release(log.in_process()));
        let (replica, key) = (self.replica.clone(), self.replica.key(log));
        let check = (&Check { log, quota, cost: 1 }).into();
        Reply::later(async move { replica.usage(&key, &check).await })
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        let (store, key, id) = (self.clone(), self.replica.key(log), log.in_process());
        let request = Request::reset(log.retention);
        let invalidate =
            move |store: &Self| _ = store.prefetch.as_ref().inspect(|it| it.invalidate(id));
        Reply::later(async move {
            invalidate(&store);
            let result = store.replica.reset(&key, id, request).await;
            // A check that came meanwhile may have reached Redis first.
            invalidate(&store);
            result
        })
    }

    fn extended(&self) -> Option<&dyn Extended> {
        Some(self)
    }
}

impl Extended for RedisStore {
    fn id(&self) -> usize {
        Arc::as_ptr(&self.replica).addr()
    }

    fn check_all(
        &self,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        match &self.prefetch {
            _ if checks.is_empty() => Reply::Ready(Ok(Some(Vec::new()))),
            Some(prefetch) => prefetch.check_all(checks, may_charge),
            None => self.replica.check_all(checks, may_charge),
        }
    }

    fn record(&self, check: Check<'_>) -> Reply<()> {
        if self.prefetch.as_ref().is_some_and(|prefetch| prefetch.spend_excess(&check)) {
            return Reply::Ready(Ok(()));
        }
        self.replica.record(self.replica.key(check.log), &(&check).into())
    }

    fn ban(&self, log: LogId<'_>, length: Duration) -> Reply<()> {
        // Queue the ban first, so that every check sent after the stock is dropped will see it.
        let reply = self.replica.ban(self.replica.key(log), log.in_process(), length);
        self.prefetch.as_ref().inspect(|prefetch| prefetch.invalidate(log.in_process()));
        reply
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Settings { target, prefix, timeout, on_failure, prefetch, .. } =
            &*self.replica.settings;
        let addresses: Vec<_> = target.addresses.iter().map(ToString::to_string).collect();
        f.debug_struct("RedisStore")
            .field("addresses", &addresses)
            .field("prefix", prefix)
            .field("timeout", timeout)
            .field("on_failure", on_failure)
            .field("prefetch", prefetch)
            .finish_non_exhaustive()
    }
}
