//! `storm [minutes]`: three replicas with default timeouts on one Redis, through bursts, stalled
//! runtimes, a stopped process, added latency and a flood of keys.
//!
//! Every admission is kept and recounted afterwards. It fails if a window held more than its limit,
//! or if a replica ever decided alone.

use std::collections::HashMap;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use benches::{Redis, Relay, table};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tower_sliding_window::store::{LogId, Receipt, Reply};
use tower_sliding_window::{Decision, ErrorKind, Limiter, Quota, RedisStore, Store, Usage};

const LIMIT: u64 = 50;
const WINDOW: Duration = Duration::from_secs(2);
const HOT_KEYS: u64 = 200;
const STEADY_CALLERS: u64 = 32;
const LOCAL_BYTES: usize = 1 << 20;

#[derive(Default)]
struct Record {
    /// For each hot key: Redis's time and the cost of each admission, and of each refund negated.
    admissions: HashMap<u128, Vec<(u64, i64)>>,
    decisions: u64,
    shed: u64,
    local: u64,
    refunds: u64,
    bursts: u64,
    stalls: u64,
}

#[derive(Clone)]
struct Recorded(RedisStore, Arc<Mutex<Record>>);

impl Store for Recorded {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        let (reply, record) = (self.0.check(log, quota, cost), self.1.clone());
        let hot_key = (log.limiter() == "hot").then(|| log.digest());
        Reply::later(async move {
            let answer = reply.await;
            let mut record = record.lock().unwrap();
            match &answer {
                Ok((decision, Receipt([time, ..]))) => {
                    record.decisions += 1;
                    record.local += u64::from(decision.is_local());
                    if let Some(key) = hot_key.filter(|_| decision.is_allowed()) {
                        record.admissions.entry(key).or_default().push((*time, cost as i64));
                    }
                }
                Err(error) if error.kind() == ErrorKind::StoreBusy => record.shed += 1,
                Err(error) => panic!("{error}"),
            }
            answer
        })
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        let mut record = self.1.lock().unwrap();
        record.refunds += 1;
        record.admissions.entry(log.digest()).or_default().push((receipt.0[0], -(cost as i64)));
        self.0.refund(log, receipt, cost)
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        self.0.usage(log, quota)
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        self.0.reset(log)
    }
}

/// One call for a hot key, of which some are refunded, and one for a key that never comes again.
async fn visit(hot: Limiter, flood: Limiter) {
    let hot_key = async {
        if let Ok(charge) = hot.charge(fastrand::u64(..HOT_KEYS), fastrand::u64(1..=3)).await
            && fastrand::u8(..10) == 0
        {
            drop(charge.refund());
        }
    };
    let _shed_or_not = tokio::join!(hot_key, flood.check(fastrand::u64(..)));
}

async fn replica(store: Recorded, end: Instant) {
    let limiter = |name| Limiter::with_store(name, Quota::new(LIMIT, WINDOW), store.clone());
    let (hot, flood, mut tasks) = (limiter("hot"), limiter("flood"), JoinSet::new());
    for _ in 0..STEADY_CALLERS {
        let (hot, flood) = (hot.clone(), flood.clone());
        tasks.spawn(async move {
            while Instant::now() < end {
                visit(hot.clone(), flood.clone()).await;
                sleep(Duration::from_millis(5)).await;
            }
        });
    }
    while Instant::now() < end {
        sleep(Duration::from_millis(fastrand::u64(500..4_000))).await;
        if fastrand::bool() {
            store.1.lock().unwrap().bursts += 1;
            let size = fastrand::choice([3_500, 3_500, 16_500, 100_000]).unwrap();
            (0..size).for_each(|_| drop(tasks.spawn(visit(hot.clone(), flood.clone()))));
        } else {
            store.1.lock().unwrap().stalls += 1;
            std::thread::sleep(Duration::from_millis(fastrand::u64(300..1_500)));
        }
        while let Some(task) = tasks.try_join_next() {
            task.unwrap();
        }
    }
    tasks.join_all().await;
}

/// Stops every thread of this process for a second, as a CPU quota or a live migration can.
fn freeze() {
    let pid = std::process::id();
    let script = format!("kill -STOP {pid}; sleep 1; kill -CONT {pid}");
    assert!(Command::new("sh").args(["-c", &script]).status().unwrap().success());
}

fn fullest_window(mut entries: Vec<(u64, i64)>) -> i64 {
    // A refund sorts before its admission, so no running total holds one without the other.
    entries.sort();
    let (mut start, mut held, mut fullest) = (0, 0, 0);
    for &(time, cost) in &entries {
        held += cost;
        while time - entries[start].0 >= WINDOW.as_micros() as u64 {
            held -= entries[start].1;
            start += 1;
        }
        fullest = fullest.max(held);
    }
    fullest
}

fn main() {
    let minutes: u64 = benches::argument(1).map_or(10, |text| text.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(60 * minutes);
    let (redis, record) = (Redis::start(), Arc::<Mutex<Record>>::default());
    let relay = Relay::before(redis.port);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            let store = RedisStore::open(&relay.url).unwrap().max_local_bytes(LOCAL_BYTES);
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let store = Recorded(store, record.clone());
            scope.spawn(move || runtime.block_on(replica(store, end)));
        }
        while Instant::now() < end {
            relay.delay(Duration::from_millis(fastrand::choice([0, 1, 20, 20, 60]).unwrap()));
            std::thread::sleep(Duration::from_secs(5));
            if fastrand::u8(..6) == 0 {
                freeze();
            }
        }
    });

    let Record { admissions, decisions, shed, local, refunds, bursts, stalls } =
        std::mem::take(&mut *record.lock().unwrap());
    let fullest = admissions.into_values().map(fullest_window).max().unwrap();
    table(&["Decisions", "Bursts", "Stalls", "Refunds", "Shed", "Decided alone", "Fullest window"]);
    println!(
        "| {decisions} | {bursts} | {stalls} | {refunds} | {shed} | {local} | {fullest} of {LIMIT} |"
    );
    assert_eq!((fullest, local), (LIMIT as i64, 0));
}
