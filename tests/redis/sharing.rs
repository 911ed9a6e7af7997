//! Callers of one key share a step of the script, and each gets the answer that it would alone.

use std::cmp::Reverse;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tower_sliding_window::{Charge, ErrorKind, Limiter, MemoryStore};

use crate::servers::{Server, eventually, limiter, strict};
use crate::support::{Clock, millis, quota, used};

/// Makes the calls at once, and returns them in an order in which they can have been decided: by
/// the room that each found. Of those who found the same, the refused come first.
async fn at_once(limiter: &Limiter, calls: Vec<(u64, u64)>) -> Vec<((u64, u64), Charge)> {
    let charges = join_all(calls.iter().map(|&(key, cost)| limiter.charge(key, cost))).await;
    let mut calls: Vec<_> =
        calls.into_iter().zip(charges.into_iter().map(Result::unwrap)).collect();
    calls.sort_by_key(|&((_, cost), ref charge)| {
        let (is_allowed, remaining) =
            (charge.decision().is_allowed(), charge.decision().remaining());
        (Reverse(remaining + if is_allowed { cost } else { 0 }), is_allowed, Reverse(cost))
    });
    calls
}

#[tokio::test]
async fn every_caller_gets_the_memory_stores_answer_and_can_refund() {
    let (server, mut rng) = (Server::start("").await, fastrand::Rng::with_seed(13));
    let quotas = ["40/s", "3000/20s", "150/s, 900/10s", "400/2s @ 100ms", "200/s, ban 2s"];
    for (text, max_cost) in quotas.into_iter().flat_map(|text| [(text, 1), (text, 9)]) {
        let clock = Clock::default();
        let store = strict(&server.url()).prefix(format!("{text}{max_cost}"));
        let redis = limiter(text, store.clock(clock.reader()));
        let memory =
            Limiter::with_store("test", quota(text), MemoryStore::new().clock(clock.reader()));
        let (mut admitted, mut refused) = (Vec::new(), 0);
        for _ in 0..150 {
            clock.advance(millis(rng.u64(..200)));
            // Key 0 gets half of the calls, and the others mostly come alone.
            let calls = 0..if rng.bool() { rng.u8(..12) } else { rng.u8(..) };
            let call = |_| (u64::from(rng.bool()) * rng.u64(..60), rng.u64(1..=max_cost));
            let calls = calls.map(call).collect();

            // These are sent in the same runs as the checks, and ahead of them.
            let mut settlements = Vec::new();
            for _ in 0..rng.usize(..8).min(admitted.len()) {
                let at = admitted.len() - 1 - rng.usize(..admitted.len().min(300));
                let (charge, expected): (Charge, Charge) = admitted.remove(at);
                let cost = rng.u64(..3);
                settlements.extend([charge.settle(cost), expected.settle(cost)]);
            }
            for ((key, cost), charge) in at_once(&redis, calls).await {
                let expected = memory.charge(key, cost).await.unwrap();
                assert_eq!(charge.decision(), expected.decision(), "{text}: {cost} of key {key}");
                if charge.decision().is_allowed() {
                    admitted.push((charge, expected));
                } else {
                    refused += 1;
                }
            }
            join_all(settlements).await.into_iter().for_each(Result::unwrap);
        }
        assert!(refused > 0 && admitted.len() > 500, "{text}");
    }
}

#[tokio::test]
async fn a_crowd_costs_the_server_a_few_writes_whatever_its_costs() {
    for (config, max_cost) in [("", 1), ("", 1_000), ("cluster-enabled yes", 1)] {
        let server = Server::start(config).await;
        if !config.is_empty() {
            server.run("CLUSTER ADDSLOTSRANGE 0 16383");
            eventually("the cluster is up", async || server.says("CLUSTER INFO", "state:ok")).await;
        }
        let limiter = limiter("999999999/hour", strict(&server.url()));
        let _ = limiter.check(1).await.unwrap();
        // The calls gather while the server is frozen.
        server.signal("STOP");
        let costs = (1..=max_cost).cycle().take(3_000);
        let checks = join_all(costs.clone().map(|cost| limiter.check_n(0, cost)));
        let thaw = tokio::task::yield_now().map(|()| server.signal("CONT"));
        let (decisions, ()) = tokio::join!(tokio::task::unconstrained(checks), thaw);
        assert!(decisions.into_iter().all(|decision| decision.unwrap().is_allowed()));
        assert_eq!(used(&limiter, 0).await, costs.sum::<u64>());
        let writes =
            ["set", "setrange", "lset"].map(|it| server.stat(&format!("cmdstat_{it}:calls=")));
        assert!(writes.iter().sum::<u64>() < 100, "{writes:?}");
    }
}

#[tokio::test]
async fn a_damaged_key_fails_its_whole_crowd_and_no_other() {
    let server = Server::start("").await;
    let limiter = limiter("999/hour", strict(&server.url()));
    let _ = limiter.check(0).await.unwrap();
    server.run(&format!("SET {} junk", server.keys()[0]));
    let answers = join_all((0..400).map(|call| limiter.check(call % 2))).await;
    for pair in answers.chunks(2) {
        assert_eq!(pair[0].as_ref().unwrap_err().kind(), ErrorKind::StoreDamaged);
        assert!(pair[1].as_ref().unwrap().is_allowed());
    }
    assert_eq!(used(&limiter, 1).await, 200);
}

#[tokio::test]
async fn callers_who_leave_a_crowd_are_not_charged_even_if_their_answers_have_come() {
    let server = Server::start("").await;
    let limiter = limiter("999/hour", strict(&server.url()));
    let mut checks: Vec<_> = (0..100).map(|_| Box::pin(limiter.check(0))).collect();
    server.signal("STOP");
    let ask_all = async { checks.iter_mut().all(|check| check.now_or_never().is_none()) };
    assert!(tokio::task::unconstrained(ask_all).await);
    server.signal("CONT");
    eventually("all are admitted", async || used(&limiter, 0).await == 100).await;
    checks.truncate(30);
    assert!(join_all(checks).await.into_iter().all(|it| it.unwrap().is_allowed()));
    assert_eq!(used(&limiter, 0).await, 30);
}
