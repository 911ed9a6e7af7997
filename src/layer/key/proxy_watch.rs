//! Warns, once, of the set-ups in which all clients silently share one budget.

use std::fmt;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use http::{HeaderMap, HeaderName};

/// Any client can send a proxy's header. When this many requests in a row have it, a proxy is
/// adding it.
const STREAK: u32 = 16;
/// After this many requests with no proxy's header, the service is known to be reached directly.
const DIRECT_REQUESTS: u32 = 1_000;
/// A trusted proxy is taken never to name its clients once it has not for this many requests in a row.
const SILENT_REQUESTS: u32 = 1_000;
/// An address is taken for a proxy once this many different ones have stood to its left.
const HIDDEN_CLIENTS: usize = 4;
/// A load balancer has few addresses of its own, such as one each for IPv4 and IPv6.
const BALANCER_ADDRESSES: usize = 4;
/// Where proxies put the client's address.
const PROXY_HEADERS: [&str; 11] = [
    "x-forwarded-for",
    "x-real-ip",
    "forwarded",
    "cf-connecting-ip",
    "true-client-ip",
    "fly-client-ip",
    "fastly-client-ip",
    "cloudfront-viewer-address",
    "x-azure-clientip",
    "x-envoy-external-address",
    "x-client-ip",
];

#[derive(Default)]
pub(super) struct ProxyWatch {
    has_warned: AtomicBool,
    streak: AtomicU32,
    direct_requests: AtomicU32,
    /// The requests from trusted proxies that named no client, since the last that did.
    silent_requests: AtomicU32,
    /// Set once the header is known to yield real clients, or a warning has been logged.
    has_stopped_watching: AtomicBool,
    /// Each address that was taken for the client, with the addresses that stood to its left.
    suspected_proxies: Mutex<Vec<(IpAddr, Vec<IpAddr>)>>,
}

impl ProxyWatch {
    /// Takes note of a peer that is not trusted. `expects_proxy` is whether the settings hint at one.
    #[inline(always)]
    pub(super) fn note_untrusted_peer(
        &self,
        peer: IpAddr,
        expects_proxy: bool,
        (headers, name): (&HeaderMap, &HeaderName),
    ) {
        if self.has_warned.load(Relaxed) {
            return;
        }
        let is_proxy = expects_proxy || is_likely_proxy(peer);
        if self.direct_requests.load(Relaxed) < DIRECT_REQUESTS {
            self.look_for_any_header(is_proxy, (headers, name));
        } else if is_proxy && headers.contains_key(name) {
            self.warn_of_ignored(name, name);
        }
    }

    #[cold]
    fn look_for_any_header(&self, is_proxy: bool, (headers, name): (&HeaderMap, &HeaderName)) {
        let Some(found) = proxy_header_in(headers, name) else {
            self.streak.store(0, Relaxed);
            self.direct_requests.fetch_add(1, Relaxed);
            return;
        };
        if is_proxy || self.streak.fetch_add(1, Relaxed) + 1 >= STREAK {
            self.warn_of_ignored(found, name);
        }
    }

    #[cold]
    fn warn_of_ignored(&self, found: &HeaderName, name: &HeaderName) {
        if !self.has_warned.swap(true, Relaxed) {
            let also =
                if found == name { "" } else { ", and `ClientIp::header` names that header" };
            tracing::warn!(
                "ignoring `{found}`, because its sender is not a trusted proxy; if it is your proxy, \
                 all its clients share one budget until `ClientIp::trust_proxies` covers it{also}",
            );
        }
    }

    /// Takes note of a trusted proxy that has put no address in the header `name`.
    #[cold]
    pub(super) fn note_silent_proxy(&self, (headers, name): (&HeaderMap, &HeaderName)) {
        if self.has_warned.load(Relaxed) {
            return;
        }
        let other = proxy_header_in(headers, name).filter(|found| *found != name);
        // A balancer's health checks have no header either, so a few of these mean nothing.
        let is_always = self.silent_requests.fetch_add(1, Relaxed) >= SILENT_REQUESTS;
        if (other.is_some() || is_always) && !self.has_warned.swap(true, Relaxed) {
            let fix = other.map_or("have it send that header".to_owned(), |other| {
                format!("it sends `{other}`, so name that in `ClientIp::header`")
            });
            tracing::warn!(
                "a trusted proxy puts no address in `{name}`, so all its clients share one budget; \
                 {fix}",
            );
        }
    }

    /// Records that `client` was read from the header `name`. `next_left` reads the entry before
    /// it.
    #[inline]
    pub(super) fn note_client(
        &self,
        client: IpAddr,
        next_left: impl FnOnce() -> Option<IpAddr>,
        name: &HeaderName,
    ) {
        // Read first, since threads would contend for a line that every request writes.
        if self.silent_requests.load(Relaxed) > 0 {
            self.silent_requests.store(0, Relaxed);
        }
        if !self.has_stopped_watching.load(Relaxed) {
            self.inspect_chain(client, next_left(), name);
        }
    }

    #[cold]
    fn inspect_chain(&self, client: IpAddr, next_left: Option<IpAddr>, name: &HeaderName) {
        let Some(next_left) = next_left else {
            return self.has_stopped_watching.store(true, Relaxed);
        };
        let Ok(mut suspected_proxies) = self.suspected_proxies.try_lock() else { return };
        let at =
            suspected_proxies.iter().position(|(end, _)| *end == client).unwrap_or_else(|| {
                suspected_proxies.push((client, Vec::new()));
                suspected_proxies.len() - 1
            });
        let hidden = &mut suspected_proxies[at].1;
        if !hidden.contains(&next_left) {
            hidden.push(next_left);
        }
        if hidden.len() >= HIDDEN_CLIENTS && !self.has_stopped_watching.swap(true, Relaxed) {
            tracing::warn!(
                "`{name}` keeps ending at one address, with different ones before it; if that is \
                 your load balancer, all its clients share one budget until \
                 `ClientIp::trust_proxies` or `trust_hops` covers it too",
            );
        } else if suspected_proxies.len() > BALANCER_ADDRESSES {
            self.has_stopped_watching.store(true, Relaxed);
        }
    }
}

/// It holds clients' addresses, which no `Debug` output shows.
impl fmt::Debug for ProxyWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("..")
    }
}

/// The header `name` if the request has it, or else any other that proxies use.
fn proxy_header_in<'a>(headers: &'a HeaderMap, name: &'a HeaderName) -> Option<&'a HeaderName> {
    let other = || headers.keys().find(|other| PROXY_HEADERS.contains(&other.as_str()));
    Some(name).filter(|name| headers.contains_key(*name)).or_else(other)
}

#[inline]
fn is_likely_proxy(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => match v4.octets() {
            // 100.64.0.0/10, where several clouds put their load balancers and pods.
            [100, 64..128, ..] => true,
            // Google's load balancers.
            [35, 191, ..] | [130, 211, 0..4, _] => true,
            _ => v4.is_private() || v4.is_loopback() || v4.is_link_local(),
        },
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local(),
    }
}
