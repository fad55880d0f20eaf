//! Relays a WebSocket after its handshake. Messages from the cell are never rewritten, and are held back until
//! they are whole if rules look into them.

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

use super::buffer::{Buffer, max_examined};
use super::held::too_large;
use super::scrub::{self, Frames};
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Fault, Transfer};
use crate::read::messages::{Messages, Whole};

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
    examiner: Option<Arc<Checkpoint>>,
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
    if (scrubber.is_some() || examiner.is_some()) && response.headers().contains_key(SEC_WEBSOCKET_EXTENSIONS)
    {
        return Err(scrub::unscannable(transfer.origin(), "a WebSocket extension that was not offered"));
    }
    transfer.keep_only(BUFFERS);
    let origin = hyper::upgrade::on(response);
    Ok(async move {
        match relay(cell, origin, &transfer, scrubber.map(Frames::new), examiner.map(Examiner::new)).await {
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
    mut examiner: Option<Examiner>,
) -> Result<(), BoxError> {
    let (cell, origin) = tokio::try_join!(cell, origin)?;
    let (from_cell, to_cell) = tokio::io::split(TokioIo::new(cell));
    let (from_origin, to_origin) = tokio::io::split(TokioIo::new(origin));
    let progress = &transfer.progress;

    let outbound = async {
        let mut pump = Pump::new(from_cell, to_origin);
        while let Some(mut chunk) = pump.read().await? {
            if let Some(examiner) = &mut examiner {
                let passed = examiner.push(&chunk, transfer).await.map_err(|fault| transfer.fail(fault));
                chunk = passed.map_err(|_| io::Error::other("a message was refused"))?;
            }
            if let Some(charged) = transfer.charge(|| chunk.len()) {
                charged.await.map_err(|_| io::Error::other("the upload limit was reached"))?;
            }
            progress.bytes_out.fetch_add(chunk.len() as u64, Relaxed);
            pump.write(&chunk).await?;
        }
        io::Result::Ok(())
    };
    let mut scrub = |chunk: Bytes| {
        progress.bytes_in.fetch_add(chunk.len() as u64, Relaxed);
        let Some(frames) = &mut frames else { return Ok(chunk) };
        let before = frames.masked();
        let scrubbed = frames.push(chunk);
        progress.scrubbed.fetch_add(frames.masked() - before, Relaxed);
        scrubbed
    };
    let inbound = async {
        let mut pump = Pump::new(from_origin, to_cell);
        while let Some(chunk) = pump.read().await? {
            pump.write(&scrub(chunk)?).await?;
        }
        Ok(())
    };
    tokio::try_join!(outbound, inbound)?;
    Ok(())
}

/// One direction.
struct Pump {
    source: ReadHalf<Socket>,
    sink: WriteHalf<Socket>,
    buffer: BytesMut,
}

impl Pump {
    fn new(source: ReadHalf<Socket>, sink: WriteHalf<Socket>) -> Self {
        Self { source, sink, buffer: BytesMut::new() }
    }

    /// At the end, it closes the sink too.
    async fn read(&mut self) -> io::Result<Option<Bytes>> {
        self.buffer.reserve(READ_SIZE);
        match self.source.read_buf(&mut self.buffer).await {
            Ok(1..) => return Ok(Some(self.buffer.split().freeze())),
            // Many peers skip TLS's own goodbye. WebSocket has one too, and its absence still shows.
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            _ => {}
        }
        if let Err(error) = self.sink.shutdown().await {
            tracing::debug!(%error, "a WebSocket's other side had closed first");
        }
        Ok(None)
    }

    async fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sink.write_all(bytes).await?;
        self.sink.flush().await
    }
}

/// Holds each of the cell's messages until the rules have seen it.
struct Examiner {
    checkpoint: Arc<Checkpoint>,
    held: Buffer,
    messages: Messages,
}

impl Examiner {
    fn new(checkpoint: Arc<Checkpoint>) -> Self {
        Self { checkpoint, held: Buffer::default(), messages: Messages::default() }
    }

    /// Gives the frames that may now go.
    async fn push(&mut self, chunk: &[u8], transfer: &Transfer) -> Result<Bytes, Fault> {
        let (checkpoint, mut passed) = (&*self.checkpoint, 0);
        if self.held.bytes.len() + chunk.len() > max_examined(checkpoint) {
            return Err(too_large(max_examined(checkpoint)).into());
        }
        self.held.push(chunk, checkpoint).await?;
        while let Some(Whole { length, message }) =
            self.messages.read(self.held.bytes.get(passed..).unwrap_or_default())?
        {
            message.map_or(Ok(()), |message| checkpoint.check_message(transfer, &message))?;
            passed += length;
        }
        if passed == 0 {
            return Ok(Bytes::new());
        }
        let mut all = self.held.freeze();
        self.held.push(&all.split_off(passed), checkpoint).await?;
        Ok(all)
    }
}
