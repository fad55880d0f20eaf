//! The gateway's cells, and the orders that only a gateway takes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use cellgate_proxy::Counts;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::attached::AttachedCell;
use super::machines::Machines;
use super::{Attached, Attachment, Premises};
use crate::control::{CellStatus, Desk, Order, Question, Reply, Status, obey_among, questions_of, reply};
use crate::error::{GatewayError, Problem};
use crate::gate::Gate;
use crate::record::tell_owner;
use crate::stored;

/// A cell whose secret store is slow goes on opening after this, while the gateway takes orders.
const RESTORING_TIME: Duration = Duration::from_secs(10);

pub(super) struct Cells {
    pub(super) premises: Premises,
    pub(super) machines: Machines,
    attached: Mutex<BTreeMap<String, Arc<AttachedCell>>>,
    /// Of cells that have gone, so that no metric ever falls.
    departed: Mutex<Counts>,
}

impl Cells {
    pub(super) fn new(premises: Premises) -> Arc<Self> {
        Arc::new(Self {
            premises,
            machines: Machines::default(),
            attached: Mutex::default(),
            departed: Mutex::default(),
        })
    }

    /// Opens the cells of the last run, and says which stay closed.
    pub(super) async fn restore(self: &Arc<Self>) -> Vec<String> {
        let (mut notices, mut opening) = (Vec::new(), JoinSet::new());
        for path in stored::files_in(&AttachedCell::folder(&self.premises.state)) {
            match AttachedCell::read(path).map(Arc::new) {
                Err(error) => notices.push(error.to_string()),
                Ok(cell) => {
                    self.attached.lock().insert(cell.name(), Arc::clone(&cell));
                    let cells = Arc::clone(self);
                    opening.spawn(async move { cell.open(&cells.premises, false).await.is_ok() });
                }
            }
        }
        let all = async { while opening.join_next().await.is_some() {} };
        tokio::time::timeout(RESTORING_TIME, all).await.unwrap_or_default();
        opening.detach_all();
        let closed = self.each_status().into_iter().filter_map(|cell| Some((cell.name, cell.message?)));
        notices.extend(closed.map(|(name, why)| format!("cell {name} is closed: {why}")));
        notices
    }

    pub(super) async fn suspend(&self, grace: Duration) -> Vec<GatewayError> {
        let open = self.all().into_iter().filter(|cell| cell.gate().is_some());
        let closing: JoinSet<_> = open.map(|cell| async move { cell.suspend(grace).await }).collect();
        closing.join_all().await.into_iter().filter_map(Result::err).collect()
    }

    fn status(&self) -> Status {
        let mut status = Status { serving: true, pairing_url: self.machines.url(), ..Status::default() };
        for cell in self.all() {
            match cell.paired_key() {
                Some(key) => status.machines.push(self.machines.status(&key, cell.status())),
                None => status.cells.push(cell.status()),
            }
        }
        status.machines.extend(self.machines.waiting().into_iter().map(Into::into));
        status
    }

    /// A paired machine counts as one cell.
    pub(super) fn each_status(&self) -> Vec<CellStatus> {
        self.all().iter().map(|cell| cell.status()).collect()
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<AttachedCell>> {
        self.attached.lock().get(name).cloned()
    }

    pub(super) fn departed(&self) -> Counts {
        self.departed.lock().clone()
    }

    pub(super) fn all(&self) -> Vec<Arc<AttachedCell>> {
        self.attached.lock().values().cloned().collect()
    }

    fn gates(&self) -> Vec<Arc<Gate>> {
        self.all().iter().filter_map(|cell| cell.gate()).collect()
    }

    pub(super) async fn attach(&self, attachment: Attachment) -> Result<Attached, GatewayError> {
        let name = attachment.name.to_string();
        let cell = match self.attached.lock().entry(name.clone()) {
            Entry::Occupied(_) => return Err(Problem::AlreadyAttached(name).into()),
            Entry::Vacant(place) => {
                Arc::clone(place.insert(AttachedCell::new(&self.premises.state, attachment).into()))
            }
        };
        let attached = cell.open(&self.premises, true).await;
        match &attached {
            // A container engine shows nobody what its plugins are told.
            Ok(Attached { warnings, .. }) => {
                warnings.iter().for_each(|it| tell_owner(format_args!("cell {name}: warning: {it}")));
            }
            Err(_) => self.detach(&cell).await?,
        }
        attached
    }

    pub(super) async fn detach(&self, cell: &AttachedCell) -> Result<(), GatewayError> {
        let suspended = cell.detach().await?;
        if let Ok(Some(gate)) = &suspended {
            *self.departed.lock() += &gate.proxy.counts();
        }
        self.attached.lock().remove(&cell.name());
        suspended.map(drop)
    }
}

impl Desk for Cells {
    async fn obey(self: Arc<Self>, order: Order) -> Reply {
        let named = match &order {
            Order::Reload { cell, .. }
            | Order::Revoke { cell }
            | Order::Kit { cell }
            | Order::Detach { cell } => self.named(cell),
            _ => None,
        };
        match (order, named) {
            (Order::Status, _) => reply(self.status()),
            (Order::Pending, _) => {
                let joins = self.machines.waiting().into_iter().map(Question::Machine);
                reply(questions_of(&self.gates()).into_iter().chain(joins).collect::<Vec<_>>())
            }
            (Order::Admit { id, policy, log }, _) => {
                self.approve_machine(&id, policy, log).await?.map_or(Ok(None), reply)
            }
            (Order::Answer { id, approves, always }, _) => match self.answer_machine(&id, approves)? {
                Some(request) => reply(Question::Machine(request)),
                None => obey_among(&self.gates(), Order::Answer { id, approves, always }).await,
            },
            (Order::Attach(attachment), _) => reply(self.attach(*attachment).await?),
            (Order::Detach { .. }, Some(cell)) => reply(self.detach(&cell).await.map(|()| true)?),
            (Order::Reload { accepted, .. }, Some(cell)) => {
                reply(cell.reload(&self.premises, accepted.as_deref()).await?)
            }
            (Order::Revoke { .. }, Some(cell)) => reply(cell.revoke()?),
            (Order::Kit { .. }, Some(cell)) => reply(cell.kit()?),
            (order, _) => obey_among(&self.gates(), order).await,
        }
    }
}
