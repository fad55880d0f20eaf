//! Where everything that crosses a cell's wall is decided, asked about, charged and recorded.
//! It knows no protocol: each describes what it wants as an [`Action`], and gets a [`Clearance`] or a [`Refusal`].

mod action;
mod address;
mod approval;
mod bound;
mod clear;
mod clearance;
mod connection;
mod fault;
mod inbound;
mod journal;
mod ledger;
mod limits;
mod memory;
mod names;
mod reload;
mod reserved;
mod shared;
mod signature;
mod snapshot;
mod spent;
mod tasks;
mod transfer;

use std::sync::Arc;
use std::time::Duration;

use cellgate_audit::{Log, LogError};
use cellgate_policy_lang::{Inspection, Reason};
use tokio_util::sync::CancellationToken;

use self::action::Attempt;
pub(crate) use self::action::{Action, Demand, Kind, RequestLine};
pub(crate) use self::address::admitted;
use self::approval::Approvals;
pub use self::approval::{Answer, Lasts, Pending, StandingAnswers};
pub(crate) use self::approval::{MAX_READ, Preview};
pub(crate) use self::bound::Bound;
pub(crate) use self::clearance::Clearance;
use self::connection::Connections;
pub(crate) use self::connection::{Connection, Slot};
pub(crate) use self::fault::{Fault, Hint, PASS_THROUGH, causes, root_cause};
pub use self::inbound::{Report, Reported, Visit};
use self::journal::Journal;
pub use self::journal::{Alarm, Counts, OnSign, Refused, RefusedSummary};
pub(crate) use self::journal::{Explained, Refusal};
pub use self::ledger::{Ledger, Spending, SpendingRelay, UploadCounts};
pub use self::limits::CountPlaces;
use self::limits::Limits;
use self::memory::Memory;
pub(crate) use self::memory::{Reservation, Width};
pub(crate) use self::names::{HostHeader, Sni};
pub use self::reserved::reserve;
pub use self::shared::{CountChange, CountScope, Lease, SharedCounts};
use self::snapshot::InForce;
pub use self::snapshot::Snapshot;
pub use self::spent::Spent;
pub(crate) use self::tasks::Tasks;
pub(crate) use self::transfer::{Direction, Transfer};
use crate::Settings;

/// One cell's checkpoint. No two cells share any of it.
pub(crate) struct Checkpoint {
    in_force: Arc<InForce>,
    journal: Arc<Journal>,
    approvals: Arc<Approvals>,
    connections: Arc<Connections>,
    ledger: Arc<Ledger>,
    limits: Limits,
    memory: Memory,
    patience: Duration,
    /// The children of this one serve the visitors of published ports.
    visits: Tasks,
    /// Each visit holds a reference, so that they can be counted.
    open_visits: Arc<()>,
    pub(crate) tasks: Tasks,
    /// Another process serves the cell's new connections, so those here should end once that loses nothing.
    pub(crate) retired: CancellationToken,
    /// That one has newer secrets, so no further request should come here.
    pub(crate) outdated: CancellationToken,
}

impl Checkpoint {
    pub(crate) fn new(snapshot: Snapshot, log: Arc<Log>, settings: &Settings) -> Arc<Self> {
        let (tasks, ledger, policy) =
            (Tasks::default(), Arc::clone(&settings.ledger), Arc::clone(&snapshot.policy));
        let in_force = InForce::new(snapshot, &ledger, settings.lease.clone());
        let may_stall = settings.log_may_stall || policy.log().sync();
        let journal = Journal::new(log, may_stall, Arc::clone(&in_force), &tasks, settings.on_sign.clone());
        Arc::new(Self {
            approvals: Approvals::new(Arc::clone(&journal), settings.on_question.clone()),
            connections: Connections::new(settings.max_connections),
            memory: Memory::new(policy.cell().buffer_memory(), settings.release_free_memory),
            limits: Limits::new(
                settings.counts.clone(),
                ledger.folder_for_limits(),
                settings.shared_counts.clone(),
            ),
            patience: settings.patience,
            visits: tasks.child(),
            open_visits: Arc::default(),
            retired: CancellationToken::new(),
            outdated: CancellationToken::new(),
            in_force,
            journal,
            ledger,
            tasks,
        })
    }

    /// Counts a new connection among those that are open, until the slot is dropped. `None` is recorded.
    pub(crate) fn enter(&self, connection: &Arc<Connection>) -> Option<Slot> {
        self.connections.enter(Some(connection)).or_else(|| {
            let limit = self.connections.limit();
            let why = format!("The cell already has {limit} connections open, which is the limit.");
            self.refuse(connection, Kind::Connect, Fault::new(Reason::LimitExceeded, why));
            None
        })
    }

    /// The same for a connection to the cell's DNS, which leads nowhere.
    pub(crate) fn enter_dns(&self) -> Option<Slot> {
        self.connections.enter(None)
    }

    /// How much of a connection is to be read. This only picks the protocol, and allows nothing.
    pub(crate) fn inspection(&self, connection: &Arc<Connection>) -> Result<Inspection, Refusal> {
        let snapshot = self.in_force.read().snapshot().cloned();
        snapshot
            .and_then(|snapshot| Ok(snapshot.policy.inspection(&connection.caller, &connection.origin)?))
            .map_err(|fault| self.refuse(connection, Kind::Connect, fault))
    }

    /// Records a refusal that a protocol has come to by itself.
    pub(crate) fn refuse(&self, connection: &Arc<Connection>, kind: Kind, fault: Fault) -> Refusal {
        self.journal.refuse(&Attempt::new(connection, kind), fault, None)
    }

    /// Memory that would make something faster, if plenty is free.
    pub(crate) fn spare_memory(&self, bytes: usize) -> Option<Reservation> {
        self.memory.spare(bytes)
    }

    /// Whether so little is under way that the largest decoders can be afforded.
    pub(crate) fn is_quiet(&self) -> bool {
        self.memory.is_quiet()
    }

    /// Memory that a transfer cannot do without. It waits for other transfers to give some back.
    pub(crate) async fn reserve_memory(&self, bytes: usize) -> Result<Reservation, Fault> {
        self.memory.reserve(bytes).await
    }

    /// The most that [`Self::reserve_memory`] can give at once.
    pub(crate) fn largest_reservation(&self) -> usize {
        self.memory.largest()
    }

    /// The terms in force, or the last that were. For looking ahead: only [`Self::clear`] decides.
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.in_force.latest()
    }

    /// How long a cell that floods its log with denials should wait before its next connection.
    pub(crate) fn delay(&self) -> Duration {
        self.journal.delay()
    }

    pub(crate) fn pending(&self) -> Vec<Pending> {
        self.approvals.pending()
    }

    pub(crate) async fn answer(&self, id: &str, answer: Answer) -> Result<Option<Pending>, LogError> {
        self.approvals.answer(id, answer).await
    }

    pub(crate) fn withdraw_answer(&self, id: &str) -> bool {
        self.approvals.withdraw(id)
    }

    pub(crate) fn hand_over_answers(&self) -> StandingAnswers {
        self.approvals.hand_over()
    }

    pub(crate) fn take_over_answers(&self, answers: StandingAnswers) {
        self.approvals.take_over(answers);
    }

    pub(crate) fn refused(&self) -> Vec<Refused> {
        self.journal.refused()
    }

    pub(crate) async fn next_refusal(&self) {
        self.journal.on_refusal.notified().await;
    }

    pub(crate) fn counts(&self) -> Counts {
        self.journal.counts()
    }

    pub(crate) fn open_connections(&self) -> usize {
        self.connections.count()
    }

    /// Gives open connections time to finish, then cuts the rest. Afterwards nothing more is recorded.
    pub(crate) async fn settle(&self, grace: Duration) -> RefusedSummary {
        if !self.connections.all_end_within(grace).await {
            tracing::debug!("cutting the connections that are still open");
        }
        self.tasks.cancel().await;
        self.approvals.forget_all();
        self.ledger.settle().await;
        self.snapshot().vault.close().await;
        self.journal.settle().await
    }
}
