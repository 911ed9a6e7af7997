//! What axum's router has made of a request, if the layer is inside one.

use http::request::Parts;

/// The pattern of the route that matched. Fallbacks have none, nor has what lies below the prefix
/// of a `nest_service`.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
fn axum_route(request: &Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return request.extensions.get().map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum"))]
    None
}

/// Whether the request has a route of its own, which leaves no rest of the path to a file server.
pub(crate) fn has_own_route(request: &Parts) -> bool {
    axum_route(request).is_some_and(|route| !route.contains("{*"))
}

/// Whether a handler gets the segment of the parameter `name` as one value.
pub(crate) fn has_own_parameter(request: &Parts, name: &str) -> bool {
    has_own_route(request)
        || axum_route(request).is_some_and(|route| route.contains(&format!("{{{name}}}")))
}
