use std::time::Duration;

use super::{LogId, Receipt, Reply};
#[cfg(doc)]
use super::{Store, conformance};
use crate::{Decision, Quota};

/// What a [`Store`] needs for atomic groups, settlements, bans and slots in flight.
///
/// A store that returns this from [`Store::extended`] also promises that:
///
/// - every check is refused under a ban, which [`Quota::ban_length`] starts, and which
///   [`Decision::with_ban`] and [`Usage::with_ban`](crate::Usage::with_ban) report;
/// - under a quota that [is in flight](Quota::is_in_flight), an admission counts until it is
///   refunded. Such a quota always has logs of its own;
/// - [`Store::refund`] takes a receipt several times, for shares of its cost.
///
/// [`conformance`] tests all of this.
pub trait Extended: Send + Sync {
    /// The same number for handles that share their logs, and another for any other store in this
    /// process. The address of the shared state will do.
    fn id(&self) -> usize;

    /// Decides each of `checks` as [`Store::check`] would, in one atomic step. It records them all
    /// if all are admitted and the group `may_charge`, and otherwise none. No log comes twice.
    ///
    /// `None` means that these logs cannot be checked in one step, and that nothing was done. One
    /// log always can.
    fn check_all(
        &self,
        checks: &[Check<'_>],
        may_charge: bool,
    ) -> Reply<Option<Vec<(Decision, Receipt)>>>;

    /// Records a cost now, whether or not it fits.
    fn record(&self, check: Check<'_>) -> Reply<()>;

    /// Bans a log for `length`, unless it is banned for longer.
    fn ban(&self, log: LogId<'_>, length: Duration) -> Reply<()>;
}

/// A cost for one log, under one quota.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Check<'a> {
    /// Whose log it is.
    pub log: LogId<'a>,
    /// The quota to judge by, and to keep the entry for.
    pub quota: &'a Quota,
    /// The units.
    pub cost: u64,
}
