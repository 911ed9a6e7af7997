use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use crate::telemetry::Throttle;

/// Where a handler reports a request's true cost.
///
/// A layer with an [`estimate_fn`](crate::SlidingWindowLayer::estimate_fn) puts one in the
/// extensions of every request. When the response's body ends, fails or is dropped, or the handler
/// does, the layer settles each estimate with the meter's last value. With no value, they stand.
///
/// Clones share their value, so one can move into a stream. Set it as the stream goes, and a client
/// that hangs up pays for what it got.
///
/// ```
/// use axum::{Extension, Router, routing::post};
/// use tower_sliding_window::{Meter, Quota, SlidingWindowLayer, key};
///
/// async fn chat(Extension(meter): Extension<Meter>) -> &'static str {
///     meter.set(1_450);
///     "Hello!"
/// }
///
/// let tokens = SlidingWindowLayer::new(Quota::per_minute(10_000), key::Header::new("x-api-key"))
///     .estimate_fn(|_request| 900);
/// let app: Router = Router::new().route("/chat", post(chat)).layer(tokens);
/// ```
#[derive(Clone, Default)]
pub struct Meter(Arc<Reading>);

#[derive(Default)]
struct Reading {
    cost: AtomicU64,
    is_set: AtomicBool,
    is_settled: AtomicBool,
}

impl Meter {
    /// Reports the cost so far, in place of any earlier value.
    ///
    /// Once the request has been settled, this changes no charge and logs a warning.
    pub fn set(&self, cost: u64) {
        static LATE_THROTTLE: LazyLock<Throttle> = LazyLock::new(Throttle::default);
        self.0.cost.store(cost, SeqCst);
        self.0.is_set.store(true, SeqCst);
        if self.0.is_settled.load(SeqCst)
            && let Some(values) = LATE_THROTTLE.count(1)
        {
            tracing::warn!(
                values,
                "a meter was set after its response had ended, which is too late"
            );
        }
    }

    /// The last value, if there is one.
    pub fn get(&self) -> Option<u64> {
        self.0.is_set.load(SeqCst).then(|| self.0.cost.load(SeqCst))
    }

    /// The value to settle with.
    pub(super) fn close(&self) -> Option<u64> {
        self.0.is_settled.store(true, SeqCst);
        self.get()
    }
}

impl fmt::Debug for Meter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Meter").field(&self.get()).finish()
    }
}
