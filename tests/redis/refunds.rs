//! A refund that was earned is applied once, whatever becomes of its caller or of Redis.

use futures_util::future::join_all;
use tower_sliding_window::{Limiter, SlidingWindowLayer, key};

use crate::relay::Relay;
use crate::servers::{Server, default_store, eventually, limiter, one_thread, strict};
use crate::support::{Logs, millis, request, secs, send, with_header};

async fn until_used(limiter: &Limiter, keys: impl Iterator<Item = String> + Clone, expected: u64) {
    let is_settled = async || {
        let usages = join_all(keys.clone().map(|key| limiter.usage(key))).await;
        usages.into_iter().all(|usage| usage.is_ok_and(|usage| usage.used() == expected))
    };
    eventually("the refunds have run", is_settled).await;
}

fn users(count: u32) -> impl Iterator<Item = String> + Clone {
    (0..count).map(|user| user.to_string())
}

#[tokio::test]
async fn a_refund_survives_its_dropped_response() {
    let server = Server::start("").await;
    // With time frozen the entries are alike, so a second refund would find one to remove.
    let limiter = limiter("5/15m", strict(&server.url()).clock(|| secs(1)));
    let (earned, mut earnings) = tokio::sync::mpsc::unbounded_channel();
    let layer = SlidingWindowLayer::new(limiter.clone(), key::Header::new("user"))
        .refund_if(move |_| earned.send(()).is_ok());
    for user in users(300) {
        let _ = limiter.check(&user).await.unwrap();
        let response = send(&layer, with_header(request("/"), "user", &user));
        tokio::select! {
            biased;
            _ = earnings.recv() => {}
            _ = response => earnings.recv().await.unwrap(),
        }
    }
    until_used(&limiter, users(300), 1).await;
}

#[test]
fn a_refund_survives_its_runtime_and_its_store() {
    let server = one_thread().block_on(Server::start(""));
    let replica = || limiter("5/15m", strict(&server.url()));
    let charge = one_thread().block_on(replica().charge("0", 3)).unwrap();
    drop(charge.refund());
    one_thread().block_on(until_used(&replica(), users(1), 0));
}

#[tokio::test]
async fn refunds_wait_out_a_restart() {
    let logs = Logs::capture(tracing::Level::WARN);
    let mut server = Server::start("").await;
    let limiter =
        limiter("5/15m", default_store(&server.url()).timeout(secs(20)).clock(|| secs(1)));
    let charges = join_all(users(200).map(async |user| {
        let _ = limiter.check(&user).await.unwrap();
        limiter.charge(user, 1).await.unwrap()
    }));
    let charges = charges.await;
    server.run("SAVE");
    server.kill();
    for charge in charges {
        charge.refund().await.expect("it is kept, and its caller goes on");
    }
    server.restart().await;
    until_used(&limiter, users(200), 1).await;
    assert_eq!(logs.count("refund was lost"), 0);
}

#[tokio::test]
async fn a_refund_that_a_full_server_turns_away_is_sent_again() {
    let server = Server::start("").await;
    let limiter = limiter("5/15m", strict(&server.url()));
    let charge = limiter.charge("0", 2).await.unwrap();
    server.run("CONFIG SET maxmemory 1");
    charge.refund().await.unwrap();
    server.run("CONFIG SET maxmemory 0");
    until_used(&limiter, users(1), 0).await;
}

#[tokio::test]
async fn a_refund_whose_reply_is_lost_is_logged_also_with_nobody_waiting() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    for is_awaited in [true, false] {
        let logs = Logs::capture(tracing::Level::WARN);
        let charge = limiter("5/15m", strict(&relay.url)).charge("key", 1).await.unwrap();
        relay.lose_next_reply();
        if is_awaited {
            charge.refund().await.unwrap_err();
        } else {
            // The server is frozen, so that the caller has gone before the reply is lost.
            server.signal("STOP");
            std::thread::spawn(|| drop(charge.refund())).join().unwrap();
            server.signal("CONT");
        }
        eventually("it is logged", async || logs.count("refund was lost") == 1).await;
    }
}

#[tokio::test]
async fn a_check_that_was_given_up_during_a_pause_is_taken_back() {
    let server = Server::start("").await;
    let limiter = limiter("5/15m", default_store(&server.url()));
    let layer = SlidingWindowLayer::new(limiter.clone(), key::Header::new("user"))
        .refund_if(|response| response.status.is_success());
    let _ = limiter.check("warm-up").await.unwrap();
    server.run("CLIENT PAUSE 400");
    let logins =
        users(20).map(async |user| send(&layer, with_header(request("/"), "user", &user)).await);
    assert!(join_all(logins).await.iter().all(|response| response.status() == 200));
    eventually("the late checks have run", async || server.keys().len() > 1).await;
    until_used(&limiter, users(20), 0).await;
}

#[tokio::test]
async fn a_check_whose_caller_left_before_the_answer_is_taken_back() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    let limiter = limiter("5/15m", strict(&relay.url));
    let _ = limiter.check("0").await.unwrap();
    relay.hold_replies(true);
    let has_run =
        eventually("the check has run", async || server.stat("cmdstat_setrange:calls=") == 1);
    tokio::select! {
        _ = limiter.check("0") => unreachable!("its reply is held"),
        () = has_run => {}
    }
    relay.hold_replies(false).delay(millis(1));
    until_used(&limiter, users(1), 1).await;
}
