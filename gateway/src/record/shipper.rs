//! Follows an open log and sends it to a collector. The file is the queue, so traffic never waits.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::Position;
use cellgate_proxy::Snapshot;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::bookmarks::{Bookmark, Cursor};
use super::collector::{Collector, SWEEP_INTERVAL};
use super::environment::{Endpoint, Misconfigured};
use crate::process::tell_owner;

/// How long a record waits for others to share its request.
const LINGER: Duration = Duration::from_millis(200);
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// How long the end of a cell waits for its collector.
const GRACE: Duration = Duration::from_secs(2);

/// The cells of a process share each collector: its connections, and the sweep for what was left behind.
static COLLECTORS: Mutex<Vec<Arc<Collector>>> = Mutex::new(Vec::new());

pub(super) struct Shipper {
    collector: Arc<Collector>,
    closing: CancellationToken,
    /// Gives whether everything was delivered.
    task: AbortOnDropHandle<bool>,
}

/// A log that is about to be shipped.
pub(super) struct Shipment<'a> {
    pub(super) state: &'a Path,
    pub(super) log: &'a Path,
    /// Where this run's records begin.
    pub(super) from: Position,
    pub(super) written: Arc<Notify>,
}

impl Shipper {
    pub(super) fn start(
        shipment: Shipment<'_>,
        endpoint: Endpoint,
        snapshot: &Snapshot,
        runtime: &Handle,
    ) -> Result<Self, Misconfigured> {
        let collector = Collector::new(endpoint, shipment.state, &snapshot.roots, snapshot.vault.dialler())?;
        let fresh = Cursor::new(shipment.log, shipment.from);
        // Before the first record, so that a crash leaves it for the next run; and before any sweep.
        let bookmark = claim(&collector, &fresh);
        let (collector, closing) = (shared(collector, runtime), CancellationToken::new());
        let follower = Follower {
            collector: Arc::clone(&collector),
            written: shipment.written,
            closing: closing.clone(),
        };
        let task = runtime.spawn(follower.run(bookmark, fresh));
        Ok(Self { collector, closing, task: AbortOnDropHandle::new(task) })
    }

    /// Call after the last record.
    pub(super) async fn finish(mut self, log: &Path) {
        self.closing.cancel();
        let deadline = tokio::time::Instant::now() + GRACE;
        if let Ok(Ok(true)) = tokio::time::timeout_at(deadline, &mut self.task).await {
            // What an earlier run left is its own to report, and stays bookmarked.
            drop(tokio::time::timeout_at(deadline, self.collector.sweep()).await);
            return;
        }
        tell_owner(format_args!(
            "{} has not all reached {}. The rest goes with the next cell that ships there, or with `cellgate log ship`",
            log.display(),
            self.collector.link.name()
        ));
    }
}

fn claim(collector: &Collector, fresh: &Cursor) -> Option<Bookmark> {
    block_in_place(|| collector.bookmarks.claim(fresh)).unwrap_or_else(|cause| {
        tell_owner(format_args!("warning: what is not shipped before this cell ends never will be: {cause}"));
        Some(Bookmark::in_memory(fresh.clone()))
    })
}

fn shared(collector: Collector, runtime: &Handle) -> Arc<Collector> {
    let mut known = COLLECTORS.lock();
    if let Some(same) = known.iter().find(|one| one.is_same_as(&collector)) {
        return Arc::clone(same);
    }
    let collector = Arc::new(collector);
    known.push(Arc::clone(&collector));
    let sweeper = Arc::clone(&collector);
    runtime.spawn(async move {
        loop {
            sweeper.sweep().await.inspect_err(|cause| tracing::debug!(%cause, "logs stay bookmarked")).ok();
            tokio::time::sleep(SWEEP_INTERVAL).await;
        }
    });
    collector
}

struct Follower {
    collector: Arc<Collector>,
    written: Arc<Notify>,
    closing: CancellationToken,
}

impl Follower {
    async fn run(self, mut claimed: Option<Bookmark>, fresh: Cursor) -> bool {
        // A sweep may be delivering this log's earlier run.
        let mut bookmark = loop {
            match claimed {
                Some(bookmark) => break bookmark,
                None => tokio::time::sleep(LINGER).await,
            }
            claimed = claim(&self.collector, &fresh);
        };
        let mut pause = LINGER;
        loop {
            self.closing.run_until_cancelled(tokio::time::sleep(pause)).await;
            let is_last = self.closing.is_cancelled();
            // Boxed, so that an idle cell does not hold the state of a request.
            pause = match Box::pin(self.collector.catch_up(&mut bookmark)).await {
                Ok(_) if is_last => return block_in_place(|| bookmark.remove()).is_ok(),
                Ok(is_welcome) => {
                    self.closing.run_until_cancelled(self.written.notified()).await;
                    if is_welcome { LINGER } else { (pause * 2).min(MAX_PAUSE) }
                }
                Err(failure) => {
                    let asked = failure.retry_after.unwrap_or_default();
                    // The link waits as it was asked to, so a short wait may yet fit in the grace.
                    if is_last && (asked.is_zero() || asked >= GRACE) {
                        return false;
                    }
                    (pause * 2).min(MAX_PAUSE).max(asked)
                }
            };
        }
    }
}
