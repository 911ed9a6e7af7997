//! What the script replies.

use redis::{ServerError, Value};

use super::{EvictionPolicy, Request};
use crate::Quota;
use crate::log::Stamp;
use crate::store::Tally;
use crate::store::fallback::Sighting;

/// The script's reply to one call. Refunds and resets leave it empty.
#[derive(Clone, Default)]
pub(crate) struct Answer {
    /// The time on the script's clock, in microseconds, and the log's generation.
    stamp: Stamp,
    tallies: [Tally; Quota::MAX_WINDOWS],
    windows: usize,
    text: Option<Box<str>>,
}

impl Answer {
    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub(crate) fn sighting(&self) -> Sighting {
        let Stamp { time, generation } = self.stamp;
        Sighting { time, generation, follows_reset: generation.is_multiple_of(2) }
    }

    pub(crate) fn tallies(&self) -> impl Iterator<Item = Tally> + Clone {
        self.tallies[..self.windows].iter().copied()
    }

    pub(crate) fn eviction_policy(&self) -> EvictionPolicy {
        EvictionPolicy::named(self.text.as_deref().unwrap_or(""))
    }

    fn read(request: &Request, numbers: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let Some(limits) = request.limits() else { return Some(Self::default()) };
        let stamp = Stamp { time: numbers.next()?, generation: numbers.next()? };
        let mut answer = Self { stamp, windows: limits.len(), ..Self::default() };
        for tally in &mut answer.tallies[..answer.windows] {
            *tally =
                Tally { used: numbers.next()?, wait_nanos: numbers.next()?.saturating_mul(1_000) };
        }
        Some(answer)
    }
}

/// The answer or error for each of a run's `requests`, or `None` if the reply is not the script's.
///
/// The reply is the calls' numbers, packed one after the other. If some calls have a text or an
/// error, it is an array: those numbers, and then the place and the value of each such call.
pub(crate) fn read_reply<'a>(
    reply: &Value,
    requests: impl Iterator<Item = &'a Request>,
) -> Option<Vec<Result<Answer, ServerError>>> {
    let (packed, mut others) = match reply {
        Value::Array(values) => values.split_first()?,
        packed => (packed, &[][..]),
    };
    let Value::BulkString(packed) = packed else { return None };
    let mut numbers = packed.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as u64);

    let mut answers = Vec::with_capacity(requests.size_hint().0);
    for (place, request) in (0..).zip(requests) {
        let mut answer = Ok(Answer::read(request, &mut numbers)?);
        if let [Value::Int(at), other, later @ ..] = others
            && *at == place
        {
            others = later;
            match (other, &mut answer) {
                (Value::BulkString(text), Ok(answer)) => {
                    answer.text = Some(String::from_utf8_lossy(text).into())
                }
                (Value::ServerError(error), _) => answer = Err(error.clone()),
                _ => return None,
            }
        }
        answers.push(answer);
    }
    (numbers.next().is_none() && others.is_empty()).then_some(answers)
}
