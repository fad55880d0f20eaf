//! Carries a connection after its login: commands one way, and scrubbed replies the other.

use std::io;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::{BufMut, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::time::timeout;

use super::framing::{Commands, Replies, Scrubbed, second_login};
use super::{Account, Login, Peer, Session, Stop, take_over};
use crate::checkpoint::{Checkpoint, Clearance, Fault, Refusal, Reservation, Transfer};

/// How much is read at a time: as a rule, and in bulk while the cell has memory to spare.
const NARROW: usize = 4 << 10;
const WIDE: usize = 64 << 10;
/// How long the replies to earlier commands may hold up a refusal.
const LAST_REPLIES: Duration = Duration::from_secs(10);

/// A connection on which the origin has accepted cellgate's login.
pub(crate) struct LoggedIn {
    /// Its input goes to the client first.
    pub(crate) origin: Peer<'static>,
    pub(crate) address: Option<IpAddr>,
}

struct Relay<'a> {
    session: &'a Session<'a>,
    /// That of the database that is open.
    transfer: Mutex<Arc<Transfer>>,
    address: Option<IpAddr>,
    /// The client has been sent no part of a message without the rest.
    is_between: AtomicBool,
    /// Commands that had been scanned were not sent.
    is_cut_short: AtomicBool,
}

impl LoggedIn {
    pub(crate) async fn relay(
        self,
        session: &Session<'_>,
        clearance: Clearance,
        client: &mut Peer<'_>,
        mut commands: impl Commands,
        replies: impl Replies,
    ) -> Result<(), Stop> {
        let Self { mut origin, address } = self;
        let scrubber = clearance.snapshot().vault.scrubber(&session.origin().host);
        let out = Scrubbed::new(scrubber.map(|scrubber| scrubber.stream()));
        let transfer = Mutex::new(clearance.into_transfer());
        let relay = Relay { session, transfer, address, is_between: true.into(), is_cut_short: false.into() };
        let ((from_cell, to_cell), (from_origin, mut to_origin)) =
            (split(&mut client.stream), split(&mut origin.stream));
        let mut inbound = pin!(relay.inbound(from_origin, &mut origin.input, to_cell, replies, out));

        let ended = tokio::select! {
            biased;
            ended = &mut inbound => return relay.finish(ended),
            ended = relay.outbound(from_cell, &mut client.input, &mut to_origin, &mut commands) => ended,
        };
        let Err(stop) = ended else { return relay.finish(inbound.await) };
        let last = commands.last_command().filter(|_| !relay.is_cut_short.load(Relaxed));
        if let (Stop::Refused(_), Some(last)) = (&stop, last) {
            let answered = async { tokio::try_join!(send(&mut to_origin, &last), inbound) };
            timeout(LAST_REPLIES, answered).await.map(drop).unwrap_or_default();
        }
        // An error in the middle of a message would be read as its content.
        Err(if relay.is_between.load(Relaxed) { stop } else { Stop::Gone })
    }
}

impl Relay<'_> {
    fn finish(&self, ended: io::Result<()>) -> Result<(), Stop> {
        self.transfer.lock().progress.complete.store(ended.is_ok(), Relaxed);
        Ok(ended?)
    }

    async fn outbound(
        &self,
        mut from: impl AsyncRead + Unpin,
        input: &mut BytesMut,
        to: &mut (impl AsyncWrite + Unpin),
        commands: &mut impl Commands,
    ) -> Result<(), Stop> {
        let (mut reader, mut out) = (Reader::default(), BytesMut::new());
        loop {
            let scanned = commands.scan(input, &mut out);
            if !out.is_empty() {
                let charged = self.transfer.lock().charge(|| out.len());
                if let Some(charged) = charged {
                    // The origin may have part of a command, which nothing else may complete.
                    charged.await.inspect_err(|_| self.is_cut_short.store(true, Relaxed))?;
                }
                // What the origin said before it closed is still to be delivered.
                if send(to, &out).await.is_err() {
                    return Ok(());
                }
                self.transfer.lock().progress.bytes_out.fetch_add(out.len() as u64, Relaxed);
                out.clear();
            }
            match scanned.map_err(|fault| self.transfer.lock().fail(fault))? {
                Some(database) => Box::pin(self.open(&database)).await?,
                None if reader.read(&mut from, input, &mut out, self.session.checkpoint).await? => {}
                None => return to.shutdown().await.or(Ok(())),
            }
        }
    }

    /// Ends when the origin does, or has answered the last command.
    async fn inbound(
        &self,
        mut from: impl AsyncRead + Unpin,
        input: &mut BytesMut,
        mut to: impl AsyncWrite + Unpin,
        mut replies: impl Replies,
        mut out: Scrubbed,
    ) -> io::Result<()> {
        let mut reader = Reader::default();
        loop {
            let masked = out.masked();
            let goes_on = replies.scan(input, &mut out);
            if !out.bytes.is_empty() {
                {
                    let progress = &self.transfer.lock().progress;
                    progress.bytes_in.fetch_add(out.bytes.len() as u64, Relaxed);
                    progress.scrubbed.fetch_add(out.masked() - masked, Relaxed);
                }
                self.is_between.store(false, Relaxed);
                send(&mut to, &out.bytes).await?;
                out.bytes.clear();
            }
            self.is_between.store(replies.is_between(), Relaxed);
            if !goes_on {
                return Ok(());
            }
            if !reader.read(&mut from, input, &mut out.bytes, self.session.checkpoint).await? {
                let is_whole = input.is_empty() && replies.is_between();
                // The client may have left first, in good order.
                return if is_whole {
                    to.shutdown().await.or(Ok(()))
                } else {
                    Err(io::ErrorKind::UnexpectedEof.into())
                };
            }
        }
    }

    /// Decides on another database, under the login that has been made.
    async fn open(&self, database: &str) -> Result<(), Refusal> {
        let earlier = Arc::clone(&self.transfer.lock());
        let login = Login { database: Some(database), after: Some(&earlier), screen: |_: &Account| Ok(()) };
        let next = self.session.clear(login, None).await?.into_transfer();
        self.check_same_login(&earlier, &next).map_err(|fault| next.fail(fault))?;
        earlier.progress.complete.store(true, Relaxed);
        *self.transfer.lock() = next;
        Ok(())
    }

    fn check_same_login(&self, earlier: &Transfer, next: &Transfer) -> Result<(), Fault> {
        if !next.terms().keeps_login_of(earlier.terms()) {
            return Err(second_login("That database has another login. Opening it"));
        }
        take_over(next, self.address)
    }
}

async fn send(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}

/// Has wide buffers only while they fill, so that a pool of idle connections costs little.
#[derive(Default)]
struct Reader {
    latest: usize,
    wide: Option<Reservation>,
}

impl Reader {
    /// False at the end. Every message has its length, so TLS that ends without notice hides nothing.
    async fn read(
        &mut self,
        from: &mut (impl AsyncRead + Unpin),
        input: &mut BytesMut,
        out: &mut BytesMut,
        checkpoint: &Checkpoint,
    ) -> io::Result<bool> {
        if self.latest >= NARROW {
            self.wide = self.wide.take().or_else(|| checkpoint.spare_memory(3 * WIDE));
        } else if self.wide.take().is_some() {
            (*input, *out) = (BytesMut::from(&**input), BytesMut::new());
        }
        let limit = if self.wide.is_some() { WIDE } else { NARROW };
        input.reserve(limit);
        self.latest = match from.read_buf(&mut input.limit(limit)).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            read => read?,
        };
        Ok(self.latest > 0)
    }
}
