//! The task that keeps one server connected, and finds out when it is down and when it is back.

use std::sync::Arc;
use std::time::Duration;

use super::connection::Connection;
use super::failure::{SILENT, stopped, unavailable};
use super::outage::Outage;
use super::router::Router;
use super::server::Server;
use super::session::{Ending, Session};
use super::supervisor::Supervisor;
use super::ticks::Ticks;
use super::{batch, dial};
use crate::Error;
use crate::store::redis::script;
use crate::store::redis::url::Address;

const PROBE_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Worker {
    router: Arc<Router>,
    server: Arc<Server>,
    /// The one that worked last comes first.
    addresses: Vec<Address>,
    outage: Option<Outage>,
    /// After a failure, a new connection must first answer for this key.
    probe_key: Option<String>,
}

impl Worker {
    pub(super) fn spawn(router: &Arc<Router>, server: &Arc<Server>) {
        let (server, addresses) = (server.clone(), server.addresses.clone());
        let worker =
            Self { router: router.clone(), server, addresses, outage: None, probe_key: None };
        router.runtime.spawn(worker.run());
    }

    async fn run(mut self) {
        while !self.server.is_retired() {
            if self.outage.is_none() && !self.server.has_work() {
                self.server.woken().await;
                continue;
            }
            match self.connect().await {
                Ok(connection) => self.serve(connection).await,
                Err(error) => {
                    self.go_down(&error);
                    tokio::time::sleep(PROBE_PAUSE).await;
                }
            }
        }
    }

    async fn connect(&mut self) -> Result<Connection, Error> {
        let settings = &self.router.settings;
        let timeout =
            if self.outage.is_some() { settings.background_timeout() } else { settings.timeout };
        let (router, probe_key) = (&self.router, &self.probe_key);
        let probe = |mut connection: Connection| async move {
            router.connected(&connection);
            if let Some(key) = probe_key {
                batch::probe(settings, &mut connection, key).await?;
            }
            Ok(connection)
        };
        let connect = dial::any(settings, &mut self.addresses, timeout, probe);
        let keep_time = async {
            let mut ticks = Ticks::for_limit(settings.timeout);
            loop {
                self.server.tick(ticks.next().await, settings.max_queue_time());
            }
        };
        tokio::select! {
            connection = connect => connection,
            never = keep_time => never,
        }
    }

    async fn serve(&mut self, connection: Connection) {
        self.probe_key = None;
        if let Some(outage) = self.outage.take() {
            outage.end(&self.server.name);
        }
        self.server.come_up();

        let session = Session::new(self.router.clone(), self.server.clone(), connection);
        let supervisor = Supervisor::new(session, self.server.clone());
        match supervisor.run(self.router.settings.timeout).await {
            // Without a probe, a server that hangs up after each greeting would never count as down.
            Ending::Idle if self.server.has_work() => self.require_probe(),
            Ending::Idle => {}
            Ending::Failed { key } => {
                self.probe_key = Some(key);
                self.router.refresh();
            }
            Ending::Silent { key } => {
                // Probe this very key, since a paused cluster node still redirects other keys.
                self.probe_key = Some(key);
                let error = unavailable(&self.server.name, SILENT);
                self.go_down(&error);
                tokio::spawn(supervisor.abandon(error));
            }
        }
    }

    fn require_probe(&mut self) {
        self.probe_key.get_or_insert_with(|| script::scratch_key(&self.router.settings.prefix, 0));
    }

    fn go_down(&mut self, cause: &Error) {
        self.outage
            .get_or_insert_with(Outage::begin)
            .report(cause, self.router.health.has_worked());
        self.require_probe();
        self.server.go_down(self.router.health.for_callers(cause));
        self.router.refresh();
    }
}

/// If the worker panics, as a user's clock can make it, no caller must wait for it.
impl Drop for Worker {
    fn drop(&mut self) {
        self.server.go_down(stopped());
    }
}
