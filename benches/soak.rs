//! `soak memory|redis [minutes]`: steady load with key churn, on the real clock.
//!
//! It fails if a window ever holds more than its limit, if a long log's count is ever wrong, or if
//! memory does not stay flat.

use std::alloc::System;
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use benches::{Redis, table};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tower_sliding_window::store::{LogId, Receipt, Reply};
use tower_sliding_window::{Decision, Limiter, MemoryStore, Quota, RedisStore, Store, Usage};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const LIMIT: u64 = 50;
const WINDOW: Duration = Duration::from_secs(2);
const HOT_KEYS: u64 = 100;
const CALLERS: u64 = 32;
/// Each caller makes this many calls every 10 ms, half on hot keys and half on new ones.
const BURST: u64 = 6;

/// Recounts each hot key's admissions, by the times in the store's own receipts.
#[derive(Default)]
struct Audit {
    /// For each key, the units admitted at each recent time.
    recent: BTreeMap<u128, BTreeMap<Duration, u64>>,
    fullest: u64,
}

impl Audit {
    fn admitted(&mut self, log: u128, time: Duration, cost: u64) {
        let times = self.recent.entry(log).or_default();
        *times.entry(time).or_default() += cost;
        // Answers can arrive out of order, so this entry may belong to later entries' windows too.
        for (&end, _) in times.range(time..) {
            let window = times.range(..=end).rev().take_while(|(start, _)| end - **start < WINDOW);
            self.fullest = self.fullest.max(window.map(|(_, cost)| cost).sum());
        }
        times.retain(|&old, _| old + 3 * WINDOW > time);
    }
}

struct Audited {
    store: Arc<dyn Store>,
    receipt_time: fn(u64) -> Duration,
    /// Is given the log, the time and the cost of each admission.
    audit: Arc<dyn Fn(u128, Duration, u64) + Send + Sync>,
}

impl Store for Audited {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        let reply = self.store.check(log, quota, cost);
        let (audit, id, time) = (self.audit.clone(), log.digest(), self.receipt_time);
        Reply::later(async move {
            let (decision, receipt) = reply.await?;
            if decision.is_allowed() {
                audit(id, time(receipt.0[0]), cost);
            }
            Ok((decision, receipt))
        })
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        self.store.refund(log, receipt, cost)
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        self.store.usage(log, quota)
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        self.store.reset(log)
    }
}

async fn call(hot: Limiter, churn: Limiter, calls: Arc<AtomicU64>) {
    let mut ticks = tokio::time::interval(Duration::from_millis(10));
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        for _ in 0..BURST / 2 {
            let new_key = calls.fetch_add(2, Relaxed);
            let decision =
                hot.check_n(fastrand::u64(..HOT_KEYS), fastrand::u64(1..=3)).await.unwrap();
            assert!(!decision.is_local() && churn.check(new_key).await.unwrap().is_allowed());
        }
    }
}

/// Keeps thousands of entries in one log, refunds half of them at random, and checks every count.
async fn call_long_log(store: Arc<dyn Store>, receipt_time: fn(u64) -> Duration) {
    const LONG_LIMIT: u64 = 1_000_000;
    const LONG_WINDOW: Duration = Duration::from_secs(10);
    let latest = Arc::new(Mutex::new(Duration::ZERO));
    let seen = latest.clone();
    let audit = Arc::new(move |_, time, _| *seen.lock().unwrap() = time);
    let quota = Quota::new(LONG_LIMIT, LONG_WINDOW);
    let limiter = Limiter::with_store("long", quota, Audited { store, receipt_time, audit });

    let (mut entries, mut used) = (VecDeque::new(), 0);
    let mut ticks = tokio::time::interval(Duration::from_millis(1));
    loop {
        ticks.tick().await;
        let cost = fastrand::u64(1..=3);
        let charge = limiter.charge(0, cost).await.unwrap();
        let (now, remaining) = (*latest.lock().unwrap(), charge.decision().remaining());
        entries.push_back((now, cost, charge));
        used += cost;
        while now - entries[0].0 >= LONG_WINDOW {
            used -= entries.pop_front().unwrap().1;
        }
        assert_eq!(remaining, LONG_LIMIT - used);
        if fastrand::bool() {
            let (_, cost, charge) = entries.remove(fastrand::usize(..entries.len())).unwrap();
            charge.refund().await.unwrap();
            used -= cost;
        }
    }
}

#[tokio::main]
async fn main() {
    let redis = match benches::argument(1).as_deref() {
        Some("memory") => None,
        Some("redis") => Some(Redis::start()),
        _ => panic!("usage: soak memory|redis [minutes]"),
    };
    let minutes: u64 = benches::argument(2).map_or(10, |text| text.parse().unwrap());
    let (store, receipt_time): (Arc<dyn Store>, fn(u64) -> Duration) = match &redis {
        None => (Arc::new(MemoryStore::new()), Duration::from_nanos),
        Some(redis) => {
            let store = RedisStore::open(&redis.url).unwrap().timeout(Duration::from_secs(10));
            (Arc::new(store), Duration::from_micros)
        }
    };
    let (audit, calls) = (Arc::<Mutex<Audit>>::default(), Arc::<AtomicU64>::default());
    let quota = Quota::new(LIMIT, WINDOW);
    let churn = Limiter::with_store("churn", quota, store.clone());
    let hot_audit = audit.clone();
    let recount =
        Arc::new(move |log, time, cost| hot_audit.lock().unwrap().admitted(log, time, cost));
    let hot = Limiter::with_store(
        "hot",
        quota,
        Audited { store: store.clone(), receipt_time, audit: recount },
    );
    let callers: Vec<_> = (0..CALLERS)
        .map(|_| tokio::spawn(call(hot.clone(), churn.clone(), calls.clone())))
        .chain([tokio::spawn(call_long_log(store, receipt_time))])
        .collect();

    table(&["Minute", "Decisions", "Peak heap, MB", "Peak Redis memory, MB", "Fullest window"]);
    let (start, mut peaks) = (Instant::now(), Vec::new());
    for minute in 1..=minutes {
        let (mut heap, mut server) = (0.0_f64, 0.0_f64);
        while start.elapsed().as_secs() < 60 * minute {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let stats = HEAP.stats();
            heap = heap.max((stats.bytes_allocated - stats.bytes_deallocated) as f64 / 1e6);
            server =
                server.max(redis.as_ref().map_or(0.0, |redis| redis.stat("used_memory") / 1e6));
        }
        let (calls, fullest) = (calls.load(Relaxed), audit.lock().unwrap().fullest);
        println!("| {minute} | {calls} | {heap:.1} | {server:.1} | {fullest} of {LIMIT} |");
        assert!(fullest == LIMIT && callers.iter().all(|caller| !caller.is_finished()));
        peaks.push(heap + server);
    }
    for caller in callers {
        caller.abort();
        assert!(caller.await.unwrap_err().is_cancelled());
    }
    assert!(peaks[peaks.len() - 1] <= 1.25 * peaks[0], "memory grew: {peaks:?}");
}
