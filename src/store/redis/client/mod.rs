//! Runs calls on Redis.
//!
//! A call goes through the `router` to a `server`, and waits in its `queue`. That server's `worker`
//! keeps a `connection` up, over which a `session` sends the queue a `batch` at a time.
//!
//! The client has a thread of its own, which alone judges whether a server is down. So a caller's
//! stalled runtime is never taken for a silent server, and refunds, leases and probes go on without it.

mod batch;
mod cluster;
mod connection;
mod delivery;
mod depth;
mod failure;
mod health;
mod host;
mod job;
mod leases;
mod outage;
mod owed;
mod queue;
mod roaming;
mod router;
mod server;
mod session;
mod socket;
mod supervisor;
#[cfg(feature = "redis-tls")]
mod tls;
mod topology;
mod verify;
mod waiting;
mod worker;

use std::sync::{Arc, Weak, mpsc};
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tracing::subscriber::NoSubscriber;

use self::failure::stopped;
use self::job::Job;
use self::leases::Leases;
use self::router::Router;
use self::worker::Worker;
use super::script::{Answers, Call};
use super::settings::Settings;
use crate::telemetry::LostRefunds;
use crate::{Error, ErrorKind};

/// How long the thread outlives its store, at most, to finish the refunds that it was given.
const FAREWELL: Duration = Duration::from_secs(10);
const FAREWELL_STEP: Duration = Duration::from_millis(50);

pub(super) struct Client {
    router: Arc<Router>,
    pub(super) leases: Arc<Leases>,
    /// Dropping this ends the thread.
    _alive: oneshot::Sender<()>,
}

impl Client {
    pub(super) fn start(settings: Arc<Settings>) -> Result<Self, Error> {
        let (lost_refunds, (_alive, dropped)) = (Arc::default(), oneshot::channel());
        let home = start_thread(outlive_store(dropped, Arc::downgrade(&lost_refunds))).map_err(
            |error| {
                Error::new(
                    ErrorKind::StoreBusy,
                    format!("the Redis client cannot start its thread: {error}"),
                )
            },
        )?;
        let router = Router::start(settings, home, lost_refunds, Worker::spawn);
        router.home.spawn(topology::follow(router.clone()));
        Ok(Self { leases: Leases::start(router.clone()), router, _alive })
    }

    /// Queues the call at once. If the future is dropped, a check is withdrawn or taken back, and
    /// what is owed goes on.
    ///
    /// There are no answers for a call whose keys cannot be in one run, or for one that is still owed.
    pub(super) fn send(
        &self,
        call: Arc<Call>,
    ) -> impl Future<Output = Result<Answers, Error>> + use<> {
        let (waiter, answer) = oneshot::channel();
        if self.router.may_run_whole(&call) {
            self.router.submit(Job::new(call, Some(waiter), &self.router.lost_refunds));
        } else {
            let _heard = waiter.send(Ok(Answers::default()));
        }
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }

    /// Whether some server has not said that it never evicts.
    pub(super) fn may_evict(&self) -> bool {
        self.router.health.may_evict()
    }

    pub(super) async fn verify(&self) -> Result<(), Error> {
        let verdict = self.router.home.spawn(verify::run(self.router.clone()));
        verdict.await.unwrap_or_else(|_| Err(stopped()))
    }
}

fn start_thread(main: impl Future<Output = ()> + Send + 'static) -> io::Result<Handle> {
    // A subscriber that the program has set for its own thread gets this one's lines too.
    let logs =
        tracing::dispatcher::get_default(|logs| (!logs.is::<NoSubscriber>()).then(|| logs.clone()));
    let (started, handle) = mpsc::channel();
    thread::Builder::new().name("sliding-window".into()).spawn(move || {
        let _logs = logs.as_ref().map(tracing::dispatcher::set_default);
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                let _ = started.send(Ok(runtime.handle().clone()));
                runtime.block_on(main);
            }
            Err(error) => drop(started.send(Err(error))),
        }
    })?;
    handle.recv().map_err(io::Error::other)?
}

async fn outlive_store(store_dropped: oneshot::Receiver<()>, lost_refunds: Weak<LostRefunds>) {
    let _never_sent = store_dropped.await;
    for _ in 0..FAREWELL.div_duration_f64(FAREWELL_STEP) as u32 {
        tokio::time::sleep(FAREWELL_STEP).await;
        // The router holds one, and so does each refund that is still owed.
        if lost_refunds.strong_count() <= 1 {
            break;
        }
    }
}
