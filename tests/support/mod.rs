//! What the test files share. Each uses only a part.
#![allow(dead_code)]

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tower::layer::util::{Identity, Stack};
use tower::limit::ConcurrencyLimitLayer;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_http::compression::CompressionLayer;
use tower_http::cors::CorsLayer;
use tower_http::timeout::TimeoutLayer;
use tower_http::trace::{HttpMakeClassifier, TraceLayer};
use tower_sliding_window::store::{Extended, LogId, Receipt, Reply};
use tower_sliding_window::{
    Decision, Key, Limiter, MemoryStore, Quota, SlidingWindowLayer, Store, Usage, key,
};
use tracing::Level;
use tracing::subscriber::DefaultGuard;

pub type TestRequest = Request<Full<Bytes>>;

pub fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A request such as `"POST /login"` from 192.0.2.1.
pub fn request(line: &str) -> TestRequest {
    let (method, uri) = line.split_once(' ').unwrap_or(("GET", line));
    let peer = SocketAddr::from(([192, 0, 2, 1], 4000));
    Request::builder().method(method).uri(uri).extension(peer).body(Full::default()).unwrap()
}

pub fn with_header(mut request: TestRequest, name: &'static str, value: &str) -> TestRequest {
    request.headers_mut().append(name, value.parse().unwrap());
    request
}

/// Sends a request through `layer` to a service that answers `/status/401` with 401, and anything
/// else with 200.
pub async fn send(layer: &SlidingWindowLayer, request: TestRequest) -> Response<String> {
    collect(layer.layer(service_fn(answer)).oneshot(request).await.unwrap()).await
}

pub async fn answer(request: TestRequest) -> Result<Response<Full<Bytes>>, Infallible> {
    let status = request.uri().path().strip_prefix("/status/").unwrap_or("200");
    Ok(Response::builder().status(status).body("inner".into()).unwrap())
}

pub async fn statuses(layer: &SlidingWindowLayer, lines: &[&str]) -> Vec<u16> {
    let mut statuses = Vec::new();
    for line in lines {
        statuses.push(send(layer, request(line)).await.status().as_u16());
    }
    statuses
}

pub async fn collect<B>(response: Response<B>) -> Response<String>
where
    B: http_body::Body<Error: std::fmt::Debug>,
{
    let (head, body) = response.into_parts();
    let bytes = body.collect().await.unwrap().to_bytes();
    Response::from_parts(head, String::from_utf8_lossy(&bytes).into())
}

/// All the lines of a header, joined as a client would.
pub fn header<B>(response: &Response<B>, name: &str) -> String {
    let lines = response.headers().get_all(name).iter().map(|line| line.to_str().unwrap());
    lines.collect::<Vec<_>>().join(", ")
}

pub fn json(response: &Response<String>) -> serde_json::Value {
    serde_json::from_str(response.body()).unwrap()
}

type OtherLayers = (
    TraceLayer<HttpMakeClassifier>,
    CompressionLayer,
    CorsLayer,
    TimeoutLayer,
    ConcurrencyLimitLayer,
);

/// The layers that ours must work beside, on either side.
pub fn other_layers() -> ServiceBuilder<Stack<OtherLayers, Identity>> {
    ServiceBuilder::new().layer((
        TraceLayer::new_for_http(),
        CompressionLayer::new(),
        CorsLayer::permissive(),
        TimeoutLayer::with_status_code(StatusCode::REQUEST_TIMEOUT, secs(60)),
        ConcurrencyLimitLayer::new(1),
    ))
}

/// An HTTP/1 connection over a real socket.
pub struct Client(hyper::client::conn::http1::SendRequest<Full<Bytes>>);

impl Client {
    pub async fn connect(address: SocketAddr) -> Self {
        Self::over(tokio::net::TcpStream::connect(address).await.unwrap()).await
    }

    pub async fn over(
        stream: impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin + Send + 'static,
    ) -> Self {
        let (sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub async fn send(&mut self, request: TestRequest) -> Response<String> {
        self.0.ready().await.unwrap();
        let request = with_header(request, "host", "localhost");
        collect(self.0.send_request(request).await.unwrap()).await
    }
}

pub async fn http2_client(
    address: SocketAddr,
) -> hyper::client::conn::http2::SendRequest<Full<Bytes>> {
    let stream = TokioIo::new(tokio::net::TcpStream::connect(address).await.unwrap());
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

/// Serves `app` on a free loopback port until the test's runtime ends.
pub async fn serve(app: axum::Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(async { axum::serve(listener, service).await });
    address
}

/// A clock that moves only when told to.
#[derive(Clone, Default)]
pub struct Clock(Arc<AtomicU64>);

impl Clock {
    pub fn set(&self, time: Duration) {
        self.0.store(time.as_nanos() as u64, SeqCst);
    }

    pub fn advance(&self, by: Duration) {
        self.0.fetch_add(by.as_nanos() as u64, SeqCst);
    }

    pub fn reader(&self) -> impl Fn() -> Duration + Send + Sync + use<> {
        let nanos = self.0.clone();
        move || Duration::from_nanos(nanos.load(SeqCst))
    }
}

/// A store that acts at once but answers 10 ms later, as a remote one does, and counts its checks.
/// By default it has only the methods that every store must have.
#[derive(Clone, Default)]
pub struct SlowStore {
    memory: MemoryStore,
    checks: Arc<AtomicU64>,
    is_extended: bool,
}

impl SlowStore {
    pub fn with_all_abilities() -> Self {
        Self { is_extended: true, ..Self::default() }
    }

    pub fn checks(&self) -> u64 {
        self.checks.load(SeqCst)
    }

    fn delay<T: Send + 'static>(reply: Reply<T>) -> Reply<T> {
        Reply::later(async {
            tokio::time::sleep(Duration::from_millis(10)).await;
            reply.await
        })
    }
}

impl Store for SlowStore {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Reply<(Decision, Receipt)> {
        self.checks.fetch_add(1, SeqCst);
        Self::delay(self.memory.check(log, quota, cost))
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        Self::delay(self.memory.refund(log, receipt, cost))
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        Self::delay(self.memory.usage(log, quota))
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        Self::delay(self.memory.reset(log))
    }

    fn extended(&self) -> Option<&dyn Extended> {
        self.memory.extended().filter(|_| self.is_extended)
    }
}

pub fn named(name: &str, text: &str, store: &(impl Store + Clone)) -> Limiter {
    Limiter::with_store(name, quota(text), store.clone())
}

pub fn holding(limiter: &Limiter, max_wait: Duration) -> SlidingWindowLayer {
    SlidingWindowLayer::new(limiter.clone(), key::Global).max_wait(max_wait)
}

pub async fn used(limiter: &Limiter, key: impl Into<Key>) -> u64 {
    limiter.usage(key).await.unwrap().used()
}

/// A key at its own limit retries on 16 connections, while colleagues use up the other 30 units of
/// their organisation. Returns how many of those are refused.
pub async fn colleagues_refused(own: &Limiter, org: &Limiter) -> usize {
    own.set_quota(quota("5/hour"));
    org.set_quota(quota("35/hour"));
    let is_admitted = async |key: u64| {
        let charge = Limiter::charge_all([org.ask("org"), own.ask(key)]).await.unwrap();
        charge.decision().is_allowed()
    };
    for _ in 0..5 {
        assert!(is_admitted(0).await);
    }
    let retry = async |_| {
        loop {
            assert!(!is_admitted(0).await);
            tokio::task::yield_now().await;
        }
    };
    let colleagues = async {
        let mut refused = 0;
        for key in 1..=30 {
            refused += usize::from(!is_admitted(key).await);
            tokio::task::yield_now().await;
        }
        refused
    };
    tokio::select! {
        _ = futures_util::future::join_all((0..16).map(retry)) => unreachable!(),
        refused = colleagues => refused,
    }
}

/// The log lines of this thread, for as long as this lives.
pub struct Logs {
    text: Arc<Mutex<Vec<u8>>>,
    _guard: DefaultGuard,
    _second: tracing::Dispatch,
}

struct LogWriter(Arc<Mutex<Vec<u8>>>);

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Logs {
    pub fn capture(level: Level) -> Self {
        // With one subscriber in the process, tracing lets whichever thread comes first switch a
        // log statement off for all. With two, it asks each thread's own.
        let second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
        let text = Arc::new(Mutex::new(Vec::new()));
        let shared = text.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(level)
            .with_ansi(false)
            .with_writer(move || LogWriter(shared.clone()));
        Self {
            text,
            _guard: tracing::subscriber::set_default(subscriber.finish()),
            _second: second,
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8(self.text.lock().unwrap().clone()).unwrap()
    }

    pub fn count(&self, words: &str) -> usize {
        self.text().lines().filter(|line| line.contains(words)).count()
    }
}

/// The most of `times` that any interval of length `window` holds.
pub fn most_in_any_window(mut times: Vec<Duration>, window: Duration) -> usize {
    times.sort();
    let from = |start: usize| times[start..].partition_point(|&time| time < times[start] + window);
    (0..times.len()).map(from).max().unwrap_or(0)
}

/// The message that `build` panics with.
pub fn panic_message<T>(build: impl FnOnce() -> T) -> String {
    let panic = std::panic::catch_unwind(std::panic::AssertUnwindSafe(build)).err();
    let panic = panic.expect("expected a panic");
    let literal = || panic.downcast_ref::<&str>().unwrap().to_string();
    panic.downcast_ref::<String>().cloned().unwrap_or_else(literal)
}

/// The times, on the store's own clock, at which a limiter admitted.
#[derive(Clone, Default)]
pub struct Admissions(Arc<Mutex<Vec<Duration>>>);

impl Admissions {
    pub fn take(&self) -> Vec<Duration> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// A limiter that records the time of each admission, which starts a memory store's receipt.
pub fn recording(quota: Quota, store: MemoryStore) -> (Limiter, Admissions) {
    let admissions = Admissions::default();
    let times = admissions.clone();
    let store = Intercepted(store, move |check: &dyn Fn() -> Checked| {
        let reply = check();
        if let Reply::Ready(Ok((decision, Receipt([nanos, ..])))) = &reply
            && decision.is_allowed()
        {
            times.0.lock().unwrap().push(Duration::from_nanos(*nanos));
        }
        reply
    });
    (Limiter::with_store("recorded", quota, store), admissions)
}

pub type Checked = Reply<(Decision, Receipt)>;

/// A memory store that hands each check to a closure, which may run it or answer in its place.
pub struct Intercepted<F>(pub MemoryStore, pub F);

impl<F: Fn(&dyn Fn() -> Checked) -> Checked + Send + Sync + 'static> Store for Intercepted<F> {
    fn check(&self, log: LogId<'_>, quota: &Quota, cost: u64) -> Checked {
        (self.1)(&|| self.0.check(log, quota, cost))
    }

    fn refund(&self, log: LogId<'_>, receipt: Receipt, cost: u64) -> Reply<()> {
        self.0.refund(log, receipt, cost)
    }

    fn usage(&self, log: LogId<'_>, quota: &Quota) -> Reply<Usage> {
        self.0.usage(log, quota)
    }

    fn reset(&self, log: LogId<'_>) -> Reply<()> {
        self.0.reset(log)
    }
}
