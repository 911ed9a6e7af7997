use std::borrow::Cow;
use std::time::Duration;

use super::part::{Part, Pricing};
use super::{Group, Limiter};
use crate::{Error, Key, Quota, Usage};

/// What one request asks of one limit, from [`Limiter::ask`]. It does nothing until it is given to
/// [`Limiter::charge_all`].
#[must_use]
#[derive(Debug)]
pub struct Ask {
    limiter: Limiter,
    key: Key,
    cost: u64,
    pub(super) pricing: Pricing,
    quota: Option<Box<Quota>>,
    pub(super) max_wait: Duration,
}

impl Limiter {
    /// Asks for one unit of `key`'s budget, under this limiter's quota.
    #[inline]
    pub fn ask(&self, key: impl Into<Key>) -> Ask {
        let (limiter, key) = (self.clone(), key.into());
        Ask {
            limiter,
            key,
            cost: 1,
            pricing: Pricing::Fixed,
            quota: None,
            max_wait: Duration::ZERO,
        }
    }
}

impl Ask {
    /// Asks for `cost` units, which no settlement changes.
    #[inline]
    pub fn cost(self, cost: u64) -> Self {
        Self { cost, pricing: Pricing::Fixed, ..self }
    }

    /// Asks for `estimate` units until [`Charge::settle`](crate::Charge::settle) gives the true cost.
    #[inline]
    pub fn estimate(self, estimate: u64) -> Self {
        Self { cost: estimate, pricing: Pricing::Estimate, ..self }
    }

    /// Judges by `quota` in place of the limiter's own, as for a paid plan. The key keeps its
    /// history.
    #[inline]
    pub fn quota(self, quota: Quota) -> Self {
        Self { quota: Some(Box::new(quota)), ..self }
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
        let limiter = &self.limiter;
        let quota = &self.quota.map_or_else(|| limiter.quota(), |quota| *quota);
        let usage = async {
            limiter.can_enforce(quota)?;
            limiter.0.store.usage(limiter.log(self.key, quota), quota).answer().await
        };
        usage.await.inspect_err(|error| limiter.0.counters.error(error.kind()))
    }

    /// Constructs the part in place, to avoid copying it: it is four times the size of an ask.
    #[inline(always)]
    pub(super) fn add_to(self, group: &mut Group<'static>) {
        let part = group.parts.push_with(|| Part::new(Cow::Owned(self.limiter), self.key));
        (part.cost, part.pricing, part.max_wait) = (self.cost, self.pricing, self.max_wait);
        (part.has_plan_quota, part.quota_override) = (self.quota.is_some(), self.quota);
        part.refresh_quota();
    }
}
