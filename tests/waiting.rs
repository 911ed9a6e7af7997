//! `Limiter::acquire` and `max_wait` pace callers, in order, and charge only those that get through.

mod support;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::routing::get;
use futures_util::FutureExt;
use futures_util::future::join_all;
use hyper_util::rt::TokioExecutor;
use support::*;
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_sliding_window::store::Reply;
use tower_sliding_window::{Error, ErrorKind, Limiter, MemoryStore, SlidingWindowLayer, key};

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
    let seconds = join_all(waiters).await;
    assert_eq!(seconds[..7], [0, 0, 10, 20, 20, 30, 30]);
    assert!(seconds.is_sorted());
    assert!(store.checks() <= 200, "{} checks", store.checks());
}

#[tokio::test(start_paused = true)]
async fn cancelling_charges_nothing_and_frees_the_line() {
    let limiter = Limiter::new(quota("1/10s"));
    let _ = limiter.acquire("key", 1).await.unwrap();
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

    let _ = limiter.acquire("key", 10).await.unwrap();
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
            let _ = limiter.acquire("key", 1).await.unwrap();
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

#[tokio::test(start_paused = true)]
async fn as_many_waiters_as_fit_share_a_round_trip() {
    let store = SlowStore::default();
    let (limiter, start) = (named("upstream", "1000/s", &store), Instant::now());
    let waiter = |_| {
        let limiter = limiter.clone();
        tokio::spawn(async move { limiter.acquire("key", 1).await.map(|_| start.elapsed()) })
    };
    let times = join_all((0..5_000).map(waiter)).await;
    let times: Vec<_> = times.into_iter().map(|time| time.unwrap().unwrap()).collect();
    assert!(times.is_sorted());
    assert_eq!(times[999], millis(10));
    assert!(times[4_999] < millis(4_200), "{:?}", times[4_999]);
    assert!(store.checks() < 5_050, "{} checks", store.checks());
}

#[tokio::test(start_paused = true)]
async fn a_cheap_waiter_does_not_pass_a_costly_one() {
    let (limiter, start) = (named("upstream", "10/10s", &SlowStore::default()), Instant::now());
    let _ = limiter.check_n("key", 8).await.unwrap();
    let waiter = async |cost| limiter.acquire("key", cost).await.map(|_| start.elapsed().as_secs());
    assert_eq!(join_all([5, 1, 0].map(waiter)).await, [Ok(10), Ok(10), Ok(10)]);
}

/// For requests that all come at once: the status, its `Retry-After`, and the second that it came in.
async fn at_once(
    layer: &SlidingWindowLayer,
    requests: impl Iterator<Item = TestRequest>,
) -> Vec<String> {
    let start = Instant::now();
    let call = |request| {
        let layer = layer.clone();
        tokio::spawn(async move {
            let response = send(&layer, request).await;
            let (status, wait) = (response.status().as_u16(), header(&response, "retry-after"));
            format!("{status}/{wait} at {}", start.elapsed().as_secs())
        })
    };
    join_all(requests.map(call)).await.into_iter().map(Result::unwrap).collect()
}

/// The same for plain requests, with equal neighbours counted together.
async fn burst(layer: &SlidingWindowLayer, count: usize) -> Vec<String> {
    let answers = at_once(layer, (0..count).map(|_| request("/"))).await;
    answers.chunk_by(String::eq).map(|run| format!("{} x {}", run.len(), run[0])).collect()
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_turn_is_too_late_is_refused_at_once_with_its_wait() {
    let five_a_second = |max_wait| holding(&Limiter::new(quota("5/s")), millis(max_wait));
    assert_eq!(burst(&five_a_second(500), 20).await, ["5 x 200/ at 0", "15 x 429/1 at 0"]);
    assert_eq!(
        burst(&five_a_second(1_000), 20).await,
        ["5 x 200/ at 0", "5 x 200/ at 1", "10 x 429/2 at 0"]
    );
    assert_eq!(
        burst(&five_a_second(2_500), 20).await,
        ["5 x 200/ at 0", "5 x 200/ at 1", "5 x 200/ at 2", "5 x 429/3 at 0"],
    );

    let two_windows = holding(&Limiter::new(quota("2/s, 5/min")), secs(30));
    assert_eq!(
        burst(&two_windows, 7).await,
        ["2 x 200/ at 0", "2 x 200/ at 1", "1 x 200/ at 2", "2 x 429/60 at 0"],
    );
    assert_eq!(
        burst(&holding(&Limiter::new(quota("0/s")), Duration::MAX), 2).await,
        ["2 x 429/ at 0"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_turn_follows_the_entries_that_are_in_the_log_on_any_store() {
    for limiter in [Limiter::new(quota("3/10s")), named("far", "3/10s", &SlowStore::default())] {
        for _ in 0..3 {
            let _ = limiter.check(key::Global).await.unwrap();
            sleep(secs(3)).await;
        }
        sleep(millis(500)).await;
        let answers = burst(&holding(&limiter, secs(5)), 3).await;
        assert_eq!(answers, ["1 x 200/ at 0", "1 x 200/ at 3", "1 x 429/7 at 0"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_is_not_charged_and_gives_up_its_turn() {
    let limiter = named("far", "1/10s", &SlowStore::default());
    let layer = holding(&limiter, secs(15));
    assert!(timeout(millis(1), send(&layer, request("/"))).await.is_err());
    sleep(secs(1)).await;
    assert_eq!(statuses(&layer, &["/"]).await, [200]);
    assert!(timeout(secs(1), send(&layer, request("/"))).await.is_err());
    assert_eq!(burst(&layer, 1).await, ["1 x 200/ at 9"]);
}

#[tokio::test(start_paused = true)]
async fn a_held_request_takes_no_permit_of_the_inner_service_and_is_not_charged_without_one() {
    let limiter = Limiter::new(quota("1/10s"));
    let layer =
        SlidingWindowLayer::new(limiter.clone(), key::Header::new("user")).max_wait(secs(60));
    let slow = service_fn(async |request: TestRequest| {
        sleep(secs(request.uri().path()[1..].parse().unwrap())).await;
        answer(request).await
    });
    let service = ServiceBuilder::new().layer(layer).concurrency_limit(1).service(slow);
    let call = |user, path| service.clone().oneshot(with_header(request(path), "user", user));
    call("a", "/0").await.unwrap();
    let start = Instant::now();
    let other = call("b", "/20").map(|_| start.elapsed());
    let (left, other) = tokio::join!(timeout(secs(15), call("a", "/0")), other);
    assert!(left.is_err());
    assert_eq!((other, used(&limiter, "a").await), (secs(20), 0));
    assert_eq!(tokio::join!(call("a", "/0"), call("a", "/0")).1.unwrap().status(), 200);
    assert_eq!(used(&limiter, "a").await, 1);
}

#[tokio::test(start_paused = true)]
async fn in_a_group_a_waiter_holds_up_nobody_who_needs_other_limits() {
    let store = MemoryStore::new();
    let (own, org) = (named("own", "1/5s", &store), named("org", "3/10s", &store));
    let by_user = SlidingWindowLayer::new(own, key::Header::new("user")).max_wait(secs(7));
    let requests =
        || ["a", "a", "a", "b"].into_iter().map(|user| with_header(request("/"), "user", user));
    let layer = by_user.and(SlidingWindowLayer::new(org.clone(), key::Global));
    let answers = at_once(&layer, requests()).await;
    assert_eq!(answers, ["200/ at 0", "200/ at 5", "429/10 at 0", "200/ at 0"]);
    assert_eq!(
        at_once(&layer, requests().skip(3)).await,
        ["429/5 at 0"],
        "`org` has no `max_wait`"
    );
    assert_eq!(at_once(&layer.max_wait(secs(7)), requests().skip(3)).await, ["200/ at 5"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_waits_for_a_slot_until_one_is_free_or_the_time_is_up() {
    let streams = Limiter::new(quota("1 in flight"));
    let (layer, start) = (holding(&streams, millis(500)), Instant::now());
    let held = streams.charge(key::Global, 1).await.unwrap();
    assert_eq!(
        (burst(&layer, 3).await, start.elapsed()),
        (vec!["3 x 429/1 at 0".into()], millis(500))
    );
    let (answers, ()) = tokio::join!(burst(&layer, 3), sleep(millis(130)).map(|()| drop(held)));
    assert_eq!((answers, start.elapsed()), (vec!["3 x 200/ at 0".into()], millis(630)));
}

#[tokio::test(start_paused = true)]
async fn the_number_held_is_bounded_for_a_key_and_for_a_limiter() {
    let limiter = Limiter::new(quota("1/s"));
    let layer = SlidingWindowLayer::new(limiter, key::Header::new("user")).max_wait(Duration::MAX);
    let mut held = Vec::new();
    for (user, most) in [("a", 16_384), ("b", 16_384), ("c", 16_384), ("d", 16_384), ("e", 0)] {
        let before = held.len();
        loop {
            let request = with_header(request("/"), "user", user);
            let mut call = Box::pin(layer.layer(service_fn(answer)).oneshot(request));
            match (&mut call).now_or_never().map(|response| response.unwrap().status()) {
                None => held.push(call),
                Some(status) if status == 429 => break,
                Some(_) => {}
            }
        }
        assert_eq!(held.len() - before, most, "{user}");
    }
}

#[tokio::test]
async fn over_a_hyper_client_it_paces_outgoing_calls() {
    let url = format!("http://{}/", serve(axum::Router::new().route("/", get("Hello!"))).await);
    let (limiter, admissions) = recording(quota("5/100ms"), MemoryStore::new());
    let client = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http();
    let paced = holding(&limiter, secs(60)).layer(client);
    let call =
        async |_| collect(paced.clone().oneshot(request(&url)).await.unwrap()).await.into_body();
    assert_eq!(join_all((0..20).map(call)).await, ["Hello!"; 20]);
    assert_eq!(most_in_any_window(admissions.take(), millis(100)), 5);
}

/// A limiter of `1/s` whose store fails its third check with this kind of error.
fn failing(kind: ErrorKind) -> Limiter {
    let checks = AtomicU64::new(0);
    let fail = move |check: &dyn Fn() -> Checked| match checks.fetch_add(1, Relaxed) {
        2 => Reply::Ready(Err(Error::new(kind, "not now"))),
        _ => check(),
    };
    Limiter::with_store("api", quota("1/s"), Intercepted(MemoryStore::new(), fail))
}

#[tokio::test(start_paused = true)]
async fn only_acquire_outwaits_a_busy_store_and_no_other_failure() {
    for (kind, is_outwaited) in [(ErrorKind::StoreBusy, true), (ErrorKind::StoreUnavailable, false)]
    {
        let limiter = failing(kind);
        let _ = limiter.acquire("key", 1).await.unwrap();
        assert_eq!(limiter.acquire("key", 1).await.is_ok(), is_outwaited);
        assert_eq!(statuses(&holding(&failing(kind), secs(9)), &["/"; 2]).await, [200, 503]);
    }
}

#[tokio::test(start_paused = true)]
async fn the_turn_of_equal_costs_allows_for_the_room_that_they_cannot_use() {
    let layer = holding(&Limiter::new(quota("10/s")), millis(2_500)).cost_fn(|_| 6);
    let answers = ["1 x 200/ at 0", "1 x 200/ at 1", "1 x 200/ at 2", "5 x 429/3 at 0"];
    assert_eq!(burst(&layer, 8).await, answers);
}

#[tokio::test(start_paused = true)]
async fn requests_that_are_about_to_be_refused_keep_nobody_out() {
    let layer = holding(&named("far", "5/s", &SlowStore::default()), millis(500))
        .cost_fn(|request| request.uri.path()[1..].parse().unwrap());
    let start = Instant::now();
    let client = async |number: u64| {
        let (path, mut admitted) = (if number % 8 == 7 { "/9999999" } else { "/1" }, 0);
        sleep(millis(number)).await;
        while start.elapsed() < millis(5_400) {
            let response = send(&layer, request(path)).await;
            assert!(header(&response, "retry-after").len() < 2);
            admitted += u32::from(response.status() == 200);
        }
        admitted
    };
    assert_eq!(join_all((0..32).map(client)).await.into_iter().sum::<u32>(), 30);
}

#[tokio::test(start_paused = true)]
async fn waiters_for_different_stores_do_not_keep_waking_each_other() {
    let stores = [SlowStore::default(), SlowStore::default()];
    let layer = |at: usize| {
        holding(&named("tokens", "100/10s", &stores[at]), secs(60)).cost_fn(move |request| {
            request.uri.path().split('/').nth(at + 1).unwrap().parse().unwrap()
        })
    };
    let layer = layer(0).and(layer(1));
    send(&layer, request("/40/40")).await;
    let answers = at_once(&layer, ["/70/1", "/1/70"].into_iter().map(request)).await;
    assert_eq!(answers, ["200/ at 10"; 2]);
    assert!(stores[0].checks() < 20, "{} checks", stores[0].checks());
}

#[tokio::test(start_paused = true)]
async fn waiting_starts_no_ban_but_a_refusal_does() {
    let (limiter, start) = (Limiter::new(quota("2/s, ban 1h")), Instant::now());
    for _ in 0..5 {
        let _ = limiter.acquire("key", 1).await.unwrap();
    }
    assert_eq!(start.elapsed(), secs(2));
    let layer = holding(&limiter, secs(1));
    assert_eq!(burst(&layer, 4).await, ["2 x 200/ at 0", "2 x 200/ at 1"]);
    assert_eq!(burst(&layer.max_wait(millis(500)), 2).await, ["2 x 429/3600 at 0"]);
}
