//! Carries the streams that are not a terminal, each on a thread of its own.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread;

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::PipeFlags;
use rustix::stdio::{stderr, stdout};

use super::Streams;
use super::input::feed;
use super::streams::write_all;
use crate::channel::Descriptors;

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
    let mut buffer = vec![0; 64 << 10];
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
