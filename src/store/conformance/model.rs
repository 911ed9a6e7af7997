//! Random calls, held against a model that keeps every admission and recounts.
//!
//! It shares no arithmetic with the stores. Times are microseconds.

use std::time::Duration;

use fastrand::Rng;

use super::Harness;
use crate::store::Window;
use crate::{Charge, Decision, Limiter, Quota};

const KEY: &str = "key";
/// Times and lengths are multiples of this, so that calls often land on a window's very edge.
pub(super) const GRAIN: u64 = 250;
const BULK_SCALE: u64 = 600;

pub(super) async fn run(harness: &mut Harness) {
    for seed in 0..70 {
        let mut rng = Rng::with_seed(seed);
        // Some runs have logs of hundreds or thousands of entries, which stores lay out differently.
        let (scale, steps) = match seed {
            64.. => (BULK_SCALE, 200),
            _ if seed % 4 == 3 => (40, 1_200),
            _ => (1, 250),
        };
        let slot = rng.bool().then(|| GRAIN * rng.u64(1..6) * scale);
        let quotas: Vec<_> =
            (0..rng.usize(1..=3)).map(|_| random_quota(&mut rng, scale, slot)).collect();
        let limiter = harness.begin(quotas[0]);
        let max_cost = if rng.bool() { 1 } else { 4 };
        let mut run = Run { harness, limiter, rng, seed, now: 0, entries: Vec::new() };
        for _ in 0..steps {
            if scale == BULK_SCALE {
                run.bulk_step(max_cost).await;
            }
            run.step(&quotas, scale, max_cost).await;
        }
    }
}

pub(super) fn random_quota(rng: &mut Rng, scale: u64, slot: Option<u64>) -> Quota {
    let mut window = || {
        let length = GRAIN * rng.u64(1..60) * scale;
        let quota = Quota::new(rng.u64(1..12 * scale), Duration::from_micros(length));
        match slot {
            Some(slot) if length > 4 * slot && rng.u8(..4) > 0 => {
                // Slots of two lengths, where the longer is not a multiple of the shorter.
                let slot = if rng.u8(..4) == 0 { slot * 3 / 2 } else { slot };
                quota.resolution(Duration::from_micros(slot))
            }
            _ => quota,
        }
    };
    let windows = [window(), window(), window()];
    windows.into_iter().take(rng.usize(1..=3)).reduce(Quota::and).unwrap()
}

struct Entry {
    time: u64,
    cost: u64,
    /// The store must hold the entry until then. It may hold it longer.
    kept_until: u64,
    /// The latest time that counter mode, under some earlier quota, may have moved it to.
    latest: u64,
    /// Until it is refunded or settled: the charge, its cost and its quota.
    charge: Option<(Charge, u64, Quota)>,
}

struct Run<'a> {
    harness: &'a Harness,
    limiter: Limiter,
    rng: Rng,
    seed: u64,
    now: u64,
    entries: Vec<Entry>,
}

pub(super) fn micros(length: Duration) -> u64 {
    length.as_micros() as u64
}

impl Run<'_> {
    async fn step(&mut self, quotas: &[Quota], scale: u64, max_cost: u64) {
        let pause = match self.rng.u64(..100 * scale) {
            0 => GRAIN * self.rng.u64(..80 * scale),
            _ => GRAIN * self.rng.u64(..3),
        };
        self.advance(pause);
        match self.rng.u64(..100) {
            0..8 => self.refund().await,
            8..12 => self.usage().await,
            12..16 => self.change_quota(quotas),
            16 if self.rng.u64(..scale) == 0 => self.reset().await,
            17..22 if self.harness.is_extended() => self.settle(max_cost).await,
            _ => {
                let cost = if self.rng.u8(..8) == 0 { self.rng.u64(..=max_cost) } else { 1 };
                let wait = self.check(cost).await.retry_after();
                if let Some(wait) = wait.filter(|_| self.rng.u64(..4 * scale) == 0) {
                    self.advance(micros(wait) - 1);
                    assert!(!self.check(cost).await.is_allowed(), "{}: in early", self.label());
                    self.advance(1);
                    assert!(
                        self.check(cost).await.is_allowed(),
                        "{}: wait too short",
                        self.label()
                    );
                }
            }
        }
    }

    /// Makes many calls without recounting for each. Later steps show whether they went right.
    async fn bulk_step(&mut self, max_cost: u64) {
        let calls = self.rng.usize(..300);
        match self.rng.u8(..8) {
            0..3 => {
                let (mut room, _) = self.room(self.now);
                let _ = self.check(0).await;
                for _ in 0..calls {
                    let cost = if self.rng.u8(..8) == 0 { self.rng.u64(1..=max_cost) } else { 1 };
                    room -= cost as i64;
                    if room < 0 {
                        break;
                    }
                    let charge = self.limiter.charge(KEY, cost).await.unwrap();
                    assert!(charge.decision().is_allowed(), "{}", self.label());
                    self.add(cost, Some(charge));
                    let pause = GRAIN * self.rng.u64(..5);
                    self.advance(pause);
                }
            }
            3 => {
                // Neighbours, or entries here and there.
                let (end, step) = (self.rng.usize(..=self.entries.len()), self.rng.usize(1..4));
                for index in (0..end).rev().step_by(step).take(calls) {
                    self.refund_entry(index).await;
                }
            }
            _ => {}
        }
    }

    fn label(&self) -> String {
        format!("seed {}, {} at {} µs", self.seed, self.limiter.quota(), self.now)
    }

    fn advance(&mut self, by: u64) {
        self.now += by;
        self.harness.set(Duration::from_micros(self.now));
    }

    fn slot_end(&self, window: &Window, time: u64) -> u64 {
        let slot = window.resolution().map_or(1, micros);
        (self.harness.start + time).div_ceil(slot) * slot - self.harness.start
    }

    fn expiry(&self, window: &Window, time: u64) -> u64 {
        self.slot_end(window, time) + micros(window.length())
    }

    /// The least and the most that may count in `window` at `time`. They differ only after a
    /// change of quota, which can leave a store with more history than it owes, or with slots.
    fn counted(&self, window: &Window, time: u64) -> (u64, u64) {
        let sum = |counts: &dyn Fn(&Entry) -> bool| {
            self.entries.iter().filter(|entry| counts(entry)).map(|entry| entry.cost).sum()
        };
        let least = sum(&|e| e.kept_until > self.now && self.expiry(window, e.time) > time);
        (least, sum(&|entry| self.expiry(window, entry.latest) > time))
    }

    /// The least and the most room at `time`, which is negative over a limit.
    fn room(&self, time: u64) -> (i64, i64) {
        let quota = self.limiter.quota();
        quota.windows().iter().fold((i64::MAX, i64::MAX), |(least, most), window| {
            let (few, many) = self.counted(window, time);
            let limit = window.limit() as i64;
            (least.min(limit - many as i64), most.min(limit - few as i64))
        })
    }

    async fn check(&mut self, cost: u64) -> Decision {
        let (least, most) = self.room(self.now);
        let charge = self.limiter.charge(KEY, cost).await.unwrap();
        let decision = charge.decision();
        let context = format!("{}, cost {cost}, room {least}..={most}: {decision:?}", self.label());

        let (needed, quota) = (cost as i64, self.limiter.quota());
        let spent = if decision.is_allowed() { needed } else { 0 };
        assert!(if decision.is_allowed() { most >= needed } else { least < needed }, "{context}");
        let remaining = (least - spent).max(0)..=(most - spent).max(0);
        assert!(remaining.contains(&(decision.remaining() as i64)), "{context}");
        let can_fit = quota.windows().iter().all(|window| cost <= window.limit());
        assert_eq!(
            decision.retry_after().is_some(),
            !decision.is_allowed() && can_fit,
            "{context}"
        );
        if let Some(wait) = decision.retry_after() {
            let due = self.now + micros(wait);
            assert!(self.room(due).1 >= needed, "{context}: the wait is too short");
            assert!(self.room(due - 1).0 < needed, "{context}: the wait is too long");
        }

        for index in 0..self.entries.len() {
            let Entry { time, kept_until, .. } = self.entries[index];
            if kept_until > self.now {
                self.entries[index].kept_until = kept_until.max(self.last_expiry(time));
            }
        }
        if decision.is_allowed() && cost > 0 {
            self.add(cost, Some(charge));
        }
        decision
    }

    fn last_expiry(&self, time: u64) -> u64 {
        self.limiter
            .quota()
            .windows()
            .iter()
            .map(|window| self.expiry(window, time))
            .fold(0, u64::max)
    }

    fn add(&mut self, cost: u64, charge: Option<Charge>) {
        let (time, kept_until) = (self.now, self.last_expiry(self.now));
        let charge = charge.map(|charge| (charge, cost, self.limiter.quota()));
        self.entries.push(Entry { time, cost, kept_until, latest: time, charge });
    }

    fn change_quota(&mut self, quotas: &[Quota]) {
        let (old, new) = (self.limiter.quota(), quotas[self.rng.usize(..quotas.len())]);
        if let Some(longest) = old.windows().last().filter(|_| old != new) {
            for index in 0..self.entries.len() {
                let slot_end = self.slot_end(longest, self.entries[index].latest);
                self.entries[index].latest = slot_end.min(self.now);
            }
        }
        self.limiter.set_quota(new);
    }

    async fn refund(&mut self) {
        let recent = self.entries.len().saturating_sub(if self.rng.bool() { 5 } else { 500 });
        if let Some(index) = self.rng.choice(recent..self.entries.len()) {
            self.refund_entry(index).await;
        }
    }

    async fn refund_entry(&mut self, index: usize) {
        let Some((charge, ..)) = self.entries[index].charge.take() else { return };
        charge.refund().await.unwrap();
        // A store that holds an entry for longer than it must need not find it for a refund.
        if self.entries[index].kept_until > self.now {
            self.entries.remove(index);
        }
    }

    /// An excess is recorded under the charge's own quota, so only one of the present quota goes up.
    async fn settle(&mut self, max_cost: u64) {
        let Some(index) = self.rng.choice(0..self.entries.len()) else { return };
        let Some((charge, estimate, quota)) = self.entries[index].charge.take() else { return };
        let most = if quota == self.limiter.quota() { estimate + 2 * max_cost } else { estimate };
        let cost = self.rng.u64(..=most);
        if cost > estimate {
            let _ = self.check(0).await;
            self.add(cost - estimate, None);
        } else if self.entries[index].kept_until > self.now {
            self.entries[index].cost = self.entries[index].cost.min(cost);
        }
        charge.settle(cost).await.unwrap();
    }

    async fn usage(&mut self) {
        let usage = self.limiter.usage(KEY).await.unwrap();
        for window in self.limiter.quota().windows() {
            let (least, most) = self.counted(window, self.now);
            let used = usage.used_in(window.length()).unwrap();
            assert!((least..=most).contains(&used), "{}: {usage:?}", self.label());
        }
    }

    /// The entries stay, at no cost, so that their refunds are still tried.
    async fn reset(&mut self) {
        self.limiter.reset(KEY).await.unwrap();
        self.entries.iter_mut().for_each(|entry| entry.cost = 0);
    }
}
