//! The limits of a small paid API, behind a proxy on the same host.

use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::routing::{get, post, put};
use axum::{Router, middleware};
use http::{HeaderMap, StatusCode};
use tower::BoxError;
use tower_http::cors::CorsLayer;
use tower_sliding_window::{Limiter, Quota, SlidingWindowLayer, key};

#[derive(Clone, Copy)]
enum Plan {
    Free,
    Pro,
}

impl Plan {
    fn quota(&self) -> Quota {
        match self {
            Plan::Free => Quota::per_second(10).and(Quota::per_day(1_000)),
            Plan::Pro => Quota::per_second(100).and(Quota::per_day(100_000)),
        }
    }
}

/// The routes, with their limits.
pub fn app() -> Result<Router, BoxError> {
    let client = key::ClientIp::new().trust_proxies(["127.0.0.1/32".parse()?]);
    let addresses = Limiter::new(Quota::per_minute(100));
    let per_address = SlidingWindowLayer::new(addresses.clone(), client.clone())
        .skip_if(|request| request.uri.path() == "/health");
    let failed_logins = SlidingWindowLayer::new("5/15m".parse::<Quota>()?, client.clone())
        .refund_if(|response| response.status.is_success());
    let plans = SlidingWindowLayer::new(Plan::Free.quota(), key::Header::new("x-api-key"))
        .quota_fn(|request| request.extensions.get::<Plan>().map(Plan::quota))
        .cost_fn(|request| if request.uri.path() == "/export" { 10 } else { 1 });
    // Logs whom a limit on searches would hit, before anyone is hit by it.
    let search_trial = SlidingWindowLayer::new(Quota::per_second(2), client).dry_run(true);

    // The layer that is added last runs first.
    let api = Router::new()
        .route("/search", get("Results\n").layer(search_trial))
        .route("/export", get("Everything\n"))
        .route_layer(plans)
        .route_layer(middleware::map_request(authenticate));
    Ok(Router::new()
        .route("/health", get("OK\n"))
        .route("/login", post(log_in).route_layer(failed_logins))
        .route("/admin/address-quota", put(set_quota).with_state(addresses))
        .merge(api)
        .layer(per_address)
        .layer(CorsLayer::permissive()))
}

/// Stands in for a look-up in a database.
async fn authenticate(mut request: Request) -> Result<Request, StatusCode> {
    let plan = match request.headers().get("x-api-key").map(|key| key.as_bytes()) {
        Some(b"free-key") => Plan::Free,
        Some(b"pro-key") => Plan::Pro,
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    request.extensions_mut().insert(plan);
    Ok(request)
}

async fn log_in(password: String) -> StatusCode {
    if password == "open sesame" { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

async fn set_quota(
    State(limiter): State<Limiter>,
    headers: HeaderMap,
    text: String,
) -> Result<String, (StatusCode, String)> {
    if headers.get("x-api-key").is_none_or(|key| key != "admin-key") {
        return Err((StatusCode::UNAUTHORIZED, String::new()));
    }
    limiter
        .set_quota(text.parse().map_err(|error| (StatusCode::BAD_REQUEST, format!("{error}\n")))?);
    Ok(format!("Now {}\n", limiter.quota()))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    let url = format!("http://{}", listener.local_addr()?);
    println!("curl -i {url}/export -H 'x-api-key: free-key'");
    println!("curl -i {url}/login -d 'wrong password'");
    println!("curl -i {url}/admin/address-quota -H 'x-api-key: admin-key' -X PUT -d '3/min'");
    axum::serve(listener, app()?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}
