//! Extractors, which say whose budget a request is charged to.
//!
//! | Extractor | One budget for each |
//! |---|---|
//! | [`ClientIp`] | client address, also behind proxies |
//! | [`Header`] | value of a header, such as an API key |
//! | [`Query`], [`Path`], `Cookie` | value of that parameter or cookie, decoded |
//! | [`Extension`] | value that earlier middleware put in the request, such as a user id |
//! | `MatchedRoute` | axum route |
//! | [`Global`] | (one for everybody) |
//! | [`from_fn`] | whatever a closure returns |
//! | `(a, b)`, `(a, b, c)` | combination |
//! | `a.or(b)` | key of `a`, or of `b` where `a` finds none |
//!
//! A client can make up whatever it sends, and each new value is a new budget. So key on what has been
//! checked, and on the address otherwise:
//!
//! ```
//! use tower_sliding_window::{Quota, SlidingWindowLayer, key};
//!
//! /// Put in the request's extensions by the middleware that checks the API key.
//! #[derive(Clone)]
//! struct Account(i64);
//!
//! let account = key::from_fn(|request| request.extensions.get().map(|&Account(id)| id));
//! let layer = SlidingWindowLayer::new(Quota::per_minute(100), account.or(key::ClientIp::new()));
//! ```

mod client_ip;
#[cfg(feature = "cookie")]
mod cookie;
mod header;
mod path;
mod peer;
mod proxy_header;
mod proxy_watch;
mod query;
mod value;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use http::request::Parts;
/// A range of addresses, for [`ClientIp::trust_proxies`] and as a [`Key`].
#[doc(no_inline)]
pub use ipnet::IpNet;

pub use self::client_ip::ClientIp;
#[cfg(feature = "cookie")]
pub use self::cookie::Cookie;
pub use self::header::Header;
#[cfg(feature = "serde")]
pub(super) use self::header::header_name;
pub use self::path::Path;
pub use self::query::Query;
use crate::{Error, ErrorKind, Key};

/// Takes a [`Key`] from a request.
///
/// Two spellings of one value must give one key, or each is a budget of its own. The built-in
/// extractors see to that, so build on them. A `Box` or an `Arc` of an extractor is one too.
///
/// ```
/// use std::collections::HashSet;
/// use http::request::Parts;
/// use tower_sliding_window::{Error, ErrorKind, Key, KeyExtractor, key};
///
/// /// Invented names get no budget.
/// struct KnownTenant(key::Path, HashSet<Key>);
///
/// impl KeyExtractor for KnownTenant {
///     fn extract(&self, request: &Parts) -> Result<Key, Error> {
///         let known = self.1.get(&self.0.extract(request)?);
///         known.copied().ok_or(Error::new(ErrorKind::InvalidKey, "there is no such tenant"))
///     }
/// }
///
/// let tenant = KnownTenant(key::Path::new("/tenants/{tenant}"), ["acme".into()].into());
/// let (request, ()) = http::Request::get("/tenants/%61cme/users").body(())?.into_parts();
/// assert_eq!(tenant.extract(&request)?, Key::from("acme"));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait KeyExtractor: Send + Sync + 'static {
    /// The request's key. An error refuses the request, with the status of its [`ErrorKind`].
    fn extract(&self, request: &Parts) -> Result<Key, Error>;

    /// Uses `fallback` where this extractor fails with [`ErrorKind::MissingKey`] or
    /// [`ErrorKind::MissingPeer`].
    fn or<B: KeyExtractor>(self, fallback: B) -> Or<Self, B>
    where
        Self: Sized,
    {
        Or { first: self, fallback, place: 1 }
    }
}

impl<E: KeyExtractor + ?Sized> KeyExtractor for Box<E> {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        E::extract(self, request)
    }
}

impl<E: KeyExtractor + ?Sized> KeyExtractor for Arc<E> {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        E::extract(self, request)
    }
}

/// Repeats [`KeyExtractor::or`] on the built-in extractors, so that it needs no import.
macro_rules! inherent_or {
    ($($extractor:ident $(<$($parameter:ident),+>)?),+) => {$(
        impl$(<$($parameter),+>)? $extractor$(<$($parameter),+>)? {
            /// Uses `fallback` for requests that do not carry this key.
            pub fn or<Next: KeyExtractor>(self, fallback: Next) -> Or<Self, Next> {
                Or { first: self, fallback, place: 1 }
            }
        }
    )+};
}

inherent_or!(ClientIp, Header, Query, Path, Extension<T>, FromFn<F>);
#[cfg(feature = "cookie")]
inherent_or!(Cookie);

/// The first extractor's key, or else the second's. Made by `.or(..)`.
///
/// Text and numbers from the second are kept apart from the first's, so that a header cannot pose
/// as a signed-in user. Addresses stay as they are.
#[derive(Clone, Debug)]
pub struct Or<A, B> {
    first: A,
    fallback: B,
    /// Which fallback of a chain this is.
    place: u64,
}

impl<A, B> Or<A, B> {
    /// Uses `fallback` for requests that carry neither key.
    pub fn or<Next: KeyExtractor>(self, fallback: Next) -> Or<Self, Next> {
        Or { place: self.place + 1, first: self, fallback }
    }
}

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for Or<A, B> {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        match self.first.extract(request) {
            Err(error)
                if matches!(error.kind(), ErrorKind::MissingKey | ErrorKind::MissingPeer) =>
            {
                Ok(self.fallback.extract(request)?.into_fallback(self.place))
            }
            found => found,
        }
    }

    fn or<Next: KeyExtractor>(self, fallback: Next) -> Or<Self, Next> {
        Self::or(self, fallback)
    }
}

/// One budget for every request.
///
/// ```
/// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
///
/// let layer = SlidingWindowLayer::new(Quota::per_second(5_000), key::Global);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Global;

impl KeyExtractor for Global {
    fn extract(&self, _request: &Parts) -> Result<Key, Error> {
        Ok(Key::GLOBAL)
    }
}

/// Lets a [`Limiter`](crate::Limiter) look at, or reset, the budget of [`Global`].
impl From<Global> for Key {
    fn from(_: Global) -> Self {
        Key::GLOBAL
    }
}

/// A value of type `T` in the request's extensions.
///
/// ```
/// use tower_sliding_window::{Key, key};
///
/// #[derive(Clone)]
/// struct UserId(u64);
///
/// impl From<UserId> for Key {
///     fn from(user: UserId) -> Key {
///         user.0.into()
///     }
/// }
///
/// let caller = key::Extension::<UserId>::new().or(key::ClientIp::new());
/// ```
pub struct Extension<T>(PhantomData<fn() -> T>);

impl<T> Extension<T> {
    /// An extractor for the extension of type `T`.
    pub const fn new() -> Self {
        Self(PhantomData)
    }
}

impl<T: Clone + Into<Key> + Send + Sync + 'static> KeyExtractor for Extension<T> {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        request.extensions.get::<T>().cloned().map(Into::into).ok_or_else(unidentified)
    }
}

impl<T> Default for Extension<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Clone for Extension<T> {
    fn clone(&self) -> Self {
        Self::new()
    }
}

impl<T> fmt::Debug for Extension<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Extension<{}>", std::any::type_name::<T>())
    }
}

/// The pattern of the axum route that matched, such as `/users/{id}`.
///
/// Requests without one, which are those that reach a fallback or a nested service, share one key,
/// so unknown paths make no new keys. The layer must be added to the router, not around it.
///
/// ```
/// use tower_sliding_window::{Quota, SlidingWindowLayer, key};
///
/// let per_client_and_route = (key::ClientIp::new(), key::MatchedRoute);
/// let layer = SlidingWindowLayer::new(Quota::per_minute(20), per_client_and_route);
/// ```
#[cfg(feature = "axum")]
#[derive(Clone, Copy, Debug, Default)]
pub struct MatchedRoute;

#[cfg(feature = "axum")]
impl KeyExtractor for MatchedRoute {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        let route = request.extensions.get::<axum::extract::MatchedPath>();
        Ok(route.map_or("", |route| route.as_str()).into())
    }
}

/// An extractor from a closure. `None` means that the request does not carry the key.
///
/// Turn borrowed text into a [`Key`] inside the closure, which needs no allocation:
///
/// ```
/// use tower_sliding_window::{Key, key};
///
/// /// Put in the request's extensions by the middleware that checks the token.
/// #[derive(Clone)]
/// struct Claims {
///     subject: String,
/// }
///
/// let user = key::from_fn(|request| Some(Key::from(&request.extensions.get::<Claims>()?.subject)));
/// ```
pub fn from_fn<F, K>(extract: F) -> FromFn<F>
where
    F: Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    K: Into<Key>,
{
    FromFn(extract)
}

/// The extractor that [`from_fn`] makes.
#[derive(Clone)]
pub struct FromFn<F>(F);

impl<F, K> KeyExtractor for FromFn<F>
where
    F: Fn(&Parts) -> Option<K> + Send + Sync + 'static,
    K: Into<Key>,
{
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        (self.0)(request).map(Into::into).ok_or_else(unidentified)
    }
}

impl<F> fmt::Debug for FromFn<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FromFn(..)")
    }
}

impl<A: KeyExtractor, B: KeyExtractor> KeyExtractor for (A, B) {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        Ok((self.0.extract(request)?, self.1.extract(request)?).into())
    }
}

impl<A: KeyExtractor, B: KeyExtractor, C: KeyExtractor> KeyExtractor for (A, B, C) {
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        Ok((self.0.extract(request)?, self.1.extract(request)?, self.2.extract(request)?).into())
    }
}

fn unidentified() -> Error {
    Error::new(ErrorKind::MissingKey, "the request does not identify its sender")
}
