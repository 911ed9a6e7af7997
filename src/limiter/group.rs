//! The inside of a [`Charge`](super::Charge): a request's limits, from asking to settling.

use std::borrow::Cow;
use std::sync::Arc;

use super::Limiter;
use super::part::{ChargeState, Part};
use super::replies::{Boxed, all_done, finish_even_if_dropped};
use crate::few::Few;
use crate::store::{Receipt, Reply};
use crate::{Decision, Error, Key};

#[derive(Debug)]
pub(crate) struct Group<'a> {
    pub(super) parts: Few<Part<'a>>,
}

/// A future that owns a group, and returns it once it has been decided.
pub(crate) type Deciding = Boxed<Group<'static>>;

impl<'a> Group<'a> {
    #[inline]
    pub(crate) fn new() -> Self {
        Self { parts: Few::Empty }
    }

    #[inline]
    pub(crate) fn reserve(&mut self, parts: usize) {
        self.parts.reserve(parts.min(Limiter::MAX_GROUP));
    }

    /// Adds a part for `limiter` and `key`, at a cost of 1.
    #[inline(always)]
    pub(crate) fn add(&mut self, limiter: &'a Limiter, key: Key) -> &mut Part<'a> {
        self.parts.push_with(|| Part::new(Cow::Borrowed(limiter), key)).refresh_quota()
    }

    /// Moves the answers and charges to a group that owns its limiters, and so can be stored.
    #[inline(always)]
    pub(crate) fn take(&mut self) -> Group<'static> {
        let parts = match &mut *self.parts {
            [part] => Few::One(part.take()),
            parts => parts.iter_mut().map(Part::take).collect(),
        };
        Group { parts }
    }

    #[inline]
    pub(crate) fn parts(&self) -> &[Part<'a>] {
        &self.parts
    }

    /// If the same layer has already asked about the last part's log, merges the two: the higher
    /// cost, under both quotas.
    pub(crate) fn merge_last_if_repeated(&mut self) {
        let Some((last, earlier)) = self.parts.split_last_mut() else { return };
        let is_same = |part: &&mut Part| {
            part.member_index == last.member_index
                && Arc::ptr_eq(&part.limiter.0, &last.limiter.0)
                && part.log() == last.log()
        };
        let Some(first) = earlier.iter_mut().find(is_same) else { return };
        if first.quota() != last.quota() {
            // With too many windows between them, the two stay apart and the group reports it.
            let Ok(both) = first.quota().checked_and(*last.quota()) else { return };
            first.set_quota(both);
        }
        first.cost = first.cost.max(last.cost);
        self.parts.drop_last();
    }

    #[inline]
    pub(crate) fn sort_by_member(&mut self) {
        if !self.parts.is_sorted_by_key(|part| part.member_index) {
            self.parts.sort_by_key(|part| part.member_index);
        }
    }

    /// Gives each part its answer, and counts that in the metrics. It returns a future if that takes
    /// time. `may_wait` is whether any part has a `max_wait`.
    #[inline]
    pub(crate) fn decide(&mut self, may_wait: bool) -> Option<Deciding> {
        let later = if may_wait { self.ask_or_wait() } else { self.ask() };
        let Some(later) = later else {
            self.record_metrics();
            return None;
        };
        Some(Box::pin(async move {
            let mut group = later.await;
            group.record_metrics();
            group
        }))
    }

    /// If the group is refused, the limits that had room do not count the request as allowed.
    #[inline]
    fn record_metrics(&mut self) {
        let has_passed = cfg!(feature = "metrics") && self.may_pass();
        for part in self.parts.iter_mut().filter(|_| cfg!(feature = "metrics")) {
            let counters = &part.limiter.0.counters;
            match &part.answer {
                Some(Ok(decision)) if decision.is_allowed() && !has_passed => {}
                Some(Ok(decision)) => counters.decision(decision, part.is_dry_run),
                Some(Err(error)) => counters.error(error.kind()),
                None => {}
            }
            part.count_charge();
        }
    }

    /// Asks the stores once, without waiting for room. Returns a future if their answers take time.
    #[inline(always)]
    pub(super) fn ask(&mut self) -> Option<Deciding> {
        let part = match &mut *self.parts {
            [] => return None,
            [part] => part,
            _ => return self.ask_in_batches(),
        };
        if let Some(memory) = &part.limiter.0.memory {
            part.checked(memory.check_now(part.log(), part.quota(), part.cost));
            return None;
        }
        if let Err(error) = part.validate() {
            part.checked(Err(error));
            return None;
        }
        match part.check() {
            Reply::Ready(answer) => part.checked(answer),
            Reply::Later(answer) => return Some(self.when_checked(answer)),
        }
        None
    }

    fn when_checked(&mut self, answer: Boxed<Result<(Decision, Receipt), Error>>) -> Deciding {
        // If the caller goes away, a slot, an estimate or a waiter's charge must be refunded. A
        // plain check is just dropped, which lets its store withdraw it unsent.
        let needs_undo = self.parts.iter().any(|it| it.needs_settling() || !it.max_wait.is_zero());
        let mut group = self.take();
        let checked = Box::pin(async move {
            let answer = answer.await;
            group.parts[0].checked(answer);
            group
        });
        if needs_undo { undone_if_dropped(checked) } else { checked }
    }

    /// Whether no enforced limit has refused or failed.
    #[inline]
    pub(crate) fn may_pass(&self) -> bool {
        !self.parts.iter().any(Part::blocks_group)
    }

    /// The enforced limit whose answer is the group's. A refusal comes before an error, and that
    /// before an admission.
    #[inline]
    pub(crate) fn deciding_part(&self) -> Option<&Part<'a>> {
        match &*self.parts {
            [part] => (!part.is_dry_run).then_some(part),
            _ => self.most_important_part(),
        }
    }

    fn most_important_part(&self) -> Option<&Part<'a>> {
        let importance =
            |part: &Part| (part.blocks_group(), part.decision().map(Decision::importance));
        let answered = self.parts.iter().filter(|part| part.answer.is_some() && !part.is_dry_run);
        answered.reduce(|most, part| if importance(part) > importance(most) { part } else { most })
    }

    /// Whether it has an estimate to settle or a slot to free.
    #[inline]
    pub(crate) fn has_unsettled_parts(&self) -> bool {
        self.parts
            .iter()
            .any(|part| part.needs_settling() && matches!(part.charge, ChargeState::Charged(_)))
    }

    /// Starts to refund the parts that are meant. Returns a future if that takes time, whose result
    /// must then go to [`Self::count_refunds`].
    pub(crate) fn refund_now(
        &mut self,
        is_meant: impl Fn(&Part) -> bool,
    ) -> Option<Boxed<Result<(), Error>>> {
        match self.refund_where(is_meant) {
            Reply::Ready(result) => self.count_refunds(result),
            Reply::Later(refunds) => return Some(refunds),
        }
        None
    }

    /// Adds the refunded units back to each decision's `remaining`, unless the refunds failed.
    pub(crate) fn count_refunds(&mut self, result: Result<(), Error>) {
        for Part { charge, answer, cost, .. } in self.parts.iter_mut().filter(|_| result.is_ok()) {
            if let (ChargeState::Refunded, Some(Ok(decision))) = (*charge, answer) {
                (*decision, *charge) = (decision.uncharged(*cost), ChargeState::Nothing);
            }
        }
    }

    pub(super) fn refund_where(&mut self, is_meant: impl Fn(&Part) -> bool) -> Reply<()> {
        all_done(self.parts.iter_mut().filter(|part| is_meant(part)).map(Part::refund))
    }

    /// Starts to replace every estimate with `cost`, and to free the slots in flight. That goes on by
    /// itself, and a failure is logged and counted.
    pub(crate) fn settle_in_background(&mut self, cost: u64) {
        drop(self.settle_where(cost, |_| true));
    }

    pub(super) fn settle_where(
        &mut self,
        cost: u64,
        is_meant: impl Fn(&Part) -> bool,
    ) -> Reply<()> {
        // Estimates go first, so that whoever gets a freed slot finds the true cost.
        let estimates = self.parts.iter_mut().filter(|part| part.is_estimate() && is_meant(part));
        let settled = all_done(estimates.map(|part| part.settle(cost)));
        all_done([settled, self.refund_where(|part| part.quota().is_in_flight() && is_meant(part))])
    }
}

/// If the future is dropped, a task finishes the decision and refunds whatever it charged.
pub(super) fn undone_if_dropped(deciding: Deciding) -> Deciding {
    Box::pin(finish_even_if_dropped(deciding, |mut group| drop(group.refund_where(|_| true))))
}
