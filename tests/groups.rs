//! A request is charged to all of its limits or to none, in one store or across several.

mod support;

use std::sync::{Arc, Mutex};

use axum::Extension;
use axum::routing::get;
use futures_util::FutureExt;
use support::*;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;
use tower_sliding_window::store::{LogId, Receipt, Reply, conformance};
use tower_sliding_window::{
    Decision, Decisions, Error, ErrorKind, Headers, Key, Limiter, MemoryStore, Quota,
    SlidingWindowLayer, Store, Usage, key,
};

/// Has only the methods that every store must have. Without a memory store, they all fail.
struct Basic(Option<MemoryStore>);

impl Basic {
    fn with<T>(&self, call: impl FnOnce(&MemoryStore) -> Reply<T>) -> Reply<T> {
        self.0
            .as_ref()
            .map_or(Reply::Ready(Err(Error::new(ErrorKind::StoreUnavailable, "away"))), call)
    }
}

impl Store for Basic {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        self.with(|store| store.check(log, quota, cost))
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        self.with(|store| store.refund(log, receipt, cost))
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        self.with(|store| store.usage(log, quota))
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        self.with(|store| store.reset(log))
    }
}

fn global(limiter: &Limiter) -> SlidingWindowLayer {
    SlidingWindowLayer::new(limiter.clone(), key::Global)
}

#[tokio::test]
async fn a_store_with_only_the_basic_methods_conforms() {
    conformance::run(|clock| Basic(Some(MemoryStore::new().clock(clock)))).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_at_its_own_limit_never_gets_its_colleagues_refused() {
    let (memory, slow) = (MemoryStore::new(), SlowStore::default());
    assert_eq!(
        colleagues_refused(&named("own", "1/s", &memory), &named("org", "1/s", &memory)).await,
        0
    );

    let org = named("org", "1/s", &slow);
    assert_eq!(colleagues_refused(&named("own", "1/s", &SlowStore::default()), &org).await, 0);
    assert_eq!(used(&org, "org").await, 35);
}

#[test]
fn no_order_of_keys_deadlocks_and_a_refusal_holds_no_room() {
    // Few shards, so that groups often meet.
    let store = MemoryStore::new().max_bytes(64 << 10);
    let (limiter, closed) = (named("a", "400/hour", &store), named("b", "0/s", &store));
    let race = |seed| {
        let (mut rng, mut keys) = (fastrand::Rng::with_seed(seed), [0, 1, 2, 3, 4, 5, 6, 7]);
        let admits = |round: &u32| {
            rng.shuffle(&mut keys);
            let asks = keys.map(|key: u64| limiter.ask(key)).into_iter();
            let asks = asks.chain((!round.is_multiple_of(20)).then(|| closed.ask(0)));
            Limiter::charge_all(asks).now_or_never().unwrap().unwrap().decision().is_allowed()
        };
        (0..2_000).filter(admits).count()
    };
    std::thread::scope(|scope| {
        let racers = [1, 2, 3, 4].map(|seed| scope.spawn(move || race(seed)));
        assert_eq!(racers.map(|racer| racer.join().unwrap()), [100; 4]);
    });
    assert_eq!(used(&limiter, 3).now_or_never(), Some(400));
}

#[test]
fn racing_groups_across_memory_stores_charge_all_their_limits_or_none() {
    let quotas = ["5000/hour", "9000/min, 90000/hour", "900000/hour @ 1s"];
    let limiters = quotas.map(|text| Limiter::new(quota(text)));
    let race = |first: usize| {
        let asks = || {
            (0..3).map(|at| (first + at) % 3).map(|at| limiters[at].ask(0).cost(1 + at as u64 / 2))
        };
        let charges = (0..3_000).map(|_| Limiter::charge_all(asks()).now_or_never().unwrap());
        charges.filter(|charge| charge.as_ref().unwrap().decision().is_allowed()).count() as u64
    };
    let admitted = std::thread::scope(|scope| {
        [0, 1, 2].map(|first| scope.spawn(move || race(first))).map(|racer| racer.join().unwrap())
    });
    assert_eq!(admitted.iter().sum::<u64>(), 5_000);
    let used = limiters.each_ref().map(|limiter| used(limiter, 0).now_or_never().unwrap());
    assert_eq!(used, [5_000, 5_000, 10_000]);
}

#[tokio::test(start_paused = true)]
async fn across_stores_a_cancelled_caller_leaves_nothing_charged() {
    for other in ["1/min", "0/min"] {
        let (near, far) =
            (Limiter::new(quota("1/min")), named("far", other, &SlowStore::default()));
        let group = Limiter::charge_all([near.ask(0), far.ask(0)]);
        assert!(timeout(millis(1), group).await.is_err());
        sleep(secs(1)).await;
        assert_eq!([used(&near, 0).await, used(&far, 0).await], [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn across_stores_the_wait_is_the_longest_even_when_one_limit_is_asked_first() {
    let limiters = ["1/10s", "1/60s", "9/s"].map(|text| named(text, text, &SlowStore::default()));
    let group = async || Limiter::charge_all(limiters.iter().map(|it| it.ask(0))).await.unwrap();
    let _ = group().await;
    for _ in 0..3 {
        let refused = group().await;
        let waits = refused.decisions().map(|(_, it)| it.retry_after().map(|wait| wait.as_secs()));
        assert_eq!(Vec::from_iter(waits), [Some(9), Some(59), None]);
        assert_eq!(refused.decision(), refused.decision_of("1/60s").unwrap());
    }
}

#[tokio::test]
async fn a_failing_store_leaves_nothing_charged_and_a_refusal_comes_before_it() {
    let (working, broken) =
        (Limiter::new(quota("1/min")), Limiter::with_store("b", quota("1/s"), Basic(None)));
    let group = || Limiter::charge_all([working.ask(0), broken.ask(0)]);
    assert_eq!(group().await.unwrap_err().kind(), ErrorKind::StoreUnavailable);
    assert!(working.check(0).await.unwrap().is_allowed());
    let refused = group().await.unwrap();
    assert_eq!((refused.decision().is_allowed(), refused.decision_of("b")), (false, None));
}

#[tokio::test]
async fn bad_groups_are_errors_that_charge_nothing() {
    let limiter = Limiter::new(quota("100/min"));
    let asks = |count| (0..count).map(|key: u64| limiter.ask(key));
    let plans =
        ["1/s, 2/min, 3/hour", "4/day, 5/week"].map(|plan| limiter.ask(0).quota(quota(plan)));
    for (error, cause) in [
        (Limiter::charge_all(asks(0)).await, "at least one"),
        (Limiter::charge_all(asks(33)).await, "at most 32"),
        (Limiter::charge_all(asks(u64::MAX)).await, "at most 32"),
        (Limiter::charge_all(plans).await, "four windows"),
    ] {
        let error = error.unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(cause), "{error}");
    }
    let huge =
        [limiter.ask(0).cost(u64::MAX), limiter.ask(0).cost(u64::MAX), limiter.ask(0).cost(2)];
    assert!(!Limiter::charge_all(huge).await.unwrap().decision().is_allowed());
    assert_eq!(used(&limiter, 0).await, 0);
    assert!(Limiter::charge_all(asks(32)).await.unwrap().decision().is_allowed());

    let joined =
        |count| (0..count).map(|_| global(&limiter)).reduce(SlidingWindowLayer::and).unwrap();
    assert_eq!(
        [statuses(&joined(33), &["/"]).await, statuses(&joined(32), &["/"]).await],
        [[500], [200]]
    );
    assert_eq!(used(&limiter, key::Global).await, 32);
}

#[tokio::test]
async fn one_log_under_two_plans_must_fit_both() {
    let limiter = Limiter::new(quota("100/min"));
    let group = || Limiter::charge_all([limiter.ask(0), limiter.ask(0).quota(quota("3/hour"))]);
    assert_eq!(group().await.unwrap().decision().remaining(), 1);
    assert_eq!(group().await.unwrap().decision().window(), secs(3_600));
    assert_eq!(used(&limiter, 0).await, 2);
}

#[tokio::test]
async fn joined_layers_need_no_refund_for_a_429_and_give_none_for_an_upstreams() {
    let (outer, inner) = (Limiter::new(quota("9/min")), Limiter::new(quota("2/min")));
    let layer = global(&outer).and(global(&inner));
    assert_eq!(statuses(&layer, &["/status/429", "/", "/", "/"]).await, [429, 200, 429, 429]);
    assert_eq!(used(&outer, key::Global).await, 2);
}

#[tokio::test]
async fn each_joined_layer_keeps_its_own_key_routes_and_hooks() {
    let (store, seen) = (MemoryStore::new(), Arc::new(Mutex::new(Vec::new())));
    let (all, users) = (named("all", "9/min", &store), named("users", "9/min", &store));
    let logins = SlidingWindowLayer::for_routes("auth", store, key::Global)
        .route("/login", quota("1/min"))
        .on_refusal(|_, response| response.map(|_| "too many logins"));
    let by_user = SlidingWindowLayer::new(users.clone(), key::Header::new("user"))
        .skip_if(|request| request.uri.path() == "/public")
        .cost_fn(|_| 2)
        .refund_if(|response| response.status == 401);
    let log = seen.clone();
    let layer = global(&all)
        .and(logins.and(by_user))
        .skip_if(|request| request.uri.path() == "/health")
        .on_decision(move |_, name, it| {
            log.lock().unwrap().push(format!("{name} {}", it.is_allowed()))
        });
    let as_user = async |path| send(&layer, with_header(request(path), "user", "7")).await;

    assert_eq!(statuses(&layer, &["/health", "/public", "/"]).await, [200, 200, 400]);
    assert_eq!(
        header(&as_user("/status/401").await, "ratelimit"),
        r#""all";r=7;t=60, "users";r=9;t=60"#
    );
    assert_eq!(as_user("/login").await.status(), 200);
    seen.lock().unwrap().clear();
    assert_eq!(as_user("/login").await.body(), "too many logins");
    assert_eq!(*seen.lock().unwrap(), ["all true", "auth /login false", "users true"]);
    assert_eq!([used(&all, key::Global).await, used(&users, "7").await], [3, 2]);

    let error = layer.clone().try_route("/a", quota("1/s")).unwrap_err();
    assert!(error.to_string().contains("before `and`"), "{error}");
    assert!(panic_message(|| layer.route("/a", quota("1/s"))).contains("before `and`"));
}

#[tokio::test]
async fn a_dry_run_in_a_group_stops_nothing_and_is_charged_only_with_the_others() {
    let store = MemoryStore::new();
    let [real, tight, roomy] = ["3/min", "1/min", "9/min"].map(|text| named(text, text, &store));
    let broken = Limiter::with_store("broken", quota("1/s"), Basic(None));
    let no_key = SlidingWindowLayer::new(quota("1/s"), key::Header::new("absent"));
    let trials = global(&tight).and(global(&roomy)).and(global(&broken)).and(no_key).dry_run(true);
    let layer = trials.and(global(&real));
    assert_eq!(statuses(&layer, &["/"; 4]).await, [200, 200, 200, 429]);
    assert_eq!(
        header(&send(&layer, request("/")).await, "ratelimit-policy"),
        r#""3/min";q=3;w=60"#
    );
    assert_eq!([used(&tight, key::Global).await, used(&roomy, key::Global).await], [1, 3]);
}

#[tokio::test]
async fn a_handler_reads_every_limits_decision() {
    let store = MemoryStore::new();
    let layer = SlidingWindowLayer::new(named("address", "9/min", &store), key::ClientIp::new())
        .and(global(&named("overall", "5/min", &store)));
    let handler =
        async |key: Extension<Key>, it: Extension<Decision>, all: Extension<Decisions>| {
            assert_eq!(key.0, Key::from(std::net::IpAddr::from([192, 0, 2, 1])));
            assert_eq!((all.get("overall"), all.get("absent")), (Some(it.0), None));
            format!("{:?}", Vec::from_iter(all.iter().map(|(name, it)| (name, it.remaining()))))
        };
    let app = axum::Router::new().route("/", get(handler)).layer(layer);
    let response = collect(app.oneshot(request("/")).await.unwrap()).await;
    assert_eq!(response.body(), r#"[("address", 8), ("overall", 4)]"#);
}

#[tokio::test(start_paused = true)]
async fn the_429_lists_every_limit_and_names_each_that_refused() {
    let layers = ["1/10s", "9/s, 1/hour", "4 in flight", "1/min"].map(quota);
    let layers = layers.map(|quota| SlidingWindowLayer::new(quota, key::Global));
    let layer = layers.into_iter().reduce(SlidingWindowLayer::and).unwrap();
    send(&layer, request("/")).await;
    let refusal = send(&layer, request("/")).await;
    assert_eq!(header(&refusal, "retry-after"), "3600");
    assert_eq!(
        refusal.headers()["ratelimit-policy"],
        r#""default";q=1;w=10, "default-2-1s";q=9;w=1, "default-2-1h";q=1;w=3600, "default-3";q=4;qu="concurrent-requests", "default-4";q=1;w=60"#,
    );
    assert_eq!(
        refusal.headers()["ratelimit"],
        r#""default";r=0;t=10, "default-2-1h";r=0;t=3600, "default-3";r=4, "default-4";r=0;t=60"#,
    );
    assert_eq!(
        json(&refusal)["violated-policies"],
        serde_json::json!(["default", "default-2-1h", "default-4"])
    );
    assert_eq!(refusal.extensions().get::<Decisions>().unwrap().iter().count(), 4);

    let tightest = send(&layer.headers(Headers::XRateLimit), request("/")).await;
    assert_eq!(header(&tightest, "x-ratelimit-reset"), "3600");
}

#[tokio::test(start_paused = true)]
async fn openais_headers_name_each_limit() {
    let store = MemoryStore::new();
    let tokens = global(&named("tokens", "1000/6m", &store))
        .cost_fn(|request| request.uri.path()[1..].parse().unwrap());
    let layer = global(&named("requests", "2/1500ms", &store))
        .and(tokens)
        .and(global(&named("Org /v1/{id}", "9/2h", &store)))
        .headers(Headers::OpenAi);
    let fields = |response: &http::Response<String>, name: &str| {
        ["limit", "remaining", "reset"]
            .map(|it| header(response, &format!("x-ratelimit-{it}-{name}")))
    };
    let advice = |response: &http::Response<String>| {
        ["retry-after", "retry-after-ms", "x-should-retry"].map(|name| header(response, name))
    };
    let first = send(&layer, request("/900")).await;
    assert_eq!(fields(&first, "requests"), ["2", "1", "1.5s"]);
    assert_eq!(fields(&first, "tokens"), ["1000", "100", "6m0s"]);
    assert_eq!(fields(&first, "org-v1-id"), ["9", "8", "2h0m0s"]);
    assert_eq!(advice(&first), [""; 3]);

    sleep(millis(1_480)).await;
    let refused = send(&layer, request("/200")).await;
    assert_eq!(fields(&refused, "requests"), ["2", "1", "20ms"]);
    assert_eq!(fields(&refused, "tokens"), ["1000", "100", "5m58.52s"]);
    assert_eq!(advice(&refused), ["359", "358520", "false"]);

    let too_large = send(&layer, request("/1001")).await;
    assert_eq!(fields(&too_large, "tokens"), ["1000", "100", ""]);
    assert_eq!(advice(&too_large), ["", "", "false"]);
}

#[tokio::test(start_paused = true)]
async fn openais_clients_find_an_error_member_and_retry_only_within_a_minute() {
    let layer = global(&named("requests", "1/hour", &MemoryStore::new())).headers(Headers::OpenAi);
    send(&layer, request("/")).await;
    for (pause, seconds, advice) in [(0, 3_600, "false"), (3_539, 61, "false"), (1, 60, "")] {
        sleep(secs(pause)).await;
        let refused = send(&layer, request("/")).await;
        let error = serde_json::json!({
            "message": format!("Rate limit exceeded. Retry in {seconds} s."),
            "type": "rate_limit_error",
            "code": "rate_limit_exceeded",
        });
        assert_eq!(json(&refused)["error"], error);
        assert_eq!(json(&refused)["violated-policies"][0], "requests");
        assert_eq!(header(&refused, "x-should-retry"), advice);
    }

    let keyless = SlidingWindowLayer::new(quota("1/s"), key::Header::new("x-key"));
    assert!(json(&send(&keyless, request("/")).await).get("error").is_none());
    let error = &json(&send(&keyless.headers(Headers::OpenAi), request("/")).await)["error"];
    assert_eq!(error["message"], "the `x-key` header is missing");
    assert_eq!(error["type"], "invalid_request_error");
}

#[tokio::test]
async fn what_a_custom_store_cannot_enforce_is_a_500_that_is_logged() {
    let logs = Logs::capture(tracing::Level::ERROR);
    let layer = || global(&named("custom", "9/min", &SlowStore::default()));
    for (layer, cause) in [
        (layer().estimate_fn(|_| 1), "cannot settle estimates"),
        (layer().route("/", quota("1 in flight")), "cannot hold slots in flight"),
        (layer().quota_fn(|_| Some(quota("1/s, ban 1h"))), "cannot hold bans"),
    ] {
        assert_eq!((statuses(&layer, &["/"]).await, logs.count(cause)), (vec![500], 1));
    }
    let banning = named("custom", "1/s, ban 1h", &SlowStore::default());
    assert_eq!(banning.check(0).await.unwrap_err().kind(), ErrorKind::Config);
}
