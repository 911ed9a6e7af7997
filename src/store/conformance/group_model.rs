//! Random groups, settlements, bans and slots, held against a model that recounts.
//!
//! Quotas stay as they are here, so every answer is known exactly. Times are microseconds.

use std::time::Duration;

use fastrand::Rng;

use super::Harness;
use super::model::{GRAIN, micros, random_quota};
use crate::{Charge, Limiter, Quota};

const KEYS: u64 = 2;

pub(super) async fn run(harness: &mut Harness) {
    for seed in 0..24 {
        let mut rng = Rng::with_seed(seed);
        // A few runs have logs of hundreds of entries.
        let (scale, steps) = if seed % 8 == 7 { (100, 2_500) } else { (1, 300) };
        let first = harness.begin(Quota::per_second(1));
        let mut logs = Vec::new();
        for number in 0..3 {
            let slot = rng.bool().then(|| GRAIN * rng.u64(1..6));
            let quota = match (rng.u8(..4), random_quota(&mut rng, scale, slot)) {
                (0, _) if harness.is_extended() => Quota::in_flight(rng.u64(1..8 * scale)),
                (1, quota) if harness.is_extended() => quota.ban(random_length(&mut rng)),
                (_, quota) => quota,
            };
            let limiter = harness.beside(&first, &number.to_string(), quota);
            logs.extend((0..KEYS).map(|key| Log::new(limiter.clone(), key, harness.start)));
        }
        let mut run = Run { harness, rng, seed, now: 0, logs, open: Vec::new() };
        for _ in 0..steps {
            run.step(scale).await;
        }
    }
}

fn random_length(rng: &mut Rng) -> Duration {
    Duration::from_micros(GRAIN * rng.u64(1..40))
}

struct Log {
    limiter: Limiter,
    key: u64,
    /// Where time 0 is on the store's clock, which slots line up with.
    start: u64,
    /// The time and the cost of every admission and excess.
    entries: Vec<(u64, u64)>,
    banned_until: u64,
}

impl Log {
    fn new(limiter: Limiter, key: u64, start: u64) -> Self {
        Self { limiter, key, start, entries: Vec::new(), banned_until: 0 }
    }

    /// For each window, its limit and the units that count at `time`.
    fn counts(&self, time: u64) -> Vec<(u64, u64)> {
        let quota = self.limiter.quota();
        let count = |window: &crate::store::Window| {
            let slot = window.resolution().map_or(1, micros);
            let expiry =
                |at: u64| (self.start + at).div_ceil(slot) * slot + micros(window.length());
            let counts = |at| quota.is_in_flight() || expiry(at) > self.start + time;
            let live = self.entries.iter().filter(|(at, _)| counts(*at));
            (window.limit(), live.map(|(_, cost)| cost).sum())
        };
        quota.windows().iter().map(count).collect()
    }

    fn fits(&self, cost: u64, time: u64) -> bool {
        self.counts(time).iter().all(|(limit, used)| used + cost <= *limit)
    }

    fn admits(&self, cost: u64, time: u64) -> bool {
        self.banned_until <= time && self.fits(cost, time)
    }

    fn room(&self, time: u64) -> u64 {
        let rooms = self.counts(time).into_iter().map(|(limit, used)| limit.saturating_sub(used));
        rooms.min().filter(|_| self.banned_until <= time).unwrap_or(0)
    }
}

/// One ask of an admitted group.
struct Share {
    log: usize,
    entry: usize,
    cost: u64,
    is_estimate: bool,
}

struct Run<'a> {
    harness: &'a Harness,
    rng: Rng,
    seed: u64,
    now: u64,
    logs: Vec<Log>,
    open: Vec<(Charge, Vec<Share>)>,
}

impl Run<'_> {
    async fn step(&mut self, scale: u64) {
        self.now += GRAIN * self.rng.u64(..3);
        self.harness.set(Duration::from_micros(self.now));
        let (is_rare, at) = (self.rng.u64(..scale) == 0, self.rng.usize(..self.logs.len()));
        let Log { limiter, key, entries, banned_until, .. } = &mut self.logs[at];
        match self.rng.u8(..100) {
            0..25 => self.close().await,
            25..33 => self.usage(at).await,
            33 if is_rare => {
                limiter.reset(*key).await.unwrap();
                entries.iter_mut().for_each(|(_, cost)| *cost = 0);
                *banned_until = 0;
            }
            34 if self.harness.is_extended() => {
                let length = random_length(&mut self.rng);
                limiter.ban(*key, length).await.unwrap();
                *banned_until = (self.now + micros(length)).max(*banned_until);
            }
            _ => self.charge().await,
        }
    }

    async fn charge(&mut self) {
        let (now, mut shares) = (self.now, Vec::new());
        for _ in 0..self.rng.usize(1..=4) {
            let cost = if self.rng.u8(..4) == 0 { self.rng.u64(..4) } else { 1 };
            let is_estimate = self.harness.is_extended() && self.rng.bool();
            shares.push(Share {
                log: self.rng.usize(..self.logs.len()),
                entry: 0,
                cost,
                is_estimate,
            });
        }
        let charge = Limiter::charge_all(shares.iter().map(|share| {
            let ask = self.logs[share.log].limiter.ask(self.logs[share.log].key);
            if share.is_estimate { ask.estimate(share.cost) } else { ask.cost(share.cost) }
        }));
        let charge = charge.await.unwrap();

        let total = |log| shares.iter().filter(|it| it.log == log).map(|it| it.cost).sum();
        let is_admitted = shares.iter().all(|it| self.logs[it.log].admits(total(it.log), now));
        let context = format!("seed {} at {now} µs: {charge:?}", self.seed);
        assert_eq!(charge.decision().is_allowed(), is_admitted, "{context}");
        assert_eq!(charge.decisions().count(), shares.len(), "{context}");
        for (share, (_, decision)) in shares.iter().zip(charge.decisions()) {
            let (log, cost) = (&mut self.logs[share.log], total(share.log));
            let quota = log.limiter.quota();
            let can_fit = quota.windows().iter().all(|window| cost <= window.limit());
            if can_fit && log.banned_until <= now && !log.fits(cost, now) {
                log.banned_until = now + quota.ban_length().map_or(0, micros);
            }
            assert_eq!(decision.is_allowed(), log.admits(cost, now), "{context}");
            assert_eq!(decision.is_banned(), log.banned_until > now, "{context}");
            if shares.iter().filter(|it| it.log == share.log).count() == 1 {
                let spent = if is_admitted { cost } else { 0 };
                assert_eq!(decision.remaining(), log.room(now) - spent, "{context}");
            }
            let wait = decision.retry_after().map(micros);
            assert_eq!(wait.is_some(), can_fit && !decision.is_allowed(), "{context}");
            assert!(wait <= charge.decision().retry_after().map(micros).or(wait), "{context}");
            match wait {
                Some(wait) if !quota.is_in_flight() => {
                    assert!(log.admits(cost, now + wait), "{context}: the wait is too short");
                    assert!(!log.admits(cost, now + wait - 1), "{context}: the wait is too long");
                }
                Some(wait) if decision.is_banned() => assert_eq!(now + wait, log.banned_until),
                Some(wait) => assert_eq!(wait, 1_000_000, "{context}"),
                None => {}
            }
        }
        if is_admitted {
            for share in &mut shares {
                share.entry = self.logs[share.log].entries.len();
                self.logs[share.log].entries.push((now, share.cost));
            }
            self.open.push((charge, shares));
        }
    }

    /// Refunds or settles an earlier group.
    async fn close(&mut self) {
        let Some(at) = self.rng.choice(0..self.open.len()) else { return };
        let (charge, shares) = self.open.swap_remove(at);
        let true_cost = (self.rng.u8(..4) > 0).then(|| self.rng.u64(..6));
        match true_cost {
            Some(cost) => charge.settle(cost).await.unwrap(),
            None => charge.refund().await.unwrap(),
        }
        for Share { log, entry, cost, is_estimate } in shares {
            let log = &mut self.logs[log];
            let settled = match true_cost.filter(|_| !log.limiter.quota().is_in_flight()) {
                Some(true_cost) if is_estimate => true_cost,
                Some(_) => cost,
                None => 0,
            };
            log.entries[entry].1 = log.entries[entry].1.min(settled);
            log.entries.push((self.now, settled.saturating_sub(cost)));
        }
    }

    async fn usage(&self, at: usize) {
        let (log, now) = (&self.logs[at], self.now);
        let usage = log.limiter.usage(log.key).await.unwrap();
        let context = format!("seed {} at {now} µs: {usage:?}", self.seed);
        let counts = usage.windows().iter().map(|window| (window.limit(), window.used()));
        assert_eq!(Vec::from_iter(counts), log.counts(now), "{context}");
        let ban_left = usage.banned_for().map_or(0, micros);
        assert_eq!(ban_left, log.banned_until.saturating_sub(now), "{context}");

        let is_timed = self.harness.is_extended() && !log.limiter.quota().is_in_flight();
        for (index, window) in usage.windows().iter().enumerate().filter(|_| is_timed) {
            let room_at = |time| window.limit().saturating_sub(log.counts(time)[index].1);
            let due = now + micros(window.reset_after());
            assert_eq!(due > now, window.used() > 0, "{context}");
            if due > now {
                assert!(room_at(due) > room_at(now), "{context}: the reset is too early");
                assert_eq!(room_at(due - 1), room_at(now), "{context}: the reset is too late");
            }
        }
    }
}
