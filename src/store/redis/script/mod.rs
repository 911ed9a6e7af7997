//! The Lua script, and the encoding of its arguments and replies.
//!
//! One `EVALSHA` is a run, which holds several [`Call`]s. A call is one or more [`Request`]s that
//! are applied atomically. Requests are encoded as steps, and one step can serve several keys or
//! callers.

mod answer;
mod call;
mod eviction;
mod reply;
mod request;

use std::sync::LazyLock;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use redis::{Cmd, Script};

pub(super) use self::answer::{Answer, Answers};
pub(super) use self::call::Call;
pub(super) use self::eviction::EvictionPolicy;
pub(super) use self::reply::read_reply;
pub(super) use self::request::{Kind, Request};
use super::settings::Settings;
use crate::store::LogId;

const SOURCE: &str = concat!(
    include_str!("start.lua"),
    include_str!("value.lua"),
    include_str!("plain.lua"),
    include_str!("counter.lua"),
    include_str!("common.lua"),
    include_str!("rule.lua"),
    // common.lua says why these files are wrapped in functions.
    "function define_long()\n",
    include_str!("long.lua"),
    "function define_pages()\n",
    include_str!("pages.lua"),
    include_str!("reset.lua"),
    "function define_editor()\n",
    include_str!("entries.lua"),
    include_str!("edit.lua"),
    include_str!("sweep.lua"),
    include_str!("record.lua"),
    include_str!("refund.lua"),
    include_str!("retention.lua"),
    include_str!("format1.lua"),
    "return editor end\n",
    "return pages end\n",
    "return long end\n",
    "function define_more()\n",
    include_str!("more.lua"),
    "return more end\n",
    include_str!("batch.lua"),
);
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// The version of the naming. Values carry their own, so that a log keeps its key.
const NAME_VERSION: &str = "v1";
/// Braces would make a hash tag, and send all of a limiter's keys to one node of a cluster.
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Covers the gap between the script's reading of the clock and the one that sets the TTL.
const TTL_MARGIN_MILLIS: u64 = 100;
/// A TTL runs on Redis's clock whatever the store reads, and an injected clock may stand still.
const TTL_MARGIN_MILLIS_CUSTOM_CLOCK: u64 = 60_000;

/// The name of a log's Redis key.
pub(super) fn key_name(prefix: &str, log: LogId<'_>) -> String {
    // `format!` would take a fifth of a call's time in this process.
    let digest = log.digest();
    let digit = |at: usize| b"0123456789abcdef"[(digest >> (124 - 4 * at)) as usize % 16];
    let digits: [u8; 32] = std::array::from_fn(digit);
    let mut name = String::with_capacity(prefix.len() + log.limiter().len() + 40);
    name.extend([prefix, NAME_VERSION, ":"]);
    name.extend(utf8_percent_encode(log.limiter(), ESCAPED_IN_NAMES));
    name.extend([":", str::from_utf8(&digits).unwrap_or_default()]);
    name
}

/// A key that no log has, for probes.
pub(super) fn scratch_key(prefix: &str, number: u32) -> String {
    format!("{prefix}{NAME_VERSION}:probe:{number}")
}

/// Whether to send the script's hash, or its source to a server that does not know the hash.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Hash,
    Source,
}

/// One run of the script over `calls`.
pub(super) fn command(settings: &Settings, form: Form, calls: &[&Call]) -> Cmd {
    let (time, ttl_margin) = match &settings.clock {
        Some(clock) => ((clock.now() / 1_000) as f64, TTL_MARGIN_MILLIS_CUSTOM_CLOCK),
        None => (-1.0, TTL_MARGIN_MILLIS),
    };
    let mut numbers = vec![time, fastrand::u32(..).into(), ttl_margin as f64];
    let keys = call::write_steps(calls, || settings.now(), &mut numbers);
    let bytes: Vec<_> = numbers.into_iter().map(f64::to_le_bytes).collect();

    let mut command = Cmd::with_capacity(4 + keys.len(), 80 * (keys.len() + 1) + 8 * bytes.len());
    match form {
        Form::Hash => command.arg("EVALSHA").arg(SCRIPT.get_hash()),
        Form::Source => command.arg("EVAL").arg(SOURCE),
    };
    command.arg(keys.len()).arg(keys).arg(bytes.as_flattened());
    command
}

/// Tries each command that the script needs on `key`. The reply names those that fail.
pub(super) fn verify_command(settings: &Settings, key: &str) -> Cmd {
    let mut command = redis::cmd("EVAL");
    command.arg(include_str!("verify.lua")).arg(1).arg(key).arg(settings.clock.is_none());
    command
}
