use std::borrow::Cow;
use std::fmt;

use super::Limiter;
use super::part::Part;
use crate::{Error, Key, Quota, Usage};

/// What one request asks of one limit, from [`Limiter::ask`]. It does nothing until it is given to
/// [`Limiter::charge_all`].
#[must_use]
pub struct Ask(pub(super) Part<'static>);

impl Limiter {
    /// Asks for one unit of `key`'s budget, under this limiter's quota.
    #[inline]
    pub fn ask(&self, key: impl Into<Key>) -> Ask {
        let mut ask = Ask(Part::new(Cow::Owned(self.clone()), key.into()));
        ask.0.follow_limiter();
        ask
    }
}

impl Ask {
    /// Asks for `cost` units, which no settlement changes.
    #[inline]
    pub fn cost(mut self, cost: u64) -> Self {
        self.0.set_cost(cost, false);
        self
    }

    /// Asks for `estimate` units until [`Charge::settle`](crate::Charge::settle) gives the true cost.
    #[inline]
    pub fn estimate(mut self, estimate: u64) -> Self {
        self.0.set_cost(estimate, true);
        self
    }

    /// Judges by `quota` in place of the limiter's own, as for a paid plan. The key keeps its
    /// history.
    #[inline]
    pub fn quota(mut self, quota: Quota) -> Self {
        self.0.set_quota(quota);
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
        let (limiter, quota) = (&self.0.limiter, self.0.quota());
        let usage = async {
            limiter.can_enforce(quota)?;
            limiter.0.store.usage(self.0.log(), quota).await
        };
        usage.await.inspect_err(|error| limiter.0.counters.error(error.kind()))
    }
}

impl fmt::Debug for Ask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ask").field(&self.0).finish()
    }
}
