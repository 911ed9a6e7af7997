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
async fn a_path_with_too_many_readings_is_refused_before_any_is_tried() {
    let asked = std::sync::Arc::new(std::sync::atomic::AtomicU32::new(0));
    let counter = asked.clone();
    let layer = SlidingWindowLayer::new(quota("999/min"), key::Global)
        .skip_if(move |_| counter.fetch_add(1, SeqCst) == u32::MAX);
    let tangle = "//v1/projects/1/./a%2Fb/./c%2Fd/./e%2Ff/./g%2Fh/./i";
    let refusal = json(&send(&layer, request(&(tangle.to_owned() + &"/a".repeat(4_000)))).await);
    assert!(refusal["detail"].as_str().unwrap().contains("too many ways"), "{refusal}");
    assert_eq!((&refusal["status"], asked.load(SeqCst)), (&400.into(), 1));

    let long = "a%20b".repeat(1_000);
    for real in [
        format!("/api/v4/projects/group%2Fproject/repository/files/src%2F{long}.rs/raw"),
        format!("/resize/300x200/https%3A%2F%2Fexample.com%2F{long}.png"),
        format!("/compare/https%3A%2F%2Fa.example%2F{long}/https%3A%2F%2Fb.example%2Fx"),
        format!("/archive/2026/https://example.com//{long}/"),
        format!("//repos/a%2fb/issues/https%3A%2F%2Fexample.com%2F{}", &long[..100]),
    ] {
        assert_eq!(statuses(&layer, &[&real]).await, [200], "{}", &real[..50]);
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn a_page_with_a_route_of_its_own_is_not_charged_to_a_wildcard_beside_it() {
    use axum::routing::get;

    let keyed =
        SlidingWindowLayer::for_routes("api", MemoryStore::new(), key::Header::new("x-key"));
    let app = |layer: SlidingWindowLayer| {
        let pages = axum::Router::new().route("/", get("home")).route("/v1/", get("docs"));
        pages.route("/v2/{*rest}", get("api")).fallback("files").layer(layer)
    };
    for (layer, path, status) in [
        (keyed.route("/v1/{*rest}", quota("9/min")), "/v1/", 200),
        (only("/{*p}", "0/min"), "/", 200),
        (only("/v1/{*rest}", "0/min"), "/v1/a", 429),
        (only("/v1/{*rest}", "0/min"), "//v1/", 429),
        (only("/v1/", "0/min"), "/v1/", 429),
        (only("/files/{*rest}", "0/min"), "/files/", 429),
        (only("/v2/a/{*rest}", "0/min"), "/v2/a/", 429),
    ] {
        assert_eq!(app(layer).oneshot(request(path)).await.unwrap().status(), status, "{path}");
    }
}

#[tokio::test]
async fn a_parameter_can_have_text_on_both_sides() {
    let layer = only("/reports/{id}.pdf", "1/min").route("/v{n}/{{{a}}}", quota("0/min"));
    let paths = ["/reports/7.pdf", "/reports/8%2Epdf", "/reports/7.csv", "/v1/{x}", "/v1/x"];
    assert_eq!(statuses(&layer, &paths).await, [200, 429, 200, 429, 200]);
}

#[tokio::test]
async fn another_routers_syntax_is_an_error_whose_two_spellings_both_work() {
    // The pattern, its right spelling, a path for that, and a path for the text itself.
    for (pattern, right, path, literal) in [
        ("/users/[id]", "/users/{id}", "/users/7", "/users/[id]"),
        ("/docs/[...slug]", "/docs/{*slug}", "/docs/a/b", "/docs/[...slug]"),
        ("/users/${id}", "/users/{id}", "/users/7", "/users/$7"),
        ("/users/:id/posts", "/users/{id}/posts", "/users/7/posts", "/users/:id/posts"),
        ("/users/<int:id>", "/users/{id}", "/users/7", "/users/%3Cint:id%3E"),
        (r"/users/\d+", "/users/{name}", "/users/7", r"/users/\d+"),
        ("/users/%s", "/users/{name}", "/users/7", "/users/%s"),
        ("/login$", "/login", "/login", "/login$"),
        ("/api/.+", "/api/{*name}", "/api/a/b", "/api/.+"),
        ("/api/**", "/api/{*name}", "/api/a/b", "/api/**"),
        ("/api/.*$", "/api/{*name}", "/api/a/b", "/api/.*$"),
        ("/api/*/items", "/api/{name}/items", "/api/a/items", "/api/*/items"),
        ("/files/*.pdf", "/files/{name}.pdf", "/files/a.pdf", "/files/*.pdf"),
        ("/users/:id.json", "/users/{id}.json", "/users/7.json", "/users/:id.json"),
        ("/api/...", "/api/{*name}", "/api/a/b", "/api/..."),
        ("/api/{rest...}", "/api/{*rest}", "/api/a/b", "/api/{rest...}"),
        ("/api/{rest+}", "/api/{*rest}", "/api/a/b", "/api/{rest+}"),
        ("/api/{**rest}", "/api/{*rest}", "/api/a/b", "/api/{**rest}"),
    ] {
        let error =
            only("/a", "1/s").try_route(pattern, quota("1/s")).expect_err(pattern).to_string();
        let [.., spelling, _, as_text, _] = error.split('`').collect::<Vec<_>>()[..] else {
            panic!("{error}")
        };
        assert_eq!(spelling, right, "{error}");
        assert_eq!(statuses(&only(spelling, "0/min"), &[path]).await, [429], "{error}");
        assert_eq!(
            statuses(&only(as_text, "0/min"), &[literal, path]).await,
            [429, 200],
            "{error}"
        );
    }
    for (pattern, right, path) in [
        ("/users//{id}", "/users/{id}", "/users//7"),
        ("/./users", "/users", "/./users"),
        ("/a/%2E%2e/users/", "/users/", "/a/../users/"),
    ] {
        let error = only("/a", "1/s").try_route(pattern, quota("1/s")).expect_err(pattern);
        assert!(error.to_string().contains(&format!("write `{right}`")), "{error}");
        assert_eq!(statuses(&only(right, "0/min"), &[path]).await, [429]);
    }
    for real in
        ["/$metadata", "/c++", "/wiki/A_(b)", "/.well-known/a", "/@a", "/v1/a:cancel", "/https://a"]
    {
        assert_eq!(statuses(&only(real, "0/min"), &[real]).await, [429]);
    }
}

#[tokio::test]
async fn the_deepest_patterns_fit_a_threads_stack() {
    for deepest in ["/a".repeat(512), "/a".repeat(511) + "/"] {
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
