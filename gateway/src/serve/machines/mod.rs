//! The gateway's side of pairing. An approved machine is an attached cell whose source is its key: one policy,
//! authority and log for all that runs on it, since its root could pass any of its cells off as another.

mod events;
mod joins;
mod link;
mod listener;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use jiff::Timestamp;
use parking_lot::Mutex;

use self::events::Receipts;
use self::joins::Joins;
pub(super) use self::listener::open;
use super::attached::{AttachedCell, Leaving};
use super::cells::Cells;
use crate::control::{CellState, CellStatus, JoinRequest, MachineState, MachineStatus};
use crate::error::{GatewayError, Problem};
use crate::gate::Gate;
use crate::pairing::{Greeting, PairingUrl, Standing};
use crate::{Attached, Attachment, PolicySource, Source};

/// Each cell of a machine has a connection of its own.
const MOST_LINKS: usize = 256;

#[derive(Default)]
pub(super) struct Machines {
    url: OnceLock<PairingUrl>,
    joins: Mutex<Joins>,
    /// By key, for those that have connected since the gateway started.
    seen: Mutex<HashMap<String, Arc<Presence>>>,
}

/// What an approved machine has said of itself.
#[derive(Default)]
struct Presence {
    latest: Mutex<Option<(Greeting, Timestamp)>>,
    /// The greeting of each open connection.
    links: Mutex<Vec<Arc<Greeting>>>,
    receipts: Receipts,
}

/// A connection of an approved machine.
struct Admitted {
    gate: Arc<Gate>,
    presence: Arc<Presence>,
    greeting: Arc<Greeting>,
}

impl Drop for Admitted {
    fn drop(&mut self) {
        self.presence.links.lock().retain(|link| !Arc::ptr_eq(link, &self.greeting));
    }
}

impl Cells {
    fn machine(&self, greeting: &Greeting, key: &str) -> Option<Arc<AttachedCell>> {
        self.named(greeting.machine.as_str()).filter(|cell| cell.paired_key().as_deref() == Some(key))
    }

    fn admit(&self, greeting: Greeting, key: &str) -> Result<Admitted, Standing> {
        let Some(machine) = self.machine(&greeting, key) else {
            let code = self.machines.joins.lock().code_of(key, Instant::now());
            return Err(code.map_or(Standing::Unknown, |code| Standing::AwaitingApproval { code }));
        };
        if machine.is_revoked() {
            return Err(Standing::Revoked);
        }
        let gate = machine.gate().ok_or(Standing::Closed)?;
        let presence = Arc::clone(self.machines.seen.lock().entry(key.to_owned()).or_default());
        let greeting = Arc::new(greeting);
        {
            let mut links = presence.links.lock();
            if links.len() >= MOST_LINKS {
                return Err(Standing::TooManyRequests);
            }
            links.push(Arc::clone(&greeting));
        }
        Ok(Admitted { gate, presence, greeting })
    }

    fn ask_to_join(&self, greeting: Greeting, key: &str, address: IpAddr) -> Standing {
        let is_taken = |cell: Arc<AttachedCell>| cell.paired_key().is_none() || !cell.is_revoked();
        match self.machine(&greeting, key) {
            Some(machine) if machine.is_revoked() => Standing::Revoked,
            Some(_) => Standing::Approved,
            // A key has one name, or revoking that name would not end it. The machine makes another key.
            None if self.all().iter().any(|cell| cell.paired_key().as_deref() == Some(key)) => {
                Standing::Revoked
            }
            None if self.named(greeting.machine.as_str()).is_some_and(is_taken) => Standing::NameTaken,
            None => self.machines.joins.lock().ask(greeting, key, address, Instant::now()),
        }
    }

    /// `None` if no machine is waiting under this code. It takes the place of a revoked machine of its name.
    pub(super) async fn approve_machine(
        self: &Arc<Self>,
        code: &str,
        policy: PolicySource,
        log: Option<std::path::PathBuf>,
        accepted: Option<String>,
    ) -> Result<Option<Attached>, GatewayError> {
        let Some((name, key)) = self.machines.joins.lock().find(code, Instant::now()) else {
            return Ok(None);
        };
        if let Some(earlier) =
            self.named(name.as_str()).filter(|it| it.paired_key().is_some() && it.is_revoked())
        {
            self.remove(&earlier, Leaving::Detached).await?;
        }
        let mut attachment = Attachment::new(name, policy, Source::Paired { key });
        (attachment.log, attachment.accepted) = (log, accepted);
        let attached = self.attach(attachment).await?;
        self.machines.joins.lock().remove(code);
        Ok(Some(attached))
    }

    /// `None` if no machine is waiting under this code.
    pub(super) fn answer_machine(
        &self,
        code: &str,
        approves: bool,
    ) -> Result<Option<JoinRequest>, GatewayError> {
        let mut joins = self.machines.joins.lock();
        match joins.find(code, Instant::now()) {
            Some((name, _)) if approves => Err(Problem::MachineNeedsPolicy(name.to_string()).into()),
            _ => Ok(joins.remove(code)),
        }
    }
}

impl Machines {
    pub(super) fn url(&self) -> Option<String> {
        self.url.get().map(ToString::to_string)
    }

    pub(super) fn waiting(&self) -> Vec<JoinRequest> {
        self.joins.lock().all(Instant::now())
    }

    pub(super) fn status(&self, key: &str, gate: CellStatus) -> MachineStatus {
        let presence = self.seen.lock().get(key).cloned().unwrap_or_default();
        let (links, latest) = (presence.links.lock().clone(), presence.latest.lock().clone());
        MachineStatus {
            name: gate.name.clone(),
            state: match gate.state {
                CellState::Revoked => MachineState::Revoked,
                CellState::Closed => MachineState::Closed,
                CellState::Running if links.is_empty() => MachineState::Offline,
                CellState::Running => MachineState::Online,
            },
            version: latest.as_ref().map(|(greeting, _)| greeting.version.clone()),
            system: latest.as_ref().map(|(greeting, _)| greeting.system.clone()),
            last_seen: latest.map(|(_, time)| format!("{time:.0}")),
            cells: links.iter().filter_map(|link| Some(link.cell.as_ref()?.to_string())).collect(),
            traffic: Some(gate),
        }
    }
}
