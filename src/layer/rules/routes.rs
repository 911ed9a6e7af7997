//! Finds the limiter for a request's method and path.

use std::collections::HashMap;

use http::{Method, request};
use matchit::Router;

use crate::{Error, Limiter};

/// Any word is a method to HTTP, but a typing mistake here would leave a route unlimited.
const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT TRACE QUERY PURGE \
                       PROPFIND PROPPATCH MKCOL COPY MOVE LOCK UNLOCK REPORT SEARCH";
const MAX_PATTERN: usize = 1024;
/// matchit panics past this.
const MAX_PARAMETERS: usize = 25;

/// A method, if there is one, and a path in axum's syntax.
#[derive(Clone)]
pub(crate) struct Pattern {
    method: Option<Method>,
    /// The path with its parameters stripped of their names, so that equal shapes are equal text.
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
        let shape = shape(path)?;
        let text = method.as_ref().map_or(path.to_owned(), |method| format!("{method} {path}"));
        Ok(Self { method, shape, text })
    }

    /// The pattern in its usual spelling.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    /// How closely the pattern's method covers `method`, if it does.
    fn rank(&self, method: Option<&Method>) -> Option<u8> {
        match (self.method.as_ref(), method) {
            (None, _) => Some(0),
            (Some(&Method::GET), Some(&Method::HEAD)) => Some(1),
            (ours, theirs) => (ours == theirs).then_some(2),
        }
    }
}

fn parse_method(word: &str) -> Result<Method, String> {
    let known = METHODS.split(' ').find(|method| method.eq_ignore_ascii_case(word));
    let method = known.and_then(|method| method.parse().ok());
    method.ok_or_else(|| format!("`{word}` is not a known method; leave it out to cover them all"))
}

fn shape(path: &str) -> Result<String, String> {
    if !path.starts_with('/') {
        return Err("the path must start with `/`".into());
    }
    if path.contains(['?', '#']) {
        return Err("only the path is matched, not a query or a fragment".into());
    }
    if !path.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err("clients percent-encode what is not ASCII, so the pattern must too".into());
    }
    let has_bare_star = path.matches('*').count() > path.matches("{*").count();
    if path.contains("/:") || path.contains('<') || has_bare_star {
        return Err("write a parameter as `{name}` and a wildcard as `{*name}`".into());
    }
    if path.matches('{').count() > MAX_PARAMETERS {
        return Err(format!("a pattern has at most {MAX_PARAMETERS} parameters"));
    }
    Router::new().insert(path, ()).map_err(|error| error.to_string())?;

    let mut shape = String::new();
    let mut rest = path;
    while let Some((before, after)) = rest.split_once('{') {
        shape += before;
        if let Some(after_escape) = after.strip_prefix('{') {
            shape += "{{";
            rest = after_escape;
        } else {
            let (name, after_name) = after.split_once('}').unwrap_or((after, ""));
            if name.contains(':') {
                return Err("a parameter takes no type or regular expression".into());
            }
            shape += if name.starts_with('*') { "{*_}" } else { "{_}" };
            rest = after_name;
        }
    }
    Ok(shape + rest)
}

/// The most specific path wins among the routes that cover a request's method. On one path, the
/// method itself comes before `GET` for `HEAD`, and that before no method.
#[derive(Clone, Default)]
pub(crate) struct Routes {
    /// The routes that share each shape. The routers below hold positions in this.
    shapes: Vec<Vec<(Pattern, Limiter)>>,
    positions: HashMap<String, usize>,
    every_shape: Router<usize>,
    for_other_methods: Router<usize>,
    by_method: Vec<(Method, Router<usize>)>,
}

impl Routes {
    pub(crate) fn add(&mut self, pattern: Pattern, limiter: Limiter) -> Result<(), Error> {
        let position = self.position(&pattern)?;
        let implied = (pattern.method == Some(Method::GET)).then_some(Method::HEAD);
        for method in pattern.method.iter().cloned().chain(implied) {
            if !self.by_method.iter().any(|(known, _)| *known == method) {
                self.by_method.push((method, self.for_other_methods.clone()));
            }
        }
        let routers = self.by_method.iter_mut().map(|(method, router)| (Some(&*method), router));
        for (method, router) in routers.chain([(None, &mut self.for_other_methods)]) {
            let covers = |pattern: &Pattern| pattern.rank(method).is_some();
            if covers(&pattern) && !self.shapes[position].iter().any(|(held, _)| covers(held)) {
                router.insert(&pattern.shape, position).map_err(|_| clash(&pattern, "another"))?;
            }
        }
        self.shapes[position].push((pattern, limiter));
        Ok(())
    }

    /// Where the pattern's shape is filed, unless the pattern clashes with an earlier one.
    fn position(&mut self, pattern: &Pattern) -> Result<usize, Error> {
        if let Some(&position) = self.positions.get(&pattern.shape) {
            let twin = self.shapes[position].iter().find(|(held, _)| held.method == pattern.method);
            return twin.map_or(Ok(position), |(twin, _)| Err(clash(pattern, &twin.text)));
        }
        let position = self.shapes.len();
        self.every_shape.insert(&pattern.shape, position).map_err(|error| {
            let earlier = match &error {
                matchit::InsertError::Conflict { with } => self.positions.get(with),
                _ => None,
            };
            clash(pattern, earlier.map_or("another", |&at| &self.shapes[at][0].0.text))
        })?;
        self.positions.insert(pattern.shape.clone(), position);
        self.shapes.push(Vec::new());
        Ok(position)
    }

    #[inline]
    pub(crate) fn find(&self, request: &request::Parts) -> Option<&Limiter> {
        if self.shapes.is_empty() { None } else { self.search(&request.method, request.uri.path()) }
    }

    fn search(&self, method: &Method, path: &str) -> Option<&Limiter> {
        let own = self.by_method.iter().find(|(known, _)| known == method);
        let router = own.map_or(&self.for_other_methods, |(_, router)| router);
        let routes = &self.shapes[*router.at(path).ok()?.value];
        let (_, limiter) = routes.iter().max_by_key(|(pattern, _)| pattern.rank(Some(method)))?;
        Some(limiter)
    }
}

fn clash(pattern: &Pattern, other: &str) -> Error {
    Error::config(format!("the route `{}` clashes with `{other}`", pattern.text))
}
