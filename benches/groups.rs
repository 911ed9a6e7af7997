//! What groups, settlements, slots and bans cost, beside a single check on the same store.

use std::time::{Duration, Instant};

use benches::{Redis, Relay, in_turns, median, table, wanted};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower_sliding_window::{Limiter, MemoryStore, Quota, RedisStore, Store};

/// The calls of a round go round the keys this often, so logs grow to as many entries.
const PASSES: u64 = 50;

#[derive(Clone, Copy)]
enum Work {
    Check,
    Group(usize),
    WithEstimates,
    SettleUp,
    SettleDown,
    Slot,
    Banned,
}

#[derive(Clone)]
struct Limits {
    windows: Vec<Limiter>,
    streams: Limiter,
    logins: Limiter,
}

impl Limits {
    fn on(store: impl Store + Clone) -> Self {
        let limiter = |name: &str, quota| Limiter::with_store(name, quota, store.clone());
        let windows = (0..8).map(|it| limiter(&format!("limit-{it}"), Quota::per_minute(999_999)));
        Self {
            windows: windows.collect(),
            streams: limiter("streams", Quota::in_flight(1_000)),
            logins: limiter("logins", "1/min, ban 1m".parse().unwrap()),
        }
    }

    async fn run(&self, work: Work, key: u64) {
        let [requests, tokens, shared_tokens, ..] = &self.windows[..] else { unreachable!() };
        let charge = match work {
            Work::Check => return assert!(requests.check(key).await.unwrap().is_allowed()),
            Work::Banned => return assert!(self.logins.check(key).await.is_ok()),
            Work::Group(size) => {
                Limiter::charge_all(self.windows[..size].iter().map(|it| it.ask(key))).await
            }
            Work::WithEstimates => {
                let [own, shared] = [tokens, shared_tokens].map(|it| it.ask(key).estimate(900));
                Limiter::charge_all([requests.ask(key), own, shared]).await
            }
            Work::SettleUp | Work::SettleDown => tokens.charge(key, 900).await,
            Work::Slot => self.streams.charge(key, 1).await,
        };
        let charge = charge.unwrap();
        assert!(charge.decision().is_allowed() && !charge.decision().is_local());
        match work {
            Work::SettleUp => charge.settle(1_450).await.unwrap(),
            Work::SettleDown | Work::Slot => charge.settle(450).await.unwrap(),
            _ => {}
        }
    }
}

/// How a row is timed.
#[derive(Clone, Copy)]
struct Load {
    callers: u64,
    keys: u64,
    /// Whether it is the median call, or the whole round divided by its calls.
    is_latency: bool,
}

/// The microseconds of one call, on keys that are new.
fn time(runtime: &Runtime, limits: &Limits, work: Work, load: Load) -> f64 {
    let (first_key, calls, start) = (fastrand::u64(..1 << 60), load.keys * PASSES, Instant::now());
    let mut tasks = JoinSet::new();
    for caller in 0..load.callers {
        let limits = limits.clone();
        let caller = async move {
            let mut times = Vec::new();
            for call in (caller..calls).step_by(load.callers as usize) {
                let start = load.is_latency.then(Instant::now);
                limits.run(work, first_key + call % load.keys).await;
                times.extend(start.map(|start| start.elapsed().as_secs_f64()));
            }
            times
        };
        tasks.spawn_on(caller, runtime.handle());
    }
    let times = runtime.block_on(tasks.join_all()).concat();
    1e6 * if load.is_latency { median(times) } else { start.elapsed().as_secs_f64() / calls as f64 }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let redis = Redis::start();
    let relay = Relay::before(redis.port);
    // Tokio's timer rounds this up to about two.
    relay.delay(Duration::from_millis(1));
    let on_redis = |url: &str| Limits::on(RedisStore::open(url).unwrap());
    let latency = |keys| Load { callers: 1, keys, is_latency: true };
    let throughput = |callers| Load { callers, keys: 1_000, is_latency: false };
    let settings = [
        ("memory", Limits::on(MemoryStore::new()), throughput(1), 9),
        ("Redis, one caller", on_redis(&redis.url), latency(10), 51),
        ("Redis 2 ms away, one caller", on_redis(&relay.url), latency(1), 5),
        ("Redis, 256 callers", on_redis(&redis.url), throughput(256), 3),
    ];
    let rows = [
        ("a group of three", Work::Group(3)),
        ("the same with two estimates", Work::WithEstimates),
        ("a group of eight", Work::Group(8)),
        ("a charge, and settling up", Work::SettleUp),
        ("a charge, and settling down", Work::SettleDown),
        ("taking a slot, and freeing it", Work::Slot),
        ("a check under a ban", Work::Banned),
    ];

    table(&["Store", "Work", "µs", "One check, µs", "Ratio"]);
    for (store, limits, load, rounds) in &settings {
        for (name, work) in rows.into_iter().filter(|(it, _)| wanted(&format!("{store}/{it}"))) {
            let timer = |work| {
                let runtime = &runtime;
                move || time(runtime, limits, work, *load)
            };
            let [ours, single] = in_turns(*rounds, [&mut timer(work), &mut timer(Work::Check)]);
            println!("| {store} | {name} | {ours:.2} | {single:.2} | {:.2} |", ours / single);
        }
    }

    if wanted("waiters") {
        relay.delay(Duration::from_millis(20));
        let store = RedisStore::open(&relay.url).unwrap();
        let upstream = Limiter::with_store("upstream", Quota::per_second(1_000), store);
        let served = runtime.block_on(served_in(Duration::from_secs(6), upstream));
        println!("\n10000 waiters on 1000/s, 20 ms away: {served} of 6000 served in 6 s");
    }
}

async fn served_in(time: Duration, upstream: Limiter) -> usize {
    let (end, mut waiters) = (tokio::time::Instant::now() + time, JoinSet::new());
    for upstream in std::iter::repeat_n(upstream, 10_000) {
        waiters.spawn(tokio::time::timeout_at(end, async move { upstream.acquire(0, 1).await }));
    }
    waiters.join_all().await.into_iter().filter(|it| matches!(it, Ok(Ok(_)))).count()
}
