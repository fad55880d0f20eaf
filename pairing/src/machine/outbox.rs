//! A run's events, kept until the gateway has them in its log. Those that outlive the run wait on disk for the next.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cellgate_gateway::{CellName, GatewayError, Membership, files};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::connection::Connection;
use crate::error::PairingError;
use crate::protocol::{self, Batch, MachineEvent};

/// With this many undelivered, the cell is slowed to an event a second.
const MAX_UNDELIVERED: usize = 65_536;
const CRAWL: Duration = Duration::from_secs(1);
const MAX_BATCH: usize = 1 << 20;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(250);
/// How long a run that has ended waits for the gateway.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Outbox {
    unsent_folder: PathBuf,
    /// Those that earlier runs left come first, and this run's last.
    queues: Mutex<VecDeque<Queue>>,
    changed: Notify,
}

struct Queue {
    batch: Batch,
    /// The file that it was read from.
    file: Option<PathBuf>,
    /// The gateway will never take it.
    is_unwanted: bool,
}

impl Outbox {
    pub(super) fn new(cell: &CellName, unsent_folder: PathBuf) -> Arc<Self> {
        // What cannot be read stays where it is, and does not stop this run.
        let earlier = files::files_in(&unsent_folder)
            .into_iter()
            .flatten()
            .filter_map(|file| Some((files::read(&file).ok()?, Some(file))));
        let own = Batch {
            cell: cell.clone(),
            run: fastrand::u64(..),
            first: 1,
            is_resent: false,
            events: Vec::new(),
        };
        let queues =
            earlier.chain([(own, None)]).map(|(batch, file)| Queue { batch, file, is_unwanted: false });
        Arc::new(Self { queues: Mutex::new(queues.collect()), unsent_folder, changed: Notify::new() })
    }

    pub(super) fn push(&self, event: MachineEvent) {
        if let Some(own) = self.queues.lock().back_mut().filter(|own| !own.is_unwanted) {
            own.batch.events.push(event);
        }
        self.changed.notify_waiters();
    }

    /// For the thread that the cell's programs wait for.
    pub(super) fn push_or_wait(&self, event: MachineEvent) {
        if !self.has_room() {
            std::thread::sleep(CRAWL);
        }
        self.push(event);
    }

    pub(super) fn has_room(&self) -> bool {
        self.queues.lock().back().is_none_or(|own| own.batch.events.len() < MAX_UNDELIVERED)
    }

    pub(super) async fn until_there_is_room(&self) {
        if !self.has_room() {
            tokio::time::sleep(CRAWL).await;
        }
    }

    pub(super) fn give_up(&self) {
        for queue in &mut *self.queues.lock() {
            queue.is_unwanted = true;
            queue.batch.events.clear();
        }
        self.changed.notify_waiters();
    }

    pub(super) async fn deliver(self: Arc<Self>, mut connection: watch::Receiver<Option<Arc<Connection>>>) {
        loop {
            let changed = self.changed.notified();
            let Some(batch) = self.next_batch() else {
                changed.await;
                continue;
            };
            let Ok(Some(current)) = connection.wait_for(Option::is_some).await.map(|it| it.clone()) else {
                return;
            };
            let Ok(body) = protocol::to_json(&batch) else { return };
            match current.ask(current.request(protocol::EVENTS), Some(body)).await {
                Ok(()) => self.acknowledge(&batch),
                Err(error) if error.is_final() => self.give_up(),
                Err(_) => {
                    drop(current);
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    }

    fn next_batch(&self) -> Option<Batch> {
        let mut queues = self.queues.lock();
        let Batch { cell, run, first, is_resent, events } =
            &mut queues.iter_mut().find(|queue| !queue.batch.events.is_empty())?.batch;
        let mut size = 0;
        let fits = |event: &&MachineEvent| {
            let before = size;
            size += serde_json::to_vec(event).map_or(0, |json| json.len());
            before < MAX_BATCH
        };
        let events = events.iter().take_while(fits).cloned().collect();
        Some(Batch {
            cell: cell.clone(),
            run: *run,
            first: *first,
            is_resent: std::mem::replace(is_resent, true),
            events,
        })
    }

    fn acknowledge(&self, sent: &Batch) {
        let mut delivered = None;
        for Queue { batch, file, .. } in
            self.queues.lock().iter_mut().filter(|queue| queue.batch.run == sent.run)
        {
            batch.events.drain(..sent.events.len().min(batch.events.len()));
            batch.first += sent.events.len() as u64;
            // Another run may be delivering the same file.
            batch.is_resent = file.is_some();
            delivered = file.clone().filter(|_| batch.events.is_empty());
        }
        if let Some(file) = delivered {
            // If it stays, the next run sends it again, and the gateway knows that it has these.
            tokio::task::block_in_place(|| files::remove(&file)).ok();
        }
        self.changed.notify_waiters();
    }

    pub(super) async fn wait_until_delivered(&self) {
        // For as long as the gateway keeps taking them.
        loop {
            let changed = self.changed.notified();
            let is_empty = self.queues.lock().iter().all(|queue| queue.batch.events.is_empty());
            if is_empty || tokio::time::timeout(PATIENCE, changed).await.is_err() {
                return;
            }
        }
    }

    /// Says what the owner should know, if anything was not delivered.
    pub(super) fn keep_the_rest(&self) -> Result<Option<String>, GatewayError> {
        let Some(Queue { mut batch, is_unwanted, .. }) = self.queues.lock().pop_back() else {
            return Ok(None);
        };
        if is_unwanted {
            return Ok(Some(PairingError::Refused(Membership::Revoked).to_string()));
        }
        if batch.events.is_empty() {
            return Ok(None);
        }
        batch.is_resent = true;
        files::write(&self.unsent_folder.join(format!("{:016x}.json", batch.run)), &batch)?;
        let count = batch.events.len();
        Ok(Some(format!(
            "the gateway is out of reach, so {count} of this cell's events wait here for the next run"
        )))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_kept_in_format_1_are_sent_before_a_later_runs() {
        let samples = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/unsent");
        let batch = Outbox::new(&"later".parse().unwrap(), samples).next_batch().unwrap();
        assert_eq!((batch.cell.as_str(), batch.is_resent, batch.events.len()), ("build", true, 3));
    }
}
