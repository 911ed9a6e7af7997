use super::Limiter;
use crate::store::{Receipt, Reply};
use crate::{Decision, Error, Key};

/// A check that can be taken back, from [`Limiter::charge`]. Dropping it leaves it charged.
#[derive(Debug)]
pub struct Charge {
    limiter: Limiter,
    key: Key,
    cost: u64,
    decision: Decision,
    receipt: Receipt,
}

impl Limiter {
    /// [`Limiter::check_n`], with the means to refund.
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
        let key = key.into();
        let answer = self.ask_now(key, cost).await;
        self.observe(&answer, false);
        let (decision, receipt) = answer?;
        Ok(Charge { limiter: self.clone(), key, cost, decision, receipt })
    }
}

impl Charge {
    /// The answer to the check.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// Removes this admission from the log. It removes nothing if the request was refused, if the
    /// entry has expired, or if the key was reset since.
    ///
    /// The refund starts with this call, and goes on if the future is dropped. While Redis is away
    /// it returns `Ok` at once, and is applied when Redis is back.
    pub fn refund(self) -> impl Future<Output = Result<(), Error>> + Send {
        let Self { limiter, key, cost, decision, receipt } = self;
        let reply = if decision.is_allowed() {
            limiter.give_back(key, receipt, cost)
        } else {
            Reply::Ready(Ok(()))
        };
        async { reply.await }
    }
}
