//! Relays a WebSocket after its handshake. Messages from the cell are never rewritten.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Bytes, BytesMut};
use cellgate_vault_adapter::Scrubber;
use http::Response;
use http::header::{SEC_WEBSOCKET_EXTENSIONS, UPGRADE};
use hyper::body::Incoming;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::scrub::{self, Frames};
use crate::BoxError;
use crate::checkpoint::{Fault, Transfer};

type Socket = TokioIo<Upgraded>;

const READ_SIZE: usize = 16 * 1024;
/// For each direction: what is read, and what TLS holds of what is written.
const BUFFERS: usize = 2 * (READ_SIZE + 64 * 1024);

/// Checks a 101, and gives the relay to run once the cell has been sent it.
pub(super) fn accept(
    cell: Option<OnUpgrade>,
    response: &mut Response<Incoming>,
    transfer: Arc<Transfer>,
    scrubber: Option<Arc<Scrubber>>,
) -> Result<impl Future<Output = ()> + use<>, Fault> {
    let is_websocket = response
        .headers()
        .get(UPGRADE)
        .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let Some(cell) = cell.filter(|_| is_websocket) else {
        return Err(Fault::unreachable(
            transfer.origin(),
            "it switched to a protocol that was not asked for",
        ));
    };
    if scrubber.is_some() && response.headers().contains_key(SEC_WEBSOCKET_EXTENSIONS) {
        return Err(scrub::unscannable(transfer.origin(), "a WebSocket extension that was not offered"));
    }
    transfer.keep_only(BUFFERS);
    let origin = hyper::upgrade::on(response);
    Ok(async move {
        match relay(cell, origin, &transfer, scrubber.map(Frames::new)).await {
            Ok(()) => transfer.progress.complete.store(true, Relaxed),
            Err(error) => tracing::debug!(%error, "a WebSocket broke off"),
        }
    })
}

async fn relay(
    cell: OnUpgrade,
    origin: OnUpgrade,
    transfer: &Arc<Transfer>,
    mut frames: Option<Frames>,
) -> Result<(), BoxError> {
    let (cell, origin) = tokio::try_join!(cell, origin)?;
    let (from_cell, to_cell) = tokio::io::split(TokioIo::new(cell));
    let (from_origin, to_origin) = tokio::io::split(TokioIo::new(origin));
    let progress = &transfer.progress;

    let outbound = pump(from_cell, to_origin, |chunk: Bytes| async {
        if let Some(charged) = transfer.charge(|| chunk.len()) {
            charged.await.map_err(|_| io::Error::other("the upload limit was reached"))?;
        }
        progress.bytes_out.fetch_add(chunk.len() as u64, Relaxed);
        Ok(chunk)
    });
    let mut scrub = |chunk: Bytes| {
        progress.bytes_in.fetch_add(chunk.len() as u64, Relaxed);
        let Some(frames) = &mut frames else { return Ok(chunk) };
        let before = frames.masked();
        let scrubbed = frames.push(chunk);
        progress.scrubbed.fetch_add(frames.masked() - before, Relaxed);
        scrubbed
    };
    let inbound = pump(from_origin, to_cell, |chunk| std::future::ready(scrub(chunk)));
    tokio::try_join!(outbound, inbound)?;
    Ok(())
}

async fn pump<F: Future<Output = io::Result<Bytes>>>(
    mut source: ReadHalf<Socket>,
    mut sink: WriteHalf<Socket>,
    mut pass: impl FnMut(Bytes) -> F,
) -> io::Result<()> {
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(READ_SIZE);
        match source.read_buf(&mut buffer).await {
            Ok(0) => break,
            // Many peers skip TLS's own goodbye. WebSocket has one too, and its absence still shows.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
            read => read?,
        };
        sink.write_all(&pass(buffer.split().freeze()).await?).await?;
        sink.flush().await?;
    }
    if let Err(error) = sink.shutdown().await {
        tracing::debug!(%error, "a WebSocket's other side had closed first");
    }
    Ok(())
}
