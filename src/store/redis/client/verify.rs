//! Checks on new connections that every server can do all that the store will ask of it.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::try_join_all;
use redis::cluster_routing::Slot;
use redis::cmd;

use super::batch;
use super::cluster::{Shard, read_shards};
use super::connection::{Connection, Mode};
use super::failure::{NEEDS_CLOCK, set_up};
use super::router::Router;
use crate::Error;
use crate::store::redis::script::{self, EvictionPolicy};
use crate::store::redis::url::Address;

/// Enough to meet each primary of a cluster of a few hundred.
const SCRATCH_KEYS: u32 = 4_096;

pub(super) async fn run(router: Arc<Router>) -> Result<(), Error> {
    let (settings, timeout) = (&router.settings, router.settings.background_timeout());
    let mut first =
        Connection::open_any(settings, &mut settings.target.addresses.clone(), timeout).await?;
    let shards = match first.mode {
        Mode::Cluster => Some(read_shards(&mut first).await?),
        _ if settings.target.is_cluster => read_shards(&mut first).await.ok(),
        _ => None,
    };
    let Some(shards) = shards else {
        return check_server(&router, &mut first, &script::scratch_key(&settings.prefix, 0)).await;
    };
    let check_node = async |(address, key): (&Address, String)| {
        let mut node = Connection::open(settings, address, timeout).await?;
        check_server(&router, &mut node, &key).await?;
        node.query::<()>(&cmd("ASKING")).await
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
    let forbidden: Vec<String> = connection.query(&script::verify_command(settings, key)).await?;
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
