//! Keeps the cells of `serve --cells` attached.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use tokio::task::block_in_place;
use tokio_util::task::TaskTracker;

use super::Service;
use crate::attachment::Attachment;
use crate::declared::Declared;
use crate::error::{GatewayError, Problem};
use crate::events::EndCause;
use crate::process::tell_owner;
use crate::store::StoredCell;

#[derive(Default)]
pub(super) struct Declarations {
    cells: Mutex<Vec<Declared>>,
    /// Why each could not be attached, so that it is said once.
    failures: Mutex<HashMap<String, String>>,
}

impl Service {
    /// Takes the declarations on, and fails for one that could never be attached. It changes no cell.
    pub(crate) fn declare(&self, cells: Vec<Declared>) -> Result<(), GatewayError> {
        for Declared { attachment: wanted, .. } in &cells {
            match self.named(wanted.name.as_str()) {
                Some(cell) if cell.stored().attachment.is_declared => {}
                Some(_) => return Err(Problem::AlreadyAttached(wanted.name.to_string()).into()),
                None => drop(wanted.policy.load()?),
            }
        }
        *self.declarations.cells.lock() = cells;
        Ok(())
    }

    /// What `stored` becomes under the declarations. `None` if it is to end.
    pub(super) fn as_declared(&self, mut stored: StoredCell) -> Option<StoredCell> {
        let now = &stored.attachment;
        if !now.is_declared {
            return Some(stored);
        }
        let declared =
            self.declarations.cells.lock().iter().find(|it| it.attachment.name == now.name).cloned()?;
        now.source.is_as_asked(&declared.attachment.source).then_some(())?;
        match block_in_place(|| declared.supplied()).and_then(|values| self.store.seal(&now.name, &values)) {
            Ok(sealed) => stored.supplied = sealed,
            Err(error) => tell_owner(format_args!("cell {} keeps its last secrets: {error}", now.name)),
        }
        stored.attachment = Attachment { source: stored.attachment.source, ..declared.attachment };
        Some(stored)
    }

    /// Ends the stored cells that are no longer declared, and brings the others into line.
    pub(super) async fn follow_declarations(self: &Arc<Self>) {
        for cell in self.all().into_iter().filter(|cell| cell.stored().attachment.is_declared) {
            match self.as_declared(cell.stored()) {
                Some(declared) => cell.amend(declared),
                None => {
                    if let Some(remains) = cell.expire() {
                        Arc::clone(self).end(cell, remains, EndCause::Expired).await;
                    }
                }
            }
        }
    }

    /// Starts to attach each declared cell that is missing.
    pub(super) fn attach_declared(self: &Arc<Self>, tasks: &TaskTracker) {
        let declared = self.declarations.cells.lock().clone();
        for cell in declared.into_iter().filter(|it| self.named(it.attachment.name.as_str()).is_none()) {
            let service = Arc::clone(self);
            tasks.spawn(async move {
                let (name, supplied) = (cell.attachment.name.to_string(), block_in_place(|| cell.supplied()));
                let failure = async { service.attach(cell.attachment, supplied?).await }.await.err();
                let why = failure.map(|error| error.to_string()).unwrap_or_default();
                let earlier = service.declarations.failures.lock().insert(name.clone(), why.clone());
                if !why.is_empty() && earlier.as_ref() != Some(&why) {
                    tell_owner(format_args!("cell {name} cannot be attached yet: {why}"));
                }
            });
        }
    }

    /// Whether it takes new cells, and every declared cell is open.
    pub fn is_ready(&self) -> bool {
        let is_open =
            |it: &Declared| self.named(it.attachment.name.as_str()).is_some_and(|it| it.live().is_some());
        !self.is_stopping.load(SeqCst) && self.declarations.cells.lock().iter().all(is_open)
    }
}
