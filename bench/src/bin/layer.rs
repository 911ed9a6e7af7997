//! A request through the layer, beside tower_governor. Building the request is part of the time.

use bench::{hello, in_turns, request_timer, table, wanted};
use tower::{Layer, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sliding_window::{Headers, Quota, SlidingWindowLayer, key};

fn main() {
    let root = || vec![http::Uri::default()];
    table(&["Headers", "Work", "Ours, ns", "tower_governor, ns", "Ratio"]);
    for style in [Headers::None, Headers::Draft11, Headers::XRateLimit] {
        for (work, status) in [("admitting", 200), ("refusing", 429)] {
            if !wanted(&format!("{style:?}/{work}")) {
                continue;
            }
            let mut config = GovernorConfigBuilder::default();
            let quota = if status == 200 {
                config.per_nanosecond(1).burst_size(1_000_000);
                "1000000/10ms".parse().unwrap()
            } else {
                config.per_second(3_600).burst_size(1);
                Quota::per_hour(1)
            };
            let layer = SlidingWindowLayer::new(quota, key::ClientIp::new()).headers(style);
            let mut ours = request_timer(layer.layer(service_fn(hello)), root(), status);
            let mut theirs = if style == Headers::None {
                request_timer(
                    GovernorLayer::new(config.finish().unwrap()).layer(service_fn(hello)),
                    root(),
                    status,
                )
            } else {
                let layer = GovernorLayer::new(config.use_headers().finish().unwrap());
                request_timer(layer.layer(service_fn(hello)), root(), status)
            };
            let [ours, theirs] = in_turns(151, [&mut ours, &mut theirs]);
            println!("| `{style:?}` | {work} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
        }
    }
}
