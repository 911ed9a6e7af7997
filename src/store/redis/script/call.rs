//! Requests that the script runs in one atomic step, as the numbers that batch.lua reads.

use std::sync::Arc;

use foldhash::{HashMap, HashMapExt};

use super::{Answer, Kind, Request};
use crate::few::Few;
use crate::quota::Nanos;

/// The kinds of the steps around a call of several requests. batch.lua has the same numbers.
const BEGIN: f64 = 8.0;
const COMMIT: f64 = 9.0;
/// The kinds of the steps that let the next check record more than its cost. See more.lua.
const SHARED: f64 = 10.0;
const AHEAD: f64 = 11.0;

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Call {
    /// Keys and their requests. There is at least one.
    pub(crate) requests: Few<(String, Request)>,
    /// Whether its checks are recorded if all of them fit.
    pub(crate) may_charge: bool,
}

impl Call {
    pub(crate) fn new(key: String, request: Request) -> Arc<Self> {
        Self::of(Few::One((key, request)), true)
    }

    pub(crate) fn of(requests: Few<(String, Request)>, may_charge: bool) -> Arc<Self> {
        Arc::new(Self { requests, may_charge })
    }

    /// The key that it is routed by.
    pub(crate) fn key(&self) -> &str {
        &self.requests[0].0
    }

    pub(crate) fn kind(&self) -> Kind {
        self.requests[0].1.kind
    }

    pub(crate) fn other_keys(&self) -> impl Iterator<Item = &str> {
        self.requests[1..].iter().map(|(key, _)| key.as_str()).filter(|key| *key != self.key())
    }

    /// Whether it is one check that others of its key and quota can share a step with.
    pub(crate) fn may_share(&self) -> bool {
        let [(_, request)] = &self.requests[..] else { return false };
        self.may_charge && request.kind == Kind::Check && request.amount > 0 && request.ahead == 0
    }

    pub(crate) fn takes_ahead(&self) -> bool {
        self.requests.iter().any(|(_, request)| request.ahead > 0)
    }

    pub(crate) fn shares_step_with(&self, other: &Self) -> bool {
        self.key() == other.key()
            && self.may_share()
            && other.may_share()
            && self.requests[0].1.details == other.requests[0].1.details
    }

    pub(super) fn cost(&self) -> u64 {
        self.requests[0].1.amount
    }

    pub(crate) fn is_refused_by(&self, answers: &[Answer]) -> bool {
        self.requests.iter().zip(answers).any(|((_, request), it)| request.is_refused_by(it))
    }

    /// The refunds of whatever this call's checks charged.
    pub(crate) fn undo(&self, answers: &[Answer]) -> Vec<Arc<Self>> {
        if self.kind() != Kind::Check || !self.may_charge || self.is_refused_by(answers) {
            return Vec::new();
        }
        let charged = self.requests.iter().zip(answers).filter(|((_, it), _)| it.amount > 0);
        let refund = |((key, request), answer): (&(String, Request), &Answer)| {
            Self::new(key.clone(), Request::refund(request.amount + answer.ahead, answer.stamp()))
        };
        charged.map(refund).collect()
    }
}

/// Splits a run's calls into those that share a step, and those that stand alone.
pub(super) fn sharers<'a, 'b>(calls: &'b [&'a Call]) -> impl Iterator<Item = &'b [&'a Call]> {
    calls.chunk_by(|earlier, later| earlier.shares_step_with(later))
}

/// Appends the calls to `numbers`, and returns their keys, each of them once.
///
/// A step makes one request of a range of those keys. It is the kind, the range's two ends, the
/// amount and the number of details, which follow unless they are the same as the last step's.
pub(super) fn write_steps<'a>(
    calls: &[&'a Call],
    now: impl Fn() -> Nanos,
    numbers: &mut Vec<f64>,
) -> Vec<&'a str> {
    let (mut keys, mut places) =
        (Vec::with_capacity(calls.len()), HashMap::with_capacity(calls.len()));
    let (mut last_request, mut range_end) = (None::<&Request>, None);
    for (call, followers) in sharers(calls).filter_map(<[_]>::split_first) {
        let is_group = call.requests.len() > 1 || !call.may_charge;
        if is_group {
            numbers.extend([BEGIN, 1.0, 0.0, u8::from(call.may_charge).into(), 0.0]);
            range_end = None;
        }
        for (key, request) in call.requests.iter() {
            let place = *places.entry(key.as_str()).or_insert_with(|| {
                keys.push(key.as_str());
                keys.len() as f64
            });
            let takes_more = !followers.is_empty() || request.ahead > 0;
            if takes_more {
                let kind = if followers.is_empty() { AHEAD } else { SHARED };
                numbers.extend([kind, 1.0, 0.0, request.ahead as f64, followers.len() as f64]);
                numbers.extend(followers.iter().map(|follower| follower.cost() as f64));
                range_end = None;
            }
            let is_next =
                |&end: &usize| numbers[end] + 1.0 == place && last_request == Some(request);
            if let Some(end) = range_end.filter(is_next) {
                numbers[end] = place;
                continue;
            }
            let is_repeated = last_request.is_some_and(|last| last.details == request.details);
            let details = if is_repeated { &[][..] } else { &request.details };
            (last_request, range_end) = (Some(request), (!takes_more).then_some(numbers.len() + 2));
            let (kind, amount) = ((request.kind as u8).into(), request.amount_at(&now) as f64);
            numbers.extend([kind, place, place, amount, details.len() as f64]);
            numbers.extend(details.iter().map(|&detail| detail as f64));
        }
        if is_group {
            numbers.extend([COMMIT, 1.0, 0.0, 0.0, 0.0]);
            range_end = None;
        }
    }
    keys
}
