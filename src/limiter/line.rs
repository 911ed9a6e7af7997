//! The lines that waiters stand in, one for each key.
//!
//! A waiter asks the store only when it is woken. The first in line always is, and so are as many
//! after it as the last answer showed room for. They share a round trip, and the rest stay asleep.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::futures::OwnedNotified;
use tokio::sync::{Notify, oneshot};

use crate::Key;
use crate::sync::lock;

/// The most requests that a layer holds for one limiter, and for one of its keys.
const MAX_HELD: usize = 65_536;
const MAX_HELD_FOR_A_KEY: usize = MAX_HELD / 4;

#[derive(Default)]
pub(super) struct Lines {
    by_key: Mutex<HashMap<Key, Line>>,
    /// Most limiters have no waiters, and then nothing needs the lock.
    waiters: AtomicUsize,
}

#[derive(Default)]
struct Line {
    /// The waiters that have not been woken, by their tickets.
    asleep: BTreeMap<u64, Waiter>,
    next_ticket: u64,
    len: usize,
    units: u128,
    awake_units: u128,
    /// The cost of every request that has joined, or `None` once two have differed.
    common_cost: Option<u64>,
    /// Likewise for their fingerprints, which cover all the limits of a request.
    common_fingerprint: Option<u64>,
    room: Room,
    changed: Arc<Notify>,
}

struct Waiter {
    units: u64,
    /// Wakes the waiter, and says whether there seems to be room for it.
    wake: oneshot::Sender<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub(super) units: u64,
    /// Until the store has answered, the room is a guess. Only waiters of this cost are woken then,
    /// so that a cheaper one cannot overtake.
    pub(super) only_for_cost: Option<u64>,
}

/// A summary of the waiters ahead of one.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    pub(super) units: u64,
    pub(super) common_cost: Option<u64>,
    pub(super) common_fingerprint: Option<u64>,
}

/// A waiter's place, which it gives up when this is dropped.
pub(super) struct Place {
    lines: Arc<Lines>,
    key: Key,
    ticket: u64,
    /// Its cost, but at least 1.
    units: u64,
    wake: oneshot::Receiver<bool>,
    changed: Arc<Notify>,
    /// The room that the waiter's last answer showed, which sets how many are woken next.
    room_left: Option<u64>,
    pub(super) ahead: Ahead,
    /// Whether more are waiting than a layer may hold.
    pub(super) is_over_capacity: bool,
}

impl Lines {
    fn by_key(&self) -> MutexGuard<'_, HashMap<Key, Line>> {
        lock(&self.by_key)
    }

    /// The waiters that a new request would stand behind. `None` if there are none, or if there
    /// seems to be room for them and for its `cost`.
    pub(super) fn ahead_of(&self, key: Key, cost: u64) -> Option<Ahead> {
        if self.waiters.load(SeqCst) == 0 {
            return None;
        }
        let by_key = self.by_key();
        let line = by_key.get(&key)?;
        let has_room = line.units + u128::from(cost) <= line.room.units.into();
        (!has_room || line.room.only_for_cost.is_some()).then(|| line.everyone())
    }

    /// Has the key's first waiter ask again, because room may have come early.
    pub(super) fn wake(&self, key: Key) {
        if self.waiters.load(SeqCst) > 0
            && let Some(line) = self.by_key().get(&key)
        {
            line.changed.notify_waiters();
        }
    }

    pub(super) fn wake_all(&self) {
        self.by_key().values().for_each(|line| line.changed.notify_waiters());
    }

    /// Goes to the back of the key's line. A new line starts with `room`.
    pub(super) fn join(
        self: &Arc<Self>,
        key: Key,
        cost: u64,
        fingerprint: u64,
        room: Room,
    ) -> Place {
        let mut by_key = self.by_key();
        let units = cost.max(1);
        let new_line = || Line {
            room,
            common_cost: Some(units),
            common_fingerprint: Some(fingerprint),
            ..Line::default()
        };
        let line = by_key.entry(key).or_insert_with(new_line);
        let (ticket, ahead) = (line.next_ticket, line.everyone());
        let is_over_capacity =
            self.waiters.fetch_add(1, SeqCst) >= MAX_HELD || line.len >= MAX_HELD_FOR_A_KEY;
        line.next_ticket += 1;
        line.len += 1;
        line.units += u128::from(units);
        line.common_cost.take_if(|cost| *cost != units);
        if line.common_fingerprint.take_if(|common| *common != fingerprint).is_some() {
            // The first waiter may be holding the line up for a limit that this one is not under.
            line.changed.notify_waiters();
        }
        let (wake, changed) = (line.enqueue(ticket, units), line.changed.clone());
        let lines = self.clone();
        Place { lines, key, ticket, units, wake, changed, room_left: None, ahead, is_over_capacity }
    }
}

impl Line {
    fn everyone(&self) -> Ahead {
        Ahead {
            units: self.units.try_into().unwrap_or(u64::MAX),
            common_cost: self.common_cost,
            common_fingerprint: self.common_fingerprint,
        }
    }

    fn enqueue(&mut self, ticket: u64, units: u64) -> oneshot::Receiver<bool> {
        let (wake, woken) = oneshot::channel();
        self.asleep.insert(ticket, Waiter { units, wake });
        self.wake_next();
        woken
    }

    fn remove(&mut self, place: &Place) {
        if self.asleep.remove(&place.ticket).is_none() {
            self.awake_units -= u128::from(place.units);
        }
    }

    fn wake_next(&mut self) {
        while let Some(first) = self.asleep.first_entry() {
            let units = first.get().units;
            let has_room = self.awake_units + u128::from(units) <= self.room.units.into()
                && self.room.only_for_cost.is_none_or(|cost| cost == units);
            if self.awake_units > 0 && !has_room {
                return;
            }
            self.awake_units += u128::from(units);
            let _is_leaving = first.remove().wake.send(has_room);
        }
    }
}

impl Place {
    pub(super) fn is_woken(&self) -> bool {
        !self.wake.is_empty()
    }

    /// Waits to be woken, and returns whether there seems to be room. Await it once for each turn.
    pub(super) async fn woken(&mut self) -> bool {
        (&mut self.wake).await.unwrap_or(false)
    }

    /// Completes when room may have come early, at any time from this call on.
    pub(super) fn changed(&self) -> OwnedNotified {
        self.changed.clone().notified_owned()
    }

    /// Whether all the requests that have joined this line had the same fingerprint.
    pub(super) fn has_only_identical_requests(&self) -> bool {
        self.lines.by_key().get(&self.key).is_some_and(|line| line.common_fingerprint.is_some())
    }

    /// After a refusal, goes back to sleep at the same place.
    pub(super) fn wait_again(&mut self) {
        let lines = self.lines.clone();
        if let Some(line) = lines.by_key().get_mut(&self.key) {
            line.remove(self);
            line.room = Room::default();
            self.wake = line.enqueue(self.ticket, self.units);
        }
    }

    pub(super) fn leave(mut self, room_left: u64) {
        self.room_left = Some(room_left);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut by_key = self.lines.by_key();
        self.lines.waiters.fetch_sub(1, SeqCst);
        let Some(line) = by_key.get_mut(&self.key).filter(|line| line.len > 1) else {
            by_key.remove(&self.key);
            return;
        };
        line.remove(self);
        (line.len, line.units) = (line.len - 1, line.units - u128::from(self.units));
        if let Some(units) = self.room_left {
            line.room = Room { units, only_for_cost: None };
        }
        line.wake_next();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_waiter_who_leaves_no_longer_counts_and_an_empty_line_goes() {
        let (lines, key) = (Arc::<Lines>::default(), Key::from(7));
        let join = |cost| lines.join(key, cost, 0, Room { units: 6, only_for_cost: None });
        let (first, second) = (join(2), join(5));
        drop(first);
        assert_eq!(
            [1, 2].map(|cost| lines.ahead_of(key, cost).map(|it| it.units)),
            [None, Some(5)]
        );
        second.leave(0);
        assert!(lines.by_key().is_empty());

        let _only = join(6);
        assert!(lines.ahead_of(key, 1).is_some());
    }
}
