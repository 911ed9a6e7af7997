//! Replicas share a ban, and one that has seen it keeps it whatever becomes of Redis.

use tower_sliding_window::{Limiter, OnFailure};

use crate::servers::{
    Server, admitted_at_once, charged_apart, eventually, limiter, patient, strict,
};
use crate::support::{Clock, secs};

const LOGINS: &str = "2/10s, ban 1h";

async fn ban_left(limiter: &Limiter, key: u64) -> Option<u64> {
    let decision = limiter.check_n(key, 0).await.unwrap();
    Some(decision.retry_after().filter(|_| decision.is_banned())?.as_secs())
}

#[tokio::test]
async fn each_replica_that_has_seen_a_ban_keeps_it_through_an_outage() {
    let (mut server, clock) = (Server::start("").await, Clock::default());
    let open =
        |policy| limiter(LOGINS, patient(&server.url()).clock(clock.reader()).on_failure(policy));
    let replicas = [OnFailure::LimitLocally, OnFailure::Refuse, OnFailure::Allow].map(open);
    assert_eq!(admitted_at_once(&replicas[..1], 0, 3).await, 2);
    for replica in &replicas {
        replica.ban(1, secs(3_600)).await.unwrap();
        assert_eq!(ban_left(replica, 0).await, Some(3_600));
    }
    server.kill();
    clock.advance(secs(600));
    for replica in &replicas {
        assert_eq!([ban_left(replica, 0).await, ban_left(replica, 1).await], [Some(3_000); 2]);
    }
    clock.advance(secs(3_000));
    assert_eq!([ban_left(&replicas[0], 0).await, ban_left(&replicas[2], 0).await], [None; 2]);
}

#[tokio::test]
async fn a_ban_that_starts_in_an_outage_reaches_the_others_with_its_own_end() {
    let (mut server, clock) = (Server::start("").await, Clock::default());
    let open = || limiter(LOGINS, patient(&server.url()).clock(clock.reader()));
    let replicas = [open(), open()];
    let _ = replicas[0].check(9).await.unwrap();
    server.kill();
    assert_eq!(admitted_at_once(&replicas[..1], 0, 5).await, 2);
    replicas[0].ban(1, secs(3_600)).await.unwrap();
    clock.advance(secs(600));
    server.restart().await;
    for key in [0, 1] {
        eventually("it is shared", async || ban_left(&replicas[1], key).await == Some(3_000)).await;
    }
}

#[tokio::test]
async fn a_ban_outlasts_an_eviction_but_not_a_reset_on_another_replica() {
    let (mut server, clock) =
        (Server::start("maxmemory-policy allkeys-lru").await, Clock::default());
    let open = || limiter(LOGINS, patient(&server.url()).clock(clock.reader()));
    let replicas = [open(), open()];
    for key in [0, 1] {
        admitted_at_once(&replicas[..1], key, 3).await;
    }
    server.run("FLUSHALL");
    clock.advance(secs(600));
    replicas[1].reset(1).await.unwrap();
    assert_eq!(
        [ban_left(&replicas[0], 0).await, ban_left(&replicas[0], 1).await],
        [Some(3_000), None]
    );
    server.kill();
    assert_eq!(ban_left(&replicas[0], 1).await, None);
}

#[tokio::test]
async fn a_key_lives_as_long_as_its_ban_and_then_drops_it() {
    for entries in [2, 600] {
        let server = Server::start("").await;
        let limiter = limiter(&format!("{entries}/min, ban 1h"), strict(&server.url()));
        let mut charges = charged_apart(&limiter, 0.into(), entries, 1).await;
        assert!(limiter.check(0).await.unwrap().is_banned());
        let lasts = || server.query::<u64>(&format!("TTL {}", server.keys()[0])) > 3_500;
        assert!(lasts());
        charges.remove(0).settle(70_000).await.unwrap();
        limiter.set_quota("9/s".parse().unwrap());
        assert!(ban_left(&limiter, 0).await.is_some() && lasts());
    }

    let (server, clock) = (Server::start("").await, Clock::default());
    let limiter = limiter(LOGINS, strict(&server.url()).clock(clock.reader()));
    admitted_at_once(std::slice::from_ref(&limiter), 0, 3).await;
    let extra_bytes = || server.stored(&server.keys()[0])[0][7];
    assert_eq!(extra_bytes(), 23);
    clock.advance(secs(3_600));
    assert_eq!((limiter.check(0).await.unwrap().remaining(), extra_bytes()), (1, 0));
}

#[tokio::test]
async fn a_stored_ban_opens_whole() {
    // An empty log of format 2, whose note is a ban until 3,600 s.
    const STORED: &str = "7377320404000017393000000000000000000000000000000000b9aa\
                          0000000000000000000000000000000100a493d6000000ffffffffffffff";
    let (server, clock) = (Server::start("").await, Clock::default());
    let limiter = limiter(LOGINS, strict(&server.url()).clock(clock.reader()));
    let _ = limiter.check(0).await.unwrap();
    let bytes = (0..STORED.len()).step_by(2).map(|at| u8::from_str_radix(&STORED[at..at + 2], 16));
    let bytes: Vec<_> = bytes.map(Result::unwrap).collect();
    redis::cmd("SET").arg(&server.keys()[0]).arg(bytes).exec(&mut server.admin()).unwrap();
    clock.advance(secs(600));
    assert_eq!(ban_left(&limiter, 0).await, Some(3_000));
}
