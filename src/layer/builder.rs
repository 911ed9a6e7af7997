use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use http::{Response, request, response};
use tower_layer::Layer;

use super::definition::{Definition, PolicyHandle, Setting};
use super::member::Member;
use super::routes::Pattern;
use super::{Headers, SlidingWindow, hooks};
use crate::error::or_panic;
use crate::{Decision, Error, KeyExtractor, Limiter, Quota, Store};

/// Limits the requests to a Tower HTTP service, and answers 429 at the limit.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
///
/// let limits = SlidingWindowLayer::new(Quota::per_minute(100), key::ClientIp::new())
///     .route("POST /login", Quota::per_minute(5))
///     .skip_if(|request| request.uri.path() == "/health");
///
/// let app: Router = Router::new().route("/", get(async || "hello")).layer(limits);
/// ```
///
/// Clones, and all the services that they make, share their budgets. A refused request never
/// reaches the inner service. An admitted one carries its [`Decision`] and [`Key`](crate::Key) in
/// its extensions. gRPC and Connect calls are refused with `RESOURCE_EXHAUSTED`.
///
/// # Hooks add up
///
/// A second call of a hook's method keeps the first hook, also after [`and`](Self::and) or
/// [`from_rules`](crate::guide::rules).
///
/// | Method | With several hooks |
/// |---|---|
/// | [`skip_if`](Self::skip_if), [`refund_if`](Self::refund_if) | any one that holds is enough |
/// | [`on_decision`](Self::on_decision), [`on_refusal`](Self::on_refusal) | each runs, in order |
/// | [`quota_fn`](Self::quota_fn), [`cost_fn`](Self::cost_fn), [`estimate_fn`](Self::estimate_fn) | a request has one quota and one cost, from the last hook that gives one |
#[derive(Clone)]
#[must_use]
pub struct SlidingWindowLayer(Arc<Blueprint>);

#[derive(Clone)]
struct Blueprint {
    definitions: Vec<Definition>,
    /// Built on first use, so that each builder call does not index the routes again.
    policy: OnceLock<PolicyHandle>,
}

/// What a layer or a route enforces. Pass a [`Quota`] or a [`Limiter`]; both convert to this.
#[derive(Clone, Debug)]
pub struct Limit(Source);

#[derive(Clone, Debug)]
enum Source {
    Quota(Quota),
    Limiter(Limiter),
}

impl Limit {
    fn limiter_or(self, make: impl FnOnce(Quota) -> Limiter) -> Limiter {
        match self.0 {
            Source::Quota(quota) => make(quota),
            Source::Limiter(limiter) => limiter,
        }
    }
}

impl From<Quota> for Limit {
    fn from(quota: Quota) -> Self {
        Self(Source::Quota(quota))
    }
}

impl From<Limiter> for Limit {
    fn from(limiter: Limiter) -> Self {
        Self(Source::Limiter(limiter))
    }
}

impl SlidingWindowLayer {
    /// Limits every request, under the key that `extractor` takes from it.
    ///
    /// A [`Quota`] is kept in memory. Pass a [`Limiter`] to pick the name and the store, or to keep
    /// a handle for [`usage`](Limiter::usage), [`reset`](Limiter::reset) and
    /// [`set_quota`](Limiter::set_quota).
    pub fn new(limit: impl Into<Limit>, extractor: impl KeyExtractor) -> Self {
        let limiter = limit.into().limiter_or(Limiter::new);
        Self::of(vec![Definition::Code(Box::new(Member::new(limiter, Arc::new(extractor))))])
    }

    /// Limits only the [routes](Self::route) that it is given, and passes the rest.
    ///
    /// `name` and `store` are as in [`Limiter::with_store`], and a bad name panics as it does there.
    ///
    /// ```
    /// use tower_sliding_window::{MemoryStore, Quota, SlidingWindowLayer, key};
    ///
    /// let layer = SlidingWindowLayer::for_routes("forms", MemoryStore::new(), key::ClientIp::new())
    ///     .route("POST /signup", Quota::per_hour(3));
    /// ```
    #[track_caller]
    pub fn for_routes(name: &str, store: impl Store, extractor: impl KeyExtractor) -> Self {
        let template = or_panic(Limiter::template(name, Arc::new(store)));
        Self::new(template, extractor).with(move |member| member.routes_only = true)
    }

    /// Joins two layers into one, which charges a request to all of their limits or to none.
    ///
    /// Each keeps its own key, routes, hooks and other settings. A setting that is made afterwards
    /// applies to all. Up to [`Limiter::MAX_GROUP`] limits can apply to one request; with more, it
    /// gets a 500. [`Limiter::charge_all`] says how they are charged. Give each a named [`Limiter`] on
    /// one store: that is one atomic step, and the names go into the headers.
    ///
    /// A handler finds the first limit's [`Key`](crate::Key), the [`Decision`] that matters, and
    /// all the [`Decisions`](crate::Decisions).
    ///
    /// ```
    /// use tower_sliding_window::{Limiter, MemoryStore, Quota, SlidingWindowLayer, key};
    ///
    /// let store = MemoryStore::new();
    /// let per_key = Limiter::with_store("key", Quota::per_minute(60), store.clone());
    /// let overall = Limiter::with_store("overall", Quota::per_minute(1_000), store);
    /// let layer = SlidingWindowLayer::new(per_key, key::Header::new("x-api-key"))
    ///     .and(SlidingWindowLayer::new(overall, key::Global));
    /// ```
    pub fn and(self, other: Self) -> Self {
        let mut definitions = self.into_definitions();
        definitions.extend(other.into_definitions());
        Self::of(definitions)
    }

    /// Gives the requests that match `pattern` their own limit, in place of the layer's quota and
    /// [`quota_fn`](Self::quota_fn). If only one of the two is a quota [in flight](Quota::in_flight),
    /// both apply.
    ///
    /// A pattern is an optional method and a path in axum's syntax: `POST /login`, `/users/{id}`,
    /// `GET /files/{*path}`, `/package.Service/{method}`. It matches whole paths, so `/api` does not
    /// cover `/api/users`. `GET` covers `HEAD` and WebSockets, and the most specific pattern wins.
    /// Inside axum's `nest`, paths are relative, like the router's own.
    ///
    /// Other spellings of a path count too: `/%6Cogin`, `//login`, `/./login` and `/login/`. Where
    /// the path as sent and the cleaned one have different limits, both apply. Such a request is put
    /// to [`skip_if`](Self::skip_if), [`cost_fn`](Self::cost_fn) and [`quota_fn`](Self::quota_fn)
    /// once for each reading of its path, and the strictest answers hold.
    ///
    /// A [`Quota`] gets a budget of its own in the layer's store. A [`Limiter`] can be shared
    /// between routes, and changed while it runs.
    ///
    /// # Panics
    ///
    /// Where [`Self::try_route`] returns an error.
    #[track_caller]
    pub fn route(self, pattern: &str, limit: impl Into<Limit>) -> Self {
        or_panic(self.try_route(pattern, limit))
    }

    /// [`Self::route`] for a pattern that is read at run time.
    ///
    /// # Errors
    ///
    /// If the pattern is malformed, is in another router's syntax or repeats an earlier one, or the
    /// layer is [joined](Self::and) or made from rules.
    pub fn try_route(self, pattern: &str, limit: impl Into<Limit>) -> Result<Self, Error> {
        let pattern = Pattern::parse(pattern)?;
        let mut definitions = self.into_definitions();
        let [Definition::Code(member)] = &mut definitions[..] else {
            return Err(Error::config(format!(
                "the route `{}` could belong to any of the joined limits; add it before `and`, or \
                 to the rules",
                pattern.as_str(),
            )));
        };
        let limiter =
            limit.into().limiter_or(|quota| member.limiter.for_route(pattern.as_str(), quota));
        member.add_route(pattern, limiter)?;
        Ok(Self::of(definitions))
    }

    /// Picks each request's quota, as for a paid plan. `None` leaves it to an earlier hook, or
    /// else to the layer's own.
    ///
    /// A key keeps its history when its quota changes.
    pub fn quota_fn(
        self,
        quota: impl Fn(&request::Parts) -> Option<Quota> + Send + Sync + 'static,
    ) -> Self {
        let quota = Arc::new(quota);
        self.with(move |member| {
            hooks::add(&mut member.quota_fn, quota.clone(), hooks::last_to_answer)
        })
    }

    /// Picks each request's cost, in place of 1.
    pub fn cost_fn(self, cost: impl Fn(&request::Parts) -> u64 + Send + Sync + 'static) -> Self {
        let cost = Arc::new(cost);
        self.with(move |member| {
            member.cost_fn = Some(cost.clone());
            member.is_metered = false;
        })
    }

    /// Picks each request's estimated cost, in place of [`cost_fn`](Self::cost_fn). The handler
    /// reports the true one to its [`Meter`](crate::Meter).
    pub fn estimate_fn(
        self,
        estimate: impl Fn(&request::Parts) -> u64 + Send + Sync + 'static,
    ) -> Self {
        self.cost_fn(estimate).with(move |member| member.is_metered = true)
    }

    /// Holds a request whose turn comes within `max_wait`, counting those ahead of it. Any other is
    /// refused at once, with its wait. It needs a Tokio runtime with timers.
    ///
    /// The turn is exact for one window and equal costs. Otherwise, and where other replicas compete,
    /// it can come later than foreseen, and the request is refused once it is clear that it is too
    /// late. Only a refusal starts a [ban](Quota::ban).
    ///
    /// A client that leaves while it is held is not charged. A request that waits for a slot in
    /// flight is held until one is free or the time is up. A limiter holds up to 65,536 requests,
    /// and 16,384 for one key.
    ///
    /// Over a client, this [paces outgoing calls](crate::guide::outgoing).
    ///
    /// ```
    /// use std::time::Duration;
    /// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
    ///
    /// let layer = SlidingWindowLayer::new(Quota::per_second(5), key::ClientIp::new())
    ///     .max_wait(Duration::from_secs(2));
    /// ```
    pub fn max_wait(self, max_wait: Duration) -> Self {
        self.with(move |member| member.max_wait = max_wait.min(Quota::MAX_WINDOW))
    }

    /// Passes the requests for which `skip` holds, with no key, store call or headers.
    pub fn skip_if(self, skip: impl Fn(&request::Parts) -> bool + Send + Sync + 'static) -> Self {
        let skip = Arc::new(skip);
        self.with(move |member| hooks::add(&mut member.skip_if, skip.clone(), hooks::any))
    }

    /// Takes back a request's charge if `refund` holds for its response.
    ///
    /// The charge comes first, so parallel attempts cannot slip through. A request that is dropped,
    /// or whose service fails with an error, stays charged. A slot in flight is held until
    /// the body ends in any case.
    ///
    /// A failed gRPC call has status 200, so the hook is shown the HTTP status that matches its
    /// `grpc-status` header, such as 401 for `UNAUTHENTICATED`. Trailers come too late for that. An
    /// inner layer's refusal is never shown as a success either.
    ///
    /// ```
    /// use tower_sliding_window::{MemoryStore, Quota, SlidingWindowLayer, key};
    ///
    /// let failures = SlidingWindowLayer::for_routes("auth", MemoryStore::new(), key::ClientIp::new())
    ///     .route("POST /login", "5/15m".parse::<Quota>()?)
    ///     .refund_if(|response| response.status.is_success());
    /// # Ok::<(), tower_sliding_window::Error>(())
    /// ```
    pub fn refund_if(
        self,
        refund: impl Fn(&response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        let refund = Arc::new(refund);
        self.with(move |member| hooks::add(&mut member.refund_if, refund.clone(), hooks::any))
    }

    /// Picks the style of rate limit headers, in place of [`Headers::Draft11`].
    pub fn headers(self, style: Headers) -> Self {
        self.with(move |member| member.headers = style)
    }

    /// Decides, records and reports as usual, but refuses nothing and sends no headers.
    pub fn dry_run(self, dry_run: bool) -> Self {
        self.with(move |member| member.dry_run = dry_run)
    }

    /// Calls `hook` with the request, the limiter's name and the decision, for every decision.
    ///
    /// ```
    /// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
    ///
    /// let trial = SlidingWindowLayer::new(Quota::per_second(20), key::ClientIp::new())
    ///     .dry_run(true)
    ///     .on_decision(|request, limiter, decision| {
    ///         if !decision.is_allowed() {
    ///             println!("{limiter} would refuse {}", request.uri.path());
    ///         }
    ///     });
    /// ```
    pub fn on_decision(
        self,
        hook: impl Fn(&request::Parts, &str, &Decision) + Send + Sync + 'static,
    ) -> Self {
        let hook = Arc::new(hook);
        self.with(move |member| hooks::add(&mut member.on_decision, hook.clone(), hooks::both))
    }

    /// Changes or replaces each response that the layer gives in place of the inner service's.
    ///
    /// The response's extensions hold the [`Decision`] of a 429, or else the [`Error`]. The status
    /// is whatever the hook returns; `Retry-After`, `Cache-Control: no-store` and the rate limit
    /// headers are added afterwards. gRPC and Connect calls do not pass through the hook, because
    /// their clients expect a fixed form. Of joined layers, the one whose limit decided has its hook
    /// called.
    ///
    /// ```
    /// use axum::http::header::{CONTENT_TYPE, HeaderValue};
    /// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
    ///
    /// let layer = SlidingWindowLayer::new(Quota::per_minute(100), key::ClientIp::new())
    ///     .on_refusal(|_request, mut response| {
    ///         response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    ///         response.map(|_problem| "Please try again later.")
    ///     });
    /// ```
    pub fn on_refusal<B: Into<Bytes>>(
        self,
        hook: impl Fn(&request::Parts, Response<Bytes>) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let hook = hooks::keeping_cause(hook);
        self.with(move |member| hooks::add(&mut member.on_refusal, hook.clone(), hooks::chained))
    }

    fn with(self, setting: impl Fn(&mut Member) + Send + Sync + 'static) -> Self {
        let (mut definitions, setting): (_, Setting) = (self.into_definitions(), Arc::new(setting));
        definitions.iter_mut().for_each(|definition| definition.set(&setting));
        Self::of(definitions)
    }

    pub(super) fn of(definitions: Vec<Definition>) -> Self {
        Self(Arc::new(Blueprint { definitions, policy: OnceLock::new() }))
    }

    pub(super) fn definitions(&self) -> &[Definition] {
        &self.0.definitions
    }

    fn into_definitions(self) -> Vec<Definition> {
        Arc::unwrap_or_clone(self.0).definitions
    }

    fn policy(&self) -> &PolicyHandle {
        self.0.policy.get_or_init(|| PolicyHandle::new(self.definitions()))
    }
}

impl<S> Layer<S> for SlidingWindowLayer {
    type Service = SlidingWindow<S>;

    fn layer(&self, inner: S) -> SlidingWindow<S> {
        SlidingWindow { inner, policy: self.policy().clone() }
    }
}

impl fmt::Debug for SlidingWindowLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlidingWindowLayer")
            .field("limits", &self.policy().load().members())
            .finish_non_exhaustive()
    }
}
