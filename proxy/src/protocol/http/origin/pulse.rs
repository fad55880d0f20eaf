//! What is known of a connection to an origin from beneath HTTP: when it was last heard, and how it ended.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use hyper::rt::{Sleep, Timer};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// An HTTP/2 connection that says nothing for this long after a request is pinged, and gets no more until it speaks.
const PING_AFTER: Duration = Duration::from_secs(3);
const PING_PATIENCE: Duration = Duration::from_secs(14);
/// hyper's own verdict on a ping, which would cut every stream, must never come.
pub(super) const NEVER: Duration = Duration::from_hours(24 * 365);

pub(super) struct Pulse {
    heard: Mutex<Instant>,
    is_doubted: AtomicBool,
    /// gRPC servers hang up on a client that pings again before they have answered a request.
    may_ping: AtomicBool,
    wants_ping: AtomicBool,
    pinger: AtomicWaker,
    /// TCP ended in good order, but TLS did not say goodbye.
    pub(super) ended_bare: AtomicBool,
}

impl Pulse {
    pub(super) fn new() -> Arc<Self> {
        let (is_doubted, may_ping, wants_ping, pinger, ended_bare) = Default::default();
        Arc::new(Self {
            heard: Mutex::new(Instant::now()),
            is_doubted,
            may_ping,
            wants_ping,
            pinger,
            ended_bare,
        })
    }

    pub(super) fn heard(&self) -> Instant {
        *self.heard.lock()
    }

    pub(super) fn is_doubted(&self) -> bool {
        self.is_doubted.load(Relaxed)
    }

    pub(super) fn answered(&self) {
        self.may_ping.store(true, Relaxed);
    }

    /// Returns if an HTTP/2 connection gives no sign of life after `asked`, even to a ping. TCP cannot tell that
    /// when a VPN or a proxy on the way goes on acknowledging.
    pub(super) async fn stays_silent(&self, asked: Instant) {
        tokio::time::sleep(PING_AFTER).await;
        if self.heard() < asked && self.may_ping.swap(false, Relaxed) {
            self.is_doubted.store(true, Relaxed);
            self.wants_ping.store(true, SeqCst);
            self.pinger.wake();
        }
        if self.is_doubted() {
            tokio::time::sleep(PING_PATIENCE).await;
            if self.heard() < asked {
                return;
            }
        }
        std::future::pending().await
    }
}

/// hyper pings only on a timer, so this one rings when a ping is wanted.
pub(super) struct PingTimer(pub(super) Arc<Pulse>);

struct UntilWanted(Option<Arc<Pulse>>);

impl Timer for PingTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        let has_pinged = deadline > Instant::now() + NEVER / 2;
        if has_pinged {
            self.0.wants_ping.store(false, SeqCst);
        }
        Box::pin(UntilWanted((!has_pinged).then(|| Arc::clone(&self.0))))
    }
}

impl Sleep for UntilWanted {}

impl Future for UntilWanted {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Some(pulse) = &self.0 else { return Poll::Pending };
        pulse.pinger.register(cx.waker());
        if pulse.wants_ping.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Keeps a [`Pulse`]. An origin may answer an upload early and close, so a failed write is reported only once all
/// that it sent has been read.
pub(super) struct Observed<S> {
    stream: S,
    pulse: Arc<Pulse>,
    failed_write: Option<ErrorKind>,
    has_ended: bool,
}

impl<S> Observed<S> {
    pub(super) fn new(stream: S, pulse: &Arc<Pulse>) -> Self {
        Self { stream, pulse: Arc::clone(pulse), failed_write: None, has_ended: false }
    }

    fn write<T>(
        &mut self,
        discarded: impl FnOnce() -> T,
        write: impl FnOnce(&mut S) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let kind = match self.failed_write {
            Some(kind) => kind,
            None => match ready!(write(&mut self.stream)) {
                Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                    *self.failed_write.insert(error.kind())
                }
                written => return Poll::Ready(written),
            },
        };
        Poll::Ready(if self.has_ended { Err(kind.into()) } else { Ok(discarded()) })
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Observed<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buf.remaining();
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        if buf.remaining() < room {
            *self.pulse.heard.lock() = Instant::now();
            self.pulse.is_doubted.store(false, Relaxed);
            return Poll::Ready(read);
        }
        self.has_ended = true;
        Poll::Ready(match read {
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => Err(error),
            // The write took the reset from the socket, which leaves what looks like a good end.
            _ if self.failed_write == Some(ErrorKind::ConnectionReset) => {
                Err(ErrorKind::ConnectionReset.into())
            }
            ended => {
                self.pulse.ended_bare.store(ended.is_err(), SeqCst);
                Ok(())
            }
        })
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Observed<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let all = || bufs.iter().map(|buf| buf.len()).sum();
        self.write(all, |stream| Pin::new(stream).poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(|| (), |stream| Pin::new(stream).poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.write(|| (), |stream| Pin::new(stream).poll_shutdown(cx))
    }
}
