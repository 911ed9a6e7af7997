//! A server that evicts logs frees nobody whom a replica knows.

use tower_sliding_window::{Limiter, OnFailure};

use crate::relay::Relay;
use crate::servers::{Server, admitted_at_once, default_store, limiter, manual_acl};
use crate::support::{Clock, Logs, secs};

async fn admitted(limiter: &Limiter, key: u64, calls: usize) -> usize {
    admitted_at_once(std::slice::from_ref(limiter), key, calls).await
}

#[tokio::test]
async fn blocked_clients_stay_blocked_through_a_flood_until_a_reset() {
    for policy in ["volatile-lru", "allkeys-lru"] {
        let logs = Logs::capture(tracing::Level::ERROR);
        let server = Server::start(&format!("maxmemory 32mb\nmaxmemory-policy {policy}")).await;
        let replica = || limiter("5/day", default_store(&server.url()).timeout(secs(20)));
        let (a, b) = (replica(), replica());
        for client in 0..100 {
            assert_eq!(admitted(&b, client, 3).await + admitted(&a, client, 3).await, 5);
        }
        assert_eq!(admitted(&a, 100, 3).await, 3);

        // The other keys are written directly, which is far quicker in a debug build. Redis evicts
        // by sampling, so a few logs escape for a very long time.
        let (mut others, value) = (0, "x".repeat(200));
        while others < 400_000 || server.query::<Vec<String>>("KEYS sliding*").len() > 25 {
            let mut flood = redis::pipe();
            (others..others + 10_000).for_each(|key| _ = flood.set_ex(key, &value, 999));
            flood.exec(&mut server.admin()).unwrap();
            others += 10_000;
            assert!(others < 3_000_000, "the logs were not evicted");
        }

        for client in 0..100 {
            let refusal = a.check(client).await.unwrap();
            assert!(refusal.retry_after().is_some_and(|wait| wait > secs(86_000)), "{refusal:?}");
        }
        assert_eq!(a.usage(100).await.unwrap().used(), 3);
        assert_eq!(admitted(&a, 100, 5).await, 2, "its own admissions still count");
        assert_eq!(logs.count("has lost a live log"), 1);
        assert!(
            logs.text().lines().all(|line| line.contains(policy) && line.contains("noeviction"))
        );

        server.run("CONFIG SET maxmemory 0");
        for client in [0, 1, 100] {
            replica().reset(client).await.unwrap();
            assert_eq!(admitted(&a, client, 6).await, 5);
        }
        assert_eq!(admitted(&a, 2, 1).await, 0);
    }
}

#[tokio::test]
async fn a_lost_log_counts_under_every_policy_and_no_longer_than_its_window() {
    let server = Server::start("maxmemory-policy allkeys-lfu").await;
    for policy in [OnFailure::LimitLocally, OnFailure::Refuse, OnFailure::Allow] {
        let clock = Clock::default();
        let store = default_store(&server.url()).timeout(secs(20)).clock(clock.reader());
        let limiter = limiter("5/min", store.on_failure(policy));
        clock.set(secs(1));
        assert_eq!(admitted(&limiter, 0, 4).await, 4);
        for (second, room) in [(10, 1), (20, 0), (61, 4), (70, 1)] {
            server.run("FLUSHALL");
            clock.set(secs(second));
            assert_eq!(admitted(&limiter, 0, room).await, room, "{policy:?} at {second}");
            assert_eq!(admitted(&limiter, 0, 1).await, 0, "{policy:?} at {second}");
        }
        server.run("FLUSHALL");
    }
}

#[tokio::test]
async fn a_reset_of_a_log_that_is_gone_frees_its_client_for_as_long_as_the_quota_remembers() {
    let server = Server::start("maxmemory-policy allkeys-lru").await;
    let replica = || limiter("1/30d", default_store(&server.url()).timeout(secs(20)));
    let a = replica();
    assert_eq!(admitted(&a, 0, 2).await, 1);
    server.run("FLUSHALL");
    replica().reset(0).await.unwrap();
    assert!(server.query::<u64>(&format!("TTL {}", server.keys()[0])) > 29 * 86_400);
    assert_eq!(admitted(&a, 0, 2).await, 1);
}

#[tokio::test]
async fn a_removed_log_is_gone_only_if_the_server_says_that_it_never_evicts() {
    let silent = manual_acl().replace(" +info", "");
    let server = Server::start(&format!("user silent on >pw{silent}")).await;
    for (login, room) in [("", 2), ("silent:pw@", 0)] {
        let url = format!("redis://{login}127.0.0.1:{}", server.port);
        let limiter = limiter("2/day", default_store(&url).timeout(secs(20)));
        assert_eq!(admitted(&limiter, 0, 3).await, 2);
        server.run("FLUSHALL");
        assert_eq!(admitted(&limiter, 0, 3).await, room);
        server.run("FLUSHALL");
    }
}

#[tokio::test]
async fn the_policy_is_read_where_scripts_may_not_run_info() {
    let (logs, server) = (Logs::capture(tracing::Level::ERROR), Server::start("").await);
    let relay = Relay::before(server.port);
    // The changed script has another hash, so each run comes with its source.
    relay.rewrite(|mut command| {
        if command[0] == b"EVAL" {
            command[1] = String::from_utf8_lossy(&command[1]).replace("'INFO'", "'AUTH'").into();
        }
        command
    });
    let limiter = limiter("2/day", default_store(&relay.url).timeout(secs(20)));
    assert_eq!(admitted(&limiter, 0, 3).await, 2);
    for (policy, room, lines) in [("noeviction", 2, 0), ("allkeys-lru", 0, 1)] {
        server.run(&format!("CONFIG SET maxmemory-policy {policy}"));
        server.run("FLUSHALL");
        assert_eq!(
            (admitted(&limiter, 0, 3).await, logs.count("has lost a live log")),
            (room, lines)
        );
    }
}
