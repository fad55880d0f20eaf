//! Finds a peer that has vanished, without cutting one that is only quiet or slow to read.
//!
//! The kernel's keep-alive covers a connection with nothing to send, and [`Watch`] covers the rest.
//! `TCP_USER_TIMEOUT` is no use for that: it also cuts a live peer whose window stays closed.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use nix::sys::socket::getsockopt;
use nix::{getsockopt_impl, sockopt_impl};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// An idle peer is probed after 5 seconds, and given up after 17.
const PROBE_AFTER: Duration = Duration::from_secs(5);
const PROBE_EVERY: Duration = Duration::from_secs(2);
const PROBES: u32 = 6;
/// A peer that owes an acknowledgement is given up at the first check after this.
const MAX_SILENCE: Duration = Duration::from_secs(14);
const CHECK_EVERY: Duration = Duration::from_secs(2);

pub(crate) fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_tcp_keepidle(stream, PROBE_AFTER)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_EVERY)?;
    sockopt::set_tcp_keepcnt(stream, PROBES)?;
    Ok(sockopt::set_socket_keepalive(stream, true)?)
}

/// Returns once the peer has all that was written, or never will. A reset before that would discard the rest.
pub async fn delivered(stream: &TcpStream) {
    let (mut pause, mut progress) = (Duration::from_millis(1), Progress::default());
    while progress.check(stream) == Delivery::UnderWay {
        sleep(pause).await;
        pause = CHECK_EVERY.min(pause * 2);
    }
}

/// Checks on a socket from a write until all is acknowledged. It costs an idle connection nothing.
#[derive(Default)]
pub(crate) struct Watch(Option<(Pin<Box<Sleep>>, Progress)>);

impl Watch {
    pub(crate) fn wrote(&mut self) {
        self.0.get_or_insert_with(|| (Box::pin(sleep(CHECK_EVERY)), Progress::default()));
    }

    pub(crate) fn poll_lost(&mut self, stream: &TcpStream, cx: &mut Context<'_>) -> Poll<io::Error> {
        while let Some((check, progress)) = &mut self.0 {
            ready!(check.as_mut().poll(cx));
            match progress.check(stream) {
                Delivery::Over => self.0 = None,
                Delivery::UnderWay => check.set(sleep(CHECK_EVERY)),
                Delivery::Unanswered => {
                    // Otherwise the kernel would go on sending a request that has been given up.
                    let closing = stream.set_zero_linger();
                    return Poll::Ready(closing.err().unwrap_or(rustix::io::Errno::TIMEDOUT.into()));
                }
            }
        }
        Poll::Pending
    }
}

/// A socket whose reads and writes fail once its peer has vanished.
pub(crate) struct Watched {
    pub(crate) socket: TcpStream,
    watch: Option<Watch>,
}

impl Watched {
    /// `socket` should have [`keep_alive`] set.
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self { socket, watch: Some(Watch::default()) }
    }

    /// For a peer on this machine, whose kernel says when it has gone.
    pub(crate) fn local(socket: TcpStream) -> Self {
        Self { socket, watch: None }
    }

    fn or_lost<T>(&mut self, cx: &mut Context<'_>, polled: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        match &mut self.watch {
            Some(watch) if polled.is_pending() => watch.poll_lost(&self.socket, cx).map(Err),
            _ => polled,
        }
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = Pin::new(&mut self.socket).poll_read(cx, buf);
        self.or_lost(cx, polled)
    }
}

impl AsyncWrite for Watched {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, watch } = &mut *self;
        // The reader may be waiting already, so the timer must wake this task from now on.
        if let Some(watch) = watch.as_mut().filter(|watch| watch.0.is_none()) {
            watch.wrote();
            if let Poll::Ready(lost) = watch.poll_lost(socket, cx) {
                return Poll::Ready(Err(lost));
            }
        }
        let polled = match bufs {
            // `send` has a shorter way through the kernel than `writev`.
            [only] => Pin::new(socket).poll_write(cx, only),
            _ => Pin::new(socket).poll_write_vectored(cx, bufs),
        };
        self.or_lost(cx, polled)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// What has become of the bytes written to a socket.
#[derive(Eq, PartialEq)]
enum Delivery {
    /// They have arrived, or the connection has ended.
    Over,
    UnderWay,
    Unanswered,
}

/// How many bytes had been acknowledged, and when that was first seen.
#[derive(Default)]
struct Progress(Option<([u32; 2], Instant)>);

impl Progress {
    fn check(&mut self, stream: &TcpStream) -> Delivery {
        const CLOSED: u8 = 7;
        let Ok(info) = getsockopt(stream, GetTcpInfo) else { return Delivery::Over };
        let acked = info.bytes_acked;
        self.0.take_if(|(before, _)| *before != acked);
        let stalled = self.0.get_or_insert_with(|| (acked, Instant::now())).1.elapsed();
        let silent = Duration::from_millis(info.last_ack_recv.into());
        // A peer with a closed window acknowledges nothing new and is probed ever more rarely, but answers each time.
        let is_ignored = (info.retransmits >= 2 && stalled.max(silent) >= MAX_SILENCE)
            || (info.probes >= 2 && silent >= MAX_SILENCE);
        if info.state == CLOSED || (info.unacked == 0 && info.notsent_bytes == 0) {
            Delivery::Over
        } else if is_ignored {
            Delivery::Unanswered
        } else {
            Delivery::UnderWay
        }
    }
}

/// The start of the kernel's `struct tcp_info`.
#[derive(Clone, Copy)]
#[repr(C)]
#[expect(unreachable_pub, reason = "the option that the macro declares is public")]
pub struct TcpInfo {
    state: u8,
    _ca_state: u8,
    retransmits: u8,
    probes: u8,
    _before_unacked: [u32; 5],
    unacked: u32,
    _before_last_ack: [u32; 7],
    last_ack_recv: u32,
    _before_bytes_acked: [u32; 15],
    bytes_acked: [u32; 2],
    _before_notsent: [u32; 4],
    notsent_bytes: u32,
}

sockopt_impl!(GetTcpInfo, GetOnly, libc::IPPROTO_TCP, libc::TCP_INFO, TcpInfo);
