//! What becomes of each job of a batch once its outcome is known.

use std::sync::Arc;

use super::batch::Outcome;
use super::failure::unavailable;
use super::job::Job;
use super::router::Router;
use super::server::Server;
use crate::Error;
use crate::store::redis::OnFailure;
use crate::store::redis::script::{Form, Kind};

/// A slot that moves during a call takes three: `TRYAGAIN`, `ASK` and `MOVED`.
const MAX_TRIES: u8 = 10;

pub(super) struct Delivery<'a> {
    pub(super) router: &'a Arc<Router>,
    pub(super) server: &'a Arc<Server>,
    /// How many calls had come to the server's queue when the batch was sent.
    pub(super) sent_at_arrival: u64,
    /// The key of a call that the server or the connection has failed, if there was one.
    pub(super) failed_key: Option<String>,
}

impl Delivery<'_> {
    pub(super) fn deliver(&mut self, mut job: Job, outcome: Outcome) {
        job.tries += 1;
        match outcome {
            Outcome::Answered(answers) => {
                self.router.health.note_answer();
                if job.call.is_refused_by(&answers) {
                    self.server.share_refusal(&job.call, &answers, self.sent_at_arrival);
                }
                job.answer(answers).into_iter().for_each(|it| self.router.submit_detached(it));
            }
            Outcome::KeyFailed(error) => {
                self.router.health.report(&error);
                job.fail(&error);
            }
            Outcome::Rejected(error) => self.retry_or_fail(job, &error, true),
            Outcome::Lost(error) => {
                if job.call.takes_ahead() {
                    let cause =
                        format_args!("units that were taken ahead may stay charged: {error}");
                    self.router.backlog.report_lost(cause);
                }
                let may_repeat = self.may_run_twice(&job);
                self.retry_or_fail(job, &error, may_repeat);
            }
            Outcome::Deferred => {
                // Not counted as a try. Each run completes some calls, so this cannot repeat for
                // ever.
                job.tries = (job.tries - 1).max(1);
                self.send_again(job, self.server);
            }
            Outcome::UnknownScript => {
                job.form = Form::Source;
                self.send_again(job, self.server);
            }
            Outcome::CrossSlot => {
                self.router.group_by_slot();
                self.send_again(job, self.server);
            }
            Outcome::Redirected(elsewhere, routing) => {
                let server =
                    self.router.redirected(elsewhere).unwrap_or_else(|| self.server.clone());
                if !Arc::ptr_eq(&server, self.server) {
                    job.queued = server.clock();
                }
                job.routing = routing;
                self.send_again(job, &server);
            }
        }
    }

    /// Whether a call that may have run can be sent again. A repeated check can charge twice, which
    /// is accepted only where the alternative is to decide locally.
    fn may_run_twice(&self, job: &Job) -> bool {
        match job.call.kind() {
            Kind::Check => self.router.settings.on_failure == OnFailure::LimitLocally,
            Kind::Usage | Kind::Ban | Kind::EvictionPolicy => true,
            Kind::Record | Kind::Refund | Kind::Reset => false,
        }
    }

    /// Retries once, since one failure is routine: a cut connection, a new primary, an expired
    /// token. Corrections that are safe to repeat are always retried.
    fn retry_or_fail(&mut self, mut job: Job, error: &Error, may_repeat: bool) {
        self.failed_key.get_or_insert_with(|| job.call.key().to_owned());
        let has_failed_before = std::mem::replace(&mut job.has_failed, true);
        if may_repeat && (job.is_correction() || !has_failed_before) {
            self.send_again(job, self.server);
        } else {
            self.router.health.report(error);
            job.fail(&self.router.health.for_callers(error));
        }
    }

    fn send_again(&self, job: Job, server: &Server) {
        if job.tries >= MAX_TRIES {
            let cause = "it keeps turning a call away; on a cluster, each node must announce an \
                         address that clients can reach";
            job.fail(&unavailable(&server.name, cause));
        } else if let Some(job) = server.push(job) {
            self.router.reroute(job);
        }
    }
}
