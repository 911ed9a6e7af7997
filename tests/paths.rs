//! Each spelling of a path is charged to the limit of what it reaches.

#[path = "support/services.rs"]
mod services;
mod support;

use std::convert::Infallible;
use std::sync::atomic::Ordering::SeqCst;

use http::Response;
use services::{Services, spelling};
use support::{TestRequest, header, json, named, quota, request, send, statuses, used};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{MemoryStore, SlidingWindowLayer, key};

fn only(route: &str, text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::for_routes("only", MemoryStore::new(), key::Global)
        .route(route, quota(text))
}

#[tokio::test]
async fn random_spellings_are_charged_to_what_real_services_make_of_them() {
    let (services, mut rng, mut served) = (Services::start(), fastrand::Rng::with_seed(1), 0);
    for _ in 0..4_000 {
        let choices: Vec<_> = (0..rng.usize(1..10)).map(|_| rng.u8(..)).collect();
        served += services.check(&spelling(&choices)).await.min(1);
    }
    assert!(served > 1_000, "only {served} of the paths reached anything");
}

#[tokio::test]
async fn the_spellings_of_a_route_have_one_budget() {
    let routes: [(&str, &[&str]); 8] = [
        (
            "GET /downloads/{*path}",
            &[
                "/downloads/a",
                "/%64ownloads/a",
                "//downloads/a",
                "/./downloads/a",
                "/downloads%2Fa",
                "/x/../downloads/a",
                "/x/%2e%2E/downloads/a",
                "/downloads/",
                "HEAD http://example.com//downloads/a?b=c",
            ],
        ),
        ("/export/pdf", &["/export/pdf", "/export/%70df", "/export/pdf//"]),
        ("POST /login", &["POST /login", "POST /login/", "POST //login"]),
        ("/forms/", &["/forms/", "/forms", "/%66orms"]),
        ("/users/{id}/pdf", &["/users/a%2Fb/%70df", "/users/../%70df/"]),
        ("/café", &["/caf%C3%A9", "/caf%c3%a9", "/café"]),
        ("/caf%c3%a9/a%40b", &["/caf%c3%a9/a%40b", "/caf%C3%A9/a@b"]),
        ("/f/{{a}}", &["/f/{a}", "/f/%7Ba%7d"]),
    ];
    for (route, lines) in routes {
        let layer = only(route, &format!("{}/min", lines.len()));
        assert_eq!(statuses(&layer, lines).await, vec![200; lines.len()], "{route}");
        assert_eq!(statuses(&layer, lines).await, vec![429; lines.len()], "{route}");
    }
}

#[tokio::test]
async fn other_paths_stay_apart() {
    let strangers = [
        ("/login", "/Login"),
        ("/login", "/%256Cogin"),
        ("/login", "/login/a"),
        ("/login", "/login."),
        ("/users/{id}", "/users/"),
        ("/downloads/{*path}", "/downloads"),
    ];
    for (route, path) in strangers {
        assert_eq!(statuses(&only(route, "0/min"), &[path]).await, [200], "{route}: {path}");
    }
}

#[tokio::test]
async fn both_limits_apply_only_where_the_readings_differ() {
    let layer = ["/static/{*path}", "/items/", "/", "/a%40b", "/api/{*rest}", "/api/list/"]
        .iter()
        .fold(SlidingWindowLayer::new(quota("99/min"), key::Global), |layer, route| {
            layer.route(route, quota("99/min"))
        });
    let cases: [(&str, &[&str]); 10] = [
        ("/static/my%20file", &["/static/{*path}"]),
        ("/static/.well-known//a/", &["/static/{*path}"]),
        ("/items/", &["/items/"]),
        ("/", &["/"]),
        ("/a%40b", &["/a%40b"]),
        ("/api/list/", &["/api/list/"]),
        ("/static/../admin", &["/static/{*path}", ""]),
        ("/static/..%2Fadmin", &["/static/{*path}", ""]),
        ("/%73tatic/a", &["", "/static/{*path}"]),
        ("/items", &["", "/items/"]),
    ];
    for (path, routes) in cases {
        let policy = |route| format!("{:?};q=99;w=60", format!("default {route}").trim());
        let expected = routes.iter().map(policy).collect::<Vec<_>>().join(", ");
        assert_eq!(
            header(&send(&layer, request(path)).await, "ratelimit-policy"),
            expected,
            "{path}"
        );
    }
}

#[tokio::test]
async fn no_spelling_gets_past_a_hook() {
    let skipping = SlidingWindowLayer::new(quota("0/min"), key::Global)
        .skip_if(|request| request.uri.path().starts_with("/static/"));
    let paths = ["/static/a%20b", "/static/../admin", "/static/%2e%2e%2fadmin", "/%73tatic/a"];
    assert_eq!(statuses(&skipping, &paths).await, [200, 429, 429, 429]);

    let limiter = named("api", "99/min", &MemoryStore::new());
    let is_export = |uri: &http::Uri| uri.path() == "/export" && uri.query() == Some("all");
    let costing = SlidingWindowLayer::new(limiter.clone(), key::Global)
        .cost_fn(move |request| if is_export(&request.uri) { 10 } else { 1 });
    statuses(&costing, &["/%65xport?all", "/export/?all", "//export/?all", "/a%20b"]).await;
    assert_eq!(used(&limiter, key::Global).await, 31);

    let planning = SlidingWindowLayer::new(quota("1/min"), key::Global)
        .quota_fn(|request| request.uri.path().starts_with("/free/").then(|| quota("99/min")));
    let paths = ["/free/a", "/free/%61", "/free/../paid"];
    assert_eq!(statuses(&planning, &paths).await, [200, 200, 429]);
}

#[tokio::test]
async fn a_hook_that_singles_out_a_path_holds_with_a_last_slash_too() {
    let base = |text| SlidingWindowLayer::new(quota(text), key::Global);
    let is = |path: &'static str| move |request: &http::request::Parts| request.uri.path() == path;
    let only_login = [
        base("0/min").skip_if(move |request| !is("/login")(request)),
        base("9/min").quota_fn(move |request| is("/login")(request).then(|| quota("0/min"))),
        base("9/min").cost_fn(move |request| if is("/login")(request) { 10 } else { 1 }),
    ];
    for layer in only_login {
        assert_eq!(statuses(&layer, &["/login/", "//%6Cogin//", "/other/"]).await, [429, 429, 200]);
    }
    let all_but_health = [
        base("0/min").skip_if(is("/health/")),
        base("0/min").quota_fn(move |request| is("/health/")(request).then(|| quota("9/min"))),
        base("9/min").cost_fn(move |request| if is("/health/")(request) { 1 } else { 10 }),
    ];
    for layer in all_but_health {
        assert_eq!(statuses(&layer, &["/health/", "/other/"]).await, [200, 429]);
    }
}

#[tokio::test]
async fn a_dry_run_looks_for_a_missing_key_once() {
    let looks = std::sync::Arc::new(std::sync::atomic::AtomicU32::new(0));
    let counter = looks.clone();
    let keyless = key::from_fn(move |_| (counter.fetch_add(1, SeqCst) > 99).then_some(1));
    let layer = SlidingWindowLayer::new(quota("0/min"), keyless).cost_fn(|_| 1).dry_run(true);
    assert_eq!(statuses(&layer, &["//a/./%62%2F/"]).await, [200]);
    assert_eq!(looks.load(SeqCst), 1);
}

#[tokio::test]
async fn the_service_gets_the_path_as_it_was_sent() {
    let echo =
        async |request: TestRequest| Ok::<_, Infallible>(Response::new(request.uri().to_string()));
    let service = only("/a/{b}", "9/min").cost_fn(|_| 1).layer(service_fn(echo));
    let response = service.oneshot(request("//%61/./b/?c=%20")).await.unwrap();
    assert_eq!(support::collect(response).await.body(), "//%61/./b/?c=%20");
}

#[tokio::test]
async fn a_path_too_long_to_clean_is_refused_where_paths_matter() {
    let (longest, plain) = (format!("/{}", "é/".repeat(5_461)), "/a".repeat(30_000));
    let too_long = format!("{longest}a");
    let layer = only("/login", "9/min");
    assert_eq!(statuses(&layer, &[&longest, &plain]).await, [200, 200]);
    for path in [&too_long, &format!("{longest}?{}", "a".repeat(40_000))] {
        let refusal = json(&send(&layer, request(path)).await);
        assert_eq!(refusal["status"], 400);
        assert!(refusal["detail"].as_str().unwrap().contains("long"), "{refusal}");
    }
    for layer in [layer.dry_run(true), SlidingWindowLayer::new(quota("9/min"), key::Global)] {
        assert_eq!(statuses(&layer, &[&too_long]).await, [200]);
    }
}

#[tokio::test]
async fn the_deepest_patterns_fit_a_threads_stack() {
    for deepest in ["/a".repeat(512), "/".repeat(1_024)] {
        let layer = only(&deepest, "1/min");
        assert_eq!(statuses(&layer, &[&deepest, &deepest, "/a"]).await, [200, 429, 200]);
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn a_limit_on_get_covers_a_websocket_over_http2() {
    use axum::extract::ws::WebSocketUpgrade;

    let upgrade = async |upgrade: WebSocketUpgrade| upgrade.on_upgrade(async |_| {});
    let app = axum::Router::new()
        .route("/ws", axum::routing::any(upgrade))
        .route("/", axum::routing::get(""));
    let mut client =
        support::http2_client(support::serve(app.layer(only("GET /ws", "1/min"))).await).await;
    // By the first response, the client has heard that the server takes WebSockets.
    client.send_request(request("http://localhost/")).await.unwrap();
    for status in [200, 429] {
        let connect = request("CONNECT http://localhost/ws");
        let mut connect = support::with_header(connect, "sec-websocket-version", "13");
        connect.extensions_mut().insert(hyper::ext::Protocol::from_static("websocket"));
        assert_eq!(client.send_request(connect).await.unwrap().status(), status);
    }
}
