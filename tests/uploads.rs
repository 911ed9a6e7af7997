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
    assert_eq!(endless(upload(), 1, Duration::from_millis(1_100)).await, (4, secs(5)));
    assert_eq!(endless(upload(), 1, secs(6)).await, (0, secs(5)));
}

#[tokio::test(start_paused = true)]
async fn nothing_is_read_of_an_upload_that_cannot_finish() {
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let upload = Request::post("/").version(version).header("content-length", 1 << 30);
        let read = endless(upload.body(()).unwrap(), 1 << 20, Duration::ZERO).await;
        assert_eq!(read, (0, Duration::from_millis(500)));
    }
}

#[tokio::test(start_paused = true)]
async fn of_5_000_slow_uploads_the_latest_256_are_read() {
    let (layer, mut senders) = (refusing(), Vec::new());
    for _ in 0..5_000 {
        let (sender, held) = tokio::sync::oneshot::channel::<Bytes>();
        let body = Body::from_stream(futures_util::stream::once(held));
        let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(Body::empty())));
        layer.layer(inner).oneshot(Request::new(body)).await.unwrap();
        senders.push(sender);
    }
    sleep(secs(1)).await;
    let is_read: Vec<_> = senders.iter().map(|sender| !sender.is_closed()).collect();
    assert_eq!(is_read, [vec![false; 5_000 - 256], vec![true; 256]].concat());
}

#[tokio::test]
async fn slow_senders_keep_no_upload_from_its_answer_and_lose_their_sockets() {
    let address = serve(axum::Router::new().fallback("inner").layer(refusing())).await;
    let connect = async || BufReader::new(TcpStream::connect(address).await.unwrap());
    let mut slow = Vec::new();
    for _ in 0..300 {
        slow.push(connect().await);
        exchange(slow.last_mut().unwrap(), "content-length: 9999", b"a").await;
    }
    let head = exchange(&mut connect().await, "content-length: 9999999", &vec![0; 9_999_999]).await;
    assert!(head.starts_with("HTTP/1.1 429") && !head.contains("close"), "{head}");
    assert_eq!(slow[0].read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_byte_a_second_holds_a_shutdown_up_for_five_seconds() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut stream =
        BufReader::new(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let server = axum::serve(listener, axum::Router::new().fallback("inner").layer(refusing()));
    let server =
        tokio::spawn(server.with_graceful_shutdown(async { _ = stopped.await }).into_future());
    exchange(&mut stream, "content-length: 9999", b"a").await;

    tokio::time::pause();
    drop(stop);
    let start = Instant::now();
    while !server.is_finished() {
        let _may_be_closed = stream.write_all(b"a").await;
        sleep(secs(1)).await;
    }
    assert!((secs(4)..secs(7)).contains(&start.elapsed()), "{:?}", start.elapsed());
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
