//! Charges all the limits of a group, or none.
//!
//! The limits of one store make a batch, which that store checks in one atomic step. If there are
//! several batches, each is charged by itself, and all are taken back if one refuses.

use std::sync::Arc;

use super::group::{Deciding, undone_if_dropped};
use super::part::{ChargeState, Part, SharedLog, unanswered};
use super::replies::{Boxed, join};
use super::{Group, Limiter};
use crate::store::{Check, Receipt, Reply};
use crate::{Decision, Error};

/// A bit set over a group's parts.
type PartSet = u32;

const _: () = assert!(Limiter::MAX_GROUP <= PartSet::BITS as usize);

fn indices(mut set: PartSet) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let first = (set != 0).then(|| set.trailing_zeros() as usize)?;
        set &= set - 1;
        Some(first)
    })
}

/// The state of a group whose batches are being sent.
struct Progress {
    /// The batch of each part.
    batches: [PartSet; Limiter::MAX_GROUP],
    unasked: PartSet,
    peek: Peek,
    /// The batches whose `replies` have not come.
    awaited: Vec<PartSet>,
    replies: Vec<Reply<Answers>>,
}

/// Whether the group is reading all its batches before it charges any.
#[derive(Clone, Copy, PartialEq)]
enum Peek {
    NotStarted,
    Running { unpeeked: PartSet },
    Over,
}

enum Answers {
    Checked(Decision, Receipt),
    Peeked(Decision),
    /// One for each log of the batch, and whether the store was allowed to charge them.
    All(Vec<(Decision, Receipt)>, bool),
    /// The store cannot check these logs in one step.
    Split,
}

impl Progress {
    fn batches_in(&self, set: PartSet) -> impl Iterator<Item = PartSet> {
        let firsts = indices(set).filter(|&at| self.batches[at].trailing_zeros() as usize == at);
        firsts.map(|at| self.batches[at])
    }
}

impl Group<'_> {
    #[inline(never)]
    pub(super) fn ask_in_batches(&mut self) -> Option<Deciding> {
        if self.admit_in_memory() || !self.prepare() {
            return None;
        }
        let mut progress = self.sort_into_batches();
        self.send_until_waiting(&mut progress);
        let mut refunds = None;
        if progress.awaited.is_empty() {
            refunds = Some(self.take_back_if_stopped()?);
        }
        let mut group = self.take();
        Some(undone_if_dropped(Box::pin(async move {
            while !progress.awaited.is_empty() {
                let answers = join(std::mem::take(&mut progress.replies)).await;
                for (batch, answers) in
                    std::mem::take(&mut progress.awaited).into_iter().zip(answers)
                {
                    group.receive(batch, answers, &mut progress);
                }
                group.send_until_waiting(&mut progress);
            }
            if let Some(refunds) = refunds.or_else(|| group.take_back_if_stopped()) {
                group.count_refunds(refunds.await);
            }
            group
        })))
    }

    fn take_back_if_stopped(&mut self) -> Option<Boxed<Result<(), Error>>> {
        if self.may_pass() { None } else { self.refund_now(|_| true) }
    }

    /// Finds what is wrong with the group before anything is charged. Returns whether it can go on.
    pub(super) fn prepare(&mut self) -> bool {
        if self.parts.len() > Limiter::MAX_GROUP {
            let most = Limiter::MAX_GROUP;
            let error = Error::config(format!("a request can have at most {most} limits"));
            self.parts.iter_mut().for_each(|part| part.answer = Some(Err(error.clone())));
            return false;
        }
        for part in self.parts.iter_mut() {
            (part.answer, part.shared) = (part.validate().err().map(Err), None);
        }
        for later in 1..self.parts.len() {
            let has_this_log =
                |&first: &usize| has_same_log(&self.parts[first], &self.parts[later]);
            if let Some(first) = (0..later).find(has_this_log) {
                self.share_log(first, later);
            }
        }
        self.may_pass()
    }

    /// Parts that are about one log are judged by their total cost, under all of their windows.
    fn share_log(&mut self, first: usize, later: usize) {
        let total_cost = self.parts[first].total_cost().saturating_add(self.parts[later].cost);
        let quota = match self.parts[first].quota().checked_and(*self.parts[later].quota()) {
            Ok(quota) => quota,
            Err(flaw) => {
                let message = format!("a group asks one limiter about one key twice, and {flaw}");
                self.parts[later].answer = Some(Err(Error::config(message)));
                return;
            }
        };
        for (at, part) in self.parts.iter_mut().enumerate() {
            if at == first || at == later || part.shared.is_some_and(|it| it.first == first as u8) {
                let is_repeat = at > first;
                part.shared = Some(SharedLog { first: first as u8, is_repeat, total_cost });
                part.quota_override = Some(Box::new(quota));
            }
        }
    }

    fn sort_into_batches(&self) -> Progress {
        let (mut batches, mut stores) = ([0; Limiter::MAX_GROUP], [None; Limiter::MAX_GROUP]);
        let mut unasked = 0;
        for (at, part) in self.parts.iter().enumerate().filter(|(_, part)| part.answer.is_none()) {
            stores[at] = atomic_store(part);
            let shares_store = |&other: &usize| stores[at].is_some() && stores[other] == stores[at];
            let batch =
                1 << at | indices(unasked).find(shares_store).map_or(0, |other| batches[other]);
            indices(batch).for_each(|other| batches[other] = batch);
            unasked |= 1 << at;
        }
        let (awaited, replies) = (Vec::new(), Vec::new());
        Progress { batches, unasked, peek: Peek::NotStarted, awaited, replies }
    }

    /// Asks until every batch is answered, or some replies must be waited for.
    fn send_until_waiting(&mut self, progress: &mut Progress) {
        while progress.awaited.is_empty() {
            let mut wave = self.next_wave(progress);
            let may_charge = !matches!(progress.peek, Peek::Running { .. });
            if wave == 0 {
                return;
            }
            while let Some(first) = indices(wave).next() {
                let batch = progress.batches[first];
                wave &= !batch;
                // Once a limit has refused, the others are only peeked at, for their waits.
                match self.send(batch, may_charge && self.may_pass()) {
                    Reply::Ready(answers) => self.receive(batch, answers, progress),
                    later => {
                        progress.awaited.push(batch);
                        progress.replies.push(later);
                    }
                }
            }
        }
    }

    /// Picks the batches to send next, in parallel. One that is likely to refuse goes first and
    /// alone, so that the others are not charged in vain.
    fn next_wave(&self, progress: &mut Progress) -> PartSet {
        if let Peek::Running { unpeeked } = &mut progress.peek {
            if *unpeeked != 0 {
                return std::mem::take(unpeeked);
            }
            progress.peek = Peek::Over;
            if !self.may_pass() {
                progress.unasked = 0;
            }
        }
        let (unasked, mut wave) = (progress.unasked, progress.unasked);
        if progress.batches_in(unasked).nth(1).is_some() && self.may_pass() {
            if progress.peek == Peek::NotStarted && self.should_peek_first(progress) {
                progress.peek = Peek::Running { unpeeked: 0 };
                return unasked;
            }
            let likely_to_refuse =
                progress.batches_in(unasked).find(|&it| self.is_likely_to_refuse(it));
            wave = likely_to_refuse.unwrap_or(unasked);
        }
        progress.unasked &= !wave;
        wave
    }

    fn should_peek_first(&self, progress: &Progress) -> bool {
        // If two batches are likely to refuse, charging the first could hold its room while the
        // second refuses.
        let mut likely =
            progress.batches_in(progress.unasked).filter(|&it| self.is_likely_to_refuse(it));
        // A log that is charged in several calls needs a peek at the total cost first, or the wait
        // is too short.
        let is_charged_apart =
            |at: usize| self.parts[at].is_repeat() && progress.batches[at] == 1 << at;
        likely.nth(1).is_some() || indices(progress.unasked).any(is_charged_apart)
    }

    fn is_likely_to_refuse(&self, batch: PartSet) -> bool {
        let mut parts = indices(batch).map(|at| &self.parts[at]);
        parts.any(|part| {
            part.has_queued || !part.is_dry_run && part.limiter.0.refusals.contains(part.key)
        })
    }

    fn send(&self, batch: PartSet, may_charge: bool) -> Reply<Answers> {
        let first = &self.parts[batch.trailing_zeros() as usize];
        let store = if batch.is_power_of_two() { None } else { first.limiter.0.store.extended() };
        if let Some(store) = store {
            let mut checks = Vec::with_capacity(batch.count_ones() as usize);
            for part in indices(batch).map(|at| &self.parts[at]).filter(|part| !part.is_repeat()) {
                checks.push(Check {
                    log: part.log(),
                    quota: part.quota(),
                    cost: part.total_cost(),
                });
            }
            let logs = checks.len();
            store.check_all(&checks, may_charge).and_then(move |answers| match answers {
                Some(answers) if answers.len() != logs => Err(unanswered()),
                Some(answers) => Ok(Answers::All(answers, may_charge)),
                None => Ok(Answers::Split),
            })
        } else if may_charge {
            first.check().and_then(|(decision, receipt)| Ok(Answers::Checked(decision, receipt)))
        } else {
            first.peek(first.quota(), first.total_cost()).and_then(|it| Ok(Answers::Peeked(it)))
        }
    }

    fn receive(
        &mut self,
        batch: PartSet,
        answers: Result<Answers, Error>,
        progress: &mut Progress,
    ) {
        let first = &mut self.parts[batch.trailing_zeros() as usize];
        match answers {
            Ok(Answers::Checked(decision, receipt)) => first.checked(Ok((decision, receipt))),
            Ok(Answers::Peeked(decision)) => first.answer = Some(Ok(decision)),
            Ok(Answers::All(answers, may_charge)) => self.receive_all(batch, &answers, may_charge),
            Ok(Answers::Split) => {
                indices(batch).for_each(|at| progress.batches[at] = 1 << at);
                match &mut progress.peek {
                    Peek::Running { unpeeked } => *unpeeked |= batch,
                    _ => progress.unasked |= batch,
                }
                return;
            }
            Err(error) => indices(batch).for_each(|at| self.parts[at].checked(Err(error.clone()))),
        }
        if (batch.count_ones() as usize) < self.parts.len() {
            indices(batch).for_each(|at| self.parts[at].note_room());
        }
    }

    fn receive_all(&mut self, batch: PartSet, answers: &[(Decision, Receipt)], may_charge: bool) {
        let is_charged = may_charge && answers.iter().all(|(decision, _)| decision.is_allowed());
        let mut answers = answers.iter();
        for at in indices(batch) {
            if let Some(SharedLog { first, is_repeat: true, .. }) = self.parts[at].shared {
                let first = &self.parts[usize::from(first)];
                let (answer, charge) = (first.answer.clone(), first.charge);
                (self.parts[at].answer, self.parts[at].charge) = (answer, charge);
            } else if let (part, Some(&(decision, receipt))) = (&mut self.parts[at], answers.next())
            {
                if is_charged {
                    (part.answer, part.charge) =
                        (Some(Ok(decision)), ChargeState::Charged(receipt));
                } else {
                    part.answer = Some(Ok(decision.uncharged(part.total_cost())));
                }
            }
        }
    }
}

/// The id of the store whose batch a part joins. A dry run gets a batch of its own, so that its
/// refusal stops no other limit.
fn atomic_store(part: &Part) -> Option<usize> {
    Some(part.limiter.0.store.extended().filter(|_| !part.is_dry_run)?.id())
}

fn has_same_log(a: &Part, b: &Part) -> bool {
    let is_same_store = || match (atomic_store(a), atomic_store(b)) {
        (None, None) => Arc::ptr_eq(&a.limiter.0.store, &b.limiter.0.store),
        (a, b) => a == b,
    };
    a.log() == b.log() && !(a.is_dry_run || b.is_dry_run) && is_same_store()
}
