use super::part::{Part, Pricing};
use super::{Ask, Group, Limiter};
use crate::store::Reply;
use crate::{Decision, Error, Key};

/// A decision on one limit or several, with the means to settle or refund it.
///
/// Dropping it leaves its units charged, and frees its slots in flight. The compiler warns of one
/// that nobody looks at:
///
/// ```compile_fail
/// #![deny(unused_must_use)]
/// # async fn send(limiter: tower_sliding_window::Limiter) -> Result<(), tower_sliding_window::Error> {
/// limiter.charge("user-7", 1).await?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a refusal is not an error, so look at `decision()`; dropping this also frees its slots"]
pub struct Charge(
    /// Boxed, so that moving a charge is cheap.
    pub(super) Box<Group<'static>>,
);

impl Limiter {
    /// The most limits that one request can be charged to.
    pub const MAX_GROUP: usize = 32;

    /// [`Limiter::check_n`], with the means to refund, or to settle `cost` as an estimate.
    ///
    /// To count only failures, charge first and refund on success. Counting after the fact would
    /// let any number of parallel attempts through.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// # let password_is_right = || true;
    /// use tower_sliding_window::Limiter;
    ///
    /// let failures = Limiter::new("5/15m".parse()?);
    /// let attempt = failures.charge("user-7", 1).await?;
    /// if attempt.decision().is_allowed() && password_is_right() {
    ///     attempt.refund().await?;
    /// }
    /// assert_eq!(failures.usage("user-7").await?.used(), 0);
    /// # Ok(()) }
    /// ```
    pub async fn charge(&self, key: impl Into<Key>, cost: u64) -> Result<Charge, Error> {
        let mut ask = self.ask(key).cost(cost);
        ask.pricing = Pricing::EstimateOnAnyStore;
        Self::charge_all([ask]).await
    }

    /// Charges a request to all of these limits, or to none. Keys, costs, quotas and stores may differ.
    ///
    /// In one memory store or on one Redis server, that is one atomic step. Across stores or cluster
    /// slots, the limits are charged and then taken back if one refuses, even if this future is
    /// dropped. Asks with the same limiter name, key and store add up.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::{Limiter, MemoryStore, Quota};
    ///
    /// let store = MemoryStore::new();
    /// let requests = Limiter::with_store("requests", Quota::per_minute(60), store.clone());
    /// let tokens = Limiter::with_store("tokens", Quota::per_minute(10_000), store);
    ///
    /// let asks = [requests.ask("user-7"), tokens.ask("user-7").estimate(900)];
    /// let charge = Limiter::charge_all(asks).await?;
    /// assert!(charge.decision().is_allowed());
    /// assert_eq!(charge.decision_of("tokens").unwrap().remaining(), 9_100);
    ///
    /// charge.settle(1_450).await?;
    /// assert_eq!(tokens.usage("user-7").await?.used(), 1_450);
    /// assert_eq!(requests.usage("user-7").await?.used(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`](crate::ErrorKind::Config) for no asks or more than
    /// [`Limiter::MAX_GROUP`], or for one that its store cannot enforce. Otherwise, what a store
    /// fails with, unless another limit refuses. An error leaves nothing charged.
    pub fn charge_all(
        asks: impl IntoIterator<Item = Ask>,
    ) -> impl Future<Output = Result<Charge, Error>> + Send {
        let (asks, mut group) = (asks.into_iter(), Box::new(Group::new()));
        group.reserve(asks.size_hint().0);
        asks.take(Self::MAX_GROUP + 1).for_each(|ask| ask.add_to(&mut group));
        async move {
            let may_wait = group.parts.iter().any(|part| !part.max_wait.is_zero());
            if let Some(later) = group.decide(may_wait) {
                *group = later.await;
            }
            match group.deciding_part().and_then(|part| part.answer.as_ref()) {
                Some(Ok(_)) => Ok(Charge(group)),
                Some(Err(error)) => Err(error.clone()),
                None => Err(Error::config("a group needs at least one limit")),
            }
        }
    }
}

impl Charge {
    /// The decision of the limit that matters: the one with the longest wait if the request was
    /// refused, and otherwise the one with the least room.
    #[inline]
    pub fn decision(&self) -> Decision {
        self.0.deciding_part().and_then(Part::decision).copied().unwrap_or(Decision::UNLIMITED)
    }

    /// The decision of the limiter with this name. Of several, it is the one that matters.
    pub fn decision_of(&self, limiter: &str) -> Option<Decision> {
        Decision::most_important_of(limiter, self.decisions())
    }

    /// Each limiter's name and decision, in the order of the asks. A limit is left out if its store
    /// failed while another refused.
    pub fn decisions(&self) -> impl Iterator<Item = (&str, Decision)> {
        self.0.parts.iter().filter_map(|part| Some((part.limiter.name(), *part.decision()?)))
    }

    /// Replaces every estimate with the true `cost`, and frees the slots in flight.
    ///
    /// A lower cost shrinks the entry, which keeps its time. The excess of a higher one is recorded
    /// now, past the limit if need be, and later requests wait for it. A refused request stays free.
    ///
    /// It starts with this call, and goes on as a [refund](Self::refund) does.
    ///
    /// # Errors
    ///
    /// If a store fails, or is a custom one that cannot settle. That limit's estimate then stands.
    pub fn settle(mut self, cost: u64) -> impl Future<Output = Result<(), Error>> + Send {
        self.0.settle_where(cost, |_| true).answer()
    }

    /// [`Self::settle`] for the limiter with this name only. Later settlements and refunds leave
    /// that limit alone.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), tower_sliding_window::Error> {
    /// use tower_sliding_window::{Limiter, MemoryStore, Quota};
    ///
    /// let store = MemoryStore::new();
    /// let input = Limiter::with_store("input", Quota::per_minute(50_000), store.clone());
    /// let output = Limiter::with_store("output", Quota::per_minute(10_000), store);
    ///
    /// let asks = [input.ask("user-7").estimate(500), output.ask("user-7").estimate(2_000)];
    /// let mut charge = Limiter::charge_all(asks).await?;
    /// charge.settle_one("input", 612).await?;
    /// charge.settle(140).await?;
    /// assert_eq!(input.usage("user-7").await?.used(), 612);
    /// assert_eq!(output.usage("user-7").await?.used(), 140);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Also [`ErrorKind::Config`](crate::ErrorKind::Config) if no estimate or quota in flight has
    /// that name.
    pub fn settle_one(
        &mut self,
        limiter: &str,
        cost: u64,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let is_meant = |part: &Part| {
            part.limiter.name() == limiter.trim() && (part.is_estimate() || part.needs_settling())
        };
        let reply = if self.0.parts.iter().any(is_meant) {
            self.0.settle_where(cost, is_meant)
        } else {
            Reply::Ready(Err(Error::config(format!(
                "this charge has no estimate named {limiter:?}"
            ))))
        };
        reply.answer()
    }

    /// Removes this admission from each log. It removes nothing if the request was refused, if the
    /// entry has expired, or if the key was reset since.
    ///
    /// The refund starts with this call, and goes on if the future is dropped. While Redis is away
    /// it returns `Ok` at once, and is applied when Redis is back.
    pub fn refund(mut self) -> impl Future<Output = Result<(), Error>> + Send {
        self.0.refund_where(|_| true).answer()
    }
}
