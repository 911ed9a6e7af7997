//! `RedisStore::verify` finds at start-up what would otherwise fail later.

use tower_sliding_window::{ErrorKind, RedisStore};

use crate::cluster::{cluster, one_node_cluster};
use crate::hosted::{assert_exact, assert_set_up_error};
use crate::servers::{Server, manual_acl, strict};
use crate::support::{Logs, secs};

fn store_with(server: &Server, rules: &str, database: u8) -> RedisStore {
    server.run(&format!("ACL SETUSER limiter reset on >pw{rules}"));
    strict(&format!("redis://limiter:pw@127.0.0.1:{}/{database}", server.port))
}

async fn assert_names(store: &RedisStore, words: &str) {
    let error = store.verify().await.expect_err(words);
    assert!(
        error.kind() == ErrorKind::Config && error.to_string().to_lowercase().contains(words),
        "{words}: {error}"
    );
}

#[tokio::test]
async fn each_missing_command_is_named_and_nothing_is_left_behind() {
    let (server, node) = (Server::start("").await, one_node_cluster().await);
    for (server, database, unused) in
        [(&server, 1, ["cluster|slots", "asking"]), (&node, 0, ["select"; 2])]
    {
        store_with(server, manual_acl(), database).verify().await.unwrap();
        let commands = manual_acl().split(" +").skip(1);
        for command in commands.filter(|command| *command != "info" && !unused.contains(command)) {
            assert_names(
                &store_with(server, &format!("{} -{command}", manual_acl()), database),
                command,
            )
            .await;
        }
        assert!(!server.says("INFO keyspace", "keys="));
    }
    assert_names(&store_with(&server, &manual_acl().replace("sliding-window", "other"), 0), "key")
        .await;
}

#[test]
fn the_manual_and_verify_have_every_command_of_the_scripts() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/store/redis/script");
    let read = |path| std::fs::read_to_string(path).unwrap();
    let (rehearsal, mut calls) = (read(format!("{folder}/verify.lua").into()), 0);
    for source in std::fs::read_dir(folder).unwrap().map(|file| read(file.unwrap().path())) {
        for command in source.split("call('").skip(1).map(|rest| rest.split('\'').next().unwrap()) {
            assert!(
                manual_acl().split(" +").any(|allowed| allowed.eq_ignore_ascii_case(command)),
                "{command}"
            );
            assert!(
                command == "INFO" || rehearsal.contains(&format!("try('{command}'")),
                "{command}"
            );
            calls += 1;
        }
    }
    assert!(calls > 15);
}

#[tokio::test]
async fn a_server_that_forbids_time_needs_a_clock() {
    let server = Server::start("rename-command TIME \"\"").await;
    assert_set_up_error(strict(&server.url()), "`.clock(..)`").await;
    let store = strict(&server.url()).clock(|| secs(1));
    store.verify().await.unwrap();
    assert_exact(store).await;
}

#[tokio::test]
async fn the_eviction_policy_is_read_by_either_command_or_else_reported_as_unread() {
    let server = Server::start("maxmemory-policy volatile-ttl").await;
    let without_info = format!("{} -info", manual_acl());
    for rules in [manual_acl(), &format!("{without_info} +config|get")] {
        let store = store_with(&server, rules, 0);
        assert_names(&store, "\"volatile-ttl\", which evicts live logs; it must be `noeviction`")
            .await;
    }
    let logs = Logs::capture(tracing::Level::WARN);
    store_with(&server, &without_info, 0).verify().await.unwrap();
    assert_eq!(logs.count("`+info`"), 1);
}

#[tokio::test]
async fn every_primary_of_a_cluster_is_checked_and_one_that_is_away_is_no_set_up_error() {
    let mut nodes = cluster("").await;
    let store = strict(&nodes[3].url());
    store.verify().await.unwrap();
    for node in &nodes[..3] {
        node.run("CONFIG SET maxmemory-policy allkeys-lru");
        assert_names(&store, &node.port.to_string()).await;
        node.run("CONFIG SET maxmemory-policy noeviction");
    }
    nodes[1].kill();
    assert_eq!(store.verify().await.unwrap_err().kind(), ErrorKind::StoreUnavailable);
}
