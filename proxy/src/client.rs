//! The cell's end of a flow.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;

use crate::opening::{self, Opening};

/// A connection that ends in a reset unless it is shut down in good order, so that no error, cancelled
/// task or crash can pass for the end of a stream.
pub(crate) struct Client {
    pub(crate) stream: TcpStream,
    /// Bytes that were read to classify the flow. Reading gives them again.
    pub(crate) held: BytesMut,
    _place: Option<OwnedSemaphorePermit>,
}

impl Client {
    pub(crate) fn new(stream: TcpStream) -> Self {
        if let Err(error) = stream.set_nodelay(true).and_then(|()| stream.set_zero_linger()) {
            tracing::debug!(%error, "the client has already gone");
        }
        Self { stream, held: BytesMut::new(), _place: None }
    }

    /// Keeps a place among the cell's connections until this one is closed.
    pub(crate) fn holding(self, place: OwnedSemaphorePermit) -> Self {
        Self { _place: Some(place), ..self }
    }

    pub(crate) async fn opening(&mut self) -> Opening {
        opening::read(&self.stream, &mut self.held).await
    }
}

/// Undoes `set_zero_linger`, so that closing sends what is still queued and then a FIN.
pub(crate) fn close_in_order(stream: &TcpStream) -> io::Result<()> {
    Ok(set_socket_linger(stream, None)?)
}

impl AsyncRead for Client {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.held.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let length = self.held.len().min(buf.remaining());
        buf.put_slice(&self.held.split_to(length));
        if self.held.is_empty() {
            self.held = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        close_in_order(&self.stream)?;
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
