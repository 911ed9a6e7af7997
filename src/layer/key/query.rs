use std::borrow::Cow;

use http::request::Parts;

use super::KeyExtractor;
use super::value::Source;
use crate::{Error, Key};

/// The value of a query parameter, decoded as axum's `Query` does: `a%20b` and `a+b` are `a b`.
///
/// A request without it gets 400, as does one with two different values. As with a
/// [`Header`](super::Header), a client can make values up.
///
/// ```
/// use tower_sliding_window::key;
///
/// let api_key = key::Query::new("api_key");
/// ```
#[derive(Clone, Debug)]
pub struct Query {
    name: String,
    source: Source,
}

impl Query {
    /// An extractor for the parameter `name`, whose case counts.
    pub fn new(name: impl AsRef<str>) -> Self {
        let name = name.as_ref().trim();
        Self { name: name.into(), source: Source::new(name, "query parameter") }
    }
}

impl KeyExtractor for Query {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        let pairs = form_urlencoded::parse(request.uri.query().unwrap_or("").as_bytes());
        let values = pairs.filter(|(name, _)| *name == self.name).map(|(_, value)| match value {
            Cow::Borrowed(value) => Cow::Borrowed(value.as_bytes()),
            Cow::Owned(value) => Cow::Owned(value.into_bytes()),
        });
        Ok((*self.source.only_value(values)?).into())
    }
}
