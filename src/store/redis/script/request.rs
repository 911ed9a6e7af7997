//! What the script is asked, as the numbers that batch.lua reads.

use foldhash::{HashMap, HashMapExt};

use super::Answer;
use crate::Quota;
use crate::log::Stamp;
use crate::quota::Nanos;

const MIN_RESET_TTL_MILLIS: u64 = 86_400_000;
/// Added to a quota's exact bits if it counts in slots. edit.lua has the same number.
const MAY_MERGE: u64 = 256;
/// A short log in counter mode is merged once it has this many entries more than slots.
const UNMERGED_ENTRIES: u64 = 16;

/// batch.lua has the same numbers.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Check = 1,
    Usage = 2,
    Refund = 3,
    Reset = 4,
    EvictionPolicy = 5,
}

/// What to do with one key.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub(crate) kind: Kind,
    /// The cost or, for a reset, a TTL.
    amount: u64,
    /// A quota or a receipt, as rule.lua describes them.
    details: Vec<u64>,
}

impl Request {
    pub(crate) fn check(quota: &Quota, cost: u64) -> Self {
        // Any cost above the largest limit has the same answer, and this one is exact as a double.
        Self::under(quota, Kind::Check, cost.min(Quota::MAX_LIMIT + 1))
    }

    pub(crate) fn usage(quota: &Quota) -> Self {
        Self::under(quota, Kind::Usage, 0)
    }

    pub(crate) fn refund(cost: u64, admission: Stamp) -> Self {
        Self {
            kind: Kind::Refund,
            amount: cost,
            details: vec![admission.time, admission.generation],
        }
    }

    /// If the key has no log, replicas may remember an evicted one for `retention`, or longer under
    /// another plan.
    pub(crate) fn reset(retention: Nanos) -> Self {
        let ttl_millis = retention.div_ceil(1_000_000).max(MIN_RESET_TTL_MILLIS);
        Self { kind: Kind::Reset, amount: ttl_millis, details: Vec::new() }
    }

    pub(crate) fn eviction_policy() -> Self {
        Self { kind: Kind::EvictionPolicy, amount: 0, details: Vec::new() }
    }

    fn under(quota: &Quota, kind: Kind, amount: u64) -> Self {
        let micros = |length: Nanos| length.div_ceil(1_000);
        let windows = quota.windows().iter().map(|w| [w.limit, micros(w.length), micros(w.slot)]);
        let keep = windows.clone().map(|[_, length, slot]| length + slot).max().unwrap_or(0);
        let exact_bits = u64::from(quota.retention().exact_bits());
        let (plan, merge_at) = if quota.longest().is_exact() {
            (exact_bits, u32::MAX.into())
        } else {
            (exact_bits + MAY_MERGE, quota.slots_in(keep * 1_000) + UNMERGED_ENTRIES)
        };
        let mut details = Vec::with_capacity(3 + 3 * windows.len());
        details.extend([keep, plan, merge_at]);
        windows.for_each(|window| details.extend(window));
        Self { kind, amount, details }
    }

    /// The limit of each window, if the answer has numbers.
    pub(super) fn limits(&self) -> Option<impl ExactSizeIterator<Item = u64>> {
        let windows = matches!(self.kind, Kind::Check | Kind::Usage).then(|| &self.details[3..])?;
        Some(windows.iter().step_by(3).copied())
    }

    pub(crate) fn is_refused_by(&self, answer: &Answer) -> bool {
        let refuses = |(limit, used)| limit == 0 || self.amount.saturating_add(used) > limit;
        let counts = answer.tallies().map(|tally| tally.used);
        self.kind == Kind::Check
            && self.limits().is_some_and(|limits| limits.zip(counts).any(refuses))
    }

    /// The refund of whatever this request charged.
    pub(crate) fn undo(&self, answer: &Answer) -> Option<Self> {
        let was_charged =
            self.kind == Kind::Check && self.amount > 0 && !self.is_refused_by(answer);
        was_charged.then(|| Self::refund(self.amount, answer.stamp()))
    }
}

/// Appends the calls to `numbers`, and returns their keys, each of them once.
///
/// A step makes one request of a range of those keys. It is the kind, the range's two ends, the
/// amount and the number of details, which follow unless they are the same as the last step's.
pub(super) fn write_steps<'a>(
    calls: impl ExactSizeIterator<Item = (&'a str, &'a Request)>,
    numbers: &mut Vec<f64>,
) -> Vec<&'a str> {
    let (mut keys, mut places) =
        (Vec::with_capacity(calls.len()), HashMap::with_capacity(calls.len()));
    let (mut last_request, mut range_end) = (None::<&Request>, 0);
    for (key, request) in calls {
        let place = *places.entry(key).or_insert_with(|| {
            keys.push(key);
            keys.len() as f64
        });
        if last_request == Some(request) && numbers[range_end] + 1.0 == place {
            numbers[range_end] = place;
            continue;
        }
        let is_repeated = last_request.is_some_and(|last| last.details == request.details);
        let details = if is_repeated { &[][..] } else { &request.details };
        (last_request, range_end) = (Some(request), numbers.len() + 2);
        numbers.extend([
            (request.kind as u8).into(),
            place,
            place,
            request.amount as f64,
            details.len() as f64,
        ]);
        numbers.extend(details.iter().map(|&detail| detail as f64));
    }
    keys
}
