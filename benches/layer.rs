//! A request through the layer, beside tower_governor. Building the request is part of the time.

use benches::{hello, in_turns, request_timer, table, wanted};
use tower::{Layer, ServiceBuilder, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sliding_window::{Headers, Limiter, MemoryStore, Quota, SlidingWindowLayer, key};

type Timer = Box<dyn FnMut() -> f64>;

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Admitting,
    Refusing,
    /// Each has the store that `SlidingWindowLayer::new` gives a quota.
    ThreeLimits,
    ThreeInOneStore,
}

fn root() -> Vec<http::Uri> {
    vec![http::Uri::default()]
}

fn ours(work: Work, style: Headers, status: u16) -> Timer {
    let quota = if status == 200 { "1000000/10ms".parse().unwrap() } else { Quota::per_hour(1) };
    let shared = MemoryStore::new();
    let named = |name| {
        let store = if work == Work::ThreeInOneStore { shared.clone() } else { MemoryStore::new() };
        SlidingWindowLayer::new(Limiter::with_store(name, quota, store), key::ClientIp::new())
    };
    let layer = match work {
        Work::Admitting | Work::Refusing => SlidingWindowLayer::new(quota, key::ClientIp::new()),
        _ => named("address").and(named("user")).and(named("tenant")),
    };
    request_timer(layer.headers(style).layer(service_fn(hello)), root(), status)
}

fn theirs(work: Work, style: Headers, status: u16) -> Timer {
    let mut config = GovernorConfigBuilder::default();
    if status == 200 {
        config.per_nanosecond(1).burst_size(1_000_000);
    } else {
        config.per_second(3_600).burst_size(1);
    }
    // The two kinds of configuration have different types.
    macro_rules! timer {
        ($config:expr) => {{
            let mut layer = || GovernorLayer::new($config.finish().unwrap());
            let one = ServiceBuilder::new().layer(layer());
            match work {
                Work::Admitting | Work::Refusing => {
                    request_timer(one.service_fn(hello), root(), status)
                }
                _ => request_timer(
                    one.layer(layer()).layer(layer()).service_fn(hello),
                    root(),
                    status,
                ),
            }
        }};
    }
    if style == Headers::None { timer!(config) } else { timer!(config.use_headers()) }
}

fn main() {
    table(&["Work", "Headers", "Ours, ns", "tower_governor, ns", "Ratio"]);
    for (name, work) in [
        ("admitting", Work::Admitting),
        ("refusing", Work::Refusing),
        ("three limits", Work::ThreeLimits),
        ("three limits in one store", Work::ThreeInOneStore),
    ] {
        for style in [Headers::None, Headers::Draft11, Headers::XRateLimit] {
            if wanted(&format!("{name}/{style:?}")) {
                let status = if work == Work::Refusing { 429 } else { 200 };
                let [mut a, mut b] = [ours, theirs].map(|timer| timer(work, style, status));
                let [a, b] = in_turns(151, [&mut a, &mut b]);
                println!("| {name} | `{style:?}` | {a:.0} | {b:.0} | {:.2} |", a / b);
            }
        }
    }
}
