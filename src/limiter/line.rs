//! The lines that waiters stand in, one for each key.
//!
//! A waiter asks the store only when it is called (woken). The first in line always is, and so are
//! as many after it as the last answer showed room for. They share a round trip, and the rest stay
//! asleep.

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
    /// Those who have not been called, by their tickets.
    uncalled: BTreeMap<u64, Waiter>,
    next_ticket: u64,
    len: usize,
    units: u128,
    called_units: u128,
    /// The waiters' cost, if all that this line has had were equal.
    common_cost: Option<u64>,
    /// Likewise for the fingerprint of all the limits that each waiter is under.
    common_limits: Option<u64>,
    room: Room,
    changed: Arc<Notify>,
}

struct Waiter {
    units: u64,
    /// Wakes the waiter, and says whether there seems to be room for it.
    call: oneshot::Sender<bool>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Room {
    pub(super) units: u64,
    /// Before the first answer, the room is a guess. Then only waiters of one cost ask together,
    /// because a cheaper one could be admitted out of turn.
    pub(super) only_for_cost: Option<u64>,
}

/// A summary of the waiters ahead of one.
#[derive(Clone, Copy, Default)]
pub(super) struct Ahead {
    pub(super) units: u64,
    pub(super) common_cost: Option<u64>,
    pub(super) common_limits: Option<u64>,
}

/// A waiter's place, which it gives up when this is dropped.
pub(super) struct Place {
    lines: Arc<Lines>,
    key: Key,
    ticket: u64,
    /// Its cost, but at least 1.
    units: u64,
    call: oneshot::Receiver<bool>,
    changed: Arc<Notify>,
    /// The room that the waiter's last answer showed, which sets how many are called next.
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
    pub(super) fn join(self: &Arc<Self>, key: Key, cost: u64, limits: u64, room: Room) -> Place {
        let mut by_key = self.by_key();
        let units = cost.max(1);
        let new_line = || Line {
            room,
            common_cost: Some(units),
            common_limits: Some(limits),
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
        if line.common_limits.take_if(|common| *common != limits).is_some() {
            // The first waiter may be holding the line up for a limit that this one is not under.
            line.changed.notify_waiters();
        }
        let (call, changed) = (line.enqueue(ticket, units), line.changed.clone());
        let lines = self.clone();
        Place { lines, key, ticket, units, call, changed, room_left: None, ahead, is_over_capacity }
    }
}

impl Line {
    fn everyone(&self) -> Ahead {
        Ahead {
            units: self.units.try_into().unwrap_or(u64::MAX),
            common_cost: self.common_cost,
            common_limits: self.common_limits,
        }
    }

    fn enqueue(&mut self, ticket: u64, units: u64) -> oneshot::Receiver<bool> {
        let (call, called) = oneshot::channel();
        self.uncalled.insert(ticket, Waiter { units, call });
        self.call_next();
        called
    }

    fn remove(&mut self, place: &Place) {
        if self.uncalled.remove(&place.ticket).is_none() {
            self.called_units -= u128::from(place.units);
        }
    }

    fn call_next(&mut self) {
        while let Some(first) = self.uncalled.first_entry() {
            let units = first.get().units;
            let has_room = self.called_units + u128::from(units) <= self.room.units.into()
                && self.room.only_for_cost.is_none_or(|cost| cost == units);
            if self.called_units > 0 && !has_room {
                return;
            }
            self.called_units += u128::from(units);
            let _is_leaving = first.remove().call.send(has_room);
        }
    }
}

impl Place {
    pub(super) fn is_called(&self) -> bool {
        !self.call.is_empty()
    }

    /// Waits to be called, and returns whether there seems to be room. Call it once for each turn.
    pub(super) async fn called(&mut self) -> bool {
        (&mut self.call).await.unwrap_or(false)
    }

    /// Completes when room may have come early, at any time from this call on.
    pub(super) fn changed(&self) -> OwnedNotified {
        self.changed.clone().notified_owned()
    }

    /// Whether everyone in this line is under the same limits.
    pub(super) fn shares_all_limits(&self) -> bool {
        self.lines.by_key().get(&self.key).is_some_and(|line| line.common_limits.is_some())
    }

    /// After a refusal, waits to be called again from the same place.
    pub(super) fn wait_again(&mut self) {
        let lines = self.lines.clone();
        if let Some(line) = lines.by_key().get_mut(&self.key) {
            line.remove(self);
            line.room = Room::default();
            self.call = line.enqueue(self.ticket, self.units);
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
        line.call_next();
    }
}
