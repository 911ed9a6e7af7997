//! Reads the body of a refused request, and throws it away.
//!
//! On HTTP/1 a server closes a connection whose request was not read. The sender then sees a broken
//! pipe in place of the refusal, and a proxy makes a 502 of that. On HTTP/2 it resets the stream, which
//! some versions of curl take for a failure. The refusal does not wait for the reading.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Buf;
use http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderValue, Response, Version, request};
use http_body::Body;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::respond::rpc::GRPC_STATUS;

/// Past any of these bounds, the server closes the connection. The times are the defaults of
/// nginx's `lingering_time` and `lingering_timeout`.
const MAX_BYTES: usize = 16 << 20;
const MAX_TIME: Duration = Duration::from_secs(30);
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// After `Expect: 100-continue`, a client either sends at once without waiting, or sends nothing.
const MAX_PAUSE_WITHOUT_GO_AHEAD: Duration = Duration::from_millis(500);

/// Signals that the response's head has been written, since the server then drops its extensions.
#[derive(Clone)]
struct DropSignal {
    _until_dropped: Arc<oneshot::Sender<()>>,
}

#[inline]
pub(super) fn discard<B, R>(request: &request::Parts, body: B, refusal: &mut Response<R>)
where
    B: Body + Send + 'static,
{
    if !body.is_end_stream() && needs_reading(request, refusal.headers()) {
        read_in_background(request, body, refusal);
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

#[inline(never)]
fn read_in_background<B, R>(request: &request::Parts, body: B, refusal: &mut Response<R>)
where
    B: Body + Send + 'static,
{
    let Ok(runtime) = Handle::try_current() else { return };
    // Reading before the status is written would have hyper send `100 Continue`.
    let written = request.headers.contains_key(EXPECT).then(|| {
        let (unwritten, written) = oneshot::channel();
        refusal.extensions_mut().insert(DropSignal { _until_dropped: Arc::new(unwritten) });
        written
    });
    let stays_unread = written.is_some() || body.size_hint().lower() > MAX_BYTES as u64;
    if stays_unread && request.version < Version::HTTP_2 {
        let _ = refusal.headers_mut().try_insert(CONNECTION, HeaderValue::from_static("close"));
    }
    runtime.spawn(async move {
        let first_pause = if written.is_some() { MAX_PAUSE_WITHOUT_GO_AHEAD } else { MAX_PAUSE };
        let reading = async {
            if let Some(written) = written {
                let _dropped = written.await;
            }
            read(body, first_pause).await
        };
        let _read_or_late = timeout(MAX_TIME, reading).await;
    });
}

/// `None` if the body has ended, failed or stalled.
async fn read(body: impl Body, mut max_pause: Duration) -> Option<()> {
    let (mut body, mut bytes) = (pin!(body), 0);
    while bytes <= MAX_BYTES {
        let frame = poll_fn(|cx| {
            let frame = body.as_mut().poll_frame(cx);
            frame.map(|frame| Some(frame?.ok()?.data_ref().map_or(0, Buf::remaining)))
        });
        bytes += timeout(max_pause, frame).await.ok()??;
        max_pause = MAX_PAUSE;
        // A body that is always ready must not keep the thread.
        tokio::task::coop::consume_budget().await;
    }
    Some(())
}
