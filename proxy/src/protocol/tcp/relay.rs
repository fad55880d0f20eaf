//! Carries a passed-through flow in both directions, so that a reset on one side is a reset on the other.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use super::splice::{self, Broken, Pump};
use crate::checkpoint::{Checkpoint, Fault, Sni, Transfer};
use crate::net::{Client, Dialled, Opening, Stream, Watch, Watched, close_in_order, read_opening};

const TUNNEL_CHUNK: usize = 64 * 1024;

/// Why a relay stopped short.
pub(super) enum Stop {
    /// HTTP is parsed, since its `Host` could name any site on the server.
    Http,
    Refused(Fault),
    Broken,
}

impl From<io::Error> for Stop {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

pub(super) async fn relay(
    client: &mut Client,
    origin: &Dialled,
    transfer: &Transfer,
    checkpoint: &Checkpoint,
) -> Result<(), Stop> {
    origin.stream.set_zero_linger()?;
    match &mut client.stream {
        Stream::Socket(Watched { socket, .. }) => {
            let near = Near(socket);
            tokio::select! {
                biased;
                ended = both_ways(near, near, &mut client.held, origin, transfer, checkpoint) => ended?,
                _ = lost(socket, &transfer.progress.bytes_in) => return Err(Stop::Broken),
            }
            close_in_order(socket)?;
        }
        Stream::Tunnel(tunnel) => {
            let (from_cell, to_cell) = tokio::io::split(tunnel);
            Box::pin(both_ways(from_cell, to_cell, &mut client.held, origin, transfer, checkpoint)).await?;
        }
    }
    Ok(close_in_order(&origin.stream)?)
}

/// The origin may speak at once. The client's bytes wait until they have been classified.
async fn both_ways(
    mut from_cell: impl FromCell,
    mut to_cell: impl ToCell,
    held: &mut BytesMut,
    origin: &Dialled,
    transfer: &Transfer,
    checkpoint: &Checkpoint,
) -> Result<(), Stop> {
    let progress = &transfer.progress;
    // Writing consumes a reset, and a later read would then see a clean end.
    let origin_has_reset = AtomicBool::new(false);

    let outbound = async {
        admit(read_opening(&mut from_cell, held).await, transfer)?;
        let first = std::mem::take(held).freeze();
        match from_cell.pump(first, &origin.stream, Pump { count: &progress.bytes_out, checkpoint }).await {
            Ok(()) => splice::finish(&origin.stream)?,
            // What the origin said before its reset is still to be delivered.
            Err(Broken::Sink) => origin_has_reset.store(true, Relaxed),
            Err(Broken::Source) => return Err(Stop::Broken),
        }
        Ok(())
    };
    let inbound = async {
        let ended = to_cell
            .pump(origin.early.clone(), &origin.stream, Pump { count: &progress.bytes_in, checkpoint })
            .await;
        if ended.is_err() || origin_has_reset.load(Relaxed) {
            return Err(Stop::Broken);
        }
        Ok(to_cell.finish().await?)
    };
    tokio::select! {
        biased;
        ended = async { tokio::try_join!(outbound, inbound) } => ended?,
        _ = lost(&origin.stream, &progress.bytes_out) => return Err(Stop::Broken),
    };
    if origin_has_reset.into_inner() { Err(Stop::Broken) } else { Ok(()) }
}

/// Returns when the peer has stopped acknowledging. Poll it after whatever adds to `written`.
async fn lost(socket: &TcpStream, written: &AtomicU64) -> io::Error {
    let (mut watch, mut seen) = (Watch::default(), 0);
    poll_fn(|cx| {
        if std::mem::replace(&mut seen, written.load(Relaxed)) != seen {
            watch.wrote();
        }
        watch.poll_lost(socket, cx)
    })
    .await
}

fn admit(opening: Opening, transfer: &Transfer) -> Result<(), Stop> {
    let origin = transfer.origin();
    let is_https = opening.is_https(origin);
    transfer.is_other_protocol.store(!is_https, Relaxed);
    match opening {
        _ if is_https && !transfer.terms().passes_https() => Err(Stop::Http),
        Opening::Tls { server_name: Some(name), .. } => {
            Sni::check(Some(&name), origin).map(drop).map_err(Stop::Refused)
        }
        Opening::Tls { server_name: None, .. } | Opening::Other | Opening::Nothing => Ok(()),
        Opening::Http1 | Opening::Http2 => Err(Stop::Http),
        Opening::Malformed(flaw) => Err(Stop::Refused(flaw.into())),
        Opening::Reset => Err(Stop::Broken),
    }
}

/// Sends `first`, and then all that the cell sends. A socket is spliced, and a tunnel copied.
trait FromCell: AsyncRead + Unpin {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken>;
}

/// The same for what the origin sends.
trait ToCell {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken>;
    async fn finish(&mut self) -> io::Result<()>;
}

/// The cell's socket, which both directions and its watch share.
#[derive(Clone, Copy)]
struct Near<'a>(&'a TcpStream);

impl AsyncRead for Near<'_> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_read_buf(buf) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(drop)),
            }
        }
    }
}

impl FromCell for Near<'_> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken> {
        pump.run(first, self.0, origin).await
    }
}

impl ToCell for Near<'_> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken> {
        pump.run(first, origin, self.0).await
    }

    async fn finish(&mut self) -> io::Result<()> {
        splice::finish(self.0)
    }
}

impl<T: AsyncRead> FromCell for tokio::io::ReadHalf<T> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken> {
        splice::write_all(first, origin, pump.count).await?;
        let mut chunk = BytesMut::new();
        loop {
            chunk.reserve(TUNNEL_CHUNK);
            if self.read_buf(&mut chunk).await.map_err(|_| Broken::Source)? == 0 {
                return Ok(());
            }
            splice::write_all(chunk.split().freeze(), origin, pump.count).await?;
        }
    }
}

impl<T: AsyncWrite> ToCell for tokio::io::WriteHalf<T> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, pump: Pump<'_>) -> Result<(), Broken> {
        let mut chunk = first;
        loop {
            self.write_all(&chunk).await.map_err(|_| Broken::Sink)?;
            pump.count.fetch_add(chunk.len() as u64, Relaxed);
            chunk = splice::read(origin, TUNNEL_CHUNK).await?;
            if chunk.is_empty() {
                return Ok(());
            }
        }
    }

    async fn finish(&mut self) -> io::Result<()> {
        self.shutdown().await
    }
}
