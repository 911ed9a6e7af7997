//! Heap use, as the allocator sees it.

use std::alloc::System;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU32;
use std::time::Duration;

use benches::{Clock, admits, limiter, ready, table};
use futures_util::FutureExt;
use governor::{Quota, RateLimiter};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static HEAP: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn held(region: &Region<System>) -> f64 {
    let change = region.change();
    change.bytes_allocated as f64 - change.bytes_deallocated as f64
}

fn main() {
    table(&["Work", "Ours", "governor"]);
    allocations();
    for keys in [1_000_000, 10_000_000] {
        one_request_keys(keys);
    }
    full_logs();
    for quota in ["1000000/day @ 1m", "100/s, 1000000/day @ 1m"] {
        counter_mode(quota);
    }
    for light_client in [1, 60] {
        after_a_flood(Duration::from_secs(light_client));
    }
    for requests_per_key in [1, 100] {
        past_the_cap(requests_per_key);
    }
    newcomers_after_a_flood();
}

fn allocations() {
    let clock = Clock::default();
    let limiter = limiter("100/s", clock.store());
    let run = || {
        for _ in 0..1_000_000 {
            clock.advance(Duration::from_millis(7));
            admits(&limiter, 0);
        }
    };
    run();
    let region = Region::new(HEAP);
    run();
    let count = region.change().allocations + region.change().reallocations;
    println!("| allocations in 1,000,000 decisions on a known key | {count} | |");
}

fn one_request_keys(keys: u32) {
    let addresses = || (0..keys).map(|key| IpAddr::from(Ipv4Addr::from(key)));
    let region = Region::new(HEAP);
    let limiter = limiter("100/min", Clock::default().store().max_bytes(8 << 30));
    assert!(addresses().all(|key| limiter.check(key).now_or_never().unwrap().is_ok()));
    let ours = held(&region) / f64::from(keys);

    let region = Region::new(HEAP);
    let governor = RateLimiter::keyed(Quota::per_minute(NonZeroU32::new(100).unwrap()));
    assert!(addresses().all(|key| governor.check_key(&key).is_ok()));
    let theirs = held(&region) / f64::from(keys);
    println!("| {keys} addresses with one request each | {ours:.0} bytes a key | {theirs:.0} |");
}

fn full_logs() {
    let (region, clock) = (Region::new(HEAP), Clock::default());
    let limiter = limiter("1000/min", clock.store());
    for _ in 0..3_000 {
        clock.advance(Duration::from_millis(60));
        assert!((0..1_000).all(|key| admits(&limiter, key)));
    }
    println!("| 1,000 full logs at `1000/min` | {:.2} bytes a request | |", held(&region) / 1e6);
}

fn counter_mode(quota: &str) {
    let clock = Clock::default();
    let limiter = limiter(quota, clock.store());
    let (region, mut peak) = (Region::new(HEAP), 0.0_f64);
    for _ in 0..3_000_000 {
        clock.advance(Duration::from_micros(86_400));
        admits(&limiter, 0);
        peak = peak.max(held(&region));
    }
    println!("| `{quota}`, used in full for three days | at most {:.1} kB a key | |", peak / 1e3);
}

fn after_a_flood(pause: Duration) {
    let (region, clock) = (Region::new(HEAP), Clock::default());
    let limiter = limiter("100/min", clock.store());
    assert!((0..2_000_000).all(|request| admits(&limiter, request / 2)));
    let peak = held(&region);
    while clock.now() < Duration::from_secs(600) {
        clock.advance(pause);
        admits(&limiter, 0);
    }
    let freed = 100.0 * (1.0 - held(&region) / peak);
    println!(
        "| ten minutes after 1,000,000 keys, with a request every {pause:?} | {freed:.2}% given back | none |"
    );
}

fn past_the_cap(requests_per_key: u32) {
    const CAP: usize = 16 << 20;
    let region = Region::new(HEAP);
    let limiter = limiter("100/min", Clock::default().store().max_bytes(CAP));
    let mut peak = 0.0_f64;
    for key in (0..requests_per_key).flat_map(|_| 0..500_000) {
        admits(&limiter, key);
        peak = peak.max(held(&region));
    }
    let times = peak / CAP as f64;
    println!(
        "| 500,000 keys of {requests_per_key} requests against a 16 MiB cap | at most {times:.2}x the cap | no cap |"
    );
}

fn newcomers_after_a_flood() {
    let limiter = limiter("100/day", Clock::default().store().max_bytes(16 << 20));
    let used = |key: u64| ready(limiter.usage(("new", key))).unwrap().used();
    let mut keys = 0;
    for flood in [300_000, 1_000_000, 3_000_000, 10_000_000, 30_000_000] {
        (keys..flood).for_each(|key| _ = admits(&limiter, key));
        keys = flood;
        let counts: Vec<_> = (0..10_000).map(used).collect();
        let (mean, most) = (counts.iter().sum::<u64>() as f64 / 1e4, counts.iter().max().unwrap());
        println!(
            "| a new key after {flood} others against a 16 MiB cap | starts at {mean:.2}, at most {most} | no cap |"
        );
    }
}
