//! Time limits that count only the time in which this thread was running.
//!
//! After a stall, a plain timer would fire before the replies that are waiting in the socket were
//! read. Here time passes in ticks, and a stall of any length is one tick.

use std::time::Duration;

use tokio::time::{Interval, MissedTickBehavior};

const MAX_TICK: Duration = Duration::from_millis(50);

pub(super) struct Ticks(Interval);

impl Ticks {
    /// Ticks that are fine enough to measure `limit`. The first comes at once.
    pub(super) fn for_limit(limit: Duration) -> Self {
        let mut ticks =
            tokio::time::interval((limit / 10).clamp(Duration::from_millis(1), MAX_TICK));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self(ticks)
    }

    /// Waits for the next tick, and returns its length.
    pub(super) async fn next(&mut self) -> Duration {
        self.0.tick().await;
        self.0.period()
    }
}

/// The output of `step`, unless that takes longer than `limit`.
pub(super) async fn timeout_in_ticks<T>(
    limit: Duration,
    step: impl Future<Output = T>,
) -> Option<T> {
    let run_out = async {
        let (mut ticks, mut waited) = (Ticks::for_limit(limit), Duration::ZERO);
        while waited <= limit {
            waited += ticks.next().await;
        }
    };
    tokio::select! {
        biased;
        output = step => Some(output),
        () = run_out => None,
    }
}
