//! Busy is not down: bursts, distance and stalled runtimes never let a replica decide alone.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tower_sliding_window::{
    Decision, Error, ErrorKind, Limiter, OnFailure, RedisStore, SlidingWindowLayer, key,
};

use crate::relay::Relay;
use crate::servers::{Server, default_store, eventually, limiter, one_thread, strict};
use crate::support::{Logs, header, json, millis, request, secs, send, with_header};

type Answer = (u64, Result<Decision, Error>);

/// Makes `checks` checks at once, going round the replicas and the keys.
fn burst(replicas: &[Limiter], keys: u64, checks: u64) -> JoinSet<Answer> {
    let calls = (0..checks).zip(replicas.iter().cycle().cloned());
    calls
        .map(|(call, replica)| async move { (call % keys, replica.check(call % keys).await) })
        .collect()
}

/// Checks that Redis made every decision, and within the limit. Returns the admitted and the shed.
fn recount(answers: Vec<Answer>, limit: usize) -> (usize, usize) {
    let (mut admitted, mut shed) = (HashMap::<u64, usize>::new(), 0);
    for (key, answer) in answers {
        match answer {
            Ok(decision) => {
                assert!(!decision.is_local());
                *admitted.entry(key).or_default() += usize::from(decision.is_allowed());
            }
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::StoreBusy, "{error}");
                shed += 1;
            }
        }
    }
    assert!(admitted.values().all(|&count| count <= limit));
    (admitted.values().sum(), shed)
}

/// Checks that each key was refused only when it was full. Only a machine that is far too slow for a
/// burst sheds any of it. A shed call can hold a unit until it is taken back, so it counts against its
/// own key, and excuses no other.
fn assert_exact(answers: Vec<Answer>, limit: usize) {
    let mut not_refused = HashMap::<u64, usize>::new();
    for (key, answer) in &answers {
        *not_refused.entry(*key).or_default() +=
            usize::from(answer.iter().all(Decision::is_allowed));
    }
    assert!(not_refused.values().all(|&calls| calls >= limit), "a key with room was refused");
    let (admitted, shed) = recount(answers, limit);
    assert!(admitted >= not_refused.len(), "{admitted} admitted, {shed} shed");
}

fn three_replicas(url: &str) -> [Limiter; 3] {
    [(); 3].map(|()| limiter("10/min", default_store(url)))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_on_a_distant_server_is_exact() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    relay.delay(millis(20));
    let answers = burst(&three_replicas(&relay.url), 700, 21_000).join_all().await;
    assert_exact(answers, 10);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_huge_burst_on_loopback_is_exact() {
    let server = Server::start("").await;
    let answers = burst(&three_replicas(&server.url()), 3_300, 99_000).join_all().await;
    assert_exact(answers, 10);
}

async fn slow_server() -> (Server, Relay) {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    relay.pace(millis(30));
    (server, relay)
}

#[tokio::test]
async fn what_cannot_be_served_in_time_gets_503_and_is_not_charged() {
    let logs = Logs::capture(tracing::Level::INFO);
    let (server, relay) = slow_server().await;
    let limiter = limiter("10/hour", default_store(&relay.url));
    let layer = SlidingWindowLayer::new(limiter.clone(), key::Global);
    let flood = burst(std::slice::from_ref(&limiter), 20_000, 20_000);
    // Behind the flood, whose tasks run first.
    let grpc = with_header(request("POST /a.B/C"), "content-type", "application/grpc");
    let last = [request("/"), grpc].map(|request| {
        let layer = layer.clone();
        tokio::spawn(async move { send(&layer, request).await })
    });

    let (admitted, shed) = recount(flood.join_all().await, 1);
    assert!(admitted > 0 && shed > 10_000, "{admitted} admitted, {shed} shed");
    let [http, grpc] = <[_; 2]>::try_from(join_all(last).await).unwrap().map(Result::unwrap);
    assert_eq!((http.status().as_u16(), header(&http, "retry-after")), (503, "1".into()));
    assert!(json(&http)["detail"].as_str().unwrap().contains("overloaded"));
    assert_eq!(
        ["grpc-status", "grpc-retry-pushback-ms"].map(|name| header(&grpc, name)),
        ["14", "1000"]
    );
    assert_eq!((logs.count("shedding load"), logs.count("unavailable")), (1, 0), "{}", logs.text());

    relay.pace(Duration::ZERO);
    let observer = crate::servers::limiter("10/hour", strict(&server.url()));
    let charged = async || {
        let usages = join_all((0..20_000).map(|key| observer.usage(key))).await;
        usages.into_iter().map(|usage| usage.unwrap().used() as usize).sum::<usize>()
    };
    eventually("only the admitted are charged", async || charged().await == admitted).await;
}

#[tokio::test]
async fn under_allow_what_is_shed_is_admitted_and_acquire_waits_it_out() {
    let (_server, relay) = slow_server().await;
    let lenient = limiter("10/hour", default_store(&relay.url).on_failure(OnFailure::Allow));
    let answers = burst(&[lenient], 10_000, 10_000).join_all().await;
    let decisions: Vec<_> = answers.into_iter().map(|(_, answer)| answer.unwrap()).collect();
    assert!(decisions.iter().all(Decision::is_allowed) && decisions.iter().any(Decision::is_local));

    let patient = limiter("10/hour", default_store(&relay.url));
    let flood = burst(std::slice::from_ref(&patient), 10_000, 10_000);
    let waiter = tokio::spawn(async move { patient.acquire("last", 1).await });
    assert!(recount(flood.join_all().await, 1).1 > 0);
    assert!(!waiter.await.unwrap().unwrap().is_local());
}

#[tokio::test]
async fn the_queue_is_bounded_and_one_key_cannot_fill_it() {
    let server = Server::start("").await;
    // Nothing is sent while the greeting goes unanswered, so each call that is taken stays queued.
    server.signal("STOP");
    let limiter = limiter("1/min", strict(&server.url()).timeout(secs(600)));
    let mut waiting = Vec::new();
    let mut accepted = |keys: &mut dyn Iterator<Item = u64>| {
        let before = waiting.len();
        for key in keys {
            let mut check = Box::pin(tokio::task::unconstrained(limiter.check(key)));
            match check.as_mut().now_or_never() {
                Some(answer) => assert_eq!(answer.unwrap_err().kind(), ErrorKind::StoreBusy),
                None => waiting.push(check),
            }
        }
        waiting.len() - before
    };
    assert_eq!(accepted(&mut std::iter::repeat_n(0, 70_000)), 65_536);
    assert_eq!(accepted(&mut (1..200_000)), 262_144 - 65_536);

    drop(waiting);
    server.signal("CONT");
    eventually("the queue has room", async || limiter.usage("key").await.is_ok()).await;
    assert!(server.keys().is_empty(), "a call that was given up was sent");
}

#[tokio::test]
async fn more_calls_are_in_flight_the_farther_the_server_is() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let limiter = limiter("10/hour", strict(&relay.url));
    limiter.usage("near").await.unwrap();
    relay.delay(millis(20));
    limiter.usage("far").await.unwrap();
    limiter.usage("still far").await.unwrap();

    relay.hold_replies(true);
    let calls = burst(std::slice::from_ref(&limiter), 10_000, 10_000);
    let runs = || server.stat("cmdstat_evalsha:calls=");
    eventually("100 batches are in flight", async || runs() >= 100).await;
    relay.hold_replies(false);
    assert_eq!(recount(calls.join_all().await, 1), (10_000, 0));
}

#[tokio::test]
async fn a_stalled_runtime_gets_the_answers_that_were_waiting() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    relay.delay(millis(2));
    let limiter = limiter("1000000/hour", default_store(&relay.url));
    // Steady calls, which draw the connection onto this runtime.
    let stop = Arc::new(AtomicBool::new(false));
    let callers = (0..32).map(|key| {
        let (limiter, stop) = (limiter.clone(), stop.clone());
        async move {
            while !stop.load(SeqCst) {
                assert!(!limiter.check(key).await.unwrap().is_local());
            }
        }
    });
    let callers: JoinSet<()> = callers.collect();
    for stall in [300, 1_000, 1_500] {
        let runs = server.stat("cmdstat_evalsha:calls=");
        eventually("calls flow", async || server.stat("cmdstat_evalsha:calls=") > runs + 200).await;
        std::thread::sleep(millis(stall));
    }
    stop.store(true, SeqCst);
    callers.join_all().await;
}

#[test]
fn a_blocking_caller_shares_again_after_an_outage_on_any_runtime() {
    let (first, second) = (one_thread(), one_thread());
    let mut server = first.block_on(Server::start(""));
    let limiter = limiter("1000000/hour", default_store(&server.url()));
    let is_local = |runtime: &Runtime| runtime.block_on(limiter.check("key")).unwrap().is_local();
    for resuming in [&first, &second] {
        assert!((0..2_000).all(|_| !is_local(&first)));
        server.kill();
        assert!((0..10).all(|_| is_local(&first)));
        second.block_on(server.restart());
        // No call is made and neither runtime runs, so only the store itself can find the way back.
        one_thread()
            .block_on(eventually("it probes", async || server.stat("cmdstat_eval:calls=") > 0));
        one_thread().block_on(eventually("it shares", async || limiter.usage("key").await.is_ok()));
        assert!(!is_local(resuming));
    }
}

#[test]
fn a_runtime_that_ends_or_idles_while_it_has_the_connection_costs_no_decision() {
    let server = one_thread().block_on(Server::start(""));
    let limiter =
        limiter("1000000/hour", default_store(&server.url()).on_failure(OnFailure::Refuse));
    let mut idle = Vec::new();
    for round in 0..6 {
        let runtime = one_thread();
        (0..2_000)
            .for_each(|_| assert!(runtime.block_on(limiter.check("key")).unwrap().is_allowed()));
        idle.extend((round % 2 == 0).then_some(runtime));
    }
    assert_eq!(one_thread().block_on(limiter.usage("key")).unwrap().used(), 12_000);
    assert_eq!(server.stat("cmdstat_hello:calls="), 1);
}

#[test]
fn a_clock_that_panics_fails_calls_and_leaves_none_waiting() {
    let runtime = one_thread();
    let server = runtime.block_on(Server::start(""));
    let store = RedisStore::open(server.url()).unwrap().clock(|| panic!("no time"));
    let limiter = limiter("1/min", store);
    for _ in 0..3 {
        assert_eq!(runtime.block_on(limiter.check("key")).unwrap_err().kind(), ErrorKind::Config);
    }
}
