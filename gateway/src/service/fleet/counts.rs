//! Changes shared counts. All that waits for one count goes in one transaction, so a busy limit costs a gateway no
//! more statements than it has time for.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::pin::Pin;
use std::sync::Arc;

use cellgate_proxy::{CountChange, CountScope, SharedCounts};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio_util::task::TaskTracker;

use crate::store::{Shared, StoredCell};

type Waiting = (CountChange, oneshot::Sender<Result<(), String>>);

pub(super) struct Counts {
    shared: Arc<Shared>,
    /// A count has an entry for as long as it has a task.
    waiting: Mutex<HashMap<String, Vec<Waiting>>>,
    tasks: TaskTracker,
    runtime: Handle,
}

struct CellCounts {
    counts: Arc<Counts>,
    /// Its name, if it is one.
    machine: Option<String>,
    is_ephemeral: bool,
}

impl Counts {
    /// Call inside the runtime.
    pub(super) fn new(shared: &Arc<Shared>) -> Arc<Self> {
        let (waiting, tasks) = Default::default();
        Arc::new(Self { shared: Arc::clone(shared), waiting, tasks, runtime: Handle::current() })
    }

    pub(super) fn of(self: &Arc<Self>, cell: &StoredCell) -> Arc<dyn SharedCounts> {
        let machine = cell.machine_key().map(|_| cell.attachment.name.to_string());
        Arc::new(CellCounts {
            counts: Arc::clone(self),
            machine,
            is_ephemeral: cell.attachment.is_ephemeral(),
        })
    }

    /// Waits for the changes that have been asked for.
    pub(super) async fn settle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn drain(self: Arc<Self>, key: String, machine: Option<String>) {
        while let Some(batch) = self.next_batch(&key) {
            let (changes, senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
            let stored = self.shared.database.change_count(&key, machine.as_deref(), changes).await;
            let stored = stored.map_err(|error| error.to_string());
            senders.into_iter().for_each(|sender| drop(sender.send(stored.clone())));
        }
    }

    fn next_batch(&self, key: &str) -> Option<Vec<Waiting>> {
        let mut waiting = self.waiting.lock();
        let batch = waiting.remove(key).filter(|batch| !batch.is_empty())?;
        waiting.insert(key.to_owned(), Vec::new());
        Some(batch)
    }
}

impl SharedCounts for CellCounts {
    /// No other gateway can serve an attached cell.
    fn has(&self, scope: CountScope) -> bool {
        scope == CountScope::Label || self.machine.is_some()
    }

    fn change(
        &self,
        scope: CountScope,
        key: &str,
        change: CountChange,
    ) -> Pin<Box<dyn Future<Output = Result<(), String>> + Send>> {
        // No later machine has an ephemeral one's name.
        let ends_with_it = scope == CountScope::Life || (scope == CountScope::Name && self.is_ephemeral);
        let machine = self.machine.clone().filter(|_| ends_with_it);
        let key = machine.as_ref().map_or_else(|| key.to_owned(), |machine| format!("{machine}/{key}"));
        let (Self { counts, .. }, (sender, stored)) = (self, oneshot::channel());
        match counts.waiting.lock().entry(key.clone()) {
            Entry::Occupied(mut waiting) => waiting.get_mut().push((change, sender)),
            Entry::Vacant(place) => {
                place.insert(vec![(change, sender)]);
                counts.tasks.spawn_on(Arc::clone(counts).drain(key, machine), &counts.runtime);
            }
        }
        Box::pin(async { stored.await.unwrap_or_else(|_| Err("the gateway is stopping".to_owned())) })
    }
}
