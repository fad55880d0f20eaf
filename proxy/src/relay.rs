//! Carries a passed-through flow in both directions, so that a reset on one side is a reset on the other.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use bytes::{Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::client::{Client, Stream, close_in_order};
use crate::fault::Fault;
use crate::intercept::check_server_name;
use crate::journal::Clearance;
use crate::opening::{self, Opening};
use crate::splice::{self, Broken};
use crate::upstream::Dialled;

const TUNNEL_CHUNK: usize = 64 * 1024;

/// Why a relay stopped short.
pub(crate) enum Stop {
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

pub(crate) async fn relay(client: &mut Client, origin: &Dialled, clearance: &Clearance) -> Result<(), Stop> {
    origin.stream.set_zero_linger()?;
    match &mut client.stream {
        Stream::Socket(socket) => {
            let (from_cell, to_cell) = socket.split();
            both_ways(from_cell, to_cell, &mut client.held, origin, clearance).await?;
            close_in_order(socket)?;
        }
        Stream::Tunnel(tunnel) => {
            let (from_cell, to_cell) = tokio::io::split(tunnel);
            Box::pin(both_ways(from_cell, to_cell, &mut client.held, origin, clearance)).await?;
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
    clearance: &Clearance,
) -> Result<(), Stop> {
    let outcome = &clearance.outcome;
    // Writing consumes a reset, and a later read would then see a clean end.
    let origin_has_reset = AtomicBool::new(false);

    let outbound = async {
        admit(opening::read(&mut from_cell, held).await, clearance)?;
        let first = std::mem::take(held).freeze();
        match from_cell.pump(first, &origin.stream, &outcome.bytes_out).await {
            Ok(()) => splice::finish(&origin.stream)?,
            // What the origin said before its reset is still to be delivered.
            Err(Broken::Sink) => origin_has_reset.store(true, Relaxed),
            Err(Broken::Source) => return Err(Stop::Broken),
        }
        Ok(())
    };
    let inbound = async {
        let ended = to_cell.pump(origin.early.clone(), &origin.stream, &outcome.bytes_in).await;
        if ended.is_err() || origin_has_reset.load(Relaxed) {
            return Err(Stop::Broken);
        }
        Ok(to_cell.shutdown().await?)
    };
    tokio::try_join!(outbound, inbound)?;
    if origin_has_reset.into_inner() { Err(Stop::Broken) } else { Ok(()) }
}

fn admit(opening: Opening, clearance: &Clearance) -> Result<(), Stop> {
    let origin = clearance.origin();
    let is_https = opening.is_https(origin);
    clearance.is_other_protocol.store(!is_https, Relaxed);
    match opening {
        _ if is_https && !clearance.permit().passes_https() => Err(Stop::Http),
        Opening::Tls { server_name: Some(name), .. } => {
            check_server_name(&name, origin).map_err(Stop::Refused)
        }
        Opening::Tls { server_name: None, .. } | Opening::Other | Opening::Nothing => Ok(()),
        Opening::Http1 | Opening::Http2 => Err(Stop::Http),
        Opening::Malformed(flaw) => Err(Stop::Refused(flaw.into())),
        Opening::Reset => Err(Stop::Broken),
    }
}

/// Sends `first`, and then all that the cell sends. A socket is spliced, and a tunnel copied.
trait FromCell: AsyncRead + Unpin {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken>;
}

/// The same for what the origin sends.
trait ToCell: AsyncWrite + Unpin {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken>;
}

impl FromCell for ReadHalf<'_> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
        splice::pump(first, self.as_ref(), origin, count).await
    }
}

impl ToCell for WriteHalf<'_> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
        splice::pump(first, origin, self.as_ref(), count).await
    }
}

impl<T: AsyncRead> FromCell for tokio::io::ReadHalf<T> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
        splice::write_all(first, origin, count).await?;
        let mut chunk = BytesMut::new();
        loop {
            chunk.reserve(TUNNEL_CHUNK);
            if self.read_buf(&mut chunk).await.map_err(|_| Broken::Source)? == 0 {
                return Ok(());
            }
            splice::write_all(chunk.split().freeze(), origin, count).await?;
        }
    }
}

impl<T: AsyncWrite> ToCell for tokio::io::WriteHalf<T> {
    async fn pump(&mut self, first: Bytes, origin: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
        let mut chunk = first;
        loop {
            self.write_all(&chunk).await.map_err(|_| Broken::Sink)?;
            count.fetch_add(chunk.len() as u64, Relaxed);
            chunk = splice::read(origin, TUNNEL_CHUNK).await?;
            if chunk.is_empty() {
                return Ok(());
            }
        }
    }
}
