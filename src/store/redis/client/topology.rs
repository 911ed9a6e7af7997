//! The task that keeps the router up to date with a cluster's slots.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures_util::future::ok;

use super::cluster::{Shard, read_shards};
use super::dial;
use super::router::Router;

const REFRESH_PAUSE: Duration = Duration::from_millis(200);

pub(super) async fn follow(router: Arc<Router>) {
    let mut shards = Vec::new();
    loop {
        router.refresh_wanted().await;
        if let Some(current) = ask_any_node(&router, &shards).await {
            let has_changed = current != shards;
            shards = current;
            if has_changed {
                router.adopt(&shards);
            }
            router.retire_others(&shards, has_changed);
        }
        tokio::time::sleep(REFRESH_PAUSE).await;
    }
}

/// Replicas are asked too: once a lone primary is gone, only they can say who took over.
async fn ask_any_node(router: &Router, known: &[Shard]) -> Option<Vec<Shard>> {
    let settings = &router.settings;
    let named = known.iter().flat_map(|shard| shard.replicas.iter().chain([&shard.primary]));
    let distinct: HashSet<_> = named.chain(&settings.target.addresses).collect();
    let mut addresses: Vec<_> = distinct.into_iter().cloned().collect();
    fastrand::shuffle(&mut addresses);
    addresses.sort_by_cached_key(|address| router.is_down(address));
    // If no node can be reached, their workers log that.
    let connection = dial::any(settings, &mut addresses, settings.background_timeout(), ok);
    read_shards(&mut connection.await.ok()?)
        .await
        .inspect_err(|error| router.health.report(error))
        .ok()
}
