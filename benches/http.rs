//! axum on one thread under wrk on another, over loopback.

use std::net::SocketAddr;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::routing::get;
use benches::{Redis, Relay, SortedSet, in_turns, median, seconds, table, wanted};
use tokio::runtime::Runtime;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sliding_window::{Headers, Limiter, Quota, RedisStore, SlidingWindowLayer, key};

fn requests_per_second(address: SocketAddr, options: &[&str]) -> f64 {
    let wrk =
        Command::new("wrk").args(["-t1", &format!("http://{address}/")]).args(options).output();
    let report = String::from_utf8(wrk.expect("this benchmark needs `wrk`").stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let (_, rate) = report.split_once("Requests/sec:").unwrap();
    rate.split_whitespace().next().unwrap().parse().unwrap()
}

/// The first app is the one that the others are compared with.
fn compare<const N: usize>(
    runtime: &Runtime,
    apps: [(&str, Router); N],
    options: &[&str],
    rounds: usize,
) {
    let mut runs = apps.clone().map(|(_, app)| {
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        runtime.spawn(async { axum::serve(listener, service).await });
        move || requests_per_second(address, options)
    });
    let rates = in_turns(rounds, runs.each_mut().map(|run| run as &mut dyn FnMut() -> f64));

    table(&["axum with", "Requests a second", "Of no limiter"]);
    for ((name, _), rate) in apps.iter().zip(rates) {
        println!("| {name} | {rate:.0} | {:.1}% |", 100.0 * rate / rates[0]);
    }
}

fn hello() -> Router {
    Router::new().route("/", get("Hello!"))
}

fn in_memory(runtime: &Runtime) {
    let ours = || SlidingWindowLayer::new(Quota::per_second(10_000_000), key::ClientIp::new());
    let mut config = GovernorConfigBuilder::default();
    config.per_nanosecond(100).burst_size(10_000_000);
    let apps = [
        ("no layer", hello()),
        ("a layer that does nothing", hello().layer(tower::layer::util::Identity::new())),
        ("ours, `Headers::None`", hello().layer(ours().headers(Headers::None))),
        ("ours, default headers", hello().layer(ours())),
        ("tower_governor, no headers", hello().layer(GovernorLayer::new(config.finish().unwrap()))),
        (
            "tower_governor, headers",
            hello().layer(GovernorLayer::new(config.use_headers().finish().unwrap())),
        ),
    ];
    compare(runtime, apps, &["-c64", "-d1s"], 15);
}

/// The sorted set's middleware writes no headers, and ours writes its default ones.
fn on_redis(runtime: &Runtime, keys: &str) {
    let redis = Redis::start();
    let relay = Relay::before(redis.port);
    // Tokio's timer rounds this up to the next millisecond.
    relay.delay(Duration::from_micros(1));
    let mut connection = redis::Client::open(&*relay.url).unwrap().get_connection().unwrap();
    let pings = (0..201).map(|_| seconds(|| redis::cmd("PING").exec(&mut connection).unwrap()));
    println!("\n{keys} API keys, and a round trip of {:.2} ms:\n", 1e3 * median(pings.collect()));

    let ours = |name: &str, quota: &str, prefetch| {
        let store = RedisStore::open(&relay.url)
            .unwrap()
            .timeout(Duration::from_secs(10))
            .prefetch(prefetch);
        let limiter = Limiter::with_store(name, quota.parse().unwrap(), store);
        hello().layer(SlidingWindowLayer::new(limiter, key::Header::new("x-api-key")))
    };
    let peer = runtime.block_on(SortedSet::connect(&relay.url, Quota::per_minute(999_999_999)));
    let sorted_set = from_fn(move |request: Request, next: Next| {
        let mut peer = peer.clone();
        async move {
            assert!(peer.admits(request.headers()["x-api-key"].to_str().unwrap()).await);
            next.run(request).await
        }
    });
    let apps = [
        ("no limiter", hello()),
        ("the sorted-set script", hello().layer(sorted_set)),
        ("ours, exact", ours("exact", "999999999/min", Duration::ZERO)),
        ("ours, prefetched", ours("slots", "999999999/min @ 1s", Duration::from_millis(100))),
    ];
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/support/api_keys.lua");
    compare(runtime, apps, &["-c256", "-d2s", "-s", script, "--", keys], 7);
}

fn main() {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    if wanted("memory") {
        in_memory(&runtime);
    }
    for keys in ["1", "10000"].into_iter().filter(|_| wanted("Redis")) {
        on_redis(&runtime, keys);
    }
}
