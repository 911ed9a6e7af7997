//! The layer on axum, over real sockets where that matters.
#![cfg(feature = "axum")]

mod support;

use std::net::{IpAddr, SocketAddr};

use axum::extract::connect_info::MockConnectInfo;
use axum::routing::get;
use axum::{Extension, Router};
use support::{Client, Logs, collect, header, quota, request, serve, with_header};
use tower::{ServiceBuilder, ServiceExt};
use tower_http::cors::CorsLayer;
use tower_sliding_window::{Decision, Key, Limiter, MemoryStore, SlidingWindowLayer, key};

fn layer(text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota(text), key::ClientIp::new())
}

fn hello() -> Router {
    Router::new().route("/", get("hello")).route("/users/{id}", get("user"))
}

async fn statuses(app: &Router, lines: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for line in lines {
        statuses.push(app.clone().oneshot(request(line)).await.unwrap().status().as_u16());
    }
    statuses
}

#[tokio::test(flavor = "multi_thread")]
async fn connections_routes_and_clones_share_one_budget() {
    let layer = layer("5/60s");
    let other = Router::new().route("/other", get("other")).route_layer(layer.clone());
    let address = serve(hello().layer(layer).merge(other)).await;
    let mut connections = tokio::task::JoinSet::new();
    for _ in 0..10 {
        connections.spawn(async move {
            let (mut client, mut statuses) = (Client::connect(address).await, Vec::new());
            for path in ["/", "/other", "/users/1", "/other", "/"] {
                statuses.push(client.send(request(path)).await.status().as_u16());
            }
            statuses
        });
    }
    let statuses = connections.join_all().await.concat();
    let count = |status| statuses.iter().filter(|&&it| it == status).count();
    assert_eq!((count(200), count(429)), (5, 45));
}

#[tokio::test]
async fn without_connect_info_nothing_passes_and_the_log_names_the_fix() {
    let logs = Logs::capture(tracing::Level::INFO);
    let app = hello().layer(layer("5/60s"));
    for _ in 0..20 {
        let response = app.clone().oneshot(support::TestRequest::default()).await.unwrap();
        assert_eq!(response.status(), 500);
        assert!(collect(response).await.body().contains("set up wrongly"));
    }
    assert_eq!(logs.count("into_make_service_with_connect_info"), 1);
}

#[tokio::test]
async fn mock_connect_info_is_a_peer() {
    let peer = MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 80)));
    let app = hello().layer(layer("1/60s")).layer(peer);
    for status in [200, 429] {
        let response = app.clone().oneshot(support::TestRequest::default()).await.unwrap();
        assert_eq!(response.status(), status);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_proxy_on_a_unix_socket_names_the_client() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("app.sock");
    let listener = tokio::net::UnixListener::bind(&path).unwrap();
    let layer = SlidingWindowLayer::new(quota("1/60s"), key::ClientIp::new().trust_unix_socket());
    tokio::spawn(async { axum::serve(listener, hello().layer(layer)).await });

    let mut proxy = Client::over(tokio::net::UnixStream::connect(path).await.unwrap()).await;
    for (client, status) in [("192.0.2.1", 200), ("192.0.2.2", 200), ("192.0.2.1", 429)] {
        let response = proxy.send(with_header(request("/"), "x-forwarded-for", client)).await;
        assert_eq!(response.status(), status);
    }
}

#[tokio::test]
async fn with_cors_outermost_preflights_are_free_and_browsers_can_read_the_429() {
    let app = hello().layer(layer("1/60s")).layer(CorsLayer::permissive());
    for (line, status) in [("OPTIONS /", 200), ("GET /", 200), ("OPTIONS /", 200), ("GET /", 429)] {
        let request = with_header(request(line), "origin", "https://example.com");
        let request = with_header(request, "access-control-request-method", "GET");
        let response = app.clone().oneshot(request).await.unwrap();
        assert_eq!(response.status(), status);
        assert_eq!(header(&response, "access-control-allow-origin"), "*");
    }
}

#[tokio::test]
async fn other_layers_fit_on_either_side() {
    let others = support::other_layers();
    let outside = hello().layer(others.clone().layer(layer("1/60s")));
    let inside = hello().route_layer(ServiceBuilder::new().layer(layer("1/60s")).layer(others));
    for app in [outside, inside] {
        assert_eq!(statuses(&app, &["/", "/"]).await, [200, 429]);
    }
}

#[tokio::test]
async fn handlers_read_the_enforced_decision_and_its_key() {
    let handler = async |Extension(decision): Extension<Decision>,
                         Extension(key): Extension<Key>| {
        format!("{} {}", decision.remaining(), key == IpAddr::from([192, 0, 2, 1]).into())
    };
    let trial = SlidingWindowLayer::new(quota("0/s"), key::Global).dry_run(true);
    let app = Router::new().route("/", get(handler)).layer(trial).layer(layer("5/60s"));
    assert_eq!(collect(app.oneshot(request("/")).await.unwrap()).await.body(), "4 true");
}

#[tokio::test]
async fn patterns_are_relative_inside_nest() {
    let inside = hello().layer(layer("9/s").route("/users/{id}", quota("1/60s")));
    let inside = Router::new().nest("/api", inside);
    let outside = Router::new().nest("/api", hello());
    let outside = outside.layer(layer("9/s").route("/api/users/{id}", quota("1/60s")));
    for app in [inside, outside] {
        let lines = ["/api/users/1", "/api/users/2", "/api/users/1?x=1", "/api"];
        assert_eq!(statuses(&app, &lines).await, [200, 429, 429, 200]);
    }
}

#[tokio::test]
async fn the_matched_route_is_a_key_and_unknown_paths_share_one() {
    let store = MemoryStore::new();
    let limiter = Limiter::with_store("routes", quota("1/60s"), store.clone());
    let app = hello().layer(SlidingWindowLayer::new(limiter, key::MatchedRoute));
    let lines = ["/users/1", "/users/2", "/", "/unknown", "/unheard-of"];
    assert_eq!(statuses(&app, &lines).await, [200, 429, 200, 404, 429]);
    assert_eq!(store.keys_held(), 3);
}
