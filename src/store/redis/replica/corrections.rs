//! Refunds, settlements and bans, which wait out an outage.

use std::sync::Arc;
use std::time::Duration;

use super::{LEASED, Replica};
use crate::Error;
use crate::log::Stamp;
use crate::store::fallback::LocalCheck;
use crate::store::id::LocalId;
use crate::store::redis::script::{Call, Request};
use crate::store::{Receipt, Reply};

impl Replica {
    /// The call is on its way when this returns, and waits out an outage.
    fn submit_correction(&self, call: Arc<Call>) -> Reply<()> {
        let answer = self.client().map(|client| client.submit_correction(call));
        Reply::later(async { answer?.await.map(drop) })
    }

    /// Queues a correction that nobody waits for. It always follows an answer, so the client is
    /// running.
    pub(super) fn submit_detached(&self, call: Arc<Call>) {
        self.client.get().inspect(|client| client.submit_detached(call));
    }

    pub(in crate::store::redis) async fn flush(&self) -> Result<(), Error> {
        match self.client.get() {
            Some(client) => client.flush().await,
            None => Ok(()),
        }
    }

    /// Ends an entry whose units were taken ahead. This replica now counts those that were `spent`
    /// as its own admissions, and Redis gets back those that are `left`.
    pub(in crate::store::redis) fn close_entry(
        &self,
        key: String,
        spent: &LocalCheck,
        receipt: Receipt,
        left: u64,
    ) {
        let (on_redis, local) = stamps(receipt);
        if let Some(fallback) = self.fallback().filter(|_| spent.cost > 0) {
            fallback.record_since(spent, local);
        }
        if left > 0 {
            self.submit_detached(Call::new(key, Request::refund(left, on_redis)));
        }
    }

    pub(in crate::store::redis) fn refund(
        &self,
        key: String,
        id: LocalId,
        receipt: Receipt,
        cost: u64,
    ) -> Reply<()> {
        let (on_redis, local) = stamps(receipt);
        if let Some(fallback) = self.fallback() {
            fallback.refund(id, local, cost);
        }
        let entry = match on_redis.generation {
            0 => None,
            LEASED => {
                self.client.get().and_then(|client| client.leases.release(on_redis.time, cost))
            }
            _ => Some(on_redis),
        };
        match entry.filter(|_| cost > 0) {
            Some(entry) => self.submit_correction(Call::new(key, Request::refund(cost, entry))),
            None => Reply::Ready(Ok(())),
        }
    }

    pub(in crate::store::redis) fn record(&self, key: String, check: &LocalCheck) -> Reply<()> {
        self.fallback().inspect(|fallback| fallback.record(check));
        self.submit_correction(Call::new(key, Request::record(&check.quota, check.cost)))
    }

    pub(in crate::store::redis) fn ban(
        self: &Arc<Self>,
        key: String,
        id: LocalId,
        length: Duration,
    ) -> Reply<()> {
        let (replica, began) = (self.clone(), self.settings.now());
        self.start_fallback().ban(id, length);
        self.submit_correction(Call::new(key, Request::ban(length, began))).and_then(move |()| {
            // Ban again locally, since an older reply may have lifted the ban meanwhile.
            let waited = Duration::from_nanos(replica.settings.now().saturating_sub(began));
            replica.start_fallback().ban(id, length.saturating_sub(waited));
            Ok(())
        })
    }
}

/// An admission's entry on Redis, and the one in this replica's memory.
fn stamps(Receipt([time, generation, local_time, local_generation]): Receipt) -> (Stamp, Stamp) {
    (Stamp { time, generation }, Stamp { time: local_time, generation: local_generation })
}
