//! What holds while one server is away, and that the store comes back.

use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_sliding_window::{
    ErrorKind, Key, Limiter, OnFailure, RedisStore, SlidingWindowLayer, key,
};

use crate::load::Load;
use crate::relay::Relay;
use crate::servers::{Server, admitted_at_once, default_store, eventually, limiter, strict};
use crate::support::{
    Clock, Logs, header, json, quota, request, secs, send, statuses, with_header,
};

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
        let limiter = limiter("2/hour", default_store(&server.url()).on_failure(policy));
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
        || limiter("5/60s", default_store(&server.url()).timeout(secs(20)).clock(clock.reader()));
    let (a, b) = (replica(), replica());
    let _ = b.check_n("seen refused", 5).await.unwrap();
    let _ = b.check_n("part full", 3).await.unwrap();
    let _ = b.check_n("freed", 5).await.unwrap();
    clock.set(secs(10));
    let _ = a.check_n("own", 3).await.unwrap();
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
    let relay = Relay::before(server.port);
    // With time frozen the entries are alike, so a second refund would find one to remove.
    let limiter = limiter("9/min", strict(&relay.url).clock(|| secs(1)));
    let charge = limiter.charge("key", 1).await.unwrap();
    let _ = limiter.check("key").await.unwrap();

    relay.lose_next_reply();
    assert_eq!(limiter.check("key").await.unwrap_err().kind(), ErrorKind::StoreUnavailable);
    assert_eq!(limiter.usage("key").await.unwrap().used(), 3);
    relay.lose_next_reply();
    assert!(charge.refund().await.is_err());
    assert_eq!(limiter.usage("key").await.unwrap().used(), 2);
}

#[tokio::test]
async fn a_cut_connection_to_a_server_that_is_up_lets_nobody_past_the_limit() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let replica = || limiter("3/min", default_store(&relay.url).timeout(secs(20)));
    let (a, b) = (replica(), replica());
    a.usage("connects").await.unwrap();
    let _ = b.check_n("full", 3).await.unwrap();
    for (key, expected) in [("full", (false, 0)), ("charged twice", (true, 1))] {
        relay.lose_next_reply();
        let decision = a.check(key).await.unwrap();
        assert_eq!(
            (decision.is_allowed(), decision.remaining(), decision.is_local()),
            (expected.0, expected.1, false)
        );
    }
}

#[tokio::test]
async fn a_remembered_refusal_is_judged_by_the_plan_of_the_moment() {
    let (mut server, clock) = (Server::start("").await, Clock::default());
    let store = || default_store(&server.url()).timeout(secs(20)).clock(clock.reader());
    let (a, b) = (limiter("10/s, 5/day", store()), limiter("10/s, 5/day", store()));
    for key in ["faster", "larger", "smaller"] {
        let _ = b.check_n(key, 5).await.unwrap();
        assert!(!a.check(key).await.unwrap().is_allowed());
    }
    server.kill();
    clock.set(secs(100));

    let layer = SlidingWindowLayer::new(a.clone(), key::Header::new("user"));
    for (key, plan, room, wait) in [
        ("faster", "100/min", 100, 60),
        ("larger", "8/day", 3, 86_300),
        ("smaller", "2/day", 0, 86_300),
    ] {
        a.set_quota(quota(plan));
        for _ in 0..room {
            assert!(a.check(key).await.unwrap().is_allowed(), "{key}");
        }
        let refusal = send(&layer, with_header(request("/"), "user", key)).await;
        assert_eq!(header(&refusal, "retry-after"), wait.to_string());
        assert_eq!(json(&refusal)["violated-policies"], serde_json::json!(["test"]));
    }
}

#[tokio::test]
async fn in_an_outage_each_start_of_a_replica_adds_at_most_one_limit() {
    let mut server = Server::start("").await;
    let url = server.url();
    let replica = || limiter("100/hour", default_store(&url).timeout(secs(20)));
    let greedy =
        async |replica: &Limiter| admitted_at_once(std::slice::from_ref(replica), "key", 150).await;
    let first = [replica(), replica(), replica()];
    assert_eq!(greedy(&first[0]).await, 100);
    server.kill();
    assert_eq!(join_all(first.iter().map(greedy)).await, [0, 100, 100]);
    let restarted = [replica(), replica(), replica()];
    assert_eq!(join_all(restarted.iter().map(greedy)).await, [100; 3]);
    assert_eq!(join_all(first.iter().chain(&restarted).map(greedy)).await, [0; 6]);
}

#[tokio::test]
async fn an_outage_is_logged_for_as_long_as_it_lasts_and_local_decisions_are_rationed() {
    let logs = Logs::capture(tracing::Level::WARN);
    let mut server = Server::start("").await;
    let limiter = limiter("9/min", default_store(&server.url()).timeout(secs(20)));
    let _ = limiter.check("key").await.unwrap();
    server.kill();
    for key in 0..50 {
        assert!(limiter.check(key).await.unwrap().is_local());
    }
    assert_eq!(logs.count("deciding by itself"), 1);
    // The store's thread keeps real time, so this takes ten seconds.
    eventually("it is repeated with no call", async || logs.count("have not been shared") == 1)
        .await;
    tokio::time::pause();
    tokio::time::advance(secs(10)).await;
    let _ = limiter.check("key").await.unwrap();
    assert_eq!((logs.count("checks=50"), logs.count("ERROR")), (1, 0), "{}", logs.text());
}

#[tokio::test]
async fn a_flood_past_the_local_cap_locks_nobody_out_and_frees_nobody_in_an_outage() {
    let mut server = Server::start("").await;
    let store = || default_store(&server.url()).timeout(secs(20)).max_local_bytes(256 << 10);
    let (a, b) = (limiter("100/day", store()), limiter("100/day", store()));
    let _ = b.check_n("seen refused", 100).await.unwrap();
    assert!(!a.check("seen refused").await.unwrap().is_allowed());
    let _ = a.check_n("heavy", 60).await.unwrap();
    let flood = async |keys: std::ops::Range<u64>| {
        assert!(
            join_all(keys.map(|key| a.check(key)))
                .await
                .into_iter()
                .all(|it| it.unwrap().is_allowed())
        );
    };
    flood(0..15_000).await;
    server.kill();
    flood(15_000..30_000).await;

    let room = async |key: Key| a.check_n(key, 0).await.unwrap().remaining();
    assert_eq!((room("seen refused".into()).await, room("heavy".into()).await), (0, 40));
    for key in (0..30_000).step_by(100) {
        assert!((50..=99).contains(&room(key.into()).await));
        assert!(room(("new", key).into()).await >= 50);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn killed_and_restarted_under_load() {
    let mut server = Server::start("").await;
    let load = Load::start(|| default_store(&server.url())).await;
    server.kill();
    load.until_local().await;
    server.restart().await;
    load.finish(2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn frozen_under_load() {
    let server = Server::start("").await;
    let load = Load::start(|| default_store(&server.url())).await;
    server.signal("STOP");
    load.until_local().await;
    server.signal("CONT");
    load.finish(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn cut_before_the_reply_under_load() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let load = Load::start(|| RedisStore::open(&relay.url).unwrap()).await;
    let connections = server.stat("total_connections_received:");
    for _ in 0..30 {
        relay.lose_next_reply();
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    load.finish(1).await;
    assert!(server.stat("total_connections_received:") > connections + 20);
}

#[tokio::test(flavor = "multi_thread")]
async fn out_of_memory_under_load() {
    let server = Server::start("").await;
    let load = Load::start(|| default_store(&server.url())).await;
    server.run("CONFIG SET maxmemory 1");
    let keys = server.keys().len();
    load.until_local().await;
    assert_eq!(server.keys().len(), keys, "a script wrote past maxmemory");
    server.run("CONFIG SET maxmemory 0");
    load.finish(1).await;
}
