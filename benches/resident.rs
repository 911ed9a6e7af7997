//! Memory as Linux counts it, through a flood of keys against the default cap, and afterwards.
//!
//! Each row runs in a process of its own, so that it starts with a fresh heap.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use benches::{Clock, Redis, argument, table, wanted};
use tokio::task::JoinSet;
use tower_sliding_window::{Limiter, Quota, RedisStore, Store};

const CAP_MIB: f64 = 512.0;
const WINDOW: Duration = Duration::from_secs(3_600);

/// A name, and then the keys, the requests for each, and the threads.
const ROWS: [(&str, u64, u32, usize); 7] = [
    ("memory, below the cap", 5_000_000, 1, 1),
    ("memory, one request each", 10_000_000, 1, 1),
    ("memory, on two threads", 10_000_000, 1, 2),
    ("memory, for longer", 30_000_000, 1, 2),
    ("memory, two requests each", 10_000_000, 2, 2),
    ("Redis, below the cap", 1_000_000, 1, 2),
    ("Redis, one request each", 10_000_000, 1, 2),
];

fn mebibytes(field: &str) -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("this benchmark needs Linux");
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() / 1_024.0
}

/// Returns buffers that it has allocated along the way, as a server would have some.
async fn flood(limiter: &Limiter, keys: u64, requests: u32, callers: usize) -> Vec<Vec<Vec<u8>>> {
    let next = Arc::new(AtomicU64::new(0));
    let caller = |_| {
        let (limiter, next) = (limiter.clone(), next.clone());
        async move {
            let mut buffers = Vec::new();
            while let Some(key) = Some(next.fetch_add(1, Relaxed)).filter(|&key| key < keys) {
                for _ in 0..requests {
                    assert!(limiter.check(key).await.unwrap().is_allowed());
                }
                buffers.extend((key % (keys / 100) == 0).then(|| vec![1; 8 << 10]));
            }
            buffers
        }
    };
    (0..callers).map(caller).collect::<JoinSet<_>>().join_all().await
}

async fn measure((name, keys, requests, threads): (&str, u64, u32, usize)) {
    let (clock, redis) = (Clock::default(), name.starts_with("Redis").then(Redis::start));
    let store: Arc<dyn Store> = match (&redis, clock.clone()) {
        (Some(redis), clock) => {
            let store = RedisStore::open(&redis.url).unwrap().timeout(Duration::from_secs(20));
            Arc::new(store.clock(move || clock.now()))
        }
        (None, clock) => Arc::new(clock.store()),
    };
    let limiter = Limiter::with_store("api", Quota::new(100, WINDOW), store);
    let _buffers =
        flood(&limiter, keys, requests, if redis.is_some() { 256 } else { threads }).await;
    let peak = mebibytes("VmHWM:");
    let on_server = redis.as_ref().map(|redis| redis.stat("used_memory_rss") / keys as f64);

    clock.advance(WINDOW);
    for _ in 0..60 {
        clock.advance(Duration::from_secs(1));
        assert!(limiter.check("steady").await.unwrap().is_allowed());
    }
    // Another thread gives the pages back.
    tokio::time::sleep(Duration::from_secs(3)).await;
    println!(
        "| {name} | {keys} | {peak:.0} | {:.2} | {:.0} | {:.0} | {} |",
        peak / CAP_MIB,
        peak * 1_048_576.0 / keys as f64,
        mebibytes("VmRSS:"),
        on_server.map_or(String::new(), |bytes| format!("{bytes:.0}")),
    );
}

fn main() {
    if let Some(row) = ROWS.into_iter().find(|row| argument(1).as_deref() == Some(row.0)) {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        return runtime.worker_threads(row.3).enable_all().build().unwrap().block_on(measure(row));
    }
    table(&[
        "Flood",
        "Keys",
        "Peak, MiB",
        "Of the cap",
        "Bytes a key",
        "Afterwards, MiB",
        "Redis's bytes a key",
    ]);
    for (name, ..) in ROWS.into_iter().filter(|row| wanted(row.0)) {
        assert!(
            Command::new(std::env::current_exe().unwrap()).arg(name).status().unwrap().success()
        );
    }
}
