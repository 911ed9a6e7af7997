use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::admission::Admission;

pin_project! {
    /// The body of a [`SlidingWindow`](super::SlidingWindow)'s response: the inner service's, or a
    /// refusal's. The default is empty.
    ///
    /// When it ends, fails or is dropped, the request's estimates are settled and its slots freed.
    #[derive(Debug)]
    pub struct ResponseBody<B> {
        #[pin]
        source: Source<B>,
    }
}

pin_project! {
    #[project = SourceProjection]
    #[derive(Debug)]
    enum Source<B> {
        // Field order matters: dropping the body may set the meter, so it goes before the
        // admission.
        Inner { #[pin] body: B, admission: Option<Box<Admission>> },
        Own { unsent: Bytes },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, admission: Option<Box<Admission>>) -> Self {
        Self { source: Source::Inner { body, admission } }
    }

    pub(super) fn refusal(unsent: Bytes) -> Self {
        Self { source: Source::Own { unsent } }
    }
}

impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
    }
}

impl<B: Body<Data: From<Bytes>>> Body for ResponseBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut source = self.project().source;
        match source.as_mut().project() {
            SourceProjection::Inner { body, admission: None } => body.poll_frame(cx),
            SourceProjection::Inner { mut body, .. } => {
                let frame = ready!(body.as_mut().poll_frame(cx));
                // This settles before the client has the last frame, and so before its next request.
                if !matches!(&frame, Some(Ok(frame)) if frame.is_data() && !body.is_end_stream()) {
                    source.set(Source::Own { unsent: Bytes::new() });
                }
                Poll::Ready(frame)
            }
            SourceProjection::Own { unsent } => {
                let data = Some(std::mem::take(unsent)).filter(|data| !data.is_empty());
                Poll::Ready(data.map(|data| Ok(Frame::data(data.into()))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Inner { body, .. } => body.is_end_stream(),
            Source::Own { unsent } => unsent.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Inner { body, .. } => body.size_hint(),
            Source::Own { unsent } => SizeHint::with_exact(unsent.len() as u64),
        }
    }
}
