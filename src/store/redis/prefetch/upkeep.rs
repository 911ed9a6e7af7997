//! Returns the units whose time is up, from the client's thread.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::stocks::Stocks;
use super::{LONGEST_PERIOD, Prefetch};
use crate::quota::Nanos;
use crate::store::redis::settings::Settings;

/// An idle replica's units go back at most this long after their time is up.
const TICK: Duration = Duration::from_millis(5);
const TICKS_BETWEEN_CLEAN_UPS: u32 = 50;

impl Prefetch {
    pub(super) fn start_upkeep(self: &Arc<Self>) {
        if let Ok(client) = self.replica.client() {
            client.spawn(keep_up(Arc::downgrade(self), self.stocks.clone(), client.settings()));
        }
    }

    fn return_due(&self, now: Nanos) {
        let mut due = Vec::new();
        self.stocks.shards().for_each(|mut shard| due.extend(shard.take_due(now)));
        self.return_unspent(due);
    }
}

async fn keep_up(prefetch: Weak<Prefetch>, stocks: Arc<Stocks>, settings: Arc<Settings>) {
    for tick in (0..TICKS_BETWEEN_CLEAN_UPS).cycle() {
        if stocks.shards().all(|shard| shard.is_empty()) {
            stocks.in_use.notified().await;
        }
        tokio::time::sleep(TICK).await;
        let Some(prefetch) = prefetch.upgrade() else { return };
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
        self.return_due(Nanos::MAX);
    }
}
