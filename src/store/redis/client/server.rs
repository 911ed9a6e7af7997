//! One server: its connection, the tasks that work off its queue, and the probe when it is down.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use tokio::time::Instant;

use super::batch;
use super::breaker::Breaker;
use super::connection::{Connection, unavailable};
use super::queue::{Call, Job, Manner, Outcome, Queue};
use super::stagger::Stagger;
use crate::store::redis::Settings;
use crate::store::redis::script::Request;
use crate::store::redis::url::Address;
use crate::{Error, ErrorKind, Quota};

/// With a few batches in flight, Redis works on one while the next is being written.
const MAX_SENDERS: usize = 4;
const PROBE_PAUSE: Duration = Duration::from_millis(200);

pub(super) struct Server {
    settings: Arc<Settings>,
    name: String,
    /// Held across a reconnect, so that only one task dials.
    link: tokio::sync::Mutex<Link>,
    is_cluster: AtomicBool,
    stagger: Stagger,
    state: Mutex<State>,
}

struct Link {
    /// The ways to reach the server, the last that worked first.
    addresses: Vec<Address>,
    connection: Option<Connection>,
}

#[derive(Default)]
struct State {
    queue: Queue,
    breaker: Breaker,
    /// Each sender and the probe hold a clone. Counting clones stays right even when a runtime
    /// shuts down and drops them in mid-step.
    senders: Arc<()>,
    probes: Arc<()>,
}

impl Server {
    pub(super) fn new(settings: Arc<Settings>, addresses: Vec<Address>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            name: addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(","),
            link: Link { addresses, connection: None }.into(),
            is_cluster: AtomicBool::new(false),
            stagger: Stagger::default(),
            state: Mutex::default(),
        })
    }

    /// Whether the server has said that it is a node of a cluster.
    pub(super) fn is_cluster(&self) -> bool {
        self.is_cluster.load(Relaxed)
    }

    pub(super) fn is_down(&self) -> bool {
        self.state().breaker.outage().is_some()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn call(self: &Arc<Self>, call: &Arc<Call>, deadline: Instant) -> Outcome {
        let outcome = self.queue_and_wait(call, deadline).await.unwrap_or_else(Outcome::Failed);
        if matches!(outcome, Outcome::Failed(_)) {
            self.probe_if_down(call);
        }
        outcome
    }

    async fn queue_and_wait(
        self: &Arc<Self>,
        call: &Arc<Call>,
        deadline: Instant,
    ) -> Result<Outcome, Error> {
        let (outcome, successes, sender) = {
            let mut state = self.state();
            if let Some(error) = state.breaker.outage() {
                return Err(error.clone());
            }
            let full = || unavailable(&self.name, "too many calls are waiting for it");
            let outcome = state.queue.push(call.clone()).ok_or_else(full)?;
            (outcome, state.breaker.successes(), seat(&state.senders, MAX_SENDERS))
        };
        if let Some(seat) = sender {
            tokio::spawn(self.clone().send_batches(seat));
        }
        match tokio::time::timeout_at(deadline, outcome).await {
            Ok(Ok(outcome)) => Ok(outcome),
            _ => Err(self.timed_out(successes)),
        }
    }

    fn timed_out(&self, successes_before: u64) -> Error {
        let error = unavailable(&self.name, "it did not answer in time");
        let mut state = self.state();
        // A server that answered others meanwhile is busy, not down.
        if state.breaker.successes() == successes_before {
            state.breaker.fail(&error);
        }
        error
    }

    /// Sends what is waiting until nothing is. Nothing is held back to fill a batch: calls gather
    /// only while earlier ones are in flight.
    async fn send_batches(self: Arc<Self>, seat: Arc<()>) {
        loop {
            let connection = self.connection().await;
            let (jobs, arrivals) = {
                let mut state = self.state();
                if let Err(error) = &connection {
                    state.breaker.fail(error);
                    state.queue.fail_all(error);
                }
                (state.queue.take_batch(), state.queue.arrivals())
            };
            if let (Ok(mut connection), false) = (connection, jobs.is_empty()) {
                let calls: Vec<_> = jobs.iter().map(|(call, _)| call).collect();
                let outcomes = self.send(&mut connection, &calls).await;
                self.stagger.wait(jobs.len()).await;
                self.deliver(jobs, outcomes, arrivals);
            }
            // The seat is given up under the lock, so that no call is queued unseen.
            let state = self.state();
            if state.queue.is_empty() {
                return drop(seat);
            }
        }
    }

    /// Sends a batch, and tells the breaker how it went.
    async fn send(&self, connection: &mut Connection, calls: &[&Arc<Call>]) -> Vec<Outcome> {
        let outcomes = batch::send(&self.settings, connection, calls).await;
        let outcomes = outcomes.unwrap_or_else(|error| vec![Outcome::Failed(error); calls.len()]);
        let failure = outcomes.iter().find_map(|outcome| match outcome {
            Outcome::Failed(error) if error.kind() == ErrorKind::StoreUnavailable => Some(error),
            _ => None,
        });
        match failure {
            None => self.state().breaker.succeed(&self.name),
            // The socket may be dead, or the server no longer the primary. That is one failure,
            // however many batches were in flight.
            Some(error) if connection.retire() => self.state().breaker.fail(error),
            Some(_) => {}
        }
        outcomes
    }

    fn deliver(&self, jobs: Vec<Job>, outcomes: Vec<Outcome>, arrivals: u64) {
        for ((call, waiter), outcome) in jobs.into_iter().zip(outcomes) {
            if matches!(&outcome, Outcome::Answered(answer) if answer.is_refusal()) {
                self.state().queue.share_refusal(&call, &outcome, arrivals);
            }
            let _gave_up = waiter.send(outcome);
        }
    }

    pub(super) async fn connection(&self) -> Result<Connection, Error> {
        let mut link = self.link.lock().await;
        if let Some(connection) = link.connection.as_ref().filter(|held| !held.is_closed()) {
            return Ok(connection.clone());
        }
        link.connection = None;
        let mut failure = unavailable(&self.name, "it has no address");
        for _ in 0..link.addresses.len() {
            match Connection::open(&self.settings, &link.addresses[0]).await {
                Ok(connection) => {
                    self.is_cluster.store(connection.is_cluster, Relaxed);
                    return Ok(link.connection.insert(connection).clone());
                }
                // A wrong password says more than the next address being down.
                Err(_) if failure.kind() == ErrorKind::Config => {}
                Err(error) => failure = error,
            }
            link.addresses.rotate_left(1);
        }
        Err(failure)
    }

    fn probe_if_down(self: &Arc<Self>, failed: &Call) {
        let seat = {
            let state = self.state();
            state.breaker.outage().and_then(|_| seat(&state.probes, 1))
        };
        if let Some(seat) = seat {
            // This charges nothing, but Redis refuses it whenever it would refuse a check.
            let request = Request::usage(&Quota::per_second(1));
            let call = Call { key: failed.key.clone(), request, manner: Manner::Alone };
            tokio::spawn(probe(Arc::downgrade(self), Arc::new(call), seat));
        }
    }
}

fn seat(seats: &Arc<()>, most: usize) -> Option<Arc<()>> {
    (Arc::strong_count(seats) <= most).then(|| seats.clone())
}

/// Tries the server in the background, so that no request has to wait to find out.
async fn probe(server: Weak<Server>, call: Arc<Call>, _seat: Arc<()>) {
    while let Some(server) = server.upgrade().filter(|server| server.is_down()) {
        match server.connection().await {
            Ok(mut connection) => drop(server.send(&mut connection, &[&call]).await),
            Err(error) => server.state().breaker.fail(&error),
        }
        drop(server);
        tokio::time::sleep(PROBE_PAUSE).await;
    }
}
