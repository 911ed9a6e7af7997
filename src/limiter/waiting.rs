//! Waiting for room instead of being refused.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{Mutex as Turn, Notify};

use super::Limiter;
use super::detach::finish_even_if_dropped;
use crate::store::{Receipt, Reply};
use crate::{Decision, Error, ErrorKind, Key};

impl Limiter {
    /// Waits until `cost` units are admitted, for pacing calls to someone else's API.
    ///
    /// Waiters on one key are served in the order they came. Dropping the future charges nothing.
    /// It needs a Tokio runtime with timers.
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
    /// A store that is only busy is waited for.
    pub async fn acquire(&self, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
        let key = key.into();
        let never_fits = || {
            let message = format!("a cost of {cost} can never fit in {}", self.quota());
            Error::new(ErrorKind::NeverFits, message)
        };
        if !self.quota().can_fit(cost) {
            return Err(never_fits());
        }
        // Only the first in line asks, so a freed unit wakes one task and not all of them.
        let place = self.0.waiters.join(key);
        let _turn = place.line.turn.lock().await;
        loop {
            let changed = place.line.changed.notified();
            let answer = match self.ask_now(key, cost) {
                Reply::Ready(answer) => answer,
                Reply::Later(answer) => {
                    finish_even_if_dropped(answer, self.take_back(key, cost)).await
                }
            };
            if let Ok((refusal, _)) = &answer
                && !refusal.is_allowed()
            {
                let wait = refusal.retry_after().ok_or_else(never_fits)?;
                let _woken_or_due = tokio::time::timeout(wait, changed).await;
                continue;
            }
            self.observe(&answer, false);
            match answer {
                Err(error) if error.kind() == ErrorKind::StoreBusy => {
                    tokio::time::sleep(Error::RETRY_AFTER).await;
                }
                answer => return answer.map(|(decision, _)| decision),
            }
        }
    }

    /// Refunds a check that a remote store admitted after its waiter had left.
    fn take_back(&self, key: Key, cost: u64) -> impl FnOnce((Decision, Receipt)) + use<> {
        let limiter = self.clone();
        move |(decision, receipt)| {
            if decision.is_allowed() {
                drop(limiter.give_back(key, receipt, cost));
            }
        }
    }
}

/// One line for each key that has waiters, with the number in it.
type Lines = HashMap<Key, (Arc<Line>, usize)>;

#[derive(Default)]
struct Line {
    turn: Turn<()>,
    changed: Notify,
}

#[derive(Default)]
pub(super) struct Waiters {
    lines: Mutex<Lines>,
}

impl Waiters {
    /// Has the key's first waiter ask again, because room may have come early.
    pub(super) fn wake(&self, key: Key) {
        if let Some((line, _)) = self.lines().get(&key) {
            line.changed.notify_waiters();
        }
    }

    pub(super) fn wake_all(&self) {
        self.lines().values().for_each(|(line, _)| line.changed.notify_waiters());
    }

    fn lines(&self) -> MutexGuard<'_, Lines> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn join(&self, key: Key) -> Place<'_> {
        let mut lines = self.lines();
        let (line, waiting) = lines.entry(key).or_default();
        *waiting += 1;
        Place { waiters: self, key, line: line.clone() }
    }
}

struct Place<'a> {
    waiters: &'a Waiters,
    key: Key,
    line: Arc<Line>,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut lines = self.waiters.lines();
        match lines.get_mut(&self.key) {
            Some((_, waiting)) if *waiting > 1 => *waiting -= 1,
            _ => drop(lines.remove(&self.key)),
        }
    }
}
