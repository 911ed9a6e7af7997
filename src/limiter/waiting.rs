//! Waiting for room instead of being refused.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::line::{Place, Room};
use super::part::Part;
use super::{Deciding, Group, Limiter};
use crate::{Decision, Error, ErrorKind, Key};

/// The `max_wait` of [`Limiter::acquire`]. A layer's is always less.
const FOREVER: Duration = Duration::MAX;
/// Nothing tells a waiter of a slot that another replica frees, so it asks this often.
const IN_FLIGHT_POLL: Duration = Duration::from_millis(100);

impl Limiter {
    /// Waits until `cost` units are admitted, for pacing calls to someone else's API.
    ///
    /// Waiters on one key are served in the order they came, and as many as fit share a round trip
    /// to the store. Dropping the future charges nothing. It needs a Tokio runtime with timers.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::{Limiter, Quota};
    ///
    /// let upstream = Limiter::new(Quota::per_second(2));
    /// let start = tokio::time::Instant::now();
    /// for _ in 0..5 {
    ///     upstream.acquire("geocoder", 1).await?;
    /// }
    /// assert_eq!(start.elapsed().as_secs(), 2);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::NeverFits`] if the cost is above a limit, or whatever the store fails with.
    /// A store that is only busy is waited for. A quota in flight is an error, as in
    /// [`Limiter::check`].
    pub async fn acquire(&self, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
        let never_fits = || {
            let message = format!("a cost of {cost} can never fit in {}", self.quota());
            Error::new(ErrorKind::NeverFits, message)
        };
        let mut ask = self.ask(key).cost(cost);
        self.can_check(ask.0.quota())?;
        if !ask.0.quota().can_fit(cost) {
            return Err(never_fits());
        }
        ask.0.max_wait = FOREVER;
        let charge = Self::charge_all([ask]).await?;
        // The quota may have changed meanwhile.
        self.can_check(charge.0.parts[0].quota())?;
        Some(charge.decision()).filter(Decision::is_allowed).ok_or_else(never_fits)
    }
}

impl Part<'_> {
    /// Whether a request must go to the back of this limit's line before it may ask.
    fn must_queue(&self) -> bool {
        self.max_wait == FOREVER
            || !self.max_wait.is_zero() && self.limiter.0.lines.has_line(self.log().key)
    }

    fn join_line(&self) -> Place {
        let cost = self.total_cost();
        let guess = Room { units: self.quota().smallest_limit(), only_for_cost: Some(cost.max(1)) };
        let room = if self.answer.is_none() { guess } else { Room::default() };
        self.limiter.0.lines.join(self.log().key, cost, room)
    }

    /// Whether it stops the request for longer than is left, after `waited`.
    fn is_hopeless(&self, waited: Duration) -> bool {
        let wait = self.decision().and_then(|decision| match decision.retry_after() {
            // A slot may be freed at any moment.
            Some(_) if self.quota().is_in_flight() && !decision.is_banned() => {
                Some(Duration::from_nanos(1))
            }
            wait => wait,
        });
        self.is_obstacle() && wait.is_none_or(|wait| waited + wait > self.max_wait)
    }
}

impl Group<'_> {
    /// [`Self::ask`] for a group that may wait for some of its limits.
    #[inline(never)]
    pub(super) fn ask_or_wait(&mut self) -> Option<Deciding> {
        let asking = if self.parts.iter().any(Part::must_queue) {
            self.prepare();
            None
        } else {
            self.ask()
        };
        if asking.is_none() && self.is_final(Duration::ZERO) {
            return None;
        }
        let (mut group, arrival) = (self.take(), Instant::now());
        Some(Box::pin(async move {
            if let Some(asking) = asking {
                group = asking.await;
            }
            while !group.is_final(arrival.elapsed()) && group.wait_in_a_line(arrival).await {}
            group
        }))
    }

    fn is_final(&self, waited: Duration) -> bool {
        let is_admitted = self.may_pass() && self.parts.iter().all(|part| part.answer.is_some());
        is_admitted || self.parts.iter().any(|part| part.is_hopeless(waited))
    }

    /// Stands in the line of the limit that holds the request back longest, so that it holds up
    /// nobody who waits for another. Returns `false` if that line has no place for it.
    async fn wait_in_a_line(&mut self, arrival: Instant) -> bool {
        let parts = self.parts.iter().enumerate().filter(|(_, part)| !part.is_repeat());
        let holding = parts.filter(|(_, part)| part.is_obstacle() || part.must_queue());
        let places: Vec<_> = holding.map(|(at, part)| (at, part.join_line())).collect();

        let has_deadline = self.parts.iter().all(|part| part.max_wait < FOREVER);
        let is_overflow = has_deadline && places.iter().any(|(_, place)| place.is_overflow);
        if has_deadline && places.iter().any(|(_, place)| place.units_ahead > 0) {
            let place_of = |part| places.iter().find(|(at, _)| *at == part);
            self.forecast(|part| place_of(part).map_or(0, |(_, place)| place.units_ahead)).await;
            if self.is_final(arrival.elapsed()) {
                return true;
            }
        }
        if is_overflow && !self.may_pass() {
            return false;
        }
        let wait = |(at, _): &(usize, Place)| self.parts[*at].decision().map(Decision::importance);
        match places.into_iter().max_by_key(wait) {
            Some((at, place)) => self.wait_for_part(at, place, arrival).await,
            None => self.ask_again().await,
        }
        true
    }

    /// Asks each time that it is called, until this limit has room or there is no hope.
    async fn wait_for_part(&mut self, at: usize, mut place: Place, arrival: Instant) {
        let (max_wait, mut retry) = (self.parts[at].max_wait, None);
        loop {
            let turn = async {
                if let (false, Some((due, changed))) = (place.called().await, retry.take()) {
                    let _changed_or_due = timeout_at(due, changed).await;
                }
            };
            let _called_or_late = timeout(max_wait.saturating_sub(arrival.elapsed()), turn).await;
            let changed = place.changed();
            self.ask_again().await;

            let part = &self.parts[at];
            let wait = match &part.answer {
                Some(Ok(decision)) if decision.is_allowed() => {
                    return place.leave(decision.remaining());
                }
                Some(Err(error)) if error.kind() == ErrorKind::StoreBusy && max_wait == FOREVER => {
                    part.limiter.0.counters.error(error.kind());
                    sleep(Error::RETRY_AFTER).await;
                    Duration::ZERO
                }
                _ if self.is_final(arrival.elapsed()) => return place.leave(0),
                Some(Ok(decision)) if decision.is_banned() || !part.quota().is_in_flight() => {
                    decision.reset_after()
                }
                _ => IN_FLIGHT_POLL,
            };
            retry = Some((Instant::now() + wait, changed));
            place.step_back();
        }
    }

    async fn ask_again(&mut self) {
        self.parts.iter_mut().for_each(|part| _ = part.follow_limiter());
        if let Some(asking) = self.ask() {
            *self = asking.await;
        }
    }
}
