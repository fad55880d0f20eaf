//! One cell's budget for all that is buffered on its behalf.
//!
//! A transfer reserves, before it starts, the most that its buffers can hold. So it never waits for another to be
//! read, and a client may read its responses in any order. The first get wide buffers, the next narrow ones, and the
//! rest wait their turn.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll};
use std::time::Duration;

use cellgate_policy_lang::Reason;
use futures_util::task::AtomicWaker;
use tokio::sync::Notify;

use super::{Demand, Fault};

const KIB: usize = 1024;
/// A wait ends in a refusal if no memory at all is given back for this long.
const MAX_STANDSTILL: Duration = Duration::from_mins(1);
/// Freed memory is handed back to the system after a burst that reserved this much.
const LARGE_BURST: usize = 8 << 20;
const RELEASE_DELAY: Duration = Duration::from_secs(1);

/// How much may be buffered for one transfer.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Width {
    Wide,
    Narrow,
}

pub(super) struct Memory {
    /// For the transfers that are under way.
    main: Arc<Pool>,
    /// For what has been received of those that wait.
    queue: Arc<Pool>,
}

pub(super) struct Pool {
    size: usize,
    used: AtomicUsize,
    peak: AtomicUsize,
    waiters: AtomicUsize,
    freed: Notify,
    release_free_memory: fn(),
}

/// Part of the budget, which is given back when this is dropped.
pub(crate) struct Reservation {
    pool: Arc<Pool>,
    bytes: AtomicUsize,
}

/// What one transfer has.
pub(super) struct Buffers {
    pub(super) width: Width,
    pub(super) reservation: Reservation,
    /// For each direction.
    pub(super) backlogs: [Backlog; 2],
}

/// Bytes that have been read from one side and not yet written to the other.
#[derive(Default)]
pub(super) struct Backlog {
    bytes: AtomicUsize,
    reader: AtomicWaker,
}

pub(super) enum Admission {
    Ready(Buffers),
    Waiting { main: Arc<Pool>, demand: Demand, _received: Reservation },
}

impl Width {
    /// What an HTTP/2 origin may send ahead. An HTTP/1 origin's buffers take about as much.
    pub(crate) fn window(self) -> u32 {
        match self {
            Self::Wide => 1 << 20,
            Self::Narrow => 32 << 10,
        }
    }

    /// Nothing more is read while this much waits to be written.
    pub(super) fn backlog(self) -> usize {
        match self {
            Self::Wide => 128 * KIB,
            Self::Narrow => 4 * KIB,
        }
    }

    /// The window, the backlog with the piece that tops it, and what TLS holds; and as much again for a body.
    fn cost(self, demand: Demand) -> usize {
        let one_way = self.window() as usize + if self == Self::Wide { 256 * KIB } else { 40 * KIB };
        one_way + demand.body.min(one_way) + demand.received
    }
}

impl Memory {
    pub(super) fn new(budget: u64, release_free_memory: fn()) -> Self {
        let budget = usize::try_from(budget).unwrap_or(usize::MAX);
        let pool = |size| {
            let (used, peak, waiters, freed) = Default::default();
            Arc::new(Pool { size, used, peak, waiters, freed, release_free_memory })
        };
        Self { main: pool(budget - budget / 16), queue: pool(budget / 16) }
    }

    /// Never waits, so that a request is accounted for from the moment that it arrives.
    pub(super) fn admit(&self, demand: Demand) -> Result<Admission, Fault> {
        if let Some(buffers) = self.main.buffers(demand) {
            return Ok(Admission::Ready(buffers));
        }
        let received = self.queue.take(demand.received, self.queue.size).ok_or_else(exhausted)?;
        Ok(Admission::Waiting { main: Arc::clone(&self.main), demand, _received: received })
    }

    pub(super) fn spare(&self, bytes: usize) -> Option<Reservation> {
        self.main.take(bytes, self.main.size / 8 * 5)
    }

    /// What a small budget could never hold counts as half of it, so that it has its turn too.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<Reservation, Fault> {
        let main = &self.main;
        main.wait_for(|| main.take(bytes.min(self.largest()), main.size)).await
    }

    /// The most that one [`Self::reserve`] really holds.
    pub(super) fn largest(&self) -> usize {
        self.main.size / 2
    }

    /// Whether it has no more than two transfers, which can then afford the largest decoders.
    pub(super) fn is_quiet(&self) -> bool {
        self.main.used.load(Relaxed) < 3 * Width::Wide.window() as usize
    }
}

impl Admission {
    pub(super) async fn buffers(self) -> Result<Buffers, Fault> {
        match self {
            Self::Ready(buffers) => Ok(buffers),
            Self::Waiting { ref main, demand, .. } => Box::pin(main.wait_for(|| main.buffers(demand))).await,
        }
    }
}

impl Pool {
    /// Wide buffers may take a little under half, which leaves the rest for many narrow ones.
    fn buffers(self: &Arc<Self>, demand: Demand) -> Option<Buffers> {
        [(Width::Wide, self.size / 16 * 7), (Width::Narrow, self.size)].into_iter().find_map(
            |(width, ceiling)| {
                Some(Buffers {
                    width,
                    reservation: self.take(width.cost(demand), ceiling)?,
                    backlogs: Default::default(),
                })
            },
        )
    }

    fn take(self: &Arc<Self>, bytes: usize, ceiling: usize) -> Option<Reservation> {
        let with = |used: usize| used.checked_add(bytes).filter(|&total| total <= ceiling);
        let before = self.used.try_update(SeqCst, SeqCst, with).ok()?;
        self.peak.fetch_max(before + bytes, Relaxed);
        Some(Reservation { pool: Arc::clone(self), bytes: bytes.into() })
    }

    async fn wait_for<T>(&self, try_to_take: impl Fn() -> Option<T>) -> Result<T, Fault> {
        struct Waiting<'a>(&'a AtomicUsize);

        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.fetch_sub(1, SeqCst);
            }
        }
        self.waiters.fetch_add(1, SeqCst);
        let _waiting = Waiting(&self.waiters);
        loop {
            let freed = pin!(self.freed.notified());
            if let Some(taken) = try_to_take() {
                return Ok(taken);
            }
            tokio::time::timeout(MAX_STANDSTILL, freed).await.map_err(|_| exhausted())?;
        }
    }

    fn give_back(&self, bytes: usize) {
        let used = self.used.fetch_sub(bytes, SeqCst) - bytes;
        if self.waiters.load(SeqCst) > 0 {
            self.freed.notify_waiters();
        }
        let peak = self.peak.load(Relaxed);
        if peak >= LARGE_BURST && used <= peak / 4 {
            self.peak.store(used, Relaxed);
            release_soon(self.release_free_memory);
        }
    }
}

/// The allocator is the process's, so one call serves every cell.
fn release_soon(release_free_memory: fn()) {
    static IS_DUE: AtomicBool = AtomicBool::new(false);

    if let Ok(runtime) = tokio::runtime::Handle::try_current()
        && !IS_DUE.swap(true, Relaxed)
    {
        runtime.spawn(async move {
            tokio::time::sleep(RELEASE_DELAY).await;
            IS_DUE.store(false, Relaxed);
            tokio::task::spawn_blocking(release_free_memory);
        });
    }
}

impl Reservation {
    pub(super) fn shrink_to(&self, bytes: usize) {
        self.pool.give_back(self.bytes.fetch_min(bytes, Relaxed).saturating_sub(bytes));
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl Backlog {
    pub(super) fn poll_below(&self, limit: usize, cx: &mut Context<'_>) -> Poll<()> {
        if self.bytes.load(SeqCst) >= limit {
            self.reader.register(cx.waker());
        }
        if self.bytes.load(SeqCst) < limit { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(super) fn add(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, SeqCst);
    }

    pub(super) fn remove(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, SeqCst);
        self.reader.wake();
    }
}

fn exhausted() -> Fault {
    let why = "The cell's open transfers have all of its memory for buffers. Read or close some of them; \
               or the owner could raise `[cell] buffer_memory`.";
    Fault::new(Reason::LimitExceeded, why)
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const GET: Demand = Demand { received: 2 * KIB, body: 0 };

    #[tokio::test(start_paused = true)]
    async fn transfers_get_wide_buffers_then_narrow_ones_then_wait_and_never_pass_the_budget() {
        let memory = Memory::new(128 << 20, || ());
        let all: Vec<_> = std::iter::from_fn(|| memory.admit(GET).ok()).collect();
        assert!(memory.main.used.load(SeqCst) + memory.queue.used.load(SeqCst) <= 128 << 20);

        let (ready, mut waiting): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|one| matches!(one, Admission::Ready(_)));
        let mut ready: Vec<_> =
            ready.into_iter().map(|one| one.buffers().now_or_never().unwrap().unwrap()).collect();
        let wide = ready.iter().take_while(|buffers| buffers.width == Width::Wide).count();
        assert_eq!((wide, ready.len(), waiting.len()), (41, 991, 4096));

        assert_eq!(waiting.pop().unwrap().buffers().await.err().unwrap().reason, Reason::LimitExceeded);
        let next = tokio::spawn(waiting.pop().unwrap().buffers());
        tokio::time::sleep(MAX_STANDSTILL / 2).await;
        assert!(!next.is_finished());
        ready.pop();
        assert_eq!(next.await.unwrap().unwrap().width, Width::Narrow);

        drop((ready, waiting));
        assert_eq!([&memory.main, &memory.queue].map(|pool| pool.used.load(SeqCst)), [0, 0]);
    }
}
