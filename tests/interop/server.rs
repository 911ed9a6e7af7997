//! The service that the scripts in this folder call.

use std::net::SocketAddr;

use axum::Router;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::http::header::CACHE_CONTROL;
use axum::routing::{any, get};
use tower::Layer;
use tower_http::services::ServeDir;
use tower_sliding_window::{Headers, Limiter, MemoryStore, Quota, SlidingWindowLayer, key};

fn limit(name: &str, quota: &str) -> SlidingWindowLayer {
    let limiter = Limiter::with_store(name, quota.parse().unwrap(), MemoryStore::new());
    let nginx = "127.0.0.1/32".parse().unwrap();
    SlidingWindowLayer::new(limiter, key::ClientIp::new().trust_proxies([nginx]))
}

async fn echo(mut socket: WebSocket) {
    while let Some(Ok(message)) = socket.recv().await
        && socket.send(message).await.is_ok()
    {}
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    let stacked = |style| {
        let inner = limit(r#"a "b" \ c"#, "5/500ms, 1/hour").headers(style);
        let ours = tower::ServiceBuilder::new().layer(limit("outer", "9/min").headers(style));
        get("hello").layer(ours.layer(inner))
    };
    let upgrade = async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(echo);
    let two = "2/min".parse::<Quota>().unwrap();
    let files = limit("files", "99/min").route("GET /examples/{*path}", two);
    let app = Router::new()
        .route("/", get("hello").layer(limit("api", "3/min")))
        .route("/brief", get("hello").layer(limit("brief", "1/1500ms")))
        .route("/Draft11", stacked(Headers::Draft11))
        .route("/Draft12", stacked(Headers::Draft12))
        .route("/closed/{*rest}", any("hello").layer(limit("closed", "0/min")))
        .route(
            "/public",
            get(([(CACHE_CONTROL, "public, max-age=60")], "hello")).layer(limit("public", "9/min")),
        )
        .route("/socket", any(upgrade).layer(limit("socket", "1/min")))
        .fallback_service(files.layer(ServeDir::new(env!("CARGO_MANIFEST_DIR"))));
    let listener = tokio::net::TcpListener::bind(std::env::args().nth(1).unwrap()).await?;
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
