//! Takes from the owner's standard input only what the command reads, so that the rest is left for the next command
//! of a script. Each batch is first copied, and consumed once the cell has read it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::{ioctl_fionread, retry_on_intr};
use rustix::net::RecvFlags;
use rustix::pipe::{SpliceFlags, fcntl_setpipe_size};
use rustix::stdio::stdin;

use super::streams::write_all;

/// The smallest size of a pipe. At this size it has room only when it is empty.
const PAGE: usize = 4096;
const MAX_BATCH: usize = 256 << 10;
/// A command that reads a batch in this time gets a larger one.
const QUICK: Duration = Duration::from_millis(20);
/// The kernel says when a full pipe gets room, but not when it gets empty. So a larger one is looked at again.
const FIRST_PAUSE: Duration = Duration::from_micros(50);
const MAX_PAUSE: Duration = Duration::from_millis(200);

pub(super) fn feed(pipe: &OwnedFd, cell_gone: &OwnedFd) -> io::Result<()> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(stdin())?.st_mode);
    let null = File::options().write(true).open("/dev/null")?;
    let (mut size, mut most, mut buffer) = (fcntl_setpipe_size(pipe, PAGE)?, PAGE, Vec::new());
    while wait_for(stdin(), PollFlags::IN, cell_gone)? {
        let wanted = 1 << waiting_in(stdin()).unwrap_or(0).clamp(PAGE, most).ilog2();
        if wanted != size {
            size = fcntl_setpipe_size(pipe, wanted).unwrap_or(size);
        }
        let began = Instant::now();
        let copied = if kind == FileType::Fifo {
            retry_on_intr(|| rustix::pipe::tee(stdin(), pipe, size, SpliceFlags::empty()))?
        } else {
            buffer.resize(size, 0);
            let length = retry_on_intr(|| peek(kind, &mut buffer))?;
            write_all(pipe.as_fd(), buffer.get(..length).unwrap_or_default()).map(|()| length)?
        };
        let is_emptied = copied > 0 && wait_until_empty(pipe, cell_gone)?;
        let read = if is_emptied { copied } else { copied.saturating_sub(waiting_in(pipe.as_fd())?) };
        match kind {
            _ if read == 0 => {}
            FileType::Fifo => {
                retry_on_intr(|| {
                    rustix::pipe::splice(stdin(), None, &null, None, read, SpliceFlags::empty())
                })?;
            }
            FileType::RegularFile | FileType::Socket => {
                retry_on_intr(|| rustix::io::read(stdin(), buffer.get_mut(..read).unwrap_or_default()))?;
            }
            _ => {}
        }
        if !is_emptied {
            break;
        }
        most = if began.elapsed() < QUICK { (2 * size).max(most).min(MAX_BATCH) } else { PAGE };
        if kind == FileType::Fifo
            && size == 8 * PAGE
            && rustix::pipe::fcntl_getpipe_size(stdin())? < 2 * MAX_BATCH
        {
            // So that its writer can run a batch ahead. Without that it is only slower.
            fcntl_setpipe_size(stdin(), 2 * MAX_BATCH).ok();
        }
    }
    Ok(())
}

fn waiting_in(stream: BorrowedFd<'_>) -> io::Result<usize> {
    ioctl_fionread(stream)?.try_into().map_err(io::Error::other)
}

/// Reads without consuming, where the kind of file allows it.
fn peek(kind: FileType, buffer: &mut [u8]) -> rustix::io::Result<usize> {
    match kind {
        FileType::RegularFile => {
            rustix::io::pread(stdin(), buffer, rustix::fs::seek(stdin(), SeekFrom::Current(0))?)
        }
        FileType::Socket => rustix::net::recv(stdin(), buffer, RecvFlags::PEEK).map(|(length, _)| length),
        _ => rustix::io::read(stdin(), buffer),
    }
}

/// False if the cell has gone, or has closed the pipe.
fn wait_until_empty(pipe: &OwnedFd, cell_gone: &OwnedFd) -> io::Result<bool> {
    let mut pause = FIRST_PAUSE;
    while wait_for(pipe.as_fd(), PollFlags::OUT, cell_gone)? {
        if waiting_in(pipe.as_fd())? == 0 {
            return Ok(true);
        }
        let limit = Timespec::try_from(pause).ok();
        retry_on_intr(|| poll(&mut [PollFd::new(cell_gone, PollFlags::IN)], limit.as_ref()))?;
        pause = MAX_PAUSE.min(2 * pause);
    }
    Ok(false)
}

/// False if the cell has gone, or has closed the pipe that is waited on.
fn wait_for(stream: BorrowedFd<'_>, readiness: PollFlags, cell_gone: &OwnedFd) -> io::Result<bool> {
    let mut sources = [PollFd::new(&stream, readiness), PollFd::new(cell_gone, PollFlags::IN)];
    retry_on_intr(|| poll(&mut sources, None))?;
    let [stream, gone] = sources.map(|source| source.revents());
    Ok(gone.is_empty() && !stream.contains(PollFlags::ERR))
}
