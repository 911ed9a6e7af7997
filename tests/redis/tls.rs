//! TLS: whom the store trusts, and who trusts it.

use rcgen::{CertifiedKey, KeyPair};
use tokio_rustls::rustls::crypto::CryptoProvider;
use tower_sliding_window::RedisStore;
use tower_sliding_window::store::conformance;

use crate::cluster::{cluster_config, take_every_slot};
use crate::hosted::{assert_exact, assert_loud_outage, assert_set_up_error};
use crate::servers::{Server, default_store, eventually, free_port, limiter, strict};

type Identity = CertifiedKey<KeyPair>;

fn issue(name: &str) -> Identity {
    rcgen::generate_simple_self_signed([name.to_owned()]).unwrap()
}

/// A server and its TLS port. It trusts the clients that show its own certificate.
async fn tls_server(identity: &Identity, config: &str) -> (Server, u16) {
    let port = free_port();
    let mut server = Server::stopped(&format!(
        "tls-port {port}\ntls-cert-file cert.pem\ntls-key-file key.pem\ntls-ca-cert-file cert.pem\n\
         tls-auth-clients no\n{config}"
    ));
    std::fs::write(server.folder.path().join("cert.pem"), identity.cert.pem()).unwrap();
    std::fs::write(server.folder.path().join("key.pem"), identity.signing_key.serialize_pem())
        .unwrap();
    server.restart().await;
    (server, port)
}

fn trusting(identity: &Identity, url: &str) -> RedisStore {
    strict(url).root_certificates(identity.cert.pem())
}

#[tokio::test]
async fn conforms_and_distrusts_strangers_and_other_names() {
    let ours = issue("127.0.0.1");
    let (_server, port) = tls_server(&ours, "").await;
    let url = format!("rediss://127.0.0.1:{port}");
    assert_set_up_error(trusting(&issue("127.0.0.1"), &url), "`root_certificates`").await;
    assert_set_up_error(strict(&url), "invalid peer certificate").await;
    assert_set_up_error(
        trusting(&ours, &format!("rediss://localhost:{port}")),
        "not valid for name",
    )
    .await;
    assert_set_up_error(strict(&url).root_certificates("ca.pem"), "no certificates in PEM").await;
    conformance::run(|clock| trusting(&ours, &url).clock(clock)).await;
    assert!(
        CryptoProvider::get_default().is_none(),
        "the process's provider is the program's to pick"
    );
}

#[tokio::test]
async fn the_options_that_hosts_put_in_their_urls_work() {
    let ours = issue("localhost");
    let (server, port) = tls_server(&ours, "").await;
    for options in ["?ssl=true", "/0?SSL=True&protocol=resp3", "?tls=1&db=2"] {
        assert_exact(trusting(&ours, &format!("redis://localhost:{port}{options}"))).await;
    }
    for options in ["#insecure", "/#insecure", "/0?protocol=3#insecure", "?ssl_cert_reqs=CERT_NONE"]
    {
        assert_exact(strict(&format!("rediss://127.0.0.1:{port}{options}"))).await;
    }
    assert_eq!(server.stat("db2:keys="), 300);
}

#[tokio::test]
async fn a_client_certificate_is_shown_and_a_missing_one_is_named() {
    let (ours, stranger) = (issue("localhost"), issue("localhost"));
    for version in ["TLSv1.2", "TLSv1.3"] {
        let (_server, port) =
            tls_server(&ours, &format!("tls-auth-clients yes\ntls-protocols {version}")).await;
        let store = || trusting(&ours, &format!("rediss://localhost:{port}"));
        let showing = |identity: &Identity, key: &Identity| {
            store().client_certificate(identity.cert.pem(), key.signing_key.serialize_pem())
        };
        assert_exact(showing(&ours, &ours)).await;
        for store in [store(), showing(&stranger, &stranger)] {
            assert_set_up_error(store, "certificate is required").await;
        }
        assert_set_up_error(showing(&ours, &stranger), "`client_certificate` is unusable").await;
        assert_set_up_error(
            store().client_certificate(ours.cert.pem(), "s3cret"),
            "no private key",
        )
        .await;
    }
}

#[tokio::test]
async fn the_wrong_scheme_for_a_port_is_named() {
    let (server, port) = tls_server(&issue("localhost"), "").await;
    assert_loud_outage(&format!("redis://127.0.0.1:{port}"), 1).await;
    let error = default_store(&server.url().replace("redis", "rediss")).verify().await.unwrap_err();
    assert!(error.to_string().contains("without TLS needs `redis://`"), "{error}");
}

#[tokio::test]
async fn a_cluster_that_announces_addresses_is_trusted_by_the_urls_name_or_by_theirs() {
    let for_address = issue("127.0.0.2");
    for (identity, announced) in [(&issue("localhost"), "127.0.0.1"), (&for_address, "127.0.0.2")] {
        let config = format!(
            "{}\nbind 127.0.0.1 127.0.0.2\ntls-cluster yes\ncluster-announce-ip {announced}",
            cluster_config()
        );
        let (node, port) = tls_server(identity, &config).await;
        take_every_slot(&node).await;
        let hosts = if announced == "127.0.0.1" {
            format!("localhost:{port}")
        } else {
            format!("localhost:{port},{announced}:{port}")
        };
        let store = trusting(identity, &format!("rediss://{hosts}"));
        let limiter = limiter("1000000/min", store.clone());
        // One connection to start with, one to read the slots, and then one to the announced node.
        eventually("calls go to the announced address", async || {
            assert!(limiter.check("key").await.unwrap().is_allowed());
            node.stat("cmdstat_hello:calls=") >= 3
        })
        .await;
        assert_exact(store.clone()).await;
        store.verify().await.unwrap();
    }
}

#[tokio::test]
async fn a_primary_that_a_sentinel_names_by_address_is_trusted_by_the_urls_name() {
    let ours = issue("localhost");
    let (_primary, port) = tls_server(&ours, "").await;
    let (_sentinel, port) = tls_server(
        &ours,
        &format!("tls-replication yes\nsentinel monitor shop 127.0.0.1 {port} 1"),
    )
    .await;
    assert_exact(trusting(&ours, &format!("rediss+sentinel://localhost:{port}/shop"))).await;
}
