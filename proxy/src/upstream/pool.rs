//! Idle and shared connections to origins.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cellgate_policy_lang::{Origin, Scope};
use hyper::client::conn::{http1, http2};
use parking_lot::Mutex;
use tokio::sync::{Mutex as Turnstile, OwnedMutexGuard};

use super::Wire;
use super::rewind::Rewindable;
use crate::tasks::Tasks;

/// A connection that goes unused for one whole period is closed at the next.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
const MOST_IDLE_IN_A_LANE: usize = 1024;

/// Requests share connections only within a lane. Its scope keeps one rule's secrets and addresses from
/// another's, even at an origin that ties a login to the connection.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct Lane {
    pub(super) origin: Origin,
    pub(super) scope: Scope,
    pub(super) wire: Wire,
}

pub(super) struct Connection {
    pub(super) sender: Sender,
    pub(super) address: Option<IpAddr>,
}

pub(super) enum Sender {
    Http1(http1::SendRequest<Rewindable>),
    Http2 {
        sender: http2::SendRequest<Rewindable>,
        most_streams: Arc<AtomicUsize>,
        /// Held by the pool and by each lease, so its count is the streams in use, plus one.
        streams: Arc<()>,
    },
}

impl Sender {
    fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_closed(),
            Self::Http2 { sender, .. } => sender.is_closed(),
        }
    }

    fn has_room(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.is_ready(),
            Self::Http2 { sender, most_streams, streams } => {
                !sender.is_closed() && Arc::strong_count(streams) <= most_streams.load(Relaxed)
            }
        }
    }

    fn share(&self) -> Option<Self> {
        let Self::Http2 { sender, most_streams, streams } = self else { return None };
        Some(Self::Http2 {
            sender: sender.clone(),
            most_streams: Arc::clone(most_streams),
            streams: Arc::clone(streams),
        })
    }

    fn streams(&self) -> Option<&Arc<()>> {
        let Self::Http2 { streams, .. } = self else { return None };
        Some(streams)
    }
}

#[derive(Default)]
pub(super) struct Pool(Mutex<HashMap<Lane, Arc<Mutex<Stock>>>>);

#[derive(Default)]
struct Stock {
    /// The most recently used comes last.
    kept: Vec<Kept>,
    speaks_http1: bool,
    dialling: Arc<Turnstile<()>>,
}

struct Kept {
    connection: Connection,
    used_since_sweep: bool,
}

/// The right to send one request on a connection.
pub(crate) struct Lease {
    pub(super) sender: Sender,
    pub(super) address: Option<IpAddr>,
    stock: Arc<Mutex<Stock>>,
}

impl Pool {
    pub(super) fn new(tasks: &Tasks) -> Arc<Self> {
        let pool = Arc::new(Self::default());
        tasks.spawn(Self::sweep(Arc::downgrade(&pool)));
        pool
    }

    pub(super) fn take(&self, lane: &Lane) -> Option<Lease> {
        let stock = Arc::clone(self.0.lock().get(lane)?);
        let mut locked = stock.lock();
        let place = locked.kept.iter().rposition(|kept| kept.connection.sender.has_room())?;
        let kept = locked.kept.get_mut(place)?;
        kept.used_since_sweep = true;
        let address = kept.connection.address;
        let sender =
            kept.connection.sender.share().unwrap_or_else(|| locked.kept.remove(place).connection.sender);
        drop(locked);
        Some(Lease { sender, address, stock })
    }

    /// One dial at a time, until the origin is known to need a connection for each request.
    pub(super) async fn turn_to_dial(&self, lane: &Lane) -> Option<OwnedMutexGuard<()>> {
        if matches!(lane.wire, Wire::TlsHttp1 | Wire::PlainHttp1) {
            return None;
        }
        let stock = self.stock(lane.clone());
        let dialling = Arc::clone(&stock.lock().dialling);
        let turn = dialling.lock_owned().await;
        (!stock.lock().speaks_http1).then_some(turn)
    }

    pub(super) fn admit(&self, lane: Lane, connection: Connection) -> Lease {
        let Connection { sender, address } = connection;
        let stock = self.stock(lane);
        match sender.share() {
            Some(sender) => stock.lock().keep(Connection { sender, address }),
            None => stock.lock().speaks_http1 = true,
        }
        Lease { sender, address, stock }
    }

    fn stock(&self, lane: Lane) -> Arc<Mutex<Stock>> {
        Arc::clone(self.0.lock().entry(lane).or_default())
    }

    async fn sweep(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            let Some(pool) = pool.upgrade() else { return };
            pool.0.lock().retain(|_, stock| {
                let mut locked = stock.lock();
                locked.kept.retain_mut(|Kept { connection, used_since_sweep }| {
                    let is_busy =
                        connection.sender.streams().is_some_and(|streams| Arc::strong_count(streams) > 1);
                    (std::mem::take(used_since_sweep) || is_busy) && !connection.sender.is_closed()
                });
                !locked.kept.is_empty() || Arc::strong_count(stock) > 1
            });
        }
    }
}

impl Stock {
    fn keep(&mut self, connection: Connection) {
        if self.kept.len() >= MOST_IDLE_IN_A_LANE {
            self.kept.retain(|kept| !kept.connection.sender.is_closed());
        }
        if self.kept.len() < MOST_IDLE_IN_A_LANE && !connection.sender.is_closed() {
            self.kept.push(Kept { connection, used_since_sweep: true });
        }
    }
}

impl Lease {
    pub(crate) fn is_http1(&self) -> bool {
        matches!(self.sender, Sender::Http1(_))
    }

    /// Call once the response has been read to its end. Dropping an HTTP/1 lease closes its connection.
    pub(crate) fn give_back(self) {
        if self.is_http1() {
            self.stock.lock().keep(Connection { sender: self.sender, address: self.address });
        }
    }

    /// Takes a shared connection that is winding down out of the pool. Its open streams carry on.
    pub(super) fn retire(self) {
        let Some(retired) = self.sender.streams() else { return };
        let is_retired =
            |kept: &Kept| kept.connection.sender.streams().is_some_and(|own| Arc::ptr_eq(own, retired));
        self.stock.lock().kept.retain(|kept| !is_retired(kept));
    }
}
