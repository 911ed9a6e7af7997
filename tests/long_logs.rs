//! In memory, a log grows in small steps, and its size follows its quotas.
//!
//! The conformance suite checks the answers of long logs, and the `logs` benchmark has the times.

mod support;

use std::collections::VecDeque;
use std::time::Duration;

use futures_util::FutureExt;
use support::{Clock, millis, quota, secs};
use tower_sliding_window::{Charge, Limiter, MemoryStore};

struct Log {
    store: MemoryStore,
    clock: Clock,
    limiter: Limiter,
}

impl Log {
    fn under(text: &str, max_bytes: usize) -> Self {
        let clock = Clock::default();
        let store = MemoryStore::new().max_bytes(max_bytes).clock(clock.reader());
        Self { limiter: Limiter::with_store("test", quota(text), store.clone()), store, clock }
    }

    /// Admits a request, and then lets `pause` pass.
    fn admit(&self, cost: u64, pause: Duration) -> Charge {
        let charge = self.limiter.charge("key", cost).now_or_never().unwrap().unwrap();
        assert!(charge.decision().is_allowed());
        self.clock.advance(pause);
        charge
    }

    fn used(&self) -> u64 {
        self.limiter.usage("key").now_or_never().unwrap().unwrap().used()
    }

    fn wait_for(&self, cost: u64) -> Option<Duration> {
        self.limiter.check_n("key", cost).now_or_never().unwrap().unwrap().retry_after()
    }
}

const ROOMY: usize = 512 << 20;

#[test]
fn a_huge_log_grows_by_little_at_a_time_and_gives_all_back() {
    let (log, mut before) = (Log::under("1000000000/day", ROOMY), 0);
    for _ in 0..1_200_000 {
        let _ = log.admit(1, millis(1));
        let bytes = log.store.bytes_held();
        assert!(bytes - before <= 20_000 + before / 40, "from {before} to {bytes}");
        before = bytes;
    }
    assert!(before < 1_200_000 * 83 / 10, "{before}");
    log.clock.set(secs(86_400 + 1_199));
    assert_eq!(log.used(), 999);
    assert!(log.store.bytes_held() < 15_000, "{:?}", log.store);
}

#[test]
fn a_log_that_outgrows_the_cap_still_counts_and_other_keys_are_served() {
    const CAP: usize = 1 << 20;
    let log = Log::under("1000000000/day", CAP);
    let others = Limiter::with_store("others", quota("5/min"), log.store.clone());
    for call in 0..400_000 {
        let _ = log.admit(1, millis(1));
        assert!(log.store.bytes_held() <= CAP + CAP / 5);
        if call % 100 == 0 {
            assert!(others.check(call).now_or_never().unwrap().unwrap().is_allowed());
        }
    }
    assert!(log.used() >= 400_000);
}

#[test]
fn slow_refunds_on_a_busy_key_are_all_applied_and_leave_no_trace() {
    for cost in [1, 2] {
        let (log, mut pending) = (Log::under("9999999/hour", ROOMY), VecDeque::new());
        for call in 0..200_000 {
            let charge = log.admit(cost, millis(1));
            // Those that stay leave no page empty.
            pending.extend((call % 100 > 0).then_some(charge));
            if pending.len() > 5_000 {
                pending.pop_front().unwrap().refund().now_or_never().unwrap().unwrap();
            }
        }
        assert_eq!(log.used(), 7_000 * cost);
        assert!(log.store.bytes_held() < 7_000 * 13 * cost as usize, "{:?}", log.store);
    }
}

#[test]
fn a_former_plan_keeps_what_it_needs_exact_and_the_rest_merged() {
    for (limit, most_bytes) in [(1_000, 250_000), (50_000, 800_000)] {
        let former = format!("{limit}/day");
        let log = Log::under(&former, ROOMY);
        let _ = log.admit(1, millis(1));
        log.limiter.set_quota(quota("1000/s"));
        for _ in 0..600_000 {
            let _ = log.admit(1, millis(1));
            assert!(log.store.bytes_held() < most_bytes, "{:?}", log.store);
        }
        log.limiter.set_quota(quota(&former));
        assert_eq!(log.used(), 600_001);
        assert_eq!(log.wait_for(1), Some(secs(86_400) - millis(limit)));
    }
}

#[test]
fn a_plan_between_the_longest_and_the_present_one_stays_exact_too() {
    let log = Log::under("1000/day", ROOMY);
    for (text, calls) in [("1000/day", 1), ("100000/hour", 1), ("1000/s", 400_000)] {
        log.limiter.set_quota(quota(text));
        (0..calls).for_each(|_| drop(log.admit(1, millis(1))));
    }
    log.limiter.set_quota(quota("100000/hour"));
    assert_eq!(log.wait_for(1), Some(secs(3_500)));
}

#[test]
fn many_slots_beside_a_finer_window_are_merged_and_can_be_refunded() {
    let log = Log::under("100/s; 1000000/day @ 1s", ROOMY);
    let mut charges: Vec<_> = (0..100_000).map(|_| log.admit(1, millis(100))).collect();
    assert!(log.store.bytes_held() < 10_000 * 16 * 13 / 10, "{:?}", log.store);
    charges.swap_remove(50_005).refund().now_or_never().unwrap().unwrap();
    for (second, left) in [(86_399, 99_999), (86_400 + 5_000, 49_998), (86_400 + 5_001, 49_989)] {
        log.clock.set(secs(second));
        assert_eq!(log.used(), left);
    }
}

#[test]
fn a_page_that_gains_and_loses_its_costs_does_not_keep_doubling() {
    let log = Log::under("1/s", ROOMY);
    for calls in [2_048, 4_096, 8_192, 16_384, 32_768] {
        log.limiter.set_quota(quota("1000000/100ms"));
        (0..calls).for_each(|_| drop(log.admit(1, Duration::ZERO)));
        log.limiter.set_quota(quota("1000000/50ms @ 50ms"));
        let _ = log.admit(1, Duration::ZERO);
        assert_eq!(log.used(), calls + 1);
        log.clock.advance(millis(100));
    }
}
