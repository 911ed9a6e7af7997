use std::fmt;
use std::time::Duration;

use super::Limiter;
use super::part::{Part, Pricing};
use crate::{Error, Key, Quota, Usage};

/// What one request asks of one limit, from [`Limiter::ask`]. It does nothing until it is given to
/// [`Limiter::charge_all`].
#[must_use]
pub struct Ask(pub(super) Part);

impl Limiter {
    /// Asks for one unit of `key`'s budget, under this limiter's quota.
    #[inline]
    pub fn ask(&self, key: impl Into<Key>) -> Ask {
        Ask(Part::new(self.clone(), key.into()))
    }
}

impl Ask {
    /// Asks for `cost` units, which no settlement changes.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        (self.0.cost, self.0.pricing) = (cost, Pricing::Fixed);
        self
    }

    /// Asks for `estimate` units until [`Charge::settle`](crate::Charge::settle) gives the true cost.
    #[inline]
    pub fn estimate(mut self, estimate: u64) -> Self {
        (self.0.cost, self.0.pricing) = (estimate, Pricing::Estimate);
        self
    }

    /// Judges by `quota` in place of the limiter's own, as for a paid plan. The key keeps its
    /// history.
    #[inline]
    pub fn quota(mut self, quota: Quota) -> Self {
        (self.0.quota, self.0.has_own_quota) = (quota, true);
        self
    }

    /// What the key has used of each of the quota's windows. Looking charges nothing.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::{Limiter, Quota};
    ///
    /// let tokens = Limiter::new(Quota::per_minute(10_000));
    /// let usage = tokens.ask("user-7").quota(Quota::per_hour(900_000)).usage().await?;
    /// assert_eq!(usage.remaining(), 900_000);
    /// # Ok(()) }
    /// ```
    pub async fn usage(self) -> Result<Usage, Error> {
        let Part { limiter, quota, .. } = &self.0;
        let usage = async {
            limiter.can_enforce(quota)?;
            limiter.0.store.usage(self.0.log(), quota).await
        };
        usage.await.inspect_err(|error| limiter.0.counters.error(error.kind()))
    }

    /// Settings for the layer. `origin` comes back in each [`Part`]. A dry run holds no other limit
    /// back, and `max_wait` is how long the request may wait for this limit.
    #[inline]
    pub(crate) fn for_layer(mut self, origin: usize, is_dry_run: bool, max_wait: Duration) -> Self {
        (self.0.origin, self.0.is_dry_run) = (origin, is_dry_run);
        self.0.max_wait = if is_dry_run { Duration::ZERO } else { max_wait };
        self
    }
}

impl fmt::Debug for Ask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ask").field(&self.0).finish()
    }
}
