//! Finds the routes that match a path, in a time that does not grow with their number.
//!
//! A router gives one match. Here each limit needs its own best one, and the
//! patterns of different limits overlap freely.

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;
use http::Method;
use http::request::Parts;

use super::matched::has_own_route;
use super::pattern::Pattern;
use super::readings::INDEX;
use super::segment::Segment;
use crate::few::Few;

#[derive(Clone)]
pub(crate) struct Route<T> {
    /// Which limit it belongs to. Each owner gets its own best match.
    pub(crate) owner: usize,
    pub(crate) pattern: Arc<Pattern>,
    pub(crate) value: T,
}

#[derive(Clone)]
pub(crate) struct Table<T> {
    routes: Vec<Route<T>>,
    root: Node,
    /// Whether any pattern ends with a slash.
    has_folders: bool,
}

/// A trie with a level for each path segment. Its numbers are indices into `routes`.
#[derive(Clone, Default)]
struct Node {
    ends: Few<usize>,
    /// Most nodes have one literal after them, and that needs no hashing.
    first_literal: Option<(Box<str>, Box<Node>)>,
    other_literals: HashMap<Box<str>, Node>,
    /// Each with its prefix and suffix.
    parameters: Vec<(String, String, Node)>,
    /// Each with its prefix.
    wildcards: Vec<(String, usize)>,
}

impl<T> FromIterator<Route<T>> for Table<T> {
    fn from_iter<I: IntoIterator<Item = Route<T>>>(routes: I) -> Self {
        let (routes, mut root) = (Vec::from_iter(routes), Node::default());
        for (route_index, Route { pattern, .. }) in routes.iter().enumerate() {
            root.insert(pattern.segments(), route_index);
            if pattern.cleaned_segments() != pattern.segments() {
                root.insert(pattern.cleaned_segments(), route_index);
            }
        }
        let has_folders = routes.iter().any(Route::is_folder);
        Self { routes, root, has_folders }
    }
}

impl<T> Table<T> {
    /// A table with one owner, and so at most one match.
    pub(crate) fn of(routes: impl IntoIterator<Item = (Arc<Pattern>, T)>) -> Self {
        routes.into_iter().map(|(pattern, value)| Route { owner: 0, pattern, value }).collect()
    }

    #[cfg(feature = "serde")]
    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.routes.iter().map(|route| &route.value)
    }

    /// Each owner's most specific route that matches, in the order of the owners.
    #[inline]
    pub(crate) fn find(&self, method: &Method, path: &str) -> Few<&Route<T>> {
        match path.strip_prefix('/') {
            Some(path) if !self.routes.is_empty() => self.search(method, path),
            _ => Few::Empty,
        }
    }

    fn search(&self, method: &Method, path: &str) -> Few<&Route<T>> {
        let mut found = Few::<&Route<T>>::Empty;
        self.root.search(path, &mut |route_index| {
            let route = &self.routes[route_index];
            if route.pattern.rank(method).is_some() {
                found.push(route);
            }
        });
        if let Few::Several(found) = &mut found {
            found.sort_unstable_by(|a, b| {
                let [first, second] = [a, b].map(|route| route.pattern.specificity(method));
                a.owner.cmp(&b.owner).then_with(|| second.cmp(&first))
            });
            found.dedup_by_key(|route| route.owner);
        }
        found
    }

    /// The routes that `path` reaches if a service adds or trims its last slash, or serves a folder's
    /// index. `found` is what [`Self::find`] gave for it.
    #[inline]
    pub(crate) fn find_slash_variants(
        &self,
        request: &Parts,
        path: &str,
        found: &[&Route<T>],
    ) -> Few<&Route<T>> {
        match path.strip_suffix('/') {
            Some(trimmed) if !self.routes.is_empty() => {
                self.find_for_folder(request, trimmed, found)
            }
            None if self.has_folders => {
                let variants = self.find(&request.method, &[path, "/"].concat());
                variants.iter().copied().filter(|route| route.is_folder()).collect()
            }
            _ => Few::Empty,
        }
    }

    fn find_for_folder(&self, request: &Parts, path: &str, found: &[&Route<T>]) -> Few<&Route<T>> {
        let trimmed = self.find(&request.method, path);
        // Skip wildcards: one that applies has already matched the path with its slash.
        let trimmed = trimmed.iter().filter(|route| !route.is_wildcard());

        let index = self.find(&request.method, &[path, "/", INDEX].concat());
        let names_folder = |owner| found.iter().any(|it| it.owner == owner && !it.is_wildcard());
        let index = index.iter().filter(|route| match route.pattern.last_segment() {
            // `/users/` is not the user `index.html`.
            Segment::Parameter { .. } => false,
            Segment::Literal(_) => true,
            Segment::Wildcard { .. } => !names_folder(route.owner) && !has_own_route(request),
        });
        let is_new = |route: &&Route<T>| !found.iter().any(|it| std::ptr::eq(*it, *route));
        trimmed.chain(index).copied().filter(is_new).collect()
    }

    /// The routes that are found for `path`, and then those nearby.
    pub(crate) fn find_with_slash_variants(&self, request: &Parts, path: &str) -> Few<&Route<T>> {
        let found = self.find(&request.method, path);
        let variants = self.find_slash_variants(request, path, &found);
        found.iter().chain(&*variants).copied().collect()
    }
}

impl Table<()> {
    pub(crate) fn of_patterns(patterns: impl IntoIterator<Item = Arc<Pattern>>) -> Self {
        Self::of(patterns.into_iter().map(|pattern| (pattern, ())))
    }
}

impl<T: fmt::Debug> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.routes.iter().map(|it| (&it.pattern, &it.value))).finish()
    }
}

impl<T> Route<T> {
    fn is_folder(&self) -> bool {
        matches!(self.pattern.last_segment(), Segment::Literal(text) if text.is_empty())
            && self.pattern.segments().len() > 1
    }

    fn is_wildcard(&self) -> bool {
        self.pattern.last_segment().is_wildcard()
    }
}

impl Node {
    fn insert(&mut self, segments: &[Segment], route_index: usize) {
        let mut node = self;
        for segment in segments {
            node = match segment {
                Segment::Literal(text) => node.literal(text),
                Segment::Parameter { prefix, suffix, .. } => node.parameter(prefix, suffix),
                Segment::Wildcard { prefix, .. } => {
                    return node.wildcards.push((prefix.clone(), route_index));
                }
            };
        }
        node.ends.push(route_index);
    }

    fn literal(&mut self, text: &str) -> &mut Self {
        match self.first_literal.get_or_insert_with(|| (text.into(), Box::default())) {
            (first, next) if **first == *text => next,
            _ => self.other_literals.entry(text.into()).or_default(),
        }
    }

    fn parameter(&mut self, prefix: &str, suffix: &str) -> &mut Self {
        let known = self.parameters.iter().position(|it| it.0 == prefix && it.1 == suffix);
        let at = known.unwrap_or(self.parameters.len());
        if known.is_none() {
            self.parameters.push((prefix.into(), suffix.into(), Self::default()));
        }
        &mut self.parameters[at].2
    }

    /// `path` is what follows this node's slash.
    fn search(&self, path: &str, found: &mut impl FnMut(usize)) {
        for (prefix, route_index) in &self.wildcards {
            if path.len() > prefix.len() && (prefix.is_empty() || path.starts_with(prefix)) {
                found(*route_index);
            }
        }
        let slash = path.bytes().position(|byte| byte == b'/');
        let segment = &path[..slash.unwrap_or(path.len())];
        let mut descend = |next: &Self| match slash {
            Some(slash) => next.search(&path[slash + 1..], found),
            None => next.ends.iter().for_each(|&route_index| found(route_index)),
        };
        match &self.first_literal {
            Some((text, next)) if **text == *segment => descend(next),
            _ => self.other_literals.get(segment).into_iter().for_each(&mut descend),
        }
        for (prefix, suffix, next) in &self.parameters {
            let value = match prefix.len() + suffix.len() {
                0 => Some(segment),
                _ => segment.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix)),
            };
            // As in axum, only the end of a path cannot be an empty parameter.
            if value.is_some_and(|value| !value.is_empty() || slash.is_some()) {
                descend(next);
            }
        }
    }
}
