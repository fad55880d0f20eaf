//! One call that the broker makes in place of its caller, in as many attempts as the caller would have waited for.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Signal;

use super::Shared;
use super::message::{MAX_VECTORS, Message, low_half};
use crate::broker::{Address, Reply, Request, SendOptions};
use crate::identity::Thread;
use crate::seccomp::SocketCall;
use crate::sys;

/// Of a stream, in one attempt.
const MAX_PIECE: u64 = 1 << 18;
const MAX_DATAGRAM: u64 = 4 << 20;
/// The size of an `mmsghdr`, and where its `msg_len` is.
const BATCH_ENTRY: u64 = 64;
const BATCH_LENGTH_AT: u64 = 56;
/// Between attempts, and so between looks for a signal.
const PAUSES: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(20)];
/// The kernel turns this into a restart or `EINTR`, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

pub(super) struct Proxied {
    shared: Arc<Shared>,
    notification: libc::seccomp_notif,
    call: SocketCall,
    thread: Thread,
    socket: Socket,
    flags: i32,
    /// The message under way, and the socket file that its address was found to name.
    current: Option<(Message, Option<File>)>,
    sent_bytes: u64,
    sent_messages: u64,
}

/// The very socket that the call is made on, whatever its number comes to mean in the caller.
pub(super) struct Socket {
    pub(super) handle: OwnedFd,
    family: AddressFamily,
    kind: SocketType,
}

impl Socket {
    pub(super) fn new(handle: OwnedFd) -> io::Result<Self> {
        Ok(Self { family: sockopt::socket_domain(&handle)?, kind: sockopt::socket_type(&handle)?, handle })
    }

    /// Whether the kernel would look for a file, if the call's address were a path.
    pub(super) fn takes_paths(&self, call: SocketCall) -> bool {
        let has_peer = matches!(self.kind, SocketType::STREAM | SocketType::SEQPACKET);
        self.family == AddressFamily::UNIX
            && (matches!(call, SocketCall::Bind | SocketCall::Connect) || !has_peer)
    }
}

impl Proxied {
    pub(super) fn new(
        shared: Arc<Shared>,
        notification: libc::seccomp_notif,
        call: SocketCall,
        thread: Thread,
        socket: Socket,
    ) -> Self {
        let flags = match (call, notification.data.args) {
            (SocketCall::Bind | SocketCall::Connect, _) => 0,
            (SocketCall::SendMsg, [_, _, flags, ..]) | (_, [_, _, _, flags, ..]) => flags,
        };
        let flags = u32::try_from(low_half(flags)).unwrap_or(0).cast_signed();
        Self {
            shared,
            notification,
            call,
            thread,
            socket,
            flags,
            current: None,
            sent_bytes: 0,
            sent_messages: 0,
        }
    }

    /// Answers the caller, unless its call has to wait.
    pub(super) fn try_now(&mut self) -> bool {
        let mut result = self.attempt();
        // Within the cell, a TCP handshake is usually over by now.
        if self.has_to_wait(&result) && self.call == SocketCall::Connect {
            result = self.attempt();
        }
        let is_over = !self.has_to_wait(&result);
        if is_over {
            self.answer(result);
        }
        is_over
    }

    /// Blocks as the call would have: until it is done, its socket's timeout passes, or a signal arrives.
    pub(super) fn wait(mut self) {
        let timeout = sockopt::socket_timeout(&self.socket.handle, Timeout::Send).ok().flatten();
        let ([mut pause, longest], started, mut was_signalled) = (PAUSES, Instant::now(), false);
        loop {
            let (before, paused) = ((self.sent_messages, self.sent_bytes), Instant::now());
            let mut socket = [PollFd::new(&self.socket.handle, PollFlags::OUT)];
            rustix::event::poll(&mut socket, Timespec::try_from(pause).ok().as_ref()).ok();
            let result = self.attempt();
            if !self.has_to_wait(&result) {
                return self.answer(result);
            }
            if timeout.is_some_and(|timeout| started.elapsed() >= timeout) {
                let is_handshake = errno(&result) == Some(Errno::ALREADY);
                return self.answer(if is_handshake { Err(Errno::INPROGRESS.into()) } else { result });
            }
            let signals = self.thread.pending_signals().unwrap_or_default();
            // One for the whole process may be another thread's to take, which it would have done by the next look.
            if signals.for_thread || (signals.for_process && was_signalled) {
                let errno = if signals.for_thread && timeout.is_none() { ERESTARTSYS } else { libc::EINTR };
                return self.answer(Err(io::Error::from_raw_os_error(errno)));
            }
            was_signalled = signals.for_process;
            // A socket without a peer polls as ready while its target is full.
            if before == (self.sent_messages, self.sent_bytes) {
                std::thread::sleep(pause.saturating_sub(paused.elapsed()));
                pause = longest.min(pause * 2);
            }
        }
    }

    /// What was sent before an error is the result, as in the kernel.
    pub(super) fn answer(&self, result: io::Result<()>) {
        // A caller that a signal took away never heard of its first `connect`, and this may be its retry.
        let may_be_retry = self.call == SocketCall::Connect && !sys::confine::holds_through_signals();
        let result = match errno(&result) {
            Some(Errno::ISCONN) if may_be_retry => Ok(()),
            Some(Errno::ALREADY) if may_be_retry => Err(Errno::INPROGRESS.into()),
            _ => result,
        };
        let is_batch = self.call == SocketCall::SendMmsg;
        let has_partial_message = is_batch && self.sent_bytes > 0 && self.report_length().is_ok();
        let count =
            if is_batch { self.sent_messages + u64::from(has_partial_message) } else { self.sent_bytes };
        let listener = &self.shared.listener;
        // This fails only if the caller has been killed.
        let _ = match result {
            Err(cause) if count == 0 => {
                if self.raises_sigpipe(&cause) && listener.confirm(&self.notification).is_ok() {
                    rustix::process::kill_process(self.thread.0, Signal::PIPE).ok();
                }
                listener.fail(&self.notification, cause.raw_os_error().unwrap_or(libc::EACCES))
            }
            _ => listener.succeed(&self.notification, count.cast_signed()),
        };
    }

    fn raises_sigpipe(&self, cause: &io::Error) -> bool {
        let is_stream = self.socket.kind == SocketType::STREAM;
        is_stream && cause.kind() == io::ErrorKind::BrokenPipe && self.flags & libc::MSG_NOSIGNAL == 0
    }

    fn has_to_wait(&self, result: &io::Result<()>) -> bool {
        matches!(errno(result), Some(Errno::AGAIN | Errno::INPROGRESS | Errno::ALREADY))
            && self.flags & libc::MSG_DONTWAIT == 0
            && rustix::fs::fcntl_getfl(&self.socket.handle)
                .is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    /// Goes on from where the last attempt stopped.
    fn attempt(&mut self) -> io::Result<()> {
        // The kernel would go on reading the broker's copy after the call. Callers fall back on this error.
        if self.flags & libc::MSG_ZEROCOPY != 0 {
            return Err(Errno::NOBUFS.into());
        }
        let [_, _, batch, ..] = self.notification.data.args;
        let messages = if self.call == SocketCall::SendMmsg { low_half(batch).min(MAX_VECTORS) } else { 1 };
        while self.sent_messages < messages {
            let (message, file) = self.current.take().map_or_else(|| self.next_message(), Ok)?;
            let sent = self.send_piece(&message, file.as_ref());
            let length = message.length();
            self.current = Some((message, file));
            self.sent_bytes += sent?;
            if self.sent_bytes >= length || self.socket.kind != SocketType::STREAM {
                if self.call == SocketCall::SendMmsg {
                    self.report_length()?;
                    self.sent_bytes = 0;
                }
                (self.current, self.sent_messages) = (None, self.sent_messages + 1);
            }
        }
        Ok(())
    }

    fn next_message(&self) -> io::Result<(Message, Option<File>)> {
        let (thread, arguments) = (self.thread, self.notification.data.args);
        let message = match self.call {
            SocketCall::Bind | SocketCall::Connect => Message::of_connect(thread, arguments)?,
            SocketCall::SendTo => Message::of_sendto(thread, arguments)?,
            SocketCall::SendMsg | SocketCall::SendMmsg => Message::of_header(thread, self.header())?,
            SocketCall::Share => return Err(Errno::INVAL.into()),
        };
        let Some(path) = path_in(&message.address).filter(|_| self.socket.takes_paths(self.call)) else {
            return Ok((message, None));
        };
        let file = File::from(thread.open_by_path(&thread.locate(None, path.into())?)?);
        self.shared.own.lock().check(&file)?;
        Ok((message, Some(file)))
    }

    fn send_piece(&self, message: &Message, file: Option<&File>) -> io::Result<u64> {
        let room = if self.socket.kind == SocketType::STREAM { MAX_PIECE } else { MAX_DATAGRAM };
        if self.socket.kind != SocketType::STREAM && message.length() > room {
            return Err(Errno::MSGSIZE.into());
        }
        let data = message.data(self.thread, self.sent_bytes, room)?;
        self.shared.listener.confirm(&self.notification)?;

        // Descriptors and the like go with a stream's first bytes only.
        let is_first = self.sent_bytes == 0;
        let rights: Vec<BorrowedFd<'_>> =
            message.rights.iter().filter(|_| is_first).map(AsFd::as_fd).collect();
        let control = if is_first { message.control.clone() } else { Vec::new() };
        let request = Request {
            address: if file.is_some() { Address::File } else { Address::Given(message.address.clone()) },
            send: (self.call != SocketCall::Connect).then_some(SendOptions {
                flags: self.flags,
                control,
                rights: rights.len(),
            }),
        };
        let handles: Vec<_> = [self.socket.handle.as_fd()].into_iter().chain(file.map(AsFd::as_fd)).collect();
        let broker = self.shared.broker.lock();
        broker.send(&request, &handles)?;
        // Half a request would put every later one out of step.
        broker.send_frame(&data, &rights).inspect_err(|_| {
            rustix::net::shutdown(&*broker, rustix::net::Shutdown::Both).ok();
        })?;
        broker.receive::<Reply>()?.0.map(|count| count as u64).map_err(io::Error::from_raw_os_error)
    }

    fn header(&self) -> u64 {
        let [_, first, ..] = self.notification.data.args;
        first.wrapping_add(BATCH_ENTRY * self.sent_messages)
    }

    /// `sendmmsg` tells how much of each message went.
    fn report_length(&self) -> io::Result<()> {
        let length = u32::try_from(self.sent_bytes).unwrap_or(u32::MAX).to_ne_bytes();
        let place = usize::try_from(self.header().wrapping_add(BATCH_LENGTH_AT)).or(Err(Errno::FAULT))?;
        self.shared.listener.confirm(&self.notification)?;
        sys::process::write_memory(self.thread.0, place, &length)
    }
}

fn errno(result: &io::Result<()>) -> Option<Errno> {
    result.as_ref().err().and_then(Errno::from_io_error)
}

/// The path in a `sockaddr_un`. An abstract name has none, and the cell's network namespace contains it.
fn path_in(address: &[u8]) -> Option<&OsStr> {
    let (&family, name) = address.split_first_chunk()?;
    let path = name.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())?;
    (i32::from(u16::from_ne_bytes(family)) == libc::AF_UNIX).then(|| OsStr::from_bytes(path))
}
