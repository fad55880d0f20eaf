//! Messages and descriptors between two of cellgate's processes, such as the supervisor and pid 1.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{CellError, Step};

/// The kernel's own limit.
const MAX_DESCRIPTORS: usize = 253;

/// What pid 1 tells the supervisor.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Report {
    /// With the DNS socket, the log of refused datagrams, and the TCP listeners.
    Wired,
    /// With the listeners of the forwarded ports.
    Forwarding,
    /// With the cell's `/proc`, the channels for inbound sockets and the mounter, and any seccomp listener, then any broker.
    Confined,
    /// With the supervisor's end of each stream.
    StreamsOpen,
    Stopped,
    Exited {
        code: u8,
        failure: Option<String>,
    },
    Failed {
        step: Step,
        errno: Option<i32>,
        message: String,
    },
}

impl Report {
    pub(crate) fn failure(error: CellError) -> Self {
        match error {
            CellError::Failed { step, cause } => {
                Self::Failed { step, errno: cause.raw_os_error(), message: cause.to_string() }
            }
            other => Self::Failed { step: Step::StartInit, errno: None, message: other.to_string() },
        }
    }
}

/// What the supervisor tells pid 1 while the command runs.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum SignalRequest {
    Command(i32),
    /// As a terminal would: to the whole foreground job.
    Job(i32),
}

/// What else the supervisor asks of pid 1 meanwhile, on a channel of its own.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Errand {
    /// It answers with a TCP socket of the cell's network.
    Socket { is_ipv6: bool },
    /// With a connection from `cellgate shell`. It does not answer.
    Shell,
}

/// One end of a socket pair that carries length-prefixed frames.
#[derive(Debug)]
pub struct Channel(UnixStream);

impl Channel {
    /// With the other end.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok((Self(ours), theirs.into()))
    }

    /// It blocks until the other end has room.
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        self.send_frame(&serde_json::to_vec(message)?, descriptors)
    }

    /// How long each later send or receive may take. After one has timed out, the channel is out of step.
    pub fn set_patience(&self, patience: Option<Duration>) -> io::Result<()> {
        self.0.set_read_timeout(patience).and_then(|()| self.0.set_write_timeout(patience))
    }

    /// It fails with `UnexpectedEof` once the other end has gone.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Descriptors)> {
        let (frame, descriptors) = self.receive_frame()?;
        Ok((serde_json::from_slice(&frame)?, descriptors))
    }

    /// The next report, or the error that pid 1 met while `step` was awaited.
    pub(crate) fn report(&self, step: Step) -> Result<(Report, Descriptors), CellError> {
        match self.receive() {
            Ok((Report::Failed { step, errno, message }, _)) => {
                let cause = errno.map_or_else(|| io::Error::other(message), io::Error::from_raw_os_error);
                Err(CellError::Failed { step, cause })
            }
            Ok(report) => Ok(report),
            Err(cause) => Err(CellError::Failed { step, cause }),
        }
    }

    pub(crate) fn send_frame(&self, frame: &[u8], descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(io::Error::other("too many descriptors for one message"));
        }
        let length = frame.len().to_ne_bytes();
        retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &[IoSlice::new(&length)], &mut control, SendFlags::NOSIGNAL)
        })?;
        (&self.0).write_all(frame)
    }

    pub(crate) fn receive_frame(&self) -> io::Result<(Vec<u8>, Descriptors)> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut length = [0; size_of::<usize>()];
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::WAITALL;
        let received = retry_on_intr(|| {
            rustix::net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut length)], &mut control, flags)
        })?;
        if received.bytes != length.len() {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the cell's first process is gone"));
        }
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        let mut frame = vec![0; usize::from_ne_bytes(length)];
        (&self.0).read_exact(&mut frame)?;
        let is_cut_short = received.flags.contains(ReturnFlags::CTRUNC);
        Ok((frame, Descriptors { rest: descriptors.into_iter(), is_cut_short }))
    }
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket.into())
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The descriptors that came with a message, in the order they were sent.
pub struct Descriptors {
    rest: std::vec::IntoIter<OwnedFd>,
    /// Some were lost, so one that is optional cannot be taken to be absent.
    is_cut_short: bool,
}

impl Descriptors {
    /// The next, unless there is none or some were lost.
    pub fn required(&mut self) -> io::Result<OwnedFd> {
        self.next()
            .filter(|_| !self.is_cut_short)
            .ok_or_else(|| io::Error::other("a descriptor was lost; raise `ulimit -n`"))
    }
}

impl From<Vec<OwnedFd>> for Descriptors {
    fn from(all: Vec<OwnedFd>) -> Self {
        Self { rest: all.into_iter(), is_cut_short: false }
    }
}

impl Iterator for Descriptors {
    type Item = OwnedFd;

    fn next(&mut self) -> Option<OwnedFd> {
        self.rest.next()
    }
}
