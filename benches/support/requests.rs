//! Times requests through a service. Building each request is part of the time.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::ConnectInfo;
use futures_util::FutureExt;
use http::{Request, Response, Uri};
use tower::Service;

const ROUND: Duration = Duration::from_millis(10);

pub fn hello(_: Request<Body>) -> Ready<Result<Response<Body>, Infallible>> {
    ready(Ok(Response::new(Body::empty())))
}

/// Gives the nanoseconds for a request to each of `uris` in turn. As axum does, it clones the service
/// for every request.
pub fn request_timer<S, B>(service: S, uris: Vec<Uri>, status: u16) -> Box<dyn FnMut() -> f64>
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible> + Clone + 'static,
{
    let mut uris = uris.leak().iter().cycle();
    let mut call = move || {
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = uris.next().unwrap().clone();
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
            assert!((0..100).all(|_| call() == status));
            calls += 100.0;
        }
        start.elapsed().as_nanos() as f64 / calls
    })
}
