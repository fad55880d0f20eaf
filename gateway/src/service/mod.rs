//! Everything that can be done to cells, as typed methods. The API and the pairing port only carry them.

mod attached;
mod claims;
mod declared;
mod enrolment;
mod entrances;
mod fleet;
mod joins;
mod lifecycle;
mod machines;
mod reactions;
mod review;
mod spec;
mod tenants;
#[cfg(test)]
mod tests;
mod upgrade;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use cellgate_audit::{Feed, LiveBoard, LogFolder};
use cellgate_cell::Channel;
use cellgate_fleet::DatabaseError;
use cellgate_policy_lang::Policy;
use cellgate_proxy::{Answer, Counts};
use cellgate_vault_adapter::Supplied;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::attached::{AttachedCell, OpenCause};
use self::claims::Claims;
use self::declared::Declarations;
pub(crate) use self::entrances::Entrances;
use self::fleet::Fleet;
pub use self::fleet::{FleetOptions, FleetWide, RecordStream};
use self::machines::Machines;
pub use self::machines::{Greeting, MachineConnection, Membership};
use self::tenants::Turns;
pub(crate) use self::upgrade::UpgradeRequest;
use crate::allow::{Allow, Allowed};
use crate::attachment::{Attached, Attachment};
use crate::error::{GatewayError, Problem};
use crate::events::{EndCause, EventKind, Events, Subscription};
use crate::gate::Gate;
use crate::live::{Change, LiveCell};
use crate::name::CellName;
use crate::notify::ApprovalOptions;
use crate::process::tell_owner;
use crate::source::{Check, Source, SourceId};
use crate::status::{CellStatus, GuestConfig, Question, Reloaded, Status};
use crate::store::{EndedCell, Store};
use crate::succession::{Order, Predecessor};

/// The cells of one process: all of a gateway's, or the one of a `run`.
pub struct Service {
    /// The state directory, for logs, secrets and the history of policies.
    state: PathBuf,
    store: Store,
    events: Events,
    approvals: ApprovalOptions,
    /// Present in a `run`, to which nothing can be attached.
    run: Option<Arc<LiveCell>>,
    entrances: OnceLock<Entrances>,
    attached: Mutex<BTreeMap<String, Arc<AttachedCell>>>,
    claims: Claims,
    machines: Machines,
    /// Of cells that have gone, so that no metric ever falls.
    departed: Mutex<Counts>,
    is_stopping: AtomicBool,
    /// The most that a tenant's policy may have.
    ceiling: OnceLock<Arc<Policy>>,
    declarations: Declarations,
    turns: Turns,
    gate: Gate,
    /// The gateway that this one replaced, while that still has connections.
    predecessor: Predecessor,
    /// The way to the one that has replaced this. The store is then its alone.
    successor: OnceLock<Arc<Mutex<Channel>>>,
    upgrades: OnceLock<mpsc::Sender<UpgradeRequest>>,
    feed: Arc<Feed>,
    fleet: Option<Arc<Fleet>>,
    board: LiveBoard,
}

/// What a name refers to.
enum Found {
    Run(Arc<LiveCell>),
    Attached(Arc<AttachedCell>),
    Ended(CellName, EndedCell),
}

impl Service {
    pub(crate) fn new(
        state: PathBuf,
        approvals: ApprovalOptions,
        events: Events,
        run: Option<Arc<LiveCell>>,
    ) -> Arc<Self> {
        let store = Store::directory(&state);
        let (attached, claims, machines, departed, is_stopping) = Default::default();
        let (ceiling, declarations, turns, gate) = Default::default();
        Arc::new(Self {
            feed: Feed::new(&state),
            fleet: None,
            board: LiveBoard::new(Box::new(LogFolder::new(&state))),
            ceiling,
            declarations,
            turns,
            gate,
            predecessor: Predecessor::default(),
            successor: OnceLock::new(),
            upgrades: OnceLock::new(),
            state,
            store,
            events,
            approvals,
            run,
            entrances: OnceLock::new(),
            attached,
            claims,
            machines,
            departed,
            is_stopping,
        })
    }

    /// The events from now on.
    pub fn subscribe(&self) -> Subscription {
        self.events.subscribe()
    }

    /// Where it keeps what outlasts it.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// The state directory.
    pub fn state_dir(&self) -> &std::path::Path {
        &self.state
    }

    /// What every call must come through.
    pub fn gate(&self) -> &Gate {
        &self.gate
    }

    /// The records of every log.
    pub fn feed(&self) -> &Arc<Feed> {
        &self.feed
    }

    /// Only the first call counts.
    pub(crate) fn set_ceiling(&self, ceiling: Policy) {
        self.ceiling.get_or_init(|| Arc::new(ceiling));
    }

    /// One cell, or the traffic of one machine.
    pub async fn cell(&self, name: &str) -> Result<CellStatus, GatewayError> {
        match self.find(name)? {
            Found::Run(cell) => Ok(cell.status().await),
            Found::Attached(cell) => Ok(cell.status().await),
            Found::Ended(..) => Err(Problem::NoSuchCell(name.to_owned()).into()),
        }
    }

    /// Every cell and machine.
    pub async fn status(&self) -> Status {
        let mut status =
            Status { serving: self.run.is_none(), pairing_url: self.machines.url(), ..Status::default() };
        if let Some(cell) = &self.run {
            let published = self.entrances.get().map(|it| it.published.ports()).unwrap_or_default();
            status.cells.push(CellStatus { published, ..cell.status().await });
        }
        for cell in self.all() {
            match cell.paired_key() {
                Some(key) => status.machines.push(self.machines.status(&key, &cell).await),
                None => status.cells.push(cell.status().await),
            }
        }
        status.machines.extend(self.machines.waiting().into_iter().map(Into::into));
        status
    }

    /// Every question that awaits the owner.
    pub fn pending(&self) -> Vec<Question> {
        let joins = self.machines.waiting().into_iter().map(Question::Machine);
        self.live().iter().flat_map(|cell| cell.questions()).chain(joins).collect()
    }

    /// Settles a question, and gives it back. A request to join is approved by [`Self::approve_machine`].
    pub async fn answer(&self, id: &str, answer: Answer) -> Result<Question, GatewayError> {
        if let Some(request) = self.machines.answer(id, answer.approves)? {
            return Ok(Question::Machine(request));
        }
        for cell in self.live() {
            if let Some(question) = cell.answer(id, answer.clone()).await? {
                return Ok(question);
            }
        }
        Err(Problem::NoSuchQuestion(id.to_owned()).into())
    }

    /// Becomes a sandbox's way out.
    pub async fn attach(
        self: &Arc<Self>,
        mut attachment: Attachment,
        supplied: Supplied,
    ) -> Result<Attached, GatewayError> {
        self.refuse_unless_serving()?;
        let (name, accepted) = (attachment.name.clone(), attachment.accepted.take());
        let mut in_the_way = Vec::from_iter(self.named(name.as_str()));
        if let Some(interface) = attachment.source.interface() {
            in_the_way.extend(self.all().into_iter().filter(|cell| cell.has_interface(interface)));
        }
        self.end_if_over(in_the_way, Check::ByEntering).await.wait().await;
        let sealed = self.store.seal(&name, &supplied)?;
        let cell = match self.attached.lock().entry(name.to_string()) {
            Entry::Occupied(_) => return Err(Problem::AlreadyAttached(name.to_string()).into()),
            Entry::Vacant(place) => Arc::clone(place.insert(AttachedCell::new(attachment, sealed).into())),
        };
        let attached = cell.open(self, OpenCause::Command { accepted: accepted.as_deref() }).await;
        match &attached {
            Ok(Attached { warnings, .. }) => {
                self.store.with(|store| store.remove_ended(&name)).unwrap_or_else(tell_owner);
                self.events.publish(&name, EventKind::Attached(warnings.clone()));
            }
            Err(_) => self.remove(&cell, EndCause::Detached).await?,
        }
        attached
    }

    /// Undoes [`Self::attach`]. The cell's log stays.
    pub async fn detach(&self, name: &str) -> Result<(), GatewayError> {
        match self.find(name)? {
            Found::Run(_) => Err(Problem::NotAttached(name.to_owned()).into()),
            Found::Attached(cell) => self.remove(&cell, EndCause::Detached).await,
            Found::Ended(name, EndedCell { interface }) => {
                if let Some((device, id)) = interface.filter(|(device, _)| !self.claims.has_interface(device))
                {
                    Source::Interface(device).remove(Some(SourceId::Interface(id))).await?;
                }
                self.store.with(|store| store.remove_ended(&name))
            }
        }
    }

    /// Reads a cell's policy again, and opens it if it is closed. `accepted` is from an earlier refusal.
    pub async fn reload(
        self: &Arc<Self>,
        name: &str,
        accepted: Option<&str>,
    ) -> Result<Reloaded, GatewayError> {
        self.end_if_over(Vec::from_iter(self.named(name)), Check::ByEntering).await.wait().await;
        match self.find(name)? {
            Found::Run(cell) => cell.change(Change::Files { accepted }).await,
            Found::Attached(cell) => {
                self.refuse_unless_serving()?;
                cell.change(self, Change::Files { accepted }, |_| ()).await
            }
            Found::Ended(..) => Err(Problem::Ended(name.to_owned()).into()),
        }
    }

    /// Adds a rule to a cell's policy.
    pub async fn allow(&self, name: &str, allow: &Allow) -> Result<Allowed, GatewayError> {
        let live = match self.find(name)? {
            Found::Run(cell) => Some(cell),
            Found::Attached(cell) => cell.live(),
            Found::Ended(..) => return Err(Problem::Ended(name.to_owned()).into()),
        };
        live.ok_or_else(|| Problem::Closed("`cellgate status` says why".to_owned()))?.allow(allow).await
    }

    /// Cuts a cell off for good, and says how many connections were open. The log names `by`.
    pub async fn revoke(&self, name: &str, by: &str) -> Result<usize, GatewayError> {
        match self.find(name)? {
            Found::Attached(cell) if let Some(relay) = self.successor.get() => {
                upgrade::revoke_through(relay, &cell, by)
            }
            Found::Run(cell) => Ok(cell.revoke(by).await),
            Found::Attached(cell) => {
                let (here, there) = tokio::join!(
                    cell.revoke(&self.store, by),
                    self.predecessor.order(&cell.name, Order::Revoke)
                );
                Ok(here? + there)
            }
            Found::Ended(..) => Ok(0),
        }
    }

    /// A cell's certificates and placeholders.
    pub fn guest_config(&self, name: &str) -> Result<GuestConfig, GatewayError> {
        match self.find(name)? {
            Found::Run(cell) => Ok(cell.guest_config()),
            Found::Attached(cell) => cell.guest_config(),
            Found::Ended(..) => Err(Problem::Ended(name.to_owned()).into()),
        }
    }

    /// The totals of cells that have gone, and the status of the others. A paired machine counts as one cell.
    pub(crate) async fn totals(&self) -> (Counts, Vec<CellStatus>) {
        let departed = self.departed.lock().clone();
        let Status { cells, machines, .. } = self.status().await;
        (departed, cells.into_iter().chain(machines.into_iter().filter_map(|it| it.traffic)).collect())
    }

    fn find(&self, name: &str) -> Result<Found, GatewayError> {
        let found = match (&self.run, self.named(name), name.parse()) {
            (Some(cell), ..) => (cell.name.as_str() == name).then(|| Found::Run(Arc::clone(cell))),
            (None, Some(cell), _) => Some(Found::Attached(cell)),
            (None, None, Ok(name)) => {
                self.store.with(|store| store.ended(&name))?.map(|it| Found::Ended(name, it))
            }
            (None, None, Err(_)) => None,
        };
        found.ok_or_else(|| Problem::NoSuchCell(name.to_owned()).into())
    }

    fn named(&self, name: &str) -> Option<Arc<AttachedCell>> {
        self.attached.lock().get(name).cloned()
    }

    fn all(&self) -> Vec<Arc<AttachedCell>> {
        self.attached.lock().values().cloned().collect()
    }

    fn live(&self) -> Vec<Arc<LiveCell>> {
        self.all().iter().filter_map(|cell| cell.live()).chain(self.run.clone()).collect()
    }

    fn refuse_unless_serving(&self) -> Result<(), Problem> {
        match &self.run {
            Some(_) => Err(Problem::NotServing(self.state.clone())),
            None if self.is_stopping.load(SeqCst) => Err(Problem::Stopping),
            None if self.fleet.as_ref().is_some_and(|fleet| fleet.has_lapsed()) => {
                Err(DatabaseError::Away.into())
            }
            None => Ok(()),
        }
    }
}
