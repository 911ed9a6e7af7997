//! A group is one atomic step on one server, and is all or nothing on anything else.

use futures_util::future::join_all;
use tower_sliding_window::{Charge, ErrorKind, Limiter, OnFailure, RedisStore, Store};

use crate::cluster::{cluster, one_node_cluster};
use crate::relay::Relay;
use crate::servers::{Server, eventually, patient, strict};
use crate::support::{colleagues_refused, named, panic_message, used};

/// Three limits, of which the last is the tightest.
fn limits(store: &RedisStore) -> [Limiter; 3] {
    [("a", "99/hour"), ("b", "99/hour"), ("c", "5/hour")]
        .map(|(name, text)| named(name, text, store))
}

async fn charge(limits: &[Limiter], key: u64) -> Charge {
    Limiter::charge_all(limits.iter().map(|limiter| limiter.ask(key))).await.unwrap()
}

async fn each_used(limits: &[Limiter], key: u64) -> Vec<u64> {
    join_all(limits.iter().map(|limiter| used(limiter, key))).await
}

/// Two replicas race for one key.
async fn assert_all_or_nothing(open: impl Fn() -> RedisStore) {
    let (replicas, key) = ([limits(&open()), limits(&open())], fastrand::u64(..));
    let charges =
        join_all(replicas.iter().cycle().take(40).map(|limits| charge(limits, key))).await;
    assert!(charges.iter().all(|charge| !charge.decision().is_local()));
    assert_eq!(charges.iter().filter(|charge| charge.decision().is_allowed()).count(), 5);
    assert_eq!(each_used(&replicas[0], key).await, [5; 3]);
}

#[tokio::test]
async fn on_one_server_a_group_is_one_run_and_a_refused_one_writes_nothing() {
    let server = Server::start("").await;
    assert_all_or_nothing(|| strict(&server.url())).await;
    let limits = limits(&strict(&server.url()));
    for _ in 0..4 {
        let _ = charge(&limits, 0).await;
    }
    for is_allowed in [true, false] {
        server.run("CONFIG RESETSTAT");
        assert_eq!(charge(&limits, 0).await.decision().is_allowed(), is_allowed);
        let writes = server.stat("cmdstat_setrange:calls=") + server.stat("cmdstat_set:calls=");
        assert_eq!(
            (server.stat("cmdstat_evalsha:calls="), writes),
            (1, if is_allowed { 3 } else { 0 })
        );
    }
}

#[tokio::test]
async fn the_largest_groups_fit_in_a_batch() {
    let server = Server::start("").await;
    let store = strict(&server.url());
    let limits = (1..=32)
        .map(|it| named(&it.to_string(), &format!("{it}/s, 40/min, 50/hour, 60/day"), &store));
    let limits: Vec<_> = limits.collect();
    let charges = join_all((0..100).map(|key| charge(&limits, key))).await;
    assert!(charges.iter().all(|charge| charge.decision().is_allowed()));
}

#[tokio::test]
async fn a_key_at_its_own_limit_never_gets_its_colleagues_refused() {
    for server in [Server::start("").await, one_node_cluster().await] {
        let store = strict(&server.url());
        let (own, org) = (named("own", "1/s", &store), named("org", "1/s", &store));
        assert_eq!(colleagues_refused(&own, &org).await, 0);
    }
}

#[tokio::test]
async fn across_slots_and_behind_proxies_a_group_is_charged_and_taken_back() {
    let nodes = cluster("").await;
    assert_all_or_nothing(|| strict(&nodes[0].url())).await;

    let node = one_node_cluster().await;
    let hiding_shards = Relay::before(node.port);
    hiding_shards.claim("mode", "cluster", "standalone").reject("CLUSTER", "ERR unknown command");
    assert_all_or_nothing(|| strict(&hiding_shards.url)).await;
    let without_hello = Relay::before(node.port);
    without_hello.reject("HELLO", "ERR unknown command 'HELLO'");
    assert_all_or_nothing(|| strict(&without_hello.url)).await;
}

#[tokio::test]
async fn a_hash_tag_makes_a_group_one_run_on_a_cluster_until_its_slot_is_on_the_move() {
    let nodes = cluster("").await;
    let (from, to) = (&nodes[2], &nodes[1]);
    let open = || strict(&from.url()).prefix("{a}");
    let limits = limits(&open());
    let _ = charge(&limits, 0).await;
    from.run("CONFIG RESETSTAT");
    let _ = charge(&limits, 0).await;
    assert_eq!(from.stat("cmdstat_evalsha:calls="), 1);

    let slot: u16 = from.query("CLUSTER KEYSLOT {a}");
    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", from.query::<String>("CLUSTER MYID")));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", to.query::<String>("CLUSTER MYID")));
    from.run(&format!("MIGRATE 127.0.0.1 {} {} 0 5000", to.port, from.keys()[0]));
    assert_eq!(charge(&limits, 0).await.decision().remaining(), 2);
    assert_all_or_nothing(open).await;
}

#[tokio::test]
async fn a_group_whose_caller_has_left_is_taken_back() {
    for server in [Server::start("").await, one_node_cluster().await] {
        let relay = Relay::before(server.port);
        relay.claim("mode", "cluster", "standalone").reject("CLUSTER", "ERR unknown command");
        let limits = limits(&strict(&relay.url));
        let _ = charge(&limits, 0).await;
        relay.hold_replies(true);
        tokio::select! {
            _ = charge(&limits, 1) => unreachable!("its reply is held"),
            () = eventually("it has run", async || server.keys().len() == 6) => {}
        }
        relay.hold_replies(false);
        eventually("it is taken back", async || each_used(&limits, 1).await == [0; 3]).await;
    }
}

#[tokio::test]
async fn in_an_outage_a_group_follows_the_policy_as_a_whole() {
    let mut server = Server::start("").await;
    let open = |policy| limits(&patient(&server.url()).on_failure(policy));
    let [local, refusing, allowing] =
        [OnFailure::LimitLocally, OnFailure::Refuse, OnFailure::Allow].map(open);
    for limits in [&local, &local, &refusing, &allowing] {
        let _ = charge(limits, 0).await;
    }
    server.kill();
    let decisions = join_all((0..9).map(|_| charge(&local, 0))).await;
    assert_eq!(decisions.iter().filter(|charge| charge.decision().is_allowed()).count(), 3);
    let last = local[0].check(0).await.unwrap();
    assert_eq!((last.is_local(), last.remaining()), (true, 93), "refused groups charged nothing");

    let refused = Limiter::charge_all(refusing.iter().map(|limiter| limiter.ask(0))).await;
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::StoreUnavailable);
    assert!(charge(&allowing, 0).await.decision().is_allowed());
}

#[tokio::test]
async fn a_damaged_log_fails_its_group_and_charges_no_other() {
    let server = Server::start("").await;
    let limits = limits(&strict(&server.url()));
    let _ = charge(&limits, 0).await;
    server.run(&format!("SET {} junk", server.query::<Vec<String>>("KEYS *:b:*")[0]));
    let failing = Limiter::charge_all(limits.iter().map(|limiter| limiter.ask(0)));
    let (failed, other) = tokio::join!(failing, charge(&limits, 1));
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::StoreDamaged);
    assert!(other.decision().is_allowed());
    assert_eq!([used(&limits[0], 0).await, used(&limits[2], 0).await], [1, 1]);
}

#[tokio::test]
async fn a_group_that_a_lost_log_refuses_is_taken_back_from_the_others() {
    let server = Server::start("maxmemory-policy allkeys-lru").await;
    let limits = limits(&patient(&server.url()));
    join_all((0..5).map(|_| charge(&limits, 0))).await;
    server.run(&format!("DEL {}", server.query::<Vec<String>>("KEYS *:c:*")[0]));
    assert!(!charge(&limits, 0).await.decision().is_allowed());
    assert_eq!(each_used(&limits, 0).await, [5; 3]);
}

#[tokio::test]
async fn a_setting_cannot_part_a_store_from_its_clones_but_a_prefix_can() {
    let server = Server::start("").await;
    let store = strict(&server.url());
    store.verify().await.unwrap();
    let store = store.prefetch(std::time::Duration::from_millis(100));
    assert!(
        panic_message(|| store.clone().on_failure(OnFailure::Allow)).contains("`RedisStore::open`")
    );

    let id = |store: &RedisStore| store.extended().unwrap().id();
    assert_eq!(id(&store.clone().prefix("sliding-window:")), id(&store));
    let other = store.clone().prefix("other:").on_failure(OnFailure::Allow);
    for (store, is_allowed) in [(&store, true), (&other, true), (&store, false)] {
        assert_eq!(named("api", "1/hour", store).check(7).await.unwrap().is_allowed(), is_allowed);
    }
}
