//! Replicas share their slots in flight, as leases that outlive neither a charge nor a replica.

use futures_util::future::join_all;
use tower_sliding_window::{Charge, Limiter, SlidingWindowLayer, key};

use crate::relay::Relay;
use crate::servers::{Server, eventually, limiter, patient, strict};
use crate::support::{Clock, millis, secs, statuses, used};

fn replica(url: &str, clock: &Clock) -> Limiter {
    limiter("4 in flight", patient(url).clock(clock.reader()))
}

async fn take(streams: &Limiter, slots: usize) -> Vec<Charge> {
    let charges = join_all((0..slots).map(|_| streams.charge(key::Global, 1))).await;
    charges.into_iter().map(Result::unwrap).filter(|it| it.decision().is_allowed()).collect()
}

async fn until_in_flight(streams: &Limiter, slots: u64) {
    let is_so = async || streams.usage(key::Global).await.is_ok_and(|it| it.used() == slots);
    eventually(&format!("{slots} slots are in flight"), is_so).await;
}

/// Moves the clock on by a third of a lease, and waits for the renewal that this brings.
async fn renew(server: &Server, clock: &Clock) {
    let stored = || server.stored(&server.keys()[0]);
    let before = stored();
    clock.advance(secs(10));
    eventually("the lease is renewed", async || stored() != before).await;
}

#[tokio::test]
async fn replicas_share_the_slots_and_a_waiter_gets_one_that_another_frees() {
    let server = Server::start("").await;
    let (a, b) = (
        limiter("4 in flight", strict(&server.url())),
        limiter("4 in flight", strict(&server.url())),
    );
    let (on_a, on_b) = (take(&a, 3).await, take(&b, 9).await);
    assert_eq!((on_a.len(), on_b.len()), (3, 1));
    let layer = SlidingWindowLayer::new(b.clone(), key::Global).max_wait(secs(60));
    let runs = server.stat("cmdstat_evalsha:calls=");
    let free = async {
        eventually("it waits", async || server.stat("cmdstat_evalsha:calls=") > runs + 1).await;
        drop(on_a);
    };
    assert_eq!(tokio::join!(statuses(&layer, &["/"]), free).0, [200]);
    until_in_flight(&a, 1).await;
}

#[tokio::test]
async fn a_long_stream_keeps_its_slot_and_frees_it_at_once() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let streams = replica(&server.url(), &clock);
    let held = streams.charge(key::Global, 3).await.unwrap();
    for _ in 0..6 {
        renew(&server, &clock).await;
        assert_eq!(used(&streams, key::Global).await, 3);
    }
    drop(held);
    until_in_flight(&streams, 0).await;
}

#[tokio::test]
async fn a_dead_replicas_slots_come_back_within_the_lease() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let (relay, survivor) = (Relay::before(server.port), replica(&server.url(), &clock));
    let _stranded = take(&replica(&relay.url, &clock), 4).await;
    drop(relay);
    clock.advance(secs(29));
    assert_eq!(take(&survivor, 9).await.len(), 0);
    clock.advance(secs(1));
    assert_eq!(take(&survivor, 9).await.len(), 4);
}

#[tokio::test]
async fn a_slot_that_is_freed_during_its_renewal_is_freed_once() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let (relay, other) = (Relay::before(server.port), replica(&server.url(), &clock));
    let held = take(&replica(&relay.url, &clock), 1).await;
    relay.hold_replies(true);
    renew(&server, &clock).await;
    let _kept = take(&other, 2).await;
    drop(held);
    relay.hold_replies(false);
    until_in_flight(&other, 2).await;
}

#[tokio::test]
async fn a_renewal_whose_reply_is_lost_counts_twice_until_the_lease_is_up() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let (relay, other) = (Relay::before(server.port), replica(&server.url(), &clock));
    let held = take(&replica(&relay.url, &clock), 1).await;
    relay.lose_next_reply();
    renew(&server, &clock).await;
    eventually("it is tried again", async || {
        clock.advance(millis(50));
        used(&other, key::Global).await == 2
    })
    .await;
    drop(held);
    eventually("all is free", async || {
        clock.advance(secs(1));
        used(&other, key::Global).await == 0
    })
    .await;
}

#[tokio::test]
async fn in_an_outage_a_replica_counts_its_own_slots_and_tells_redis_afterwards() {
    let (mut server, clock) = (Server::start("").await, Clock::default());
    let (streams, other) = (replica(&server.url(), &clock), replica(&server.url(), &clock));
    let mut before = take(&streams, 3).await;
    server.kill();
    before.pop();
    let during = take(&streams, 9).await;
    assert_eq!(during.len(), 2);

    // It comes back empty.
    server.restart().await;
    clock.advance(secs(10));
    until_in_flight(&other, 4).await;
    drop((before, during));
    until_in_flight(&other, 0).await;
}

#[tokio::test]
async fn a_renewal_does_not_undo_a_reset() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let streams = replica(&server.url(), &clock);
    let _held = take(&streams, 1).await;
    replica(&server.url(), &clock).reset(key::Global).await.unwrap();
    server.run("CONFIG RESETSTAT");
    clock.advance(secs(10));
    eventually("it is renewed and undone", async || server.stat("cmdstat_evalsha:calls=") == 2)
        .await;
    assert_eq!(used(&streams, key::Global).await, 0);
}
