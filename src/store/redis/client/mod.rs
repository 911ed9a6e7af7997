//! Runs calls on Redis.
//!
//! A call goes through the `router` to a `server`, and waits in its `queue` as a `job`. That
//! server's `worker` keeps a `connection` up, over which a `session` sends the queue a `batch` at a
//! time.
//!
//! Refunds, settlements and bans are called corrections. Unlike checks, they wait out an outage.
//!
//! The client has a thread of its own, which alone judges whether a server is down. So a caller's
//! stalled runtime is never taken for a silent server, and refunds, leases and probes go on without it.

mod batch;
mod cluster;
mod connection;
mod corrections;
mod delivery;
mod depth;
mod failure;
mod health;
mod job;
mod leases;
mod movable_socket;
mod order;
mod outage;
mod placement;
mod queue;
mod router;
mod server;
mod session;
mod socket;
mod supervisor;
mod ticks;
#[cfg(feature = "redis-tls")]
mod tls;
mod topology;
mod verify;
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
const SHUTDOWN_GRACE: Duration = Duration::from_secs(10);
const SHUTDOWN_POLL: Duration = Duration::from_millis(50);

pub(super) struct Client {
    router: Arc<Router>,
    pub(super) leases: Arc<Leases>,
    /// Dropping this ends the thread.
    _alive: oneshot::Sender<()>,
}

impl Client {
    pub(super) fn start(settings: Arc<Settings>) -> Result<Self, Error> {
        let (lost_refunds, (_alive, dropped)) = (Arc::default(), oneshot::channel());
        let runtime = start_thread(outlive_store(dropped, Arc::downgrade(&lost_refunds))).map_err(
            |error| {
                Error::new(
                    ErrorKind::StoreBusy,
                    format!("the Redis client cannot start its thread: {error}"),
                )
            },
        )?;
        let router = Router::start(settings, runtime, lost_refunds, Worker::spawn);
        router.runtime.spawn(topology::follow(router.clone()));
        Ok(Self { leases: Leases::start(router.clone()), router, _alive })
    }

    /// If the future is dropped, a check is withdrawn or taken back.
    ///
    /// There are no answers for a call whose keys cannot be in one run.
    pub(super) async fn run(&self, call: &Arc<Call>) -> Result<Answers, Error> {
        if !self.router.may_run_whole(call) {
            return Ok(Answers::default());
        }
        let mut awaited = RefundIfUnread { client: self, call, answer: self.submit(call.clone()) };
        (&mut awaited.answer).await.unwrap_or_else(|_| Err(stopped()))
    }

    /// Queues a correction at once, which goes on if the future is dropped. During an outage the
    /// future gives no answers, and the correction stays queued.
    pub(super) fn submit_correction(
        &self,
        call: Arc<Call>,
    ) -> impl Future<Output = Result<Answers, Error>> + use<> {
        let answer = self.submit(call);
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }

    pub(super) fn submit_detached(&self, call: Arc<Call>) {
        self.router.submit_detached(call);
    }

    fn submit(&self, call: Arc<Call>) -> oneshot::Receiver<Result<Answers, Error>> {
        let (waiter, answer) = oneshot::channel();
        self.router.submit(Job::new(call, Some(waiter), &self.router.lost_refunds));
        answer
    }

    /// The settings, with a clock that reads the same on the client's thread as on its callers'.
    pub(super) fn settings(&self) -> Arc<Settings> {
        self.router.settings.clone()
    }

    /// Runs a task on the client's thread, for as long as that lasts.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.router.runtime.spawn(task);
    }

    /// Whether some server has not said that it never evicts.
    pub(super) fn may_evict(&self) -> bool {
        self.router.health.may_evict()
    }

    pub(super) async fn verify(&self) -> Result<(), Error> {
        let verdict = self.router.runtime.spawn(verify::run(self.router.clone()));
        verdict.await.unwrap_or_else(|_| Err(stopped()))
    }
}

/// Refunds the charge in an answer that arrives just as its caller is dropped.
struct RefundIfUnread<'a> {
    client: &'a Client,
    call: &'a Call,
    answer: oneshot::Receiver<Result<Answers, Error>>,
}

impl Drop for RefundIfUnread<'_> {
    fn drop(&mut self) {
        self.answer.close();
        if let Ok(Ok(unread)) = self.answer.try_recv() {
            self.call
                .undo(&unread)
                .into_iter()
                .for_each(|refund| self.client.submit_detached(refund));
        }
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
    for _ in 0..SHUTDOWN_GRACE.div_duration_f64(SHUTDOWN_POLL) as u32 {
        tokio::time::sleep(SHUTDOWN_POLL).await;
        // The router holds one reference, and each queued correction another.
        if lost_refunds.strong_count() <= 1 {
            break;
        }
    }
}
