//! Five requests in any ten seconds for each client, on axum.

use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use tower_sliding_window::{Quota, SlidingWindowLayer, key};

#[tokio::main]
async fn main() -> std::io::Result<()> {
    tracing_subscriber::fmt::init();
    let quota = Quota::new(5, Duration::from_secs(10));
    let app = Router::new()
        .route("/", get("Hello!\n"))
        .layer(SlidingWindowLayer::new(quota, key::ClientIp::new()));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    let url = format!("http://{}/", listener.local_addr()?);
    println!("Run this six times: curl -i {url}");
    println!("Then let curl wait: curl --retry 1 {url}");
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}
