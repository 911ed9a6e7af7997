//! The TLS handshake, and whom it trusts.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::client::{
    ResolvesClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use tokio_rustls::rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::ParsedCertificate;
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

use super::failure::{set_up, unavailable};
use super::movable_socket::{MovableSocket, Peeker};
use super::socket::{HandshakeInfo, Socket, with_timeout};
use crate::Error;
use crate::store::redis::settings::{BoxError, Settings};
use crate::store::redis::url::Address;

pub(super) async fn open(
    settings: &Settings,
    (address, host): (&Address, &str),
    (stream, peeker): (MovableSocket, Peeker),
    timeout: Duration,
) -> Result<Socket, Error> {
    // Cluster nodes and sentinels announce addresses, but a hosted certificate has the URL's name.
    let hosts =
        std::iter::once(host).chain(settings.target.addresses.iter().filter_map(Address::host));
    let names: Vec<_> =
        hosts.filter_map(|host| ServerName::try_from(host.to_owned()).ok()).collect();
    let name = names.iter().find(|name| matches!(name, ServerName::DnsName(_))).or(names.first());
    let name = name.ok_or_else(|| set_up(address, "its host is not a valid name for TLS"))?.clone();

    let handshake_info = HandshakeInfo { is_tls: true, ..HandshakeInfo::default() };
    let config = config(settings, names, handshake_info.wanted_certificate.clone())
        .map_err(|error| set_up(address, error))?;
    let handshake = TlsConnector::from(Arc::new(config)).connect(name, stream);
    // TLS 1.2 takes two round trips.
    match with_timeout(2 * timeout, "the handshake", handshake).await {
        Ok(stream) => Ok(Socket { stream: Box::new(stream), peeker, handshake_info }),
        Err(error) => {
            let wrong_port = format!("TLS failed ({error}); a port without TLS needs `redis://`");
            Err(match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(_)) => set_up(
                    address,
                    format_args!("{error}; `root_certificates` sets who is trusted"),
                ),
                _ if handshake_info.wanted_certificate.load(Relaxed) => {
                    handshake_info.explain(address, &unavailable(address, error))
                }
                Some(_) => set_up(address, wrong_port),
                // A full server hangs up before the handshake, and so cannot say why.
                None => {
                    unavailable(address, wrong_port + ", and a server at `maxclients` hangs up so")
                }
            })
        }
    }
}

fn config(
    settings: &Settings,
    names: Vec<ServerName<'static>>,
    was_asked: Arc<AtomicBool>,
) -> Result<ClientConfig, BoxError> {
    let provider = CryptoProvider::get_default().cloned();
    let provider = provider.unwrap_or_else(|| Arc::new(crypto::aws_lc_rs::default_provider()));
    let roots = (!settings.target.is_insecure).then(|| roots(settings)).transpose()?;
    let verifier =
        Verifier { roots, names, algorithms: provider.signature_verification_algorithms };
    let identity = settings.client_certificate.as_ref().map(|(chain, key)| {
        // The parser's own message could quote the private key.
        let key = PrivateKeyDer::from_pem_slice(key)
            .map_err(|_| "`client_certificate` was given no private key in PEM")?;
        let chain = certificates(chain, "client_certificate")?;
        let identity = CertifiedKey::from_der(chain, key, &provider)
            .map_err(|error| format!("`client_certificate` is unusable: {error}"))?;
        Ok::<_, BoxError>(Arc::new(identity))
    });
    let identity = Identity { identity: identity.transpose()?, was_asked };
    Ok(ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_client_cert_resolver(Arc::new(identity)))
}

fn certificates(pem: &[u8], setting: &str) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found
        .filter(|found| !found.is_empty())
        .ok_or_else(|| format!("`{setting}` was given no certificates in PEM"))
}

fn roots(settings: &Settings) -> Result<Arc<RootCertStore>, BoxError> {
    static SYSTEM: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Arc::new(roots)
    });
    let Some(pem) = &settings.root_certificates else { return Ok(SYSTEM.clone()) };
    let mut roots = RootCertStore::empty();
    for certificate in certificates(pem, "root_certificates")? {
        roots.add(certificate)?;
    }
    Ok(Arc::new(roots))
}

/// rustls's usual checks, but for any one of several names.
#[derive(Debug)]
struct Verifier {
    /// `None` trusts any certificate, as `#insecure` asks.
    roots: Option<Arc<RootCertStore>>,
    names: Vec<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        if let Some(roots) = &self.roots {
            let certificate = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(
                &certificate,
                roots,
                intermediates,
                now,
                self.algorithms.all,
            )?;
            if !self.names.iter().any(|name| verify_server_name(&certificate, name).is_ok()) {
                verify_server_name(&certificate, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// The client's certificate, if it has one, and whether the server asked for it.
#[derive(Debug)]
struct Identity {
    identity: Option<Arc<CertifiedKey>>,
    was_asked: Arc<AtomicBool>,
}

impl ResolvesClientCert for Identity {
    fn resolve(
        &self,
        _issuers: &[&[u8]],
        _schemes: &[SignatureScheme],
    ) -> Option<Arc<CertifiedKey>> {
        self.was_asked.store(true, Relaxed);
        self.identity.clone()
    }

    fn has_certs(&self) -> bool {
        self.identity.is_some()
    }
}
