//! Picks the server for each key. Only a cluster has more than one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use foldhash::HashMap;
use redis::cluster_routing::Slot;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use super::backlog::Backlog;
use super::batch::Grouping;
use super::cluster::Shard;
use super::connection::{Connection, Mode};
use super::health::Health;
use super::job::{Job, Routing};
use super::server::Server;
use crate::store::redis::script::Call;
use crate::store::redis::settings::Settings;
use crate::store::redis::url::Address;
use crate::sync::lock;

type StartWorker = fn(&Arc<Router>, &Arc<Server>);

pub(super) struct Router {
    pub(super) settings: Arc<Settings>,
    /// The runtime on the client's thread.
    pub(super) runtime: Handle,
    pub(super) backlog: Arc<Backlog>,
    routes: ArcSwap<Routes>,
    nodes: Mutex<HashMap<Address, Arc<Server>>>,
    refresh: Notify,
    is_cluster: AtomicBool,
    /// Set for an endpoint that looks like one server, but has answered `CROSSSLOT`.
    rejects_cross_slot: AtomicBool,
    pub(super) health: Health,
    start_worker: StartWorker,
}

struct Routes {
    by_slot: HashMap<Slot, Arc<Server>>,
    /// The server of the URL or, once a cluster's slots are known, one of its primaries.
    default_server: Arc<Server>,
}

impl Routes {
    fn owner(&self, key: &str) -> &Server {
        let owner =
            if self.by_slot.is_empty() { None } else { self.by_slot.get(&Slot::for_key(key)) };
        owner.unwrap_or(&self.default_server)
    }
}

impl Router {
    pub(super) fn start(
        settings: Arc<Settings>,
        runtime: Handle,
        backlog: Arc<Backlog>,
        start_worker: StartWorker,
    ) -> Arc<Self> {
        let default_server = Arc::new(Server::new(settings.target.addresses.clone()));
        let router = Arc::new(Self {
            routes: ArcSwap::from_pointee(Routes { by_slot: HashMap::default(), default_server }),
            is_cluster: settings.target.is_cluster.into(),
            settings,
            runtime,
            backlog,
            nodes: Mutex::default(),
            refresh: Notify::new(),
            rejects_cross_slot: false.into(),
            health: Health::default(),
            start_worker,
        });
        start_worker(&router, &router.routes.load().default_server);
        router
    }

    pub(super) fn submit(&self, job: Job) {
        // A server is retired only after the routes have stopped leading to it, so this ends.
        let mut unplaced = Some(job);
        while let Some(job) = unplaced {
            unplaced = self.routes.load().owner(job.call.key()).push(job);
        }
    }

    /// Queues a correction that nobody waits for.
    pub(super) fn submit_detached(&self, call: Arc<Call>) {
        self.submit(Job::new(call, None, &self.backlog));
    }

    pub(super) fn is_down_for(&self, key: &str) -> bool {
        self.routes.load().owner(key).is_down()
    }

    /// Whether the keys of `call` can be in one run, as far as is known without a connection.
    pub(super) fn may_run_whole(&self, call: &Call) -> bool {
        let has_slots = self.is_cluster.load(Relaxed) || self.rejects_cross_slot.load(Relaxed);
        !has_slots || Grouping::BySlot.allows(call)
    }

    /// Routes a job again, after its server was retired or lost its slots.
    pub(super) fn reroute(&self, mut job: Job) {
        (job.tries, job.routing) = (0, Routing::Batched);
        self.submit(job);
    }

    pub(super) fn grouping(&self, connection: &Connection) -> Grouping {
        if self.is_cluster.load(Relaxed) {
            Grouping::BySlot
        } else if connection.mode == Mode::Unknown {
            Grouping::Never
        } else if self.rejects_cross_slot.load(Relaxed) {
            Grouping::BySlot
        } else {
            Grouping::All
        }
    }

    pub(super) fn group_by_slot(&self) {
        self.rejects_cross_slot.store(true, Relaxed);
    }

    /// Takes note of what a new connection has shown.
    pub(super) fn connected(&self, connection: &Connection) {
        self.health.connected(connection);
        self.is_cluster.fetch_or(connection.mode == Mode::Cluster, Relaxed);
        if self.routes.load().by_slot.is_empty() {
            self.refresh();
        }
    }

    /// The node that a redirection names.
    pub(super) fn redirected(self: &Arc<Self>, to: Option<Address>) -> Option<Arc<Server>> {
        self.is_cluster.store(true, Relaxed);
        self.refresh();
        to.map(|address| self.node(address))
    }

    /// On a cluster, has the slots read again.
    pub(super) fn refresh(&self) {
        if self.is_cluster.load(Relaxed) {
            self.refresh.notify_one();
        }
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<Address, Arc<Server>>> {
        lock(&self.nodes)
    }

    fn node(self: &Arc<Self>, address: Address) -> Arc<Server> {
        let start = |address: &Address| {
            let server = Arc::new(Server::new(vec![address.clone()]));
            (self.start_worker)(self, &server);
            server
        };
        self.nodes().entry(address).or_insert_with_key(start).clone()
    }

    pub(super) async fn refresh_wanted(&self) {
        self.refresh.notified().await;
    }

    pub(super) fn is_down(&self, address: &Address) -> bool {
        self.nodes().get(address).is_some_and(|node| node.is_down())
    }

    /// Routes by these shards from now on. There is at least one.
    pub(super) fn adopt(self: &Arc<Self>, shards: &[Shard]) {
        let by_slot = shards.iter().flat_map(|shard| {
            let primary = self.node(shard.primary.clone());
            shard.slots().map(move |slot| (slot, primary.clone()))
        });
        let routes = Routes {
            by_slot: by_slot.collect(),
            default_server: self.node(shards[0].primary.clone()),
        };
        let before = self.routes.swap(Arc::new(routes));
        if before.by_slot.is_empty() {
            before.default_server.retire().for_each(|job| self.reroute(job));
        }
        // A primary that is down may have lost its slots, so route its queued corrections again.
        let down: Vec<_> = self.nodes().values().filter(|node| node.is_down()).cloned().collect();
        down.iter().flat_map(|node| node.take_corrections()).for_each(|job| self.reroute(job));
    }

    /// Retires the nodes that own no slots. One that is up stays until the slot map changes, since
    /// it may be importing its first slot.
    pub(super) fn retire_others(&self, shards: &[Shard], has_changed: bool) {
        let is_primary = |address: &Address| shards.iter().any(|shard| shard.primary == *address);
        let retired: Vec<_> = self
            .nodes()
            .extract_if(|address, node| !is_primary(address) && (has_changed || node.is_down()))
            .collect();
        retired.iter().flat_map(|(_, node)| node.retire()).for_each(|job| self.reroute(job));
    }
}
