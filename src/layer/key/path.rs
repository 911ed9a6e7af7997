use std::borrow::Cow;
use std::sync::Arc;

use http::request::Parts;

use super::KeyExtractor;
use super::value::Source;
use crate::error::or_panic;
use crate::layer::routes::{Pattern, Sent, Table, decode, has_own_parameter, other_readings};
use crate::{Error, Key};

/// A parameter in the path, decoded as axum's `Path` does: `/tenants/%61cme` is the tenant `acme`.
///
/// It needs no router, and finds the parameter in every spelling that a
/// [route](crate::SlidingWindowLayer::route) covers. As with a [`Header`](super::Header), a client can
/// make values up.
///
/// - `007` and `+7` are `7`, and a UUID is in lower case, because handlers parse them alike.
/// - An id may hold `%2F` if it is a URL, or if the layer is on an axum route that has the parameter.
///   Otherwise a file server may take `acme%2Fa` for `acme/a`, so the key is `acme`.
/// - A request without the parameter gets 400, as does one whose readings give it two values.
///
/// ```
/// use tower_sliding_window::key;
///
/// let tenant = key::Path::new("/tenants/{tenant}"); // also in `/tenants/acme/users/7`
/// ```
#[derive(Clone, Debug)]
pub struct Path {
    patterns: Table<()>,
    name: String,
    source: Source,
}

impl Path {
    /// An extractor for the last parameter of `pattern`, in paths that start like that.
    ///
    /// # Panics
    ///
    /// If `pattern` is malformed, or has no parameter.
    #[track_caller]
    pub fn new(pattern: &str) -> Self {
        let start = or_panic(Pattern::parse(pattern));
        let Some(name) = start.parameters().last().map(str::to_owned) else {
            panic!("{pattern:?} has no parameter; write one as in `/tenants/{{tenant}}`");
        };
        // Nothing can follow a wildcard, and nothing needs to.
        let longer = Pattern::parse(&format!("{}/{{*_}}", start.as_str().trim_end_matches('/')));
        Self::in_patterns([Ok(start), longer].into_iter().flatten().map(Arc::new), &name)
    }

    pub(crate) fn in_patterns(patterns: impl Iterator<Item = Arc<Pattern>>, name: &str) -> Self {
        Self {
            patterns: Table::of_patterns(patterns),
            name: name.into(),
            source: Source::new(name, "path parameter"),
        }
    }

    /// The decoded value in one reading of the path.
    fn value_in<'a>(&self, request: &Parts, path: &'a str) -> Option<Cow<'a, [u8]>> {
        let routes = self.patterns.find_with_slash_variants(request, path);
        let value = decode(routes.iter().find_map(|it| it.pattern.value_in(path, &self.name))?);
        Some(value).filter(|value| segments(value).next().is_some())
    }
}

impl KeyExtractor for Path {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        // One reading alone could be a decoy, so the value comes from all of them.
        let (path, readings) = match request.extensions.get() {
            Some(Sent { uri, readings }) => (uri.path(), readings),
            None => (request.uri.path(), &other_readings(request.uri.path())?),
        };
        let as_sent = self.value_in(request, path);
        let others: Vec<_> =
            readings.iter().filter_map(|path| self.value_in(request, path)).collect();
        let values = as_sent.iter().chain(&others);
        // Readings may differ in where the value ends, but not in how it starts.
        let start = self.source.only_value(values.clone().filter_map(|it| segments(it).next()))?;
        Ok(match as_sent.as_deref() {
            Some(url) if is_url(url) => url.into(),
            Some(id) if id.contains(&b'/') && has_own_parameter(request, &self.name) => {
                id_key(&as_file_name(id))
            }
            _ => {
                let shortest = values.min_by_key(|value| value.len());
                id_key(&as_file_name(shortest.map_or(start, |value| value)))
            }
        })
    }
}

/// To a file server, `a%2F`, `a%2F.` and `a%2Fb%2F..` are all `a`.
fn as_file_name(value: &[u8]) -> Vec<u8> {
    let mut kept = Vec::new();
    for segment in segments(value) {
        match segment {
            b"." if !kept.is_empty() => {}
            b".." if kept.len() > 1 => drop(kept.pop()),
            name => kept.push(name),
        }
    }
    kept.join(&b'/')
}

fn segments(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
}

fn is_url(value: &[u8]) -> bool {
    let scheme = value.iter().take_while(|it| it.is_ascii_alphanumeric() || b"+-.".contains(it));
    value[scheme.count()..].starts_with(b"://")
}

fn id_key(value: &[u8]) -> Key {
    let digits = value.strip_prefix(b"+").unwrap_or(value);
    let is_hex = |byte: &u8| byte.is_ascii_hexdigit() || *byte == b'-';
    if !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) {
        let first = digits.iter().position(|&digit| digit != b'0').unwrap_or(digits.len() - 1);
        digits[first..].into()
    } else if matches!(value.len(), 32 | 36) && value.iter().all(is_hex) {
        value.to_ascii_lowercase().into()
    } else {
        value.into()
    }
}
