//! What the script is asked about one key.

use std::time::Duration;

use super::Answer;
use crate::Quota;
use crate::log::Stamp;
use crate::quota::Nanos;

const MIN_RESET_TTL_MILLIS: u64 = 86_400_000;
/// Added to a quota's exact bits if it counts in slots. common.lua has the same number.
const MAY_MERGE: u64 = 256;
/// A short log in counter mode is merged once it has this many entries more than slots.
const UNMERGED_ENTRIES: u64 = 16;

/// The numbers before a quota's windows.
const QUOTA_HEAD: usize = 4;

/// The Lua has the same numbers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Check = 1,
    Usage = 2,
    Record = 3,
    Ban = 4,
    Refund = 5,
    Reset = 6,
    EvictionPolicy = 7,
}

/// What to do with one key.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    /// The cost, a ban's length or a reset's TTL.
    pub(super) amount: u64,
    /// A quota or a receipt, as rule.lua describes them.
    pub(super) details: Vec<u64>,
    /// The most units that a check may take ahead, beyond its cost.
    pub(super) ahead: u64,
    /// When a ban began, which may be long before an outage lets it through.
    began: Option<Nanos>,
}

fn micros(length: Nanos) -> u64 {
    length.div_ceil(1_000)
}

impl Request {
    fn new(kind: Kind, amount: u64, details: Vec<u64>) -> Self {
        Self { kind, amount, details, ahead: 0, began: None }
    }

    pub(crate) fn check(quota: &Quota, cost: u64) -> Self {
        Self::under(quota, Kind::Check, cost)
    }

    pub(crate) fn taking_ahead(self, units: u64) -> Self {
        Self { ahead: units.min(Quota::MAX_LIMIT), ..self }
    }

    pub(crate) fn usage(quota: &Quota) -> Self {
        Self::under(quota, Kind::Usage, 1)
    }

    pub(crate) fn record(quota: &Quota, cost: u64) -> Self {
        Self::under(quota, Kind::Record, cost)
    }

    pub(crate) fn ban(length: Duration, now: Nanos) -> Self {
        let length = micros(length.min(Quota::MAX_WINDOW).as_nanos() as Nanos);
        // A log that is made for the ban needs to keep nothing else.
        let ban = Self::new(Kind::Ban, length, vec![0; QUOTA_HEAD]);
        Self { began: Some(now), ..ban }
    }

    pub(crate) fn refund(cost: u64, admission: Stamp) -> Self {
        Self::new(Kind::Refund, cost, vec![admission.time, admission.generation])
    }

    /// A reset leaves a marker. If the key has no log, the marker must outlive what replicas
    /// remember of an evicted one: `retention`, or longer under another plan.
    pub(crate) fn reset(retention: Nanos) -> Self {
        let ttl_millis = retention.div_ceil(1_000_000).max(MIN_RESET_TTL_MILLIS);
        Self::new(Kind::Reset, if retention > 0 { ttl_millis } else { 0 }, Vec::new())
    }

    pub(crate) fn eviction_policy() -> Self {
        Self::new(Kind::EvictionPolicy, 0, Vec::new())
    }

    fn under(quota: &Quota, kind: Kind, cost: u64) -> Self {
        let windows = quota.windows().iter().map(|w| [w.limit, micros(w.length), micros(w.slot)]);
        let keep = windows.clone().map(|[_, length, slot]| length + slot).max().unwrap_or(0);
        let exact_bits = u64::from(quota.retention().exact_bits());
        let (plan, merge_at) = if quota.longest().is_exact() {
            (exact_bits, u32::MAX.into())
        } else {
            (exact_bits + MAY_MERGE, quota.slots_in(keep * 1_000) + UNMERGED_ENTRIES)
        };
        let mut details = Vec::with_capacity(QUOTA_HEAD + 3 * windows.len());
        details.extend([keep, plan, merge_at, micros(quota.ban)]);
        windows.for_each(|window| details.extend(window));
        // Any cost above the largest limit has the same effect, and this one is exact as a double.
        Self::new(kind, cost.min(Quota::MAX_LIMIT + 1), details)
    }

    /// The amount to send. A ban is shorter by the time that it has waited.
    pub(super) fn amount_at(&self, now: impl Fn() -> Nanos) -> u64 {
        let waited = self.began.map_or(0, |began| now().saturating_sub(began) / 1_000);
        self.amount.saturating_sub(waited)
    }

    /// The limit of each window, if the answer has numbers.
    pub(super) fn limits(&self) -> Option<impl ExactSizeIterator<Item = u64>> {
        let has_numbers = matches!(self.kind, Kind::Check | Kind::Usage | Kind::Record);
        Some(has_numbers.then(|| &self.details[QUOTA_HEAD..])?.iter().step_by(3).copied())
    }

    pub(super) fn is_refused_by(&self, answer: &Answer) -> bool {
        let refuses = |(limit, used)| limit == 0 || self.amount.saturating_add(used) > limit;
        let counts = answer.tallies().map(|tally| tally.used);
        let is_full = || self.limits().is_some_and(|limits| limits.zip(counts).any(refuses));
        self.kind == Kind::Check && (!answer.ban_left().is_zero() || is_full())
    }
}
