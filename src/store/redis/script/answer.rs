//! What the script says about one request.

use std::time::Duration;

use redis::Value;

use super::{EvictionPolicy, Request};
use crate::Quota;
use crate::few::Few;
use crate::log::Stamp;
use crate::store::Tally;
use crate::store::fallback::{LogVersion, RedisAnswer};

/// One for each request of a call, or none if it was not run.
pub(crate) type Answers = Few<Answer>;

/// The script's reply to one request. It is empty for refunds, bans and resets.
#[derive(Clone, Default)]
pub(crate) struct Answer {
    /// The time on the script's clock, in microseconds, and the log's generation.
    stamp: Stamp,
    tallies: [Tally; Quota::MAX_WINDOWS],
    windows: usize,
    ban_micros: u64,
    pub(crate) starts_ban: bool,
    /// The units that a check has taken ahead.
    pub(crate) ahead: u64,
    text: Option<Box<str>>,
}

impl Answer {
    pub(crate) fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub(crate) fn version(&self) -> LogVersion {
        let Stamp { time, generation } = self.stamp;
        LogVersion { time, generation, follows_reset: generation.is_multiple_of(2) }
    }

    pub(crate) fn tallies(&self) -> impl Iterator<Item = Tally> + Clone {
        self.tallies[..self.windows].iter().copied()
    }

    pub(crate) fn for_fallback(&self) -> RedisAnswer<'_> {
        let tallies = &self.tallies[..self.windows];
        RedisAnswer { version: self.version(), tallies, ban_left: self.ban_left() }
    }

    pub(crate) fn ban_left(&self) -> Duration {
        Duration::from_micros(self.ban_micros)
    }

    pub(crate) fn eviction_policy(&self) -> EvictionPolicy {
        EvictionPolicy::named(self.text.as_deref().unwrap_or(""))
    }

    /// Supplies the eviction policy, if the script was asked for it and could not read it.
    pub(crate) fn fill_in_policy(&mut self, policy: &EvictionPolicy) {
        if self.text.as_deref() == Some("") {
            self.text = policy.name().map(Box::from);
        }
    }

    /// The answer for the next caller of a shared step, after one who was charged `cost`.
    pub(super) fn after(mut self, cost: u64) -> Self {
        self.tallies[..self.windows].iter_mut().for_each(|tally| tally.used += cost);
        Self { starts_ban: false, ..self }
    }

    pub(super) fn read(request: &Request, numbers: &mut impl Iterator<Item = u64>) -> Option<Self> {
        let Some(limits) = request.limits() else { return Some(Self::default()) };
        let stamp = Stamp { time: numbers.next()?, generation: numbers.next()? };
        let mut answer = Self { stamp, windows: limits.len(), ..Self::default() };
        for tally in &mut answer.tallies[..answer.windows] {
            *tally =
                Tally { used: numbers.next()?, wait_nanos: numbers.next()?.saturating_mul(1_000) };
        }
        if request.ahead > 0 {
            answer.ahead = numbers.next()?;
        }
        Some(answer)
    }

    /// Adds a ban or a text, which come apart from the numbers.
    pub(super) fn with(self, other: &Value) -> Option<Self> {
        match other {
            Value::Int(micros) => {
                Some(Self { ban_micros: micros.unsigned_abs(), starts_ban: *micros < 0, ..self })
            }
            Value::BulkString(text) => {
                Some(Self { text: Some(String::from_utf8_lossy(text).into()), ..self })
            }
            _ => None,
        }
    }
}
