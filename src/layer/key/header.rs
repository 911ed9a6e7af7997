use http::HeaderName;
use http::header::{AUTHORIZATION, PROXY_AUTHORIZATION};
use http::request::Parts;

use super::KeyExtractor;
use super::value::Source;
use crate::error::or_panic;
use crate::{Error, Key};

/// The value of a header, such as an API key.
///
/// The key equals the value given as text, so `limiter.reset("key-1")` finds it; in
/// `Authorization`, the scheme is first respelled as in `Bearer key-1`.
///
/// A request without the header gets 400. So does one with a value over 16 KiB, or with two
/// different values, where the limiter and the handler might read different ones.
///
/// A client can make up values, and each gets a fresh budget. Check the value before this layer,
/// or stack a [`ClientIp`](super::ClientIp) limit outside it.
///
/// ```
/// use tower_sliding_window::key;
///
/// let api_key = key::Header::new("X-Api-Key");
/// let token = key::Header::new(http::header::AUTHORIZATION);
/// ```
#[derive(Clone, Debug)]
pub struct Header {
    name: HeaderName,
    source: Source,
}

impl Header {
    /// An extractor for the header `name`, in any case.
    ///
    /// # Panics
    ///
    /// If `name` is not a header name. Parse a name from configuration into a [`HeaderName`] first.
    #[track_caller]
    pub fn new(name: impl AsRef<str>) -> Self {
        let name = or_panic(header_name(name.as_ref()));
        Self { source: Source::new(name.as_str(), "header"), name }
    }
}

impl KeyExtractor for Header {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        let lines = request.headers.get_all(&self.name).iter();
        let value = self.source.only_value(lines.map(|line| line.as_bytes().trim_ascii()))?;
        if self.name == AUTHORIZATION || self.name == PROXY_AUTHORIZATION {
            return Ok(credentials(value));
        }
        Ok(value.into())
    }
}

/// Servers take `bearer  x` for `Bearer x`, so each spelling must not get a budget of its own.
fn credentials(value: &[u8]) -> Key {
    let Some(space) = value.iter().position(u8::is_ascii_whitespace) else {
        return value.into();
    };
    let mut usual = [&value[..space], b" ", value[space..].trim_ascii_start()].concat();
    usual[..space].make_ascii_lowercase();
    usual[..1].make_ascii_uppercase();
    usual.as_slice().into()
}

pub(crate) fn header_name(name: &str) -> Result<HeaderName, Error> {
    name.trim().parse().map_err(|_| Error::config(format!("{name:?} is not a valid header name")))
}
