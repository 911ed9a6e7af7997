use std::net::Ipv6Addr;

use http::header::{AUTHORIZATION, HOST, PROXY_AUTHORIZATION};
use http::request::Parts;
use http::{HeaderName, Version};

use super::KeyExtractor;
use super::value::Source;
use crate::error::or_panic;
use crate::{Error, Key};

/// The value of a header, such as an API key.
///
/// The key equals the value given as text, so `limiter.reset("key-1")` finds it; in
/// `Authorization`, the scheme is first respelled as in `Bearer key-1`. `Host` and `X-Forwarded-Host`
/// are in lower case, with no port or last dot, and `Host` is also found on HTTP/2.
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
    holds_host: bool,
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
        let holds_host = name == HOST || name == "x-forwarded-host";
        Self { source: Source::new(name.as_str(), "header"), name, holds_host }
    }
}

impl KeyExtractor for Header {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        let lines =
            || request.headers.get_all(&self.name).iter().map(|it| it.as_bytes().trim_ascii());
        if self.holds_host {
            // Handlers differ in which side of it they take for the host.
            if lines().any(|line| line.contains(&b'@')) {
                return Err(self.source.invalid("has an `@` in it"));
            }
            let in_uri = host_in_uri(request).filter(|_| self.name == HOST);
            return Ok(self.source.only_value(lines().chain(in_uri).map(host))?.into());
        }
        let value = self.source.only_value(lines())?;
        if self.name == AUTHORIZATION || self.name == PROXY_AUTHORIZATION {
            return Ok(credentials(value));
        }
        Ok(value.into())
    }
}

/// HTTP/2 has the host in the URI. On HTTP/1 a `Host` header stands, since a client may connect to one
/// host and name another.
fn host_in_uri(request: &Parts) -> Option<&[u8]> {
    let counts = request.version >= Version::HTTP_2 || !request.headers.contains_key(HOST);
    request.uri.host().filter(|_| counts).map(str::as_bytes)
}

/// The one spelling of `host[:port]`. A client can write any port, wherever it has connected.
fn host(value: &[u8]) -> Vec<u8> {
    let bracketed = || str::from_utf8(value).ok()?.strip_prefix('[')?.split_once(']');
    if let Some(address) = bracketed().and_then(|(address, _)| address.parse::<Ipv6Addr>().ok()) {
        return format!("[{address}]").into();
    }
    let name = value.split(|&byte| byte == b':').next().unwrap_or_default();
    let dots = name.iter().rev().take_while(|&&byte| byte == b'.').count();
    name[..name.len() - dots].to_ascii_lowercase()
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
