//! `Limiter::acquire` paces callers, in order, and charges only those that it lets through.

mod support;

use std::time::Duration;

use support::{SlowStore, quota, secs};
use tokio::time::{Instant, sleep, timeout};
use tower_sliding_window::{ErrorKind, Limiter};

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_without_a_stampede() {
    let store = SlowStore::default();
    let limiter = Limiter::with_store("upstream", quota("2/10s"), store.clone());
    let start = Instant::now();
    let waiters = (0..100).map(|index| {
        let (limiter, cost) = (&limiter, if index == 2 { 2 } else { 1 });
        async move {
            assert!(limiter.acquire("key", cost).await.unwrap().is_allowed());
            start.elapsed().as_secs()
        }
    });
    let seconds = futures_util::future::join_all(waiters).await;
    assert_eq!(seconds[..7], [0, 0, 10, 20, 20, 30, 30]);
    assert!(seconds.is_sorted());
    assert!(store.checks() <= 200, "{} checks", store.checks());
}

#[tokio::test(start_paused = true)]
async fn cancelling_charges_nothing_and_frees_the_line() {
    let limiter = Limiter::new(quota("1/10s"));
    limiter.acquire("key", 1).await.unwrap();
    assert!(timeout(secs(5), limiter.acquire("key", 1)).await.is_err());
    sleep(secs(5)).await;
    assert_eq!(limiter.usage("key").await.unwrap().used(), 0);
    assert!(timeout(secs(1), limiter.acquire("key", 1)).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn cancelling_while_a_remote_store_is_answering_charges_nothing() {
    let limiter = Limiter::with_store("upstream", quota("1/min"), SlowStore::default());
    assert!(timeout(Duration::from_millis(1), limiter.acquire("key", 1)).await.is_err());
    sleep(secs(1)).await;
    assert_eq!(limiter.usage("key").await.unwrap().used(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_can_never_fit_is_an_error() {
    let limiter = Limiter::new(quota("10/min"));
    let error = limiter.acquire("key", 11).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NeverFits);
    assert_eq!(error.to_string(), "a cost of 11 can never fit in 10/min");

    limiter.acquire("key", 10).await.unwrap();
    let (waited, ()) = tokio::join!(limiter.acquire("key", 5), async {
        sleep(secs(1)).await;
        limiter.set_quota(quota("4/min"));
    });
    assert_eq!(waited.unwrap_err().kind(), ErrorKind::NeverFits);
}

#[tokio::test(start_paused = true)]
async fn room_that_comes_early_wakes_the_waiter() {
    let limiter = Limiter::new(quota("1/day"));
    let start = Instant::now();
    let charge = limiter.charge("key", 1).await.unwrap();
    let wait_three_times = async {
        for second in 1..=3 {
            limiter.acquire("key", 1).await.unwrap();
            assert_eq!(start.elapsed(), secs(second));
        }
    };
    tokio::join!(wait_three_times, async {
        sleep(secs(1)).await;
        charge.refund().await.unwrap();
        sleep(secs(1)).await;
        limiter.reset("key").await.unwrap();
        sleep(secs(1)).await;
        limiter.set_quota(quota("2/day"));
    });
}

#[tokio::test(start_paused = true)]
async fn a_refund_whose_future_is_dropped_is_seen_through_and_wakes_a_waiter() {
    let limiter = Limiter::with_store("upstream", quota("1/min"), SlowStore::default());
    let charge = limiter.charge("key", 1).await.unwrap();
    let refund = async {
        sleep(secs(1)).await;
        drop(charge.refund());
    };
    let (waited, ()) = tokio::join!(timeout(secs(2), limiter.acquire("key", 1)), refund);
    assert!(waited.unwrap().unwrap().is_allowed());
}
