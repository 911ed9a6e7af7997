//! Keeps what is about one client out of the caches that all clients share. See RFC 9111.

use http::header::{AUTHORIZATION, CACHE_CONTROL, EXPIRES, LAST_MODIFIED};
use http::{HeaderMap, HeaderName, HeaderValue, Method, request};

#[inline]
pub(crate) fn forbid_storing(response: &mut HeaderMap) {
    const NO_STORE: HeaderValue = HeaderValue::from_static("no-store");
    let _ = response.try_append(CACHE_CONTROL, NO_STORE);
}

/// Whether a shared cache may give this request's response a heuristic lifetime.
#[inline]
pub(crate) fn allows_heuristic_caching(request: &request::Parts) -> bool {
    matches!(request.method, Method::GET | Method::HEAD)
        && !request.headers.contains_key(AUTHORIZATION)
}

/// Whether a shared cache may serve this response to others without asking again.
#[inline]
pub(crate) fn may_be_shared(response: &HeaderMap, allows_heuristic_caching: bool) -> bool {
    // One pass over a few names is quicker than a lookup for each field.
    let is_about_caching =
        |name| [CACHE_CONTROL, EXPIRES, LAST_MODIFIED].contains(name) || is_for_proxies(name);
    response.keys().any(is_about_caching) && has_shared_lifetime(response, allows_heuristic_caching)
}

/// Fields that CDNs and nginx obey in place of `Cache-Control`, such as `CDN-Cache-Control`.
#[inline]
fn is_for_proxies(name: &HeaderName) -> bool {
    let name = name.as_str();
    name.ends_with("-cache-control") || name == "surrogate-control" || name == "x-accel-expires"
}

fn has_shared_lifetime(response: &HeaderMap, allows_heuristic_caching: bool) -> bool {
    // nginx's field is a number of seconds.
    let is_seconds = |line: &HeaderValue| matches!(line.as_bytes(), [b'1'..=b'9' | b'@', ..]);
    let mut for_proxies = response.iter().filter(|(name, _)| is_for_proxies(name));
    if for_proxies.any(|(_, line)| is_seconds(line) || permission([line]) == Some(true)) {
        return true;
    }
    permission(response.get_all(CACHE_CONTROL)).unwrap_or_else(|| match response.get(EXPIRES) {
        // What is not a date, such as `0`, means that the response has expired.
        Some(expires) => expires.len() > "-1".len(),
        None => allows_heuristic_caching && response.contains_key(LAST_MODIFIED),
    })
}

/// What the directives in `lines` say about sharing, if anything.
fn permission<'a>(lines: impl IntoIterator<Item = &'a HeaderValue>) -> Option<bool> {
    let mut permission = None;
    for directive in lines.into_iter().flat_map(|line| line.as_bytes().split(|&it| it == b',')) {
        let mut halves = directive.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        let (name, value) = (halves.next().unwrap_or_default(), halves.next());
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        // With a value, `private` and `no-cache` are about those fields alone.
        if is("no-store") || is("private") && value.is_none() {
            return Some(false);
        } else if is("public") {
            permission = Some(true);
        } else if is("no-cache") && value.is_none() {
            permission.get_or_insert(false);
        } else if ["max-age", "s-maxage", "stale-while-revalidate"].into_iter().any(is) {
            let is_above_zero =
                value.unwrap_or_default().iter().any(|it| matches!(it, b'1'..=b'9'));
            *permission.get_or_insert(false) |= is_above_zero;
        }
    }
    permission
}
