//! Charges all the limits of a group, or none.
//!
//! The limits of one store make a batch, which that store checks in one atomic step. If there are
//! several batches, each is charged by itself, and all are taken back if one refuses.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::part::{Hold, Part, SharedLog, unanswered};
use super::replies::{Boxed, finish_even_if_dropped, join};
use super::{Charge, Limiter};
use crate::few::Few;
use crate::store::{Check, Receipt, Reply};
use crate::{Decision, Error};

/// Some of a group's parts, with a bit for each.
#[derive(Clone, Copy, PartialEq)]
struct Batch(u32);

const _: () = assert!(Limiter::MAX_GROUP <= u32::BITS as usize);

impl Batch {
    fn of(part: usize) -> Self {
        Self(1 << part)
    }

    fn parts(self) -> impl Iterator<Item = usize> + Clone {
        let len = (u32::BITS - self.0.leading_zeros()) as usize;
        (self.first()..len).filter(move |part| self.0 & Self::of(*part).0 != 0)
    }

    fn first(self) -> usize {
        self.0.trailing_zeros() as usize
    }
}

/// A decision for each log of a batch, with its receipt if it was charged. `None` if the store
/// cannot check these logs in one step.
type Answers = Option<Few<(Decision, Option<Receipt>)>>;

impl Charge {
    /// Gives each part its answer, and counts that in the metrics. If that takes time, the charge
    /// moves into the future that is returned.
    #[inline]
    pub(crate) fn decide(&mut self) -> Option<Boxed<Self>> {
        let may_wait = self.parts.iter().any(|part| !part.max_wait.is_zero());
        let later = if may_wait { self.ask_or_wait() } else { self.ask() };
        let Some(later) = later else {
            self.observe();
            return None;
        };
        Some(Box::pin(async move {
            let charge = later.await;
            charge.observe();
            charge
        }))
    }

    #[inline]
    fn observe(&self) {
        for part in self.parts.iter() {
            let counters = &part.limiter.0.counters;
            match &part.answer {
                Some(Ok(decision)) if decision.is_allowed() && !self.may_pass() => {}
                Some(Ok(decision)) => counters.decision(decision, part.is_dry_run),
                Some(Err(error)) => counters.error(error.kind()),
                None => {}
            }
        }
    }

    #[inline]
    pub(crate) fn may_pass(&self) -> bool {
        !self.parts.iter().any(Part::is_obstacle)
    }

    /// Puts the group to its stores once. It returns a future as [`Self::decide`] does.
    #[inline]
    pub(super) fn ask(&mut self) -> Option<Boxed<Self>> {
        let part = match &mut *self.parts {
            [] => return None,
            [part] => part,
            _ => return self.ask_several(),
        };
        let reply = match part.validate() {
            Ok(()) => part.check(),
            Err(error) => Reply::Ready(Err(error)),
        };
        match reply {
            Reply::Ready(answer) => part.checked(answer),
            Reply::Later(answer) => return Some(self.when_checked(answer)),
        }
        None
    }

    fn when_checked(&mut self, answer: Boxed<Result<(Decision, Receipt), Error>>) -> Boxed<Self> {
        // A plain check is left to its store, which may withdraw it before it is sent.
        let needs_undo = self.parts.iter().any(|it| it.is_provisional() || !it.max_wait.is_zero());
        let mut charge = self.take();
        let checked = Box::pin(async move {
            let answer = answer.await;
            charge.parts[0].checked(answer);
            charge
        });
        if needs_undo { undone_if_dropped(checked) } else { checked }
    }

    #[inline(never)]
    fn ask_several(&mut self) -> Option<Boxed<Self>> {
        if !self.prepare() {
            return None;
        }
        let mut asking = Box::pin(self.take().ask_batches());
        // Stores in memory answer at once, and then the caller needs no future.
        match asking.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(charge) => *self = charge,
            Poll::Pending => return Some(undone_if_dropped(asking)),
        }
        None
    }

    /// Finds what is wrong with the group before anything is charged. Returns whether it can go on.
    pub(super) fn prepare(&mut self) -> bool {
        if self.parts.len() > Limiter::MAX_GROUP {
            let message = format!("a request can have at most {} limits", Limiter::MAX_GROUP);
            self.parts
                .iter_mut()
                .for_each(|part| part.answer = Some(Err(Error::config(message.clone()))));
            return false;
        }
        for part in self.parts.iter_mut() {
            (part.answer, part.shared) = (part.validate().err().map(Err), None);
        }
        for later in 1..self.parts.len() {
            let is_twin = |&first: &usize| has_same_log(&self.parts[first], &self.parts[later]);
            if let Some(first) = (0..later).find(is_twin) {
                self.share_log(first, later);
            }
        }
        self.may_pass()
    }

    /// Parts that are about one log are judged by their total cost, under all of their windows.
    fn share_log(&mut self, first: usize, later: usize) {
        let total_cost = self.parts[first].total_cost().saturating_add(self.parts[later].cost);
        let quota = match self.parts[first].quota.checked_and(self.parts[later].quota) {
            Ok(quota) => quota,
            Err(flaw) => {
                let message = format!("a group asks one limiter about one key twice, and {flaw}");
                self.parts[later].answer = Some(Err(Error::config(message)));
                return;
            }
        };
        for (at, part) in self.parts.iter_mut().enumerate() {
            if at == first || at == later || part.shared.is_some_and(|it| it.first == first as u8) {
                part.shared =
                    Some(SharedLog { first: first as u8, is_repeat: at > first, total_cost });
                part.quota = quota;
            }
        }
    }

    fn batches(&self) -> Vec<Batch> {
        let mut batches = Vec::<Batch>::with_capacity(self.parts.len());
        for (at, part) in self.parts.iter().enumerate().filter(|(_, part)| part.answer.is_none()) {
            let store = atomic_store(part);
            let is_shared = |batch: &&mut Batch| atomic_store(&self.parts[batch.first()]) == store;
            match batches.iter_mut().filter(|_| store.is_some()).find(is_shared) {
                Some(batch) => batch.0 |= Batch::of(at).0,
                None => batches.push(Batch::of(at)),
            }
        }
        batches
    }

    async fn ask_batches(mut self) -> Self {
        let (mut unasked, mut has_looked) = (self.batches(), false);
        while !unasked.is_empty() {
            if !has_looked && self.may_pass() && self.should_look_first(&unasked) {
                has_looked = true;
                let mut unseen = unasked.clone();
                while !unseen.is_empty() {
                    unseen = self.ask_at_once(unseen, false).await;
                }
                if !self.may_pass() {
                    break;
                }
            }
            let next = match unasked.iter().position(|&batch| self.has_just_refused(batch)) {
                Some(at) if self.may_pass() => vec![unasked.remove(at)],
                _ => std::mem::take(&mut unasked),
            };
            unasked.extend(self.ask_at_once(next, true).await);
        }
        if !self.may_pass() {
            let taken_back = self.refund_where(|_| true).now();
            self.count_refunds(match taken_back {
                Ok(result) => result,
                Err(later) => later.await,
            });
        }
        self
    }

    fn has_just_refused(&self, batch: Batch) -> bool {
        let mut parts = batch.parts().map(|at| &self.parts[at]);
        parts.any(|part| !part.is_dry_run && part.limiter.0.refusals.contains(part.key))
    }

    /// Two batches cannot both go first. And where one log is charged in several steps, only a look
    /// at their total gives the right wait.
    fn should_look_first(&self, unasked: &[Batch]) -> bool {
        let is_share = |batch: &Batch| {
            batch.parts().count() == 1 && self.parts[batch.first()].shared.is_some()
        };
        unasked.iter().filter(|&&batch| self.has_just_refused(batch)).count() > 1
            || unasked.iter().any(is_share)
    }

    /// Once a limit has refused, the others are only looked at. Returns the single parts of each
    /// batch that its store could not check in one step.
    async fn ask_at_once(&mut self, batches: Vec<Batch>, may_charge: bool) -> Vec<Batch> {
        let (mut awaited, mut replies, mut split) = (Vec::new(), Vec::new(), Vec::new());
        for batch in batches {
            match self.send(batch, may_charge && self.may_pass()) {
                Reply::Ready(answers) => self.receive(batch, answers, &mut split),
                later => {
                    awaited.push(batch);
                    replies.push(later);
                }
            }
        }
        for (batch, answers) in awaited.into_iter().zip(join(replies).await) {
            self.receive(batch, answers, &mut split);
        }
        split
    }

    fn send(&self, batch: Batch, may_charge: bool) -> Reply<Answers> {
        let first = &self.parts[batch.first()];
        let store = first.limiter.0.store.extended().filter(|_| batch.parts().count() > 1);
        let Some(store) = store else {
            return if may_charge {
                first.check().and_then(|(decision, receipt)| {
                    Ok(Some(Few::One((decision, decision.is_allowed().then_some(receipt)))))
                })
            } else {
                let look = first.look(&first.quota, first.total_cost());
                look.and_then(|decision| Ok(Some(Few::One((decision, None)))))
            };
        };
        let logs = batch.parts().map(|at| &self.parts[at]).filter(|part| !part.is_repeat());
        let check =
            |part| Check { log: Part::log(part), quota: &part.quota, cost: part.total_cost() };
        let checks: Vec<_> = logs.map(check).collect();
        let costs: Vec<_> = checks.iter().map(|check| check.cost).collect();
        store.check_all(&checks, may_charge).and_then(move |answers| {
            let Some(answers) = answers else { return Ok(None) };
            if answers.len() != costs.len() {
                return Err(unanswered());
            }
            let is_charged = may_charge && answers.iter().all(|(it, _)| it.is_allowed());
            let answer = |((decision, receipt), cost): ((Decision, _), _)| match is_charged {
                true => (decision, Some(receipt)),
                false => (decision.uncharged(cost), None),
            };
            Ok(Some(answers.into_iter().zip(costs).map(answer).collect()))
        })
    }

    fn receive(&mut self, batch: Batch, answers: Result<Answers, Error>, split: &mut Vec<Batch>) {
        let answers = match answers {
            Ok(Some(answers)) => answers,
            Ok(None) => return split.extend(batch.parts().map(Batch::of)),
            Err(error) => {
                return batch
                    .parts()
                    .for_each(|at| self.parts[at].answer = Some(Err(error.clone())));
            }
        };
        let is_whole_group = batch.parts().count() == self.parts.len();
        let mut answers = answers.iter();
        for at in batch.parts() {
            let twin = self.parts[at].shared.map(|shared| usize::from(shared.first));
            let (answer, hold) = match twin.filter(|&twin| twin < at && at > batch.first()) {
                Some(twin) => (self.parts[twin].answer.clone(), self.parts[twin].hold),
                None => {
                    let Some(&(decision, receipt)) = answers.next() else { return };
                    (Some(Ok(decision)), receipt.map_or(Hold::Nothing, Hold::Charged))
                }
            };
            let part = &mut self.parts[at];
            (part.answer, part.hold) = (answer, hold);
            if let Some(decision) = part.decision().filter(|_| !is_whole_group) {
                part.limiter.0.refusals.note(part.key, part.cost, decision);
            }
        }
    }
}

fn undone_if_dropped(asking: Boxed<Charge>) -> Boxed<Charge> {
    Box::pin(finish_even_if_dropped(asking, |charge| drop(charge.refund())))
}

/// The store whose batch a part joins. A dry run stays apart, so that its refusal stops no other.
fn atomic_store(part: &Part) -> Option<usize> {
    Some(part.limiter.0.store.extended().filter(|_| !part.is_dry_run)?.id())
}

fn has_same_log(a: &Part, b: &Part) -> bool {
    let is_same_store = || match (atomic_store(a), atomic_store(b)) {
        (None, None) => Arc::ptr_eq(&a.limiter.0.store, &b.limiter.0.store),
        (a, b) => a == b,
    };
    a.log().key == b.log().key
        && a.limiter.name() == b.limiter.name()
        && !(a.is_dry_run || b.is_dry_run)
        && is_same_store()
}
