//! gRPC and Connect clients get statuses that they understand.

mod support;

use support::{header, json, named, quota, request, send, used, with_header};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{Limiter, MemoryStore, SlidingWindowLayer, key};

async fn call(layer: &SlidingWindowLayer, content_type: &str) -> http::Response<String> {
    send(layer, with_header(request("POST /a.B/C"), "content-type", content_type)).await
}

#[tokio::test(start_paused = true)]
async fn each_grpc_type_is_refused_in_kind_and_rest_gets_429() {
    let layer = SlidingWindowLayer::new(quota("1/1500ms"), key::Global);
    call(&layer, "application/grpc").await;
    let types = [
        ("application/grpc", "application/grpc"),
        ("Application/GRPC+proto", "application/grpc"),
        ("application/grpc+json", "application/grpc+json"),
        ("application/grpc-web+JSON; charset=utf-8", "application/grpc-web+json"),
        ("application/grpc+a, text/html", "application/grpc"),
        ("application/grpc-web+proto", "application/grpc-web"),
        ("application/grpc-web-text ; charset=utf-8", "application/grpc-web-text"),
    ];
    for (asked, answered) in types {
        let refusal = call(&layer, asked).await;
        assert_eq!((refusal.status().as_u16(), refusal.body().as_str()), (200, ""));
        let fields = ["content-type", "grpc-status", "grpc-retry-pushback-ms"];
        assert_eq!(fields.map(|name| header(&refusal, name)), [answered, "8", "1500"]);
    }
    assert_eq!(call(&layer, "application/grpcish").await.status(), 429);
    let pretender = with_header(request("GET /"), "content-type", "application/grpc");
    assert_eq!(send(&layer, pretender).await.status(), 429);
}

#[tokio::test]
async fn pushback_fits_32_bits_and_is_negative_when_waiting_cannot_help() {
    for (text, pushback) in [("1/365d", "2147483647"), ("0/s", "-1")] {
        let layer = SlidingWindowLayer::new(quota(text), key::Global);
        call(&layer, "application/grpc").await;
        assert_eq!(
            header(&call(&layer, "application/grpc").await, "grpc-retry-pushback-ms"),
            pushback
        );
    }
}

#[tokio::test]
async fn the_other_refusals_have_matching_codes() {
    let full = Limiter::with_store("full", quota("1/s"), MemoryStore::new().max_bytes(0));
    let no_key = SlidingWindowLayer::new(quota("1/s"), key::Header::new("x-api-key"));
    let no_peer = SlidingWindowLayer::new(quota("1/s"), key::ClientIp::new());
    for (layer, code) in
        [(no_key, "3"), (no_peer, "13"), (SlidingWindowLayer::new(full, key::Global), "14")]
    {
        let mut request = with_header(request("POST /a.B/C"), "content-type", "application/grpc");
        request.extensions_mut().clear();
        assert_eq!(header(&send(&layer, request).await, "grpc-status"), code);
    }
}

#[tokio::test(start_paused = true)]
async fn connect_calls_get_connect_errors() {
    let layer =
        SlidingWindowLayer::new(quota("1/min"), key::Global).on_refusal(|_, it| it.map(|_| "page"));
    send(&layer, request("/")).await;
    let error = serde_json::json!({"code": "resource_exhausted", "message": "Rate limit exceeded. Retry in 60 s."});

    let post = |content_type| with_header(request("POST /a.B/C"), "content-type", content_type);
    let unary = [
        with_header(post("application/json"), "connect-protocol-version", "1"),
        post("application/proto"),
        request("GET /a.B/C?encoding=json&connect=v1&message=%7B%7D"),
    ];
    for request in unary {
        let refusal = send(&layer, request).await;
        assert_eq!((refusal.status().as_u16(), &json(&refusal)), (429, &error));
        assert_eq!(
            ["content-type", "retry-after"].map(|it| header(&refusal, it)),
            ["application/json", "60"]
        );
    }
    assert_eq!(call(&layer, "application/json").await.body(), "page");

    let stream = call(&layer, "application/connect+json").await;
    assert_eq!(stream.status(), 200);
    assert_eq!(header(&stream, "content-type"), "application/connect+json");
    let (envelope, end) = stream.body().split_at(5);
    assert_eq!(envelope.as_bytes(), [2, 0, 0, 0, end.len() as u8]);
    assert_eq!(serde_json::from_str::<serde_json::Value>(end).unwrap()["error"], error);

    let no_key = SlidingWindowLayer::new(quota("1/s"), key::Header::new("x-api-key"));
    let refusal = call(&no_key, "application/proto").await;
    assert_eq!(
        (refusal.status().as_u16(), &json(&refusal)["code"]),
        (400, &"invalid_argument".into())
    );
}

#[tokio::test]
async fn an_inner_refusal_earns_no_refund_for_success_whatever_its_status() {
    let failures = named("failures", "99/min", &MemoryStore::new());
    let outer = SlidingWindowLayer::new(failures.clone(), key::Global)
        .refund_if(|response| response.status.as_u16() < 400);
    let refusing = SlidingWindowLayer::new(quota("0/min"), key::Global);
    let redirect = |_: &_, _| http::Response::builder().status(303).body("").unwrap();
    let cases = [
        (refusing.clone(), "application/grpc", 200),
        (refusing.clone(), "application/connect+proto", 200),
        (refusing.on_refusal(redirect), "text/plain", 303),
        (
            SlidingWindowLayer::new(quota("9/s"), key::Header::new("x-api-key")),
            "application/grpc-web",
            200,
        ),
    ];
    for ((inner, content_type, status), charged) in cases.into_iter().zip(1..) {
        let service = outer.layer(inner.layer(service_fn(support::answer)));
        let pretender = with_header(request("POST /login"), "content-type", content_type);
        assert_eq!(service.oneshot(pretender).await.unwrap().status(), status);
        assert_eq!(used(&failures, key::Global).await, charged, "{content_type}");
    }
}

#[tokio::test]
async fn the_refund_hook_sees_a_grpc_status_as_its_http_status() {
    for (code, status) in [("0", 200), ("16", 401), ("8", 429), ("14", 503), ("2", 500)] {
        let limiter = named("calls", "9/min", &MemoryStore::new());
        let layer = SlidingWindowLayer::new(limiter.clone(), key::Global)
            .refund_if(move |response| response.status == status);
        let inner =
            service_fn(async |_| http::Response::builder().header("grpc-status", code).body(()));
        assert_eq!(layer.layer(inner).oneshot(request("POST /a.B/C")).await.unwrap().status(), 200);
        assert_eq!(used(&limiter, key::Global).await, 0, "{code}");
    }
}

#[cfg(feature = "tonic")]
mod tonic_server {
    use std::sync::Arc;

    use futures_util::StreamExt;
    use tokio::net::TcpListener;
    use tokio_rustls::rustls;
    use tonic::transport::server::TcpIncoming;
    use tonic::transport::{
        Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig,
    };
    use tonic_health::pb::HealthCheckRequest;
    use tonic_health::pb::health_client::HealthClient;
    use tower::Layer;

    use super::*;

    fn layer() -> SlidingWindowLayer {
        SlidingWindowLayer::new(quota("99/s"), key::ClientIp::new())
            .route("/grpc.health.v1.Health/{method}", quota("1/60s"))
    }

    async fn listen(scheme: &str) -> (TcpIncoming, Endpoint) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{scheme}://{}", listener.local_addr().unwrap());
        (listener.into(), url.parse().unwrap())
    }

    async fn assert_second_call_is_exhausted(endpoint: Endpoint) {
        let mut client = HealthClient::new(endpoint.connect().await.unwrap());
        let reply = client.check(HealthCheckRequest::default()).await.unwrap();
        assert!(reply.metadata().contains_key("ratelimit"));

        let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::ResourceExhausted);
        assert!(status.message().starts_with("Rate limit exceeded. Retry in "));
        let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap();
        assert!((1..=60_000).contains(&pushback.to_str().unwrap().parse().unwrap()));
        let stream = client.watch(HealthCheckRequest::default()).await;
        assert_eq!(stream.unwrap_err().code(), tonic::Code::ResourceExhausted);
    }

    #[tokio::test]
    async fn around_the_server() {
        let (incoming, endpoint) = listen("http").await;
        let (_, health) = tonic_health::server::health_reporter();
        tokio::spawn(
            Server::builder().layer(layer()).add_service(health).serve_with_incoming(incoming),
        );
        assert_second_call_is_exhausted(endpoint).await;
    }

    #[tokio::test]
    async fn only_failed_calls_count_with_the_manuals_refund_rule() {
        let (incoming, endpoint) = listen("http").await;
        let layer = layer().refund_if(|response| !response.headers.contains_key("grpc-status"));
        let health = layer.layer(tonic_health::server::health_reporter().1);
        tokio::spawn(Server::builder().add_service(health).serve_with_incoming(incoming));

        let mut client = HealthClient::new(endpoint.connect().await.unwrap());
        let mut codes = Vec::new();
        for service in ["", "", "unknown", ""] {
            let reply = client.check(HealthCheckRequest { service: service.into() }).await;
            codes.push(reply.err().map(|status| status.code()));
        }
        assert_eq!(
            codes,
            [None, None, Some(tonic::Code::NotFound), Some(tonic::Code::ResourceExhausted)]
        );
    }

    #[tokio::test]
    async fn a_stream_holds_its_slot_until_its_client_leaves() {
        let (incoming, endpoint) = listen("http").await;
        let layer = SlidingWindowLayer::new(quota("1 in flight"), key::ClientIp::new());
        let (_reporter, health) = tonic_health::server::health_reporter();
        let impatient = layer.clone().layer(health.clone());
        tokio::spawn(Server::builder().add_service(impatient).serve_with_incoming(incoming));
        let mut client = HealthClient::new(endpoint.connect().await.unwrap());
        for _ in 0..3 {
            client.check(HealthCheckRequest::default()).await.expect("trailers end a call");
        }
        let stream = client.watch(HealthCheckRequest::default()).await.unwrap();
        let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
        assert_eq!(status.metadata().get("grpc-retry-pushback-ms").unwrap(), "1000");

        let (incoming, endpoint) = listen("http").await;
        let patient = layer.max_wait(support::secs(60)).layer(health);
        tokio::spawn(Server::builder().add_service(patient).serve_with_incoming(incoming));
        drop(stream);
        let mut client = HealthClient::new(endpoint.connect().await.unwrap());
        client.check(HealthCheckRequest::default()).await.unwrap();
    }

    #[tokio::test]
    async fn around_one_service() {
        let (incoming, endpoint) = listen("http").await;
        let health = layer().layer(tonic_health::server::health_reporter().1);
        tokio::spawn(Server::builder().add_service(health).serve_with_incoming(incoming));
        assert_second_call_is_exhausted(endpoint).await;
    }

    #[tokio::test]
    async fn under_tonics_tls_and_under_the_users_own() {
        let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let authority = Certificate::from_pem(issued.cert.pem());
        let trust = ClientTlsConfig::new().ca_certificate(authority).domain_name("localhost");
        let (_, health) = tonic_health::server::health_reporter();

        let (incoming, endpoint) = listen("https").await;
        let identity = Identity::from_pem(issued.cert.pem(), issued.signing_key.serialize_pem());
        let server =
            Server::builder().tls_config(ServerTlsConfig::new().identity(identity)).unwrap();
        tokio::spawn(
            server.layer(layer()).add_service(health.clone()).serve_with_incoming(incoming),
        );
        assert_second_call_is_exhausted(endpoint.tls_config(trust.clone()).unwrap()).await;

        #[allow(deprecated, reason = "ring builds in seconds, and any provider does here")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = rustls::ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(
                vec![issued.cert.der().clone()],
                issued.signing_key.serialize_der().try_into().unwrap(),
            )
            .unwrap();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let (incoming, endpoint) = listen("https").await;
        let incoming = incoming.then(move |stream| acceptor.accept(stream.unwrap()));
        tokio::spawn(
            Server::builder().layer(layer()).add_service(health).serve_with_incoming(incoming),
        );
        assert_second_call_is_exhausted(endpoint.tls_config(trust).unwrap()).await;
    }
}
