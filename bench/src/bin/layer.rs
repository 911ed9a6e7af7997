//! A request through the layer, beside tower_governor. Building the request is part of the time.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use bench::{in_turns, table, wanted};
use futures_util::FutureExt;
use http::{Request, Response};
use tower::{Layer, Service, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_sliding_window::{Headers, Quota, SlidingWindowLayer, key};

const ROUND: Duration = Duration::from_millis(100);

fn hello(_: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    ready(Ok(Response::new(Body::empty())))
}

/// As axum does, this clones the service for every request.
fn timer<S, B>(service: S, status: u16) -> Box<dyn FnMut() -> f64>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone + 'static,
{
    let call = move || {
        let mut request = Request::new(Body::empty());
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([192, 0, 2, 1], 4000))));
        let mut service = service.clone();
        std::future::poll_fn(|cx| service.poll_ready(cx)).now_or_never().unwrap().unwrap();
        black_box(service.call(request).now_or_never().unwrap().unwrap()).status()
    };
    // Uses up the one request of a refusing quota.
    call();
    Box::new(move || {
        let (start, mut calls) = (Instant::now(), 0.0);
        while start.elapsed() < ROUND {
            assert!((0..1_000).all(|_| call() == status));
            calls += 1_000.0;
        }
        start.elapsed().as_nanos() as f64 / calls
    })
}

fn main() {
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
            let mut ours = timer(layer.layer(service_fn(hello)), status);
            let mut theirs = if style == Headers::None {
                timer(GovernorLayer::new(config.finish().unwrap()).layer(service_fn(hello)), status)
            } else {
                let layer = GovernorLayer::new(config.use_headers().finish().unwrap());
                timer(layer.layer(service_fn(hello)), status)
            };
            let [ours, theirs] = in_turns(15, [&mut ours, &mut theirs]);
            println!("| `{style:?}` | {work} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
        }
    }
}
