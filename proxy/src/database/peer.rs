//! One end of a connection while its login is made.

use std::io;
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::net::Duplex;

/// What a client may send ahead while the owner is asked.
const MAX_AHEAD: usize = 64 * 1024;
/// How long a refused client may go on sending before it reads why.
const LINGER: Duration = Duration::from_secs(2);

pub(crate) struct Peer<'a> {
    pub(super) stream: Box<dyn Duplex + 'a>,
    /// Read, and not yet taken.
    pub(crate) input: BytesMut,
}

impl<'a> Peer<'a> {
    pub(crate) fn new(stream: impl Duplex + 'a) -> Self {
        Self { stream: Box::new(stream), input: BytesMut::new() }
    }

    /// Reads nothing beyond `length`, so that no byte from before a TLS handshake can pass for one from after it.
    pub(crate) async fn take(&mut self, length: usize) -> io::Result<Bytes> {
        while self.input.len() < length {
            self.read(length - self.input.len()).await?;
        }
        Ok(self.input.split_to(length).freeze())
    }

    pub(crate) async fn take_array<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.take(N).await?.first_chunk().copied().ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// Adds up to `limit` bytes to the input. The stream's end is an error.
    pub(crate) async fn read(&mut self, limit: usize) -> io::Result<()> {
        self.input.reserve(limit);
        match self.stream.read_buf(&mut (&mut self.input).limit(limit)).await? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up")),
            _ => Ok(()),
        }
    }

    pub(crate) async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }

    pub(crate) async fn close(&mut self) -> io::Result<()> {
        self.stream.shutdown().await
    }

    pub(super) async fn hung_up(&mut self) {
        while self.input.len() < MAX_AHEAD {
            if self.read(1024).await.is_err() {
                return;
            }
        }
        std::future::pending().await
    }

    /// Sends `last`, and closes. What still comes is read, or the reset would fail the client's write first.
    pub(super) async fn part(&mut self, last: &[u8]) {
        let parting = async {
            self.send(last).await?;
            self.close().await?;
            tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await
        };
        if !matches!(timeout(LINGER, parting).await, Ok(Ok(_))) {
            tracing::debug!("a refused client did not stay to hear why");
        }
    }
}
