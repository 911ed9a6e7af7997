//! No step of the script loses a log: not while its hash slot migrates, and not when a later command
//! is forbidden.

use tower_sliding_window::{ErrorKind, Limiter, RedisStore};

use crate::cluster::{cluster, id};
use crate::servers::{Server, charged_apart, limiter, manual_acl, patient};
use crate::support::{Clock, secs, used};

/// A hash slot that is on its way from one node to another.
struct Move<'a> {
    slot: u16,
    from: &'a Server,
    to: &'a Server,
}

impl<'a> Move<'a> {
    /// Starts to move the hash slot of the one log that the cluster has.
    fn start(nodes: &'a [Server]) -> Self {
        let at = nodes.iter().position(|node| !node.keys().is_empty()).unwrap();
        let (from, to) = (&nodes[at], &nodes[(at + 1) % 3]);
        let slot = from.query(&format!("CLUSTER KEYSLOT {}", from.keys()[0]));
        to.run(&format!("CLUSTER SETSLOT {slot} IMPORTING {}", id(from)));
        from.run(&format!("CLUSTER SETSLOT {slot} MIGRATING {}", id(to)));
        Self { slot, from, to }
    }

    fn carry_keys(&self) {
        for key in self.from.keys() {
            self.from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 5000", self.to.port));
        }
    }

    /// Leaves the hash slot where it was.
    fn call_off(&self) {
        for node in [self.from, self.to] {
            node.run(&format!("CLUSTER SETSLOT {} STABLE", self.slot));
        }
    }
}

fn is_list(server: &Server) -> bool {
    !server.query::<(u64, Vec<String>)>("SCAN 0 COUNT 99999 TYPE list").1.is_empty()
}

/// Checks one by one, so that each admission is an entry.
async fn admitted(limiter: &Limiter, calls: usize) -> usize {
    let mut admitted = 0;
    for _ in 0..calls {
        let decision = limiter.check("key").await.unwrap();
        assert!(!decision.is_local());
        admitted += usize::from(decision.is_allowed());
    }
    admitted
}

#[tokio::test]
async fn a_log_that_outgrows_its_string_stays_whole_on_either_node() {
    for (prefix, is_carried) in [("sliding-window:", false), ("{a}", false), ("b:", true)] {
        let nodes = cluster(&format!("user limiter on >pw{} ~{prefix}*", manual_acl())).await;
        let store = patient(&nodes[0].url().replace("//", "//limiter:pw@")).prefix(prefix);
        let limiter = limiter("300/h", store);
        assert_eq!(admitted(&limiter, 250).await, 250);
        let moving = Move::start(&nodes);
        if is_carried {
            moving.carry_keys();
        }
        assert_eq!(admitted(&limiter, 400).await, 50, "{prefix}");
        assert_eq!(is_list(moving.to), is_carried);
        moving.carry_keys();
        assert_eq!((admitted(&limiter, 9).await, used(&limiter, "key").await), (0, 300));
    }
}

#[tokio::test]
async fn a_string_of_any_length_takes_costs_and_refunds_and_becomes_a_list_afterwards() {
    let nodes = cluster("").await;
    let limiter = limiter("99999/h", patient(&nodes[0].url()));
    admitted(&limiter, 1).await;
    let moving = Move::start(&nodes);
    let mut charges = charged_apart(&limiter, "key".into(), 9_000, 1).await;
    charges.extend(charged_apart(&limiter, "key".into(), 100, 7).await);
    charges.remove(4_000).refund().await.unwrap();
    let group = [limiter.ask("key").cost(2), limiter.ask("key").cost(3)];
    assert!(Limiter::charge_all(group).await.unwrap().decision().is_allowed());
    assert_eq!((used(&limiter, "key").await, is_list(moving.from)), (9_705, false));

    moving.call_off();
    assert_eq!(admitted(&limiter, 30).await, 30);
    charges.remove(0).refund().await.unwrap();
    assert_eq!((used(&limiter, "key").await, is_list(moving.from)), (9_734, true));
}

#[tokio::test]
async fn a_huge_list_becomes_a_string_again_and_keeps_its_newest_entries() {
    let (nodes, clock) = (cluster("").await, Clock::default());
    let limiter = limiter("999999/h", patient(&nodes[1].url()).clock(clock.reader()));
    // More pages than the script frees at once. They end in a full one, so the last three are apart.
    for _ in 0..27 {
        charged_apart(&limiter, "key".into(), 10_000, 1).await;
    }
    charged_apart(&limiter, "key".into(), 16, 1).await;
    clock.set(secs(1_800));
    admitted(&limiter, 3).await;
    let moving = Move::start(&nodes);
    clock.set(secs(3_600));
    assert_eq!(limiter.check("key").await.unwrap().remaining(), 999_995);
    assert!(!is_list(moving.from));
}

#[tokio::test]
async fn reset_and_verify_work_before_and_after_the_key_has_moved() {
    for entries in [5, 300] {
        let nodes = cluster("").await;
        // The hash tag puts the key that `verify` makes into the same hash slot.
        let store = patient(&nodes[0].url()).prefix("{a}");
        let limiter = limiter(&format!("{entries}/h"), store.clone());
        admitted(&limiter, entries).await;
        let moving = Move::start(&nodes);
        for _ in 0..2 {
            store.verify().await.unwrap();
            limiter.reset("key").await.unwrap();
            assert_eq!(admitted(&limiter, entries + 1).await, entries);
            moving.carry_keys();
        }
    }
}

#[tokio::test]
async fn without_asking_a_cluster_is_fit_and_a_migration_names_the_command() {
    let nodes = cluster("rename-command ASKING \"\"").await;
    let store = patient(&nodes[0].url()).prefix("{a}");
    store.verify().await.unwrap();
    let limiter = limiter("9/h", store);
    admitted(&limiter, 1).await;
    Move::start(&nodes);
    let error = limiter.check("new").await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::StoreBusy && error.to_string().contains("`ASKING`"),
        "{error}"
    );
}

#[tokio::test]
async fn a_forbidden_command_fails_its_call_and_leaves_the_log_whole() {
    let (server, clock) = (Server::start("").await, Clock::default());
    let replica = |store: RedisStore| limiter("9999/h", store.clock(clock.reader()));
    let (url, observer) =
        (server.url().replace("//", "//limiter:pw@"), replica(patient(&server.url())));
    for command in ["rpush", "lset", "ltrim", "pexpire", "set", "unlink", "pttl"] {
        // About to become a list, and a list that is about to drop pages and add one.
        for entries in [250, 600] {
            server.run("FLUSHALL");
            server.run(&format!("ACL SETUSER limiter reset on >pw{}", manual_acl()));
            let limiter = replica(patient(&url));
            if entries > 256 {
                charged_apart(&limiter, "key".into(), 100, 1).await;
            }
            clock.advance(secs(1_800));
            let mut charges = charged_apart(&limiter, "key".into(), entries, 1).await;
            clock.advance(secs(1_800));
            server.run(&format!("ACL SETUSER limiter -{command}"));

            let mut expected = entries as u64;
            expected -= u64::from(charges.remove(100).refund().await.is_ok());
            for _ in 0..70 {
                let checked = limiter.check("key").await.map_err(|error| error.kind());
                assert!(
                    matches!(checked, Ok(_) | Err(ErrorKind::Config)),
                    "{command}: {checked:?}"
                );
                expected += u64::from(checked.is_ok());
            }
            assert_eq!(used(&observer, "key").await, expected, "{command}, {entries}");
            if ["set", "unlink"].contains(&command) {
                limiter.reset("key").await.unwrap_err();
                assert_eq!(used(&observer, "key").await, expected, "{command}, {entries}");
            }
        }
    }
}
