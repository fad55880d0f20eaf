//! What crosses a cell's wall without being a flow: visits to its published ports, and what a paired machine
//! has already refused or let in.

use std::sync::Arc;

use cellgate_audit::{LogError, NewRecord};
use cellgate_policy_lang::{Caller, Origin, Reason};

use super::action::Attempt;
use super::{Checkpoint, Connection, Fault, Kind, Tasks};

/// Proof that a connection to a published port is on record.
#[must_use]
pub struct Visit {
    tasks: Tasks,
    _counted: Arc<()>,
}

/// One numbered event from a paired machine.
pub struct Report {
    /// What its record calls the cell.
    pub cell: Arc<str>,
    /// The id of the `run` that it belongs to.
    pub run: Arc<str>,
    /// Its number in that run.
    pub number: u64,
    /// What happened.
    pub event: Reported,
}

/// What a paired machine dealt with by itself.
pub enum Reported {
    /// It let a visitor in to this published port.
    Inbound(u16),
    /// It turned a visitor away from this port, with a reason and its detail.
    InboundRefused(u16, Reason, String),
    /// Its kernel refused a packet that was not TCP.
    Datagram(Caller, Origin),
    /// It reset a connection that it could not hand to the gateway.
    Unsent(Caller, Origin),
}

impl Visit {
    /// Runs the relay to its end. `None` if the cell is revoked or settled first, which drops it.
    pub async fn run<T>(self, relay: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.tasks.until_cut() => None,
            ended = relay => Some(ended),
        }
    }
}

impl Checkpoint {
    /// `None` if the cell is revoked or settled, or if the visit cannot be recorded.
    pub(crate) async fn clear_visit(&self, port: u16) -> Option<Visit> {
        if self.visits.is_cut() {
            return None;
        }
        self.journal.write(move |log| log.defer(NewRecord::inbound(port))).await.ok()?;
        Some(Visit { tasks: self.visits.clone(), _counted: Arc::clone(&self.open_visits) })
    }

    pub(crate) async fn refuse_visit(
        &self,
        port: u16,
        reason: Reason,
        detail: String,
    ) -> Result<(), LogError> {
        self.journal.write(move |log| log.defer(NewRecord::inbound_refused(port, reason, detail))).await
    }

    pub(crate) async fn record_report(
        &self,
        Report { cell, run, number, event }: Report,
    ) -> Result<(), LogError> {
        let inbound = |record: NewRecord<'static>| {
            let (cell, run) = (Arc::clone(&cell), Arc::clone(&run));
            self.journal.write(move |log| log.defer(record.in_cell(Some(&cell)).reported(&run, number)))
        };
        let (kind, fault, caller, origin) = match event {
            Reported::Inbound(port) => return inbound(NewRecord::inbound(port)).await,
            Reported::InboundRefused(port, reason, detail) => {
                return inbound(NewRecord::inbound_refused(port, reason, detail)).await;
            }
            Reported::Datagram(caller, origin) => (Kind::Datagram, datagram(), caller, origin),
            Reported::Unsent(caller, origin) => {
                let why = "The machine reset it, since the gateway was out of reach or turned it away.";
                (Kind::Connect, Fault::new(Reason::UpstreamUnreachable, why), caller, origin)
            }
        };
        let attempt = Attempt::new(&Connection::new(caller, origin, Some(cell), &self.tasks), kind);
        self.journal.refuse_as_reported(attempt, fault, run, number).await
    }

    /// Records a packet that has been refused already: by the cell's kernel unless `fault` says otherwise.
    pub(crate) fn refuse_datagram(&self, caller: Caller, origin: Origin, fault: Option<Fault>) {
        let connection = Connection::new(caller, origin, None, &self.tasks);
        self.refuse(&connection, Kind::Datagram, fault.unwrap_or_else(datagram));
    }
}

fn datagram() -> Fault {
    let why = "Only TCP leaves a cell, and no rule changes that. HTTP/3 clients fall back by themselves.";
    Fault::new(Reason::ProtocolNotAllowed, why)
}
