//! What is queued when a store is dropped or flushed reaches Redis, or is counted as lost.

use std::convert::Infallible;
use std::time::Instant;

use futures_util::FutureExt;
use futures_util::future::join_all;
use http::Response;
use tokio::runtime::Runtime;
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{ErrorKind, Limiter, Meter, RedisStore, SlidingWindowLayer, key};

use crate::relay::Relay;
use crate::servers::{Server, default_store, eventually, limiter, one_thread, patient, strict};
use crate::support::{Clock, Logs, TestRequest, millis, named, request, secs, used};

/// 500 responses whose bodies are unread. Each holds a slot, and has used 7 of its 100 tokens.
async fn metered_responses(store: RedisStore) -> impl Send {
    let limit = |name, text| SlidingWindowLayer::new(named(name, text, &store), key::Global);
    let layer =
        limit("tokens", "999999/hour").estimate_fn(|_| 100).and(limit("streams", "500 in flight"));
    let handler = service_fn(async |request: TestRequest| {
        request.extensions().get::<Meter>().unwrap().set(7);
        Ok::<_, Infallible>(Response::new(String::from("unread")))
    });
    let responses = join_all((0..500).map(|_| layer.layer(handler).oneshot(request("/")))).await;
    assert!(responses.iter().flatten().all(|response| response.status() == 200));
    responses
}

async fn tokens_and_slots(server: &Server) -> (u64, u64) {
    let store = strict(&server.url());
    let (tokens, streams) =
        (named("tokens", "9/hour", &store), named("streams", "9 in flight", &store));
    (used(&tokens, key::Global).await, used(&streams, key::Global).await)
}

/// Runs `main` as a process would, 2 ms from Redis. Nothing gets through once it has returned.
fn run_process<F: Future>(runtime: Runtime, server: &Server, main: impl FnOnce(RedisStore) -> F) {
    let relay = Relay::before(server.port);
    relay.delay(millis(2));
    runtime.block_on(async { drop(main(patient(&relay.url)).await) });
    drop(runtime);
    relay.cut();
}

#[test]
fn a_return_from_main_loses_no_settlement_and_no_slot() {
    for runtime in [one_thread, || Runtime::new().unwrap()] {
        for (is_idle_first, ends_with_the_runtime) in [(false, false), (true, false), (false, true)]
        {
            let (logs, server) =
                (Logs::capture(tracing::Level::WARN), &one_thread().block_on(Server::start("")));
            run_process(runtime(), server, async |store| {
                let responses = metered_responses(store).await;
                if is_idle_first {
                    server.run("CLIENT KILL TYPE normal");
                    tokio::time::sleep(millis(50)).await;
                }
                if ends_with_the_runtime {
                    tokio::spawn(std::future::pending().map(|()| drop(responses)));
                }
            });
            assert_eq!(one_thread().block_on(tokens_and_slots(server)), (3_500, 0));
            assert_eq!(logs.text(), "");
        }
    }
}

#[test]
fn a_return_from_main_gives_back_prefetched_units_and_checks_that_nobody_awaits() {
    let server = &one_thread().block_on(Server::start(""));
    let replica = |store: RedisStore| limiter("999999/hour @ 1m", store.clock(|| secs(1)));
    run_process(one_thread(), server, async |store| {
        let busy = replica(store.prefetch(secs(1)));
        for _ in 0..1_000 {
            assert!(busy.check("busy").await.unwrap().is_allowed());
        }
        let mut left = Box::pin(busy.check("left"));
        assert!(left.as_mut().now_or_never().is_none());
        while server.keys().len() < 2 {
            tokio::task::yield_now().await;
        }
    });
    let observer = replica(strict(&server.url()));
    assert_eq!(["busy", "left"].map(|key| one_thread().block_on(used(&observer, key))), [1_000, 0]);
}

#[test]
fn with_redis_away_an_exit_waits_three_seconds_and_says_how_much_is_lost() {
    for signal in ["KILL", "STOP"] {
        let (logs, runtime) = (Logs::capture(tracing::Level::WARN), one_thread());
        let server = runtime.block_on(Server::start(""));
        let responses = runtime.block_on(metered_responses(patient(&server.url())));
        server.signal(signal);
        if signal == "KILL" {
            let is_gone =
                async || std::net::TcpStream::connect(("127.0.0.1", server.port)).is_err();
            runtime.block_on(eventually("the server is gone", is_gone));
        }
        let start = Instant::now();
        drop(responses);
        assert!((secs(3)..secs(10)).contains(&start.elapsed()), "{:?}", start.elapsed());
        assert_eq!((logs.count("was lost"), logs.count("refunds=1000")), (1, 1), "{}", logs.text());
    }
}

#[test]
fn losses_that_the_throttle_has_held_back_are_logged_at_exit() {
    let (logs, runtime) = (Logs::capture(tracing::Level::WARN), one_thread());
    let server = runtime.block_on(Server::start(""));
    let relay = Relay::before(server.port);
    let limiter = limiter("9/min", strict(&relay.url));
    for key in 0..3 {
        let charge = runtime.block_on(limiter.charge(key, 1)).unwrap();
        relay.lose_next_reply();
        runtime.block_on(charge.refund()).unwrap_err();
    }
    drop(limiter);
    assert_eq!((logs.count("refunds=1"), logs.count("refunds=2")), (1, 1), "{}", logs.text());
}

#[tokio::test]
async fn flush_waits_for_what_is_queued_while_more_keeps_coming() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let store = patient(&relay.url);
    store.flush().await.unwrap();
    relay.delay(millis(2));
    let others = named("others", "999999/hour", &store);
    let traffic = join_all((0..8).map(async |key| {
        loop {
            drop(others.charge(key, 1).await.unwrap().refund());
        }
    }));
    let flushed = async {
        drop(metered_responses(store.clone()).await);
        assert_eq!(tokio::join!(store.flush(), store.flush()), (Ok(()), Ok(())));
        relay.cut();
    };
    tokio::select! {
        _ = traffic => unreachable!(),
        () = flushed => {}
    }
    assert_eq!(tokens_and_slots(&server).await, (3_500, 0));
}

#[tokio::test]
async fn flush_gives_back_prefetched_units_and_a_slot_that_was_freed_during_its_renewal() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let relay = Relay::before(server.port);
    let store = patient(&relay.url).clock(clock.reader()).prefetch(secs(60));
    let observer = strict(&server.url()).clock(clock.reader());
    let limits = |store| [named("a", "999999/hour @ 1m", store), named("b", "9 in flight", store)];
    let ([busy, streams], [seen_busy, seen_streams]): ([Limiter; 2], _) =
        (limits(&store), limits(&observer));
    clock.set(secs(1));
    for _ in 0..1_000 {
        assert!(busy.check(0).await.unwrap().is_allowed());
    }
    assert!(used(&seen_busy, 0).await > 1_000);
    let slot = streams.charge(0, 1).await.unwrap();

    relay.hold_replies(true);
    server.run("CONFIG RESETSTAT");
    clock.advance(secs(10));
    eventually("the renewal has run", async || server.stat("cmdstat_evalsha:calls=") > 0).await;
    drop(slot);
    let (flushed, _) = tokio::join!(store.flush(), async { relay.hold_replies(false) });
    relay.cut();
    assert_eq!(
        (flushed, used(&seen_busy, 0).await, used(&seen_streams, 0).await),
        (Ok(()), 1_000, 0)
    );
}

#[tokio::test]
async fn a_flush_that_fails_says_how_much_is_late_or_lost() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let store = default_store(&relay.url).timeout(secs(20));
    let responses = metered_responses(store.clone()).await;
    server.signal("STOP");
    drop(responses);
    let late = store.flush().await.unwrap_err();
    assert_eq!(late.kind(), ErrorKind::StoreUnavailable);
    assert!(late.to_string().contains("1000 still wait for Redis, and 0 are lost"), "{late}");
    server.signal("CONT");
    store.flush().await.unwrap();
    assert_eq!(tokens_and_slots(&server).await, (3_500, 0));

    let charge = limiter("9/min", store.clone()).charge("key", 1).await.unwrap();
    server.signal("STOP");
    relay.lose_next_reply();
    drop(charge.refund());
    let (lost, ()) = tokio::join!(store.flush(), async { server.signal("CONT") });
    assert!(lost.unwrap_err().to_string().contains("0 still wait for Redis, and 1 are lost"));

    let charge = limiter("9/min", store.clone()).charge("key", 1).await.unwrap();
    relay.lose_next_reply();
    charge.refund().await.unwrap_err();
    assert!(store.flush().await.unwrap_err().to_string().contains("1 are lost"));
    store.flush().await.unwrap();
}
