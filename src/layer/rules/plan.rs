use std::borrow::Cow;

/// The name of a request's plan, which picks among the `plans` of each limit in the
/// [`Rules`](super::Rules).
///
/// Middleware that runs before the layer puts it in the request's extensions. With no plan, or one
/// that a limit does not list, that limit's `quota` applies.
///
/// ```
/// use axum::extract::Request;
/// use tower_sliding_window::Plan;
///
/// async fn authenticate(mut request: Request) -> Request {
///     request.extensions_mut().insert(Plan::new("pro"));
///     request
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Plan(Cow<'static, str>);

impl Plan {
    /// The plan with this name. Its case, and spaces around it, do not count.
    pub fn new(name: impl Into<Cow<'static, str>>) -> Self {
        let name = name.into();
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase());
        Self(if is_plain { name } else { name.trim().to_lowercase().into() })
    }

    /// The name, in lower case.
    pub fn name(&self) -> &str {
        &self.0
    }
}
