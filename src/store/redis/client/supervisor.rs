//! Drives a session from the client's thread: gives it ticks, and decides which runtime polls it.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;

use super::placement::TaskToken;
use super::server::Server;
use super::session::{Ending, Session};
use super::ticks::Ticks;
use crate::Error;
use crate::sync::lock;

/// How long a silent connection is kept open, to refund the checks that the server admits if it
/// wakes.
const MAX_LATENESS: Duration = Duration::from_secs(600);

pub(super) struct Supervisor {
    session: Arc<Mutex<Session>>,
    server: Arc<Server>,
}

impl Supervisor {
    pub(super) fn new(session: Session, server: Arc<Server>) -> Self {
        Self { session: Arc::new(Mutex::new(session)), server }
    }

    pub(super) async fn run(&self, timeout: Duration) -> Ending {
        let (mut ticks, mut is_active) = (Ticks::for_limit(timeout), true);
        loop {
            let poll_here = poll_fn(|cx| {
                let mut session = lock(&self.session);
                if self.server.with_placement(|placement| placement.is_on_caller_runtime()) {
                    Poll::Pending
                } else {
                    session.poll(cx)
                }
            });
            tokio::select! {
                biased;
                tick = ticks.next(), if is_active => is_active = self.tick(tick),
                ending = poll_here => return ending,
                () = self.server.woken() => is_active = true,
            }
        }
    }

    /// Returns whether another tick is needed.
    fn tick(&self, tick: Duration) -> bool {
        let mut session = lock(&self.session);
        let was_on_caller_runtime =
            self.server.with_placement(|placement| placement.is_on_caller_runtime());
        let replies = session.tick(tick, was_on_caller_runtime);
        let caller_task = |token| {
            poll_on_caller_runtime(
                Arc::downgrade(&self.session),
                Arc::downgrade(&self.server),
                token,
            )
        };
        self.server.with_placement(|placement| placement.end_tick(replies, caller_task));
        was_on_caller_runtime || replies > 0 || session.is_waiting() || self.server.has_work()
    }

    /// Fails the callers of a silent server, and then waits for its late replies.
    pub(super) async fn abandon(self, cause: Error) {
        lock(&self.session).abandon(&cause);
        let late_replies = poll_fn(|cx| lock(&self.session).poll(cx));
        let _gone_for_good = tokio::time::timeout(MAX_LATENESS, late_replies).await;
    }
}

async fn poll_on_caller_runtime(
    session: Weak<Mutex<Session>>,
    server: Weak<Server>,
    token: TaskToken,
) {
    poll_fn(|cx| {
        let Some(session) = session.upgrade() else { return Poll::Ready(()) };
        let mut session = lock(&session);
        // Checked under the lock, so that a task whose token was revoked cannot take the socket
        // back.
        if !token.is_valid() {
            return Poll::Ready(());
        }
        token.waker.register(cx.waker());
        session.poll(cx).map(drop)
    })
    .await;
    // If the session has ended, its supervisor must hear of it.
    if let Some(server) = server.upgrade().filter(|_| token.is_valid()) {
        server.recall_session();
    }
}
