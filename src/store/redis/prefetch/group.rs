//! A group takes what it can from stock, and asks Redis about the rest in one call.

use std::sync::Arc;

use super::{Found, Prefetch};
use crate::Decision;
use crate::store::fallback::LocalCheck;
use crate::store::id::LocalId;
use crate::store::redis::replica::Checked;
use crate::store::{Check, Receipt, Reply};

/// What a group has spent from stock. Dropping this puts it back.
struct Spent {
    prefetch: Arc<Prefetch>,
    entries: Vec<(String, LocalId, Receipt, u64)>,
}

impl Drop for Spent {
    fn drop(&mut self) {
        for (key, id, receipt, cost) in self.entries.drain(..) {
            drop(self.prefetch.refund(|| key, id, receipt, cost));
        }
    }
}

impl Found {
    fn answer(&self) -> Option<(Decision, Receipt)> {
        match *self {
            Self::Answer(decision, receipt) => Some((decision, receipt)),
            Self::Nothing(_) => None,
        }
    }
}

impl Prefetch {
    pub(in crate::store::redis) fn check_all(
        self: &Arc<Self>,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        let found: Vec<_> = checks.iter().map(|check| self.find(check, may_charge)).collect();
        let may_charge = may_charge
            && found.iter().filter_map(Found::answer).all(|(decision, _)| decision.is_allowed());
        let unanswered = checks.iter().zip(&found).filter_map(|(check, found)| match found {
            Found::Answer(..) => None,
            Found::Nothing(Some(ticket)) if may_charge => Some((check, ticket.ahead)),
            Found::Nothing(_) => Some((check, 0)),
        });
        if unanswered.clone().next().is_none() {
            if !may_charge {
                drop(self.spent(checks, &found));
            }
            return Reply::Ready(Ok(found.iter().map(Found::answer).collect()));
        }

        let asked: Vec<LocalCheck> = unanswered.clone().map(|(check, _)| check.into()).collect();
        let (call, mut spent) =
            (self.replica.call_for(unanswered, may_charge), self.spent(checks, &found));
        Reply::later(async move {
            let checked = spent.prefetch.replica.check(&call, &asked).await?;
            let is_admitted = |checked: &Checked| checked.decision.is_allowed();
            let is_charged = may_charge && !checked.is_empty() && checked.iter().all(is_admitted);
            if is_charged {
                spent.entries.clear();
            }
            let mut heard = checked.iter().zip(&asked).zip(call.requests.iter());
            let answer = |found| {
                let Found::Nothing(ticket) = found else { return found.answer() };
                let ((checked, check), (key, _)) = heard.next()?;
                Some(match ticket {
                    Some(mut ticket) => ticket.hear(key, check, checked, is_charged),
                    None => (checked.decision, checked.receipt),
                })
            };
            Ok(found.into_iter().map(answer).collect())
        })
    }

    fn spent(self: &Arc<Self>, checks: &[Check<'_>], found: &[Found]) -> Spent {
        let entries = checks.iter().zip(found).filter_map(|(check, found)| {
            let (_, receipt) = found.answer().filter(|(decision, _)| decision.is_allowed())?;
            Some((self.replica.key(check.log), check.log.in_process(), receipt, check.cost))
        });
        Spent { prefetch: self.clone(), entries: entries.collect() }
    }
}
