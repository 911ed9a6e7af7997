//! A socket that any Tokio runtime can use. Tokio's own is served by the runtime that made it.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};

use redis::io::tcp::socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::runtime::{Handle, Id};

/// One of Tokio's sockets.
pub(super) trait Movable: AsyncRead + AsyncWrite + Send + Unpin {
    fn move_to_current_runtime(self: Box<Self>) -> io::Result<Box<dyn Movable>>;
}

impl Movable for tokio::net::TcpStream {
    fn move_to_current_runtime(self: Box<Self>) -> io::Result<Box<dyn Movable>> {
        Ok(Box::new(Self::from_std(self.into_std()?)?))
    }
}

#[cfg(unix)]
impl Movable for tokio::net::UnixStream {
    fn move_to_current_runtime(self: Box<Self>) -> io::Result<Box<dyn Movable>> {
        Ok(Box::new(Self::from_std(self.into_std()?)?))
    }
}

pub(super) struct MovableSocket {
    runtime: Id,
    /// `None` after a move has failed.
    stream: Option<Box<dyn Movable>>,
    first_bytes: FirstBytes,
}

/// What the first read has brought.
type FirstBytes = Arc<OnceLock<Vec<u8>>>;

/// A second handle on a socket, to peek at it without going through a runtime.
pub(super) struct Peeker(Socket, FirstBytes);

impl Peeker {
    /// Whether the server has sent anything, or hung up.
    pub(super) fn is_readable(&self) -> bool {
        let peeked = self.0.peek(&mut [MaybeUninit::uninit()]);
        !peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }

    /// What a server said before it hung up, whether or not that has been read.
    pub(super) fn last_words(&self) -> Vec<u8> {
        self.1.get().cloned().unwrap_or_else(|| {
            let mut unread = vec![0; 256];
            let length = (&self.0).read(&mut unread).unwrap_or(0);
            unread[..length].into()
        })
    }
}

impl MovableSocket {
    pub(super) fn new<S>(stream: S) -> io::Result<(Self, Peeker)>
    where
        S: Movable + 'static,
        for<'s> SockRef<'s>: From<&'s S>,
    {
        let first_bytes = FirstBytes::default();
        let peeker = Peeker(SockRef::from(&stream).try_clone()?, first_bytes.clone());
        Ok((
            Self { runtime: Handle::current().id(), stream: Some(Box::new(stream)), first_bytes },
            peeker,
        ))
    }

    fn on_current_runtime(&mut self) -> io::Result<Pin<&mut Box<dyn Movable>>> {
        let runtime = Handle::current().id();
        if std::mem::replace(&mut self.runtime, runtime) != runtime {
            self.stream = self.stream.take().map(Movable::move_to_current_runtime).transpose()?;
        }
        self.stream.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl AsyncRead for MovableSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.on_current_runtime()?.poll_read(cx, buffer))?;
        self.first_bytes.get_or_init(|| buffer.filled().into());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for MovableSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.on_current_runtime()?.poll_write(cx, bytes)
    }

    /// A socket has no buffer of ours to flush.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.on_current_runtime()?.poll_shutdown(cx)
    }
}
