//! The layer settles estimates and frees slots when a response is over, however it ends.

mod support;

use std::convert::Infallible;
use std::io;

use axum::body::Body;
use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use support::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{
    ErrorKind, Limiter, MemoryStore, Meter, SlidingWindowLayer, Store, key,
};

/// A request reserves 100 tokens and takes a slot.
struct Gateway {
    tokens: Limiter,
    streams: Limiter,
    layer: SlidingWindowLayer,
}

impl Gateway {
    fn on(store: impl Store + Clone) -> Self {
        let (tokens, streams) =
            (named("tokens", "1000/min", &store), named("streams", "4 in flight", &store));
        let layer = SlidingWindowLayer::new(tokens.clone(), key::Global)
            .estimate_fn(|_| 100)
            .and(SlidingWindowLayer::new(streams.clone(), key::Global));
        Self { tokens, streams, layer }
    }

    fn new() -> Self {
        Self::on(MemoryStore::new())
    }

    async fn used(&self) -> (u64, u64) {
        (used(&self.tokens, key::Global).await, used(&self.streams, key::Global).await)
    }

    async fn call<B>(
        &self,
        handler: impl AsyncFn(Meter) -> io::Result<B> + Copy,
    ) -> io::Result<Response<tower_sliding_window::ResponseBody<B>>> {
        let service = service_fn(move |request: TestRequest| async move {
            handler(request.extensions().get::<Meter>().unwrap().clone()).await.map(Response::new)
        });
        self.layer.layer(service).oneshot(request("/")).await
    }
}

/// Each frame of data counts 10 tokens. After three comes `end`, and then nothing more.
fn frames(
    meter: Meter,
    end: Option<io::Result<Frame<Bytes>>>,
) -> impl http_body::Body<Data = Bytes, Error = io::Error> + Unpin {
    let data = stream::iter(1..=3).map(move |count| {
        meter.set(10 * count);
        Ok(Frame::data(Bytes::from("word")))
    });
    StreamBody::new(data.chain(stream::iter(end)))
}

/// Reports when it is dropped, as a guard in a handler or a stream would.
struct LastWord(Meter);

impl Drop for LastWord {
    fn drop(&mut self) {
        self.0.set(42);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_uses_more_than_it_reserved_makes_the_next_wait_for_the_debt() {
    let gateway = Gateway::new();
    let call = async || {
        let chat = async |meter: Meter| {
            sleep(secs(10)).await;
            meter.set(1_500);
            Ok(Body::from("reply"))
        };
        collect(gateway.call(chat).await.unwrap()).await
    };
    assert_eq!(call().await.status(), 200);
    assert_eq!(header(&call().await, "retry-after"), "60");
    sleep(secs(60)).await;
    assert_eq!(call().await.status(), 200);
}

#[tokio::test]
async fn a_body_settles_at_its_end_its_trailers_or_its_error_before_it_is_dropped() {
    let ends: [fn() -> _; 3] = [
        || None,
        || Some(Ok(Frame::trailers(HeaderMap::new()))),
        || Some(Err(io::Error::other("the upstream broke off"))),
    ];
    for end in ends {
        let gateway = Gateway::new();
        let mut response = gateway.call(async |meter| Ok(frames(meter, end()))).await.unwrap();
        for _ in 0..3 {
            assert!(response.frame().await.unwrap().unwrap().is_data());
            assert_eq!(gateway.used().await, (100, 1));
        }
        assert_eq!(format!("{:?}", response.frame().await), format!("{:?}", end()));
        assert_eq!(gateway.used().await, (30, 0));
        assert!(response.frame().await.is_none());
        drop(response);
        assert_eq!(gateway.used().await, (30, 0), "once");
    }
}

#[tokio::test]
async fn a_dropped_body_settles_with_the_last_value_or_else_leaves_the_estimate() {
    for (frames_read, tokens) in [(0, 100), (2, 20)] {
        let gateway = Gateway::new();
        let mut response = gateway.call(async |meter| Ok(frames(meter, None))).await.unwrap();
        for _ in 0..frames_read {
            response.frame().await;
        }
        drop(response);
        assert_eq!(gateway.used().await, (tokens, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_fails_panics_or_is_dropped_has_the_last_word() {
    for ending in ["error", "panic", "dropped", "body"] {
        let gateway = Gateway::new();
        let handler = async |meter| {
            let guard = LastWord(meter);
            match ending {
                "error" => return Err(io::Error::other("failed")),
                "panic" => std::panic::resume_unwind(Box::new(())),
                "dropped" => sleep(secs(2)).await,
                _ => {}
            }
            Ok(StreamBody::new(stream::empty().inspect(move |_| _ = &guard)))
        };
        let call = std::panic::AssertUnwindSafe(gateway.call(handler)).catch_unwind();
        if let Ok(Ok(Ok(mut response))) = timeout(secs(1), call).await {
            let end: Option<Result<Frame<Bytes>, Infallible>> = response.frame().await;
            assert!(end.is_none());
        }
        assert_eq!(gateway.used().await, (42, 0), "{ending}");
    }
}

#[tokio::test]
async fn a_meter_keeps_its_last_value_takes_any_and_warns_of_a_late_one() {
    let (gateway, logs) = (Gateway::new(), Logs::capture(tracing::Level::WARN));
    let handler = async |meter: Meter| {
        [5, u64::MAX, 0].into_iter().for_each(|cost| meter.set(cost));
        Ok(meter)
    };
    drop(gateway.call(handler).await);
    assert_eq!(gateway.used().await, (0, 0));

    let meter = Meter::default();
    let mut with_own_meter = request("/");
    with_own_meter.extensions_mut().insert(meter.clone());
    send(&gateway.layer, with_own_meter).await;
    meter.set(7);
    assert_eq!((gateway.used().await, logs.count("too late")), ((100, 0), 1));

    drop(
        gateway
            .call(async |meter: Meter| {
                meter.set(u64::MAX);
                Ok(())
            })
            .await,
    );
    assert_eq!(statuses(&gateway.layer, &["/"]).await, [429]);
}

#[tokio::test]
async fn a_meter_is_there_for_a_skipped_request_and_is_shared_by_stacked_layers() {
    let (outer, inner) = (Gateway::new(), Gateway::new());
    let skip = |request: &http::request::Parts| request.uri.path() == "/free";
    let app = Router::new()
        .fallback(async |Extension(meter): Extension<Meter>| meter.set(7))
        .layer(inner.layer.clone().skip_if(skip))
        .layer(outer.layer.clone().skip_if(skip));
    for path in ["/free", "/"] {
        assert_eq!(app.clone().oneshot(request(path)).await.unwrap().status(), 200);
    }
    assert_eq!([outer.used().await, inner.used().await], [(7, 0); 2]);
}

#[tokio::test]
async fn a_refund_replaces_the_settlement_but_the_slot_is_held_to_the_end() {
    let mut gateway = Gateway::new();
    gateway.layer = gateway.layer.refund_if(|_| true);
    let response = gateway.call(async |meter| Ok(frames(meter, None))).await.unwrap();
    assert_eq!(gateway.used().await, (0, 1));
    collect(response).await;
    assert_eq!(gateway.used().await, (0, 0));
}

#[tokio::test(start_paused = true)]
async fn a_client_that_leaves_during_the_decision_holds_no_slot() {
    let store = SlowStore::with_all_abilities();
    let streams = named("streams", "1 in flight", &store);
    let layer = SlidingWindowLayer::new(streams.clone(), key::Global);
    drop(layer.layer(service_fn(answer)).oneshot(request("/")));
    assert!(timeout(millis(1), send(&layer, request("/"))).await.is_err());
    sleep(millis(10)).await;
    assert_eq!(used(&streams, key::Global).await, 0);
}

#[tokio::test]
async fn over_a_socket_four_streams_are_open_at_most_and_a_hang_up_frees_one() {
    let (gateway, (ended, mut endings)) = (Gateway::new(), mpsc::channel(1));
    let endless = async move |Extension(meter): Extension<Meter>| {
        let (guard, ended) = (LastWord(meter), Ended(ended));
        let first = stream::iter([Ok::<_, Infallible>("word")]);
        Body::from_stream(first.chain(stream::pending()).inspect(move |_| _ = (&guard, &ended)))
    };
    let address = serve(Router::new().route("/", get(endless)).layer(gateway.layer.clone())).await;
    let open = async || {
        let (mut socket, mut head) =
            (tokio::net::TcpStream::connect(address).await.unwrap(), [0; 12]);
        socket.write_all(b"GET / HTTP/1.1\r\nhost: a\r\n\r\n").await.unwrap();
        socket.read_exact(&mut head).await.unwrap();
        (String::from_utf8_lossy(&head[9..]).into_owned(), socket)
    };
    let mut clients = vec![open().await, open().await, open().await, open().await];
    let refused = Client::connect(address).await.send(request("/")).await;
    assert_eq!((refused.status().as_u16(), header(&refused, "retry-after").as_str()), (429, "1"));

    clients.pop();
    endings.recv().await;
    assert_eq!(gateway.used().await, (342, 3));
    assert_eq!(open().await.0, "200");
}

struct Ended(mpsc::Sender<()>);

impl Drop for Ended {
    fn drop(&mut self) {
        _ = self.0.try_send(());
    }
}

#[tokio::test]
async fn slots_work_in_plans_beside_the_same_keys_windows() {
    let layer = SlidingWindowLayer::new(quota("2/min"), key::Global)
        .quota_fn(|request| (request.uri.path() == "/plan").then(|| quota("1 in flight")));
    assert_eq!(statuses(&layer, &["/"; 3]).await, [200, 200, 429]);
    let unread = layer.layer(service_fn(answer)).oneshot(request("/plan")).await.unwrap();
    assert_eq!((unread.status().as_u16(), statuses(&layer, &["/plan"]).await), (200, vec![429]));
    drop(unread);
    assert_eq!(statuses(&layer, &["/plan"; 3]).await, [200; 3]);
}

#[tokio::test]
async fn a_route_replaces_the_layers_quota_only_if_both_are_of_one_kind() {
    let layer = |own: &str, route: &str| {
        SlidingWindowLayer::new(quota(own), key::Global).route("/stream", quota(route))
    };
    let planned = layer("1/min", "2 in flight").quota_fn(|_| Some(quota("10/min")));
    let routes_only = SlidingWindowLayer::for_routes("only", MemoryStore::new(), key::Global)
        .route("/stream", quota("2 in flight"));
    // How many pass side by side, and then how many of 1,000 more, one after the other.
    for (layer, at_once, in_turn) in [
        (layer("10/min", "2 in flight"), 2, 8),
        (layer("2 in flight", "10/min"), 2, 8),
        (planned, 2, 8),
        (layer("1/min", "10/min"), 5, 5),
        (layer("1 in flight", "2 in flight"), 2, 1_000),
        (routes_only, 2, 1_000),
    ] {
        let open = |_| layer.layer(service_fn(answer)).oneshot(request("/stream"));
        let unread = futures_util::future::join_all((0..5).map(open)).await;
        assert_eq!(unread.iter().flatten().filter(|it| it.status() == 200).count(), at_once);
        drop(unread);
        let statuses = statuses(&layer, &["/stream"; 1_000]).await;
        assert_eq!(statuses.iter().filter(|&&it| it == 200).count(), in_turn, "{layer:?}");
    }
    let spelled = layer("2/min", "1 in flight");
    assert_eq!(statuses(&spelled, &["//stream/"; 3]).await, [200, 200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_slot_lasts_as_long_as_its_charge_and_nothing_else_can_hold_one() {
    let streams = Limiter::new(quota("1 in flight"));
    let held = streams.charge(0, 1).await.unwrap();
    sleep(secs(86_400)).await;
    assert!(!streams.charge(0, 1).await.unwrap().decision().is_allowed());
    drop(held);
    for error in [streams.check(0).await, streams.acquire(0, 1).await].map(Result::unwrap_err) {
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains("`charge`"));
    }
    assert_eq!(used(&streams, 0).await, 0);
}

#[tokio::test]
async fn one_limit_settles_by_name_and_once() {
    let Gateway { tokens, streams, .. } = Gateway::new();
    let requests = Limiter::new(quota("9/min"));
    let asks = [requests.ask(0).cost(2), tokens.ask(0).estimate(100), streams.ask(0)];
    let mut charge = Limiter::charge_all(asks).await.unwrap();
    for name in ["default", "absent"] {
        assert_eq!(charge.settle_one(name, 1).await.unwrap_err().kind(), ErrorKind::Config);
    }
    charge.settle_one("tokens", 30).await.unwrap();
    charge.settle_one("tokens", 900).await.unwrap();
    assert_eq!([used(&tokens, 0).await, used(&streams, 0).await], [30, 1]);
    charge.refund().await.unwrap();
    assert_eq!(
        [used(&requests, 0).await, used(&tokens, 0).await, used(&streams, 0).await],
        [0, 30, 0]
    );
}
