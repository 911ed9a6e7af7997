//! One limit of a group: what is asked of it, its answer, and what it still holds.

use std::borrow::Cow;
use std::time::Duration;

use super::Limiter;
use crate::quota::Nanos;
use crate::store::{Check, LogId, Receipt, Reply, Tally};
use crate::telemetry::Correction;
use crate::{Decision, Error, Key, Quota};

#[derive(Debug)]
pub(crate) struct Part<'a> {
    /// Borrowed where possible, because threads contend for its reference count.
    pub(crate) limiter: Cow<'a, Limiter>,
    pub(crate) key: Key,
    /// `None` means the limiter's initial quota. Boxed, to keep most parts small.
    pub(super) quota_override: Option<Box<Quota>>,
    pub(crate) cost: u64,
    /// Which of the joined layers asked.
    pub(crate) member_index: usize,
    /// A dry run holds no other limit back.
    pub(crate) is_dry_run: bool,
    /// How long the request may wait for this limit.
    pub(crate) max_wait: Duration,
    /// `None` if this limit was not asked.
    pub(crate) answer: Option<Result<Decision, Error>>,
    pub(super) pricing: Pricing,
    pub(super) has_plan_quota: bool,
    /// The length of the quota's ban, while that is removed so that waiting does not start it.
    pub(super) deferred_ban: Nanos,
    /// Whether the request has stood in this limit's line.
    pub(super) has_queued: bool,
    /// Set if other parts of the group are about the same log.
    pub(super) shared: Option<SharedLog>,
    pub(super) charge: ChargeState,
    /// Whether its charge is in the metrics. One that is refunded before the group's decision never
    /// is.
    is_counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pricing {
    Fixed,
    Estimate,
    /// The cost given to `Limiter::charge`. It can be settled, but a basic store accepts it too,
    /// since most callers never do.
    EstimateOnAnyStore,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct SharedLog {
    /// The first of those parts.
    pub(super) first: u8,
    pub(super) is_repeat: bool,
    pub(super) total_cost: u64,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum ChargeState {
    /// It was never charged, or it has been settled.
    Nothing,
    Charged(Receipt),
    Refunded,
}

impl<'a> Part<'a> {
    /// [`Self::refresh_quota`] comes next.
    #[inline(always)]
    pub(super) fn new(limiter: Cow<'a, Limiter>, key: Key) -> Self {
        Self {
            quota_override: None,
            limiter,
            key,
            cost: 1,
            member_index: 0,
            is_dry_run: false,
            answer: None,
            pricing: Pricing::Fixed,
            has_plan_quota: false,
            max_wait: Duration::ZERO,
            deferred_ban: 0,
            has_queued: false,
            shared: None,
            charge: ChargeState::Nothing,
            is_counted: false,
        }
    }

    /// Moves the answer and the charge to a part that owns its limiter.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Part<'static> {
        Part {
            limiter: Cow::Owned(Limiter::clone(&self.limiter)),
            answer: self.answer.take(),
            charge: std::mem::replace(&mut self.charge, ChargeState::Nothing),
            key: self.key,
            quota_override: self.quota_override.take(),
            cost: self.cost,
            member_index: self.member_index,
            is_dry_run: self.is_dry_run,
            max_wait: self.max_wait,
            pricing: self.pricing,
            has_plan_quota: self.has_plan_quota,
            deferred_ban: self.deferred_ban,
            has_queued: self.has_queued,
            shared: self.shared,
            is_counted: self.is_counted,
        }
    }

    /// Picks up a change by `set_quota`, unless the part has a plan's quota.
    #[inline]
    pub(super) fn refresh_quota(&mut self) -> &mut Self {
        if let Some(quota) = self.limiter.0.changed_quota.get().filter(|_| !self.has_plan_quota) {
            (self.quota_override, self.deferred_ban) = (Some(Box::new(**quota.load())), 0);
        }
        self
    }

    #[inline]
    pub(crate) fn set_cost(&mut self, cost: u64, is_estimate: bool) {
        self.cost = cost;
        self.pricing = if is_estimate { Pricing::Estimate } else { Pricing::Fixed };
    }

    #[inline]
    pub(crate) fn set_quota(&mut self, quota: Quota) {
        (self.quota_override, self.has_plan_quota) = (Some(Box::new(quota)), true);
    }

    #[inline]
    pub(crate) fn quota(&self) -> &Quota {
        self.quota_override.as_deref().unwrap_or(&self.limiter.0.initial_quota)
    }

    #[inline]
    pub(super) fn log(&self) -> LogId<'_> {
        self.limiter.log(self.key, self.quota())
    }

    #[inline]
    pub(crate) fn decision(&self) -> Option<&Decision> {
        self.answer.as_ref()?.as_ref().ok()
    }

    /// Whether this limit has refused or failed, and so stops its group.
    #[inline]
    pub(super) fn blocks_group(&self) -> bool {
        let stops = |answer: &Result<_, _>| !answer.as_ref().is_ok_and(Decision::is_allowed);
        !self.is_dry_run && self.answer.as_ref().is_some_and(stops)
    }

    /// Whether an earlier part is about the same log, and so has the same decision.
    #[inline]
    pub(crate) fn is_repeat(&self) -> bool {
        self.shared.is_some_and(|shared| shared.is_repeat)
    }

    #[inline]
    pub(crate) fn uses_initial_quota(&self) -> bool {
        self.quota_override.is_none()
    }

    /// Updates the limiter's hint of whether this key is at its limit.
    #[inline]
    pub(super) fn note_room(&self) {
        self.decision().inspect(|it| self.limiter.0.refusals.note(self.key, self.cost, it));
    }

    /// What the whole group asks of this log.
    pub(super) fn total_cost(&self) -> u64 {
        self.shared.map_or(self.cost, |shared| shared.total_cost)
    }

    /// Whether it is meant to be settled or freed when the request is done.
    #[inline]
    pub(super) fn needs_settling(&self) -> bool {
        self.pricing == Pricing::Estimate || self.quota().is_in_flight()
    }

    pub(super) fn is_estimate(&self) -> bool {
        self.pricing != Pricing::Fixed && !self.quota().is_in_flight()
    }

    /// Fails where the store cannot do what is asked.
    #[inline]
    pub(super) fn validate(&self) -> Result<(), Error> {
        if self.pricing == Pricing::Estimate {
            self.limiter.extended("settle estimates")?;
        } else if self.deferred_ban > 0 {
            self.limiter.extended("hold bans")?;
        }
        self.limiter.can_enforce(self.quota())
    }

    #[inline]
    pub(super) fn check(&self) -> Reply<(Decision, Receipt)> {
        self.limiter.0.store.check(self.log(), self.quota(), self.cost)
    }

    #[inline(always)]
    pub(super) fn checked(&mut self, answer: Result<(Decision, Receipt), Error>) {
        if let Ok((decision, receipt)) = &answer
            && decision.is_allowed()
        {
            self.charge = ChargeState::Charged(*receipt);
        }
        self.answer = Some(answer.map(|(decision, _)| decision));
    }

    /// What a check under `quota` would answer. It charges nothing, but a refusal starts the
    /// quota's ban.
    pub(super) fn peek(&self, quota: &Quota, cost: u64) -> Reply<Decision> {
        let Some(store) = self.limiter.0.store.extended() else {
            return Reply::later(peek_by_usage(
                Limiter::clone(&self.limiter),
                self.key,
                *quota,
                cost,
            ));
        };
        store.check_all(&[Check { log: self.log(), quota, cost }], false).and_then(move |answers| {
            let (decision, _) =
                answers.and_then(|mut answers| answers.pop()).ok_or_else(unanswered)?;
            Ok(decision.uncharged(cost))
        })
    }

    /// Puts its charge in the metrics, if there is one.
    #[inline]
    pub(super) fn count_charge(&mut self) {
        self.is_counted = matches!(self.charge, ChargeState::Charged(_));
        match (self.is_counted, self.quota().is_in_flight()) {
            (true, true) => self.limiter.0.counters.slots_changed(self.cost as f64),
            (true, false) => self.limiter.0.counters.charged(self.cost),
            (false, _) => {}
        }
    }

    fn count(&self, correction: Correction, units: u64) {
        match (self.is_counted, self.quota().is_in_flight()) {
            (true, true) => self.limiter.0.counters.slots_changed(-(units as f64)),
            (true, false) => self.limiter.0.counters.corrected(correction, units),
            (false, _) => {}
        }
    }

    /// Starts to take the whole charge back, if there is one.
    pub(super) fn refund(&mut self) -> Reply<()> {
        let ChargeState::Charged(receipt) = self.charge else { return Reply::Ready(Ok(())) };
        self.charge = ChargeState::Refunded;
        self.count(Correction::Refunded, self.cost);
        self.limiter.refund_units(self.log(), receipt, self.cost)
    }

    /// Starts to correct the charge to `cost`, if there is one.
    pub(super) fn settle(&mut self, cost: u64) -> Reply<()> {
        let ChargeState::Charged(receipt) = self.charge else { return Reply::Ready(Ok(())) };
        self.charge = if cost == 0 { ChargeState::Refunded } else { ChargeState::Nothing };
        let (limiter, log) = (&self.limiter, self.log());
        match limiter.extended("settle estimates") {
            _ if cost == self.cost => Reply::Ready(Ok(())),
            Ok(store) if cost > self.cost => {
                // A larger excess would change no decision, and could overflow a store's totals.
                let cost = (cost - self.cost).min(Quota::MAX_LIMIT + 1);
                self.count(Correction::SettledUp, cost);
                limiter.run_to_completion(
                    log.key,
                    store.record(Check { log, quota: self.quota(), cost }),
                )
            }
            // Any store can take a whole charge back.
            Err(error) if cost > 0 => Reply::Ready(Err(error)),
            _ => {
                self.count(Correction::SettledDown, self.cost - cost);
                limiter.refund_units(log, receipt, self.cost - cost)
            }
        }
    }
}

impl Drop for Part<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.quota().is_in_flight() {
            drop(self.refund());
        }
    }
}

/// [`Part::peek`] for a basic store. `usage` tells whether the cost fits, but only a check tells
/// the exact wait, and that is refunded if it happens to be admitted.
async fn peek_by_usage(
    limiter: Limiter,
    key: Key,
    quota: Quota,
    cost: u64,
) -> Result<Decision, Error> {
    let (store, log) = (&limiter.0.store, limiter.log(key, &quota));
    let usage = store.usage(log, &quota).await?;
    let tallies = usage.windows().iter().map(|window| {
        let wait = if window.used() > 0 { window.reset_after() } else { window.length() };
        Tally { used: window.used(), wait_nanos: wait.as_nanos() as u64 }
    });
    let mut decision = Decision::from_tallies(&quota, cost, tallies);
    if decision.retry_after().is_some() {
        let receipt;
        (decision, receipt) = store.check(log, &quota, cost).await?;
        if decision.is_allowed() {
            limiter.refund_units(log, receipt, cost).await?;
        }
    }
    Ok(decision.uncharged(cost))
}

/// A custom store has broken the contract of `Extended::check_all`.
pub(super) fn unanswered() -> Error {
    Error::config("the store's `check_all` left a check unanswered")
}
