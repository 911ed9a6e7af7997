use std::sync::Arc;

use http::request::Parts;

use super::KeyExtractor;
use super::value::Source;
use crate::error::or_panic;
use crate::few::Few;
use crate::layer::routes::{Pattern, Table, decode, other_readings};
use crate::{Error, Key};

/// A parameter in the path, decoded as axum's `Path` does: `/tenants/%61cme` is the tenant `acme`.
///
/// It needs no router, and finds the parameter in every spelling that a
/// [route](crate::SlidingWindowLayer::route) covers. As with a [`Header`](super::Header), a client can
/// make values up.
///
/// - `007` and `+7` are `7`, and a UUID is in lower case, because handlers parse them alike.
/// - A file server takes `acme%2Fa` for `acme/a`. So where more segments may follow, the key is `acme`.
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
    fn value_in(&self, request: &Parts, path: &str) -> Option<Vec<u8>> {
        let routes = self.patterns.find_with_slash_variants(&request.method, path);
        let text = routes.iter().find_map(|route| route.pattern.value_in(path, &self.name))?;
        // To a file server, `a%2F` and `a//` are `a`.
        let mut value = Vec::new();
        for segment in
            decode(text).split(|&byte| byte == b'/').filter(|segment| !segment.is_empty())
        {
            value.extend((!value.is_empty()).then_some(b'/'));
            value.extend(segment);
        }
        Some(value).filter(|value| !value.is_empty())
    }
}

impl KeyExtractor for Path {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        let path = request.uri.path();
        let others = other_readings(path)?;
        let readings = [path].into_iter().chain(others.iter().map(String::as_str));
        let values: Few<_> = readings.filter_map(|path| self.value_in(request, path)).collect();
        // Readings may differ in where the value ends, but not in how it starts.
        let starts = values.iter().filter_map(|value| value.split(|&byte| byte == b'/').next());
        let start = self.source.only_value(starts)?;
        let shortest = values.iter().min_by_key(|value| value.len());
        Ok(id_key(shortest.map_or(start, Vec::as_slice)))
    }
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
