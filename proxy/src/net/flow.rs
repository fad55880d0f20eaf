//! A connection from a cell, as it is handed to the proxy.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::BytesMut;
use cellgate_policy_lang::{Caller, Origin};
use rustix::net::sockopt::set_socket_linger;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

use super::opening::{self, MAX_OPENING, Opening};
use super::{Watched, delivered, keep_alive};
use crate::checkpoint::Slot;

/// One TCP connection from a cell, wherever it was captured.
pub struct Flow {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
    pub(crate) cell: Option<Arc<str>>,
    pub(crate) guest: Option<IpAddr>,
    pub(crate) client: Client,
}

/// A connection that another machine captured. It must keep the two ends of a stream apart: a shutdown is
/// read as the end, and a drop without one as an error.
pub trait Tunnel: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static {
    /// Ready once a drop would discard nothing that has been written.
    fn poll_sent(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}

impl Flow {
    /// `origin` is what the caller dialled.
    pub fn new(caller: Caller, origin: Origin, stream: TcpStream) -> Self {
        // A program that is known by name runs on this machine.
        let is_local = matches!(caller, Caller::Known(_));
        let prepared = stream.set_nodelay(true).and_then(|()| stream.set_zero_linger());
        if let Err(error) = prepared.and_then(|()| if is_local { Ok(()) } else { keep_alive(&stream) }) {
            tracing::debug!(%error, "the client has already gone");
        }
        let stream = if is_local { Watched::local(stream) } else { Watched::new(stream) };
        Self { caller, origin, cell: None, guest: None, client: Client::new(Stream::Socket(stream)) }
    }

    /// The same, for a connection that another machine captured. `cell` is what its records call its cell.
    pub fn tunnelled(cell: Arc<str>, caller: Caller, origin: Origin, stream: impl Tunnel) -> Self {
        Self {
            caller,
            origin,
            cell: Some(cell),
            guest: None,
            client: Client::new(Stream::Tunnel(Box::new(stream))),
        }
    }

    /// Names the guest behind an interface that it came from, for its records.
    #[must_use]
    pub fn by_guest(self, guest: Option<IpAddr>) -> Self {
        Self { guest, ..self }
    }

    /// Puts back bytes that were read from the stream before it became a flow.
    #[must_use]
    pub fn starting_with(mut self, bytes: &[u8]) -> Self {
        self.client.held.extend_from_slice(bytes);
        self
    }

    /// Ends the connection after one HTTP request, since a client of an HTTP proxy may send its next to any host.
    #[must_use]
    pub fn for_one_request(mut self) -> Self {
        self.client.is_for_one_request = true;
        self
    }
}

/// A connection that ends in a reset unless it is shut down in good order, so that no error, cancelled
/// task or crash can pass for the end of a stream.
pub(crate) struct Client {
    pub(crate) stream: Stream,
    /// Bytes that were read to classify the flow. Reading gives them again.
    pub(crate) held: BytesMut,
    pub(crate) is_for_one_request: bool,
    /// Kept until the connection is closed.
    pub(crate) slot: Option<Slot>,
}

pub(crate) enum Stream {
    Socket(Watched),
    Tunnel(Box<dyn Tunnel>),
}

impl Client {
    fn new(stream: Stream) -> Self {
        Self { stream, held: BytesMut::new(), is_for_one_request: false, slot: None }
    }

    pub(crate) async fn opening(&mut self) -> Opening {
        opening::read(self.stream.either(), &mut self.held).await
    }

    /// Leaves it to be read. `None` if the client goes without a word.
    pub(crate) async fn first_byte(&mut self) -> Option<u8> {
        if self.held.is_empty() {
            self.held.reserve(1024);
            self.stream.either().read_buf(&mut self.held).await.ok()?;
        }
        self.held.first().copied()
    }

    /// Await this before a reset, which discards what the client has not yet received.
    pub(crate) async fn delivered(&mut self) {
        match &mut self.stream {
            Stream::Socket(Watched { socket, .. }) => delivered(socket).await,
            Stream::Tunnel(tunnel) => poll_fn(|cx| tunnel.poll_sent(cx)).await,
        }
    }

    /// Whether it closed with bytes unread, or before they came.
    pub(crate) fn has_reset(&self) -> bool {
        matches!(&self.stream, Stream::Socket(stream) if matches!(stream.socket.take_error(), Ok(Some(_))))
    }

    /// Returns when the client hangs up. What it sends meanwhile is held.
    pub(crate) async fn hung_up(&mut self) {
        while self.held.len() < MAX_OPENING {
            if !self.stream.either().read_buf(&mut self.held).await.is_ok_and(|length| length > 0) {
                return;
            }
        }
        std::future::pending().await
    }
}

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

impl Stream {
    fn either(&mut self) -> &mut dyn Duplex {
        match self {
            Self::Socket(socket) => socket,
            Self::Tunnel(tunnel) => tunnel,
        }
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
            return Pin::new(self.stream.either()).poll_read(cx, buf);
        }
        read_held(&mut self.held, buf);
        Poll::Ready(Ok(()))
    }
}

/// Moves what fits. The last of it frees the memory, which an idle connection would otherwise keep.
pub(crate) fn read_held(held: &mut BytesMut, buf: &mut ReadBuf<'_>) {
    buf.put_slice(&held.split_to(held.len().min(buf.remaining())));
    if held.is_empty() {
        *held = BytesMut::new();
    }
}

impl AsyncWrite for Client {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(self.stream.either()).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(self.stream.either()).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(self.stream.either()).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Stream::Socket(Watched { socket, .. }) = &self.stream {
            close_in_order(socket)?;
        }
        Pin::new(self.stream.either()).poll_shutdown(cx)
    }
}
