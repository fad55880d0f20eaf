//! What crosses a cell's wall without being a flow: visits to its published ports, and what a paired machine
//! has already refused or let in.

use std::sync::Arc;

use cellgate_audit::{LogError, NewRecord};
use cellgate_policy_lang::{Caller, Origin, Reason, Sign};

use super::action::Attempt;
use super::{Checkpoint, Connection, Fault, Kind, Tasks};
use crate::dns::Lookup;

/// The longest name, with each of its bytes escaped.
const MAX_LOOKUP: usize = 4 * 255;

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
    /// Its cell looked a name up, and did not dial it.
    Lookup(Lookup),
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
        let record = self.journal.examined(NewRecord::inbound_refused(port, reason, detail), None);
        self.journal.write(move |log| log.defer(record)).await
    }

    pub(crate) fn record_lookup(&self, lookup: Lookup) {
        self.journal.note(self.lookup(&lookup));
    }

    fn lookup(&self, Lookup { name, count, is_merged, is_odd }: &Lookup) -> NewRecord<'static> {
        // A paired machine's text could be of any length.
        let name = name.split_at(name.floor_char_boundary(MAX_LOOKUP)).0;
        let name = self.journal.vault().loggable_path(name).into_owned();
        let detail = is_merged.then_some("It stands for repeats and for other names too. This was the last.");
        let record = NewRecord::lookup(name.into(), *count, detail);
        self.journal.examined(record, is_odd.then_some(Sign::OddLookups))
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
                let record = NewRecord::inbound_refused(port, reason, detail);
                return inbound(self.journal.examined(record, None)).await;
            }
            Reported::Lookup(lookup) => return inbound(self.lookup(&lookup)).await,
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
    pub(crate) fn refuse_datagram(
        &self,
        guest: Option<std::net::IpAddr>,
        caller: Caller,
        origin: Origin,
        fault: Option<Fault>,
    ) {
        let connection = Connection::of_guest(guest, caller, origin, None, &self.tasks);
        self.refuse(&connection, Kind::Datagram, fault.unwrap_or_else(datagram));
    }
}

fn datagram() -> Fault {
    let why = "Only TCP leaves a cell, and no rule changes that. HTTP/3 clients fall back by themselves.";
    Fault::new(Reason::ProtocolNotAllowed, why)
}
