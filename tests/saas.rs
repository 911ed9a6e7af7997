//! Holds the `saas` example to what it shows.
#![cfg(feature = "axum")]

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../examples/saas.rs"]
mod saas;
mod support;

use std::net::SocketAddr;

use axum::Router;
use http::Response;
use support::{Logs, collect, header, request, secs, with_header};
use tokio::time::advance;
use tower::ServiceExt;

/// A client behind the example's proxy.
struct Visitor {
    app: Router,
    address: String,
    api_key: &'static str,
}

impl Visitor {
    fn new(api_key: &'static str) -> Self {
        Self { app: saas::app().unwrap(), address: "203.0.113.1".into(), api_key }
    }

    async fn send(&self, line: &str, body: &'static str) -> Response<String> {
        let mut request = with_header(request(line), "x-forwarded-for", &self.address);
        request.extensions_mut().insert(SocketAddr::from(([127, 0, 0, 1], 4000)));
        let request = with_header(
            with_header(request, "x-api-key", self.api_key),
            "origin",
            "https://a.example",
        );
        collect(
            self.app.clone().oneshot(request.map(|_| axum::body::Body::from(body))).await.unwrap(),
        )
        .await
    }

    /// How many of `tries` requests get `status`.
    async fn count(&self, status: u16, tries: u32, line: &str, body: &'static str) -> u32 {
        let mut count = 0;
        for _ in 0..tries {
            count += u32::from(self.send(line, body).await.status() == status);
        }
        count
    }
}

#[tokio::test(start_paused = true)]
async fn each_address_gets_100_a_minute_and_health_is_exempt() {
    let mut visitor = Visitor::new("none");
    assert_eq!(visitor.count(404, 120, "/nowhere", "").await, 100);
    assert_eq!(visitor.count(200, 120, "/health", "").await, 120);
    let refusal = visitor.send("/search", "").await;
    assert_eq!(refusal.status(), 429);
    assert_eq!(header(&refusal, "access-control-allow-origin"), "*");
    visitor.address = "203.0.113.2".into();
    assert_eq!(visitor.send("/search", "").await.status(), 401);
}

#[tokio::test(start_paused = true)]
async fn five_failed_logins_lock_an_address_for_15_minutes() {
    let visitor = Visitor::new("none");
    assert_eq!(visitor.count(200, 20, "POST /login", "open sesame").await, 20);
    assert_eq!(visitor.count(401, 20, "POST /login", "wrong").await, 5);
    assert_eq!(header(&visitor.send("POST /login", "open sesame").await, "retry-after"), "900");
}

#[tokio::test(start_paused = true)]
async fn plans_hold_by_the_second_and_by_the_day_and_exports_cost_ten() {
    for (api_key, per_second, per_day) in [("free-key", 10, 1_000), ("pro-key", 100, 100_000)] {
        let visitor = Visitor::new(api_key);
        let mut exports = visitor.count(200, 20, "/export", "").await;
        assert_eq!(exports, per_second / 10);
        for _ in 0..per_day / per_second + 5 {
            advance(secs(15)).await;
            exports += visitor.count(200, per_second / 10, "/export", "").await;
        }
        assert_eq!(exports, per_day / 10);
    }
}

#[tokio::test(start_paused = true)]
async fn the_search_limit_only_reports() {
    let logs = Logs::capture(tracing::Level::DEBUG);
    assert_eq!(Visitor::new("free-key").count(200, 12, "/search", "").await, 10);
    assert_eq!(logs.count("would refuse"), 8);
}

#[tokio::test(start_paused = true)]
async fn the_address_limit_changes_live_and_keeps_its_counts() {
    let mut visitor = Visitor::new("pro-key");
    assert_eq!(visitor.send("PUT /admin/address-quota", "5/min").await.status(), 401);
    visitor.api_key = "admin-key";
    assert!(
        visitor.send("PUT /admin/address-quota", "5/M").await.body().contains("minute or month")
    );
    assert_eq!(
        visitor.send("PUT /admin/address-quota", "5 per minute").await.body(),
        "Now 5/min\n"
    );
    assert_eq!(visitor.count(404, 10, "/nowhere", "").await, 2);
}
