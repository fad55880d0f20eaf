//! What happens to attached cells without a command: at start-up, at shutdown, and when their time or sandbox goes.

use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::task::{JoinHandle, JoinSet, block_in_place};
use tokio_util::task::TaskTracker;

use super::Service;
use super::attached::{AttachedCell, OpenCause};
use crate::error::{GatewayError, Problem};
use crate::events::{EndCause, EventKind};
use crate::gate::Pass;
use crate::live::LiveCell;
use crate::process::tell_owner;
use crate::source::Check;
use crate::status::CellStatus;
use crate::store::EndedCell;

/// A cell whose secret store is slow goes on opening after this, while the gateway takes commands.
const RESTORING_TIME: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);
/// A declared cell that cannot be attached is tried this much less often.
const ROUNDS_PER_DECLARATION: usize = 4;

impl Service {
    /// Reads the stored cells, and says which cannot be read. It changes nothing.
    pub(crate) fn load(&self) -> Result<Vec<String>, GatewayError> {
        let mut notices = Vec::new();
        for cell in self.store.with(|store| store.cells())? {
            match cell.map(AttachedCell::from_stored) {
                Err(error) => notices.push(error.to_string()),
                Ok(cell) => drop(self.attached.lock().insert(cell.name.to_string(), cell.into())),
            }
        }
        Ok(notices)
    }

    /// Opens the cells that were loaded and are not yet open, and says which have ended or stay closed.
    pub(crate) async fn resume(self: &Arc<Self>) -> Vec<String> {
        let cells = self.all();
        self.end_if_over(cells.clone(), Check::ByEntering).await.wait().await;
        let ended =
            cells.iter().filter(|cell| self.named(cell.name.as_str()).is_none() && !cell.has_expired());
        let mut notices: Vec<_> =
            ended.map(|cell| Problem::Ended(cell.name.to_string()).to_string()).collect();
        self.follow_declarations().await;

        let opening = TaskTracker::new();
        for cell in self.all().into_iter().filter(|cell| cell.live().is_none()) {
            cell.reclaim(&self.claims);
            self.reopen(cell, &opening);
        }
        self.attach_declared(&opening);
        // Those that fail, or take longer, say so in their status.
        tokio::time::timeout(RESTORING_TIME, hold_until_done(self.gate.enter().await, opening)).await.ok();
        for CellStatus { name, message, warning, .. } in self.totals().await.1 {
            notices.extend(message.map(|why| format!("cell {name} is closed: {why}")));
            notices.extend(warning.map(|warning| format!("cell {name}: warning: {warning}")));
        }
        notices
    }

    fn reopen(self: &Arc<Self>, cell: Arc<AttachedCell>, tasks: &TaskTracker) {
        let service = Arc::clone(self);
        tasks.spawn(async move { cell.open(&service, OpenCause::Restart).await.is_ok() });
    }

    /// Closes every cell until the next start. Returns the logs that could not be closed.
    pub(crate) async fn suspend(self: &Arc<Self>, grace: Duration) -> Vec<GatewayError> {
        self.is_stopping.store(true, SeqCst);
        let open = self.all().into_iter().filter(|cell| cell.live().is_some());
        let closing: JoinSet<_> = open
            .map(|cell| (cell, Arc::clone(self)))
            .map(|(cell, service)| async move { cell.suspend(&service, grace).await })
            .collect();
        closing.join_all().await.into_iter().filter_map(Result::err).collect()
    }

    /// Never returns. The kernel cannot say when a sandbox has gone, since a cell's own sockets keep it alive.
    pub(crate) async fn watch_cells(self: Arc<Self>) {
        for round in (0..ROUNDS_PER_DECLARATION).cycle() {
            tokio::time::sleep(WATCH_INTERVAL).await;
            let pass = self.gate.enter().await;
            let cells: Vec<_> = self.all().into_iter().filter(|cell| !cell.is_ending()).collect();
            let tasks = self.end_if_over(cells.clone(), Check::FromOutside).await;
            cells
                .into_iter()
                .filter(|cell| cell.is_due_for_retry())
                .for_each(|cell| self.reopen(cell, &tasks));
            if round == 0 {
                self.attach_declared(&tasks);
            }
            // It does not wait for them, since one takes as long as that cell's log or secret store does.
            hold_until_done(pass, tasks);
        }
    }

    /// Starts to end those whose sandbox has gone or whose time is up. Each is a task of its own, so that none
    /// is left half done.
    pub(super) async fn end_if_over(
        self: &Arc<Self>,
        mut cells: Vec<Arc<AttachedCell>>,
        check: Check,
    ) -> TaskTracker {
        cells.dedup_by(|one, other| Arc::ptr_eq(one, other));
        for cell in &cells {
            cell.save_reported_namespace(&self.store).await;
        }
        let over = |cell: Arc<AttachedCell>| match cell.has_expired() {
            true => Some((cell.expire()?, EndCause::Expired, cell)),
            false => Some((cell.check_if_gone(check)?, EndCause::SandboxGone, cell)),
        };
        let ending = TaskTracker::new();
        for (remains, cause, cell) in
            block_in_place(|| cells.into_iter().filter_map(over).collect::<Vec<_>>())
        {
            ending.spawn(Arc::clone(self).end(cell, remains, cause));
        }
        ending.close();
        ending
    }

    pub(super) async fn end(self: Arc<Self>, cell: Arc<AttachedCell>, remains: EndedCell, cause: EndCause) {
        self.store.with(|store| store.save_ended(&cell.name, &remains)).unwrap_or_else(tell_owner);
        self.remove(&cell, cause).await.unwrap_or_else(tell_owner);
    }

    pub(super) fn note_departure(&self, live: Option<Arc<LiveCell>>) {
        live.inspect(|live| *self.departed.lock() += &live.proxy.counts());
    }

    pub(super) async fn remove(&self, cell: &Arc<AttachedCell>, cause: EndCause) -> Result<(), GatewayError> {
        let suspended = cell.end(self, cause).await?;
        let suspended = suspended.map(|live| self.note_departure(live));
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
        suspended
    }
}

fn hold_until_done(pass: Pass, tasks: TaskTracker) -> JoinHandle<()> {
    tasks.close();
    tokio::spawn(async move {
        tasks.wait().await;
        drop(pass);
    })
}
