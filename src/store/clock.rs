use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::quota::Nanos;

/// Where a store in this process reads the time.
#[derive(Clone)]
pub(super) enum Clock {
    Tokio { start: Instant },
    Custom(Arc<dyn Fn() -> Nanos + Send + Sync>),
}

impl Clock {
    /// About 146 years, which leaves room to add any window without overflow.
    const LAST_SECOND: u64 = (1 << 62) / 1_000_000_000;

    pub(super) fn tokio() -> Self {
        Self::Tokio { start: Instant::now() }
    }

    pub(super) fn custom(read: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self::Custom(Arc::new(move || Self::nanos(read())))
    }

    /// A clock that sees the current runtime's paused time from any thread.
    #[cfg(feature = "redis")]
    pub(super) fn on_this_runtime(self) -> Self {
        let runtime = tokio::runtime::Handle::try_current().ok();
        Self::Custom(Arc::new(move || {
            let _entered = runtime.as_ref().map(|runtime| runtime.enter());
            self.now()
        }))
    }

    #[inline]
    pub(super) fn now(&self) -> Nanos {
        match self {
            Self::Tokio { start } => Self::nanos(start.elapsed()),
            Self::Custom(read) => read(),
        }
    }

    /// [`Self::now`] for the stores of one group, which share one reading of Tokio's clock.
    #[inline]
    pub(super) fn now_with(&self, shared: &mut Option<Instant>) -> Nanos {
        match self {
            Self::Tokio { start } => Self::nanos(*shared.get_or_insert_with(Instant::now) - *start),
            Self::Custom(read) => read(),
        }
    }

    #[inline]
    fn nanos(time: Duration) -> Nanos {
        time.as_secs().min(Self::LAST_SECOND) * 1_000_000_000 + Nanos::from(time.subsec_nanos())
    }
}
