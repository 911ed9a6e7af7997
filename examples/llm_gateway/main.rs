//! A gateway to a language model, with OpenAI's API and limits on requests, tokens and streams.
//!
//! ```sh
//! cargo run --example llm_gateway
//! ```
//!
//! With `--features redis` and `REDIS_URL`, several of them share their limits.

mod accounts;
mod upstream;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request, State};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router, middleware};
use futures_util::StreamExt;
use http::StatusCode;
use http::request::Parts;
use serde_json::{Value, json};
use tower::BoxError;
use tower_sliding_window::{
    Headers, Limiter, MemoryStore, Meter, Quota, SlidingWindowLayer, Store, key,
};

use crate::accounts::{Account, FREE};
use crate::upstream::{Chat, Upstream};

const ORG_TOKENS: Quota = Quota::per_minute(50_000).and(Quota::per_day(10_000_000));

/// All of the limiting, but for one line in `complete` that sets the meter.
fn limits(store: &Arc<dyn Store>) -> SlidingWindowLayer {
    let account = |request: &Parts| request.extensions.get::<Account>().copied();
    let limit = |name, quota, key_of: fn(Account) -> &'static str| {
        let limiter = Limiter::with_store(name, quota, store.clone());
        SlidingWindowLayer::new(limiter, key::from_fn(move |request| account(request).map(key_of)))
    };
    let requests = limit("requests", FREE.requests, |account| account.key)
        .quota_fn(move |request| Some(account(request)?.plan.requests));
    let tokens = limit("tokens", FREE.tokens, |account| account.key)
        .quota_fn(move |request| Some(account(request)?.plan.tokens))
        .and(limit("org-tokens", ORG_TOKENS, |account| account.org))
        .estimate_fn(|request| request.extensions.get().map_or(0, Chat::estimate));
    requests
        .and(tokens)
        .and(limit("overall", Quota::per_minute(1_000), |_| "everyone"))
        .and(limit("streams", Quota::in_flight(4), |account| account.key))
        .max_wait(Duration::from_millis(500))
        .headers(Headers::OpenAi)
}

/// Limits see only a request's head, so what they need of its body goes into the extensions.
async fn read_chat(request: Request) -> Result<Request, Response> {
    let (mut head, body) = request.into_parts();
    let json = Json::<Value>::from_request(Request::from_parts(head.clone(), body), &()).await;
    let Json(json) = json.map_err(IntoResponse::into_response)?;
    head.extensions.insert(Chat::from_json(&json));
    Ok(Request::from_parts(head, Default::default()))
}

async fn complete(
    State(upstream): State<Upstream>,
    Extension(chat): Extension<Chat>,
    Extension(meter): Extension<Meter>,
) -> Response {
    // A client that hangs up pays for what the model had written by then.
    let chunks = upstream.complete(chat).inspect(move |chunk| meter.set(chunk.tokens_so_far()));
    if !chat.is_streamed {
        return Json(upstream::whole_reply(&chunks.collect::<Vec<_>>().await)).into_response();
    }
    let events = chunks.map(|chunk| chunk.to_json().to_string());
    let events = events.chain(futures_util::stream::iter(["[DONE]".to_owned()]));
    Sse::new(events.map(|data| Ok::<_, Infallible>(Event::default().data(data)))).into_response()
}

/// Limiters with the same name and store share their logs, so this needs no handle from `limits`.
async fn usage(
    State(store): State<Arc<dyn Store>>,
    Extension(Account { key, org, plan }): Extension<Account>,
) -> Result<Json<Value>, StatusCode> {
    let mut report = json!({});
    for (name, key, quota) in [
        ("requests", key, plan.requests),
        ("tokens", key, plan.tokens),
        ("org-tokens", org, ORG_TOKENS),
        ("streams", key, Quota::in_flight(4)),
    ] {
        let usage = Limiter::with_store(name, quota, store.clone()).usage(key).await;
        let usage = usage.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
        let (window, reset) = (usage.windows()[0], usage.windows()[0].reset_after().as_secs_f64());
        report[name] = json!({ "limit": window.limit(), "used": window.used(), "reset": reset });
        if let Some(day) = usage.windows().get(1) {
            report[name]["used_today"] = day.used().into();
        }
    }
    Ok(Json(report))
}

fn store() -> Result<Arc<dyn Store>, BoxError> {
    match std::env::var("REDIS_URL") {
        #[cfg(feature = "redis")]
        Ok(url) => Ok(Arc::new(tower_sliding_window::RedisStore::open(url)?)),
        #[cfg(not(feature = "redis"))]
        Ok(_) => Err("REDIS_URL needs `--features redis`".into()),
        Err(_) => Ok(Arc::new(MemoryStore::new())),
    }
}

/// Ends on Ctrl-C, or on the SIGTERM that a deploy sends.
async fn told_to_stop() {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())
        .expect("a process may handle SIGTERM");
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_close().expect("a process may handle closing");
    tokio::select! {
        _ = tokio::signal::ctrl_c() => {}
        _ = terminate.recv() => {}
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    tracing_subscriber::fmt::init();
    let (store, upstream) = (store()?, Upstream::default());
    // The layer that is added last runs first.
    let completions = post(complete)
        .with_state(upstream.clone())
        .route_layer(limits(&store))
        .route_layer(middleware::map_request(read_chat));
    let billing = upstream.clone();
    let app = Router::new()
        .route("/v1/chat/completions", completions)
        .route("/v1/usage", get(usage).with_state(store))
        .route_layer(middleware::map_request(accounts::authenticate))
        .route("/upstream/bill", get(async move || Json(billing.tokens_billed())));

    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    let curl = format!("curl -H 'authorization: Bearer free-1' http://{}", listener.local_addr()?);
    let chat = r#"{"stream":true,"max_tokens":20,"messages":[{"role":"user","content":"Hello"}]}"#;
    println!("{curl}/v1/chat/completions -iN --json '{chat}'\n{curl}/v1/usage");
    // Open streams finish first. The store then goes with the app, and sends its last settlements.
    axum::serve(listener, app).with_graceful_shutdown(told_to_stop()).await?;
    println!("{} tokens billed", upstream.tokens_billed());
    Ok(())
}
