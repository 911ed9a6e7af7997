use http::header::COOKIE;
use http::request::Parts;

use super::KeyExtractor;
use super::value::Source;
use crate::{Error, Key};

/// The value of a cookie, percent-decoded as `CookieJar` and `tower-cookies` do, and without quotes.
///
/// A request without it gets 400, as does one with two different values. As with a
/// [`Header`](super::Header), a client can make values up.
///
/// ```
/// use tower_sliding_window::key;
///
/// let session = key::Cookie::new("session");
/// ```
#[derive(Clone, Debug)]
pub struct Cookie {
    name: String,
    source: Source,
}

impl Cookie {
    /// An extractor for the cookie `name`, whose case counts.
    pub fn new(name: impl AsRef<str>) -> Self {
        let name = name.as_ref().trim();
        Self { name: name.into(), source: Source::new(name, "cookie") }
    }
}

impl KeyExtractor for Cookie {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        // A pair that is not UTF-8 must not hide the others on its line.
        let lines = request.headers.get_all(COOKIE).iter();
        let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let cookies =
            pairs.filter_map(|pair| cookie::Cookie::parse_encoded(str::from_utf8(pair).ok()?).ok());
        let own = cookies.filter(|cookie| cookie.name() == self.name);
        Ok(self.source.only_value(own.map(|cookie| cookie.value_trimmed().to_owned()))?.into())
    }
}
