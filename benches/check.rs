//! `Limiter::check` beside governor's keyed limiter.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use benches::{Clock, admits, in_turns, limiter, median, table, time_calls, wanted};
use futures_util::FutureExt;
use governor::{Quota, RateLimiter};
use tower_sliding_window::MemoryStore;

const ROUNDS: usize = 9;

/// Keys and window. No limit is reached, so the window alone sets how long the logs are: at ten
/// million calls a second, 10,000 keys hold 10 entries each in 10 ms and 1,000 in a second.
/// The last two windows outlast their runs; `pauses` is what measures keys expiring en masse.
const ADMITTING: [(u64, &str); 5] =
    [(1, "10ms"), (10_000, "10ms"), (10_000, "1s"), (1_000_000, "10min"), (10_000_000, "10min")];

fn main() {
    table(&["Keys", "Work", "Threads", "Ours, ns", "governor, ns", "Ratio", "On governor's clock"]);
    for (keys, window) in ADMITTING {
        [1, 2].into_iter().for_each(|threads| against_governor(keys, Some(window), threads));
    }
    for keys in [1, 10_000, 1_000_000, 10_000_000] {
        [1, 2].into_iter().for_each(|threads| against_governor(keys, None, threads));
    }
    println!();
    table(&["Full log", "Limit 100, ns", "Limit 100,000, ns", "Ratio"]);
    for (work, cost, admitting, beside) in [
        ("admitting", 1, true, ""),
        ("admitting, beside a window a hundredth as long", 1, true, ", 9999/10ms"),
        ("refusing", 1, false, ""),
        ("refusing a cost of half the limit", 0, false, ""),
    ] {
        if wanted(&format!("full {work}")) {
            let [mut small, mut large] = [100, 100_000].map(|limit| {
                full_log(limit, if cost == 1 { 1 } else { limit / 2 }, admitting, beside)
            });
            let [small, large] = in_turns(ROUNDS, [&mut small, &mut large]);
            println!("| {work} | {small:.0} | {large:.0} | {:.2} |", large / small);
        }
    }
    let work = "the first call after nine tenths expire";
    if wanted(&format!("full {work}")) {
        let [small, large] =
            in_turns(ROUNDS, [&mut || mostly_expired(100), &mut || mostly_expired(100_000)]);
        println!("| {work} | {small:.0} | {large:.0} | {:.2} |", large / small);
    }
}

/// Admits every call under `window`, or without one refuses every call.
fn against_governor(keys: u64, window: Option<&str>, threads: usize) {
    let admitting = window.is_some();
    let work = window.map_or("refusing".into(), |window| format!("admitting, {window} window"));
    if !wanted(&format!("keys={keys},threads={threads},{work}")) {
        return;
    }
    let (ours, theirs) = match window {
        Some(window) => (
            format!("1000000000/{window}"),
            Quota::per_second(NonZeroU32::new(1_000_000_000).unwrap()),
        ),
        None => ("1/hour".into(), Quota::per_hour(NonZeroU32::MIN)),
    };
    let store = || MemoryStore::new().max_bytes(8 << 30);
    let cycles = quanta::Clock::new();
    let start = cycles.raw();
    let cycle_clock = move || Duration::from_nanos(cycles.delta_as_nanos(start, cycles.raw()));
    let (default, tuned) = (limiter(&ours, store()), limiter(&ours, store().clock(cycle_clock)));
    let governor = RateLimiter::keyed(theirs);
    for key in 0..keys {
        for _ in 0..if admitting { 2 } else { 1 } {
            assert!(
                admits(&default, key) && admits(&tuned, key) && governor.check_key(&key).is_ok()
            );
        }
    }

    let calls = if keys < 1_000_000 { 1_500_000 } else { 500_000 };
    let [default, governor, tuned] = in_turns(
        ROUNDS,
        [
            &mut || time_calls(threads, calls, keys, admitting, |key| admits(&default, key)),
            &mut || {
                time_calls(threads, calls, keys, admitting, |key| governor.check_key(&key).is_ok())
            },
            &mut || time_calls(threads, calls, keys, admitting, |key| admits(&tuned, key)),
        ],
    );
    let (ratio, tuned) = (default / governor, tuned / governor);
    println!(
        "| {keys} | {work} | {threads} | {default:.0} | {governor:.0} | {ratio:.2} | {tuned:.2} |"
    );
}

/// Times a log that stays full: when admitting, one entry expires for each that is added.
fn full_log(limit: u64, cost: u64, admitting: bool, beside: &str) -> impl FnMut() -> f64 + use<> {
    let clock = Clock::default();
    let limiter = limiter(&format!("{limit}/s{beside}"), clock.store());
    let gap = Duration::from_secs(1) / limit as u32;
    for _ in 0..limit {
        clock.advance(gap);
        assert!(admits(&limiter, 0));
    }
    move || {
        time_calls(1, 3_000_000, 1, admitting, |key| {
            clock.advance(if admitting { gap } else { Duration::ZERO });
            limiter.check_n(key, cost).now_or_never().unwrap().unwrap().is_allowed()
        })
    }
}

/// Times single calls, so the figure includes a reading of the system's clock.
fn mostly_expired(limit: u64) -> f64 {
    let first_call = |_| {
        let clock = Clock::default();
        let timed = limiter(&format!("{limit}/100ms"), clock.store());
        for _ in 0..limit {
            clock.advance(Duration::from_millis(10) / limit as u32);
            assert!(admits(&timed, 0));
        }
        // Other traffic in between leaves the caches equally cold at either limit.
        let other = limiter("1000000/s", clock.store());
        assert!((0..300_000).all(|_| admits(&other, 0)));
        clock.advance(Duration::from_millis(99));
        let start = Instant::now();
        assert!(admits(&timed, 0));
        start.elapsed().as_nanos() as f64
    };
    median((0..21).map(first_call).collect())
}
