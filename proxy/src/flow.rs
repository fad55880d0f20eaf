//! One connection from a cell, and the list of those that are open.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cellgate_policy_lang::{Caller, Origin};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::client::{Client, Stream};
use crate::journal::Clearance;
use crate::tasks::Tasks;

/// One TCP connection from a cell, wherever it was captured.
pub struct Flow {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
    pub(crate) cell: Option<Arc<str>>,
    pub(crate) client: Client,
}

/// A connection that another machine captured. It must keep the two ends of a stream apart: a shutdown is
/// read as the end, and a drop without one as an error.
pub trait Tunnel: AsyncRead + AsyncWrite + Send + Sync + Unpin + 'static {}

impl Flow {
    /// `origin` is what the caller dialled.
    pub fn new(caller: Caller, origin: Origin, stream: TcpStream) -> Self {
        Self { caller, origin, cell: None, client: Client::new(Stream::Socket(stream)) }
    }

    /// The same, for a connection that another machine captured. `cell` is what its records call its cell.
    pub fn tunnelled(cell: Arc<str>, caller: Caller, origin: Origin, stream: impl Tunnel) -> Self {
        Self { caller, origin, cell: Some(cell), client: Client::new(Stream::Tunnel(Box::new(stream))) }
    }

    /// Puts back bytes that were read from the stream before it became a flow.
    #[must_use]
    pub fn starting_with(mut self, bytes: &[u8]) -> Self {
        self.client.held.extend_from_slice(bytes);
        self
    }

    /// Ends the connection after one HTTP request, since a client of an HTTP proxy may send its next to any host.
    #[must_use]
    pub fn for_one_request(mut self) -> Self {
        self.client.is_for_one_request = true;
        self
    }
}

/// Who dialled what, and all that is under way for them.
pub(crate) struct Subject {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
    /// Which of a paired machine's cells it came from.
    pub(crate) cell: Option<Arc<str>>,
    /// Cutting these drops the connection, which resets it.
    pub(crate) tasks: Tasks,
    /// It only lives on to be told why.
    pub(crate) is_refused: AtomicBool,
    cleared: Mutex<Vec<Weak<Clearance>>>,
}

impl Subject {
    pub(crate) fn new(caller: Caller, origin: Origin, cell: Option<Arc<str>>, tasks: &Tasks) -> Arc<Self> {
        Arc::new(Self {
            caller,
            origin,
            cell,
            tasks: tasks.child(),
            is_refused: false.into(),
            cleared: Mutex::default(),
        })
    }

    pub(crate) fn remember(&self, clearance: &Arc<Clearance>) {
        let mut cleared = self.cleared.lock();
        cleared.retain(|earlier| earlier.strong_count() > 0);
        cleared.push(Arc::downgrade(clearance));
    }

    /// The relay or the requests that have not yet ended.
    pub(crate) fn under_way(&self) -> Vec<Arc<Clearance>> {
        self.cleared.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Bounds a cell's connections, and finds them when its policy changes.
pub(crate) struct OpenFlows {
    most: u32,
    room: Arc<Semaphore>,
    next: AtomicU64,
    subjects: Mutex<HashMap<u64, Arc<Subject>>>,
}

/// One connection's entry among them.
pub(crate) struct Place {
    flows: Arc<OpenFlows>,
    number: u64,
    _room: OwnedSemaphorePermit,
}

impl OpenFlows {
    pub(crate) fn new(most: u32) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(most as usize));
        Arc::new(Self { most, room, next: 0.into(), subjects: Mutex::default() })
    }

    pub(crate) fn most(&self) -> u32 {
        self.most
    }

    /// A DNS connection has no subject.
    pub(crate) fn enter(self: &Arc<Self>, subject: Option<&Arc<Subject>>) -> Option<Place> {
        let room = Arc::clone(&self.room).try_acquire_owned().ok()?;
        let number = self.next.fetch_add(1, Relaxed);
        self.subjects.lock().extend(subject.map(|subject| (number, Arc::clone(subject))));
        Some(Place { flows: Arc::clone(self), number, _room: room })
    }

    pub(crate) fn count(&self) -> usize {
        self.subjects.lock().len()
    }

    pub(crate) fn not_refused(&self) -> Vec<Arc<Subject>> {
        self.subjects.lock().values().filter(|subject| !subject.is_refused.load(Relaxed)).cloned().collect()
    }

    /// False if some are still open after `grace`.
    pub(crate) async fn all_end_within(&self, grace: Duration) -> bool {
        tokio::time::timeout(grace, self.room.acquire_many(self.most)).await.is_ok()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // Freed only after the lock is released.
        let _subject = self.flows.subjects.lock().remove(&self.number);
    }
}
