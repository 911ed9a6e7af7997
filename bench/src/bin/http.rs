//! axum on one thread under wrk on another, over loopback.

use std::net::SocketAddr;
use std::process::Command;

use axum::Router;
use axum::routing::get;
use bench::{in_turns, table};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sliding_window::{Headers, Quota, SlidingWindowLayer, key};

fn requests_per_second(address: SocketAddr) -> f64 {
    let url = format!("http://{address}/");
    let wrk = Command::new("wrk").args(["-t1", "-c64", "-d1s", &url]).output();
    let report = String::from_utf8(wrk.expect("this benchmark needs `wrk`").stdout).unwrap();
    assert!(!report.contains("Non-2xx") && !report.contains("errors"), "{report}");
    let (_, rate) = report.split_once("Requests/sec:").unwrap();
    rate.split_whitespace().next().unwrap().parse().unwrap()
}

fn main() {
    let hello = || Router::new().route("/", get("Hello!"));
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

    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let mut runs = apps.clone().map(|(_, app)| {
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let address = listener.local_addr().unwrap();
        let service = app.into_make_service_with_connect_info::<SocketAddr>();
        runtime.spawn(async { axum::serve(listener, service).await });
        move || requests_per_second(address)
    });
    let rates = in_turns(15, runs.each_mut().map(|run| run as &mut dyn FnMut() -> f64));

    table(&["axum with", "Requests a second", "Of no layer"]);
    for ((name, _), rate) in apps.iter().zip(rates) {
        println!("| {name} | {rate:.0} | {:.1}% |", 100.0 * rate / rates[0]);
    }
}
