//! The layer keeps Tower's contract, and fits among other layers on hyper.

mod support;

use std::convert::Infallible;
use std::net::SocketAddr;

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body::Body;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use support::{Client, SlowStore, TestRequest, answer, quota, request};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_sliding_window::{Limiter, ResponseBody, SlidingWindowLayer, key};

/// One request a minute, on a store that answers at once and on one that answers later.
fn layers() -> [SlidingWindowLayer; 2] {
    let slow = Limiter::with_store("slow", quota("1/min"), SlowStore::default());
    [Limiter::new(quota("1/min")), slow].map(|it| SlidingWindowLayer::new(it, key::ClientIp::new()))
}

#[tokio::test(start_paused = true)]
async fn readiness_and_errors_are_the_inner_services() {
    for layer in layers() {
        let (inner, mut handle) = tower_test::mock::pair::<TestRequest, Response<String>>();
        let mut service = layer.layer(inner);
        handle.allow(0);
        assert!(service.ready().now_or_never().is_none());

        // The mock panics if a clone that was not polled is called.
        handle.allow(1);
        let response = tokio::spawn(service.ready().await.unwrap().call(request("/")));
        handle.next_request().await.unwrap().1.send_error("inner failure");
        assert_eq!(response.await.unwrap().unwrap_err().to_string(), "inner failure");

        handle.allow(1);
        let refusal = service.ready().await.unwrap().call(request("/")).await.unwrap();
        assert_eq!(refusal.status(), 429);
        assert!(handle.next_request().now_or_never().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_releases_what_poll_ready_reserved() {
    for layer in layers() {
        let mut service =
            ServiceBuilder::new().layer(layer).concurrency_limit(1).service_fn(answer);
        let mut other = service.clone();
        for status in [200, 429] {
            let response = service.ready().await.unwrap().call(request("/")).await.unwrap();
            assert_eq!(response.status(), status);
        }
        assert!(other.ready().now_or_never().is_some());
    }
}

#[tokio::test]
async fn the_body_forwards_its_size_and_its_end() {
    let [layer, _] = layers();
    for _admitted_then_refused in 0..2 {
        let response = layer.layer(tower::service_fn(answer)).oneshot(request("/")).await;
        let mut body = response.unwrap().into_body();
        let size = body.size_hint().exact();
        assert!(!body.is_end_stream());
        let data = body.frame().await.unwrap().unwrap().into_data().unwrap();
        assert_eq!(size, Some(data.len() as u64));
        assert!(body.is_end_stream() && body.frame().await.is_none());
    }
    assert!(ResponseBody::<Incoming>::default().is_end_stream());
}

/// Serves `service` with plain hyper, and returns the statuses of two requests.
async fn on_hyper<S, B>(service: S) -> [u16; 2]
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
    B: Body<Data: Send, Error: Into<tower::BoxError>> + Send + 'static,
{
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = Client::connect(listener.local_addr().unwrap()).await;
    let (stream, peer): (_, SocketAddr) = listener.accept().await.unwrap();
    let service = service.map_request(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        request
    });
    let server = hyper::server::conn::http1::Builder::new();
    tokio::spawn(server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
    [client.send(request("/")).await, client.send(request("/")).await]
        .map(|it| it.status().as_u16())
}

async fn full(_: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new("full".into()))
}

async fn boxed(
    request: Request<Incoming>,
) -> Result<Response<BoxBody<Bytes, hyper::Error>>, Infallible> {
    Ok(Response::new(request.into_body().boxed()))
}

async fn echo(request: Request<Incoming>) -> Result<Response<Incoming>, Infallible> {
    Ok(Response::new(request.into_body()))
}

#[tokio::test]
async fn hypers_bodies_work_with_other_layers_on_either_side() {
    let others = support::other_layers();
    for store in 0..2 {
        let ours = || ServiceBuilder::new().layer(layers()[store].clone());
        let outside = || others.clone().layer(ours());
        let inside = || ours().layer(others.clone());
        assert_eq!(on_hyper(ours().service_fn(echo)).await, [200, 429]);
        assert_eq!(on_hyper(outside().service_fn(echo)).await, [200, 429]);
        assert_eq!(on_hyper(outside().service_fn(full)).await, [200, 429]);
        assert_eq!(on_hyper(outside().service_fn(boxed)).await, [200, 429]);
        assert_eq!(on_hyper(inside().service_fn(full)).await, [200, 429]);
        assert_eq!(on_hyper(inside().service_fn(boxed)).await, [200, 429]);
    }
}
