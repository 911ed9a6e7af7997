//! One replica's side of each call: it asks Redis, and adds what the fallback knows.

use std::sync::{Arc, OnceLock};

use super::client::{Call, Client};
use super::script::{Answer, Request};
use super::settings::{OnFailure, Settings};
use crate::log::Stamp;
use crate::store::clock::Clock;
use crate::store::fallback::{Fallback, NOT_RECORDED};
use crate::store::id::LocalId;
use crate::store::{Receipt, Reply, Tally};
use crate::telemetry::{self, Throttle};
use crate::{Decision, Error, ErrorKind, Quota, Usage};

pub(super) struct Replica {
    pub(super) settings: Arc<Settings>,
    client: OnceLock<Client>,
    fallback: OnceLock<Fallback>,
    local_lines: Throttle,
    shed_lines: Throttle,
    loss_lines: Throttle,
}

/// A log's two names: in Redis, and in this process.
pub(super) struct Names {
    pub(super) key: String,
    pub(super) local: LocalId,
}

impl Replica {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            client: OnceLock::new(),
            fallback: OnceLock::new(),
            local_lines: Throttle::default(),
            shed_lines: Throttle::default(),
            loss_lines: Throttle::default(),
        }
    }

    /// The client starts on first use, so that setting a store up costs no thread.
    pub(super) fn client(&self) -> Result<&Client, Error> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let clock = self.settings.clock.clone().map(Clock::on_this_runtime);
        let client =
            Client::start(Arc::new(Settings { clock, ..Settings::clone(&self.settings) }))?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Local memory is kept only where it can be needed: in an outage, or after an eviction.
    fn fallback(&self) -> Option<&Fallback> {
        let Settings { on_failure, max_local_bytes, clock, .. } = &*self.settings;
        let is_needed = *on_failure == OnFailure::LimitLocally
            || self.client.get().is_some_and(Client::may_evict);
        let start = || Fallback::new(*max_local_bytes, clock.clone().unwrap_or_else(Clock::tokio));
        is_needed.then(|| self.fallback.get_or_init(start))
    }

    async fn call(&self, call: Arc<Call>) -> Result<Answer, Error> {
        let answer = self.client()?.send(call).await;
        if let Err(error) = &answer
            && error.kind() == ErrorKind::StoreBusy
            && let Some(calls) = self.shed_lines.count(1)
        {
            tracing::warn!(calls, "shedding load: {error}");
        }
        answer
    }

    pub(super) async fn check(
        &self,
        names: Names,
        quota: &Quota,
        cost: u64,
    ) -> Result<(Decision, Receipt), Error> {
        let call = Call::new(names.key, Request::check(quota, cost));
        let answer = match self.call(call.clone()).await {
            Ok(answer) => answer,
            Err(error) => return self.decide_alone(names.local, quota, cost, error),
        };
        let confirmed = match self.fallback() {
            Some(fallback) => {
                self.look_for_loss(fallback, names.local, &call.key, &answer).await;
                fallback
                    .confirm(names.local, (quota, cost), answer.tallies(), answer.sighting())
                    .ok()
            }
            None => None,
        };
        let from_redis = || (Decision::from_tallies(quota, cost, answer.tallies()), NOT_RECORDED);
        let (decision, local) = confirmed.unwrap_or_else(from_redis);
        if !decision.is_allowed()
            && let Some(refund) = call.undo(&answer)
        {
            // The refusal is this replica's, so Redis's charge goes. It needs no waiting for.
            drop(self.client()?.send(refund));
        }
        Ok((decision, receipt(answer.stamp(), local)))
    }

    fn decide_alone(
        &self,
        id: LocalId,
        quota: &Quota,
        cost: u64,
        cause: Error,
    ) -> Result<(Decision, Receipt), Error> {
        let (decision, stamp) = match (self.settings.on_failure, cause.kind(), self.fallback()) {
            (OnFailure::LimitLocally, ErrorKind::StoreUnavailable, Some(fallback)) => {
                fallback.check(id, quota, cost)?
            }
            (OnFailure::Allow, ErrorKind::StoreUnavailable | ErrorKind::StoreBusy, _) => {
                let empty = quota.windows().iter().map(|w| Tally { used: 0, wait_nanos: w.length });
                (Decision::from_tallies(quota, cost, empty), NOT_RECORDED)
            }
            _ => return Err(cause),
        };
        if let Some(checks) = self.local_lines.count(1) {
            tracing::warn!(checks, "this replica is deciding by itself: {cause}");
        }
        Ok((decision.into_local(cause.kind()), receipt(Stamp::default(), stamp)))
    }

    /// A log that has gone early was evicted, unless the server says that it never evicts. Then
    /// someone removed it or the server lost its data, and Redis's word stands.
    async fn look_for_loss(&self, fallback: &Fallback, id: LocalId, key: &str, answer: &Answer) {
        if !fallback.notices_loss(id, answer.sighting()) {
            return;
        }
        let asked = self.call(Call::new(key.to_owned(), Request::eviction_policy())).await;
        let policy = asked.map(|answer| answer.eviction_policy()).unwrap_or_default();
        if !policy.may_evict() {
            return;
        }
        fallback.cover_loss(id);
        telemetry::redis_log_lost();
        if let Some(logs) = self.loss_lines.count(1) {
            tracing::error!(
                logs,
                "Redis has lost a live log, so only replicas that knew it still count it: {policy}"
            );
        }
    }

    /// The refund is on its way when this returns.
    pub(super) fn refund(&self, names: Names, receipt: Receipt, cost: u64) -> Reply<()> {
        let Receipt([time, generation, local_time, local_generation]) = receipt;
        if let Some(fallback) = self.fallback() {
            fallback.refund(
                names.local,
                Stamp { time: local_time, generation: local_generation },
                cost,
            );
        }
        if generation == 0 || cost == 0 {
            return Reply::Ready(Ok(()));
        }
        let call = Call::new(names.key, Request::refund(cost, Stamp { time, generation }));
        let answer = self.client().map(|client| client.send(call));
        Reply::later(async { answer?.await.map(drop) })
    }

    pub(super) async fn usage(&self, names: Names, quota: &Quota) -> Result<Usage, Error> {
        let call = Call::new(names.key, Request::usage(quota));
        let answer = self.call(call.clone()).await?;
        let mut counts: Vec<_> = answer.tallies().map(|tally| tally.used).collect();
        if let Some(fallback) = self.fallback() {
            self.look_for_loss(fallback, names.local, &call.key, &answer).await;
            fallback.confirm_usage(names.local, quota, &mut counts, answer.sighting());
        }
        Ok(Usage::from_counts(quota, counts))
    }

    pub(super) async fn reset(&self, names: Names, request: Request) -> Result<(), Error> {
        let forgotten = self.fallback().map_or(Ok(()), |fallback| fallback.reset(names.local));
        self.call(Call::new(names.key, request)).await?;
        forgotten
    }
}

/// A receipt holds Redis's stamp and then this replica's. Redis never gives out generation 0.
fn receipt(shared: Stamp, local: Stamp) -> Receipt {
    Receipt([shared.time, shared.generation, local.time, local.generation])
}
