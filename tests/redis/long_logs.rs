//! No call does much work on a log, whatever its length, and a log's size follows its quotas.
//!
//! These tests count commands and bytes. The `logs` benchmark has the times.

use std::time::Duration;

use futures_util::future::join_all;
use tower_sliding_window::{Charge, Limiter, Quota};

use crate::servers::{Server, charged_apart, limiter, strict};
use crate::support::{Clock, millis, quota, secs};

struct Log {
    server: Server,
    clock: Clock,
    limiter: Limiter,
}

impl Log {
    async fn under(text: &str) -> Self {
        let (server, clock) = (Server::start("").await, Clock::default());
        let limiter = limiter(text, strict(&server.url()).clock(clock.reader()));
        Self { server, clock, limiter }
    }

    /// Admits `calls` requests at one time, and then lets `pause` pass.
    async fn admit(&self, calls: usize, cost: u64, pause: Duration) -> Vec<Charge> {
        let charges = charged_apart(&self.limiter, "key".into(), calls, cost).await;
        self.clock.advance(pause);
        charges
    }

    async fn used(&self) -> u64 {
        self.limiter.usage("key").await.unwrap().used()
    }

    /// The list elements that `call` reads or writes.
    async fn pages_touched(&self, call: impl Future) -> u64 {
        self.server.run("CONFIG RESETSTAT");
        call.await;
        self.server.stat("cmdstat_lindex:calls=") + self.server.stat("cmdstat_lset:calls=")
    }
}

#[tokio::test]
async fn a_refund_among_80_000_entries_touches_a_few_pages_and_leaves_the_rest_in_place() {
    for cost in [1, 3] {
        let (log, mut firsts) = (Log::under("999999/hour").await, Vec::new());
        for _ in 0..800 {
            firsts.push(log.admit(100, cost, secs(1)).await.remove(0));
        }
        for second in [799, 613, 400, 399, 1, 0] {
            let refund = async { firsts.remove(second).refund().await.unwrap() };
            assert!(log.pages_touched(refund).await <= 30, "at {second} s");
        }
        for (second, left) in [(3_599, 79_994), (3_600, 79_895), (3_998, 40_096), (4_000, 39_898)] {
            log.clock.set(secs(second));
            assert_eq!(log.used().await, left * cost);
        }
    }
}

#[tokio::test]
async fn a_check_costs_a_search_and_not_a_scan() {
    let log = Log::under("70000/day").await;
    for _ in 0..700 {
        log.admit(100, 1, secs(1)).await;
    }
    // Full, then a large cost, then the first calls after most entries have expired.
    for (second, cost, wait) in [
        (700, 1, Some(85_700)),
        (700, 10_000, Some(85_799)),
        (86_999, 1, None),
        (86_999, 10_000, None),
    ] {
        log.clock.set(secs(second));
        let check = async {
            assert_eq!(
                log.limiter.check_n("key", cost).await.unwrap().retry_after(),
                wait.map(secs)
            );
        };
        assert!(log.pages_touched(check).await <= 20);
    }
    assert!(log.server.stored_bytes() < 10_000 * 7);
    log.clock.set(secs(200_000));
    log.admit(1, 1, secs(0)).await;
    assert!(log.server.stored_bytes() < 50);
}

#[tokio::test]
async fn expired_pages_are_dropped_a_few_thousand_at_a_time() {
    let log = Log::under("9999999/hour").await;
    for _ in 0..30 {
        log.admit(10_000, 1, secs(1)).await;
    }
    let pages = || log.server.query::<u64>(&format!("LLEN {}", log.server.keys()[0]));
    let before = pages();
    log.clock.set(secs(3_628));
    log.admit(1, 1, secs(0)).await;
    assert!((8_000..=8_192).contains(&(before - pages())));
    log.admit(32, 1, secs(0)).await;
    assert!(pages() < 320);
    assert_eq!(log.used().await, 10_033);
}

#[tokio::test]
async fn slow_refunds_on_a_busy_key_are_all_applied_and_leave_no_trace() {
    for cost in [1, 2] {
        let (log, mut pending) = (Log::under("999999/hour").await, Vec::new());
        // One entry that stays keeps the pages after it from expiring.
        log.admit(1, cost, secs(1)).await;
        for round in 0..150 {
            pending.push(log.admit(150, cost, millis(50)).await);
            if round >= 20 {
                let refunds = join_all(pending.remove(0).into_iter().map(Charge::refund)).await;
                assert!(refunds.iter().all(Result::is_ok));
            }
        }
        assert_eq!(log.used().await, 3_001 * cost);
        assert!(log.server.stored_bytes() < 3_000 * 10, "{}", log.server.stored_bytes());
    }
}

#[tokio::test]
async fn a_run_with_much_work_ends_early_and_its_other_calls_are_sent_again() {
    let (log, mut firsts) = (Log::under("999999/hour").await, Vec::new());
    for _ in 0..64 {
        firsts.push(log.admit(500, 2, secs(1)).await.remove(0));
    }
    log.server.run("CONFIG RESETSTAT");
    log.server.signal("STOP");
    let refunds = join_all(firsts.into_iter().map(Charge::refund));
    let (refunds, ()) = tokio::join!(refunds, async { log.server.signal("CONT") });
    assert!(refunds.iter().all(Result::is_ok));
    assert!(log.server.stat("errorstat_DEFERRED:count=") > 0);
    assert_eq!(log.used().await, 2 * 64 * 499);
}

#[tokio::test]
async fn a_former_plan_keeps_what_it_needs_exact_and_the_rest_merged() {
    let log = Log::under("1000/day").await;
    log.admit(1, 1, secs(1)).await;
    log.limiter.set_quota(quota("1000/s"));
    // One entry at a time would take too long, so each has a high cost.
    for _ in 0..20_000 {
        log.admit(1, 500, millis(500)).await;
    }
    // 10,000 s are 475 parts of a day's 4,096.
    assert!(log.server.stored_bytes() < 800 * 10, "{}", log.server.stored_bytes());

    log.limiter.set_quota(quota("1000/day"));
    assert_eq!(log.used().await, 10_000_001);
    let refusal = log.limiter.check("key").await.unwrap();
    assert_eq!(refusal.retry_after(), Some(secs(86_399)));
}

#[tokio::test]
async fn counter_mode_beside_a_finer_window_merges_a_few_pages_at_a_time() {
    let log = Log::under("100/s; 1000000/day @ 1s").await;
    for _ in 0..15_000 {
        log.admit(1, 1, millis(500)).await;
    }
    for _ in 0..60 {
        let pause = millis(10);
        assert!(log.pages_touched(log.admit(32, 1, pause * 100)).await <= 32 * 2 + 40);
    }
    assert_eq!(log.used().await, 16_920);
    assert!(log.server.stored_bytes() < 7_560 * 8, "{}", log.server.stored_bytes());
}

#[tokio::test]
async fn a_short_log_in_counter_mode_stays_as_small_as_its_slots() {
    let log = Log::under("5/s, 99999/hour @ 1m").await;
    for _ in 0..3_000 {
        log.admit(1, 1, secs(2)).await;
    }
    assert!(log.server.stored_bytes() < 900, "{}", log.server.stored_bytes());
}

#[tokio::test]
async fn a_former_plan_that_holds_more_units_than_a_double_breaks_neither_plan() {
    let log = Log::under("10000000000000/day").await;
    log.admit(1, 1, secs(1)).await;
    log.limiter.set_quota(quota("10000000000000/1ms"));
    for _ in 0..2_000 {
        log.admit(1, Quota::MAX_LIMIT - 1, secs(0)).await;
        assert_eq!(log.admit(1, 1, millis(1)).await[0].decision().remaining(), 0);
    }
    log.limiter.set_quota(quota("10000000000000/day"));
    let refusal = log.limiter.check("key").await.unwrap();
    assert_eq!(refusal.retry_after(), Some(secs(86_400) - millis(1)));
}
