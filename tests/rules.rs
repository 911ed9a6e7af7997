//! Limits from a file act as limits in code do, and change while they run.
#![cfg(feature = "serde")]

mod support;

use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use bytes::Bytes;
use futures_util::FutureExt;
use http::Response;
use http_body_util::Full;
use support::{
    Logs, SlowStore, TestRequest, answer, collect, header, json, millis, panic_message, quota,
    request, secs, send, statuses, used, with_header,
};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{
    Decisions, Headers, Key, MemoryStore, Meter, Plan, Rules, SlidingWindowLayer, key,
};

/// Rules with a limit for each line of fields.
fn rules(limits: &str) -> Rules {
    let tables: Vec<_> = limits.lines().map(|fields| format!("{{ {fields} }}")).collect();
    toml::from_str(&format!("limit = [{}]", tables.join(", "))).unwrap()
}

fn layer(limits: &str) -> SlidingWindowLayer {
    SlidingWindowLayer::from_rules(&rules(limits), MemoryStore::new()).unwrap()
}

fn api(quota: &str) -> String {
    format!("name = 'api', key = 'global', quota = '{quota}'")
}

async fn used_of(layer: &SlidingWindowLayer, name: &str, key: impl Into<Key>) -> u64 {
    used(&layer.limiter(name).unwrap(), key).await
}

#[tokio::test(start_paused = true)]
async fn the_examples_file_does_what_its_comments_say() {
    let rules: Rules = toml::from_str(include_str!("../examples/limits.toml")).unwrap();
    let rules = rules.with_key("Account", key::from_fn(|_| Some(7)));
    let layer = SlidingWindowLayer::from_rules(&rules, MemoryStore::new()).unwrap();
    let client = IpAddr::from([192, 0, 2, 1]);

    statuses(&layer, &["/health", "/health", "/%68ealth", "POST /login", "POST /login/"]).await;
    assert_eq!(used_of(&layer, "address", client).await, 3);
    assert_eq!(used_of(&layer, "login", client).await, 0);

    assert_eq!(statuses(&layer, &["/v1/%65xport/", "/v1/a"]).await, [200, 429]);
    assert_eq!(used_of(&layer, "address", client).await, 4);
    for (plan, status) in [("free", 429), (" PRO", 200)] {
        let mut request = request("/v1/export");
        request.extensions_mut().insert(Plan::new(plan));
        assert_eq!(send(&layer, request).await.status(), status);
    }

    tokio::time::advance(secs(1)).await;
    assert_eq!(statuses(&layer, &["/v1/projects/a/b"; 5]).await, [200; 5]);
    assert_eq!(used_of(&layer, "projects", (7, "a")).await, 3);

    let mut proxied = with_header(request("/"), "x-forwarded-for", "203.0.113.7");
    proxied.extensions_mut().insert(std::net::SocketAddr::from(([127, 0, 0, 1], 1)));
    send(&layer, proxied).await;
    assert_eq!(used_of(&layer, "address", IpAddr::from([203, 0, 113, 7])).await, 1);
}

#[tokio::test]
async fn every_limit_that_matches_applies_once_in_the_files_order() {
    let layer = layer(
        "name = 'a', key = 'ip', quota = '1/min', routes = ['/u/{id}', '/u/{*rest}', 'GET /u/me']
         name = 'b', key = 'ip', quota = '9/min'
         name = 'c', key = 'ip', quota = '1/min', routes = '/{*all}'
         name = 'd', key = 'ip', quota = '0/min', routes = 'POST /u/me'",
    );
    let policies = r#""a";q=1;w=60, "b";q=9;w=60, "c";q=1;w=60"#;
    assert_eq!(header(&send(&layer, request("/u/me")).await, "ratelimit-policy"), policies);
    let refusal = send(&layer, request("/u/%6De/")).await;
    assert_eq!(json(&refusal)["violated-policies"], serde_json::json!(["a", "c"]));
    assert_eq!(header(&refusal, "ratelimit-policy"), policies);
    assert_eq!(used_of(&layer, "b", IpAddr::from([192, 0, 2, 1])).await, 1);
}

#[tokio::test]
async fn each_kind_of_key_is_the_one_that_code_makes() {
    let keys: [(&str, Key); 7] = [
        ("'global'", key::Global.into()),
        ("'header:X-Id'", "h".into()),
        ("'query:id'", "q q".into()),
        ("'cookie:id'", "c".into()),
        ("'path:id'", "p".into()),
        ("['ip', 'path:id', 'cookie:id']", (IpAddr::from([192, 0, 2, 1]), "p", "c").into()),
        ("['cookie:id', 'header:x-id', 'path:id', 'cookie:id']", ("c", "h", ("p", "c")).into()),
    ];
    for (text, key) in keys {
        let layer = layer(&format!(
            "name = 'a', key = {text}, quota = '9/min', routes = ['/x/{{id}}', '/{{id}}']"
        ));
        send(
            &layer,
            with_header(with_header(request("//%70/?id=q+q"), "x-id", "h"), "cookie", "id=c"),
        )
        .await;
        assert_eq!(used_of(&layer, "a", key).await, 1, "{text}");
    }
}

#[tokio::test]
async fn the_key_route_tells_routes_apart_with_or_without_a_router() {
    let own =
        layer("name = 'a', key = 'route', quota = '1/min', routes = ['/e/pdf', '/e/{format}']");
    assert_eq!(statuses(&own, &["/e/pdf", "/e/%70df", "/e/a", "/e/b"]).await, [200, 429, 200, 429]);

    let apart = layer("name = 'a', key = 'route', quota = '1/min', routes = ['/s/{q}', '/z']");
    assert_eq!(statuses(&apart, &["/s/a", "/s/a%2F..%2F..%2Fz", "/z"]).await, [200, 429, 200]);
    apart
        .reload(&rules("name = 'a', key = 'route', quota = '1/min', routes = '/s/{word}'"))
        .unwrap();
    assert_eq!(statuses(&apart, &["/s/b"]).await, [429]);

    #[cfg(feature = "axum")]
    for routes in ["", ", routes = '/{*all}'"] {
        let ok = || axum::routing::get("");
        let limits = layer(&format!("name = 'a', key = 'route', quota = '1/min'{routes}"));
        let app = axum::Router::new().route("/a/{id}", ok()).route("/b", ok()).layer(limits);
        for (path, status) in [("/a/1", 200), ("/a/2", 429), ("/b", 200)] {
            assert_eq!(app.clone().oneshot(request(path)).await.unwrap().status(), status);
        }
    }
}

#[tokio::test]
async fn only_the_listed_statuses_are_refunded_and_a_flat_cost_counts_for_all() {
    let layer = layer(&(api("99/min") + ", cost = 2, refund = ['5xx', 404]"));
    statuses(&layer, &["/status/404", "/status/500", "/status/599", "/status/401", "/"]).await;
    assert_eq!(used_of(&layer, "api", key::Global).await, 4);
}

#[tokio::test]
async fn a_path_key_is_cut_at_an_encoded_slash_only_where_the_route_goes_on() {
    let cases: [(&str, &[&str], &[u16]); 3] = [
        ("/p/{id}", &["/p/a%2Fb", "/p/a%2Fc", "/p/%61%2fb"], &[200, 200, 429]),
        ("/p/{id}/{*rest}", &["/p/a/b/c", "/p/a%2Fb/c"], &[200, 429]),
        ("/{*id}", &["/", "/index.html", "/a/b", "/a/./b", "/a/c"], &[200, 429, 200, 429, 200]),
    ];
    for (route, paths, expected) in cases {
        let layer =
            layer(&format!("name = 'a', key = 'path:id', quota = '1/min', routes = '{route}'"));
        assert_eq!(statuses(&layer, paths).await, expected, "{route}");
    }
}

#[tokio::test]
async fn a_key_is_found_once_for_each_route_that_a_path_reaches_and_not_for_each_reading() {
    let looks = std::sync::Arc::new(std::sync::atomic::AtomicU32::new(0));
    let counter = looks.clone();
    let fields =
        "name = 'a', routes = ['/a/{*p}', '/{x}/{*p}'], key = ['route', 'own'], quota = '1/min'";
    let counting = key::from_fn(move |_| (counter.fetch_add(1, SeqCst) < 99).then_some(1));
    let rules = rules(fields).with_key("own", counting);
    let layer = SlidingWindowLayer::from_rules(&rules, MemoryStore::new()).unwrap();
    assert_eq!(statuses(&layer, &["/%61/./b%2Fc/./d%2Fe/./f"]).await, [200]);
    assert_eq!(looks.load(SeqCst), 2);
    assert_eq!(statuses(&layer, &["/a/b", "/x/b"]).await, [429, 429]);
}

#[tokio::test]
async fn a_reading_with_another_value_does_not_choose_a_paths_key() {
    for key in ["'path:p'", "['route', 'path:p']"] {
        let layer =
            layer(&format!("name = 'a', routes = '/f/{{p}}/{{*r}}', key = {key}, quota = '1/min'"));
        let paths = ["/f/acme/a", "/%66/acme/a", "/x/../f/acme/a", "/%66/decoy/..%2Facme%2Fa"];
        assert_eq!(statuses(&layer, &paths).await, [200, 429, 429, 400], "{key}");
    }
    let by_path = key::from_fn(|request| Some(Key::from(request.uri.path())));
    let rules = rules("name = 'a', routes = '/f/{*r}', key = 'own', quota = '1/min'");
    let layer = SlidingWindowLayer::from_rules(&rules.with_key("own", by_path), MemoryStore::new());
    assert_eq!(statuses(&layer.unwrap(), &["/f/a", "/%66/decoy/..%2Fa"]).await, [200, 429]);
}

#[tokio::test]
async fn costs_and_exceptions_can_name_a_path_with_a_last_slash() {
    let logs = Logs::capture(tracing::Level::WARN);
    let layer = layer(&(api("9/min") + ", except = '/a/', cost = { '/b/' = 0, '/c/' = 10 }"));
    assert_eq!(logs.count("limit \"api\", field `cost`: 10 is above every quota"), 1);
    assert_eq!(statuses(&layer, &["/a/", "/b/", "/c/", "/c"]).await, [200, 200, 429, 429]);
    assert_eq!(used_of(&layer, "api", key::Global).await, 0);
}

#[tokio::test]
async fn the_program_can_start_a_dry_run_but_not_end_one() {
    assert_eq!(statuses(&layer(&api("0/s")).dry_run(true), &["/"]).await, [200]);
    let trial = layer(&(api("0/s") + ", dry_run = true"));
    assert_eq!(statuses(&trial.dry_run(false), &["/"]).await, [200]);
}

#[tokio::test]
async fn rules_that_enforce_nothing_pass_a_path_too_long_to_clean() {
    let path = "/%61".repeat(5_000);
    for (limits, status) in
        [("".into(), 200), (api("9/s") + ", dry_run = true", 200), (api("9/s"), 400)]
    {
        assert_eq!(statuses(&layer(&limits), &[&path]).await, [status], "{limits}");
    }
}

#[tokio::test]
async fn a_reload_reaches_every_clone_and_keeps_history_by_name() {
    let first = layer(&api("2/min"));
    let styled = first.clone().headers(Headers::XRateLimit);
    let joined = SlidingWindowLayer::new(quota("99/min"), key::Global).and(first.clone());
    let service = styled.layer(service_fn(answer));
    assert_eq!(statuses(&first, &["/"; 3]).await, [200, 200, 429]);

    let other = "name = 'other', key = 'ip', quota = '9/min'";
    joined.reload(&rules(&format!("{other}\n{}, routes = '/{{*all}}'", api("3/min")))).unwrap();
    drop(styled);
    let response = service.clone().oneshot(request("/a")).await.unwrap();
    assert_eq!(
        ["x-ratelimit-limit", "x-ratelimit-remaining"].map(|it| header(&response, it)),
        ["3", "0"]
    );
    assert_eq!(statuses(&joined, &["/a"]).await, [429]);

    first.reload(&rules("")).unwrap();
    assert_eq!(statuses(&first, &["/a"]).await, [200]);
    assert!(first.limiter("api").is_none());
    first.reload(&rules(&api("3/min"))).unwrap();
    assert_eq!(service.oneshot(request("/")).await.unwrap().status(), 429);
    first.reload(&rules(&api("3/min").replace("api", "renamed"))).unwrap();
    assert_eq!(statuses(&first, &["/"]).await, [200]);
}

#[tokio::test]
async fn a_ban_outlasts_a_reload() {
    let layer = layer(&api("1/min, ban 1h"));
    statuses(&layer, &["/"; 2]).await;
    layer.reload(&rules(&api("99/min"))).unwrap();
    assert_eq!(statuses(&layer, &["/"]).await, [429]);
    layer.limiter("api").unwrap().reset(key::Global).await.unwrap();
    assert_eq!(statuses(&layer, &["/"]).await, [200]);
}

#[tokio::test]
async fn a_bad_reload_changes_nothing() {
    let (layer, logs) = (layer(&api("1/min")), Logs::capture(tracing::Level::WARN));
    let bad = rules(&(api("9/min") + "\nname = 'b', key = 'user', quota = '1/s'"));
    assert!(
        layer
            .reload(&bad.with_key("team", key::Global))
            .unwrap_err()
            .to_string()
            .contains("\"user\"")
    );
    assert_eq!(logs.count("keeping the rules as they were: limit \"b\""), 1);
    assert_eq!(statuses(&layer, &["/"; 2]).await, [200, 429]);
    assert!(layer.reload(&rules("name = 'b', key = 'team', quota = '1/s'")).is_err());

    let in_code = SlidingWindowLayer::new(quota("1/s"), key::Global);
    let misuses = [
        (in_code.reload(&rules("")), "made by `from_rules`"),
        (layer.clone().and(self::layer("")).reload(&rules("")), "two sets of rules"),
        (layer.try_route("/a", quota("1/s")).map(drop), "or to the rules"),
    ];
    for (result, words) in misuses {
        assert!(result.unwrap_err().to_string().contains(words), "{words}");
    }
    for name in ["IP", "header", "a:b", ""] {
        assert!(
            panic_message(|| rules("").with_key(name, key::Global)).contains("cannot name a key")
        );
    }
}

#[test]
fn no_request_sees_half_of_a_reload() {
    let version = |number: u64| {
        let limit = |name| format!("name = '{name}', key = 'global', quota = '{number}000000/s'");
        rules(&[limit("a"), limit("b"), limit("c")].join("\n"))
    };
    let layer = SlidingWindowLayer::from_rules(&version(1), MemoryStore::new()).unwrap();
    let (service, is_done) = (layer.layer(service_fn(answer)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let versions = [version(1), version(2)];
            let reloads = versions.iter().cycle().take_while(|_| !is_done.load(SeqCst));
            reloads.for_each(|rules| layer.reload(rules).unwrap());
        });
        let (mut changes, mut last, mut is_torn) = (0, 0, false);
        while changes < 100 && !is_torn {
            let response = service.clone().oneshot(request("/")).now_or_never().unwrap().unwrap();
            let of_first = header(&response, "ratelimit-policy").matches("q=1").count();
            is_torn = of_first % 3 != 0;
            changes += usize::from(std::mem::replace(&mut last, of_first) != of_first);
        }
        is_done.store(true, SeqCst);
        assert!(!is_torn);
    });
}

#[tokio::test(start_paused = true)]
async fn a_request_in_flight_finishes_under_the_rules_that_admitted_it() {
    let limits = "name = 'tokens', key = 'user', quota = '1000/min'
                  name = 'streams', key = 'user', quota = '1 in flight'
                  name = 'calls', key = 'user', quota = '9/min', refund = 200";
    let first = rules(limits).with_key("user", key::Global).with_estimate("tokens", |_| 100);
    let layer = SlidingWindowLayer::from_rules(&first, SlowStore::with_all_abilities()).unwrap();
    let limiters = ["tokens", "streams", "calls"].map(|name| layer.limiter(name).unwrap());
    let service = layer.layer(service_fn(async |request: TestRequest| {
        assert!(request.extensions().get::<Decisions>().is_some());
        request.extensions().get::<Meter>().unwrap().set(250);
        tokio::time::sleep(secs(2)).await;
        Ok::<_, Infallible>(Response::new(Full::<Bytes>::from("done")))
    }));
    let call = || service.clone().oneshot(request("/")).then(async |it| collect(it.unwrap()).await);

    let in_flight = tokio::spawn(call());
    tokio::time::sleep(secs(1)).await;
    layer.reload(&rules(&limits.replace("1000/min", "2000/min"))).unwrap();
    assert_eq!(json(&call().await)["violated-policies"][0], "streams");
    layer.reload(&rules("")).unwrap();

    assert!(
        header(&in_flight.await.unwrap(), "ratelimit-policy").starts_with("\"tokens\";q=1000;")
    );
    assert_eq!(call().await.status(), 200);
    for (limiter, units) in limiters.iter().zip([250, 0, 0]) {
        assert_eq!(used(limiter, key::Global).await, units, "{}", limiter.name());
    }
}

#[tokio::test(start_paused = true)]
async fn held_requests_keep_their_places_through_a_reload() {
    let layer = layer(&api("1/s")).max_wait(secs(9));
    let start = tokio::time::Instant::now();
    let arrive = || {
        let response = layer.layer(service_fn(answer)).oneshot(request("/"));
        tokio::spawn(
            response.map(move |response| (response.unwrap().status().as_u16(), start.elapsed())),
        )
    };
    let mut requests = vec![arrive(), arrive(), arrive()];
    tokio::time::sleep(millis(500)).await;
    layer.reload(&rules(&api("1/s, 99/min"))).unwrap();
    requests.push(arrive());
    for (request, second) in requests.into_iter().zip(0..) {
        assert_eq!(request.await.unwrap(), (200, secs(second)));
    }
}

#[tokio::test]
async fn a_plans_limiter_sees_the_limits_history_and_follows_reloads() {
    let rules = |pro| {
        let limit =
            format!(r#"name = "api", key = "global", quota = "5/hour", plans.pro = "{pro}""#);
        toml::from_str(&format!("limit = [{{ {limit} }}]")).unwrap()
    };
    let layer = SlidingWindowLayer::from_rules(&rules("90/hour"), MemoryStore::new()).unwrap();
    statuses(&layer, &["/"]).await;
    let remaining = async |plan| {
        let limiter = layer.limiter_for(" api", &Plan::new(plan)).unwrap();
        limiter.usage(key::Global).await.unwrap().remaining()
    };
    assert_eq!((remaining("Pro").await, remaining("unlisted").await), (89, 4));
    layer.reload(&rules("50/hour")).unwrap();
    assert_eq!(remaining("pro").await, 49);
    assert!(layer.limiter_for("other", &Plan::new("pro")).is_none());
}
