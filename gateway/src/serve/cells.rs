//! The gateway's cells, and the orders that only a gateway takes.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cellgate_proxy::Counts;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use super::attached::{AttachedCell, Leaving, Opening};
use super::ended::Ended;
use super::machines::Machines;
use super::saved::Saved;
use super::{Attached, Attachment, Premises};
use crate::control::{CellStatus, Desk, Order, Question, Reply, Status, obey_among, questions_of, reply};
use crate::error::{GatewayError, Problem, blocking};
use crate::gate::Gate;
use crate::record::tell_owner;
use crate::source::{Check, Source, SourceId};
use crate::stored;

/// A cell whose secret store is slow goes on opening after this, while the gateway takes orders.
const RESTORING_TIME: Duration = Duration::from_secs(10);
const WATCH_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Cells {
    pub(super) premises: Premises,
    pub(super) machines: Machines,
    attached: Mutex<BTreeMap<String, Arc<AttachedCell>>>,
    /// Of cells that have gone, so that no metric ever falls.
    departed: Mutex<Counts>,
    is_stopping: AtomicBool,
}

impl Cells {
    pub(super) fn new(premises: Premises) -> Arc<Self> {
        Arc::new(Self {
            premises,
            machines: Machines::default(),
            attached: Mutex::default(),
            departed: Mutex::default(),
            is_stopping: AtomicBool::new(false),
        })
    }

    /// Opens the cells of the last run, and says which have ended or stay closed.
    pub(super) async fn restore(self: &Arc<Self>) -> Result<Vec<String>, GatewayError> {
        let (mut notices, mut opening) = (Vec::new(), JoinSet::new());
        for path in stored::files_in(&Saved::folder(&self.premises.state))? {
            match AttachedCell::read(path).map(Arc::new) {
                Err(error) => notices.push(error.to_string()),
                Ok(cell) => drop(self.attached.lock().insert(cell.name(), cell)),
            }
        }
        self.end_the_gone(self.all(), Check::ByEntering).await;
        for cell in self.all() {
            cell.reclaim(&self.premises.claims);
            let cells = Arc::clone(self);
            opening.spawn(async move { cell.open(&cells.premises, Opening::Restart).await.is_ok() });
        }
        let all = async { while opening.join_next().await.is_some() {} };
        tokio::time::timeout(RESTORING_TIME, all).await.unwrap_or_default();
        opening.detach_all();
        let closed = self.each_status().into_iter().filter_map(|cell| Some((cell.name, cell.message?)));
        notices.extend(closed.map(|(name, why)| format!("cell {name} is closed: {why}")));
        Ok(notices)
    }

    pub(super) async fn suspend(&self, grace: Duration) -> Vec<GatewayError> {
        self.is_stopping.store(true, SeqCst);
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

    pub(super) async fn attach(
        self: &Arc<Self>,
        mut attachment: Attachment,
    ) -> Result<Attached, GatewayError> {
        let (name, accepted) = (attachment.name.to_string(), attachment.accepted.take());
        let mut in_the_way = Vec::from_iter(self.named(&name));
        if let Some(interface) = attachment.source.interface() {
            in_the_way.extend(self.all().into_iter().filter(|cell| cell.has_interface(interface)));
        }
        self.end_the_gone(in_the_way, Check::ByEntering).await;
        let cell = match self.attached.lock().entry(name.clone()) {
            Entry::Occupied(_) => return Err(Problem::AlreadyAttached(name).into()),
            Entry::Vacant(place) => {
                Arc::clone(place.insert(AttachedCell::new(&self.premises.state, attachment).into()))
            }
        };
        let attached = cell.open(&self.premises, Opening::Order { accepted: accepted.as_deref() }).await;
        match &attached {
            Ok(Attached { warnings, .. }) => {
                // A container engine shows nobody what its plugins are told.
                warnings.iter().for_each(|it| tell_owner(format_args!("cell {name}: warning: {it}")));
                Ended::forget(&self.premises.state, &name).unwrap_or_else(tell_owner);
            }
            Err(_) => self.remove(&cell, Leaving::Detached).await?,
        }
        attached
    }

    pub(super) async fn remove(&self, cell: &Arc<AttachedCell>, how: Leaving) -> Result<(), GatewayError> {
        let suspended = cell.leave(how).await?;
        if let Ok(Some(gate)) = &suspended {
            *self.departed.lock() += &gate.proxy.counts();
        }
        // If two orders remove it at once, the second must spare a namesake that has come between them.
        if let Entry::Occupied(place) = self.attached.lock().entry(cell.name())
            && Arc::ptr_eq(place.get(), cell)
        {
            self.premises.claims.release(place.key());
            place.remove();
        }
        suspended.map(drop)
    }

    /// Never returns. The kernel cannot say when a sandbox has gone, since a cell's own sockets keep it alive.
    pub(super) async fn watch_sandboxes(self: Arc<Self>) {
        loop {
            tokio::time::sleep(WATCH_INTERVAL).await;
            self.end_the_gone(self.all(), Check::FromOutside).await;
        }
    }

    async fn end_the_gone(self: &Arc<Self>, mut among: Vec<Arc<AttachedCell>>, check: Check) {
        among.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let find =
            move || Ok(among.into_iter().filter_map(|cell| Some((cell.ended(check)?, cell))).collect());
        let gone: Vec<_> = blocking(find).await.unwrap_or_default();
        // Each is a task of its own, so that none is left half done.
        let ending: Vec<_> =
            gone.into_iter().map(|(ended, cell)| tokio::spawn(Arc::clone(self).end(cell, ended))).collect();
        for task in ending {
            task.await.unwrap_or_default();
        }
    }

    async fn end(self: Arc<Self>, cell: Arc<AttachedCell>, ended: Ended) {
        let name = cell.name();
        tokio::task::block_in_place(|| ended.save(&self.premises.state, &name)).unwrap_or_else(tell_owner);
        self.remove(&cell, Leaving::Ended).await.unwrap_or_else(tell_owner);
        tell_owner(Problem::Ended(name));
    }

    /// An order about a cell that this gateway does not have, and may have had.
    async fn obey_if_ended(&self, cell: &str, order: &Order) -> Reply {
        let Some(Ended { interface }) = Ended::read(&self.premises.state, cell)? else { return Ok(None) };
        match order {
            Order::Revoke { .. } => reply(0),
            Order::Detach { .. } => {
                if let Some((name, id)) =
                    interface.filter(|(name, _)| !self.premises.claims.has_interface(name))
                {
                    Source::Interface(name).remove(Some(SourceId::Interface(id))).await?;
                }
                reply(Ended::forget(&self.premises.state, cell).map(|()| true)?)
            }
            _ => Err(Problem::Ended(cell.to_owned()).into()),
        }
    }
}

impl Desk for Cells {
    async fn obey(self: Arc<Self>, order: Order) -> Reply {
        let named = match &order {
            Order::Reload { cell, .. }
            | Order::Revoke { cell }
            | Order::Kit { cell }
            | Order::Detach { cell } => {
                if matches!(order, Order::Reload { .. }) {
                    self.end_the_gone(Vec::from_iter(self.named(cell)), Check::ByEntering).await;
                }
                let Some(named) = self.named(cell) else { return self.obey_if_ended(cell, &order).await };
                Some(named)
            }
            _ => None,
        };
        if self.is_stopping.load(SeqCst)
            && matches!(order, Order::Attach(_) | Order::Admit { .. } | Order::Reload { .. })
        {
            return Err(Problem::Stopping.into());
        }
        match (order, named) {
            (Order::Status, _) => reply(self.status()),
            (Order::Pending, _) => {
                let joins = self.machines.waiting().into_iter().map(Question::Machine);
                reply(questions_of(&self.gates()).into_iter().chain(joins).collect::<Vec<_>>())
            }
            (Order::Admit { id, policy, log, accepted }, _) => {
                self.approve_machine(&id, policy, log, accepted).await?.map_or(Ok(None), reply)
            }
            (Order::Answer { id, approves, always }, _) => match self.answer_machine(&id, approves)? {
                Some(request) => reply(Question::Machine(request)),
                None => obey_among(&self.gates(), Order::Answer { id, approves, always }).await,
            },
            (Order::Attach(attachment), _) => reply(self.attach(*attachment).await?),
            (Order::Detach { .. }, Some(cell)) => {
                reply(self.remove(&cell, Leaving::Detached).await.map(|()| true)?)
            }
            (Order::Reload { accepted, .. }, Some(cell)) => {
                reply(cell.reload(&self.premises, accepted.as_deref()).await?)
            }
            (Order::Revoke { .. }, Some(cell)) => reply(cell.revoke()?),
            (Order::Kit { .. }, Some(cell)) => reply(cell.kit()?),
            (order, _) => obey_among(&self.gates(), order).await,
        }
    }
}
