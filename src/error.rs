use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

/// Why a setting was rejected, or why no decision could be made.
///
/// A refusal is not an error: it is a [`Decision`](crate::Decision). Messages never hold key text
/// or passwords.
///
/// ```
/// use tower_sliding_window::{ErrorKind, Quota};
///
/// let error = "1/M".parse::<Quota>().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Config);
/// assert!(error.to_string().contains("minute or month"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: Cow<'static, str>,
}

/// The cause of an [`Error`], which also picks the layer's answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The program is set up wrongly: a bad quota, a wrong Redis password. 500.
    Config,
    /// The server gave the request no client address. 500, unless an `.or(..)` finds another key.
    MissingPeer,
    /// The request does not carry the key. 400, unless an `.or(..)` finds another.
    MissingKey,
    /// The request carries a key that is too long or ambiguous. 400.
    InvalidKey,
    /// [`Limiter::acquire`](crate::Limiter::acquire) was given a cost that can never fit.
    NeverFits,
    /// The store's memory cap is too small to hold even this one key. 503.
    StoreFull,
    /// The store is up, but has more calls waiting than it can answer in time. 503.
    StoreBusy,
    /// The store did not answer. 503.
    StoreUnavailable,
    /// The store holds something under this key that this release cannot read. 503.
    StoreDamaged,
}

impl Error {
    /// When to ask again after a store was busy or away.
    pub(crate) const RETRY_AFTER: Duration = Duration::from_secs(1);

    /// An error for a custom extractor or store to return.
    ///
    /// The message is logged, and for the two key kinds it is shown to the client, so keep key
    /// text out of it.
    pub fn new(kind: ErrorKind, message: impl Into<Cow<'static, str>>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    /// The cause.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The `Retry-After` to send, if this error is transient.
    pub(crate) fn retry_after(&self) -> Option<Duration> {
        matches!(self.kind, ErrorKind::StoreBusy | ErrorKind::StoreUnavailable)
            .then_some(Self::RETRY_AFTER)
    }

    pub(crate) fn config(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(ErrorKind::Config, message)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Unwraps a setting that was written in code, pointing the panic at the user's line.
#[track_caller]
pub(crate) fn or_panic<T>(setting: Result<T, Error>) -> T {
    match setting {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}
