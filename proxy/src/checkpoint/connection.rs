//! One connection from a cell, and the list of those that are open.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cellgate_policy_lang::{Caller, Origin};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Tasks, Transfer};

/// Who dialled what, and all that is under way for them.
pub(crate) struct Connection {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
    /// Which of a paired machine's cells it came from.
    pub(crate) cell: Option<Arc<str>>,
    /// Which of the guests behind an interface.
    pub(crate) guest: Option<IpAddr>,
    /// Cutting these drops the connection, which resets it.
    pub(crate) tasks: Tasks,
    /// It only lives on to be told something: why it was refused, or about its own cell.
    pub(crate) is_refused: AtomicBool,
    /// Its latest transfer has narrow buffers.
    pub(crate) is_narrow: AtomicBool,
    transfers: Mutex<Vec<Weak<Transfer>>>,
}

impl Connection {
    pub(crate) fn new(caller: Caller, origin: Origin, cell: Option<Arc<str>>, tasks: &Tasks) -> Arc<Self> {
        Self::of_guest(None, caller, origin, cell, tasks)
    }

    pub(crate) fn of_guest(
        guest: Option<IpAddr>,
        caller: Caller,
        origin: Origin,
        cell: Option<Arc<str>>,
        tasks: &Tasks,
    ) -> Arc<Self> {
        let (is_refused, is_narrow, transfers) = Default::default();
        Arc::new(Self { caller, origin, cell, guest, tasks: tasks.child(), is_refused, is_narrow, transfers })
    }

    pub(super) fn remember(&self, transfer: &Arc<Transfer>) {
        let mut transfers = self.transfers.lock();
        transfers.retain(|earlier| earlier.strong_count() > 0);
        transfers.push(Arc::downgrade(transfer));
    }

    /// The relay or the requests that have not yet ended.
    pub(crate) fn under_way(&self) -> Vec<Arc<Transfer>> {
        self.transfers.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Bounds a cell's connections, and finds them when its policy changes.
pub(super) struct Connections {
    limit: u32,
    room: Arc<Semaphore>,
    next: AtomicU64,
    open: Mutex<HashMap<u64, Arc<Connection>>>,
}

/// One connection's entry among them.
pub(crate) struct Slot {
    connections: Arc<Connections>,
    number: u64,
    _room: OwnedSemaphorePermit,
}

impl Connections {
    pub(super) fn new(limit: u32) -> Arc<Self> {
        let room = Arc::new(Semaphore::new(limit as usize));
        Arc::new(Self { limit, room, next: 0.into(), open: Mutex::default() })
    }

    pub(super) fn limit(&self) -> u32 {
        self.limit
    }

    /// `None` stands for a connection to the cell's DNS.
    pub(super) fn enter(self: &Arc<Self>, connection: Option<&Arc<Connection>>) -> Option<Slot> {
        let room = Arc::clone(&self.room).try_acquire_owned().ok()?;
        let number = self.next.fetch_add(1, Relaxed);
        self.open.lock().extend(connection.map(|connection| (number, Arc::clone(connection))));
        Some(Slot { connections: Arc::clone(self), number, _room: room })
    }

    pub(super) fn count(&self) -> usize {
        self.open.lock().len()
    }

    pub(super) fn not_refused(&self) -> Vec<Arc<Connection>> {
        self.open.lock().values().filter(|connection| !connection.is_refused.load(Relaxed)).cloned().collect()
    }

    /// False if some are still open after `grace`.
    pub(super) async fn all_end_within(&self, grace: Duration) -> bool {
        tokio::time::timeout(grace, self.room.acquire_many(self.limit)).await.is_ok()
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Freed only after the lock is released.
        let _connection = self.connections.open.lock().remove(&self.number);
    }
}
