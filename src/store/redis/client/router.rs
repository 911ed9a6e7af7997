//! Picks the server for each key. Only a cluster has more than one.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use redis::cluster_routing::Slot;
use redis::{FromRedisValue, Value};
use tokio::time::Instant;

use super::connection::{classify, unavailable};
use super::queue::{Call, Manner, Outcome};
use super::server::Server;
use crate::store::redis::Settings;
use crate::store::redis::script::{Answer, Request};
use crate::store::redis::url::Address;
use crate::telemetry::Throttle;
use crate::{Error, ErrorKind};

/// A slot that moves during a call takes three: `TRYAGAIN`, `ASK` and `MOVED`.
const MAX_REDIRECTS: usize = 8;
const REFRESH_PAUSE: Duration = Duration::from_millis(200);

pub(in crate::store::redis) struct Router {
    settings: Arc<Settings>,
    /// The server of the URL. On a cluster, it takes calls until the slots are known.
    entry: Arc<Server>,
    primaries: ArcSwap<HashMap<Slot, Arc<Server>>>,
    nodes: Mutex<HashMap<Address, Arc<Server>>>,
    refreshing: Arc<tokio::sync::Mutex<()>>,
    config_lines: Throttle,
}

impl Router {
    pub(in crate::store::redis) fn new(settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            entry: Server::new(settings.clone(), settings.target.addresses.clone()),
            settings,
            primaries: ArcSwap::default(),
            nodes: Mutex::default(),
            refreshing: Arc::default(),
            config_lines: Throttle::default(),
        })
    }

    pub(in crate::store::redis) async fn call(
        self: &Arc<Self>,
        key: String,
        request: Request,
    ) -> Result<Answer, Error> {
        let deadline = Instant::now() + self.settings.timeout;
        let mut call = Arc::new(Call { key, request, manner: Manner::Batched });
        let mut server = self.owner(&call.key);
        for _ in 0..MAX_REDIRECTS {
            match server.call(&call, deadline).await {
                Outcome::Answered(answer) => {
                    if Arc::ptr_eq(&server, &self.entry) {
                        self.refresh();
                    }
                    return Ok(answer);
                }
                Outcome::Failed(error) => {
                    self.report(&error);
                    if error.kind() == ErrorKind::StoreUnavailable {
                        self.refresh();
                    }
                    return Err(error);
                }
                Outcome::Redirected(elsewhere, manner) => {
                    self.refresh();
                    server = elsewhere.map_or(server, |address| self.node(address));
                    Arc::make_mut(&mut call).manner = manner;
                }
            }
        }
        Err(unavailable("the cluster", "its nodes keep redirecting to each other"))
    }

    /// An outage is logged when it starts and ends. What someone must fix is logged until they do.
    fn report(&self, error: &Error) {
        if error.kind() == ErrorKind::Config && self.config_lines.is_due() {
            tracing::error!("configuration error: {error}");
        } else {
            tracing::debug!("{error}");
        }
    }

    fn owner(&self, key: &str) -> Arc<Server> {
        let primaries = self.primaries.load();
        let owner = if primaries.is_empty() { None } else { primaries.get(&Slot::for_key(key)) };
        owner.unwrap_or(&self.entry).clone()
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<Address, Arc<Server>>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn node(&self, address: Address) -> Arc<Server> {
        let open = |address: &Address| Server::new(self.settings.clone(), vec![address.clone()]);
        self.nodes().entry(address).or_insert_with_key(open).clone()
    }

    /// On a cluster, reads its slots again in the background, unless that was just done.
    fn refresh(self: &Arc<Self>) {
        if !self.entry.is_cluster() {
            return;
        }
        let Ok(turn) = self.refreshing.clone().try_lock_owned() else { return };
        let router = self.clone();
        tokio::spawn(async move {
            let mut servers: Vec<_> = router.nodes().values().cloned().collect();
            servers.push(router.entry.clone());
            fastrand::shuffle(&mut servers);
            servers.sort_by_cached_key(|server| server.is_down());
            for server in servers {
                if let Some(shards) = router.read_slots(&server).await {
                    router.adopt(shards);
                    break;
                }
            }
            tokio::time::sleep(REFRESH_PAUSE).await;
            drop(turn);
        });
    }

    async fn read_slots(&self, server: &Server) -> Option<Vec<Shard>> {
        let mut connection = server.connection().await.ok()?;
        let mut question = redis::cmd("CLUSTER");
        let reply = question.arg("SLOTS").query_async::<Vec<Value>>(&mut connection.redis);
        let Ok(reply) = tokio::time::timeout(self.settings.timeout, reply).await else {
            connection.retire();
            return None;
        };
        let shards = reply.inspect_err(|error| self.report(&classify(&connection.address, error)));
        let shards = shards.ok()?.into_iter().map(|range| Shard::read(range, &connection.address));
        shards.collect::<Option<Vec<_>>>().filter(|shards| !shards.is_empty())
    }

    /// Replicas are kept too: once a lone primary is gone, only they can say who took over.
    fn adopt(&self, shards: Vec<Shard>) {
        let primaries: HashSet<_> = shards.iter().map(|shard| &shard.nodes[0]).collect();
        let named: HashSet<_> = shards.iter().flat_map(|shard| &shard.nodes).collect();
        // A former primary that is down would otherwise be probed, and counted as down, for good.
        self.nodes()
            .retain(|at, node| primaries.contains(at) || named.contains(at) && !node.is_down());
        named.into_iter().for_each(|address| drop(self.node(address.clone())));

        let slots = shards.iter().flat_map(|shard| {
            let primary = self.node(shard.nodes[0].clone());
            shard.slots.clone().filter_map(Slot::new).map(move |slot| (slot, primary.clone()))
        });
        self.primaries.store(Arc::new(slots.collect()));
    }
}

/// One range in the reply to `CLUSTER SLOTS`.
struct Shard {
    slots: RangeInclusive<u16>,
    /// The primary, then its replicas.
    nodes: Vec<Address>,
}

impl Shard {
    fn read(range: Value, asked: &Address) -> Option<Self> {
        let [first, last, nodes @ ..] = range.as_sequence()? else { return None };
        let address = |node: &Value| {
            let [host, port, ..] = node.as_sequence()? else { return None };
            let host = Option::<String>::from_redis_value_ref(host).ok()?.unwrap_or_default();
            Some(asked.neighbor(&host, u16::from_redis_value_ref(port).ok()?))
        };
        let nodes = nodes.iter().map(address).collect::<Option<Vec<_>>>()?;
        let slots =
            u16::from_redis_value_ref(first).ok()?..=u16::from_redis_value_ref(last).ok()?;
        (!nodes.is_empty()).then_some(Self { slots, nodes })
    }
}
