//! What the client still owes Redis, so that a flush or an exit can wait for it and count what is lost.

use std::fmt::Display;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use crate::sync::lock;
use crate::telemetry::LostRefunds;

#[derive(Default)]
pub(super) struct Backlog {
    /// Each [`Work`] listens to the round in which it began. Each wait starts a new round, so that it
    /// ends even while more work keeps coming.
    rounds: Mutex<Vec<watch::Sender<()>>>,
    unconfirmed: AtomicU64,
    failed: AtomicU64,
    is_written_off: AtomicBool,
    lost_refunds: LostRefunds,
}

/// Holds up [`Backlog::drained`] for as long as it lives.
pub(super) struct Work {
    _round: watch::Receiver<()>,
}

/// A correction that Redis has not confirmed. Dropping this reports it as lost.
pub(super) struct Owed {
    backlog: Arc<Backlog>,
    is_accounted_for: bool,
    _work: Work,
}

impl Backlog {
    pub(super) fn begin_work(&self) -> Work {
        let mut rounds = lock(&self.rounds);
        if rounds.is_empty() {
            rounds.push(watch::Sender::default());
        }
        Work { _round: rounds[rounds.len() - 1].subscribe() }
    }

    pub(super) fn owe(self: &Arc<Self>) -> Owed {
        self.unconfirmed.fetch_add(1, SeqCst);
        Owed { backlog: self.clone(), is_accounted_for: false, _work: self.begin_work() }
    }

    /// Waits for all the work that has begun.
    pub(super) async fn drained(&self) {
        // Twice, because a check or a renewal can end in a refund.
        for _ in 0..2 {
            for round in self.start_round() {
                round.closed().await;
            }
        }
    }

    /// Returns the earlier rounds that still have work.
    fn start_round(&self) -> Vec<watch::Sender<()>> {
        let mut rounds = lock(&self.rounds);
        rounds.retain(|round| !round.is_closed());
        let earlier = rounds.clone();
        rounds.push(watch::Sender::default());
        earlier
    }

    pub(super) fn unconfirmed(&self) -> u64 {
        self.unconfirmed.load(SeqCst)
    }

    /// How many corrections have failed since this was last asked.
    pub(super) fn take_failed(&self) -> u64 {
        self.failed.swap(0, SeqCst)
    }

    pub(super) fn report_lost(&self, cause: impl Display) {
        if !self.is_written_off.load(SeqCst) {
            self.lost_refunds.report(cause);
        }
    }

    /// Reports all that is unconfirmed as lost, in one line. None of it is reported again.
    pub(super) fn write_off(&self, cause: impl Display) {
        self.is_written_off.store(true, SeqCst);
        self.lost_refunds.report_last(self.unconfirmed(), cause);
    }
}

impl Owed {
    pub(super) fn confirm(mut self) {
        self.is_accounted_for = true;
    }

    /// `unreported` is the cause, unless a caller has got it and will report it.
    pub(super) fn fail(mut self, unreported: Option<impl Display>) {
        self.is_accounted_for = true;
        self.backlog.failed.fetch_add(1, SeqCst);
        unreported.inspect(|cause| self.backlog.report_lost(cause));
    }
}

impl Drop for Owed {
    fn drop(&mut self) {
        self.backlog.unconfirmed.fetch_sub(1, SeqCst);
        if !self.is_accounted_for {
            self.backlog.failed.fetch_add(1, SeqCst);
            self.backlog.report_lost("Redis never confirmed it");
        }
    }
}
