//! A group takes what it can from stock, and asks Redis about the rest in one call.

use std::sync::Arc;

use super::{Lookup, Prefetch};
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

impl Lookup {
    fn answer(&self) -> Option<(Decision, Receipt)> {
        match *self {
            Self::Hit(decision, receipt) => Some((decision, receipt)),
            Self::Miss(_) => None,
        }
    }
}

impl Prefetch {
    pub(in crate::store::redis) fn check_all(
        self: &Arc<Self>,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>> {
        let lookups: Vec<_> = checks.iter().map(|check| self.look_up(check, may_charge)).collect();
        let may_charge = may_charge
            && lookups.iter().filter_map(Lookup::answer).all(|(decision, _)| decision.is_allowed());
        let unanswered = checks.iter().zip(&lookups).filter_map(|(check, lookup)| match lookup {
            Lookup::Hit(..) => None,
            Lookup::Miss(Some(ticket)) if may_charge => Some((check, ticket.ahead)),
            Lookup::Miss(_) => Some((check, 0)),
        });
        if unanswered.clone().next().is_none() {
            if !may_charge {
                drop(self.spent(checks, &lookups));
            }
            return Reply::Ready(Ok(lookups.iter().map(Lookup::answer).collect()));
        }

        let asked: Vec<LocalCheck> = unanswered.clone().map(|(check, _)| check.into()).collect();
        let (call, mut spent) =
            (self.replica.call_for(unanswered, may_charge), self.spent(checks, &lookups));
        Reply::later(async move {
            let checked = spent.prefetch.replica.check(&call, &asked).await?;
            let is_admitted = |checked: &Checked| checked.decision.is_allowed();
            let is_charged = may_charge && !checked.is_empty() && checked.iter().all(is_admitted);
            if is_charged {
                spent.entries.clear();
            }
            let mut received = checked.iter().zip(&asked).zip(call.requests.iter());
            let answer = |lookup| {
                let Lookup::Miss(ticket) = lookup else { return lookup.answer() };
                let ((checked, check), (key, _)) = received.next()?;
                Some(match ticket {
                    Some(mut ticket) => ticket.complete(key, check, checked, is_charged),
                    None => (checked.decision, checked.receipt),
                })
            };
            Ok(lookups.into_iter().map(answer).collect())
        })
    }

    fn spent(self: &Arc<Self>, checks: &[Check<'_>], lookups: &[Lookup]) -> Spent {
        let entries = checks.iter().zip(lookups).filter_map(|(check, lookup)| {
            let (_, receipt) = lookup.answer().filter(|(decision, _)| decision.is_allowed())?;
            Some((self.replica.key(check.log), check.log.in_process(), receipt, check.cost))
        });
        Spent { prefetch: self.clone(), entries: entries.collect() }
    }
}
