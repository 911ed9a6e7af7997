//! Warns, once, of the set-ups in which all clients silently share one budget.

use std::fmt;
use std::net::IpAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use http::{HeaderMap, HeaderName};

/// Any client can send a proxy's header. When this many requests in a row have it, a proxy is
/// adding it.
const STREAK: u32 = 16;
/// After this many public peers without the header, the service is known to be reached directly.
const DIRECT_REQUESTS: u32 = 1_000;
/// An address is taken for a proxy once this many different ones have stood to its left.
const HIDDEN_CLIENTS: usize = 4;
/// A load balancer has few addresses of its own, such as one each for IPv4 and IPv6.
const BALANCER_ADDRESSES: usize = 4;

#[derive(Default)]
pub(super) struct ProxyWatch {
    has_warned: AtomicBool,
    streak: AtomicU32,
    direct_requests: AtomicU32,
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
        if expects_proxy || is_likely_proxy(peer) {
            if headers.contains_key(name) {
                self.warn_of_ignored(name);
            }
        } else if self.direct_requests.load(Relaxed) < DIRECT_REQUESTS {
            self.count_public_peer(headers, name);
        }
    }

    #[cold]
    fn count_public_peer(&self, headers: &HeaderMap, name: &HeaderName) {
        if !headers.contains_key(name) {
            self.streak.store(0, Relaxed);
            self.direct_requests.fetch_add(1, Relaxed);
        } else if self.streak.fetch_add(1, Relaxed) + 1 >= STREAK {
            self.warn_of_ignored(name);
        }
    }

    #[cold]
    fn warn_of_ignored(&self, name: &HeaderName) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "ignoring `{name}`, because its sender is not a trusted proxy; if it is your proxy, \
                 all its clients share one budget until `ClientIp::trust_proxies` covers it",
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
