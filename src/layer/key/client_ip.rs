use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderName;
use http::request::Parts;
use ipnet::{IpNet, Ipv4Net};

use super::header::header_name;
use super::proxy_header::{self, MAX_HOPS};
use super::proxy_watch::ProxyWatch;
use super::{KeyExtractor, peer};
use crate::error::or_panic;
use crate::{Error, ErrorKind, Key};

const NO_PEER: &str = "the request has no peer address. On axum, serve the router with \
    `into_make_service_with_connect_info::<SocketAddr>()`. If you do, check that your axum is 0.8 and \
    that this crate's `axum` feature is on: the `ConnectInfo` of axum 0.7 is another type. On tonic \
    0.14, turn on this crate's `tonic` feature. On hyper or another version, put the `SocketAddr` in \
    the request's extensions. Behind a proxy on a Unix socket, call `ClientIp::trust_unix_socket`, \
    and on Lambda, `ClientIp::trust_hops`";

/// The client's address: the socket's peer, unless that is a declared proxy.
///
/// Behind proxies, one header is read from the right up to the first entry that is not a trusted
/// proxy, so nothing that a client writes there is believed. An unreadable entry ends the walk at
/// the last good address. Ports are ignored, IPv4 inside IPv6 is unwrapped, and IPv6 is grouped by
/// /56.
///
/// ```
/// use tower_sliding_window::key::ClientIp;
///
/// let direct = ClientIp::new();
/// let behind_nginx = ClientIp::new().trust_proxies(["10.0.0.0/8".parse()?]);
/// let behind_cloudfront = ClientIp::new().trust_hops(1).header("CloudFront-Viewer-Address");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The peer comes from axum's `ConnectInfo<SocketAddr>` or `MockConnectInfo`, from tonic's
/// connection info, or from a plain `SocketAddr` extension. Without one, the layer answers 500 and
/// logs how to fix it.
#[derive(Clone, Debug)]
pub struct ClientIp {
    proxies: Vec<IpNet>,
    hops: usize,
    unix_socket: bool,
    header: HeaderName,
    header_is_chosen: bool,
    ipv6_prefix: u8,
    watch: Arc<ProxyWatch>,
}

impl ClientIp {
    pub(crate) const MAX_HOPS: usize = MAX_HOPS;

    /// Keys on the socket's peer, and believes no header.
    pub fn new() -> Self {
        Self {
            proxies: Vec::new(),
            hops: 0,
            unix_socket: false,
            header: HeaderName::from_static("x-forwarded-for"),
            header_is_chosen: false,
            ipv6_prefix: Key::DEFAULT_IPV6_PREFIX,
            watch: Arc::default(),
        }
    }

    /// Believes what proxies in these ranges say. Each call adds to the ranges.
    ///
    /// One address is the range `10.0.0.1/32`, or `IpNet::from(address)`.
    #[must_use]
    pub fn trust_proxies(mut self, ranges: impl IntoIterator<Item = IpNet>) -> Self {
        self.proxies.extend(ranges.into_iter().map(canonical));
        self
    }

    /// Believes the nearest `hops` proxies, whatever their addresses. The peer is the first, also
    /// where the server does not give its address, as on Lambda.
    ///
    /// This is safe only where clients cannot reach the service except through all of them.
    ///
    /// # Panics
    ///
    /// If `hops` is above 32.
    #[must_use]
    #[track_caller]
    pub fn trust_hops(self, hops: usize) -> Self {
        assert!(hops <= Self::MAX_HOPS, "at most {MAX_HOPS} proxy hops can be trusted, not {hops}");
        Self { hops, ..self }
    }

    /// Takes a request with no peer address to come from a proxy on a Unix socket, and believes it.
    #[must_use]
    pub fn trust_unix_socket(self) -> Self {
        Self { unix_socket: true, ..self }
    }

    /// Reads this header instead of `X-Forwarded-For`. Pick one that your proxy always writes.
    ///
    /// `Forwarded` and `CloudFront-Viewer-Address` are read in their own syntax. Any other, such
    /// as `CF-Connecting-IP` or `X-Real-IP`, holds one address or a list of them.
    ///
    /// # Panics
    ///
    /// If `name` is not a header name.
    #[must_use]
    #[track_caller]
    pub fn header(self, name: impl AsRef<str>) -> Self {
        Self { header: or_panic(header_name(name.as_ref())), header_is_chosen: true, ..self }
    }

    /// Groups IPv6 clients by their first `bits` instead of 56.
    ///
    /// # Panics
    ///
    /// If `bits` is above 128.
    #[must_use]
    #[track_caller]
    pub fn ipv6_prefix(self, bits: u8) -> Self {
        assert!(bits <= 128, "an IPv6 prefix has at most 128 bits, not {bits}");
        Self { ipv6_prefix: bits, ..self }
    }

    /// The client's address before grouping, for hooks such as an allow list.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::MissingPeer`] if the request has no address to go by.
    #[inline]
    pub fn address(&self, request: &Parts) -> Result<IpAddr, Error> {
        match peer::address(&request.extensions) {
            Some(peer) if self.trusts(peer, 0) => {
                Ok(self.client_in_header(request).unwrap_or_else(|| {
                    self.watch.note_silent_proxy((&request.headers, &self.header));
                    peer
                }))
            }
            Some(peer) => {
                self.warn_of_undeclared_proxy(peer, request);
                Ok(peer)
            }
            None if self.unix_socket || self.hops > 0 => {
                self.client_in_header(request).ok_or_else(|| {
                    let header = &self.header;
                    let message = format!("the proxy put no address in `{header}`, and {NO_PEER}");
                    Error::new(ErrorKind::MissingPeer, message)
                })
            }
            None => Err(Error::new(ErrorKind::MissingPeer, NO_PEER)),
        }
    }

    #[inline]
    fn trusts(&self, address: IpAddr, hop: usize) -> bool {
        hop < self.hops || self.proxies.iter().any(|range| range.contains(&address))
    }

    fn client_in_header(&self, request: &Parts) -> Option<IpAddr> {
        let mut addresses = proxy_header::addresses(&request.headers, &self.header).zip(1..);
        let mut client = None;
        for (address, hop) in addresses.by_ref() {
            client = Some(address);
            if !self.trusts(address, hop) {
                self.watch.note_client(address, || Some(addresses.next()?.0), &self.header);
                break;
            }
        }
        client
    }

    #[inline(always)]
    fn warn_of_undeclared_proxy(&self, peer: IpAddr, request: &Parts) {
        let expects_proxy = self.header_is_chosen && self.proxies.is_empty();
        self.watch.note_untrusted_peer(peer, expects_proxy, (&request.headers, &self.header));
    }
}

impl Default for ClientIp {
    fn default() -> Self {
        Self::new()
    }
}

impl KeyExtractor for ClientIp {
    #[inline]
    fn extract(&self, request: &Parts) -> Result<Key, Error> {
        // Fast path: IPv4 and no proxy. It avoids copying an `IpAddr`, which takes longer than all
        // the rest.
        if let Some(SocketAddr::V4(peer)) = peer::socket(&request.extensions)
            && self.hops == 0
            && self.proxies.is_empty()
        {
            self.warn_of_undeclared_proxy(IpAddr::V4(*peer.ip()), request);
            return Ok(Key::address(IpAddr::V4(*peer.ip()), self.ipv6_prefix));
        }
        Ok(Key::address(self.address(request)?, self.ipv6_prefix))
    }
}

/// Addresses are compared after unwrapping, so `::ffff:10.0.0.0/104` must become `10.0.0.0/8`.
fn canonical(range: IpNet) -> IpNet {
    match (range, range.addr().to_canonical()) {
        (IpNet::V6(mapped), IpAddr::V4(address)) if mapped.prefix_len() >= 96 => {
            Ipv4Net::new_assert(address, mapped.prefix_len() - 96).into()
        }
        _ => range,
    }
}
