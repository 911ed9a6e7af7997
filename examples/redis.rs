//! One limit over several processes. Start `redis-server`, and then this on a few ports:
//!
//! ```sh
//! cargo run --example redis --features redis -- 127.0.0.1:3001
//! ```
//!
//! `REDIS_URL` and `QUOTA` replace the defaults.

use std::env;
use std::net::SocketAddr;

use axum::routing::get;
use axum::{Extension, Router};
use tower_sliding_window::{Decision, Limiter, RedisStore, SlidingWindowLayer, key};

async fn hello(Extension(decision): Extension<Decision>) -> &'static str {
    if decision.is_local() { "Admitted by this replica alone.\n" } else { "Admitted by Redis.\n" }
}

#[tokio::main]
async fn main() -> Result<(), tower::BoxError> {
    tracing_subscriber::fmt::init();
    let store = RedisStore::open(env::var("REDIS_URL").unwrap_or("redis://127.0.0.1".into()))?;
    // The service starts anyway, so that it can be restarted while Redis is away.
    if let Err(error) = store.verify().await {
        eprintln!("{error}");
    }
    let quota = env::var("QUOTA").unwrap_or("5/10s".into()).parse()?;
    let api = Limiter::with_store("api", quota, store);
    let app = Router::new()
        .route("/", get(hello))
        .layer(SlidingWindowLayer::new(api, key::ClientIp::new()));

    let address = env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("{quota}, shared with every replica: curl -i http://{}/", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
