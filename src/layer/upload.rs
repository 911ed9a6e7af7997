//! Reads the body of a refused request, and throws it away.
//!
//! On HTTP/1 a server closes a connection whose request was not read. The sender then sees a broken
//! pipe in place of the refusal, and a proxy makes a 502 of that. On HTTP/2 it resets the stream, which
//! some versions of curl take for a failure. The refusal does not wait for the reading.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Buf;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Response, Version, request};
use http_body::Body;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::respond::rpc::GRPC_STATUS;
use crate::sync::lock;

/// Past any of these bounds, the server closes the connection.
const MAX_BYTES: u64 = 16 << 20;
/// A graceful shutdown waits for the reading, and a deploy often allows only 10 s.
const MAX_TIME: Duration = Duration::from_secs(5);
/// Each keeps a socket open, of which a process often has only 1,024.
const MAX_AT_ONCE: usize = 256;
/// After `Expect: 100-continue`, a client either sends at once without waiting, or sends nothing.
const MAX_PAUSE_WITHOUT_GO_AHEAD: Duration = Duration::from_millis(500);
/// An upload that cannot finish is left unread for this long, so that its sender sees the refusal
/// before the broken pipe.
const TIME_TO_NOTICE: Duration = Duration::from_millis(500);

/// Signals that the response's head has been written, since the server then drops its extensions.
#[derive(Clone)]
struct DropSignal {
    _until_dropped: Arc<oneshot::Sender<()>>,
}

/// The refused uploads that one layer is reading, the oldest first.
#[derive(Default)]
pub(super) struct Uploads(Mutex<VecDeque<AbortHandle>>);

impl Uploads {
    #[inline]
    pub(super) fn discard<B, R>(&self, request: &request::Parts, body: B, refusal: &mut Response<R>)
    where
        B: Body + Send + 'static,
    {
        if !body.is_end_stream()
            && needs_reading(request, refusal.headers())
            && let Some(reading) = read_in_background(request, body, refusal)
        {
            self.add(reading);
        }
    }

    /// The oldest gives way, so that slow senders cannot keep a quick one from its answer.
    fn add(&self, reading: AbortHandle) {
        let mut readings = lock(&self.0);
        if readings.len() == MAX_AT_ONCE {
            readings.retain(|reading| !reading.is_finished());
        }
        readings.push_back(reading);
        let oldest = (readings.len() > MAX_AT_ONCE).then(|| readings.pop_front()).flatten();
        drop(readings);
        oldest.inspect(AbortHandle::abort);
    }
}

fn needs_reading(request: &request::Parts, refusal: &HeaderMap) -> bool {
    if request.version >= Version::HTTP_2 {
        // gRPC clients expect the reset.
        return !refusal.contains_key(GRPC_STATUS);
    }
    // An outgoing client request has an absolute URI and no framing headers. It has no connection
    // yet, so its body can just be dropped.
    request.uri.scheme().is_none()
        || [CONTENT_LENGTH, TRANSFER_ENCODING].iter().any(|name| request.headers.contains_key(name))
}

/// Returns the task, unless there is no runtime for it.
#[inline(never)]
fn read_in_background<B, R>(
    request: &request::Parts,
    body: B,
    refusal: &mut Response<R>,
) -> Option<AbortHandle>
where
    B: Body + Send + 'static,
{
    let runtime = Handle::try_current().ok()?;
    // A body that other middleware has wrapped may no longer know its length.
    let declared =
        request.headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    let is_too_long = body.size_hint().lower().max(declared.unwrap_or(0)) > MAX_BYTES;
    let expects_go_ahead = request.headers.contains_key(EXPECT);
    if (is_too_long || expects_go_ahead) && request.version < Version::HTTP_2 {
        let _ = refusal.headers_mut().try_insert(CONNECTION, HeaderValue::from_static("close"));
    }
    // Reading before the status is written would have hyper send `100 Continue`.
    let written = expects_go_ahead.then(|| {
        let (unwritten, written) = oneshot::channel();
        refusal.extensions_mut().insert(DropSignal { _until_dropped: Arc::new(unwritten) });
        written
    });
    let reading = async move {
        if is_too_long {
            return sleep(TIME_TO_NOTICE).await;
        }
        let Some(written) = written else { return read(body, MAX_TIME).await };
        let _dropped = written.await;
        read(body, MAX_PAUSE_WITHOUT_GO_AHEAD).await
    };
    Some(runtime.spawn(async { timeout(MAX_TIME, reading).await }).abort_handle())
}

/// Ends early if the body has not begun within `max_pause`.
async fn read(body: impl Body, mut max_pause: Duration) {
    let (mut body, mut bytes) = (pin!(body), 0);
    while bytes <= MAX_BYTES {
        let frame = poll_fn(|cx| {
            let frame = body.as_mut().poll_frame(cx);
            frame.map(|frame| Some(frame?.ok()?.data_ref().map_or(0, Buf::remaining)))
        });
        let Ok(Some(length)) = timeout(max_pause, frame).await else { return };
        (bytes, max_pause) = (bytes + length as u64, MAX_TIME);
        // A body that is always ready must not keep the thread.
        tokio::task::coop::consume_budget().await;
    }
}
