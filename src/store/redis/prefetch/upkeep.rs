//! Returns the units whose time is up, from the client's thread.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::stocks::Stocks;
use super::{LONGEST_PERIOD, Prefetch};
use crate::quota::Nanos;
use crate::store::redis::settings::Settings;
use crate::sync::lock;

/// An idle replica's units go back at most this long after their time is up.
const TICK: Duration = Duration::from_millis(5);
const TICKS_BETWEEN_CLEAN_UPS: u32 = 50;

/// Stops the upkeep when it is dropped. Otherwise the upkeep could be the last owner of the client,
/// and the thread that drops the store would not wait for its refunds.
pub(in crate::store::redis) struct Upkeep(Arc<Mutex<bool>>);

impl Drop for Upkeep {
    fn drop(&mut self) {
        *lock(&self.0) = true;
    }
}

impl Prefetch {
    pub(in crate::store::redis) fn upkeep(&self) -> Upkeep {
        Upkeep(self.is_upkeep_stopped.clone())
    }

    pub(super) fn start_upkeep(self: &Arc<Self>) {
        if let Ok(client) = self.replica.client() {
            let (stocks, is_stopped) = (self.stocks.clone(), self.is_upkeep_stopped.clone());
            client.spawn(keep_up(Arc::downgrade(self), stocks, client.settings(), is_stopped));
        }
    }

    pub(in crate::store::redis) fn return_all(&self) {
        self.return_due(Nanos::MAX);
    }

    fn return_due(&self, now: Nanos) {
        let mut due = Vec::new();
        self.stocks.shards().for_each(|mut shard| due.extend(shard.take_due(now)));
        self.return_unspent(due);
    }
}

async fn keep_up(
    prefetch: Weak<Prefetch>,
    stocks: Arc<Stocks>,
    settings: Arc<Settings>,
    is_stopped: Arc<Mutex<bool>>,
) {
    for tick in (0..TICKS_BETWEEN_CLEAN_UPS).cycle() {
        if stocks.shards().all(|shard| shard.is_empty()) {
            stocks.in_use.notified().await;
        }
        tokio::time::sleep(TICK).await;
        let is_stopped = lock(&is_stopped);
        let Some(prefetch) = (!*is_stopped).then(|| prefetch.upgrade()).flatten() else { return };
        let now = settings.now();
        prefetch.return_due(now);
        if tick == 0 {
            let idle = 2 * prefetch.time.min(LONGEST_PERIOD);
            stocks.shards().for_each(|mut shard| shard.drop_idle(now, idle));
        }
    }
}

/// Returns the unspent units on shutdown.
impl Drop for Prefetch {
    fn drop(&mut self) {
        self.return_all();
    }
}
