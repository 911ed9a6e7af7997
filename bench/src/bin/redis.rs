//! `RedisStore` beside the usual sorted-set script, on one server. The client has one thread.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bench::{Redis, Relay, in_turns, median, table, wanted};
use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{IntoConnectionInfo, Script};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower_sliding_window::store::Window;
use tower_sliding_window::{Limiter, Quota, RedisStore};

const KEYS: u64 = 2_000;
const CALLS: u64 = 50 * KEYS;

#[derive(Clone)]
enum Contender {
    Ours(Limiter),
    SortedSet(MultiplexedConnection, Arc<Script>, Window),
}

impl Contender {
    async fn admits(&mut self, key: u64) -> bool {
        match self {
            Self::Ours(limiter) => {
                let decision = limiter.check(key).await.unwrap();
                assert!(!decision.is_local());
                decision.is_allowed()
            }
            Self::SortedSet(connection, script, window) => {
                // As long as the UUID that the recipe uses to keep members apart.
                let member = format!("{:036x}", fastrand::u128(..));
                let mut call = script.key(format!("api:{key}"));
                call.arg(window.limit()).arg(window.length().as_millis() as u64).arg(member);
                call.invoke_async::<(bool, u64, u64)>(connection).await.unwrap().0
            }
        }
    }
}

struct Bench {
    redis: Redis,
    runtime: Runtime,
}

impl Bench {
    fn limiter(&self, quota: Quota) -> Limiter {
        let store = RedisStore::open(&self.redis.url).unwrap().timeout(Duration::from_secs(10));
        Limiter::with_store("api", quota, store)
    }

    /// The sorted set gets the longest window only.
    fn contenders(&self, quota: Quota) -> [Contender; 2] {
        let info = self.redis.url.as_str().into_connection_info().unwrap();
        let client =
            redis::Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)));
        let connection = self.runtime.block_on(client.unwrap().get_multiplexed_async_connection());
        let script = Script::new(include_str!("../sorted_set.lua"));
        [
            Contender::Ours(self.limiter(quota)),
            Contender::SortedSet(
                connection.unwrap(),
                script.into(),
                *quota.windows().last().unwrap(),
            ),
        ]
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
        self.runtime.block_on(async {
            let mut tasks = JoinSet::new();
            for caller in 0..callers {
                let mut who = who.clone();
                tasks.spawn(async move {
                    let mut times = Vec::new();
                    for call in (caller..calls).step_by(callers as usize) {
                        let start = Instant::now();
                        assert_eq!(who.admits(call % keys).await, expected);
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
        self.drive(who, 256, keys, keys * entries, true);
    }

    /// Prints the median of `measure` for both contenders.
    fn row(&self, name: &str, quota: Quota, rounds: usize, measure: impl Fn(&Contender) -> f64) {
        if wanted(name) {
            let [ours, theirs] = self.contenders(quota);
            let [ours, theirs] =
                in_turns(rounds, [&mut || measure(&ours), &mut || measure(&theirs)]);
            let digits = if ours < 100.0 { 1 } else { 0 };
            println!("| {name} | {ours:.digits$} | {theirs:.digits$} | {:.2} |", ours / theirs);
        }
    }

    fn decisions_a_second(&self, who: &Contender, entries: u64, admitting: bool) -> f64 {
        self.refill(who, KEYS, entries);
        let start = Instant::now();
        self.drive(who, 256, KEYS, CALLS, admitting);
        CALLS as f64 / start.elapsed().as_secs_f64()
    }

    fn cpu_micros_per_decision(&self, who: &Contender, entries: u64, admitting: bool) -> f64 {
        let cpu = || self.redis.stat("used_cpu_user") + self.redis.stat("used_cpu_sys");
        self.refill(who, KEYS, entries);
        let before = cpu();
        self.drive(who, 256, KEYS, CALLS, admitting);
        1e6 * (cpu() - before) / CALLS as f64
    }
}

fn main() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let bench = Bench { redis: Redis::start(), runtime };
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
    for entries in [50, 1_000] {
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
    let roomy = Quota::per_hour(99_999);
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

    refunds(&bench);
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

/// The sorted set has no counterpart with costs, so these stand alone.
fn refunds(bench: &Bench) {
    let limiter = bench.limiter(Quota::per_hour(999_999));
    for (later, cost) in [(100, 1), (100, 2), (70_000, 1), (70_000, 2)] {
        let name = format!("a refund of cost {cost} after {later} later admissions, µs");
        let mut refund = || {
            bench.redis.query::<()>(&["FLUSHALL"]);
            bench.runtime.block_on(async {
                let charge = limiter.charge(0, cost).await.unwrap();
                for _ in 0..later / 100 {
                    join_all((0..100).map(|_| limiter.check_n(0, cost))).await;
                }
                let start = Instant::now();
                charge.refund().await.unwrap();
                1e6 * start.elapsed().as_secs_f64()
            })
        };
        if wanted(&name) {
            println!("| {name} | {:.0} | | |", in_turns(5, [&mut refund])[0]);
        }
    }
}

/// With default settings, and enough callers to fill the round trip.
fn distance(bench: &Bench) {
    let relay = Relay::before(bench.redis.port);
    let rate = |url: &str, callers: u64| {
        let store = RedisStore::open(url).unwrap();
        let who = Contender::Ours(Limiter::with_store("api", Quota::per_hour(9_999), store));
        bench.refill(&who, KEYS, 1);
        let start = Instant::now();
        bench.drive(&who, callers, KEYS, 5 * CALLS, true);
        5.0 * CALLS as f64 / start.elapsed().as_secs_f64()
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
