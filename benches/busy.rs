//! Busy keys on Redis, exact and prefetched, beside the usual sorted-set script. There are 256
//! callers, on one thread unless a row says otherwise. Every key has been seen before.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use benches::{Redis, SortedSet, in_turns, table, wanted};
use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tower_sliding_window::{Limiter, Quota, RedisStore};

const CALLERS: usize = 256;
const ROUND: Duration = Duration::from_secs(3);
const PREFETCH: Duration = Duration::from_millis(100);

const EXACT: &str = "1000000000000/min";
const SLOTS: &str = "1000000000000/min @ 1s";

/// The key and the cost of each call. Callers start at different places, and go round.
type Demand = &'static [(u32, u32)];

/// The key of rank `n` gets `1 / n` times the calls of the first.
fn zipf(keys: u32, max_cost: u32) -> Demand {
    let (mut shares, mut total) = (Vec::new(), 0.0);
    for rank in 1..=keys {
        total += 1.0 / f64::from(rank);
        shares.push(total);
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let call = |_| {
        let point = rng.f64() * total;
        (shares.partition_point(|&share| share < point) as u32, rng.u32(1..=max_cost))
    };
    (0..4_000_000).map(call).collect::<Vec<_>>().leak()
}

/// Runs each caller until `time` is up, and returns what they return.
fn run_for<F>(
    runtime: &Runtime,
    time: Duration,
    caller: impl Fn(usize, Arc<AtomicBool>) -> F,
) -> Vec<F::Output>
where
    F: Future<Output: Send> + Send + 'static,
{
    let (mut tasks, is_over) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
    for number in 0..CALLERS {
        tasks.spawn_on(caller(number, is_over.clone()), runtime.handle());
    }
    std::thread::spawn(move || {
        std::thread::sleep(time);
        is_over.store(true, Relaxed);
    });
    runtime.block_on(tasks.join_all())
}

/// `$admits` is expanded in the loop, so that no boxed future is timed with it.
macro_rules! decisions_a_second {
    ($runtime:expr, $demand:expr, $who:ident, |$key:ident, $cost:pat_param| $admits:expr) => {{
        let start = Instant::now();
        let calls = run_for($runtime, ROUND, |_, is_over| {
            let (mut who, first) = ($who.clone(), fastrand::usize(..$demand.len()));
            async move {
                let ($who, mut calls) = (&mut who, 0);
                for &($key, $cost) in $demand[first..].iter().chain($demand.iter().cycle()) {
                    if is_over.load(Relaxed) {
                        break;
                    }
                    assert!($admits);
                    calls += 1;
                }
                calls
            }
        });
        calls.iter().sum::<u64>() as f64 / start.elapsed().as_secs_f64()
    }};
}

fn limiter(redis: &Redis, quota: &str, prefetch: Duration) -> Limiter {
    let store = RedisStore::open(&redis.url).unwrap().timeout(Duration::from_secs(10));
    Limiter::with_store("api", quota.parse().unwrap(), store.prefetch(prefetch))
}

fn main() {
    let runtimes = [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(2).enable_all().build().unwrap());
    table(&["Decisions a second", "Ours", "Sorted set", "Ratio"]);
    for (name, quota, prefetch, keys, max_cost, threads) in [
        ("one exact key", EXACT, Duration::ZERO, 1, 1, 1),
        ("one exact key, costs of 1 to 1,000", EXACT, Duration::ZERO, 1, 1_000, 1),
        ("one exact key, two threads", EXACT, Duration::ZERO, 1, 1, 2),
        ("one key in counter mode", SLOTS, Duration::ZERO, 1, 1, 1),
        ("one prefetched key", SLOTS, PREFETCH, 1, 1, 1),
        ("one prefetched key, costs of 1 to 1,000", SLOTS, PREFETCH, 1, 1_000, 1),
        ("one prefetched key, two threads", SLOTS, PREFETCH, 1, 1, 2),
        ("100,000 Zipf keys, exact", EXACT, Duration::ZERO, 100_000, 1, 1),
        ("100,000 Zipf keys in counter mode", SLOTS, Duration::ZERO, 100_000, 1, 1),
        ("100,000 Zipf keys, prefetched", SLOTS, PREFETCH, 100_000, 1, 1),
        ("100,000 Zipf keys, prefetched for 1 s", SLOTS, Duration::from_secs(1), 100_000, 1, 1),
    ] {
        if !wanted(&format!("{name}.")) {
            continue;
        }
        let (redis, runtime, demand) =
            (Redis::start(), &runtimes[threads - 1], zipf(keys, max_cost));
        let ours = limiter(&redis, quota, prefetch);
        let theirs = runtime.block_on(SortedSet::connect(&redis.url, ours.quota()));
        for some in Vec::from_iter(0..keys).chunks(CALLERS) {
            let (ours, theirs) = (&ours, &theirs);
            let first_call = |&key| async move {
                assert!(theirs.clone().admits(key).await && ours.check(key).await.is_ok());
            };
            runtime.block_on(join_all(some.iter().map(first_call)));
        }
        let mut ours = || {
            decisions_a_second!(runtime, demand, ours, |key, cost| {
                let decision = ours.check_n(key, cost.into()).await.unwrap();
                decision.is_allowed() && !decision.is_local()
            })
        };
        let mut theirs =
            || decisions_a_second!(runtime, demand, theirs, |key, _| theirs.admits(key).await);
        let [ours, theirs] = in_turns(3, [&mut ours, &mut theirs]);
        println!("| {name} | {ours:.0} | {theirs:.0} | {:.1} |", ours / theirs);
    }
    if wanted("full demand") {
        full_demand(&runtimes[0]);
    }
}

/// Three replicas ask for all they can get. Utilisation is measured from the time that they take to
/// admit ten limits' worth.
fn full_demand(runtime: &Runtime) {
    let (redis, quota) = (Redis::start(), "200000/s @ 10ms");
    let replicas = [(); 3].map(|()| limiter(&redis, quota, PREFETCH));
    let start = Instant::now();
    let times = run_for(runtime, Duration::from_secs(12), |number, is_over| {
        let replica = replicas[number % replicas.len()].clone();
        async move {
            let mut times = Vec::new();
            while !is_over.load(Relaxed) {
                let asked = start.elapsed();
                match replica.check(0).await.unwrap().retry_after() {
                    None => times.push((asked, start.elapsed())),
                    Some(wait) => tokio::time::sleep(wait).await,
                }
            }
            times
        }
    });
    let mut times = times.concat();
    times.sort_by_key(|&(_, answered)| answered);
    let window = *quota.parse::<Quota>().unwrap().windows().first().unwrap();
    // An admission is in a window for certain if both its call and its answer are.
    let surely_in = |from: Duration, length: Duration| {
        times.iter().filter(|&&(asked, answered)| from <= asked && answered < from + length).count()
    };
    let starts = (0..1_100).map(|step| step * Duration::from_millis(10));
    let fullest = starts.map(|from| surely_in(from, window.length())).max().unwrap();
    let answered = |windows: u64| times[(windows * window.limit()) as usize].1;
    let used = 10.0 * window.length().div_duration_f64(answered(11) - answered(1));
    println!(
        "\nThree replicas at `{quota}`: the fullest window holds {fullest}, and {:.1}% is used",
        100.0 * used
    );
}
