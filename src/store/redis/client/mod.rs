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

mod backlog;
mod batch;
mod cluster;
mod connection;
mod corrections;
mod delivery;
mod depth;
mod dial;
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
mod unread;
mod verify;
mod worker;

use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tracing::subscriber::NoSubscriber;

use self::backlog::Backlog;
use self::failure::stopped;
use self::job::Job;
use self::leases::Leases;
use self::router::Router;
use self::ticks::timeout_in_ticks;
use self::worker::Worker;
use super::script::{Answers, Call};
use super::settings::Settings;
use crate::{Error, ErrorKind};

/// How long a flush or an exit waits for Redis. That is enough to connect again and send a full
/// queue, and well inside the 10 s that a deploy often allows.
const MAX_FLUSH: Duration = Duration::from_secs(3);
/// How long the thread keeps trying after that, in a process that goes on without its store.
const MAX_LINGER: Duration = Duration::from_secs(7);

pub(super) struct Client {
    router: Arc<Router>,
    pub(super) leases: Arc<Leases>,
    /// Dropping this ends the thread.
    _alive: oneshot::Sender<()>,
}

impl Client {
    pub(super) fn start(settings: Arc<Settings>) -> Result<Self, Error> {
        let (backlog, (_alive, dropped)) = (Arc::<Backlog>::default(), oneshot::channel());
        let runtime = start_thread(outlive_store(dropped, backlog.clone())).map_err(|error| {
            let message = format!("the Redis client cannot start its thread: {error}");
            Error::new(ErrorKind::StoreBusy, message)
        })?;
        let router = Router::start(settings, runtime, backlog, Worker::spawn);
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
        unread::check(self.submit(call.clone()), call, &self.router).await
    }

    /// Queues a correction at once, which goes on if the future is dropped. During an outage the
    /// future gives no answers, and the correction stays queued.
    pub(super) fn submit_correction(
        &self,
        call: Arc<Call>,
    ) -> impl Future<Output = Result<Answers, Error>> + use<> {
        unread::correction(self.submit(call), self.router.backlog.clone())
    }

    pub(super) fn submit_detached(&self, call: Arc<Call>) {
        self.router.submit_detached(call);
    }

    fn submit(&self, call: Arc<Call>) -> unread::Receiver {
        let (waiter, answer) = oneshot::channel();
        self.router.submit(Job::new(call, Some(waiter), &self.router.backlog));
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

    pub(super) async fn flush(&self) -> Result<(), Error> {
        let backlog = self.router.backlog.clone();
        let waiting = self.router.runtime.spawn(async move {
            let is_late = timeout_in_ticks(MAX_FLUSH, backlog.drained()).await.is_none();
            if is_late { backlog.unconfirmed() } else { 0 }
        });
        let queued = waiting.await.map_err(|_| stopped())?;
        let lost = self.router.backlog.take_failed();
        if queued + lost == 0 {
            return Ok(());
        }
        let message = format!(
            "{} refunds, settlements and bans are not applied: {queued} still wait for Redis, and \
             {lost} are lost",
            queued + lost,
        );
        Err(Error::new(ErrorKind::StoreUnavailable, message))
    }
}

/// Blocks until Redis has what is queued, since the process may end right after this.
impl Drop for Client {
    fn drop(&mut self) {
        let (backlog, (done, is_done)) = (self.router.backlog.clone(), mpsc::channel());
        self.router.runtime.spawn(async move {
            let _or_late = tokio::time::timeout(MAX_FLUSH, backlog.drained()).await;
            backlog.write_off(format_args!(
                "the store was dropped, and Redis did not confirm them within {MAX_FLUSH:?}; if the \
                 process goes on, they are tried for {MAX_LINGER:?} more"
            ));
            done.send(())
        });
        // The task cannot run if a user's function has dropped the store on the client's own thread.
        let _or_stuck = is_done.recv_timeout(2 * MAX_FLUSH);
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

async fn outlive_store(store_dropped: oneshot::Receiver<()>, backlog: Arc<Backlog>) {
    let _never_sent = store_dropped.await;
    let _or_given_up = tokio::time::timeout(MAX_LINGER, backlog.drained()).await;
}
