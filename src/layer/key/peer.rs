//! Where each server leaves the address of the socket's peer.

use std::net::{IpAddr, SocketAddr};

use http::Extensions;

#[inline]
pub(super) fn address(extensions: &Extensions) -> Option<IpAddr> {
    Some(socket(extensions)?.ip().to_canonical())
}

#[inline]
pub(super) fn socket(extensions: &Extensions) -> Option<SocketAddr> {
    let peer = None;
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| axum_peer(extensions));
    #[cfg(feature = "tonic")]
    let peer = peer.or_else(|| tonic_peer(extensions));
    peer.or_else(|| extensions.get().copied())
}

#[cfg(feature = "axum")]
#[inline]
fn axum_peer(extensions: &Extensions) -> Option<SocketAddr> {
    use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};

    let real = extensions.get().map(|&ConnectInfo(peer)| peer);
    real.or_else(|| extensions.get().map(|&MockConnectInfo(peer)| peer))
}

#[cfg(feature = "tonic")]
fn tonic_peer(extensions: &Extensions) -> Option<SocketAddr> {
    use tokio::net::TcpStream;
    use tokio_rustls::server::TlsStream;
    use tonic::transport::server::{Connected, TcpConnectInfo};

    // This is `TlsConnectInfo`, whose name tonic exports only along with a crypto provider.
    type UnderTls = <TlsStream<TcpStream> as Connected>::ConnectInfo;

    let under_tls = || extensions.get().map(UnderTls::get_ref);
    extensions.get::<TcpConnectInfo>().or_else(under_tls)?.remote_addr()
}
