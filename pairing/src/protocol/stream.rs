//! An HTTP/2 CONNECT stream as a byte stream. END_STREAM is its end; a reset, whatever its code, is an error.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cellgate_proxy::Tunnel;
use futures_util::task::AtomicWaker;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Dropping it before a shutdown resets the stream.
pub(crate) struct Stream {
    send: SendStream<Bytes>,
    receive: RecvStream,
    unread: Bytes,
    unsent: Arc<Unsent>,
}

/// The chunks that are still queued, which a reset would discard.
#[derive(Default)]
struct Unsent {
    chunks: AtomicUsize,
    waiter: AtomicWaker,
}

struct Queued(Vec<u8>, Arc<Unsent>);

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.1.chunks.fetch_sub(1, SeqCst);
        self.1.waiter.wake();
    }
}

impl Stream {
    pub(crate) fn new(send: SendStream<Bytes>, receive: RecvStream) -> Self {
        Self { send, receive, unread: Bytes::new(), unsent: Arc::default() }
    }
}

impl Tunnel for Stream {
    fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.unsent.waiter.register(cx.waker());
        if self.unsent.chunks.load(SeqCst) == 0 { Poll::Ready(()) } else { Poll::Pending }
    }
}

fn broken(error: h2::Error) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, error)
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            let Some(chunk) = ready!(self.receive.poll_data(cx)) else { return Poll::Ready(Ok(())) };
            self.unread = chunk.map_err(broken)?;
        }
        let length = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(length));
        Poll::Ready(self.receive.flow_control().release_capacity(length).map_err(broken))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.send.reserve_capacity(buf.len());
        while self.send.capacity() == 0 && !buf.is_empty() {
            ready!(self.send.poll_capacity(cx)).ok_or(io::ErrorKind::BrokenPipe)?.map_err(broken)?;
        }
        let part = buf.get(..self.send.capacity()).unwrap_or(buf);
        self.unsent.chunks.fetch_add(1, SeqCst);
        let chunk = Bytes::from_owner(Queued(part.to_vec(), Arc::clone(&self.unsent)));
        Poll::Ready(self.send.send_data(chunk, false).map(|()| part.len()).map_err(broken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.send.send_data(Bytes::new(), true).map_err(broken))
    }
}
