//! A refused upload gets its 429, and reading it is bounded.

mod support;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response, Version};
use support::{SlowStore, header, named, quota, secs, serve};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_sliding_window::{SlidingWindowLayer, key};

fn refusing() -> SlidingWindowLayer {
    SlidingWindowLayer::new(quota("0/min"), key::Global)
}

async fn connect(layer: SlidingWindowLayer) -> BufReader<TcpStream> {
    let address: SocketAddr = serve(axum::Router::new().fallback("inner").layer(layer)).await;
    BufReader::new(TcpStream::connect(address).await.unwrap())
}

/// Writes a whole request before it reads, and returns the head of the first response.
async fn exchange(stream: &mut BufReader<TcpStream>, fields: &str, body: &[u8]) -> String {
    let head = format!("POST / HTTP/1.1\r\nhost: localhost\r\n{fields}\r\n\r\n");
    stream.write_all(head.as_bytes()).await.unwrap();
    stream.write_all(body).await.unwrap();
    let mut head = String::new();
    while stream.read_line(&mut head).await.unwrap() > "\r\n".len() {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    stream.read_exact(&mut vec![0; length.unwrap_or(0)]).await.unwrap();
    head
}

#[tokio::test]
async fn a_client_that_writes_before_it_reads_gets_its_answer_and_keeps_its_connection() {
    let later = SlidingWindowLayer::new(named("slow", "0/min", &SlowStore::default()), key::Global);
    let keyless = SlidingWindowLayer::new(quota("9/min"), key::Header::new("x-api-key"));
    for (layer, status) in [(refusing(), "429"), (later, "429"), (keyless, "400")] {
        let mut stream = connect(layer).await;
        for size in [20_000, 100_000, 1_000_000, 16 << 20] {
            let body = vec![b'a'; size];
            let chunked = [format!("{size:x}\r\n").as_bytes(), &body, b"\r\n0\r\n\r\n"].concat();
            let sized = (format!("content-length: {size}"), body);
            for (fields, body) in [sized, ("transfer-encoding: chunked".into(), chunked)] {
                let head = exchange(&mut stream, &fields, &body).await;
                assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{fields}: {head}");
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_expects_a_go_ahead_gets_none_whether_or_not_it_waits() {
    for sent in [0, 10_000_000] {
        let mut stream = connect(refusing()).await;
        let fields = "expect: 100-Continue\r\ncontent-length: 10000000";
        let head = exchange(&mut stream, fields, &vec![b'a'; sent]).await;
        assert!(head.starts_with("HTTP/1.1 429") && head.contains("connection: close"), "{head}");
        assert_eq!(stream.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    }
}

/// Refuses an endless upload. Returns the bytes that were read, and how long that went on.
async fn endless(request: Request<()>, chunk: usize, pause: Duration) -> (usize, Duration) {
    let (read, (alive, dropped)) =
        (Arc::new(AtomicUsize::new(0)), tokio::sync::oneshot::channel::<()>());
    let chunks = futures_util::stream::unfold((read.clone(), alive), move |state| async move {
        sleep(pause).await;
        state.0.fetch_add(chunk, SeqCst);
        Some((Ok::<_, Infallible>(Bytes::from(vec![0; chunk])), state))
    });
    let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
    let start = Instant::now();
    let response =
        refusing().layer(inner).oneshot(request.map(|()| Body::from_stream(chunks))).await;
    assert_eq!(header(&response.unwrap(), "cache-control"), "no-store");
    assert_eq!(start.elapsed(), Duration::ZERO);
    dropped.await.unwrap_err();
    (read.load(SeqCst), start.elapsed())
}

#[tokio::test(start_paused = true)]
async fn reading_ends_at_its_bounds_and_never_holds_the_refusal_back() {
    let upload = || Request::post("/").body(()).unwrap();
    assert_eq!(endless(upload(), 1 << 20, Duration::ZERO).await.0, 17 << 20);
    assert_eq!(endless(upload(), 1, secs(4)).await, (7, secs(30)));
    assert_eq!(endless(upload(), 1, secs(6)).await, (0, secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_grpc_stream_and_an_outgoing_call_are_not_read() {
    let stream =
        Request::post("/").version(Version::HTTP_2).header("content-type", "application/grpc");
    let stream = stream.body(()).unwrap();
    for request in [stream, Request::post("http://example.com/").body(()).unwrap()] {
        assert_eq!(endless(request, 1, secs(1)).await, (0, Duration::ZERO));
    }
}

#[tokio::test]
async fn an_upload_past_the_bound_is_told_that_its_connection_ends() {
    for (size, connection) in [(16 << 20, ""), ((16 << 20) + 1, "close")] {
        let upload = support::request("POST /").map(|_| vec![0; size].into());
        assert_eq!(header(&support::send(&refusing(), upload).await, "connection"), connection);
    }
}
