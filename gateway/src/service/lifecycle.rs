//! What happens to attached cells without a command: at start-up, at shutdown, and when a sandbox goes.

use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio_util::task::TaskTracker;

use super::Service;
use super::attached::{AttachedCell, OpenCause};
use crate::error::{GatewayError, Problem};
use crate::events::{EndCause, EventKind};
use crate::process::tell_owner;
use crate::source::Check;

/// A cell whose secret store is slow goes on opening after this, while the gateway takes commands.
const RESTORING_TIME: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

impl Service {
    /// Reads the stored cells, and says which cannot be read or have ended.
    pub(crate) async fn load(self: &Arc<Self>) -> Result<Vec<String>, GatewayError> {
        let mut notices = Vec::new();
        for cell in self.store.with(|store| store.cells())? {
            match cell.map(AttachedCell::from_stored) {
                Err(error) => notices.push(error.to_string()),
                Ok(cell) => drop(self.attached.lock().insert(cell.name.to_string(), cell.into())),
            }
        }
        let cells = self.all();
        self.end_if_gone(cells.clone(), Check::ByEntering).await.wait().await;
        let ended = cells.iter().filter(|cell| self.named(cell.name.as_str()).is_none());
        notices.extend(ended.map(|cell| Problem::Ended(cell.name.to_string()).to_string()));
        Ok(notices)
    }

    /// Opens the cells that were loaded, and says which stay closed.
    pub(crate) async fn resume(self: &Arc<Self>) -> Vec<String> {
        let opening = TaskTracker::new();
        for cell in self.all() {
            cell.reclaim(&self.claims);
            let service = Arc::clone(self);
            opening.spawn(async move { cell.open(&service, OpenCause::Restart).await.is_ok() });
        }
        opening.close();
        // Those that fail, or take longer, say so in their status.
        tokio::time::timeout(RESTORING_TIME, opening.wait()).await.ok();
        let closed = self.totals().await.1.into_iter().filter_map(|cell| Some((cell.name, cell.message?)));
        closed.map(|(name, why)| format!("cell {name} is closed: {why}")).collect()
    }

    /// Closes every cell until the next start. Returns the logs that could not be closed.
    pub(crate) async fn suspend(&self, grace: Duration) -> Vec<GatewayError> {
        self.is_stopping.store(true, SeqCst);
        let open = self.all().into_iter().filter(|cell| cell.live().is_some());
        let closing: JoinSet<_> = open.map(|cell| async move { cell.suspend(grace).await }).collect();
        closing.join_all().await.into_iter().filter_map(Result::err).collect()
    }

    /// Never returns. The kernel cannot say when a sandbox has gone, since a cell's own sockets keep it alive.
    pub(crate) async fn watch_sandboxes(self: Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            // It does not wait for a cell to end, which takes as long as that cell's log does.
            let cells = self.all().into_iter().filter(|cell| !cell.is_ending()).collect();
            self.end_if_gone(cells, Check::FromOutside).await;
        }
    }

    /// Starts to end those whose sandbox has gone. Each is a task of its own, so that none is left half done.
    pub(super) async fn end_if_gone(
        self: &Arc<Self>,
        mut cells: Vec<Arc<AttachedCell>>,
        check: Check,
    ) -> TaskTracker {
        cells.dedup_by(|one, other| Arc::ptr_eq(one, other));
        for cell in &cells {
            cell.save_reported_namespace(&self.store).await;
        }
        let (ending, gone) =
            (TaskTracker::new(), |cell: Arc<AttachedCell>| Some((cell.check_if_gone(check)?, cell)));
        for (ended, cell) in
            tokio::task::block_in_place(|| cells.into_iter().filter_map(gone).collect::<Vec<_>>())
        {
            let service = Arc::clone(self);
            ending.spawn(async move {
                service.store.with(|store| store.save_ended(&cell.name, &ended)).unwrap_or_else(tell_owner);
                service.remove(&cell, EndCause::SandboxGone).await.unwrap_or_else(tell_owner);
            });
        }
        ending.close();
        ending
    }

    pub(super) async fn remove(&self, cell: &Arc<AttachedCell>, cause: EndCause) -> Result<(), GatewayError> {
        let suspended = cell.end(&self.store, cause).await?;
        if let Ok(Some(live)) = &suspended {
            *self.departed.lock() += &live.proxy.counts();
        }
        // If two commands remove it at once, the second must spare a namesake that has come between them.
        if let Entry::Occupied(place) = self.attached.lock().entry(cell.name.to_string())
            && Arc::ptr_eq(place.get(), cell)
        {
            self.claims.release(place.key());
            place.remove();
            // One that could not be attached was never announced.
            if cell.was_opened() {
                self.events.publish(&cell.name, EventKind::Ended(cause));
            }
        }
        suspended.map(drop)
    }
}
