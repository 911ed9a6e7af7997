//! A flood of keys stays near the memory cap as the system counts it, and is given back.
//!
//! It is alone in its process, so that nothing else is counted. The `resident` benchmark has the
//! default cap.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod support;

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use support::{Clock, named, secs};
use tower_sliding_window::MemoryStore;

const CAP: usize = 48 << 20;

fn bytes(field: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

#[test]
fn a_flood_stays_near_the_cap_and_is_given_back() {
    let (clock, before) = (Clock::default(), bytes("VmRSS:"));
    let store = MemoryStore::new().max_bytes(CAP).clock(clock.reader());
    let limiter = named("api", "100/min", &store);
    let admits = |key: u64| limiter.check(key).now_or_never().unwrap().unwrap().is_allowed();
    // A server keeps some of what it allocates meanwhile, all over the heap.
    let mut buffers = Vec::new();
    for key in 0..2_000_000 {
        assert!(admits(key));
        buffers.extend((key % 50_000 == 0).then(|| vec![1_u8; 8 << 10]));
    }
    let peak = bytes("VmHWM:") - before;
    assert!((CAP..CAP * 13 / 10).contains(&peak), "{:.2} times the cap", peak as f64 / CAP as f64);

    for _ in 0..180 {
        clock.advance(secs(1));
        assert!(admits(0));
    }
    // Another thread gives the pages back.
    let start = Instant::now();
    while bytes("VmRSS:") > before + CAP / 4 {
        assert!(start.elapsed() < secs(20), "{} MiB are still resident", bytes("VmRSS:") >> 20);
        std::thread::sleep(Duration::from_millis(10));
    }
}
