//! The Rust end of the Lua beside it: what a call sends, and what comes back.

mod eviction;

use std::fmt::Write;
use std::sync::LazyLock;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{Cmd, Script};

pub(super) use self::eviction::EvictionPolicy;
use super::settings::Settings;
use crate::Quota;
use crate::log::Stamp;
use crate::quota::Nanos;
use crate::store::fallback::Sighting;
use crate::store::{LogId, Tally};

const SOURCE: &str = concat!(
    include_str!("format.lua"),
    include_str!("plain.lua"),
    // Every run defines its functions anew, which costs more than a plain check, so these wait
    // until a call needs them.
    "local function define_whole_rule()\n",
    include_str!("value.lua"),
    include_str!("rule.lua"),
    include_str!("slots.lua"),
    include_str!("calls.lua"),
    "end\n",
    include_str!("reset.lua"),
    include_str!("batch.lua"),
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

const FORMAT_VERSION: &str = "v1";
/// Braces would make a hash tag, and send all of a limiter's keys to one node of a cluster.
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Covers the gap between the script's reading of the clock and the one that sets the TTL.
const TTL_MARGIN_MILLIS: u64 = 100;
/// A TTL runs on Redis's clock whatever the store reads, and an injected clock may stand still.
const TTL_MARGIN_MILLIS_CUSTOM_CLOCK: u64 = 60_000;

const MIN_RESET_TTL_MILLIS: u64 = 86_400_000;

/// The name of a log's Redis key.
pub(super) fn key_name(prefix: &str, log: LogId<'_>) -> String {
    let mut name = String::with_capacity(prefix.len() + log.limiter().len() + 40);
    let limiter = utf8_percent_encode(log.limiter(), ESCAPED_IN_NAMES);
    let _infallible = write!(name, "{prefix}{FORMAT_VERSION}:{limiter}:{:032x}", log.digest());
    name
}

/// A key that no log has, for probes.
pub(super) fn scratch_key(prefix: &str, number: u32) -> String {
    format!("{prefix}{FORMAT_VERSION}:probe:{number}")
}

/// format.lua has the same numbers.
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
    pub(super) kind: Kind,
    cost: u64,
    bytes: Vec<u8>,
}

impl Request {
    pub(super) fn check(quota: &Quota, cost: u64) -> Self {
        // Any cost above the largest limit has the same answer, and this one is exact as a double.
        Self::new(Kind::Check, cost.min(Quota::MAX_LIMIT + 1), Stamp::default(), Some(quota))
    }

    pub(super) fn usage(quota: &Quota) -> Self {
        Self::new(Kind::Usage, 0, Stamp::default(), Some(quota))
    }

    pub(super) fn refund(cost: u64, admission: Stamp) -> Self {
        Self::new(Kind::Refund, cost, admission, None)
    }

    /// If the key has no log, replicas may remember an evicted one for `retention`, or longer under
    /// another plan.
    pub(super) fn reset(retention: Nanos) -> Self {
        let ttl_millis = retention.div_ceil(1_000_000).max(MIN_RESET_TTL_MILLIS);
        Self::new(Kind::Reset, 0, Stamp { time: ttl_millis, generation: 0 }, None)
    }

    pub(super) fn eviction_policy() -> Self {
        Self::new(Kind::EvictionPolicy, 0, Stamp::default(), None)
    }

    pub(super) fn is_refused_by(&self, answer: &Answer) -> bool {
        self.kind == Kind::Check && answer.number(0) == Some(1)
    }

    /// The refund of whatever this request charged.
    pub(super) fn undo(&self, answer: &Answer) -> Option<Self> {
        let was_charged = self.kind == Kind::Check && self.cost > 0 && !self.is_refused_by(answer);
        was_charged.then(|| Self::refund(self.cost, answer.stamp()))
    }

    fn new(kind: Kind, cost: u64, stamp: Stamp, quota: Option<&Quota>) -> Self {
        let head = [kind as u64, cost, stamp.time, stamp.generation];
        let micros = |length: Nanos| length.div_ceil(1_000);
        let windows = quota.map_or(&[][..], Quota::windows);
        let mut bytes = Vec::with_capacity(8 * (head.len() + 3 * windows.len()));
        let windows = windows.iter().flat_map(|w| [w.limit, micros(w.length), micros(w.slot)]);
        for number in head.into_iter().chain(windows) {
            bytes.extend((number as f64).to_be_bytes());
        }
        Self { kind, cost, bytes }
    }
}

/// The script's reply for one key. Refunds and resets leave it empty.
#[derive(Clone, Default)]
pub(crate) struct Answer(pub(super) Vec<u8>);

impl Answer {
    fn number(&self, index: usize) -> Option<u64> {
        let bytes = self.0.get(8 * index..)?.first_chunk()?;
        Some(f64::from_be_bytes(*bytes) as u64)
    }

    /// The time on the script's clock, in microseconds, and the log's generation.
    pub(super) fn stamp(&self) -> Stamp {
        Stamp { time: self.number(1).unwrap_or(0), generation: self.number(2).unwrap_or(0) }
    }

    pub(super) fn sighting(&self) -> Sighting {
        let Stamp { time, generation } = self.stamp();
        Sighting { time, generation, follows_reset: generation.is_multiple_of(2) }
    }

    pub(super) fn eviction_policy(&self) -> EvictionPolicy {
        EvictionPolicy::named(&String::from_utf8_lossy(&self.0))
    }

    pub(super) fn tallies(&self) -> impl Iterator<Item = Tally> + Clone {
        (3..).step_by(2).map_while(|at| {
            let wait_nanos = self.number(at + 1)?.saturating_mul(1_000);
            Some(Tally { used: self.number(at)?, wait_nanos })
        })
    }
}

/// Whether to send the script's hash, or its source to a server that does not know the hash.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Hash,
    Source,
}

/// One run of the script over `calls`.
pub(super) fn command<'a>(
    settings: &Settings,
    form: Form,
    calls: impl Iterator<Item = (&'a str, &'a Request)> + Clone,
) -> Cmd {
    let (time, ttl_margin) = match &settings.clock {
        Some(clock) => ((clock.now() / 1_000) as f64, TTL_MARGIN_MILLIS_CUSTOM_CLOCK),
        None => (-1.0, TTL_MARGIN_MILLIS),
    };
    let shared = [time, fastrand::u32(..).into(), ttl_margin as f64].map(f64::to_be_bytes);

    let count = calls.clone().count();
    let mut command = Cmd::with_capacity(4 + 2 * count, 128 * (count + 1));
    match form {
        Form::Hash => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        Form::Source => command.arg("EVAL").arg(SOURCE),
    };
    command.arg(count);
    for (key, _) in calls.clone() {
        command.arg(key);
    }
    command.arg(shared.as_flattened());
    let requests = calls.map(|(_, request)| request);
    let is_uniform = requests.clone().zip(requests.clone().skip(1)).all(|(a, b)| a == b);
    for request in requests.take(if is_uniform { 1 } else { count }) {
        command.arg(request.bytes.as_slice());
    }
    command
}

/// Tries each command that the script needs on `key`. The reply names those that fail.
pub(super) fn rehearsal(settings: &Settings, key: &str) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("verify.lua")).arg(1).arg(key).arg(settings.clock.is_none());
    command
}
