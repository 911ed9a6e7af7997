//! What holds while one server is away, and that the store comes back.

use std::time::Duration;

use futures_util::FutureExt;
use tower_sliding_window::{ErrorKind, Limiter, OnFailure, RedisStore, SlidingWindowLayer, key};

use crate::load::Load;
use crate::servers::{Cutter, Server, eventually, limiter, strict};
use crate::support::{Clock, Logs, secs, statuses};

fn default_store(server: &Server) -> RedisStore {
    RedisStore::open(server.url()).unwrap()
}

async fn until_shared(limiter: &Limiter) {
    eventually("Redis answers again", async || limiter.usage("key").await.is_ok()).await;
}

#[tokio::test]
async fn each_policy_answers_while_redis_is_down_or_silent_and_then_recovers() {
    let policies = [
        (OnFailure::LimitLocally, [200, 200, 429, 429]),
        (OnFailure::Refuse, [503; 4]),
        (OnFailure::Allow, [200; 4]),
    ];
    for ((policy, expected), is_silent) in
        policies.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let logs = Logs::capture(tracing::Level::INFO);
        let mut server = Server::stopped("");
        if is_silent {
            server.restart().await;
            server.signal("STOP");
        }
        let limiter = limiter("2/hour", default_store(&server).on_failure(policy));
        let layer = SlidingWindowLayer::new(limiter.clone(), key::Global);
        assert_eq!(statuses(&layer, &["/"; 4]).await, expected);

        let answer = limiter.check("key").now_or_never().expect("later calls do not wait");
        let expected =
            if policy == OnFailure::Refuse { Err(ErrorKind::StoreUnavailable) } else { Ok(true) };
        assert_eq!(answer.map(|it| it.is_local()).map_err(|error| error.kind()), expected);
        assert_eq!(logs.count("the failure policy applies"), 1);

        if is_silent {
            server.signal("CONT")
        } else {
            server.restart().await
        }
        until_shared(&limiter).await;
        assert!(logs.count("is back") >= 1);
        assert!(server.keys().is_empty(), "a call that had failed was sent later");
    }
}

#[tokio::test]
async fn a_replica_goes_on_from_its_own_admissions_and_the_refusals_that_it_saw() {
    let (mut server, clock) = (Server::start("").await, Clock::default());
    let replica =
        || limiter("5/60s", default_store(&server).timeout(secs(20)).clock(clock.reader()));
    let (a, b) = (replica(), replica());
    b.check_n("seen refused", 5).await.unwrap();
    b.check_n("part full", 3).await.unwrap();
    b.check_n("freed", 5).await.unwrap();
    clock.set(secs(10));
    a.check_n("own", 3).await.unwrap();
    a.charge("own", 2).await.unwrap().refund().await.unwrap();
    for key in ["seen refused", "part full", "freed"] {
        assert!(!a.check_n(key, 4).await.unwrap().is_allowed());
    }
    b.reset("freed").await.unwrap();
    clock.set(secs(20));
    assert!(a.check("freed").await.unwrap().is_allowed());

    server.kill();
    for (key, room, wait) in
        [("own", 2, 50), ("seen refused", 0, 40), ("part full", 2, 40), ("freed", 4, 60)]
    {
        for _ in 0..room {
            assert!(a.check(key).await.unwrap().is_allowed(), "{key}");
        }
        let refusal = a.check(key).await.unwrap();
        assert_eq!((refusal.is_local(), refusal.retry_after()), (true, Some(secs(wait))), "{key}");
    }
    clock.set(secs(60));
    a.charge("seen refused", 5).await.unwrap().refund().await.unwrap();
    assert!(a.check_n("seen refused", 5).await.unwrap().is_allowed());
    assert_eq!(a.usage("own").await.unwrap_err().kind(), ErrorKind::StoreUnavailable);
}

#[tokio::test]
async fn a_lost_reply_charges_once_and_refunds_once() {
    let server = Server::start("").await;
    let cutter = Cutter::before(&server).await;
    // With time frozen the entries are alike, so a second refund would find one to remove.
    let limiter = limiter("9/min", strict(&cutter.url).clock(|| secs(1)));
    let charge = limiter.charge("key", 1).await.unwrap();
    limiter.check("key").await.unwrap();

    cutter.lose_next_reply();
    assert_eq!(limiter.check("key").await.unwrap_err().kind(), ErrorKind::StoreUnavailable);
    assert_eq!(limiter.usage("key").await.unwrap().used(), 3);
    cutter.lose_next_reply();
    assert!(charge.refund().await.is_err());
    assert_eq!(limiter.usage("key").await.unwrap().used(), 2);
}

#[tokio::test]
async fn the_queue_is_bounded_and_one_key_cannot_fill_it() {
    let server = Server::start("").await;
    let limiter = limiter("1/min", strict(&server.url()));
    // No task gets to run between these polls, so every call that is accepted stays queued.
    let mut waiting = Vec::new();
    let mut accepted = |keys: &mut dyn Iterator<Item = u64>| {
        let before = waiting.len();
        for key in keys {
            let mut check = Box::pin(limiter.check(key));
            match check.as_mut().now_or_never() {
                Some(answer) => assert!(answer.unwrap_err().to_string().contains("too many calls")),
                None => waiting.push(check),
            }
        }
        waiting.len() - before
    };
    assert_eq!(accepted(&mut std::iter::repeat_n(0, 20_000)), 16_384);
    assert_eq!(accepted(&mut (1..60_000)), 65_536 - 16_384);

    drop(waiting);
    until_shared(&limiter).await;
    assert!(server.keys().is_empty(), "a call that was given up was sent");
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_and_restarted_under_load() {
    let mut server = Server::start("").await;
    let load = Load::start(|| default_store(&server)).await;
    server.kill();
    load.until_local().await;
    server.restart().await;
    load.finish(2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn frozen_under_load() {
    let server = Server::start("").await;
    let load = Load::start(|| default_store(&server)).await;
    server.signal("STOP");
    load.until_local().await;
    server.signal("CONT");
    load.finish(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cut_before_the_reply_under_load() {
    let server = Server::start("").await;
    let cutter = Cutter::before(&server).await;
    let load = Load::start(|| RedisStore::open(&cutter.url).unwrap()).await;
    let connections = server.stat("total_connections_received:");
    for _ in 0..30 {
        cutter.lose_next_reply();
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    load.finish(1).await;
    assert!(server.stat("total_connections_received:") > connections + 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn out_of_memory_under_load() {
    let server = Server::start("").await;
    let load = Load::start(|| default_store(&server)).await;
    server.run("CONFIG SET maxmemory 1");
    let keys = server.keys().len();
    load.until_local().await;
    assert_eq!(server.keys().len(), keys, "a script wrote past maxmemory");
    server.run("CONFIG SET maxmemory 0");
    load.finish(1).await;
}
