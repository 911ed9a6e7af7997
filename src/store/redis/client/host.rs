//! Where a session runs: at home on the client's thread, or as a guest on its callers' runtime.
//!
//! Home is always safe, but each call then crosses threads twice, which costs a third of the
//! throughput. So while many calls come from one runtime, the session moves there. It comes home as
//! soon as another runtime calls, or a tick passes without a reply.

use std::sync::{Arc, Weak};

use futures_util::task::AtomicWaker;
use tokio::runtime::{Handle, Id};
use tokio::task::JoinSet;

/// With fewer replies in a tick, moving would cost more than it saves.
const MIN_REPLIES_TO_MOVE: u32 = 4;

/// What a guest's task is given.
pub(super) struct Invitation {
    stands: Weak<()>,
    pub(super) waker: Arc<AtomicWaker>,
}

impl Invitation {
    /// Once this is false, the task must leave the session alone.
    pub(super) fn stands(&self) -> bool {
        self.stands.strong_count() > 0
    }
}

#[derive(Default)]
pub(super) struct Host {
    guest: Option<Guest>,
    /// Those of the current tick.
    callers: Callers,
}

struct Guest {
    runtime: Id,
    waker: Arc<AtomicWaker>,
    _invited: Arc<()>,
    _task: JoinSet<()>,
}

#[derive(Default)]
enum Callers {
    #[default]
    None,
    One(Handle),
    /// On several runtimes, or on none.
    Mixed,
}

impl Host {
    pub(super) fn is_away(&self) -> bool {
        self.guest.is_some()
    }

    /// Takes note of the calling thread's runtime. Returns whether that brought the session home.
    pub(super) fn note_caller(&mut self) -> bool {
        let caller = Handle::try_current().ok();
        let id = caller.as_ref().map(Handle::id);
        match (&self.callers, caller) {
            (Callers::None, Some(caller)) => self.callers = Callers::One(caller),
            (Callers::One(earlier), _) if Some(earlier.id()) == id => {}
            _ => self.callers = Callers::Mixed,
        }
        self.guest.take_if(|guest| Some(guest.runtime) != id).is_some()
    }

    pub(super) fn guest_waker(&self) -> Option<&Arc<AtomicWaker>> {
        self.guest.as_ref().map(|guest| &guest.waker)
    }

    /// Ends a tick that brought this many `replies`. `task` makes the guest's task, if one is due.
    pub(super) fn review<F>(&mut self, replies: u32, task: impl FnOnce(Invitation) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        match std::mem::take(&mut self.callers) {
            _ if replies == 0 => self.go_home(),
            Callers::One(runtime) if !self.is_away() && replies >= MIN_REPLIES_TO_MOVE => {
                let (waker, _invited, mut _task) = (Arc::default(), Arc::new(()), JoinSet::new());
                let invitation =
                    Invitation { stands: Arc::downgrade(&_invited), waker: Arc::clone(&waker) };
                _task.spawn_on(task(invitation), &runtime);
                self.guest = Some(Guest { runtime: runtime.id(), waker, _invited, _task });
            }
            _ => {}
        }
    }

    pub(super) fn go_home(&mut self) {
        self.guest = None;
    }
}
