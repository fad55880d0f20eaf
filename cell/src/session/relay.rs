//! Carries the streams that are not a terminal, each on a thread of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{FileType, SeekFrom};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;
use rustix::pipe::{PipeFlags, SpliceFlags};
use rustix::stdio::{stderr, stdin, stdout};

use super::Streams;
use crate::channel::Descriptors;

/// The smallest size of a pipe. At this size it has room only when it is empty.
const PAGE: usize = 4096;

pub(super) struct Relays {
    /// Closed to tell the input's thread that the cell is gone.
    cell_alive: OwnedFd,
    /// Each thread holds the other end until it is done.
    done: OwnedFd,
    loss: Loss,
}

/// The first failure that has cost the command some of its input or output. The command itself never sees one.
pub(super) type Loss = Arc<OnceLock<String>>;

impl Relays {
    pub(super) fn start(streams: Streams, mut ends: Descriptors) -> io::Result<Self> {
        let (cell_gone, cell_alive) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let (done, busy) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        let loss = Loss::default();
        if !streams.input_is_terminal {
            let pipe = ends.required()?;
            rustix::pipe::fcntl_setpipe_size(&pipe, PAGE)?;
            // Other errors come of an input that was never meant to be read, such as `nohup`'s.
            let is_loss = |errno| matches!(errno, Errno::IO | Errno::ISDIR | Errno::STALE);
            spawn(&busy, &loss, "read standard input", is_loss, move || feed(&pipe, &cell_gone))?;
        }
        let errors_have_pipe = !streams.errors_is_terminal && !streams.errors_join_output;
        // A reader that leaves, as `head` does, is the command's to notice.
        let is_loss = |errno| !matches!(errno, Errno::PIPE | Errno::CONNRESET);
        for (has_pipe, owners, task) in [
            (!streams.output_is_terminal, stdout(), "write standard output"),
            (errors_have_pipe, stderr(), "write standard error"),
        ] {
            if has_pipe {
                let pipe = ends.required()?;
                spawn(&busy, &loss, task, is_loss, move || drain(&pipe, owners))?;
            }
        }
        Ok(Self { cell_alive, done, loss })
    }

    /// Returns a descriptor that is ready once all that the cell wrote has been passed on.
    pub(super) fn finish(self) -> (OwnedFd, Loss) {
        drop(self.cell_alive);
        (self.done, self.loss)
    }
}

/// An error closes the relay's pipe, which is how the command learns of it.
fn spawn(
    busy: &OwnedFd,
    loss: &Loss,
    task: &'static str,
    is_loss: fn(Errno) -> bool,
    relay: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (busy, loss) = (busy.try_clone()?, Arc::clone(loss));
    let run = move || {
        if let Some(cause) = relay().err().filter(|cause| Errno::from_io_error(cause).is_none_or(is_loss)) {
            loss.get_or_init(|| format!("cannot {task}: {cause}"));
        }
        drop(busy);
    };
    thread::Builder::new().name("relay".into()).spawn(run).map(drop)
}

fn drain(pipe: &OwnedFd, owners: BorrowedFd<'_>) -> io::Result<()> {
    let mut buffer = vec![0; 16 * PAGE];
    loop {
        // If the reader leaves while the command is silent, its very next write has to fail.
        let mut ends = [PollFd::new(pipe, PollFlags::IN), PollFd::new(&owners, PollFlags::empty())];
        retry_on_intr(|| rustix::event::poll(&mut ends, None))?;
        if let [cells, readers] = ends.map(|end| end.revents())
            && cells.is_empty()
            && readers.intersects(PollFlags::ERR | PollFlags::HUP)
        {
            return Ok(());
        }
        match retry_on_intr(|| rustix::io::read(pipe, buffer.as_mut_slice()))? {
            0 => return Ok(()),
            length => write_all(owners, buffer.get(..length).unwrap_or_default())?,
        }
    }
}

/// Also for a descriptor that another program has left non-blocking.
pub(super) fn write_all(to: BorrowedFd<'_>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match retry_on_intr(|| rustix::io::write(to, bytes)) {
            Err(Errno::AGAIN) => {
                _ = retry_on_intr(|| rustix::event::poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?
            }
            written => bytes = bytes.get(written?..).unwrap_or_default(),
        }
    }
    Ok(())
}

/// Takes from the owner's input only what the command reads, so that the rest is left for the
/// next command of a script. Each page is first copied, and consumed once the cell has read it.
fn feed(pipe: &OwnedFd, cell_gone: &OwnedFd) -> io::Result<()> {
    let kind = FileType::from_raw_mode(rustix::fs::fstat(stdin())?.st_mode);
    let mut page = [0; PAGE];
    while wait_for(stdin(), PollFlags::IN, cell_gone)? {
        let copied = match kind {
            FileType::Fifo => retry_on_intr(|| rustix::pipe::tee(stdin(), pipe, PAGE, SpliceFlags::empty()))?,
            _ => {
                let length = retry_on_intr(|| peek(kind, &mut page))?;
                write_all(pipe.as_fd(), page.get(..length).unwrap_or_default()).map(|()| length)?
            }
        };
        let emptied = copied > 0 && wait_for(pipe.as_fd(), PollFlags::OUT, cell_gone)?;
        let unread = usize::try_from(rustix::io::ioctl_fionread(pipe)?).unwrap_or(copied);
        let consumed = if emptied { copied } else { copied.saturating_sub(unread) };
        if consumed > 0 && matches!(kind, FileType::Fifo | FileType::RegularFile | FileType::Socket) {
            retry_on_intr(|| rustix::io::read(stdin(), page.get_mut(..consumed).unwrap_or_default()))?;
        }
        if !emptied {
            break;
        }
    }
    Ok(())
}

/// Reads without consuming, where the kind of file allows it.
fn peek(kind: FileType, page: &mut [u8; PAGE]) -> rustix::io::Result<usize> {
    match kind {
        FileType::RegularFile => {
            rustix::io::pread(stdin(), page, rustix::fs::seek(stdin(), SeekFrom::Current(0))?)
        }
        FileType::Socket => rustix::net::recv(stdin(), page, RecvFlags::PEEK).map(|(length, _)| length),
        _ => rustix::io::read(stdin(), page),
    }
}

/// False if the cell has gone, or has closed the pipe that is waited on.
fn wait_for(stream: BorrowedFd<'_>, readiness: PollFlags, cell_gone: &OwnedFd) -> io::Result<bool> {
    let mut sources = [PollFd::new(&stream, readiness), PollFd::new(cell_gone, PollFlags::IN)];
    retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
    let [stream, gone] = sources.map(|source| source.revents());
    Ok(gone.is_empty() && !stream.contains(PollFlags::ERR))
}
