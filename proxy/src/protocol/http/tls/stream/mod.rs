//! A TLS server's stream that keeps no buffer while it is idle.
//!
//! rustls does all of the protocol, and this only moves its bytes. Its usual stream keeps 4 KiB for the next record,
//! which would be a third of what an idle connection costs.

#[cfg(test)]
mod tests;

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use rustls::ServerConfig;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::net::read_held;

/// What one record holds, and the most that it takes on the wire.
const MAX_PLAINTEXT: usize = 16 << 10;
const MAX_RECORD: usize = MAX_PLAINTEXT + 2048 + 5;
/// rustls joins a handshake message in place, from any number of records. No message is longer than 64 KiB.
const MAX_INCOMING: usize = (64 << 10) + MAX_RECORD;
const MIN_READ: usize = 4096;
const MAX_WRITE: usize = 4 * MAX_PLAINTEXT;

pub(in crate::protocol::http) struct TlsStream<S> {
    pub(in crate::protocol::http) socket: S,
    tls: UnbufferedServerConnection,
    /// Part of a record, or of a handshake message. Whole ones are always taken at once.
    incoming: Vec<u8>,
    decrypted: BytesMut,
    outgoing: Outgoing,
    has_heard_goodbye: bool,
    has_said_goodbye: bool,
    /// After an error from rustls, it is given nothing more.
    has_failed: bool,
}

/// Records that wait to be written.
#[derive(Default)]
struct Outgoing {
    space: Vec<u8>,
    unsent: Range<usize>,
}

#[derive(Clone, Copy)]
enum Message<'a> {
    Data(&'a [u8]),
    Goodbye,
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream<S> {
    pub(super) fn new(config: Arc<ServerConfig>, socket: S) -> Result<Self, rustls::Error> {
        let (incoming, decrypted, outgoing, has_heard_goodbye, has_said_goodbye, has_failed) =
            Default::default();
        let tls = UnbufferedServerConnection::new(config)?;
        Ok(Self {
            socket,
            tls,
            incoming,
            decrypted,
            outgoing,
            has_heard_goodbye,
            has_said_goodbye,
            has_failed,
        })
    }

    /// An error of TLS itself has the `rustls::Error` as its cause.
    pub(super) async fn handshake(&mut self) -> io::Result<()> {
        poll_fn(|cx| {
            loop {
                ready!(Pin::new(&mut *self).poll_flush(cx))?;
                if !self.tls.is_handshaking() {
                    return Poll::Ready(Ok(()));
                }
                ready!(self.poll_receive(cx, &mut ReadBuf::new(&mut [])))?;
            }
        })
        .await
    }

    pub(super) fn alpn_protocol(&self) -> Option<&[u8]> {
        self.tls.alpn_protocol()
    }

    /// Waits for data, and leaves it to be read. It is empty at the end of the stream.
    pub(in crate::protocol::http) async fn peek(&mut self) -> io::Result<&[u8]> {
        while self.decrypted.is_empty() && !self.has_heard_goodbye {
            poll_fn(|cx| self.poll_receive(cx, &mut ReadBuf::new(&mut []))).await?;
        }
        Ok(&self.decrypted)
    }

    /// Reads from the socket once. An end without TLS's goodbye is an error, since anyone could have cut the stream.
    fn poll_receive(&mut self, cx: &mut Context<'_>, reader: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.has_failed {
            return Poll::Ready(Err(failed_earlier()));
        }
        if self.incoming.len() >= MAX_INCOMING {
            return Poll::Ready(Err(invalid(rustls::InvalidMessage::HandshakePayloadTooLarge.into())));
        }
        self.incoming.reserve_exact(MAX_RECORD.saturating_sub(self.incoming.len()).max(MIN_READ));
        let received =
            poll_read_buf(Pin::new(&mut self.socket), cx, &mut self.incoming).map(|read| match read? {
                0 => Err(ErrorKind::UnexpectedEof.into()),
                // The alert is sent only if the socket takes it now.
                _ => self.advance(reader, None).inspect_err(|_| drop(self.poll_send(cx))),
            });
        if self.incoming.is_empty() {
            self.incoming = Vec::new();
        }
        received
    }

    /// Has rustls take each whole record, and then `message`. What `reader` has no room for is kept.
    fn advance(&mut self, reader: &mut ReadBuf<'_>, message: Option<Message<'_>>) -> io::Result<()> {
        if self.has_failed {
            return Err(failed_earlier());
        }
        loop {
            match self.step(reader, message) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    self.has_failed = true;
                    // rustls gives its alert before it looks at any further record.
                    while self.tls.wants_write() && self.step(reader, None).is_ok() {}
                    return Err(error);
                }
            }
        }
    }

    /// True when rustls has no more to do.
    fn step(&mut self, reader: &mut ReadBuf<'_>, message: Option<Message<'_>>) -> io::Result<bool> {
        let UnbufferedStatus { mut discard, state } = self.tls.process_tls_records(&mut self.incoming);
        let mut is_done = false;
        match (state.map_err(invalid)?, message) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record().transpose().map_err(invalid)? {
                    let (now, later) = record.payload.split_at(record.payload.len().min(reader.remaining()));
                    reader.put_slice(now);
                    self.decrypted.extend_from_slice(later);
                    discard += record.discard;
                }
            }
            (ConnectionState::EncodeTlsData(mut data), _) => {
                self.outgoing.append(|room| match data.encode(room) {
                    Err(EncodeError::InsufficientSize(size)) => Ok(Err(size.required_size)),
                    encoded => encoded.map(Ok).map_err(io::Error::other),
                })?
            }
            // It is queued, so it precedes whatever is encrypted next.
            (ConnectionState::TransmitTlsData(data), _) => data.done(),
            (ConnectionState::PeerClosed, _) => self.has_heard_goodbye = true,
            (ConnectionState::WriteTraffic(mut traffic), Some(message)) => {
                self.outgoing.append(|room| {
                    match match message {
                        Message::Data(data) => traffic.encrypt(data, room),
                        Message::Goodbye => traffic.queue_close_notify(room),
                    } {
                        Err(EncryptError::InsufficientSize(size)) => Ok(Err(size.required_size)),
                        encrypted => encrypted.map(Ok).map_err(io::Error::other),
                    }
                })?;
                is_done = true;
            }
            (
                ConnectionState::WriteTraffic(_)
                | ConnectionState::BlockedHandshake
                | ConnectionState::Closed,
                None,
            ) => {
                is_done = true;
            }
            // Early data is never accepted, and nothing can be sent in the other states.
            _ => return Err(ErrorKind::BrokenPipe.into()),
        }
        self.incoming.drain(..discard);
        Ok(is_done)
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Outgoing { space, unsent } = &mut self.outgoing;
        while let Some(bytes @ [_, ..]) = space.get(unsent.clone()) {
            match ready!(Pin::new(&mut self.socket).poll_write(cx, bytes))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => unsent.start += written,
            }
        }
        *unsent = 0..0;
        Poll::Ready(Ok(()))
    }
}

impl Outgoing {
    /// `write` gives the length that it wrote, or else the room that it needs.
    fn append(
        &mut self,
        mut write: impl FnMut(&mut [u8]) -> io::Result<Result<usize, usize>>,
    ) -> io::Result<()> {
        loop {
            match write(self.space.get_mut(self.unsent.end..).unwrap_or_default())? {
                Ok(length) => break self.unsent.end += length,
                Err(needed) => self.space.resize(self.unsent.end + needed, 0),
            }
        }
        Ok(())
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        if !self.decrypted.is_empty() {
            read_held(&mut self.decrypted, buf);
        }
        while room > 0 && buf.remaining() == room && !self.has_heard_goodbye {
            ready!(self.poll_receive(cx, buf))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_send(cx))?;
        let mut joined = Vec::new();
        let data = match bufs {
            [first, rest @ ..] if rest.is_empty() || first.len() >= MAX_PLAINTEXT => up_to(MAX_WRITE, first),
            // Small pieces share a record.
            _ => {
                joined.reserve_exact(MAX_WRITE.min(bufs.iter().map(|piece| piece.len()).sum()));
                bufs.iter()
                    .for_each(|piece| joined.extend_from_slice(up_to(MAX_WRITE - joined.len(), piece)));
                &joined
            }
        };
        self.advance(&mut ReadBuf::new(&mut []), Some(Message::Data(data)))?;
        // What the socket does not take now goes with the next write, or the flush.
        let _pending = self.poll_send(cx)?;
        Poll::Ready(Ok(data.len()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        self.outgoing = Outgoing::default();
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_said_goodbye {
            self.advance(&mut ReadBuf::new(&mut []), Some(Message::Goodbye))?;
            self.has_said_goodbye = true;
        }
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(match ready!(Pin::new(&mut self.socket).poll_shutdown(cx)) {
            // The client has closed already.
            Err(error) if error.kind() == ErrorKind::NotConnected => Ok(()),
            shut => shut,
        })
    }
}

fn up_to(length: usize, bytes: &[u8]) -> &[u8] {
    bytes.get(..length).unwrap_or(bytes)
}

fn invalid(error: rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error)
}

fn failed_earlier() -> io::Error {
    io::Error::new(ErrorKind::InvalidData, "TLS has failed on this connection")
}
