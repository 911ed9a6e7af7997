//! The memory store is exact, and cleans up by itself.

mod support;

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use support::{Clock, most_in_any_window, panic_message, quota, secs};
use tower_sliding_window::store::{Tally, conformance};
use tower_sliding_window::{Decision, Error, Key, Limiter, MemoryStore, Quota};

/// No runtime is running, so this also shows that decisions are ready at once.
fn try_check(limiter: &Limiter, key: impl Into<Key>, cost: u64) -> Result<Decision, Error> {
    limiter.check_n(key, cost).now_or_never().unwrap()
}

fn admits(limiter: &Limiter, key: impl Into<Key>) -> bool {
    try_check(limiter, key, 1).unwrap().is_allowed()
}

fn used(limiter: &Limiter, key: impl Into<Key>) -> u64 {
    limiter.usage(key).now_or_never().unwrap().unwrap().used()
}

fn set_up(quota: Quota, max_bytes: usize) -> (Limiter, MemoryStore, Clock) {
    let clock = Clock::default();
    let store = MemoryStore::new().max_bytes(max_bytes).clock(clock.reader());
    (Limiter::with_store("test", quota, store.clone()), store, clock)
}

/// Has a light client call once a second.
fn idle(store: &MemoryStore, clock: &Clock, seconds: u64) {
    let light = Limiter::with_store("light", quota("1/s"), store.clone());
    for _ in 0..seconds {
        clock.advance(secs(1));
        assert!(admits(&light, "client"));
    }
}

const ROOMY: usize = 512 << 20;

#[tokio::test]
async fn conforms() {
    conformance::run(|clock| MemoryStore::new().clock(clock)).await;
}

#[tokio::test]
#[should_panic = "assertion"]
async fn the_conformance_suite_catches_a_clock_that_is_a_millisecond_coarse() {
    let coarse = |time: Duration| Duration::from_millis(time.as_millis() as u64);
    conformance::run(|clock| MemoryStore::new().clock(move || coarse(clock()))).await;
}

#[tokio::test(start_paused = true)]
async fn paused_time_works_with_no_set_up() {
    let limiter = Limiter::new(Quota::per_day(1));
    assert!(admits(&limiter, "key"));
    tokio::time::advance(secs(86_399)).await;
    assert_eq!(try_check(&limiter, "key", 1).unwrap().retry_after(), Some(secs(1)));
    tokio::time::advance(secs(1)).await;
    assert!(admits(&limiter, "key"));
}

#[test]
fn a_setting_cannot_part_a_store_from_its_clones() {
    let store = MemoryStore::new();
    let limiter = Limiter::with_store("api", quota("1/s"), store.clone());
    assert!(panic_message(|| store.clone().max_bytes(1 << 20)).contains("before `clone`"));
    assert!(panic_message(|| store.clone().clock(|| secs(0))).contains("`MemoryStore::new`"));
    drop(limiter);
    assert!(format!("{:?}", store.max_bytes(4_321)).contains("4321"));
}

#[test]
fn a_window_without_a_tally_counts_as_full() {
    let tally = Tally { used: 0, wait_nanos: 1 };
    let decision = Decision::from_tallies(&quota("5/s, 9/min"), 1, [tally]);
    assert_eq!((decision.remaining(), decision.retry_after()), (0, Some(secs(60))));
}

#[test]
fn a_limit_of_zero_never_fits_even_in_an_empty_log() {
    let (limiter, ..) = set_up(quota("1/min"), ROOMY);
    let charge = limiter.charge("key", 1).now_or_never().unwrap().unwrap();
    charge.refund().now_or_never().unwrap().unwrap();
    limiter.set_quota(quota("0/min"));
    assert_eq!(try_check(&limiter, "key", 1).unwrap().retry_after(), None);
}

#[test]
fn an_absurd_clock_does_not_overflow() {
    let store = MemoryStore::new().clock(|| Duration::MAX);
    let limiter = Limiter::with_store("test", Quota::new(1, Quota::MAX_WINDOW), store);
    assert!(admits(&limiter, "key"));
    assert_eq!(try_check(&limiter, "key", 1).unwrap().retry_after(), Some(Quota::MAX_WINDOW));
}

#[test]
fn racing_threads_admit_exactly_the_limit_with_time_frozen() {
    let (limiter, ..) = set_up(quota("1000/min"), ROOMY);
    let start = Barrier::new(8);
    let admitted: usize = std::thread::scope(|scope| {
        let race = || {
            start.wait();
            (0..2_000).filter(|_| admits(&limiter, "key")).count()
        };
        let racers: Vec<_> = (0..8).map(|_| scope.spawn(race)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    });
    assert_eq!(admitted, 1000);
}

#[test]
fn racing_threads_fill_each_window_exactly_while_time_moves_and_clean_up_runs() {
    // Every reading is a millisecond later than the last, so 80 s pass, with sweeps all the way.
    static TICKS: AtomicU64 = AtomicU64::new(0);
    let store = MemoryStore::new().clock(|| Duration::from_millis(TICKS.fetch_add(1, SeqCst)));
    let window = Duration::from_millis(100);
    let (limiter, admissions) = support::recording(Quota::new(10, window), store.clone());
    std::thread::scope(|scope| {
        for thread in 0..4_u64 {
            let limiter = &limiter;
            let churn = Limiter::with_store("churn", quota("1/10ms"), store.clone());
            scope.spawn(move || {
                for request in 0..10_000 {
                    admits(limiter, "key");
                    assert!(admits(&churn, thread << 32 | request));
                }
            });
        }
    });
    let times = admissions.take();
    assert!(times.len() > 2_000, "only {} admissions", times.len());
    assert_eq!(most_in_any_window(times, window), 10);
    assert!(store.keys_held() < 20_000, "{} of 40,000 keys are left", store.keys_held());
}

#[test]
fn a_stale_clock_reading_admits_nothing_extra() {
    let (limiter, _, clock) = set_up(quota("1/10s"), ROOMY);
    assert!(admits(&limiter, "key"));
    // One thread expires the entry at 10. Another read the clock at 9, and gets the lock second.
    clock.set(secs(10));
    assert_eq!(used(&limiter, "key"), 0);
    clock.set(secs(9));
    assert!(admits(&limiter, "key"));
    clock.set(secs(19));
    assert!(!admits(&limiter, "key"), "the admission took place at 10");
}

#[test]
fn idle_keys_are_dropped_and_live_ones_kept() {
    let (limiter, store, clock) = set_up(quota("100/min"), ROOMY);
    let yearly = Limiter::with_store("yearly", quota("5/365d"), store.clone());
    assert!((0..5).all(|_| admits(&yearly, "key")));
    assert!((0..50_000).all(|key| admits(&limiter, key) && admits(&limiter, key)));
    let flooded = store.bytes_held();

    idle(&store, &clock, 59);
    assert_eq!(used(&limiter, 7), 2);
    assert!(store.keys_held() > 50_000);
    idle(&store, &clock, 32);
    assert!(store.keys_held() <= 2);
    assert!(store.bytes_held() < flooded / 100);
    for day in [30, 364] {
        clock.set(secs(day * 86_400));
        idle(&store, &clock, 31);
        assert!(!admits(&yearly, "key"));
    }
}

#[test]
fn after_a_lull_a_few_calls_clean_up_but_no_single_one_does() {
    let (limiter, store, clock) = set_up(quota("1/min"), ROOMY);
    assert!((0..20_000).all(|key| admits(&limiter, key)));
    clock.advance(secs(600));
    used(&limiter, "light");
    assert!((16_000..19_000).contains(&store.keys_held()), "{}", store.keys_held());
    assert!((0..7).all(|_| used(&limiter, "light") == 0));
    assert_eq!((store.keys_held(), store.bytes_held()), (0, 0));
}

#[test]
fn churn_holds_memory_in_step_with_the_live_keys() {
    let (limiter, store, clock) = set_up(quota("1/100ms"), ROOMY);
    for key in 0..50_000 {
        clock.advance(Duration::from_micros(40));
        assert!(admits(&limiter, key));
    }
    // With keys spread evenly over the shards, this is 2,950 give or take 30.
    assert!(store.keys_held() < 3_300, "{} keys for 2,500 live ones", store.keys_held());
}

#[test]
fn refusals_looks_and_free_requests_make_no_keys() {
    let (limiter, store, _) = set_up(quota("1/min"), ROOMY);
    for key in 0..100 {
        assert!(!try_check(&limiter, key, 2).unwrap().is_allowed());
        assert!(try_check(&limiter, key, 0).unwrap().is_allowed());
        assert_eq!(used(&limiter, key), 0);
        limiter.reset(key).now_or_never().unwrap().unwrap();
    }
    assert_eq!((store.keys_held(), store.bytes_held()), (0, 0));
}

#[test]
fn a_reset_key_is_dropped_long_before_its_window_ends() {
    let (limiter, store, clock) = set_up(quota("1/day"), ROOMY);
    assert!((0..100).all(|key| admits(&limiter, key)));
    (0..100).for_each(|key| limiter.reset(key).now_or_never().unwrap().unwrap());
    idle(&store, &clock, 31);
    assert!(store.keys_held() <= 1);
}

#[test]
fn clean_up_in_the_tick_of_a_reset_does_not_revive_an_old_receipt() {
    let (limiter, _, clock) = set_up(quota("5/min"), ROOMY);
    // After a lull, every call sweeps.
    clock.set(secs(600));
    let old = limiter.charge("key", 1).now_or_never().unwrap().unwrap();
    limiter.reset("key").now_or_never().unwrap().unwrap();
    assert!((0..8).all(|_| used(&limiter, "key") == 0));
    assert!(admits(&limiter, "key"));
    old.refund().now_or_never().unwrap().unwrap();
    assert_eq!(used(&limiter, "key"), 1);
}

#[test]
fn a_full_log_takes_eight_bytes_a_request_and_shrinks_when_traffic_does() {
    let (limiter, store, clock) = set_up(quota("1100/min"), ROOMY);
    assert!((0..1_100).all(|_| admits(&limiter, "key")));
    // The table has two slots of 67 bytes, and the oldest entry lives in one.
    assert_eq!(store.bytes_held(), 134 + 8 * 1_099);
    for _ in 0..16 {
        clock.advance(secs(10));
        admits(&limiter, "key");
    }
    assert!(store.bytes_held() < 500, "{store:?}");
}

#[test]
fn a_cost_is_one_entry() {
    let (limiter, store, _) = set_up(quota("70000/day"), ROOMY);
    for _ in 0..7 {
        assert!(try_check(&limiter, "key", 10_000).unwrap().is_allowed());
        assert!((129..500).contains(&store.bytes_held()), "{store:?}");
    }
}

#[test]
fn a_slot_is_one_entry() {
    let (limiter, store, clock) = set_up(quota("70000/day @ 1m"), ROOMY);
    for _ in 0..1_000 {
        clock.advance(Duration::from_millis(50));
        assert!(admits(&limiter, "key"));
    }
    assert!(store.bytes_held() < 300, "{store:?}");
}

#[test]
fn counter_mode_memory_follows_the_slots_and_not_the_traffic() {
    let quotas = [
        ("1000000/day @ 1m", 31_000),
        ("100/s, 1000000/day @ 1m", 31_000),
        ("100/s, 9000/min @ 1s, 1000000/day @ 1m", 31_000),
        ("100/100s, 1000000/hour @ 1m", 1_800),
    ];
    for (text, most_bytes) in quotas {
        let (limiter, store, clock) = set_up(quota(text), ROOMY);
        for _ in 0..15_000 {
            clock.advance(Duration::from_millis(9_100));
            assert!(admits(&limiter, "key"));
            assert!(store.bytes_held() <= most_bytes, "{text}: {store:?}");
        }
    }
}

#[test]
fn history_for_a_longer_window_is_let_go_once_that_window_is_out_of_use() {
    // A minute after the first shorter check, the longest of the shorter windows takes over. It
    // then lasts ten seconds from the first check that needs less.
    for (ten_second_check, all_let_go) in [(30, 71), (61, 72)] {
        let (limiter, store, clock) = set_up(quota("100/min"), ROOMY);
        let with = |text| Limiter::with_store("test", quota(text), store.clone());
        assert!(admits(&limiter, "key"));
        let (every_second, every_ten) = (with("100/s"), with("100/10s"));
        let mut held = vec![1];
        for second in 1..=80 {
            clock.set(secs(second));
            assert!(admits(
                if second == ten_second_check { &every_ten } else { &every_second },
                "key"
            ));
            held.push(used(&limiter, "key"));
        }
        assert_eq!([60, 61, all_let_go - 1, all_let_go, 80].map(|at| held[at]), [60, 10, 10, 1, 1]);
    }
}

#[tokio::test]
async fn after_the_clock_steps_back_waits_and_bans_are_by_the_clock() {
    let clock = Clock::default();
    let limiter =
        Limiter::with_store("api", quota("1/60s"), MemoryStore::new().clock(clock.reader()));
    let slots = || Limiter::charge_all([limiter.ask("key").quota(quota("1 in flight"))]);
    clock.set(secs(100));
    let _ = limiter.check("key").await.unwrap();
    let _held = slots().await.unwrap();
    clock.set(secs(90));
    assert_eq!(slots().await.unwrap().decision().retry_after(), Some(secs(1)));
    assert_eq!(limiter.usage("key").await.unwrap().windows()[0].reset_after(), secs(70));

    limiter.ban("key", secs(5)).await.unwrap();
    assert_eq!(limiter.usage("key").await.unwrap().banned_for(), Some(secs(15)));
    for second in [105, 90, 110, 90] {
        clock.set(secs(second));
        assert_eq!(limiter.usage("key").await.unwrap().banned_for(), None);
    }
}
