//! A settlement is applied at most once, and one that was not yet sent waits out an outage.

use futures_util::future::join_all;

use crate::relay::Relay;
use crate::servers::{Server, eventually, limiter, one_thread, patient, strict};
use crate::support::{Logs, secs, used};

#[tokio::test]
async fn settlements_count_here_at_once_in_an_outage_and_on_redis_afterwards() {
    let mut server = Server::start("").await;
    let (limiter, other) =
        (limiter("1000/hour", patient(&server.url())), limiter("1000/hour", strict(&server.url())));
    let charges = join_all((0..200).map(|key| limiter.charge(key, 100))).await;
    server.run("SAVE");
    server.kill();
    assert!(limiter.check("probe").await.unwrap().is_local());
    for (key, charge) in charges.into_iter().enumerate() {
        charge.unwrap().settle([40, 1_500][key % 2]).await.expect("it is kept");
    }
    assert_eq!(limiter.check(0).await.unwrap().remaining(), 959);
    assert!(!limiter.check(1).await.unwrap().is_allowed());

    server.restart().await;
    eventually("they have run", async || {
        let usages = join_all((0..200).map(|key| other.usage(key))).await;
        usages
            .into_iter()
            .zip([40, 1_500].iter().cycle())
            .all(|(usage, it)| usage.is_ok_and(|usage| usage.used() == *it))
    })
    .await;
}

#[test]
fn a_settlement_survives_its_runtime_and_its_store() {
    let server = one_thread().block_on(Server::start(""));
    let replica = || limiter("1000/hour", strict(&server.url()));
    drop(one_thread().block_on(replica().charge(0, 100)).unwrap().settle(700));
    one_thread().block_on(eventually("it has run", async || used(&replica(), 0).await == 700));
}

#[tokio::test]
async fn a_settlement_whose_reply_is_lost_is_not_sent_again() {
    let server = Server::start("").await;
    let relay = Relay::before(server.port);
    for cost in [40, 700] {
        let logs = Logs::capture(tracing::Level::WARN);
        // With time frozen the entries are alike, so a second refund would find units to remove.
        let limiter = limiter("1000/hour", patient(&relay.url).clock(|| secs(1)));
        let _ = limiter.check_n(cost, 100).await.unwrap();
        let charge = limiter.charge(cost, 100).await.unwrap();
        relay.lose_next_reply();
        charge.settle(cost).await.unwrap_err();
        assert_eq!((used(&limiter, cost).await, logs.count("or a settlement")), (100 + cost, 1));
    }
}

#[tokio::test]
async fn a_check_never_passes_a_settlement_of_its_own_key_in_a_backlog() {
    let server = Server::start("").await;
    let limiter = limiter("1000/hour", strict(&server.url()));
    let charges = join_all((0..2_000).map(|key| limiter.charge(key, 1))).await;
    server.signal("STOP");
    charges.into_iter().for_each(|charge| drop(charge.unwrap().settle(5_000)));
    let thaw = async { server.signal("CONT") };
    let (decision, ()) = tokio::join!(limiter.check(1_999), thaw);
    assert!(!decision.unwrap().is_allowed());
}
