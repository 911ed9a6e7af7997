//! Runs a session from the client's thread: keeps its time, and picks its host.

use std::future::poll_fn;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;

use super::host::Invitation;
use super::server::Server;
use super::session::{Ending, Session};
use super::waiting::Ticks;
use crate::Error;
use crate::sync::lock;

/// How long a silent connection is kept, to take back what the server admits when it wakes.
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
        let (mut ticks, mut is_active) = (Ticks::within(timeout), true);
        loop {
            let work_at_home = poll_fn(|cx| {
                let mut session = lock(&self.session);
                if self.server.with_host(|host| host.is_away()) {
                    Poll::Pending
                } else {
                    session.poll(cx)
                }
            });
            tokio::select! {
                biased;
                tick = ticks.next(), if is_active => is_active = self.tick(tick),
                ending = work_at_home => return ending,
                () = self.server.woken() => is_active = true,
            }
        }
    }

    /// Returns whether another tick is needed.
    fn tick(&self, tick: Duration) -> bool {
        let mut session = lock(&self.session);
        let was_away = self.server.with_host(|host| host.is_away());
        let replies = session.tick(tick, was_away);
        let guest = |invitation| {
            work_as_guest(Arc::downgrade(&self.session), Arc::downgrade(&self.server), invitation)
        };
        self.server.with_host(|host| host.review(replies, guest));
        was_away || replies > 0 || session.is_waiting() || self.server.has_work()
    }

    /// Lets the callers of a silent server go, and then waits for its late replies.
    pub(super) async fn abandon(self, cause: Error) {
        lock(&self.session).abandon(&cause);
        let hear_out = poll_fn(|cx| lock(&self.session).poll(cx));
        let _gone_for_good = tokio::time::timeout(MAX_LATENESS, hear_out).await;
    }
}

async fn work_as_guest(
    session: Weak<Mutex<Session>>,
    server: Weak<Server>,
    invitation: Invitation,
) {
    poll_fn(|cx| {
        let Some(session) = session.upgrade() else { return Poll::Ready(()) };
        let mut session = lock(&session);
        // Checked under the lock, so that a guest who has been sent away cannot take the socket back.
        if !invitation.stands() {
            return Poll::Ready(());
        }
        invitation.waker.register(cx.waker());
        session.poll(cx).map(drop)
    })
    .await;
    // If the session has ended, its supervisor must hear of it.
    if let Some(server) = server.upgrade().filter(|_| invitation.stands()) {
        server.recall_session();
    }
}
