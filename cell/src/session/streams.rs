//! The command's standard streams.
//!
//! None of the owner's descriptors enters the cell. Through `/proc/self/fd` a file opened for
//! reading can be reopened for writing, a socket is a way out, and a terminal can be typed into.
//! The cell gets pipes and a terminal of its own, and the supervisor carries the bytes.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::PipeFlags;
use rustix::pty::OpenptFlags;
use serde::{Deserialize, Serialize};

/// What the owner's streams are connected to.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct Streams {
    pub(super) input_is_terminal: bool,
    pub(super) output_is_terminal: bool,
    pub(super) errors_is_terminal: bool,
    /// Then they share a pipe, which keeps them in order.
    pub(super) errors_join_output: bool,
}

/// The command's ends.
pub(crate) struct Inside {
    pub(crate) input: OwnedFd,
    pub(crate) output: OwnedFd,
    pub(crate) errors: OwnedFd,
    pub(crate) terminal: Option<OwnedFd>,
}

impl Streams {
    pub(crate) fn of_this_process() -> Self {
        let id = |stream: &dyn AsFd| rustix::fs::fstat(stream).ok().map(|file| (file.st_dev, file.st_ino));
        Self {
            input_is_terminal: io::stdin().is_terminal(),
            output_is_terminal: io::stdout().is_terminal(),
            errors_is_terminal: io::stderr().is_terminal(),
            errors_join_output: id(&io::stdout()) == id(&io::stderr()),
        }
    }

    pub(crate) fn has_terminal(self) -> bool {
        self.input_is_terminal || self.output_is_terminal || self.errors_is_terminal
    }

    /// Also returns the supervisor's ends: of the terminal, then of each pipe in order.
    pub(crate) fn open_in_cell(self) -> io::Result<(Inside, Vec<OwnedFd>)> {
        let mut outside = Vec::new();
        let terminal = self.has_terminal().then(|| open_terminal(&mut outside)).transpose()?;
        let mut open = |is_terminal: bool, is_input: bool| match &terminal {
            Some(terminal) if is_terminal => terminal.try_clone(),
            _ => {
                let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                let (inner, outer) = if is_input { (reader, writer) } else { (writer, reader) };
                outside.push(outer);
                Ok(inner)
            }
        };
        let input = open(self.input_is_terminal, true)?;
        let output = open(self.output_is_terminal, false)?;
        let errors =
            if self.errors_join_output { output.try_clone()? } else { open(self.errors_is_terminal, false)? };
        Ok((Inside { input, output, errors, terminal }, outside))
    }
}

fn open_terminal(outside: &mut Vec<OwnedFd>) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let controller = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&controller)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&controller, flags)?;
    outside.push(controller);
    Ok(terminal)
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
