//! Which runtime polls a session: the client's own thread, or its callers' runtime.
//!
//! The client's thread is always safe, but each call then crosses threads twice, which costs a
//! third of the throughput. So while many calls come from one runtime, a task there polls the
//! session. The session moves back as soon as another runtime calls, or a tick passes without a
//! reply.

use std::sync::{Arc, Weak};

use futures_util::task::AtomicWaker;
use tokio::runtime::{Handle, Id};
use tokio::task::JoinSet;

/// With fewer replies in a tick, moving would cost more than it saves.
const MIN_REPLIES_TO_MOVE: u32 = 4;

/// Given to the task on the callers' runtime, which may poll the session while this is valid.
pub(super) struct TaskToken {
    alive: Weak<()>,
    pub(super) waker: Arc<AtomicWaker>,
}

impl TaskToken {
    /// Once this is false, the task must leave the session alone.
    pub(super) fn is_valid(&self) -> bool {
        self.alive.strong_count() > 0
    }
}

#[derive(Default)]
pub(super) struct Placement {
    caller_task: Option<CallerTask>,
    /// The runtimes that calls have come from in the current tick.
    callers: Callers,
}

struct CallerTask {
    runtime: Id,
    waker: Arc<AtomicWaker>,
    _keeps_token_valid: Arc<()>,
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

impl Placement {
    pub(super) fn is_on_caller_runtime(&self) -> bool {
        self.caller_task.is_some()
    }

    /// Records the calling thread's runtime. Returns whether that moved the session back to the
    /// client's thread.
    pub(super) fn note_caller(&mut self) -> bool {
        let caller = Handle::try_current().ok();
        let id = caller.as_ref().map(Handle::id);
        match (&self.callers, caller) {
            (Callers::None, Some(caller)) => self.callers = Callers::One(caller),
            (Callers::One(earlier), _) if Some(earlier.id()) == id => {}
            _ => self.callers = Callers::Mixed,
        }
        self.caller_task.take_if(|caller_task| Some(caller_task.runtime) != id).is_some()
    }

    pub(super) fn caller_task_waker(&self) -> Option<&Arc<AtomicWaker>> {
        self.caller_task.as_ref().map(|caller_task| &caller_task.waker)
    }

    /// Decides where the session runs, after a tick with this many `replies`. `task` makes the task
    /// for the callers' runtime.
    pub(super) fn end_tick<F>(&mut self, replies: u32, task: impl FnOnce(TaskToken) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        match std::mem::take(&mut self.callers) {
            _ if replies == 0 => self.move_to_client_thread(),
            Callers::One(runtime)
                if !self.is_on_caller_runtime() && replies >= MIN_REPLIES_TO_MOVE =>
            {
                let (waker, _keeps_token_valid, mut _task) =
                    (Arc::default(), Arc::new(()), JoinSet::new());
                let token = TaskToken {
                    alive: Arc::downgrade(&_keeps_token_valid),
                    waker: Arc::clone(&waker),
                };
                _task.spawn_on(task(token), &runtime);
                self.caller_task =
                    Some(CallerTask { runtime: runtime.id(), waker, _keeps_token_valid, _task });
            }
            _ => {}
        }
    }

    pub(super) fn move_to_client_thread(&mut self) {
        self.caller_task = None;
    }
}
