//! Checks on new connections that every server can do all that the store will ask of it.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::{ok, try_join_all};
use redis::cluster_routing::Slot;
use redis::{Value, cmd};

use super::batch::{self, Outcome};
use super::cluster::{Shard, read_shards};
use super::connection::{Connection, Mode, read};
use super::dial;
use super::failure::{self, NEEDS_CLOCK, set_up};
use super::job::Routing;
use super::router::Router;
use crate::Error;
use crate::store::redis::script::{self, EvictionPolicy};
use crate::store::redis::settings::Settings;
use crate::store::redis::url::Address;

/// Enough to meet each primary of a cluster of a few hundred.
const SCRATCH_KEYS: u32 = 4_096;
/// A scratch key's hash slot can be on its way to another node, and arrive meanwhile.
const MAX_REDIRECTS: usize = 4;

pub(super) async fn run(router: Arc<Router>) -> Result<(), Error> {
    let (settings, timeout) = (&router.settings, router.settings.background_timeout());
    let (router, key) = (&*router, &script::scratch_key(&settings.prefix, 0));
    let may_be_node = |it: &Connection| it.mode == Mode::Cluster || settings.target.is_cluster;
    let check_unless_node = |mut connection: Connection| async move {
        if !may_be_node(&connection) {
            check_server(router, &mut connection, key).await?;
        }
        Ok(connection)
    };
    let addresses = &mut settings.target.addresses.clone();
    let mut first = dial::any(settings, addresses, timeout, check_unless_node).await?;
    if !may_be_node(&first) {
        return Ok(());
    }
    let shards = match read_shards(&mut first).await {
        Err(_) if first.mode != Mode::Cluster => {
            return check_server(router, &mut first, key).await;
        }
        shards => shards?,
    };
    let check_node = async |(address, key): (&Address, String)| {
        let mut node = dial::one(settings, address, timeout, ok).await?;
        check_server(router, &mut node, &key).await?;
        match node.ask(&cmd("ASKING")).await? {
            // A hosted cluster that has no such command never sends a client to use it.
            Value::ServerError(error) if failure::is_unsupported(&error) => Ok(()),
            reply => read(address, reply),
        }
    };
    let checks: Vec<_> =
        key_for_each_primary(&settings.prefix, &shards).into_iter().map(check_node).collect();
    try_join_all(checks).await.map(drop)
}

fn key_for_each_primary<'a>(prefix: &str, shards: &'a [Shard]) -> HashMap<&'a Address, String> {
    let owners: foldhash::HashMap<_, _> =
        shards.iter().flat_map(|shard| shard.slots().map(|slot| (slot, &shard.primary))).collect();
    let keys = (0..SCRATCH_KEYS).map(|number| script::scratch_key(prefix, number));
    keys.filter_map(|key| Some((*owners.get(&Slot::for_key(&key))?, key))).collect()
}

async fn check_server(
    router: &Router,
    connection: &mut Connection,
    key: &str,
) -> Result<(), Error> {
    let (settings, address) = (&router.settings, connection.address.clone());
    let forbidden = forbidden_commands(settings, connection, key).await?;
    if !forbidden.is_empty() {
        let rules: Vec<_> =
            forbidden.iter().map(|name| format!("+{}", name.to_lowercase())).collect();
        let mut cause = format!(
            "scripts may not run {}; add `{}` to the user's ACL",
            forbidden.join(", "),
            rules.join(" ")
        );
        if forbidden.iter().any(|name| name == "TIME") {
            cause = format!("{cause}, or {NEEDS_CLOCK}");
        }
        return Err(set_up(address, cause));
    }
    batch::probe(settings, connection, key).await?;

    let policy = eviction_policy(connection).await;
    if policy.is_known_to_evict() {
        return Err(set_up(address, policy));
    }
    if !policy.is_known() && router.health.eviction_throttle.is_due() {
        tracing::warn!("Redis at {address} could not be verified in full: {policy}");
    }
    Ok(())
}

/// Tries the script's commands on `key`, at the node that takes new keys of its hash slot.
async fn forbidden_commands(
    settings: &Settings,
    connection: &mut Connection,
    key: &str,
) -> Result<Vec<String>, Error> {
    let (rehearsal, mut address) =
        (script::verify_command(settings, key), connection.address.clone());
    let mut reply = connection.ask(&rehearsal).await?;
    for _ in 0..MAX_REDIRECTS {
        let Outcome::Redirected(Some(other), routing) =
            batch::outcome_for_run(&address, reply.clone())
        else {
            break;
        };
        let mut node = dial::one(settings, &other, settings.background_timeout(), ok).await?;
        if routing == Routing::Asking {
            node.query::<()>(&cmd("ASKING")).await?;
        }
        (reply, address) = (node.ask(&rehearsal).await?, node.address);
    }
    read(&address, reply)
}

async fn eviction_policy(connection: &mut Connection) -> EvictionPolicy {
    if connection.eviction.is_known() {
        return connection.eviction.clone();
    }
    let config = connection
        .query::<HashMap<String, String>>(cmd("CONFIG").arg("GET").arg("maxmemory-policy"))
        .await;
    config
        .ok()
        .and_then(|config| config.values().next().map(|name| EvictionPolicy::named(name)))
        .unwrap_or_default()
}
