//! One replica's side of each call: it asks Redis, and adds what the fallback knows.

mod corrections;

use std::sync::{Arc, OnceLock};

use super::client::Client;
use super::script::{self, Answer, Answers, Call, Request};
use super::settings::{OnFailure, Settings};
use crate::few::Few;
use crate::log::Stamp;
use crate::store::clock::Clock;
use crate::store::fallback::{Fallback, LocalCheck, NOT_RECORDED, StampedDecision};
use crate::store::id::LocalId;
use crate::store::{Check, LogId, Receipt, Reply, Tally};
use crate::telemetry::{self, Throttle};
use crate::{Decision, Error, ErrorKind, Usage};

/// A receipt is `[time, generation]` on Redis, and then the same in this replica's log. The first
/// pair is zero if Redis has no entry. For slots in flight it is `[lease id, LEASED]`.
const LEASED: u64 = u64::MAX;

pub(super) struct Replica {
    pub(super) settings: Arc<Settings>,
    client: OnceLock<Client>,
    fallback: OnceLock<Fallback>,
    local_throttle: Throttle,
    shed_throttle: Throttle,
    loss_throttle: Throttle,
}

/// The answer to one check.
#[derive(Clone, Copy)]
pub(super) struct Checked {
    pub(super) decision: Decision,
    pub(super) receipt: Receipt,
    /// The units that its entry has beyond its cost.
    pub(super) ahead: u64,
}

impl Checked {
    /// When its entry was made, on Redis's clock.
    pub(super) fn redis_micros(&self) -> u64 {
        self.receipt.0[0]
    }
}

impl Replica {
    pub(super) fn new(settings: Settings) -> Self {
        Self {
            settings: Arc::new(settings),
            client: OnceLock::new(),
            fallback: OnceLock::new(),
            local_throttle: Throttle::default(),
            shed_throttle: Throttle::default(),
            loss_throttle: Throttle::default(),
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

    /// Local memory is kept only where it can be needed: in an outage, after an eviction, or once
    /// there has been a ban.
    fn fallback(&self) -> Option<&Fallback> {
        let is_needed = self.settings.on_failure == OnFailure::LimitLocally
            || self.client.get().is_some_and(Client::may_evict);
        if is_needed { Some(self.start_fallback()) } else { self.fallback.get() }
    }

    fn start_fallback(&self) -> &Fallback {
        let Settings { max_local_bytes, clock, .. } = &*self.settings;
        let start = || Fallback::new(*max_local_bytes, clock.clone().unwrap_or_else(Clock::tokio));
        self.fallback.get_or_init(start)
    }

    /// The fallback to update with these answers, if there is one. A ban starts one.
    fn fallback_for(&self, answers: &[Answer]) -> Option<&Fallback> {
        let has_ban = answers.iter().any(|answer| !answer.ban_left().is_zero());
        if has_ban { Some(self.start_fallback()) } else { self.fallback() }
    }

    async fn call(&self, call: &Arc<Call>) -> Result<Answers, Error> {
        let answer = self.client()?.run(call).await;
        if let Err(error) = &answer
            && error.kind() == ErrorKind::StoreBusy
            && let Some(calls) = self.shed_throttle.count(1)
        {
            tracing::warn!(calls, "shedding load: {error}");
        }
        answer
    }

    async fn call_one(&self, key: &str, request: Request) -> Result<Answer, Error> {
        let answers = self.call(&Call::new(key.to_owned(), request)).await?;
        Ok(answers.first().cloned().unwrap_or_default())
    }

    pub(super) fn key(&self, log: LogId<'_>) -> String {
        script::key_name(&self.settings.prefix, log)
    }

    /// A call of these checks, each with the units that it may take ahead.
    pub(super) fn call_for<'a>(
        &self,
        checks: impl IntoIterator<Item = (&'a Check<'a>, u64)>,
        may_charge: bool,
    ) -> Arc<Call> {
        let request = |(check, ahead): (&Check, u64)| {
            (self.key(check.log), Request::check(check.quota, check.cost).taking_ahead(ahead))
        };
        Call::of(checks.into_iter().map(request).collect(), may_charge)
    }

    pub(super) fn check_one(self: &Arc<Self>, check: &Check<'_>) -> Reply<(Decision, Receipt)> {
        let (replica, call, check) =
            (self.clone(), self.call_for([(check, 0)], true), check.into());
        Reply::later(async move {
            // Only a call with several keys can come back without answers.
            let checked = replica.check(&call, std::slice::from_ref(&check)).await?[0];
            Ok((checked.decision, checked.receipt))
        })
    }

    pub(super) fn check_all(
        self: &Arc<Self>,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        let call = self.call_for(checks.iter().map(|check| (check, 0)), may_charge);
        let (replica, checks) = (self.clone(), checks.iter().map(Into::into).collect::<Vec<_>>());
        Reply::later(async move {
            let checked = replica.check(&call, &checks).await?;
            let answers = checked.iter().map(|checked| (checked.decision, checked.receipt));
            Ok((!checked.is_empty()).then(|| answers.collect()))
        })
    }

    /// Runs a `call` of `checks`. There are no answers if its keys cannot be in one run.
    pub(super) async fn check(
        &self,
        call: &Arc<Call>,
        checks: &[LocalCheck],
    ) -> Result<Few<Checked>, Error> {
        let (decisions, answers) = match self.call(call).await {
            Ok(answers) if answers.is_empty() => return Ok(Few::default()),
            Ok(answers) => (self.reconcile(call, checks, &answers).await, answers),
            Err(error) => (self.decide_alone(checks, call.may_charge, error)?, Answers::default()),
        };
        let is_admitted = decisions.iter().all(|stamped| stamped.decision.is_allowed());
        if !is_admitted {
            // If Redis admitted what this replica refuses, refund that charge.
            call.undo(&answers).into_iter().for_each(|refund| self.submit_detached(refund));
        }
        let answer = |(at, (check, stamped)): (usize, (&LocalCheck, &StampedDecision))| {
            let (key, entry) = (&call.requests[at].0, answers.get(at).map(Answer::stamp));
            // A ban that this replica has started is one that Redis does not know of.
            if let Some(length) = check.quota.ban_length().filter(|_| stamped.decision.starts_ban())
            {
                self.submit_detached(Call::new(
                    key.clone(),
                    Request::ban(length, self.settings.now()),
                ));
            }
            let Stamp { mut time, mut generation } = entry.unwrap_or_default();
            if is_admitted
                && call.may_charge
                && check.quota.is_in_flight()
                && check.cost > 0
                && let Some(client) = self.client.get()
            {
                (time, generation) = (client.leases.take(key.clone(), check.cost, entry), LEASED);
            }
            let local = stamped.stamp;
            let decision =
                stamped.decision.starting_ban(answers.get(at).is_some_and(|it| it.starts_ban));
            let ahead = answers.get(at).filter(|_| is_admitted).map_or(0, |it| it.ahead);
            let receipt = Receipt([time, generation, local.time, local.generation]);
            Checked { decision, receipt, ahead }
        };
        Ok(checks.iter().zip(decisions.iter()).enumerate().map(answer).collect())
    }

    async fn reconcile(
        &self,
        call: &Call,
        checks: &[LocalCheck],
        answers: &[Answer],
    ) -> Few<StampedDecision> {
        let Some(fallback) = self.fallback_for(answers) else {
            let from_redis = |(check, answer): (&LocalCheck, &Answer)| {
                let decision = Decision::from_tallies(&check.quota, check.cost, answer.tallies());
                StampedDecision::new(decision, NOT_RECORDED)
            };
            return checks.iter().zip(answers).map(from_redis).collect();
        };
        if let ([check], [answer], true) = (checks, answers, call.may_charge)
            && let Some(stamped) = fallback.reconcile_known(check, &answer.for_fallback())
        {
            return Few::One(stamped);
        }
        for (((key, _), check), answer) in call.requests.iter().zip(checks).zip(answers) {
            if fallback.detects_lost_log(check.id, answer.version()) {
                Box::pin(self.handle_lost_log(fallback, check.id, key)).await;
            }
        }
        let from_redis: Few<_> = answers.iter().map(Answer::for_fallback).collect();
        fallback.decide(checks, &from_redis, call.may_charge)
    }

    /// Under every policy, a ban that this replica has seen holds.
    fn decide_alone(
        &self,
        checks: &[LocalCheck],
        may_charge: bool,
        cause: Error,
    ) -> Result<Few<StampedDecision>, Error> {
        let by_bans_only = || -> Few<_> {
            let decide = |LocalCheck { id, quota, cost }: &LocalCheck| {
                let empty = quota.windows().iter().map(|w| Tally { used: 0, wait_nanos: w.length });
                let ban_left = self.fallback().map(|it| it.ban_left(*id)).unwrap_or_default();
                let decision = Decision::from_tallies(quota, *cost, empty).with_ban(ban_left);
                StampedDecision::new(decision, NOT_RECORDED)
            };
            checks.iter().map(decide).collect()
        };
        let mut decisions = match (self.settings.on_failure, cause.kind()) {
            (OnFailure::LimitLocally, ErrorKind::StoreUnavailable) => {
                self.start_fallback().decide(checks, &[], may_charge)
            }
            (OnFailure::Allow, ErrorKind::StoreUnavailable | ErrorKind::StoreBusy) => {
                by_bans_only()
            }
            (OnFailure::Refuse, ErrorKind::StoreUnavailable) => Some(by_bans_only())
                .filter(|decisions| decisions.iter().any(|it| it.decision.is_banned()))
                .ok_or_else(|| cause.clone())?,
            _ => return Err(cause),
        };
        if let Some(checks) = self.local_throttle.count(1) {
            tracing::warn!(checks, "this replica is deciding by itself: {cause}");
        }
        decisions.iter_mut().for_each(|it| it.decision = it.decision.into_local(cause.kind()));
        Ok(decisions)
    }

    /// Treats a log that has gone early as evicted, unless the server says that it never evicts.
    /// Then someone deleted it or the server lost its data, and Redis's answer stands.
    async fn handle_lost_log(&self, fallback: &Fallback, id: LocalId, key: &str) {
        let asked = self.call_one(key, Request::eviction_policy()).await;
        let policy = asked.map(|answer| answer.eviction_policy()).unwrap_or_default();
        if !policy.may_evict() {
            return;
        }
        fallback.mark_log_lost(id);
        telemetry::redis_log_lost();
        if let Some(logs) = self.loss_throttle.count(1) {
            tracing::error!(
                logs,
                "Redis has lost a live log, so only replicas that knew it still count it: {policy}"
            );
        }
    }

    pub(super) async fn usage(&self, key: &str, check: &LocalCheck) -> Result<Usage, Error> {
        let answer = self.call_one(key, Request::usage(&check.quota)).await?;
        let Some(fallback) = self.fallback_for(std::slice::from_ref(&answer)) else {
            return Ok(Usage::from_tallies(&check.quota, answer.tallies()));
        };
        if fallback.detects_lost_log(check.id, answer.version()) {
            self.handle_lost_log(fallback, check.id, key).await;
        }
        Ok(fallback.reconcile_usage(check, &answer.for_fallback()))
    }

    pub(super) async fn reset(
        &self,
        key: &str,
        id: LocalId,
        request: Request,
    ) -> Result<(), Error> {
        let forgotten = self.fallback().map_or(Ok(()), |fallback| fallback.reset(id));
        self.call_one(key, request).await?;
        forgotten
    }
}
