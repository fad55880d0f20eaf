//! Takes an idle HTTP/1 connection out of hyper, whose buffers are most of what it costs.
//!
//! hyper's limit on the wait for a request is what says that it is between requests.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use hyper::rt::{Sleep, Timer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use crate::net::read_held;

pub(super) const IDLE_AFTER: Duration = Duration::from_millis(100);

/// A stream that hyper can give up and take again.
pub(super) struct Parkable<S> {
    pub(super) stream: S,
    /// The start of the next request.
    unread: BytesMut,
    timer: IdleTimer,
}

/// Does not ring while hyper has part of a response to write, which parking would lose.
#[derive(Clone, Default)]
pub(super) struct IdleTimer {
    is_writing: Arc<AtomicBool>,
}

struct IdleSleep {
    sleep: Pin<Box<tokio::time::Sleep>>,
    timer: IdleTimer,
}

impl<S: AsyncRead + Unpin> Parkable<S> {
    pub(super) fn new(stream: S, timer: &IdleTimer) -> Self {
        Self { stream, unread: BytesMut::new(), timer: timer.clone() }
    }

    /// Returns when the client sends more, or hangs up. `unparsed` is what hyper had read of its next request.
    pub(super) async fn park(&mut self, unparsed: bytes::Bytes) -> io::Result<()> {
        self.unread = [&*unparsed, &*self.unread].concat().as_slice().into();
        drop(unparsed);
        self.stream.read_buf(&mut self.unread).await.map(drop)
    }
}

impl Timer for IdleTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        Box::pin(IdleSleep {
            sleep: Box::pin(tokio::time::sleep_until(deadline.into())),
            timer: self.clone(),
        })
    }
}

impl Sleep for IdleSleep {}

impl Future for IdleSleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.timer.is_writing.load(Relaxed) { Poll::Pending } else { self.sleep.as_mut().poll(cx) }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Parkable<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        read_held(&mut self.unread, buf);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Parkable<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.timer.is_writing.store(true, Relaxed);
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.stream).poll_flush(cx))?;
        self.timer.is_writing.store(false, Relaxed);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
