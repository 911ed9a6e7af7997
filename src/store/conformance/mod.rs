//! The tests that every [`Store`] must pass.
//!
//! ```
//! use tower_sliding_window::{MemoryStore, store::conformance};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() {
//! conformance::run(|clock| MemoryStore::new().clock(clock)).await;
//! # }
//! ```

mod extended;
mod group_model;
mod groups;
mod model;
mod scenarios;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::{Limiter, Quota, Store};

/// Runs fixed scenarios, and then seeded random ones against a naive model that keeps every
/// admission and recounts. It takes about 100,000 calls and needs a Tokio runtime.
///
/// Every store is tested with groups of limits. An [`Extended`](super::Extended) one is also tested
/// with settlements, bans and slots in flight, and any other must fail those with an error.
///
/// `open` makes a store that reads the time from the clock it is given, which moves in whole
/// microseconds. Every run uses new limiter names, so a server need not be empty.
///
/// # Panics
///
/// At the first wrong answer or error, with what was asked.
pub async fn run<S: Store>(open: impl FnOnce(Box<dyn Fn() -> Duration + Send + Sync>) -> S) {
    let micros = Arc::new(AtomicU64::new(Harness::FIRST_START));
    let shared = micros.clone();
    let store = Arc::new(open(Box::new(move || Duration::from_micros(shared.load(SeqCst)))));
    let mut harness = Harness { store, micros, start: Harness::FIRST_START };
    scenarios::run(&mut harness).await;
    groups::run(&mut harness).await;
    extended::run(&mut harness).await;
    model::run(&mut harness).await;
    group_model::run(&mut harness).await;
}

/// The store under test, and its clock.
struct Harness {
    store: Arc<dyn Store>,
    micros: Arc<AtomicU64>,
    start: u64,
}

impl Harness {
    const DAY: u64 = 86_400_000_000;
    /// As large as a real Unix time, where careless arithmetic on doubles loses microseconds.
    const FIRST_START: u64 = 20_000 * Self::DAY;

    /// A limiter with no history, at time 0. That is always a midnight, so slots line up with it.
    fn begin(&mut self, quota: Quota) -> Limiter {
        self.start = (self.micros.load(SeqCst) / Self::DAY + 1) * Self::DAY;
        self.set(Duration::ZERO);
        self.limiter(&format!("conformance-{:x}", fastrand::u64(..)), quota)
    }

    fn is_extended(&self) -> bool {
        self.store.extended().is_some()
    }

    /// A further limiter for the scenario that `first` has begun.
    fn beside(&self, first: &Limiter, suffix: &str, quota: Quota) -> Limiter {
        self.limiter(&format!("{}-{suffix}", first.name()), quota)
    }

    fn limiter(&self, name: &str, quota: Quota) -> Limiter {
        Limiter::with_store(name, quota, self.store.clone())
    }

    fn set(&self, time: Duration) {
        self.micros.store(self.start + time.as_micros() as u64, SeqCst);
    }
}
