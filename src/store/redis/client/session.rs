//! Sends a server's queue over one connection, and delivers the replies.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::{MaybeDone, maybe_done};

use super::backlog::Work;
use super::batch::{Batch, Grouping, RoundTrip};
use super::connection::Connection;
use super::delivery::Delivery;
use super::depth::PipelineDepth;
use super::job::{Job, Routing};
use super::router::Router;
use super::server::Server;
use crate::Error;
use crate::store::redis::script::Answers;

/// After a batch this large, the session yields so that its callers can run. See [`Session::poll`].
const MIN_BATCH_TO_YIELD: usize = 16;
/// On a runtime with a long queue of its own, yielding would only add delay.
const MAX_YIELD: Duration = Duration::from_millis(1);

pub(super) struct Session {
    router: Arc<Router>,
    server: Arc<Server>,
    connection: Connection,
    depth: PipelineDepth,
    in_flight: VecDeque<InFlight>,
    /// Once this is set, nothing more is sent.
    ending: Option<Ending>,
    replies_this_tick: u32,
    /// For how long the server has owed a reply and sent none.
    silence: Duration,
    yielded: Option<Instant>,
}

struct InFlight {
    batch: Batch,
    replies: MaybeDone<RoundTrip>,
    sent: Instant,
    sent_at_arrival: u64,
    was_first: bool,
    /// A check whose caller has gone still needs its refund.
    work: Option<Work>,
}

#[derive(Clone)]
pub(super) enum Ending {
    /// The server hung up or was retired, with nothing in flight.
    Idle,
    /// It failed a call for this key. A new connection will show whether it is down.
    Failed { key: String },
    /// It has owed a reply for this key for too long.
    Silent { key: String },
}

impl Session {
    pub(super) fn new(router: Arc<Router>, server: Arc<Server>, connection: Connection) -> Self {
        Self {
            router,
            server,
            connection,
            depth: PipelineDepth::new(),
            in_flight: VecDeque::new(),
            ending: None,
            replies_this_tick: 0,
            silence: Duration::ZERO,
            yielded: None,
        }
    }

    /// Sends and receives. Unless the server is silent, it ends only with nothing in flight.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Ending> {
        let may_yield = self.yielded.take().is_none_or(|since| since.elapsed() < MAX_YIELD);
        loop {
            self.send_batches(cx);
            let is_closed = self.connection.drive(cx).is_ready();
            match (&self.ending, self.in_flight.front_mut()) {
                (Some(ending @ Ending::Silent { .. }), _) | (Some(ending), None) => {
                    return Poll::Ready(ending.clone());
                }
                (None, None) if is_closed || self.server.is_retired() => {
                    return Poll::Ready(self.ending.insert(Ending::Idle).clone());
                }
                (None, None) => return Poll::Pending,
                (_, Some(oldest)) => ready!(oldest.replies.poll_unpin(cx)),
            }
            // If the callers of several batches woke at once, their next calls would leave at once
            // too, and Redis and this process would take turns to stand idle.
            if self.deliver_oldest() >= MIN_BATCH_TO_YIELD && may_yield {
                self.yielded = Some(Instant::now());
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }

    /// Nothing is held back to fill a batch: calls gather only while the connection is full.
    fn send_batches(&mut self, cx: &mut Context<'_>) {
        while self.ending.is_none()
            && self.depth.has_room(self.in_flight.len())
            && self.server.has_work()
        {
            let was_first = self.in_flight.is_empty();
            // A call that is written to a closed socket cannot be told from one that ran.
            if was_first && self.connection.has_hung_up() {
                self.ending = Some(Ending::Idle);
                return;
            }
            let work = Some(self.router.backlog.begin_work());
            let (mut jobs, sent_at_arrival) = self.server.take_batch();
            let grouping = self.router.grouping(&self.connection);
            let must_split = |job: &mut Job| {
                let is_moving = job.routing != Routing::Batched;
                !if is_moving { Grouping::Never } else { grouping }.allows(&job.call)
            };
            jobs.extract_if(.., must_split).for_each(|job| drop(job.answer(Answers::default())));
            if jobs.is_empty() {
                continue;
            }
            let batch = Batch::new(jobs, grouping);
            let mut replies = maybe_done(batch.send(&self.router.settings, &self.connection));
            // The first poll hands the batch to the connection.
            let _kept_if_done = replies.poll_unpin(cx);
            self.in_flight.push_back(InFlight {
                batch,
                replies,
                sent: Instant::now(),
                sent_at_arrival,
                was_first,
                work,
            });
        }
    }

    /// Returns how many jobs the batch had.
    fn deliver_oldest(&mut self) -> usize {
        let Some(mut oldest) = self.in_flight.pop_front() else { return 0 };
        let Some(replies) = std::pin::Pin::new(&mut oldest.replies).take_output() else { return 0 };
        (self.silence, self.replies_this_tick) =
            (Duration::ZERO, self.replies_this_tick.saturating_add(1));
        self.depth.answered(oldest.sent.elapsed(), oldest.was_first);
        let (jobs, sent_at_arrival) = (oldest.batch.jobs().count(), oldest.sent_at_arrival);
        let mut delivery = Delivery {
            router: &self.router,
            server: &self.server,
            sent_at_arrival,
            failed_key: None,
        };
        oldest
            .batch
            .read(replies, &self.connection.address, |job, outcome| delivery.deliver(job, outcome));
        if let Some(key) = delivery.failed_key {
            self.ending.get_or_insert(Ending::Failed { key });
        }
        jobs
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Advances time, and returns how many replies came in this tick. Silence does not count as an
    /// outage while the session is on the callers' runtime, which may itself have stalled.
    pub(super) fn tick(&mut self, tick: Duration, is_on_caller_runtime: bool) -> u32 {
        let (queue_time, timeout) =
            (self.router.settings.max_queue_time(), self.router.settings.timeout);
        if self.is_waiting() {
            self.silence += tick;
        }
        if self.silence > timeout && !is_on_caller_runtime {
            let oldest = self.jobs_in_flight().next().map(|job| job.call.key().to_owned());
            self.ending = oldest.map(|key| Ending::Silent { key });
            return 0;
        }
        // A server that answers slowly but steadily is not down, and must not hold callers for ever.
        let (now, cause) = (self.server.tick(tick, queue_time), self.server.overdue());
        let overdue = self.jobs_in_flight().filter(|job| job.queued + queue_time + timeout < now);
        overdue.for_each(|job| job.release(&cause));
        std::mem::take(&mut self.replies_this_tick)
    }

    /// Fails the callers in flight. The session then ends when the last reply has come.
    pub(super) fn abandon(&mut self, cause: &Error) {
        self.jobs_in_flight().for_each(|job| job.release(cause));
        self.in_flight.iter_mut().for_each(|sent| sent.work = None);
        self.ending = Some(Ending::Idle);
    }

    fn jobs_in_flight(&mut self) -> impl Iterator<Item = &mut Job> {
        self.in_flight.iter_mut().flat_map(|sent| sent.batch.jobs())
    }
}
