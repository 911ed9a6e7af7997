//! Answers a busy key's checks from units that were charged to Redis ahead.
//!
//! In counter mode a unit counts from the end of its slot, so it makes no difference when in that
//! slot it is spent. A check that finds no units goes to Redis, and may bring some back with it.

mod demand;
mod group;
mod stock;
mod stocks;
mod upkeep;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

use spin::mutex::SpinMutexGuard;

use self::demand::Demand;
use self::stock::{Fetch, Held};
use self::stocks::{Shard, Stocks};
use super::replica::{Checked, Replica};
use crate::quota::Nanos;
use crate::store::fallback::LocalCheck;
use crate::store::id::LocalId;
use crate::store::{Check, Receipt, Reply};
use crate::{Decision, Quota};

/// Demand from longer ago than this says little of what is to come.
const LONGEST_PERIOD: Nanos = 1_000_000_000;
/// Units are given up this fraction of their time early, since two clocks never run quite alike.
const DRIFT: Nanos = 1_000;

pub(super) struct Prefetch {
    replica: Arc<Replica>,
    /// How long an answer from Redis may serve.
    time: Nanos,
    /// About how far Redis's clock is ahead of this replica's, in wrapping microseconds. It only helps
    /// to guess how much to take.
    clock_offset: AtomicU64,
    stocks: Arc<Stocks>,
    upkeep: Once,
}

/// What the stock has for a check.
enum Found {
    Answer(Decision, Receipt),
    /// Redis must be asked. There is a ticket if the stock wants to hear the answer.
    Nothing(Option<Ticket>),
}

/// A check on its way to Redis.
struct Ticket {
    prefetch: Arc<Prefetch>,
    id: LocalId,
    /// A time before the script reads Redis's clock.
    sent: Nanos,
    /// The units to take ahead.
    ahead: u64,
    corrections: u32,
    is_first_lately: bool,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.ahead > 0
            && let Some(stock) = self.prefetch.stocks.shard(self.id).get(self.id)
        {
            stock.fetch = Fetch::None;
        }
    }
}

impl Prefetch {
    pub(super) fn new(replica: Arc<Replica>, time: Nanos) -> Self {
        let (clock_offset, stocks) = (AtomicU64::new(0), Arc::new(Stocks::new()));
        Self { replica, time, clock_offset, stocks, upkeep: Once::new() }
    }

    /// The span of demand that says how much to take, unless a window of `quota` is exact.
    #[inline]
    fn period(&self, quota: &Quota) -> Option<Nanos> {
        let finest_slot = quota.windows().iter().map(|window| window.slot).min()?;
        (finest_slot > 0).then(|| finest_slot.min(self.time).min(LONGEST_PERIOD))
    }

    #[inline]
    pub(super) fn check(self: &Arc<Self>, check: &Check<'_>) -> Reply<(Decision, Receipt)> {
        match self.find(check, true) {
            Found::Answer(decision, receipt) => Reply::Ready(Ok((decision, receipt))),
            Found::Nothing(ticket) => self.ask(check, ticket),
        }
    }

    #[inline(never)]
    fn ask(&self, check: &Check<'_>, ticket: Option<Ticket>) -> Reply<(Decision, Receipt)> {
        let Some(mut ticket) = ticket else { return self.replica.check_one(check) };
        let (call, check) = (self.replica.call_for([(check, ticket.ahead)], true), check.into());
        Reply::later(async move {
            let replica = &ticket.prefetch.replica;
            let checked = replica.check(&call, std::slice::from_ref(&check)).await?[0];
            ticket.hear(call.key(), &check, &checked, checked.decision.is_allowed());
            Ok((checked.decision, checked.receipt))
        })
    }

    /// Spends the check's cost if the stock covers it. Unless the check `may_charge`, a stock that
    /// does not is left alone.
    #[inline]
    fn find(self: &Arc<Self>, check: &Check<'_>, may_charge: bool) -> Found {
        let Check { log, quota, cost } = *check;
        let Some(period) = self.period(quota) else {
            // The key may have units from before its quota changed.
            if may_charge {
                self.empty(log.in_process());
            }
            return Found::Nothing(None);
        };
        let (id, now) = (log.in_process(), self.replica.settings.now());
        let mut shard = self.stocks.shard(id);
        if let Some(stock) = shard.get(id)
            && let Some(held) = &mut stock.held
            && let Some(decision) = held.answer(quota, cost, now)
        {
            stock.last_asked = now;
            if decision.is_allowed() {
                stock.demand.add(cost, now, period);
            }
            return Found::Answer(decision, held.receipt);
        }
        Found::Nothing(may_charge.then(|| self.make_ticket(shard, check, now, period)).flatten())
    }

    #[inline(never)]
    fn make_ticket(
        self: &Arc<Self>,
        mut shard: SpinMutexGuard<'_, Shard>,
        &Check { log, quota, cost }: &Check<'_>,
        now: Nanos,
        period: Nanos,
    ) -> Option<Ticket> {
        let id = log.in_process();
        let is_first_lately = shard.get(id).is_none();
        if is_first_lately {
            if shard.is_empty() {
                self.stocks.in_use.notify_one();
            }
            shard.add(id, now);
        }
        let stock = shard.get(id)?;
        // Units that are not enough go back first, so that they cannot get this check refused.
        let unused = stock.held.take();
        if unused.as_ref().is_some_and(|held| held.check.quota != *quota) {
            stock.demand = Demand::default();
        }
        let wanted = self.worth_taking(stock.demand.recent(now, period), quota, now, period);
        // Units that another replica holds could start a ban on a client that has kept to its limit.
        let may_fetch = cost > 0 && wanted >= cost && quota.ban == 0 && stock.fetch == Fetch::None;
        if may_fetch {
            stock.fetch = Fetch::Running;
        }
        stock.last_asked = now;
        let (ahead, corrections) = (if may_fetch { wanted } else { 0 }, stock.corrections);
        drop(shard);

        self.give_up(unused);
        self.upkeep.call_once(|| self.start_upkeep());
        Some(Ticket { prefetch: self.clone(), id, sent: now, ahead, corrections, is_first_lately })
    }

    /// A little less than the `demand` of one period would spend before the slot ends, because
    /// returning units costs Redis about as much as a check.
    fn worth_taking(&self, demand: u64, quota: &Quota, now: Nanos, period: Nanos) -> u64 {
        let redis_micros = (now / 1_000).wrapping_add(self.clock_offset.load(Relaxed));
        let lifetime = rest_of_slot(quota, redis_micros).min(period);
        (0.75 * demand as f64 * lifetime as f64 / period as f64) as u64
    }

    /// Returns what is left to Redis.
    fn give_up(&self, held: impl IntoIterator<Item = Box<Held>>) {
        for held in held.into_iter().filter(|held| held.taken > 0) {
            let (spent, Held { key, check, receipt, left, .. }) = (held.spent(), *held);
            self.replica.close_entry(key, &LocalCheck { cost: spent, ..check }, receipt, left);
        }
    }

    /// A refund goes into the stock that its units came from, if that is still there.
    pub(super) fn refund(
        &self,
        key: impl FnOnce() -> String,
        id: LocalId,
        receipt: Receipt,
        cost: u64,
    ) -> Reply<()> {
        if let Some(stock) = self.stocks.shard(id).get(id) {
            if stock.held.as_mut().is_some_and(|held| held.take_back(receipt, cost)) {
                stock.demand.remove(cost);
                return Reply::Ready(Ok(()));
            }
            stock.corrections = stock.corrections.wrapping_add(1);
            stock.held.take_if(|held| !held.decision.is_allowed());
        }
        self.replica.refund(key(), id, receipt, cost)
    }

    /// Takes a settlement's excess from the stock. If that does not cover it, the stock goes, so that
    /// the next check sees the excess.
    pub(super) fn covers(self: &Arc<Self>, excess: &Check<'_>) -> bool {
        let is_covered =
            matches!(self.find(excess, false), Found::Answer(it, _) if it.is_allowed());
        if !is_covered {
            self.empty(excess.log.in_process());
        }
        is_covered
    }

    /// Gives up what is held for a key.
    pub(super) fn empty(&self, id: LocalId) {
        let held = self.stocks.shard(id).get(id).and_then(|stock| stock.held.take());
        self.give_up(held);
    }

    /// The same, and what is on its way for the key is not kept either.
    pub(super) fn outdate(&self, id: LocalId) {
        if let Some(stock) = self.stocks.shard(id).get(id) {
            stock.corrections = stock.corrections.wrapping_add(1);
            if stock.fetch == Fetch::Running {
                stock.fetch = Fetch::Outdated;
            }
        }
        self.empty(id);
    }
}

impl Ticket {
    /// Keeps what later checks can use of Redis's answer. `is_charged` is for the check's whole group.
    fn hear(&mut self, key: &str, check: &LocalCheck, checked: &Checked, is_charged: bool) {
        let (prefetch, &Checked { decision, receipt, ahead }) = (&self.prefetch, checked);
        let Some(period) = prefetch.period(&check.quota) else { return };
        let is_lasting_refusal =
            decision.retry_after().is_some() && !decision.is_local() && !self.is_first_lately;
        let lasts = match ahead {
            0 if is_lasting_refusal => decision.wait,
            0 => 0,
            _ => rest_of_slot(&check.quota, checked.redis_micros()),
        };
        let now = prefetch.replica.settings.now();
        if is_charged && !decision.is_local() {
            prefetch.clock_offset.store(checked.redis_micros().wrapping_sub(now / 1_000), Relaxed);
        }
        let until = self.sent + (lasts - lasts / DRIFT).min(prefetch.time);
        let mut unused = (ahead > 0 || now < until).then(|| {
            let (key, check, decision) = (key.into(), check.clone(), decision.repeated());
            let (heard, taken, left) = (now, ahead, ahead);
            Box::new(Held { key, check, decision, receipt, heard, until, taken, left })
        });

        let mut shard = prefetch.stocks.shard(self.id);
        if let Some(stock) = shard.get(self.id) {
            if is_charged {
                stock.demand.add(check.cost, now, period);
            }
            let is_current = match ahead {
                0 => stock.corrections == self.corrections && stock.held.is_none(),
                _ => stock.fetch == Fetch::Running,
            };
            if std::mem::take(&mut self.ahead) > 0 {
                stock.fetch = Fetch::None;
            }
            if is_current && now < until {
                std::mem::swap(&mut stock.held, &mut unused);
                if ahead > 0 {
                    shard.return_at(self.id, until);
                }
            }
        }
        drop(shard);
        prefetch.give_up(unused);
    }
}

/// The time from an admission until the first of its slots ends, as the script rounds them.
fn rest_of_slot(quota: &Quota, micros: u64) -> Nanos {
    let slots = quota.windows().iter().map(|window| window.slot.div_ceil(1_000));
    slots.map(|slot| (slot - micros % slot) % slot).min().unwrap_or(0) * 1_000
}
