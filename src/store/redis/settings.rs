//! All that a user can set on a store.

use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;

use super::Credentials;
use super::url::Target;
use crate::quota::Nanos;
use crate::store::clock::Clock;
use crate::store::memory::DEFAULT_MAX_BYTES;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;
type FetchCredentials = dyn Fn() -> BoxFuture<'static, Result<Credentials, BoxError>> + Send + Sync;

#[derive(Clone)]
pub(super) struct Settings {
    pub(super) target: Target,
    pub(super) prefix: String,
    /// How long a server may be silent before it counts as down.
    pub(super) timeout: Duration,
    pub(super) on_failure: OnFailure,
    pub(super) max_local_bytes: usize,
    /// Zero if nothing is taken ahead.
    pub(super) prefetch: Duration,
    pub(super) clock: Option<Clock>,
    pub(super) credentials: Option<Arc<FetchCredentials>>,
    #[cfg(feature = "redis-tls")]
    pub(super) root_certificates: Option<Vec<u8>>,
    /// The chain and the private key, in PEM.
    #[cfg(feature = "redis-tls")]
    pub(super) client_certificate: Option<(Vec<u8>, Vec<u8>)>,
}

impl Settings {
    pub(super) fn new(target: Target) -> Self {
        Self {
            target,
            prefix: "sliding-window:".to_owned(),
            timeout: Duration::from_millis(250),
            on_failure: OnFailure::default(),
            max_local_bytes: DEFAULT_MAX_BYTES,
            prefetch: Duration::ZERO,
            clock: None,
            credentials: None,
            #[cfg(feature = "redis-tls")]
            root_certificates: None,
            #[cfg(feature = "redis-tls")]
            client_certificate: None,
        }
    }

    /// The time by which leases, bans and prefetched units age. It is the same on every thread.
    #[inline]
    pub(super) fn now(&self) -> Nanos {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        self.clock.as_ref().map_or_else(|| START.elapsed().as_nanos() as Nanos, Clock::now)
    }

    /// How long a call may wait to be sent to a server that is up.
    pub(super) fn max_queue_time(&self) -> Duration {
        4 * self.timeout
    }

    /// How long a step may take when no call is waiting for it.
    pub(super) fn background_timeout(&self) -> Duration {
        self.timeout.max(Duration::from_secs(1))
    }
}

/// What a [`RedisStore`](super::RedisStore) does with a check while Redis does not answer.
///
/// A server that is only busy is waited for. A check that waits too long fails with
/// [`ErrorKind::StoreBusy`](crate::ErrorKind::StoreBusy), except under `Allow`.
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
    /// The check fails with [`ErrorKind::StoreUnavailable`](crate::ErrorKind::StoreUnavailable),
    /// and the layer answers 503.
    Refuse,
    /// The request is admitted, unless its cost could never fit or this replica has seen it banned.
    Allow,
}
