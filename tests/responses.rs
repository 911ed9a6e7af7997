//! What clients are told: the 429, the rate limit headers, and the layer's other answers.

mod support;

use std::time::Duration;

use http::{Response, StatusCode};
use serde_json::json;
use support::{Logs, answer, collect, header, json, quota, request, secs, send, with_header};
use tokio::time::advance;
use tower::{ServiceBuilder, ServiceExt};
use tower_sliding_window::{
    Decision, Error, ErrorKind, Headers, Key, KeyExtractor, Limiter, MemoryStore,
    SlidingWindowLayer, key,
};

fn layer(text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota(text), key::ClientIp::new())
}

async fn through(outer: &SlidingWindowLayer, inner: &SlidingWindowLayer) -> Response<String> {
    let service = ServiceBuilder::new().layer(outer).layer(inner).service_fn(answer);
    collect(service.oneshot(request("/")).await.unwrap()).await
}

#[tokio::test(start_paused = true)]
async fn a_refusal_says_when_to_come_back() {
    let layer = layer("2/60s");
    let first = send(&layer, request("/")).await;
    assert_eq!(header(&first, "ratelimit-policy"), r#""default";q=2;w=60"#);
    assert_eq!(header(&first, "ratelimit"), r#""default";r=1;t=60"#);
    assert_eq!(header(&first, "retry-after"), "");
    advance(secs(10)).await;
    assert_eq!(header(&send(&layer, request("/")).await, "ratelimit"), r#""default";r=0;t=50"#);
    advance(secs(10)).await;

    let refusal = send(&layer, request("/")).await;
    assert_eq!(refusal.status(), 429);
    assert_eq!(header(&refusal, "retry-after"), "40");
    assert_eq!(header(&refusal, "ratelimit"), r#""default";r=0;t=40"#);
    assert_eq!(header(&refusal, "content-type"), "application/problem+json");
    let problem = json!({
        "type": "https://iana.org/assignments/http-problem-types#quota-exceeded",
        "title": "Too Many Requests",
        "status": 429,
        "detail": "Rate limit exceeded. Retry in 40 s.",
        "violated-policies": ["default"],
    });
    assert_eq!(json(&refusal), problem);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_rounded_up_and_is_enough() {
    for (millis, expected) in [(100, 2), (1_000, 1), (1_800, 1)] {
        let layer = layer("1/2s");
        send(&layer, request("/")).await;
        advance(Duration::from_millis(millis)).await;
        assert_eq!(header(&send(&layer, request("/")).await, "retry-after"), expected.to_string());
        advance(secs(expected)).await;
        assert_eq!(send(&layer, request("/")).await.status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn each_style_sends_its_own_headers() {
    let styles: [(Headers, &[&str]); 4] = [
        (
            Headers::Draft11,
            &[r#"ratelimit-policy: "default";q=1;w=60"#, r#"ratelimit: "default";r=0;t=60"#],
        ),
        (
            Headers::Draft12,
            &[r#"ratelimit-policy: "default";q=1;w=60"#, r#"ratelimit: "default";a=0;w=60"#],
        ),
        (
            Headers::XRateLimit,
            &["x-ratelimit-limit: 1", "x-ratelimit-remaining: 0", "x-ratelimit-reset: 60"],
        ),
        (Headers::None, &[]),
    ];
    for (style, expected) in styles {
        let layer = layer("1/min").headers(style);
        for (status, retry_after) in [(200, ""), (429, "60")] {
            let response = send(&layer, request("/")).await;
            let names =
                response.headers().keys().filter(|name| name.as_str().contains("ratelimit"));
            let lines: Vec<_> =
                names.map(|name| format!("{name}: {}", header(&response, name.as_str()))).collect();
            assert_eq!(lines, expected);
            assert_eq!(response.status(), status);
            assert_eq!(header(&response, "retry-after"), retry_after);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn several_windows_are_all_listed_and_the_tightest_speaks() {
    let layer = layer("2/500ms, 3/min");
    let first = send(&layer, request("/")).await;
    assert_eq!(header(&first, "ratelimit-policy"), r#""default-500ms";q=2, "default-1m";q=3;w=60"#);
    assert_eq!(header(&first, "ratelimit"), r#""default-500ms";r=1;t=1"#);
    advance(secs(1)).await;
    assert_eq!(header(&send(&layer, request("/")).await, "ratelimit"), r#""default-1m";r=1;t=59"#);
    send(&layer, request("/")).await;

    let refusal = send(&layer, request("/")).await;
    assert_eq!(header(&refusal, "ratelimit"), r#""default-1m";r=0;t=59"#);
    assert_eq!(json(&refusal)["violated-policies"], json!(["default-500ms", "default-1m"]));
    advance(secs(1)).await;
    assert_eq!(json(&send(&layer, request("/")).await)["violated-policies"], json!(["default-1m"]));
}

#[tokio::test(start_paused = true)]
async fn stacked_layers_list_both_under_distinct_names() {
    let (outer, inner) = (layer("100/60s"), layer("1/60s"));
    through(&outer, &inner).await;
    advance(secs(5)).await;
    let refusal = through(&outer, &inner).await;
    assert_eq!(header(&refusal, "retry-after"), "55");
    assert_eq!(header(&refusal, "ratelimit"), r#""default";r=0;t=55, "default-2";r=98;t=55"#);
    assert_eq!(
        header(&refusal, "ratelimit-policy"),
        r#""default";q=1;w=60, "default-2";q=100;w=60"#
    );

    let shouting = Limiter::with_store("DEFAULT", quota("9/min"), MemoryStore::new());
    let refusal = through(&SlidingWindowLayer::new(shouting, key::Global), &inner).await;
    assert!(header(&refusal, "ratelimit").contains("DEFAULT-2"));
}

#[tokio::test(start_paused = true)]
async fn of_stacked_legacy_headers_the_tightest_stays() {
    let legacy = |text| layer(text).headers(Headers::XRateLimit);
    for [outer, inner] in [["100/60s", "1/30s"], ["1/30s", "100/60s"], ["1/30s", "1/9s"]] {
        let response = through(&legacy(outer), &legacy(inner)).await;
        let fields =
            ["limit", "remaining", "reset"].map(|f| header(&response, &format!("x-ratelimit-{f}")));
        assert_eq!(fields, ["1", "0", "30"]);
    }
}

#[tokio::test]
async fn a_cost_that_can_never_fit_says_so() {
    let layer = layer("10/60s").cost_fn(|request| request.uri.path()[1..].parse().unwrap());
    send(&layer, request("/5")).await;
    let refusal = send(&layer, request("/100")).await;
    assert_eq!(refusal.status(), 429);
    assert_eq!(header(&refusal, "retry-after"), "");
    assert_eq!(header(&refusal, "ratelimit"), r#""default";r=5"#);
    assert!(refusal.body().contains("can never fit"));
    assert_eq!(send(&layer, request("/5")).await.status(), 200);
}

#[tokio::test]
async fn names_and_messages_stay_text() {
    let name = r#"a "b" \ c"#;
    let limiter = Limiter::with_store(name, quota("0/s"), MemoryStore::new());
    let refusal = send(&SlidingWindowLayer::new(limiter, key::Global), request("/")).await;
    assert_eq!(header(&refusal, "ratelimit"), r#""a \"b\" \\ c";r=0"#);
    assert_eq!(json(&refusal)["violated-policies"], json!([name]));

    struct Rude;
    impl KeyExtractor for Rude {
        fn extract(&self, _: &http::request::Parts) -> Result<Key, Error> {
            Err(Error::new(ErrorKind::InvalidKey, "\"100%\"\r\nü"))
        }
    }
    let layer = SlidingWindowLayer::new(quota("1/s"), Rude);
    assert_eq!(json(&send(&layer, request("/")).await)["detail"], "\"100%\"  ü");
    let call =
        send(&layer, with_header(request("POST /"), "content-type", "application/grpc")).await;
    assert_eq!(header(&call, "grpc-message"), "\"100%25\"%0D%0A%C3%BC");
}

#[tokio::test]
async fn a_hook_replaces_the_response_and_sees_the_cause() {
    let layer = SlidingWindowLayer::new(quota("0/s"), key::Header::new("x-api-key")).on_refusal(
        |request, mut response| {
            let limit = response.extensions().get().map(Decision::limit);
            let kind = response.extensions().get().map(Error::kind);
            *response.status_mut() = StatusCode::FORBIDDEN;
            response.map(|_| format!("{} {limit:?} {kind:?}", request.uri))
        },
    );
    let refusal = send(&layer, with_header(request("/a"), "x-api-key", "k")).await;
    assert_eq!((refusal.status().as_u16(), refusal.body().as_str()), (403, "/a Some(0) None"));
    assert_eq!(send(&layer, request("/b")).await.body(), "/b None Some(MissingKey)");
}

#[tokio::test(start_paused = true)]
async fn a_response_made_from_nothing_still_says_when_to_come_back() {
    let layer = layer("1/min").on_refusal(|_, _| Response::builder().status(429).body("").unwrap());
    send(&layer, request("/")).await;
    let refusal = send(&layer, request("/")).await;
    assert_eq!(header(&refusal, "retry-after"), "60");
    assert_eq!(header(&refusal, "ratelimit"), r#""default";r=0;t=60"#);
}

#[tokio::test]
async fn a_store_with_no_room_at_all_answers_503_and_logs_once() {
    let logs = Logs::capture(tracing::Level::INFO);
    let limiter = Limiter::with_store("api", quota("1/min"), MemoryStore::new().max_bytes(0));
    let layer = SlidingWindowLayer::new(limiter, key::Global);
    for _ in 0..3 {
        let turned_away = send(&layer, request("/")).await;
        assert_eq!(turned_away.status(), 503);
        assert!(json(&turned_away)["detail"].as_str().unwrap().contains("full"));
    }
    assert_eq!((logs.text().lines().count(), logs.count("max_bytes")), (1, 1));
}

#[tokio::test]
async fn the_policy_is_right_for_any_number_of_limiters_and_follows_a_new_quota() {
    for limit in 1..1_100 {
        let limiter = Limiter::new(tower_sliding_window::Quota::per_minute(limit));
        let layer = SlidingWindowLayer::new(limiter.clone(), key::Global);
        let policy = async || header(&send(&layer, request("/")).await, "ratelimit-policy");
        assert_eq!(policy().await, format!(r#""default";q={limit};w=60"#));
        limiter.set_quota(quota("9/s"));
        assert_eq!(policy().await, r#""default";q=9;w=1"#);
    }
}

#[tokio::test]
async fn a_refused_head_has_no_body_on_plain_hyper_over_http2() {
    use hyper_util::rt::{TokioExecutor, TokioIo};

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = support::http2_client(listener.local_addr().unwrap()).await;
    let inner = tower::service_fn(|request: http::Request<hyper::body::Incoming>| {
        support::answer(request.map(|_| Default::default()))
    });
    let layer = SlidingWindowLayer::new(quota("0/min"), key::Global);
    let service = hyper_util::service::TowerToHyperService::new(tower::Layer::layer(&layer, inner));
    let stream = TokioIo::new(listener.accept().await.unwrap().0);
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(server.serve_connection(stream, service));

    let mut ask =
        async |line| support::collect(client.send_request(request(line)).await.unwrap()).await;
    let (get, head) = (ask("GET http://localhost/").await, ask("HEAD http://localhost/").await);
    assert_eq!((head.status().as_u16(), head.body().as_str()), (429, ""));
    assert_eq!(header(&head, "content-length"), get.body().len().to_string());
}

#[tokio::test(start_paused = true)]
async fn a_lone_limit_answers_alike_with_and_without_a_hook() {
    let styles = [Headers::Draft11, Headers::Draft12, Headers::XRateLimit, Headers::OpenAi];
    for style in styles.into_iter().chain([Headers::None]) {
        for text in ["3/s", "3/s, 8/10s", "5/2s @ 500ms, ban 3s"] {
            let limiters = [(); 2].map(|()| Limiter::new(quota(text)));
            let [plain, hooked] = limiters
                .clone()
                .map(|it| SlidingWindowLayer::new(it, key::ClientIp::new()).headers(style));
            // A refund needs the whole charge, so this layer takes no fast path.
            let hooked = hooked.refund_if(|_| false);
            let mut refusals = 0;
            for call in 0..90 {
                if call == 60 {
                    limiters.iter().for_each(|limiter| limiter.set_quota(quota("2/s")));
                }
                let (a, b) = (send(&plain, request("/")).await, send(&hooked, request("/")).await);
                assert_eq!(
                    (a.status(), a.headers(), a.body()),
                    (b.status(), b.headers(), b.body())
                );
                refusals += u32::from(a.status() == 429);
                advance(Duration::from_millis(170)).await;
            }
            assert!((10..80).contains(&refusals), "{text}: {refusals}");
        }
    }
}
