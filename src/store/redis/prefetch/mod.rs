//! Answers a busy key's checks from units that were charged to Redis ahead.
//!
//! In counter mode a unit counts from the end of its slot, so it makes no difference when in that
//! slot it is spent. The units held for a key are its stock. A check that finds none goes to Redis,
//! and may fetch some along the way.

mod demand;
mod group;
mod stock;
mod stocks;
mod ticket;
mod upkeep;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Once};

use self::demand::Demand;
use self::stock::{CachedAnswer, Fetch};
use self::stocks::{Shard, Stocks};
use self::ticket::{Ticket, rest_of_slot};
pub(super) use self::upkeep::Upkeep;
use super::replica::Replica;
use crate::quota::Nanos;
use crate::store::fallback::LocalCheck;
use crate::store::id::LocalId;
use crate::store::table::Guard;
use crate::store::{Check, Receipt, Reply};
use crate::{Decision, Quota};

/// Demand from longer ago than this says little of what is to come.
const LONGEST_PERIOD: Nanos = 1_000_000_000;

pub(super) struct Prefetch {
    replica: Arc<Replica>,
    /// How long an answer from Redis may serve.
    time: Nanos,
    /// About how far Redis's clock is ahead of this replica's, in wrapping microseconds. It only helps
    /// to guess how much to take.
    clock_offset: AtomicU64,
    stocks: Arc<Stocks>,
    upkeep: Once,
    /// Locked while the upkeep works.
    is_upkeep_stopped: Arc<Mutex<bool>>,
}

/// What the stock has for a check.
enum Lookup {
    Hit(Decision, Receipt),
    /// Redis must be asked. The ticket, if any, brings its answer back to the stock.
    Miss(Option<Ticket>),
}

impl Prefetch {
    pub(super) fn new(replica: Arc<Replica>, time: Nanos) -> Self {
        let (clock_offset, stocks) = (AtomicU64::new(0), Arc::new(Stocks::new()));
        Self {
            replica,
            time,
            clock_offset,
            stocks,
            upkeep: Once::new(),
            is_upkeep_stopped: Arc::default(),
        }
    }

    /// The period over which demand is measured. `None` if a window of `quota` is exact, and so
    /// cannot be prefetched.
    #[inline]
    fn period(&self, quota: &Quota) -> Option<Nanos> {
        let finest_slot = quota.windows().iter().map(|window| window.slot).min()?;
        (finest_slot > 0).then(|| finest_slot.min(self.time).min(LONGEST_PERIOD))
    }

    #[inline]
    pub(super) fn check(self: &Arc<Self>, check: &Check<'_>) -> Reply<(Decision, Receipt)> {
        match self.look_up(check, true) {
            Lookup::Hit(decision, receipt) => Reply::Ready(Ok((decision, receipt))),
            Lookup::Miss(ticket) => self.ask(check, ticket),
        }
    }

    #[inline(never)]
    fn ask(&self, check: &Check<'_>, ticket: Option<Ticket>) -> Reply<(Decision, Receipt)> {
        let Some(mut ticket) = ticket else { return self.replica.check_one(check) };
        let (call, check) = (self.replica.call_for([(check, ticket.ahead)], true), check.into());
        Reply::later(async move {
            let replica = &ticket.prefetch.replica;
            let checked = replica.check(&call, std::slice::from_ref(&check)).await?[0];
            Ok(ticket.complete(call.key(), &check, &checked, checked.decision.is_allowed()))
        })
    }

    /// Spends the check's cost if the stock covers it. If not, the stock is returned to Redis
    /// first, so that it cannot cause a refusal there.
    #[inline]
    fn look_up(self: &Arc<Self>, check: &Check<'_>, may_charge: bool) -> Lookup {
        let Check { log, quota, cost } = *check;
        let Some(period) = self.period(quota) else {
            // The key may have units from before its quota changed.
            self.release(log.in_process());
            return Lookup::Miss(None);
        };
        let (id, now) = (log.in_process(), self.replica.settings.now());
        let mut shard = self.stocks.shard(id);
        if let Some(stock) = shard.get(id)
            && let Some(cached) = &mut stock.cached
            && let Some(decision) = cached.answer(quota, cost, now)
        {
            stock.last_asked = now;
            if decision.is_allowed() {
                stock.demand.add(cost, now, period);
            }
            return Lookup::Hit(decision, cached.receipt);
        }
        if !may_charge {
            drop(shard);
            self.release(id);
            return Lookup::Miss(None);
        }
        Lookup::Miss(self.make_ticket(shard, check, now, period))
    }

    #[inline(never)]
    fn make_ticket(
        self: &Arc<Self>,
        mut shard: Guard<'_, Shard>,
        &Check { log, quota, cost }: &Check<'_>,
        now: Nanos,
        period: Nanos,
    ) -> Option<Ticket> {
        let id = log.in_process();
        let is_new_key = shard.get(id).is_none();
        if is_new_key {
            if shard.is_empty() {
                self.stocks.in_use.notify_one();
            }
            shard.add(id, now);
        }
        let stock = shard.get(id)?;
        let unused = stock.cached.take();
        if unused.as_ref().is_some_and(|cached| cached.check.quota != *quota) {
            stock.demand = Demand::default();
        }
        let wanted = self.units_to_prefetch(stock.demand.recent(now, period), quota, now, period);
        // Units that another replica holds could start a ban on a client that has kept to its limit.
        let may_fetch =
            cost > 0 && wanted >= cost && !quota.may_ban() && stock.fetch == Fetch::None;
        if may_fetch {
            stock.fetch = Fetch::Running;
        }
        stock.last_asked = now;
        let (ahead, version) = (if may_fetch { wanted } else { 0 }, stock.version);
        drop(shard);

        self.return_unspent(unused);
        self.upkeep.call_once(|| self.start_upkeep());
        Some(Ticket { prefetch: self.clone(), id, sent: now, ahead, version, is_new_key })
    }

    /// Three quarters of what `demand` would spend before the slot ends. Taking too many is costly,
    /// since returning them costs Redis about as much as a check.
    fn units_to_prefetch(&self, demand: u64, quota: &Quota, now: Nanos, period: Nanos) -> u64 {
        let redis_micros = (now / 1_000).wrapping_add(self.clock_offset.load(Relaxed));
        let lifetime = rest_of_slot(quota, redis_micros).min(period);
        (0.75 * demand as f64 * lifetime as f64 / period as f64) as u64
    }

    /// Returns what is left to Redis.
    fn return_unspent(&self, cached: impl IntoIterator<Item = Box<CachedAnswer>>) {
        for cached in cached.into_iter().filter(|cached| cached.taken > 0) {
            let (spent, CachedAnswer { key, check, receipt, left, .. }) = (cached.spent(), *cached);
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
            if stock.cached.as_mut().is_some_and(|cached| cached.take_back(receipt, cost)) {
                stock.demand.remove(cost);
                return Reply::Ready(Ok(()));
            }
            stock.version = stock.version.wrapping_add(1);
            stock.cached.take_if(|cached| !cached.decision.is_allowed());
        }
        self.replica.refund(key(), id, receipt, cost)
    }

    /// Takes a settlement's excess from the stock. If that does not cover it, the stock goes, so that
    /// the next check sees the excess.
    pub(super) fn spend_excess(self: &Arc<Self>, excess: &Check<'_>) -> bool {
        matches!(self.look_up(excess, false), Lookup::Hit(decision, _) if decision.is_allowed())
    }

    /// Drops a key's cached answer, and returns its unspent units.
    pub(super) fn release(&self, id: LocalId) {
        let cached = self.stocks.shard(id).get(id).and_then(|stock| stock.cached.take());
        self.return_unspent(cached);
    }

    /// [`Self::release`], and also discards the answers for this key that are still on their way.
    pub(super) fn invalidate(&self, id: LocalId) {
        if let Some(stock) = self.stocks.shard(id).get(id) {
            stock.version = stock.version.wrapping_add(1);
            if stock.fetch == Fetch::Running {
                stock.fetch = Fetch::Outdated;
            }
        }
        self.release(id);
    }
}
