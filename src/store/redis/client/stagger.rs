//! Spaces out batches whose answers arrive together.
//!
//! If all their callers woke at once, the next calls would all leave at once too, and Redis and
//! this process would take turns to stand idle. That nearly halves the throughput.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::time::Instant;

/// Redis is done with a smaller batch too soon for the overlap to matter.
const MIN_BATCH: usize = 16;
/// On a runtime with a long queue of its own, further turns would only add delay.
const MAX_DELAY: Duration = Duration::from_millis(1);

/// Each waiting batch holds a clone. None waits for another, so a stalled task stalls no others.
#[derive(Default)]
pub(super) struct Stagger(Arc<()>);

impl Stagger {
    /// Gives each batch that is ahead two turns of the runtime: one for its callers to wake, and
    /// one for their next calls to be sent.
    pub(super) async fn wait(&self, batch: usize) {
        if batch < MIN_BATCH {
            return;
        }
        let (place, start) = (self.0.clone(), Instant::now());
        let mut turns = 1 + 2 * (Arc::strong_count(&place) - 2);
        // Tokio's `yield_now` would keep the task where an idle worker cannot take it over.
        std::future::poll_fn(|context| {
            if turns == 0 || start.elapsed() > MAX_DELAY {
                return Poll::Ready(());
            }
            turns -= 1;
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}
