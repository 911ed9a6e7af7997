//! What a log's length does to refunds, and to the slowest call, in both stores.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use benches::{Clock, Redis, ask_apart, in_turns, median, ready, table, wanted};
use futures_util::future::join_all;
use tokio::runtime::Runtime;
use tower_sliding_window::{Charge, Limiter, MemoryStore, Quota, RedisStore};

const DAY: Duration = Duration::from_secs(86_400);
const MILLISECOND: Duration = Duration::from_millis(1);

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

/// One key of one store, on a clock that moves only when told to.
trait Log: Sized {
    const NAME: &str;
    /// How many entries make a huge log.
    const HUGE: u64;
    /// For how long a key runs under a new plan.
    const HOURS: u64;

    fn new(quota: Quota) -> Self;
    fn parts(&self) -> (&Limiter, &Clock);
    /// Admits `calls` requests together, `gap` apart as far as the store's batches allow.
    fn admit(&mut self, calls: u64, cost: u64, gap: Duration) -> Vec<Charge>;
    fn refund(&mut self, charges: Vec<Charge>);
    /// The microseconds that the store itself spends on one refund.
    fn time_refund(&mut self, charge: Charge) -> f64;
    fn reset(&mut self);
    fn slowest_call(&self) -> Duration;
    fn bytes(&self) -> usize;
}

struct InMemory {
    store: MemoryStore,
    limiter: Limiter,
    clock: Clock,
    slowest: Duration,
}

impl InMemory {
    fn timed<T>(&mut self, call: impl FnOnce(&Limiter) -> T) -> T {
        let start = Instant::now();
        let result = call(&self.limiter);
        self.slowest = self.slowest.max(start.elapsed());
        result
    }
}

impl Log for InMemory {
    const NAME: &str = "memory";
    /// More than the default cap holds.
    const HUGE: u64 = 80_000_000;
    const HOURS: u64 = 23;

    fn new(quota: Quota) -> Self {
        let clock = Clock::default();
        let store = clock.store();
        let limiter = Limiter::with_store("api", quota, store.clone());
        Self { store, limiter, clock, slowest: Duration::ZERO }
    }

    fn parts(&self) -> (&Limiter, &Clock) {
        (&self.limiter, &self.clock)
    }

    fn admit(&mut self, calls: u64, cost: u64, gap: Duration) -> Vec<Charge> {
        let admit = |_| {
            self.clock.advance(gap);
            self.timed(|limiter| ready(limiter.charge(0, cost)).unwrap())
        };
        (0..calls).map(admit).inspect(|charge| assert!(charge.decision().is_allowed())).collect()
    }

    fn refund(&mut self, charges: Vec<Charge>) {
        charges.into_iter().for_each(|charge| self.timed(|_| ready(charge.refund()).unwrap()));
    }

    fn time_refund(&mut self, charge: Charge) -> f64 {
        1e6 * benches::seconds(|| ready(charge.refund()).unwrap())
    }

    fn reset(&mut self) {
        self.timed(|limiter| ready(limiter.reset(0)).unwrap());
    }

    fn slowest_call(&self) -> Duration {
        self.slowest
    }

    fn bytes(&self) -> usize {
        self.store.bytes_held()
    }
}

struct OnRedis {
    redis: Redis,
    runtime: Runtime,
    limiter: Limiter,
    clock: Clock,
}

impl Log for OnRedis {
    const NAME: &str = "Redis";
    const HUGE: u64 = 10_000_000;
    const HOURS: u64 = 3;

    fn new(quota: Quota) -> Self {
        let (redis, clock) = (Redis::start(), Clock::default());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let reader = clock.clone();
        let store = RedisStore::open(&redis.url).unwrap().timeout(Duration::from_secs(10));
        let limiter = Limiter::with_store("api", quota, store.clock(move || reader.now()));
        // Compiling the script is no part of a log's cost.
        runtime.block_on(limiter.usage(0)).unwrap();
        redis.query::<()>(&["CONFIG", "RESETSTAT"]);
        Self { redis, runtime, limiter, clock }
    }

    fn parts(&self) -> (&Limiter, &Clock) {
        (&self.limiter, &self.clock)
    }

    fn admit(&mut self, calls: u64, cost: u64, gap: Duration) -> Vec<Charge> {
        self.clock.advance(gap * calls as u32);
        let charge = |call| Limiter::charge_all([ask_apart(&self.limiter, 0, call).cost(cost)]);
        let charges = self.runtime.block_on(join_all((0..calls).map(charge)));
        let charges = charges.into_iter().map(Result::unwrap);
        charges.inspect(|charge| assert!(charge.decision().is_allowed())).collect()
    }

    fn refund(&mut self, charges: Vec<Charge>) {
        let refunds = self.runtime.block_on(join_all(charges.into_iter().map(Charge::refund)));
        assert!(refunds.iter().all(Result::is_ok));
    }

    fn time_refund(&mut self, charge: Charge) -> f64 {
        let before = self.redis.script_micros();
        self.refund(vec![charge]);
        self.redis.script_micros() - before
    }

    fn reset(&mut self) {
        self.runtime.block_on(self.limiter.reset(0)).unwrap();
    }

    fn slowest_call(&self) -> Duration {
        self.redis.slowest_script()
    }

    fn bytes(&self) -> usize {
        let name: (String,) = self.redis.query(&["KEYS", "*"]);
        self.redis.query(&["MEMORY", "USAGE", &name.0, "SAMPLES", "0"])
    }
}

/// The median over 20 refunds from the middle fifth of a log.
fn refund_among<L: Log>(entries: u64, cost: u64) -> f64 {
    let mut log = L::new(quota("999999999/day"));
    let together = entries / 200;
    let mut charges: Vec<_> =
        (0..200).flat_map(|_| log.admit(together, cost, MILLISECOND)).collect();
    charges.truncate(charges.len() * 3 / 5);
    charges.drain(..charges.len() * 2 / 3);
    fastrand::shuffle(&mut charges);
    median(charges.into_iter().take(20).map(|charge| log.time_refund(charge)).collect())
}

fn refunds<L: Log>() {
    for cost in [1, 2] {
        let name = format!("{}, cost {cost}", L::NAME);
        if wanted(&format!("refund {name}")) {
            let [short, long] = in_turns(
                7,
                [&mut || refund_among::<L>(200, cost), &mut || refund_among::<L>(80_000, cost)],
            );
            println!("| {name} | {short:.2} | {long:.2} | {:.1} |", long / short);
        }
    }
}

/// `work` returns the log's size.
fn slowest<L: Log>(name: &str, text: &str, work: impl FnOnce(&mut L) -> usize) {
    let name = format!("{}: {name}", L::NAME);
    if wanted(&format!("slowest {name}")) {
        let mut log = L::new(quota(text));
        let kilobytes = work(&mut log) / 1_000;
        println!("| {name} | {:.1?} | {kilobytes} kB |", log.slowest_call());
    }
}

fn slowest_calls<L: Log>() {
    for entries in [L::HUGE, 38_000_000].into_iter().filter(|&entries| entries <= L::HUGE) {
        let name = format!("{entries} entries arrive, some are refunded, most expire, and a reset");
        slowest(&name, "1000000000/day", |log: &mut L| {
            let mut kept = Vec::new();
            for _ in 0..entries / 1_000 {
                kept.extend(log.admit(1_000, 1, MILLISECOND).pop());
            }
            let bytes = log.bytes();
            fastrand::shuffle(&mut kept);
            log.refund(kept.into_iter().take(1_000).collect());
            log.parts().1.advance(DAY - MILLISECOND * (entries / 3) as u32);
            log.admit(1_000, 1, MILLISECOND);
            log.reset();
            bytes
        });
    }
    for cost in [1, 2] {
        let name = format!("10,000 a second of cost {cost}, each refunded 5 s later");
        slowest(&name, "1000000000/day", |log: &mut L| {
            let mut pending = VecDeque::new();
            for _ in 0..6_000 {
                pending.push_back(log.admit(100, cost, MILLISECOND / 10));
                if pending.len() > 500 {
                    log.refund(pending.pop_front().unwrap());
                }
            }
            log.bytes()
        });
    }
    let name = format!("one check under `1000/day`, then `1000/s` for {} hours", L::HOURS);
    slowest(&name, "1000/day", |log: &mut L| {
        log.admit(1, 1, MILLISECOND);
        log.parts().0.set_quota(quota("1000/s"));
        (0..L::HOURS * 36_000).for_each(|_| drop(log.admit(100, 1, MILLISECOND)));
        log.bytes()
    });
    let text = "100/s; 1000000/day @ 1s";
    slowest(&format!("`{text}`, 2 a second for two days"), text, |log: &mut L| {
        (0..4 * 86_400).for_each(|_| drop(log.admit(1, 1, 500 * MILLISECOND)));
        log.bytes()
    });
}

fn main() {
    table(&["A refund from the middle", "Of 200 entries, µs", "Of 80,000, µs", "Ratio"]);
    refunds::<InMemory>();
    refunds::<OnRedis>();
    println!();
    table(&["One key", "Slowest call", "Size"]);
    slowest_calls::<InMemory>();
    slowest_calls::<OnRedis>();
}
