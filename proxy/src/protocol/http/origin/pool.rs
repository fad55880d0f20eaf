//! Idle and shared connections to origins.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use cellgate_certs::Verified;
use cellgate_policy_lang::{Origin, Scope};
use hyper::client::conn::{http1, http2};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::sync::{Mutex as Turnstile, OwnedMutexGuard};

use super::Transport;
use super::pulse::Pulse;
use super::rewind::Rewindable;
use crate::checkpoint::{Tasks, Width};
use crate::protocol::http::paced::Paced;

/// A connection that goes unused for one whole period is closed at the next.
const SWEEP_PERIOD: Duration = Duration::from_secs(30);
/// A request sent this close to the origin's own limit could cross its close on the way.
const IDLE_MARGIN: Duration = Duration::from_secs(1);
const MAX_IDLE_PER_KEY: usize = 1024;

/// Requests share connections only under one key. Its scope keeps one rule's secrets and addresses from
/// another's, even at an origin that ties a login to the connection.
#[derive(Clone, Eq, Hash, PartialEq)]
pub(super) struct PoolKey {
    pub(super) origin: Origin,
    pub(super) scope: Scope,
    pub(super) transport: Transport,
    pub(super) width: Width,
    /// A connection stays logged in as the certificate that it showed, though the secret has changed since.
    pub(super) certificate: Option<CertificateDer<'static>>,
}

/// An HTTP connection to an origin.
pub(super) struct Link {
    pub(super) sender: Sender,
    pub(super) pulse: Arc<Pulse>,
    pub(super) address: Option<IpAddr>,
    /// `None` without TLS.
    pub(super) verified: Option<Verified>,
}

pub(super) enum Sender {
    Http1(http1::SendRequest<Paced<Rewindable>>),
    Http2 {
        sender: http2::SendRequest<Paced<Rewindable>>,
        max_streams: Arc<AtomicUsize>,
        /// Held by the pool and by each lease, so its count is the streams in use, plus one.
        streams: Arc<()>,
    },
}

impl Link {
    fn share(&self) -> Option<Self> {
        let Sender::Http2 { sender, max_streams, streams } = &self.sender else { return None };
        let (sender, max_streams, streams) = (sender.clone(), Arc::clone(max_streams), Arc::clone(streams));
        Some(Self {
            sender: Sender::Http2 { sender, max_streams, streams },
            pulse: Arc::clone(&self.pulse),
            address: self.address,
            verified: self.verified.clone(),
        })
    }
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
            Self::Http2 { sender, max_streams, streams } => {
                !sender.is_closed() && Arc::strong_count(streams) <= max_streams.load(Relaxed)
            }
        }
    }

    fn is_busy(&self) -> bool {
        matches!(self, Self::Http2 { streams, .. } if Arc::strong_count(streams) > 1)
    }
}

#[derive(Default)]
pub(super) struct Pool(Mutex<HashMap<PoolKey, Arc<Mutex<Stock>>>>);

#[derive(Default)]
struct Stock {
    /// The most recently used comes last.
    kept: Vec<Kept>,
    speaks_http1: bool,
    lessons: Lessons,
    dialling: Arc<Turnstile<()>>,
}

/// What an origin's refusals have shown of it.
#[derive(Clone, Copy, Default)]
pub(super) struct Lessons {
    pub(super) demands_http1: bool,
    /// It takes fewer streams than a client may assume before it has said how many.
    pub(super) takes_few_streams: bool,
}

struct Kept {
    link: Link,
    used_since_sweep: bool,
    /// When the origin is about to close it, if it has said.
    expires: Option<Instant>,
}

/// The right to send one request on a connection.
pub(crate) struct Lease {
    pub(super) link: Link,
    /// It came from the pool, so the origin may have closed it or lost it meanwhile.
    pub(super) is_reused: bool,
    /// How long the origin keeps an idle connection, if it has said.
    pub(super) idle_limit: Option<Duration>,
    stock: Arc<Mutex<Stock>>,
}

impl Pool {
    pub(super) fn new(tasks: &Tasks) -> Arc<Self> {
        let pool = Arc::new(Self::default());
        tasks.spawn(Self::sweep(Arc::downgrade(&pool)));
        pool
    }

    pub(super) fn take(&self, key: &PoolKey, heard_since: Option<Instant>) -> Option<Lease> {
        let stock = Arc::clone(self.0.lock().get(key)?);
        let mut locked = stock.lock();
        let place = locked.kept.iter().rposition(|kept| kept.will_do(heard_since))?;
        let kept = locked.kept.get_mut(place)?;
        kept.used_since_sweep = true;
        let link = kept.link.share().unwrap_or_else(|| locked.kept.remove(place).link);
        drop(locked);
        Some(Lease { link, is_reused: true, idle_limit: None, stock })
    }

    /// Closes an idle connection that is being passed over, since some servers take only one at a time.
    pub(super) fn make_way(&self, key: &PoolKey) -> Lessons {
        let stock = self.stock(key.clone());
        let mut stock = stock.lock();
        let is_idle = |Kept { link, .. }: &Kept| link.sender.has_room() && !link.sender.is_busy();
        if let Some(place) = stock.kept.iter().position(is_idle) {
            stock.kept.remove(place);
        }
        stock.lessons
    }

    /// One dial at a time, until the origin is known to need a connection for each request.
    pub(super) async fn turn_to_dial(&self, key: &PoolKey) -> Option<OwnedMutexGuard<()>> {
        if matches!(key.transport, Transport::TlsHttp1 | Transport::PlainHttp1) {
            return None;
        }
        let stock = self.stock(key.clone());
        let dialling = Arc::clone(&stock.lock().dialling);
        let turn = dialling.lock_owned().await;
        (!stock.lock().speaks_http1).then_some(turn)
    }

    pub(super) fn admit(&self, key: PoolKey, link: Link) -> Lease {
        let stock = self.stock(key);
        match link.share() {
            Some(shared) => stock.lock().keep(shared, None),
            None => stock.lock().speaks_http1 = true,
        }
        Lease { link, is_reused: false, idle_limit: None, stock }
    }

    pub(super) fn clear(&self) {
        self.0.lock().clear();
    }

    fn stock(&self, key: PoolKey) -> Arc<Mutex<Stock>> {
        Arc::clone(self.0.lock().entry(key).or_default())
    }

    async fn sweep(pool: Weak<Self>) {
        loop {
            tokio::time::sleep(SWEEP_PERIOD).await;
            let Some(pool) = pool.upgrade() else { return };
            pool.0.lock().retain(|_, stock| {
                let mut locked = stock.lock();
                locked.kept.retain_mut(|Kept { link, used_since_sweep, .. }| {
                    (std::mem::take(used_since_sweep) || link.sender.is_busy()) && !link.sender.is_closed()
                });
                !locked.kept.is_empty() || Arc::strong_count(stock) > 1
            });
        }
    }
}

impl Kept {
    fn will_do(&self, heard_since: Option<Instant>) -> bool {
        let Link { sender, pulse, .. } = &self.link;
        sender.has_room()
            && !pulse.is_doubted()
            && heard_since.is_none_or(|since| pulse.heard() >= since)
            && self.expires.is_none_or(|expires| Instant::now() < expires)
    }
}

impl Stock {
    fn keep(&mut self, link: Link, expires: Option<Instant>) {
        if self.kept.len() >= MAX_IDLE_PER_KEY {
            self.kept.retain(|kept| !kept.link.sender.is_closed());
        }
        if self.kept.len() < MAX_IDLE_PER_KEY && !link.sender.is_closed() {
            self.kept.push(Kept { link, used_since_sweep: true, expires });
        }
    }
}

impl Lease {
    pub(crate) fn is_http1(&self) -> bool {
        matches!(self.link.sender, Sender::Http1(_))
    }

    pub(crate) fn verified(&self) -> Option<&Verified> {
        self.link.verified.as_ref()
    }

    /// Whether the origin has closed without TLS's goodbye.
    pub(crate) fn ended_bare(&self) -> bool {
        self.link.pulse.ended_bare.load(SeqCst)
    }

    /// Call once the response has been read to its end. Dropping an HTTP/1 lease closes its connection.
    pub(crate) fn give_back(self) {
        if self.is_http1() {
            let usable = self.idle_limit.map(|limit| limit.saturating_sub(IDLE_MARGIN).min(SWEEP_PERIOD * 2));
            let expires = usable.map(|usable| self.link.pulse.heard() + usable);
            self.stock.lock().keep(self.link, expires);
        }
    }

    /// Takes the connection out of the pool, with those that have been as silent since `asked`: whatever ended it
    /// may have ended them. Open streams carry on.
    pub(super) fn retire(self, asked: Instant) {
        let is_sound = |pulse: &Arc<Pulse>| !Arc::ptr_eq(pulse, &self.link.pulse) && pulse.heard() >= asked;
        self.stock.lock().kept.retain(|kept| is_sound(&kept.link.pulse));
    }

    /// The origin has refused a stream.
    pub(super) fn assume_few_streams(&self) {
        self.stock.lock().lessons.takes_few_streams = true;
    }

    /// The origin has answered `HTTP_1_1_REQUIRED`.
    pub(super) fn fall_back_to_http1(&self) {
        let mut stock = self.stock.lock();
        stock.lessons.demands_http1 = true;
        stock.kept.retain(|kept| matches!(kept.link.sender, Sender::Http1(_)));
    }
}
