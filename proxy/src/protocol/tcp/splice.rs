//! Moves bytes from one socket to another: by copying while they trickle, and inside the kernel once they pour.

use std::io::{self, ErrorKind::WouldBlock};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use bytes::{Buf, Bytes};
use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;
use tokio::net::TcpStream;

use crate::checkpoint::Checkpoint;

/// A read that fills this much shows a stream worth the two descriptors of a pipe.
const COPY_SIZE: usize = 16 * 1024;
const PIPE_SIZE: usize = 256 * 1024;

/// Which socket failed.
pub(super) enum Broken {
    Source,
    Sink,
}

/// One direction of a relay.
pub(super) struct Pump<'a> {
    pub(super) count: &'a AtomicU64,
    pub(super) checkpoint: &'a Checkpoint,
}

impl Pump<'_> {
    /// Sends `first`, then all that `source` gives until its end. An idle pump holds no buffer.
    pub(super) async fn run(self, first: Bytes, source: &TcpStream, sink: &TcpStream) -> Result<(), Broken> {
        write_all(first, sink, self.count).await?;
        loop {
            let chunk = read(source, COPY_SIZE).await?;
            let length = chunk.len();
            if length == 0 {
                return Ok(());
            }
            write_all(chunk, sink, self.count).await?;
            if length >= COPY_SIZE
                && let Some(_reserved) = self.checkpoint.spare_memory(PIPE_SIZE)
                && let Ok(pipe) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
            {
                return pour(source, pipe, sink, self.count).await;
            }
        }
    }
}

/// Passes on the end of a stream, and leaves the other direction open.
pub(super) fn finish(sink: &TcpStream) -> io::Result<()> {
    Ok(shutdown(sink, Shutdown::Write)?)
}

/// Empty at the stream's end.
pub(super) async fn read(source: &TcpStream, most: usize) -> Result<Bytes, Broken> {
    let read = || {
        let mut chunk = Vec::with_capacity(most);
        rustix::io::read(source, rustix::buffer::spare_capacity(&mut chunk))?;
        Ok(chunk.into())
    };
    source.async_io(Interest::READABLE, read).await.map_err(|_| Broken::Source)
}

pub(super) async fn write_all(mut chunk: Bytes, sink: &TcpStream, count: &AtomicU64) -> Result<(), Broken> {
    while !chunk.is_empty() {
        sink.writable().await.map_err(|_| Broken::Sink)?;
        match sink.try_write(&chunk) {
            Ok(written) => {
                count.fetch_add(written as u64, Relaxed);
                chunk.advance(written);
            }
            Err(error) if error.kind() == WouldBlock => {}
            Err(_) => return Err(Broken::Sink),
        }
    }
    Ok(())
}

/// The pipe is emptied after each read, so `EAGAIN` is always the socket's.
async fn pour(
    source: &TcpStream,
    (outlet, inlet): (std::os::fd::OwnedFd, std::os::fd::OwnedFd),
    sink: &TcpStream,
    count: &AtomicU64,
) -> Result<(), Broken> {
    if let Err(error) = fcntl_setpipe_size(&inlet, PIPE_SIZE) {
        tracing::debug!(%error, "splicing through a pipe of the default size");
    }
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    loop {
        let fill = || Ok(splice(source, None, &inlet, None, PIPE_SIZE, flags)?);
        let mut queued = source.async_io(Interest::READABLE, fill).await.map_err(|_| Broken::Source)?;
        if queued == 0 {
            return Ok(());
        }
        while queued > 0 {
            let drain = || Ok(splice(&outlet, None, sink, None, queued, flags)?);
            let written = sink.async_io(Interest::WRITABLE, drain).await.map_err(|_| Broken::Sink)?;
            count.fetch_add(written as u64, Relaxed);
            queued -= written;
        }
    }
}
