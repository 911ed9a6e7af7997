//! One server as callers see it: a queue, and whether the server is down.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::Notify;

use super::failure::busy;
use super::job::Job;
use super::placement::Placement;
use super::queue::Queue;
use crate::Error;
use crate::store::redis::script::{Answers, Call};
use crate::store::redis::url::Address;
use crate::sync::lock;

pub(super) struct Server {
    pub(super) name: String,
    /// The ways to reach it.
    pub(super) addresses: Vec<Address>,
    state: Mutex<State>,
    wake_worker: Notify,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// What calls fail with while the server is down.
    outage: Option<Error>,
    /// Whether a cluster has moved all its slots to other servers.
    is_retired: bool,
    /// Whether the worker could send a call now. Otherwise, waking it would be wasted.
    is_worker_idle: bool,
    placement: Placement,
    /// Time in ticks, for queue deadlines. It advances only while the worker is waiting for
    /// something.
    clock: Duration,
}

impl Server {
    pub(super) fn new(addresses: Vec<Address>) -> Self {
        let name = addresses.iter().map(Address::to_string).collect::<Vec<_>>().join(",");
        Self { name, addresses, state: Mutex::default(), wake_worker: Notify::new() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Takes a job, or gives it back if this server is retired.
    pub(super) fn push(&self, mut job: Job) -> Option<Job> {
        let mut state = self.state();
        if state.is_retired {
            return Some(job);
        }
        // A job that is sent again keeps its time. Another server's clock means nothing here.
        job.queued = if job.tries == 0 { state.clock } else { job.queued.min(state.clock) };
        if let Some(outage) = &state.outage {
            job.release(outage);
            if !job.is_correction() {
                return None;
            }
        }
        let has_moved_back = job.is_from_caller() && state.placement.note_caller();
        let turned_away = state.queue.push(job);
        let should_wake = std::mem::take(&mut state.is_worker_idle) || has_moved_back;
        let caller_task = state.placement.caller_task_waker().filter(|_| should_wake).cloned();
        drop(state);
        match caller_task {
            Some(caller_task) => caller_task.wake(),
            None if should_wake => self.wake_worker.notify_one(),
            None => {}
        }
        if let Some(job) = turned_away {
            job.fail(&busy(&self.name, "too many calls are waiting for it"));
        }
        None
    }

    pub(super) fn clock(&self) -> Duration {
        self.state().clock
    }

    /// Moves the clock on, and sheds the calls that have waited for longer than `max_wait`.
    pub(super) fn tick(&self, tick: Duration, max_wait: Duration) -> Duration {
        let mut state = self.state();
        state.clock += tick;
        let (now, cause) = (state.clock, || self.overdue());
        state.queue.release_before(now.saturating_sub(max_wait), cause);
        now
    }

    pub(super) fn overdue(&self) -> Error {
        busy(&self.name, "a call waited too long for its turn")
    }

    /// Whether calls are waiting. If not, the next one ends [`Self::woken`].
    pub(super) fn has_work(&self) -> bool {
        let mut state = self.state();
        state.is_worker_idle = state.queue.is_empty();
        !state.is_worker_idle
    }

    pub(super) async fn woken(&self) {
        self.wake_worker.notified().await;
    }

    pub(super) fn with_placement<R>(&self, run: impl FnOnce(&mut Placement) -> R) -> R {
        run(&mut self.state().placement)
    }

    pub(super) fn recall_session(&self) {
        self.state().placement.move_to_client_thread();
        self.wake_worker.notify_one();
    }

    /// The next batch, and how many calls had arrived when it was taken.
    pub(super) fn take_batch(&self) -> (Vec<Job>, u64) {
        let mut state = self.state();
        (state.queue.take_batch(), state.queue.arrivals())
    }

    pub(super) fn share_refusal(&self, call: &Call, refusal: &Answers, sent_at_arrival: u64) {
        self.state().queue.share_refusal(call, refusal, sent_at_arrival);
    }

    pub(super) fn is_down(&self) -> bool {
        self.state().outage.is_some()
    }

    /// Fails every call with `cause` from now on. Corrections stay queued.
    pub(super) fn go_down(&self, cause: Error) {
        let mut state = self.state();
        state.queue.release_before(Duration::MAX, || cause.clone());
        state.outage = Some(cause);
    }

    pub(super) fn come_up(&self) {
        self.state().outage = None;
    }

    pub(super) fn take_corrections(&self) -> impl Iterator<Item = Job> + use<> {
        self.state().queue.take_corrections()
    }

    pub(super) fn is_retired(&self) -> bool {
        self.state().is_retired
    }

    /// Ends the worker once its calls in flight are answered, and returns those that were waiting.
    pub(super) fn retire(&self) -> impl Iterator<Item = Job> + use<> {
        let mut state = self.state();
        state.is_retired = true;
        state.placement.move_to_client_thread();
        self.wake_worker.notify_one();
        state.queue.take_all()
    }
}
