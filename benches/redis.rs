//! `RedisStore` beside the usual sorted-set script, on one server. The client has one thread.

use std::cell::Cell;
use std::time::{Duration, Instant};

use benches::{Redis, Relay, SortedSet, in_turns, median, seconds, table, wanted};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower_sliding_window::{Limiter, Quota, RedisStore};

const KEYS: u64 = 2_000;
const CALLS: u64 = 50 * KEYS;

#[derive(Clone)]
enum Contender {
    /// Each call costs from 1 up to the number.
    Ours(Limiter, u64),
    SortedSet(SortedSet),
}

impl Contender {
    /// The sorted set has no costs.
    fn with_costs(&self, max_cost: u64) -> Self {
        match self {
            Self::Ours(limiter, _) => Self::Ours(limiter.clone(), max_cost),
            other => other.clone(),
        }
    }

    async fn admits(&mut self, key: u64) -> bool {
        match self {
            Self::Ours(limiter, max_cost) => {
                let decision = limiter.check_n(key, fastrand::u64(1..=*max_cost)).await.unwrap();
                assert!(!decision.is_local());
                decision.is_allowed()
            }
            Self::SortedSet(peer) => peer.admits(key).await,
        }
    }
}

struct Bench {
    redis: Redis,
    runtime: Runtime,
    /// A store that finds its logs flushed asks Redis why, so each round has keys of its own.
    first_key: Cell<u64>,
}

impl Bench {
    fn limiter(&self, quota: Quota) -> Limiter {
        let store = RedisStore::open(&self.redis.url).unwrap().timeout(Duration::from_secs(10));
        Limiter::with_store("api", quota, store)
    }

    fn contenders(&self, quota: Quota) -> [Contender; 2] {
        let peer = self.runtime.block_on(SortedSet::connect(&self.redis.url, quota));
        [Contender::Ours(self.limiter(quota), 1), Contender::SortedSet(peer)]
    }

    /// Has `callers` tasks make `calls` between them, key after key. Returns each call's seconds.
    fn drive(
        &self,
        who: &Contender,
        callers: u64,
        keys: u64,
        calls: u64,
        expected: bool,
    ) -> Vec<f64> {
        self.drive_each(vec![who.clone(); callers as usize], keys, calls, expected)
    }

    fn drive_each(
        &self,
        callers: Vec<Contender>,
        keys: u64,
        calls: u64,
        expected: bool,
    ) -> Vec<f64> {
        self.runtime.block_on(async {
            let (mut tasks, step) = (JoinSet::new(), callers.len());
            let first_key = self.first_key.get();
            for (caller, mut who) in (0..).zip(callers) {
                tasks.spawn(async move {
                    let mut times = Vec::new();
                    for call in (caller..calls).step_by(step) {
                        let start = Instant::now();
                        assert_eq!(who.admits(first_key + call % keys).await, expected);
                        times.push(start.elapsed().as_secs_f64());
                    }
                    times
                });
            }
            tasks.join_all().await.concat()
        })
    }

    fn refill(&self, who: &Contender, keys: u64, entries: u64) {
        self.redis.query::<()>(&["FLUSHALL"]);
        self.first_key.set(self.first_key.get() + CALLS);
        // Callers of one key would share entries.
        self.drive(who, keys.min(256), keys, keys * entries, true);
    }

    /// Prints the median of `measure` for both contenders.
    fn row(&self, name: &str, quota: Quota, rounds: usize, measure: impl Fn(&Contender) -> f64) {
        if wanted(name) {
            let [ours, theirs] = self.contenders(quota);
            compare(name, rounds, [&mut || measure(&ours), &mut || measure(&theirs)]);
        }
    }

    fn decisions_a_second(&self, who: &Contender, entries: u64, admitting: bool) -> f64 {
        self.refill(who, KEYS, entries);
        CALLS as f64 / seconds(|| self.drive(who, 256, KEYS, CALLS, admitting))
    }

    fn cpu_micros_per_decision(&self, who: &Contender, entries: u64, admitting: bool) -> f64 {
        self.refill(who, KEYS, entries);
        self.cpu_micros(|| self.drive(who, 256, KEYS, CALLS, admitting))
    }

    /// The server's CPU for each of the `calls`.
    fn cpu_micros(&self, calls: impl FnOnce() -> Vec<f64>) -> f64 {
        let cpu = || self.redis.stat("used_cpu_user") + self.redis.stat("used_cpu_sys");
        let (before, calls) = (cpu(), calls().len());
        1e6 * (cpu() - before) / calls as f64
    }

    /// What Redis reports for a run of the script, when one caller goes round the keys.
    fn script_micros(&self, who: &Contender, calls: u64) -> f64 {
        self.redis.query::<()>(&["CONFIG", "RESETSTAT"]);
        self.drive(who, 1, KEYS, calls, true);
        self.redis.script_micros() / calls as f64
    }
}

fn compare(name: &str, rounds: usize, contenders: [&mut dyn FnMut() -> f64; 2]) {
    let [ours, theirs] = in_turns(rounds, contenders);
    let digits = if ours < 100.0 { 1 } else { 0 };
    println!("| {name} | {ours:.digits$} | {theirs:.digits$} | {:.2} |", ours / theirs);
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bench = Bench { redis: Redis::start(), runtime, first_key: Cell::new(0) };
    table(&["Work", "Ours", "Sorted set", "Ratio"]);

    // When admitting, logs grow from 25 entries to 75. When refusing, they hold 50.
    for (work, limit, entries) in [("admitting", 100, 25), ("refusing", 50, 50)] {
        let (admitting, limit) = (entries < limit, Quota::per_hour(limit));
        bench.row(&format!("decisions a second, 256 callers, {work}"), limit, 11, |who| {
            bench.decisions_a_second(who, entries, admitting)
        });
        bench.row(&format!("server CPU a decision, 256 callers, {work}, µs"), limit, 3, |who| {
            bench.cpu_micros_per_decision(who, entries, admitting)
        });
        bench.row(&format!("median latency, one caller, {work}, µs"), limit, 101, |who| {
            bench.refill(who, 10, entries);
            1e6 * median(bench.drive(who, 1, 10, 500, admitting))
        });
    }
    let expiring = Quota::new(9_999, Duration::from_millis(250));
    let two_windows = Quota::per_second(9_999).and(Quota::per_hour(9_999));
    for (work, quota) in [("while entries expire", expiring), ("under two windows", two_windows)] {
        bench.row(
            &format!("decisions a second, 256 callers, admitting {work}"),
            quota,
            11,
            |who| bench.decisions_a_second(who, 25, true),
        );
    }
    let roomy = Quota::per_hour(999_999);
    bench.row("decisions a second, 256 callers, admitting costs of 1 to 1000", roomy, 11, |who| {
        bench.decisions_a_second(&who.with_costs(1_000), 25, true)
    });
    let counter = roomy.resolution(Duration::from_secs(60));
    bench.row("decisions a second, 256 callers, admitting in counter mode", counter, 5, |who| {
        bench.decisions_a_second(who, 25, true)
    });
    for entries in [200, 1_000] {
        let name = format!("decisions a second, 256 callers, admitting at {entries} entries");
        bench.row(&name, roomy, 3, |who| bench.decisions_a_second(who, entries - 25, true));
    }
    bench.row("decisions a second, 256 callers, admitting new keys", roomy, 5, |who| {
        bench.refill(who, 0, 0);
        CALLS as f64 / seconds(|| bench.drive(who, 256, CALLS, CALLS, true))
    });

    for (work, quota) in [("one window", Quota::per_hour(100)), ("two windows", two_windows)] {
        bench.row(&format!("script time with one key a run, {work}, µs"), quota, 9, |who| {
            bench.refill(who, KEYS, 45);
            bench.script_micros(who, 10 * KEYS)
        });
    }
    let name = "script time with one key a run, keys idle for a second, µs";
    bench.row(name, Quota::per_hour(100), 9, |who| {
        bench.refill(who, KEYS, 50);
        std::thread::sleep(Duration::from_secs(1));
        bench.script_micros(who, KEYS)
    });
    fleet(&bench);

    for entries in [1, 50, 1_000] {
        bench.row(
            &format!("bytes a key at {entries} entries"),
            Quota::per_hour(entries),
            1,
            |who| {
                bench.refill(who, 100, entries);
                let names: Vec<String> = bench.redis.query(&["KEYS", "*"]);
                let bytes = |name: &String| {
                    bench.redis.query::<f64>(&["MEMORY", "USAGE", name, "SAMPLES", "0"])
                };
                names.iter().map(bytes).sum::<f64>() / 100.0
            },
        );
    }
    for entries in [100, 70_000] {
        bench.row(
            &format!("median latency, one caller, admitting at {entries} entries, µs"),
            roomy,
            9,
            |who| {
                let keys = if entries == 100 { 100 } else { 1 };
                bench.refill(who, keys, entries);
                1e6 * median(bench.drive(who, 1, keys, 2_000, true))
            },
        );
    }
    bench.row("slowest call while a log grows from 50000 to 70000 entries, µs", roomy, 9, |who| {
        bench.refill(who, 1, 50_000);
        1e6 * bench.drive(who, 1, 1, 20_000, true).into_iter().fold(0.0, f64::max)
    });
    bench.row(
        "median latency of one key while 2000 callers flood another, µs",
        Quota::per_hour(500),
        5,
        |who| {
            bench.redis.query::<()>(&["FLUSHALL"]);
            let mut flood = JoinSet::new();
            for mut who in std::iter::repeat_n(who.clone(), 2_000) {
                let caller = async move {
                    loop {
                        who.admits(u64::MAX).await;
                    }
                };
                flood.spawn_on(caller, bench.runtime.handle());
            }
            let latency = 1e6 * median(bench.drive(who, 1, 1, 100, true));
            bench.runtime.block_on(flood.shutdown());
            latency
        },
    );

    bench.row("median latency, one call every 60 ms, µs", Quota::per_hour(100), 3, |who| {
        bench.redis.query::<()>(&["FLUSHALL"]);
        let lone_call = |_| {
            std::thread::sleep(Duration::from_millis(60));
            bench.drive(who, 1, 1, 1, true)[0]
        };
        1e6 * median((0..25).map(lone_call).collect())
    });

    distance(&bench);

    // On a cluster, keys in different slots cannot share a run of the script.
    let bench = Bench { redis: Redis::start_as_cluster(), ..bench };
    bench.row(
        "server CPU a decision on a cluster node, 256 callers, admitting, µs",
        Quota::per_hour(100),
        5,
        |who| bench.cpu_micros_per_decision(who, 25, true),
    );
}

/// Each replica has a store or a connection of its own, so few calls share a run of the script.
fn fleet(bench: &Bench) {
    let names = ["decisions a second", "server CPU a decision in µs"];
    for (is_cpu, name) in [false, true].into_iter().zip(names) {
        let name = format!("{name}, 32 replicas with 2 callers each");
        let measure = |replicas: &[Contender]| {
            bench.refill(&replicas[0], KEYS, 25);
            let calls = || bench.drive_each([replicas, replicas].concat(), KEYS, CALLS, true);
            if is_cpu { bench.cpu_micros(calls) } else { CALLS as f64 / seconds(calls) }
        };
        if wanted(&name) {
            let replicas = (0..32).map(|_| <(_, _)>::from(bench.contenders(Quota::per_hour(100))));
            let (ours, theirs): (Vec<_>, Vec<_>) = replicas.unzip();
            compare(&name, 5, [&mut || measure(&ours), &mut || measure(&theirs)]);
        }
    }
}

/// With default settings, and enough callers to fill the round trip.
fn distance(bench: &Bench) {
    let relay = Relay::before(bench.redis.port);
    let rate = |url: &str, callers: u64| {
        let store = RedisStore::open(url).unwrap();
        let who = Contender::Ours(Limiter::with_store("api", Quota::per_hour(9_999), store), 1);
        bench.refill(&who, KEYS, 1);
        5.0 * CALLS as f64 / seconds(|| bench.drive(&who, callers, KEYS, 5 * CALLS, true))
    };
    for (millis, callers) in [(1, 1_024), (20, 8_192), (100, 32_768)] {
        let name = format!(
            "decisions a second {millis} ms away with {callers} callers, against loopback with 256"
        );
        relay.delay(Duration::from_millis(millis));
        if wanted(&name) {
            let [far, near] = in_turns(
                3,
                [&mut || rate(&relay.url, callers), &mut || rate(&bench.redis.url, 256)],
            );
            println!("| {name} | {far:.0} | {near:.0} | {:.2} |", far / near);
        }
    }
}
