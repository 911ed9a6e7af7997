//! The slowest decisions while keys arrive and expire.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use benches::{Clock, admits, limiter, table};
use governor::{Quota, RateLimiter};

fn report(name: &str, calls: u64, mut call: impl FnMut(u64)) {
    let timed = |number| {
        let start = Instant::now();
        call(number);
        start.elapsed()
    };
    let mut times: Vec<_> = (0..calls).map(timed).collect();
    times.sort();
    let at = |share: f64| times[((times.len() - 1) as f64 * share) as usize];
    println!("| {name} | {:.0?} | {:.1?} | {:.1?} |", at(0.5), at(0.999), at(1.0));
}

fn main() {
    table(&["Work", "Median", "p99.9", "Maximum"]);
    for keys in [1_000_000, 10_000_000] {
        // The keys arrive over 50 s. Then one client keeps calling as fast, until they are gone.
        let clock = Clock::default();
        let store = clock.store().max_bytes(8 << 30);
        let ours = limiter("100/min", store.clone());
        report(&format!("{keys} keys arrive and expire"), 3 * keys, |call| {
            clock.advance(Duration::from_secs(50) / keys as u32);
            admits(&ours, call.min(keys));
        });
        assert_eq!(store.keys_held(), 1);

        (0..keys).for_each(|key| _ = admits(&ours, key));
        report("the same keys expire with one call a second left", 120, |_| {
            clock.advance(Duration::from_secs(1));
            admits(&ours, keys);
        });
        assert_eq!(store.keys_held(), 1);

        let governor = RateLimiter::keyed(Quota::per_minute(NonZeroU32::new(100).unwrap()));
        report(&format!("governor: {keys} keys arrive"), keys, |key| _ = governor.check_key(&key));
    }
    for (mebibytes, keys) in [(16, 3_000_000), (512, 20_000_000)] {
        let ours = limiter("100/day", Clock::default().store().max_bytes(mebibytes << 20));
        report(&format!("{keys} keys flood a cap of {mebibytes} MiB"), keys, |key| {
            _ = admits(&ours, key)
        });
    }
}
