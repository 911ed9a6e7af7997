//! Sorts Redis's errors into transient ones and set-up errors that someone must fix.
//!
//! This goes by the error's code. Only `ERR`, which covers all kinds, is told apart by its text.

use std::fmt::Display;

use redis::{RedisError, ServerError};

use crate::{Error, ErrorKind};

pub(super) const SILENT: &str = "it did not answer in time";
pub(super) const NEEDS_VERSION: &str = "Redis 7.0 or later, or Valkey, is needed";
pub(super) const NEEDS_CLOCK: &str =
    "where `TIME` cannot be allowed, give the store a `.clock(..)`";

/// The server cannot run commands at present.
const TRANSIENT: [&str; 8] =
    ["LOADING", "BUSY", "OOM", "READONLY", "CLUSTERDOWN", "MASTERDOWN", "MISCONF", "NOREPLICAS"];
const FULL: &str = "max number of clients";
const FORBIDDEN: [&str; 9] = [
    "noperm",
    "no permissions",
    "acl failure",
    "can't run this command",
    "can't access",
    "not allowed",
    "unknown command",
    "unknown redis command",
    "unsupported command",
];

pub(super) fn unavailable(server: impl Display, cause: impl Display) -> Error {
    Error::new(ErrorKind::StoreUnavailable, format!("Redis at {server} is unavailable: {cause}"))
}

pub(super) fn busy(server: impl Display, cause: &str) -> Error {
    Error::new(ErrorKind::StoreBusy, format!("Redis at {server} is busy: {cause}"))
}

pub(super) fn set_up(server: impl Display, cause: impl Display) -> Error {
    Error::config(format!("Redis at {server} is set up wrongly for this client: {cause}"))
}

/// The error's text, without the arguments that it quotes, since one of them may be a password.
fn error_text(error: &ServerError) -> String {
    let details = error.details().unwrap_or("");
    let details = details.split(", with args").next().unwrap_or(details);
    format!("{} {details}", error.code()).replace(char::is_control, " ")
}

fn mentions(error: &ServerError, signs: &[&str]) -> bool {
    let text = error_text(error).to_lowercase();
    signs.iter().any(|sign| text.contains(sign))
}

/// How to fix an error, unless it is transient.
fn remedy(error: &ServerError) -> Option<&'static str> {
    const ALLOW: &str = "allow it for this user";
    const CHECK_LOGIN: &str = "check the user and the password";
    let says = |signs: &[&str]| mentions(error, signs);
    match error.code() {
        "NOAUTH" | "WRONGPASS" => Some(CHECK_LOGIN),
        "NOPERM" => Some(ALLOW),
        "DENIED" => Some("let it accept other hosts"),
        // Raised by our script.
        "NOTIME" => Some(NEEDS_CLOCK),
        code if TRANSIENT.contains(&code) => None,
        _ if says(&["compil", "syntax error", "unexpected symbol"]) => {
            Some("the script does not compile there, and Redis 7.0 or later, or Valkey, is needed")
        }
        _ if says(&["scripting", "lua"]) && says(&["disabled", "not enabled", "not supported"]) => {
            Some("turn scripting on")
        }
        _ if says(&["scripting engine"]) => Some("load Valkey's Lua module"),
        _ if says(&["db index", "in cluster mode"]) => Some("pick another database"),
        _ if says(&["invalid password", "username-password"]) => Some(CHECK_LOGIN),
        _ if says(&FORBIDDEN) => Some(ALLOW),
        _ => None,
    }
}

/// Whether the server lacks the command, and is not just keeping it from this user for now.
pub(super) fn is_unsupported(error: &ServerError) -> bool {
    matches!(error.code(), "NOPROTO" | "ERR" | "unsupported") && !mentions(error, &[FULL])
}

/// Whether the script has met a key that has left a migrating hash slot since the run began.
pub(super) fn has_moved(error: &ServerError) -> bool {
    mentions(error, &["non local key"])
}

/// Whether the server turned the command away. A proxy's `ERR` may come after it has run.
pub(super) fn did_not_run(error: &ServerError) -> bool {
    TRANSIENT.contains(&error.code()) || remedy(error).is_some()
}

pub(super) fn of_command(server: impl Display, error: &ServerError) -> Error {
    explain(server, error, error_text(error))
}

/// For `AUTH`, whose error a proxy might fill with what it was sent.
pub(super) fn of_login(server: impl Display, error: &ServerError, password: &str) -> Error {
    let (text, start) = (error_text(error), password.chars().take(4).collect::<String>());
    explain(
        server,
        error,
        if text.contains(&start) { "it rejected the login".into() } else { text },
    )
}

fn explain(server: impl Display, error: &ServerError, text: String) -> Error {
    match remedy(error) {
        Some(remedy) => set_up(server, format_args!("{text}; {remedy}")),
        None if mentions(error, &[FULL]) => unavailable(
            server,
            format_args!("{text}; raise its `maxclients`, or close idle clients"),
        ),
        None => unavailable(server, text),
    }
}

/// For a node that cannot be asked about a key which it is importing. That ends with the migration.
pub(super) fn of_asking(server: impl Display, error: &ServerError) -> Error {
    let text = error_text(error);
    busy(server, &format!("a hash slot is moving to it, which needs the command `ASKING`: {text}"))
}

/// For an error inside the script, which wraps Redis's own in one code.
pub(super) fn of_key(server: impl Display, error: &ServerError) -> Error {
    if error.code() == "LATER" {
        let message = format!(
            "Redis at {server} holds this key's log in format {}, which a later release wrote; \
             upgrade this replica",
            error.details().unwrap_or("").escape_debug(),
        );
        return Error::new(ErrorKind::StoreDamaged, message);
    }
    if mentions(error, &FORBIDDEN) {
        let text = error.details().unwrap_or("");
        return set_up(
            server,
            format_args!("{text}; `RedisStore::verify` names the commands to allow"),
        );
    }
    let message = format!(
        "Redis at {server} holds a foreign or damaged value under this key; \
         `Limiter::reset` removes it"
    );
    Error::new(ErrorKind::StoreDamaged, message)
}

pub(super) fn of_connection(server: impl Display, error: &RedisError) -> Error {
    // A parser's error quotes the bytes that it was given, which could be our own, echoed.
    if error.is_io_error() {
        unavailable(server, format_args!("the connection was lost ({error})"))
    } else {
        unavailable(server, "its reply is not in Redis's protocol")
    }
}

pub(super) fn stopped() -> Error {
    Error::config("the Redis client has stopped after a panic")
}
