//! Waiting for room instead of being refused.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::FixedState;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::line::{Ahead, Place, Room};
use super::part::{ChargeState, Part};
use super::{Deciding, Group, Limiter};
use crate::telemetry::Waiting;
use crate::{Decision, Error, ErrorKind, Key};

/// The `max_wait` of [`Limiter::acquire`]. A layer's is always less.
const FOREVER: Duration = Duration::MAX;
/// Nothing tells a waiter of the slots or prefetched units that another replica gives back, so it
/// asks this often.
const POLL: Duration = Duration::from_millis(100);

impl Limiter {
    /// Waits until `cost` units are admitted. That [paces calls](crate::guide::outgoing) to an
    /// upstream.
    ///
    /// Waiters on one key are served in the order they came, and as many as fit share a round trip
    /// to the store. Dropping the future charges nothing. It needs a Tokio runtime with timers.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use std::time::Duration;
    /// use tower_sliding_window::{Limiter, Quota};
    ///
    /// let upstream = Limiter::new(Quota::new(1, Duration::from_millis(500)));
    /// let start = tokio::time::Instant::now();
    /// for _ in 0..5 {
    ///     let _ = upstream.acquire("geocoder", 1).await?;
    /// }
    /// assert_eq!(start.elapsed().as_secs(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NeverFits`] if the cost is above a limit, or whatever the store fails with.
    /// A store that is only busy is waited for, and so is a ban; waiting starts none.
    /// A quota in flight is an error, as in [`Limiter::check`].
    pub async fn acquire(&self, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
        let never_fits = || {
            let message = format!("a cost of {cost} can never fit in {}", self.quota());
            Error::new(ErrorKind::NeverFits, message)
        };
        let (mut ask, quota) = (self.ask(key).cost(cost), self.quota());
        self.can_check(&quota)?;
        if !quota.can_fit(cost) {
            return Err(never_fits());
        }
        ask.max_wait = FOREVER;
        let charge = Self::charge_all([ask]).await?;
        // The quota may have changed meanwhile.
        self.can_check(charge.0.parts[0].quota())?;
        Some(charge.decision()).filter(Decision::is_allowed).ok_or_else(never_fits)
    }
}

impl Part<'_> {
    /// The waiters ahead of this request, if it may wait at all.
    fn ahead(&self) -> Option<Ahead> {
        let lines = Some(&self.limiter.0.lines).filter(|_| !self.max_wait.is_zero())?;
        lines.ahead_of(self.log().key, self.total_cost())
    }

    /// How many requests stand `ahead` in this part's line, if it is one for slots and they all have
    /// this `fingerprint`.
    fn identical_waiters(&self, ahead: Ahead, fingerprint: u64) -> u64 {
        let applies = self.quota().is_in_flight() && ahead.common_fingerprint == Some(fingerprint);
        if applies { ahead.units / self.total_cost().max(1) } else { 0 }
    }

    /// Whether the request must stand in this limit's line before it may ask.
    fn must_queue(&self) -> bool {
        self.max_wait == FOREVER || self.ahead().is_some()
    }

    fn join_line(&self, fingerprint: u64) -> Place {
        let cost = self.total_cost();
        let guess = Room { units: self.quota().smallest_limit(), only_for_cost: Some(cost.max(1)) };
        let room = if self.answer.is_none() { guess } else { Room::default() };
        self.limiter.0.lines.join(self.log().key, cost, fingerprint, room)
    }

    /// When to ask again after this limit's refusal.
    fn retry_delay(&self) -> Duration {
        match self.decision() {
            Some(decision) if decision.may_end_early() => decision.reset_after().min(POLL),
            Some(decision) if decision.is_banned() || !self.quota().is_in_flight() => {
                decision.reset_after()
            }
            _ => POLL,
        }
    }

    fn defer_ban(&mut self) {
        if self.quota().ban > 0 && !self.max_wait.is_zero() {
            self.deferred_ban = self.quota().ban;
            self.quota_override = Some(Box::new(self.quota().with_ban_of(0)));
        }
    }

    /// Whether this limit blocks the request for longer than is left of `max_wait`.
    fn exceeds_max_wait(&self, waited: Duration) -> bool {
        let wait = self.decision().and_then(|decision| match decision.retry_after() {
            // A slot may be freed at any moment.
            Some(_) if self.quota().is_in_flight() && !decision.is_banned() => {
                Some(Duration::from_nanos(1))
            }
            wait => wait,
        });
        self.blocks_group() && wait.is_none_or(|wait| waited + wait > self.max_wait)
    }
}

impl Group<'_> {
    /// [`Self::ask`] for a group that may wait for some of its limits.
    #[inline(never)]
    pub(super) fn ask_or_wait(&mut self) -> Option<Deciding> {
        self.parts.iter_mut().for_each(Part::defer_ban);
        let asking = if self.parts.iter().any(Part::must_queue) {
            self.prepare();
            None
        } else {
            self.ask()
        };
        let may_ban = self.parts.iter().any(|part| part.blocks_group() && part.deferred_ban > 0);
        if asking.is_none() && self.is_final(Duration::ZERO) && !may_ban {
            return None;
        }
        let (mut group, arrival) = (self.take(), Instant::now());
        Some(Box::pin(async move {
            if let Some(asking) = asking {
                group = asking.await;
            }
            let mut waiting = None;
            while let Some((at, place)) = group.find_place(arrival).await {
                group.wait_for_part((at, place), arrival, &mut waiting).await;
            }
            group.start_bans(arrival.elapsed()).await;
            group
        }))
    }

    fn is_final(&self, waited: Duration) -> bool {
        self.is_admitted() || self.parts.iter().any(|part| part.exceeds_max_wait(waited))
    }

    fn is_admitted(&self) -> bool {
        let is_charged =
            |part: &Part| part.is_dry_run || matches!(part.charge, ChargeState::Charged(_));
        self.parts.iter().all(is_charged)
    }

    /// Picks a line for the request, and joins it. `None` if the request has its final answer.
    ///
    /// It is the line of the limit with the longest wait, so that the request delays nobody who waits
    /// for another. But a line for slots that holds identical requests comes first, to keep their order.
    async fn find_place(&mut self, arrival: Instant) -> Option<(usize, Place)> {
        let still_undecided = |group: &Self| (!group.is_final(arrival.elapsed())).then_some(());
        still_undecided(self)?;
        let has_deadline = self.parts.iter().all(|part| part.max_wait < FOREVER);
        let fingerprint = self.fingerprint();
        let ahead = self.waiters_ahead(fingerprint);
        // A request that cannot be served in time must not join a line, where others would count it.
        if has_deadline && ahead.iter().any(|ahead| ahead.units > 0) {
            self.forecast(|at| ahead[at]).await;
            still_undecided(self)?;
        }
        let may_wait = |(_, part): &(usize, &Part)| !part.max_wait.is_zero();
        let candidates = self.parts.iter().enumerate().filter(may_wait);
        let (at, part) = candidates.max_by_key(|&(at, part)| {
            let has_identical = part.identical_waiters(ahead[at], fingerprint) > 0;
            (has_identical, part.decision().map(Decision::importance))
        })?;
        let place = part.join_line(fingerprint);
        if has_deadline && place.ahead.units > ahead[at].units {
            self.forecast(|other| if other == at { place.ahead } else { ahead[other] }).await;
            still_undecided(self)?;
        }
        self.parts[at].has_queued = true;
        let is_turned_away = has_deadline && place.is_over_capacity && !self.may_pass();
        (!is_turned_away).then_some((at, place))
    }

    /// Equal for identical requests: those with the same limiters, keys, quotas and costs.
    fn fingerprint(&self) -> u64 {
        let mut hasher = FixedState::default().build_hasher();
        for part in self.parts.iter() {
            (Arc::as_ptr(&part.limiter.0.lines), part.key, part.quota(), part.cost)
                .hash(&mut hasher);
        }
        hasher.finish()
    }

    /// For each part, the waiters who will use its room before this request does.
    fn waiters_ahead(&self, fingerprint: u64) -> Vec<Ahead> {
        // A request that changes lines must pick the limit that has just refused it. Those left in
        // its old line are behind it.
        if self.parts.iter().any(|part| part.has_queued) {
            return vec![Ahead::default(); self.parts.len()];
        }
        let mut ahead: Vec<_> =
            self.parts.iter().map(|it| it.ahead().unwrap_or_default()).collect();
        // Identical requests in a line for slots will use this request's windows too.
        let lines = self.parts.iter().zip(&ahead);
        let identical =
            lines.map(|(part, &ahead)| part.identical_waiters(ahead, fingerprint)).max();
        for (part, ahead) in self.parts.iter().zip(&mut ahead) {
            if ahead.units == 0 && !part.quota().is_in_flight() && !part.max_wait.is_zero() {
                ahead.units = identical.unwrap_or(0).saturating_mul(part.total_cost());
                ahead.common_cost = Some(part.total_cost());
            }
        }
        ahead
    }

    /// For a request whose slot (the part `at`) is free while a window refuses it: how long to pause
    /// in the line for slots, or `None` to move to the window's line.
    ///
    /// Slots and windows often refuse by turns, and the whole line would move back and forth. It can
    /// stay if all its requests are identical, since none of them could pass the first.
    fn pause_in_place(&self, at: usize, place: &Place, waited: Duration) -> Option<Duration> {
        let (slot, refusing) = (&self.parts[at], self.parts.iter().filter(|it| it.blocks_group()));
        let wait = refusing.clone().map(Part::retry_delay).max()?;
        let may_stay = slot.quota().is_in_flight()
            && refusing.clone().all(|part| !part.quota().is_in_flight())
            && waited + wait <= slot.max_wait
            && !self.is_final(waited)
            && place.has_only_identical_requests();
        // This line is not woken when a window gets room early, so poll.
        may_stay.then_some(wait.min(POLL))
    }

    /// If the request is refused in the end, starts the bans that were deferred while it waited.
    async fn start_bans(&mut self, waited: Duration) {
        for part in
            self.parts.iter_mut().filter(|it| it.deferred_ban > 0 && it.exceeds_max_wait(waited))
        {
            let peek = part.peek(&part.quota().with_ban_of(part.deferred_ban), part.total_cost());
            if let Ok(decision) = peek.await
                && decision.is_banned()
            {
                part.answer = Some(Ok(decision));
            }
        }
    }

    /// Waits in the line of the part `at`, and asks again each time that it is woken. Returns when
    /// the request has its final answer or must change lines. The metrics count it as `waiting` for
    /// the first limit that holds it.
    async fn wait_for_part(
        &mut self,
        (at, mut place): (usize, Place),
        arrival: Instant,
        waiting: &mut Option<Waiting>,
    ) {
        let (max_wait, mut retry) = (self.parts[at].max_wait, None);
        loop {
            if self.parts[at].answer.is_some() || !place.is_woken() {
                waiting.get_or_insert_with(|| self.parts[at].limiter.0.counters.start_waiting());
            }
            let turn = async {
                let has_room = place.woken().await;
                if let Some((due, changed)) = retry.take().filter(|_| !has_room) {
                    let _changed_or_due = timeout_at(due, changed).await;
                }
            };
            let _woken_or_late = timeout(max_wait.saturating_sub(arrival.elapsed()), turn).await;
            let changed = place.changed();
            self.ask_again().await;

            let part = &self.parts[at];
            let wait = match &part.answer {
                Some(Ok(decision)) if decision.is_allowed() => {
                    match self.pause_in_place(at, &place, arrival.elapsed()) {
                        Some(pause) => pause,
                        None => return place.leave(decision.remaining()),
                    }
                }
                Some(Err(error)) if error.kind() == ErrorKind::StoreBusy && max_wait == FOREVER => {
                    part.limiter.0.counters.error(error.kind());
                    sleep(Error::RETRY_AFTER).await;
                    Duration::ZERO
                }
                _ if self.is_final(arrival.elapsed()) => return place.leave(0),
                _ => part.retry_delay(),
            };
            retry = Some((Instant::now() + wait, changed));
            place.wait_again();
        }
    }

    async fn ask_again(&mut self) {
        self.parts.iter_mut().for_each(|part| part.refresh_quota().defer_ban());
        if let Some(asking) = self.ask() {
            *self = asking.await;
        }
    }
}
