//! Requests that wait for slots and windows together, as the recipe for outgoing calls does.

mod support;

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::FutureExt;
use futures_util::future::join_all;
use support::*;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{Limiter, MemoryStore, SlidingWindowLayer, key};

/// Sends 100 calls at once to an upstream that each reaches after its `delay`. Returns the most that
/// arrive in one second, and the seconds that all take.
async fn seen_upstream(pacing: SlidingWindowLayer, delay: impl Fn(u64) -> u64) -> (usize, u64) {
    let (start, arrivals) = (Instant::now(), RefCell::new(Vec::new()));
    let upstream = service_fn(async |request: TestRequest| {
        sleep(millis(delay(request.uri().path()[1..].parse().unwrap()))).await;
        arrivals.borrow_mut().push(start.elapsed());
        answer(request).await
    });
    let paced = pacing.max_wait(secs(600)).layer(upstream);
    let call = async |number| {
        collect(paced.clone().oneshot(request(&format!("/{number}"))).await.unwrap()).await.status()
    };
    assert_eq!(join_all((0..100).map(call)).await, [200; 100]);
    (most_in_any_window(arrivals.take(), secs(1)), start.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn the_manuals_pacing_holds_at_the_upstream_whatever_the_delays() {
    let layer = |text| SlidingWindowLayer::new(quota(text), key::Global);
    let recipe = || layer("1/125ms").and(layer("2 in flight"));
    let slow_start = |call| if call < 10 { 300 } else { 5 };
    assert_eq!(seen_upstream(layer("10/s"), slow_start).await.0, 20);
    assert_eq!(seen_upstream(recipe(), |_| 20).await, (8, 12));
    assert!(seen_upstream(recipe(), slow_start).await.0 <= 10);
    for seed in 0..50 {
        let delay = |call| {
            let mut rng = fastrand::Rng::with_seed(100 * seed + call);
            if rng.u8(..8) == 0 { rng.u64(..3_000) } else { 1 }
        };
        assert!(seen_upstream(recipe(), delay).await.0 <= 10, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_wait_for_two_limits_by_turns_keep_their_order() {
    let store = MemoryStore::new();
    let layer = |name, text| SlidingWindowLayer::new(named(name, text, &store), key::Global);
    let layer = layer("slow", "2/s").and(layer("even", "1/300ms")).max_wait(secs(12));
    let start = Instant::now();
    let client = async |number: u64| {
        sleep(millis(10 * number)).await;
        assert_eq!(send(&layer, request("/")).await.status(), 200, "number {number}");
        start.elapsed()
    };
    let times = join_all((0..20).map(client)).await;
    assert!(times.is_sorted() && times[19] < secs(11), "{times:?}");
}

#[tokio::test(start_paused = true)]
async fn a_line_does_not_change_over_whenever_slots_and_a_window_refuse_by_turns() {
    // Each call to the store reads its clock once.
    let (start, calls) = (Instant::now(), Arc::new(AtomicU64::new(0)));
    let counter = calls.clone();
    let store = MemoryStore::new().clock(move || {
        counter.fetch_add(1, Relaxed);
        start.elapsed()
    });
    let layer = |name, text| SlidingWindowLayer::new(named(name, text, &store), key::Global);
    let pacing = layer("window", "1/125ms").and(layer("slots", "2 in flight"));
    seen_upstream(pacing, |call| if call % 4 < 2 { 400 } else { 1 }).await;
    assert!(calls.load(Relaxed) < 2_000, "{calls:?} calls to the store for 100 requests");
}

#[tokio::test(start_paused = true)]
async fn one_who_waits_for_a_window_of_its_own_keeps_no_free_slot_from_others() {
    let own = SlidingWindowLayer::new(quota("1/10s"), key::Header::new("user"));
    let slots = SlidingWindowLayer::new(quota("1 in flight"), key::Global);
    let slow = service_fn(async |request: TestRequest| {
        sleep(secs(2)).await;
        answer(request).await
    });
    let (service, start) = (own.and(slots).max_wait(secs(60)).layer(slow), Instant::now());
    let call = async |user, after| {
        sleep(millis(after)).await;
        collect(service.clone().oneshot(with_header(request("/"), "user", user)).await.unwrap())
            .await;
        start.elapsed().as_secs()
    };
    // Both of b's calls queue for the slot, and the second is left at the front of that line.
    let done = tokio::join!(call("a", 0), call("b", 1), call("b", 2), call("c", 6_000));
    assert_eq!(done, (2, 4, 14, 8));
}

/// Sends a request `after` this many milliseconds through `layer`, to a handler that takes 100. Returns
/// its status, and the millisecond at which its response ends.
async fn timed_call(layer: &SlidingWindowLayer, start: Instant, after: u64) -> (u16, u128) {
    sleep(millis(after)).await;
    let handler = service_fn(async |request: TestRequest| {
        sleep(millis(100)).await;
        answer(request).await
    });
    let response = collect(layer.layer(handler).oneshot(request("/")).await.unwrap()).await;
    (response.status().as_u16(), start.elapsed().as_millis())
}

fn one_slot() -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota("1 in flight"), key::Global)
}

#[tokio::test(start_paused = true)]
async fn a_request_can_wait_longer_for_a_window_than_for_a_slot() {
    let layer = holding(&Limiter::new(quota("2/10s")), secs(60)).and(one_slot().max_wait(secs(1)));
    let start = Instant::now();
    let calls = join_all([0, 0, 0].map(|after| timed_call(&layer, start, after))).await;
    assert_eq!(calls, [(200, 100), (200, 200), (200, 10_100)]);
}

#[tokio::test(start_paused = true)]
async fn a_line_for_slots_counts_against_its_window_and_hears_of_a_reset() {
    let window = Limiter::new(quota("2/10s"));
    let layer = holding(&window, secs(15)).and(one_slot().max_wait(secs(15)));
    let start = Instant::now();
    let calls = join_all([0, 1, 2, 3, 500].map(|after| timed_call(&layer, start, after)));
    let reset = sleep(millis(950)).then(|()| window.reset(key::Global));
    let (calls, _) = tokio::join!(calls, reset);
    assert_eq!(calls, [(200, 100), (200, 200), (200, 1_100), (200, 1_200), (429, 500)]);
}

#[tokio::test(start_paused = true)]
async fn only_identical_requests_in_a_line_for_slots_count_against_a_window() {
    // Each request takes both slots, so the line has twice as many units as requests.
    let slots = SlidingWindowLayer::new(quota("2 in flight"), key::Global).cost_fn(|_| 2);
    let under = |window| {
        holding(&Limiter::new(quota(window)), secs(5)).and(slots.clone().max_wait(secs(5)))
    };
    let (ours, theirs) = (under("4/min"), under("1/min"));
    let start = Instant::now();
    let calls = [(&ours, 0), (&ours, 1), (&ours, 2), (&ours, 3), (&theirs, 4)];
    let calls = join_all(calls.map(|(layer, after)| timed_call(layer, start, after))).await;
    assert_eq!(calls, [100, 200, 300, 400, 500].map(|end| (200, end)));
}

#[tokio::test(start_paused = true)]
async fn a_newcomer_does_not_overtake_identical_requests_in_a_line_for_slots() {
    let layer = holding(&Limiter::new(quota("2/5s")), secs(60)).and(one_slot().max_wait(secs(60)));
    let start = Instant::now();
    // The latest are polled first, so they would win a race.
    let calls =
        join_all([520, 510, 3, 2, 1, 0].map(|after| timed_call(&layer, start, after))).await;
    assert_eq!(calls, [10_200, 10_100, 5_200, 5_100, 200, 100].map(|end| (200, end)));

    // With no identical request ahead, one that its window refuses leaves the slot's line to others.
    let (slot, window) = (one_slot().max_wait(secs(60)), Limiter::new(quota("1/30s")));
    let both = holding(&window, secs(60)).and(slot.clone());
    let _ = window.check(key::Global).await.unwrap();
    let start = Instant::now();
    let calls =
        [(&slot, 0), (&both, 1), (&slot, 2)].map(|(it, after)| timed_call(it, start, after));
    assert_eq!(join_all(calls).await, [100, 30_100, 200].map(|end| (200, end)));
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_is_freed_elsewhere_is_found_within_100_ms() {
    let store = MemoryStore::new();
    let held = named("slots", "1 in flight", &store).charge(key::Global, 1).await.unwrap();
    let layer = holding(&named("slots", "1 in flight", &store), secs(5));
    let freed = sleep(millis(250)).map(|()| drop(held));
    assert_eq!(tokio::join!(timed_call(&layer, Instant::now(), 0), freed).0, (200, 400));
}
