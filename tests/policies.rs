//! Routes, plans, skips, refunds and dry runs.

mod support;

use std::convert::Infallible;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use http::{Response, StatusCode};
use support::{
    Logs, SlowStore, TestRequest, header, panic_message, quota, request, secs, send, statuses,
    with_header,
};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{Key, Limiter, MemoryStore, Quota, SlidingWindowLayer, key};

fn layer(text: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota(text), key::Global)
}

/// Asserts which of `patterns` each request is charged to, in either order of declaration.
async fn assert_routes(patterns: &[&str], cases: &[(&str, &str)]) {
    for patterns in [patterns.to_vec(), patterns.iter().rev().copied().collect()] {
        let layer = patterns.iter().fold(layer("99/s"), |it, route| it.route(route, quota("99/s")));
        for (line, route) in cases {
            let name = format!("default {route}");
            let expected = format!("{:?};q=99;w=1", name.trim());
            assert_eq!(
                header(&send(&layer, request(line)).await, "ratelimit-policy"),
                expected,
                "{line}"
            );
        }
    }
}

#[tokio::test]
async fn the_most_specific_route_wins() {
    let patterns = [
        "/users/{id}",
        "GET /users/{name}",
        "POST /users/me",
        "/users/{id}/{*rest}",
        "/users/{*all}",
        "/users/v{number}",
        "/x",
        "GET /x",
        "HEAD /x",
    ];
    assert_routes(
        &patterns,
        &[
            ("POST /users/me", "POST /users/me"),
            ("GET /users/me", "GET /users/{name}"),
            ("HEAD /users/me", "GET /users/{name}"),
            ("DELETE /users/me", "/users/{id}"),
            ("POST /users/7?x=1", "/users/{id}"),
            ("GET /users/7/a/b", "/users/{id}/{*rest}"),
            ("DELETE /users/v2", "/users/v{number}"),
            ("CONNECT /x", "GET /x"),
            ("HEAD /x", "HEAD /x"),
            ("GET http://example.com/x", "GET /x"),
            ("BREW /x", "/x"),
            ("GET /other", ""),
            ("OPTIONS *", ""),
        ],
    )
    .await;
    let patterns = ["  post \t/login ", "GET /{*all}", "/health", "/f/{{a}}/{id}"];
    assert_routes(
        &patterns,
        &[
            ("POST /login", "POST /login"),
            ("GET /login", "GET /{*all}"),
            ("GET /health", "/health"),
            ("PUT /f/{a}/1", "/f/{{a}}/{id}"),
            ("PUT /login", ""),
        ],
    )
    .await;
}

#[tokio::test]
async fn a_route_has_one_budget_in_place_of_the_layers() {
    let store = MemoryStore::new();
    let layer = SlidingWindowLayer::new(
        Limiter::with_store("api", quota("2/min"), store.clone()),
        key::Global,
    )
    .quota_fn(|request| request.uri.query().map(|_| quota("100/min")))
    .route("/users/{id}", quota("1/min"))
    .route("GET /x", quota("1/min"));
    assert_eq!(statuses(&layer, &["/users/1", "/users/2", "/users/1?x=1"]).await, [200, 429, 429]);
    assert_eq!(statuses(&layer, &["HEAD /x", "GET /x"]).await, [200, 429]);
    assert_eq!(statuses(&layer, &["/a", "/b", "/c"]).await, [200, 200, 429]);
    for unknown in 0..1_000 {
        send(&layer, request(&format!("/{unknown}"))).await;
    }
    assert_eq!(store.keys_held(), 3);
}

#[tokio::test]
async fn routes_share_a_limiter_and_the_rest_pass() {
    let shared = Limiter::new(quota("1/60s"));
    let layer = SlidingWindowLayer::for_routes("pages", MemoryStore::new(), key::Global)
        .route("/a", shared.clone())
        .route("/b", shared.clone());
    assert_eq!(statuses(&layer, &["/a", "/b", "/c", "/c"]).await, [200, 429, 200, 200]);
    shared.set_quota(quota("2/60s"));
    assert_eq!(statuses(&layer, &["/b", "/a"]).await, [200, 429]);
}

#[test]
fn a_bad_or_clashing_pattern_names_its_cause() {
    let base = layer("1/s").route("GET /users/{id}", quota("1/s"));
    let causes = [
        ("", "optional method and a path"),
        ("GET /a /b", "optional method and a path"),
        ("login", "must start with `/`"),
        ("PSOT /login", "`PSOT` is not a known method"),
        ("/users/:id", "`{name}`"),
        ("/files/*", "`{*name}`"),
        ("/api*", "`{*name}`"),
        ("/u/<id>", "`{name}`"),
        ("/u/{id:[0-9]+}", "regular expression"),
        ("/a?b=c", "not a query"),
        ("/a/{id", "invalid route"),
        ("/a/id}", "no partner"),
        ("/a/{}", "needs a name"),
        ("/a/{*}", "needs a name"),
        ("/{a}.{b}", "one parameter"),
        ("/{*rest}/a", "nothing can follow a wildcard"),
        ("/{*rest}.pdf", "nothing can follow a wildcard"),
        (&"/{a}".repeat(26), "at most 25 parameters"),
        (&"/a".repeat(513), "longer than 1024"),
        ("get /users/{name}", "`GET /users/{name}` clashes with `GET /users/{id}`"),
        ("GET /%75sers/{id}", "clashes with `GET /users/{id}`"),
    ];
    for (pattern, cause) in causes {
        let error = base.clone().try_route(pattern, quota("1/s")).expect_err(pattern);
        assert!(error.to_string().contains(cause), "{pattern}: {error}");
    }
    assert!(
        panic_message(|| base.route("login", quota("1/s"))).contains("invalid route \"login\"")
    );
}

#[tokio::test]
async fn plans_pick_the_quota_and_a_changed_plan_keeps_its_history() {
    let layer = SlidingWindowLayer::new(quota("1/min"), key::Header::new("user"))
        .quota_fn(|request| request.extensions.get::<Quota>().copied());
    let service = layer.layer(service_fn(support::answer));
    let status = async |user, is_pro: bool| {
        let mut request = with_header(request("/"), "user", user);
        tokio::task::yield_now().await;
        if is_pro {
            request.extensions_mut().insert(quota("3/min"));
        }
        service.clone().oneshot(request).await.unwrap().status().as_u16()
    };
    assert_eq!([status("a", false).await, status("a", false).await], [200, 429]);
    assert_eq!([status("b", true).await, status("b", true).await], [200, 200]);
    assert_eq!([status("b", true).await, status("b", true).await], [200, 429]);
    assert_eq!(
        [status("a", true).await, status("a", true).await, status("a", true).await],
        [200, 200, 429]
    );
}

#[tokio::test(start_paused = true)]
async fn skipped_requests_need_no_key_and_no_store() {
    let store = SlowStore::default();
    let limiter = Limiter::with_store("api", quota("0/s"), store.clone());
    let layer = SlidingWindowLayer::new(limiter, key::Header::new("x-api-key"))
        .skip_if(|request| request.uri.path() == "/health")
        .skip_if(|request| request.uri.path() == "/ready");
    assert_eq!(statuses(&layer, &["/health"; 100]).await, [200; 100]);
    assert_eq!(statuses(&layer, &["/ready", "/"]).await, [200, 400]);
    assert_eq!(store.checks(), 0);
}

/// Two failed logins a minute, on a store that answers at once and on one that answers later.
fn login_limits() -> [(Limiter, SlidingWindowLayer); 2] {
    let slow = Limiter::with_store("default", quota("2/60s"), SlowStore::default());
    [Limiter::new(quota("2/60s")), slow].map(|limiter| {
        let layer = SlidingWindowLayer::new(limiter.clone(), key::Global);
        (limiter, layer.refund_if(|response| response.status.is_success()))
    })
}

#[tokio::test(start_paused = true)]
async fn only_failures_count() {
    for (_, layer) in login_limits() {
        assert_eq!(statuses(&layer, &["/"; 5]).await, [200; 5]);
        assert_eq!(header(&send(&layer, request("/")).await, "ratelimit"), r#""default";r=2;t=60"#);
        assert_eq!(statuses(&layer, &["/status/401", "/status/401", "/"]).await, [401, 401, 429]);
    }
}

#[tokio::test(start_paused = true)]
async fn parallel_attempts_cannot_slip_through_and_dropped_ones_stay_charged() {
    for (limiter, layer) in login_limits() {
        let reached = AtomicU32::new(0);
        let service = layer.layer(service_fn(async |_: TestRequest| {
            reached.fetch_add(1, SeqCst);
            tokio::time::sleep(secs(5)).await;
            Ok::<_, Infallible>(Response::new(String::new()))
        }));
        let attempts = (0..10).map(|_| service.clone().oneshot(request("/")));
        let responses = futures_util::future::join_all(attempts).await;
        let refused =
            responses.iter().flatten().filter(|it| it.status() == StatusCode::TOO_MANY_REQUESTS);
        assert_eq!((reached.load(SeqCst), refused.count()), (2, 8));

        assert!(tokio::time::timeout(secs(1), service.oneshot(request("/"))).await.is_err());
        assert_eq!(limiter.usage(key::Global).await.unwrap().used(), 1);
    }
}

#[tokio::test]
async fn resetting_a_user_leaves_the_address_alone() {
    let store = MemoryStore::new();
    let users = Limiter::with_store("user", quota("5/60s"), store.clone());
    let addresses = Limiter::with_store("address", quota("20/60s"), store);
    for _ in 0..3 {
        let _ = users.check("same").await.unwrap();
        let _ = addresses.check("same").await.unwrap();
    }
    users.reset("same").await.unwrap();
    for _ in 0..2 {
        assert_eq!(users.usage("same").await.unwrap().remaining(), 5);
        assert_eq!(addresses.usage("same").await.unwrap().remaining(), 17);
    }
}

#[tokio::test]
async fn a_dry_run_reports_but_never_refuses() {
    let logs = Logs::capture(tracing::Level::DEBUG);
    let limiter = Limiter::new(quota("1/60s"));
    let events = Arc::new(Mutex::new(Vec::new()));
    let seen = events.clone();
    let layer = SlidingWindowLayer::new(limiter.clone(), key::Global)
        .dry_run(true)
        .refund_if(|response| response.status.is_server_error())
        .on_decision(move |request, name, decision| {
            seen.lock().unwrap().push(format!("{} {name} {}", request.uri, decision.is_allowed()));
        });
    for (path, status) in [("/a", 200), ("/b", 200), ("/status/500", 500)] {
        let response = send(&layer, request(path)).await;
        assert_eq!((response.status().as_u16(), response.headers().len()), (status, 0));
    }
    assert_eq!(
        *events.lock().unwrap(),
        ["/a default true", "/b default false", "/status/500 default false"]
    );
    assert_eq!((logs.count("would refuse"), logs.count("INFO")), (2, 1));
    assert_eq!(limiter.usage(key::Global).await.unwrap().used(), 1);

    let keyless = SlidingWindowLayer::new(limiter, key::Header::new("x-api-key")).dry_run(true);
    assert_eq!(statuses(&keyless, &["/"]).await, [200]);
}

#[tokio::test]
async fn a_flood_logs_nothing_by_default_and_no_level_shows_key_text() {
    for (level, lines) in [(tracing::Level::INFO, 0), (tracing::Level::TRACE, 100)] {
        let logs = Logs::capture(level);
        let layer = SlidingWindowLayer::new(quota("1/min"), key::Header::new("x-api-key"));
        for _ in 0..100 {
            send(&layer, with_header(request("/"), "x-api-key", "s3cret")).await;
        }
        assert_eq!((logs.text().lines().count(), logs.count("s3cret")), (lines, 0));
    }
    assert_eq!(format!("{:?}", Key::from("s3cret")), "Key(..)");
}

#[tokio::test(start_paused = true)]
async fn a_ban_works_in_routes_and_plans_and_says_that_it_is_one() {
    let logins = quota("2/10s, ban 1h");
    let by_route = SlidingWindowLayer::new(quota("9/s"), key::Global).route("/", logins);
    let by_plan =
        SlidingWindowLayer::new(quota("9/s"), key::Global).quota_fn(move |_| Some(logins));
    for layer in [by_route, by_plan] {
        assert_eq!(statuses(&layer, &["/"; 3]).await, [200, 200, 429]);
        tokio::time::sleep(secs(600)).await;
        let refusal = send(&layer, request("/")).await;
        assert!(refusal.extensions().get::<tower_sliding_window::Decision>().unwrap().is_banned());
        assert_eq!(support::json(&refusal)["detail"], "Banned for now. Retry in 3000 s.");
        assert_eq!(support::json(&refusal)["violated-policies"].as_array().unwrap().len(), 1);
        assert!(header(&refusal, "ratelimit").ends_with(";r=0;t=3000"));
        tokio::time::sleep(secs(3_000)).await;
        assert_eq!(statuses(&layer, &["/"]).await, [200]);
    }
}

#[tokio::test(start_paused = true)]
async fn under_the_manuals_login_recipe_parallel_successes_start_no_ban() {
    let failures = layer("5/15m, ban 1h").refund_if(|response| response.status.is_success());
    let handler = service_fn(async |request: TestRequest| {
        tokio::time::sleep(support::millis(50)).await;
        support::answer(request).await
    });
    let service = layer("1 in flight").max_wait(secs(5)).layer(failures.layer(handler));
    let log_in = async |path| service.clone().oneshot(request(path)).await.unwrap().status();
    assert_eq!(join_all(["/"; 20].map(log_in)).await, [200; 20]);
    let guesses = join_all(["/status/401"; 7].map(log_in)).await;
    assert_eq!(guesses, [401, 401, 401, 401, 401, 429, 429]);
}
