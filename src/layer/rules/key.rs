//! A limit's `key` field.

use std::collections::BTreeMap;
use std::sync::Arc;

use http::request::Parts;

use super::fields::hint;
use super::value::{Flaw, Value};
use crate::key::{ClientIp, Cookie, Global, Header, Path, Query, header_name};
use crate::layer::routes::{Pattern, Table};
use crate::{Error, Key, KeyExtractor};

const BUILT_IN: [&str; 7] =
    ["ip", "global", "route", "header:NAME", "query:NAME", "cookie:NAME", "path:NAME"];
const MAX_PARTS: usize = 8;
pub(super) const EXAMPLE: &str = r#""ip" or "header:x-api-key""#;

pub(super) type Extractor = Arc<dyn KeyExtractor>;

/// One entry of the field.
#[derive(Debug)]
pub(super) enum KeyPart {
    Global,
    Route(Arc<RouteOf>),
    Header(Header),
    Query(Query),
    Cookie(Cookie),
    Path(Arc<Path>),
    /// `ip`, which needs the rest of the file, or a name that the program gives a meaning.
    Named(String),
}

pub(super) fn read(value: &Value, routes: &[Arc<Pattern>]) -> Result<Vec<KeyPart>, Flaw> {
    let words = value.words(EXAMPLE)?;
    if !(1..=MAX_PARTS).contains(&words.len()) {
        return Err(format!("it needs 1 to {MAX_PARTS} parts, such as {EXAMPLE}"));
    }
    words.into_iter().map(|word| read_part(word, routes)).collect()
}

fn read_part(word: &str, routes: &[Arc<Pattern>]) -> Result<KeyPart, Flaw> {
    let (kind, name) = word.split_once(':').unwrap_or((word, ""));
    let (kind, name) = (kind.trim().to_lowercase(), name.trim());
    Ok(match (&*kind, name) {
        ("global", "") => KeyPart::Global,
        ("route", "") => KeyPart::Route(Arc::new(RouteOf(Table::of_patterns(routes.to_vec())))),
        ("header" | "query" | "cookie" | "path", "") => {
            return Err(format!("`{kind}` needs a name; write `{kind}:NAME`"));
        }
        ("header", _) => {
            KeyPart::Header(Header::new(header_name(name).map_err(|it| it.to_string())?))
        }
        ("query", _) => KeyPart::Query(Query::new(name)),
        ("cookie", _) => KeyPart::Cookie(Cookie::new(name)),
        ("path", _) => {
            KeyPart::Path(path_parameter(name.trim_matches(['{', '*', '}']), routes)?.into())
        }
        _ => KeyPart::Named(word.to_lowercase()),
    })
}

/// Whether a program may register an extractor under this name.
pub(super) fn is_free_name(name: &str) -> bool {
    !name.is_empty()
        && name.chars().all(|letter| letter.is_alphanumeric() || "_-.".contains(letter))
        && !BUILT_IN.iter().any(|key| key.trim_end_matches(":NAME") == name)
}

fn path_parameter(name: &str, routes: &[Arc<Pattern>]) -> Result<Path, Flaw> {
    let fix = format!("each of the limit's `routes` must have it, as in \"/users/{{{name}}}\"");
    match routes.iter().find(|route| !route.parameters().any(|own| own == name)) {
        Some(route) => Err(format!("`{}` has no parameter `{name}`; {fix}", route.as_str())),
        None if routes.is_empty() => Err(format!("no route has the parameter `{name}`; {fix}")),
        None => Ok(Path::in_patterns(routes.iter().cloned(), name)),
    }
}

/// The extractor for all of `parts`, which makes the same keys as a tuple does in code.
pub(super) fn resolve(
    parts: &[KeyPart],
    client_ip: &Arc<ClientIp>,
    registered: &BTreeMap<String, Extractor>,
) -> Result<Extractor, Flaw> {
    let all = |parts| resolve(parts, client_ip, registered);
    Ok(match parts {
        [KeyPart::Global] => Arc::new(Global),
        [KeyPart::Route(route)] => route.clone(),
        [KeyPart::Header(header)] => Arc::new(header.clone()),
        [KeyPart::Query(query)] => Arc::new(query.clone()),
        [KeyPart::Cookie(cookie)] => Arc::new(cookie.clone()),
        [KeyPart::Path(path)] => path.clone(),
        [KeyPart::Named(name)] if name == "ip" => client_ip.clone(),
        [KeyPart::Named(name)] => {
            registered.get(name).ok_or_else(|| unknown(name, registered))?.clone()
        }
        [_, _] => Arc::new((all(&parts[..1])?, all(&parts[1..])?)),
        _ => Arc::new((all(&parts[..1])?, all(&parts[1..2])?, all(&parts[2..])?)),
    })
}

fn unknown(name: &str, registered: &BTreeMap<String, Extractor>) -> Flaw {
    let argument = name.split_once(':').map_or("NAME", |(_, argument)| argument.trim());
    let built_in = BUILT_IN.map(|key| key.replace("NAME", argument));
    let known: Vec<_> = built_in.iter().chain(registered.keys()).map(String::as_str).collect();
    let hint = hint(name, &known);
    format!("unknown key {name:?}, which the program has not given to `Rules::with_key`; {hint}")
}

/// The key `route`: the limit's own most specific route, and the route that axum has matched.
#[derive(Debug)]
pub(super) struct RouteOf(Table<()>);

impl KeyExtractor for RouteOf {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        #[cfg(feature = "axum")]
        let matched = crate::key::MatchedRoute.extract(request)?;
        #[cfg(not(feature = "axum"))]
        let matched = Key::from("");

        let routes = self.0.find_with_slash_variants(request, request.uri.path());
        let best = routes.iter().max_by_key(|route| route.pattern.specificity(&request.method));
        Ok(best.map_or(matched, |route| (route.pattern.identity(), matched).into()))
    }
}
