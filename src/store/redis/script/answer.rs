//! What the script replies.

use std::time::Duration;

use redis::{ServerError, Value};

use super::{Call, EvictionPolicy, Request};
use crate::Quota;
use crate::few::Few;
use crate::log::Stamp;
use crate::store::Tally;
use crate::store::fallback::{Heard, Sighting};

/// One for each request of a call, or none if it was not run.
pub(crate) type Answers = Few<Answer>;

/// The script's reply to one request. Refunds, bans and resets leave it empty.
#[derive(Clone, Default)]
pub(crate) struct Answer {
    /// The time on the script's clock, in microseconds, and the log's generation.
    stamp: Stamp,
    tallies: [Tally; Quota::MAX_WINDOWS],
    windows: usize,
    ban_micros: u64,
    pub(crate) starts_ban: bool,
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

    pub(crate) fn heard(&self) -> Heard<'_> {
        let tallies = &self.tallies[..self.windows];
        Heard { sighting: self.sighting(), tallies, ban_left: self.ban_left() }
    }

    pub(crate) fn ban_left(&self) -> Duration {
        Duration::from_micros(self.ban_micros)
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

/// The answers or the error for each of a run's `calls`, or `None` if the reply is not the script's.
///
/// The reply is the answers' numbers, packed one after the other. If some answers have a ban, a text
/// or an error, it is an array: those numbers, and then the place and the value of each such answer.
pub(crate) fn read_reply<'a>(
    reply: &Value,
    calls: impl Iterator<Item = &'a Call>,
) -> Option<Vec<Result<Answers, ServerError>>> {
    let (packed, mut others) = match reply {
        Value::Array(values) => values.split_first()?,
        packed => (packed, &[][..]),
    };
    let Value::BulkString(packed) = packed else { return None };
    let mut numbers = packed.as_chunks().0.iter().map(|&bytes| f64::from_le_bytes(bytes) as u64);

    let (mut results, mut place) = (Vec::with_capacity(calls.size_hint().0), 0);
    for call in calls {
        let (mut answers, mut error) = (Answers::default(), None);
        for (_, request) in call.requests.iter() {
            let mut answer = Answer::read(request, &mut numbers)?;
            if let [Value::Int(at), other, later @ ..] = others
                && *at == place
            {
                others = later;
                match other {
                    Value::Int(micros) => {
                        (answer.ban_micros, answer.starts_ban) =
                            (micros.unsigned_abs(), *micros < 0)
                    }
                    Value::BulkString(text) => {
                        answer.text = Some(String::from_utf8_lossy(text).into())
                    }
                    Value::ServerError(found) => _ = error.get_or_insert(found),
                    _ => return None,
                }
            }
            answers.push(answer);
            place += 1;
        }
        results.push(error.cloned().map_or(Ok(answers), Err));
    }
    (numbers.next().is_none() && others.is_empty()).then_some(results)
}
