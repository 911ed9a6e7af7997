//! Opens the byte stream under a connection: TCP, TLS or a Unix socket.

use std::io;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use redis::io::tcp::socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, lookup_host};

use super::failure::{set_up, unavailable};
use super::movable_socket::{MovableSocket, Peeker};
use super::ticks::timeout_in_ticks;
use crate::Error;
use crate::store::redis::settings::Settings;
use crate::store::redis::url::Address;

/// A slow resolver is not a silent server, so it has a limit of its own.
const DNS_TIMEOUT: Duration = Duration::from_secs(10);
/// Stops a NAT from silently dropping an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(60);

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

pub(super) struct Socket {
    pub(super) stream: Box<dyn Stream>,
    pub(super) peeker: Peeker,
    pub(super) handshake_info: HandshakeInfo,
}

/// What the handshake showed, to explain a server that accepts a connection but never answers.
#[derive(Default)]
pub(super) struct HandshakeInfo {
    pub(super) is_tls: bool,
    /// TLS 1.3 rejects a client only after the handshake, and the alert that says why can be lost.
    pub(super) wanted_certificate: Arc<AtomicBool>,
}

impl HandshakeInfo {
    pub(super) fn explain(&self, address: &Address, error: &Error) -> Error {
        if self.wanted_certificate.load(Relaxed) {
            let cause = "it asked for a TLS client certificate and then did not answer; if a \
                         certificate is required, give `client_certificate` one that it trusts";
            return set_up(address, cause);
        }
        // This is also what a load balancer does when the server behind it is down.
        let tls = if self.is_tls { "" } else { "a TLS port needs `rediss://`, and " };
        let hint = format!(
            "{error}, at the greeting; {tls}a proxy must answer RESP3's `HELLO`, \
             which twemproxy does not"
        );
        Error::new(error.kind(), hint)
    }
}

/// One of the places that an address leads to.
pub(super) enum Endpoint<'a> {
    Tcp(SocketAddr),
    Unix(&'a Path),
}

pub(super) async fn resolve(address: &Address) -> Result<Vec<Endpoint<'_>>, Error> {
    match address {
        Address::Tcp(host, port) => {
            let found =
                with_timeout(DNS_TIMEOUT, "looking up its name", lookup_host((&**host, *port)));
            let found = found.await.map_err(|error| unavailable(address, error))?;
            Ok(found.map(Endpoint::Tcp).collect())
        }
        Address::Unix(path) => Ok(vec![Endpoint::Unix(path)]),
    }
}

#[cfg_attr(not(feature = "redis-tls"), expect(unused_variables))]
pub(super) async fn open(
    settings: &Settings,
    (address, endpoint): (&Address, Endpoint<'_>),
    timeout: Duration,
) -> Result<Socket, Error> {
    let stream = match endpoint {
        Endpoint::Tcp(peer) => tcp(peer, timeout).await,
        Endpoint::Unix(path) => unix(path, timeout).await,
    };
    let (stream, peeker) = stream.map_err(|error| unavailable(address, error))?;
    #[cfg(feature = "redis-tls")]
    if let Some(host) = address.host().filter(|_| settings.target.tls) {
        return super::tls::open(settings, (address, host), (stream, peeker), timeout).await;
    }
    Ok(Socket { peeker, stream: Box::new(stream), handshake_info: HandshakeInfo::default() })
}

#[cfg(unix)]
async fn unix(path: &Path, timeout: Duration) -> io::Result<(MovableSocket, Peeker)> {
    MovableSocket::new(
        with_timeout(timeout, "connecting", tokio::net::UnixStream::connect(path)).await?,
    )
}

#[cfg(not(unix))]
async fn unix(_path: &Path, _timeout: Duration) -> io::Result<(MovableSocket, Peeker)> {
    Err(io::ErrorKind::Unsupported.into())
}

async fn tcp(peer: SocketAddr, timeout: Duration) -> io::Result<(MovableSocket, Peeker)> {
    let stream = with_timeout(timeout, "connecting", TcpStream::connect(peer)).await?;
    stream.set_nodelay(true)?;
    SockRef::from(&stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    MovableSocket::new(stream)
}

pub(super) async fn with_timeout<T>(
    limit: Duration,
    what: &str,
    step: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let timed_out = || Err(io::Error::new(io::ErrorKind::TimedOut, format!("{what} timed out")));
    timeout_in_ticks(limit, step).await.unwrap_or_else(timed_out)
}
