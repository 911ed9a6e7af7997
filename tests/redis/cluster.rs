//! The store spreads keys over a cluster, and follows them when they move.

use futures_util::future::join_all;
use tower_sliding_window::RedisStore;
use tower_sliding_window::store::conformance;

use crate::hosted::assert_exact;
use crate::load::Load;
use crate::servers::{Server, default_store, eventually, free_port, limiter, strict};
use crate::support::Logs;

pub fn cluster_config() -> String {
    format!("cluster-enabled yes\ncluster-port {}\ncluster-node-timeout 2000", free_port())
}

pub async fn take_every_slot(node: &Server) {
    node.run("CLUSTER ADDSLOTSRANGE 0 16383");
    eventually("the node is up", async || node.says("CLUSTER INFO", "cluster_state:ok")).await;
}

pub async fn one_node_cluster() -> Server {
    let node = Server::start(&cluster_config()).await;
    take_every_slot(&node).await;
    node
}

/// Three primaries, and then a replica of the first.
pub async fn cluster(config: &str) -> Vec<Server> {
    let mut nodes: Vec<Server> = Vec::new();
    for slots in ["0 5460", "5461 10922", "10923 16383", ""] {
        let node = Server::start(&format!("{}\n{config}", cluster_config())).await;
        let (_, bus): (String, u16) = node.query("CONFIG GET cluster-port");
        if !slots.is_empty() {
            node.run(&format!("CLUSTER ADDSLOTSRANGE {slots}"));
        }
        node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", nodes.len() + 1));
        for other in &nodes {
            other.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", node.port));
        }
        nodes.push(node);
    }
    let is_up = |node: &Server| node.says("CLUSTER INFO", "cluster_state:ok");
    eventually("the cluster is up", async || nodes.iter().all(is_up)).await;
    nodes[3].run(&format!("CLUSTER REPLICATE {}", id(&nodes[0])));
    eventually("all know the replica", async || {
        nodes[0].says("INFO replication", "state=online")
            && nodes.iter().all(|node| node.says("CLUSTER NODES", "slave"))
    })
    .await;
    nodes
}

pub fn id(node: &Server) -> String {
    node.query("CLUSTER MYID")
}

#[tokio::test]
async fn conforms_and_spreads_its_keys() {
    let nodes = cluster("").await;
    // A plain URL of any node will do, even a replica's.
    conformance::run(|clock| strict(&nodes[3].url()).clock(clock)).await;

    let url = format!("redis+cluster://127.0.0.1:{},127.0.0.1:{}", free_port(), nodes[1].port);
    let limiter = limiter("3/min", strict(&url));
    let keys = ["a", "{x}", "}", ""].map(String::from).into_iter();
    let keys: Vec<_> = keys.chain((0..200).map(|key| format!("{{x}}{key}"))).collect();
    for remaining in [2, 1, 0] {
        for decision in join_all(keys.iter().map(|key| limiter.check(key))).await {
            assert_eq!(decision.unwrap().remaining(), remaining);
        }
        nodes.iter().for_each(|node| node.run("SCRIPT FLUSH"));
    }
    assert!(nodes[..3].iter().all(|node| node.query::<Vec<String>>("KEYS *:test:*").len() > 40));
}

#[tokio::test]
async fn nodes_that_do_not_know_their_own_names_are_reached_at_the_urls_host() {
    let nodes = cluster("cluster-preferred-endpoint-type hostname").await;
    assert!(format!("{:?}", nodes[0].query::<redis::Value>("CLUSTER SLOTS")).contains("\"?\""));
    let store = strict(&nodes[0].url());
    assert_exact(store.clone()).await;
    store.verify().await.unwrap();
}

#[tokio::test]
async fn a_node_whose_writes_are_paused_goes_down_once() {
    let nodes = cluster("").await;
    let logs = Logs::capture(tracing::Level::INFO);
    let limiter = limiter("999999/min", default_store(&nodes[0].url()));
    let local_decisions = async || {
        let decisions = join_all((0..30).map(|key| limiter.check(key))).await;
        decisions.into_iter().filter(|decision| decision.as_ref().unwrap().is_local()).count()
    };
    eventually("the slots are known", async || {
        nodes[0].run("CONFIG RESETSTAT");
        local_decisions().await == 0 && nodes[0].stat("errorstat_MOVED:count=") == 0
    })
    .await;
    nodes[..3].iter().for_each(|node| node.run("CLIENT PAUSE 1500 WRITE"));
    assert_eq!(local_decisions().await, 30);
    eventually("all are back", async || local_decisions().await == 0).await;
    assert_eq!(logs.count("the failure policy applies"), 3, "{}", logs.text());
}

#[tokio::test(flavor = "multi_thread")]
async fn failover_under_load() {
    let mut nodes = cluster("").await;
    // The only node that the URL names is the one that dies.
    let load = Load::start(|| RedisStore::open(nodes[0].url()).unwrap()).await;
    // The hash tag puts this key on that node.
    let tagged = limiter("9/hour", strict(&nodes[1].url()).prefix("{b}"));
    let charge = tagged.charge("key", 5).await.unwrap();
    eventually("its replica has it", async || {
        nodes[3].keys().iter().any(|key| key.starts_with("{b}"))
    })
    .await;
    nodes[0].kill();
    load.until_local().await;
    charge.refund().await.unwrap();
    load.finish(2).await;
    eventually("the refund finds the new primary", async || {
        tagged.usage("key").await.is_ok_and(|usage| usage.used() == 0)
    })
    .await;
    assert!(nodes[3].says("INFO replication", "role:master"));
}

#[tokio::test(flavor = "multi_thread")]
async fn slot_migration_under_load_stays_exact() {
    let nodes = cluster("").await;
    // The hash tag puts every key in one slot, so that batches hold moved and unmoved keys.
    let slot: u16 = nodes[0].query("CLUSTER KEYSLOT {a}");
    let (from, to) = (&nodes[2], &nodes[1]);
    // Under the `Refuse` policy, a call that fails during the move fails the test.
    let load = Load::start(|| strict(&nodes[0].url()).prefix("{a}")).await;

    to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
    from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
    load.until_shared().await;
    eventually("every key has moved", async || {
        let keys = from.query::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} 5"));
        keys.iter()
            .for_each(|key| from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", to.port)));
        keys.is_empty()
    })
    .await;
    for node in [to, from, &nodes[0]] {
        node.run(&format!("CLUSTER SETSLOT {slot} NODE {}", id(to)));
    }
    load.finish(1).await;
    assert!(from.stat("errorstat_ASK:count=") > 0 && from.keys().is_empty());
}
