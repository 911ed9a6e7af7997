//! A route as people write it: an optional method, and a path in axum's syntax.

use std::fmt;

use http::Method;
use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::mistakes;
use super::readings::INDEX;
use super::segment::{Segment, WILDCARD_IS_LAST};
use crate::Error;

/// Any word is a method to HTTP, but a typing mistake here would leave a route unlimited.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE \
                       PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";
const MAX_PATTERN: usize = 1024;
/// As in axum.
const MAX_PARAMETERS: usize = 25;

pub(crate) struct Pattern {
    method: Option<Method>,
    segments: Vec<Segment>,
    /// The same as they stand in a path that has been cleaned, if that differs.
    cleaned_segments: Option<Vec<Segment>>,
    shape: String,
    text: String,
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        if text.len() > MAX_PATTERN {
            return Err(Error::config("invalid route: the pattern is longer than 1024 bytes"));
        }
        Self::read(text).map_err(|flaw| Error::config(format!("invalid route {text:?}: {flaw}")))
    }

    fn read(text: &str) -> Result<Self, String> {
        let (method, path) = match *text.split_whitespace().collect::<Vec<_>>() {
            [path] => (None, path),
            [method, path] if !method.starts_with('/') => (Some(parse_method(method)?), path),
            _ => return Err("expected an optional method and a path, as in `POST /login`".into()),
        };
        // Clients encode what is not ASCII.
        let path = utf8_percent_encode(path, CONTROLS).to_string();
        let segments = parse_path(&path)?;
        let cleaned: Vec<_> = segments.iter().map(Segment::respelled).collect();
        let shape = cleaned.iter().map(Segment::shape).collect();
        let cleaned_segments = Some(cleaned).filter(|cleaned| *cleaned != segments);
        let text = method.as_ref().map_or(path.clone(), |method| format!("{method} {path}"));
        Ok(Self { method, segments, cleaned_segments, shape, text })
    }

    /// The pattern in its usual spelling.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// Equal for patterns that match the same requests. The key `route` is made of this, so changing its
    /// form would lose that history.
    pub(crate) fn identity(&self) -> (&str, &str) {
        (self.method().map_or("", Method::as_str), &self.shape)
    }

    /// Of two patterns that match a request, the greater is the more specific.
    pub(crate) fn specificity(&self, method: &Method) -> (&str, Option<u8>) {
        (&self.shape, self.rank(method))
    }

    pub(super) fn method(&self) -> Option<&Method> {
        self.method.as_ref()
    }

    /// How closely the pattern's method covers `method`, if it does.
    #[inline]
    pub(super) fn rank(&self, method: &Method) -> Option<u8> {
        match (self.method.as_ref(), method) {
            (None, _) => Some(0),
            // A WebSocket opens with GET over HTTP/1, and with CONNECT over HTTP/2.
            (Some(&Method::GET), &Method::HEAD | &Method::CONNECT) => Some(1),
            (Some(ours), theirs) => (ours == theirs).then_some(2),
        }
    }

    pub(super) fn segments(&self) -> &[Segment] {
        &self.segments
    }

    pub(super) fn cleaned_segments(&self) -> &[Segment] {
        self.cleaned_segments.as_ref().unwrap_or(&self.segments)
    }

    pub(super) fn last_segment(&self) -> &Segment {
        &self.segments[self.segments.len() - 1]
    }

    /// The names of its parameters and its wildcard, in order.
    pub(crate) fn parameters(&self) -> impl Iterator<Item = &str> {
        self.segments.iter().filter_map(Segment::name)
    }

    /// What the parameter `wanted` holds in a `path` that matches, still encoded.
    pub(crate) fn value_in<'a>(&self, path: &'a str, wanted: &str) -> Option<&'a str> {
        let mut rest = path.strip_prefix('/')?;
        for segment in &self.segments {
            let (text, after) = rest.split_once('/').unwrap_or((rest, ""));
            match segment {
                Segment::Parameter { prefix, name, suffix } if name == wanted => {
                    return text.strip_prefix(prefix)?.strip_suffix(suffix);
                }
                Segment::Wildcard { prefix, name } if name == wanted => {
                    // A folder matches by way of its index.
                    return if rest.is_empty() { Some(INDEX) } else { rest.strip_prefix(prefix) };
                }
                _ => rest = after,
            }
        }
        None
    }

    /// A request that matches this pattern, and as few others as may be.
    #[cfg(feature = "serde")]
    pub(crate) fn example(&self) -> (Method, String) {
        let path = self.cleaned_segments().iter().map(|segment| match segment {
            Segment::Literal(text) => format!("/{text}"),
            Segment::Parameter { prefix, suffix, .. } => format!("/{prefix}~{suffix}"),
            Segment::Wildcard { prefix, .. } => format!("/{prefix}~/~"),
        });
        (self.method.clone().unwrap_or_default(), path.collect())
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

fn parse_method(word: &str) -> Result<Method, String> {
    let known = METHODS.split(' ').find(|method| method.eq_ignore_ascii_case(word));
    let method = known.and_then(|method| method.parse().ok());
    method.ok_or_else(|| {
        format!("`{word}` is not a known method; name one, or leave it out to cover them all")
    })
}

fn parse_path(path: &str) -> Result<Vec<Segment>, String> {
    let path = path.strip_prefix('/').ok_or("the path must start with `/`")?;
    if path.contains(['?', '#']) {
        return Err("only the path is matched, not a query or a fragment".into());
    }
    let texts: Vec<_> = path.split('/').collect();
    let segments = texts.iter().map(|text| Segment::parse(text)).collect::<Result<Vec<_>, _>>()?;
    mistakes::check(&texts, &segments)?;
    if segments.iter().rev().skip(1).any(Segment::is_wildcard) {
        return Err(WILDCARD_IS_LAST.into());
    }
    if segments.iter().filter_map(Segment::name).count() > MAX_PARAMETERS {
        return Err(format!("a pattern has at most {MAX_PARAMETERS} parameters"));
    }
    Ok(segments)
}
