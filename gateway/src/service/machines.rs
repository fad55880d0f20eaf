//! Paired machines. An approved machine is an attached cell whose source is its key: one policy, authority and
//! log for all that runs on it, since its root could pass any of its cells off as another.

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Service;
use super::attached::AttachedCell;
use super::joins::Joins;
use crate::attachment::{Attached, Attachment};
use crate::error::{GatewayError, Problem};
use crate::events::EndCause;
use crate::live::LiveCell;
use crate::name::CellName;
use crate::oidc::IssuerKeys;
use crate::policy_source::PolicySource;
use crate::source::Source;
use crate::status::{CellState, JoinRequest, MachineState, MachineStatus};

/// Each cell of a machine has a connection of its own.
const MAX_CONNECTIONS: usize = 256;

/// A machine's own account of itself. Only its key is proof.
#[derive(Clone, Deserialize, Serialize)]
pub struct Greeting {
    /// Its name.
    pub machine: CellName,
    /// The cell that this connection is for.
    pub cell: Option<CellName>,
    /// Its cellgate's version.
    pub version: String,
    /// The kernel's name and release, and the processor's kind.
    pub system: String,
}

/// What a machine is told: the answer to a request to join, and the reason for each refusal.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "state")]
pub enum Membership {
    /// It may run cells.
    Approved,
    /// It has asked to join.
    AwaitingApproval {
        /// What the owner must approve.
        code: String,
    },
    /// The owner has cut it off.
    Revoked,
    /// Never asked, or rejected, or its request expired.
    Unknown,
    /// Another machine or a cell has its name.
    NameTaken,
    /// It must try later.
    TooManyRequests,
    /// Approved, but the gateway cannot serve it just now.
    Closed,
    /// Its invitation has made it a machine.
    Enrolled {
        /// It is forgotten when it leaves.
        ephemeral: bool,
    },
    /// What it showed is no invitation.
    NotInvited {
        /// For its owner.
        why: String,
    },
    /// This gateway cannot tell just now. Another of its fleet may.
    Unavailable,
    /// The same, for a cause that is likely to pass in a moment.
    Busy,
}

#[derive(Default)]
pub(super) struct Machines {
    url: OnceLock<String>,
    pub(super) joins: Mutex<Joins>,
    pub(super) issuers: IssuerKeys,
    /// By key, for those that have connected since the gateway started.
    seen: Mutex<HashMap<String, Arc<Contact>>>,
}

/// What an approved machine has said of itself.
#[derive(Default)]
struct Contact {
    latest: Mutex<Option<(Greeting, Timestamp)>>,
    /// The greeting of each open connection.
    connections: Mutex<Vec<Arc<Greeting>>>,
    /// When a connection last ended, or else when that was first asked.
    left: Mutex<Option<Instant>>,
}

/// A connection of an approved machine. The machine is online until the last is dropped.
pub struct MachineConnection {
    live: Arc<LiveCell>,
    contact: Arc<Contact>,
    greeting: Arc<Greeting>,
}

impl MachineConnection {
    /// The machine's proxy and log.
    pub fn live(&self) -> &Arc<LiveCell> {
        &self.live
    }

    /// What the machine said when it connected.
    pub fn greeting(&self) -> &Greeting {
        &self.greeting
    }

    /// Notes that the machine is alive, for `status`.
    pub fn note_heartbeat(&self) {
        *self.contact.latest.lock() = Some((Greeting::clone(&self.greeting), Timestamp::now()));
    }
}

impl Drop for MachineConnection {
    fn drop(&mut self) {
        *self.contact.left.lock() = Some(Instant::now());
        self.contact.connections.lock().retain(|open| !Arc::ptr_eq(open, &self.greeting));
    }
}

impl Service {
    pub(super) fn machine(&self, greeting: &Greeting, key: &str) -> Option<Arc<AttachedCell>> {
        self.named(greeting.machine.as_str()).filter(|cell| cell.paired_key().as_deref() == Some(key))
    }

    /// Sets the URL that `status` shows. Only the first call counts.
    pub fn set_pairing_url(&self, url: String) {
        self.machines.url.get_or_init(|| url);
    }

    /// Admits a connection whose peer has proved that it holds `key`, if that machine is approved.
    pub async fn connect_machine(
        self: &Arc<Self>,
        greeting: Greeting,
        key: &str,
    ) -> Result<MachineConnection, Membership> {
        let machine = match &self.fleet {
            Some(fleet) => fleet.machine(self, &greeting.machine, key).await?,
            None => self.machine(&greeting, key).ok_or_else(|| {
                let code = self.machines.joins.lock().code_of(key, Instant::now());
                code.map_or(Membership::Unknown, |code| Membership::AwaitingApproval { code })
            })?,
        };
        if machine.is_revoked() {
            return Err(Membership::Revoked);
        }
        let live = machine.live().ok_or(Membership::Closed)?;
        let contact = self.machines.contact(key);
        let greeting = Arc::new(greeting);
        {
            let mut connections = contact.connections.lock();
            if connections.len() >= MAX_CONNECTIONS {
                return Err(Membership::TooManyRequests);
            }
            connections.push(Arc::clone(&greeting));
        }
        Ok(MachineConnection { live, contact, greeting })
    }

    /// Takes a request to join from the holder of `key`.
    pub async fn ask_to_join(&self, greeting: Greeting, key: &str, address: IpAddr) -> Membership {
        if let Some(fleet) = &self.fleet {
            return fleet.ask_to_join(self, greeting, key, address).await.unwrap_or_else(|_| fleet.excuse());
        }
        let is_taken = |cell: Arc<AttachedCell>| cell.paired_key().is_none() || !cell.is_revoked();
        match self.machine(&greeting, key) {
            Some(machine) if machine.is_revoked() => Membership::Revoked,
            Some(_) => Membership::Approved,
            // A key has one name, or revoking that name would not end it. The machine makes another key.
            None if self.all().iter().any(|cell| cell.paired_key().as_deref() == Some(key)) => {
                Membership::Revoked
            }
            None if self.named(greeting.machine.as_str()).is_some_and(is_taken) => Membership::NameTaken,
            None => self.machines.joins.lock().ask(greeting, key, address, Instant::now()),
        }
    }

    /// Approves a request to join. The machine takes the place of a revoked one of its name.
    pub async fn approve_machine(
        self: &Arc<Self>,
        code: &str,
        policy: PolicySource,
        log: Option<PathBuf>,
        accepted: Option<String>,
    ) -> Result<Attached, GatewayError> {
        if let Some(fleet) = &self.fleet {
            return fleet.approve_machine(self, code, policy, log, accepted).await;
        }
        let request = self.machines.joins.lock().find(code, Instant::now());
        let (name, key) = request.ok_or_else(|| Problem::NoSuchMachineRequest(code.to_owned()))?;
        self.refuse_unless_serving()?;
        if let Some(earlier) =
            self.named(name.as_str()).filter(|it| it.paired_key().is_some() && it.is_revoked())
        {
            self.remove(&earlier, EndCause::Detached).await?;
        }
        let mut attachment = Attachment::new(name, policy, Source::Paired { key });
        (attachment.log, attachment.accepted) = (log, accepted);
        let attached = self.attach(attachment, Default::default()).await?;
        self.machines.joins.lock().remove(code);
        Ok(attached)
    }
}

impl Machines {
    /// `None` if no machine is waiting under this code.
    pub(super) fn answer(&self, code: &str, approves: bool) -> Result<Option<JoinRequest>, GatewayError> {
        let mut joins = self.joins.lock();
        match joins.find(code, Instant::now()) {
            Some((name, _)) if approves => Err(Problem::MachineNeedsPolicy(name.to_string()).into()),
            _ => Ok(joins.remove(code)),
        }
    }

    pub(super) fn url(&self) -> Option<String> {
        self.url.get().cloned()
    }

    pub(super) fn waiting(&self) -> Vec<JoinRequest> {
        self.joins.lock().all(Instant::now())
    }

    fn contact(&self, key: &str) -> Arc<Contact> {
        Arc::clone(self.seen.lock().entry(key.to_owned()).or_default())
    }

    /// How many connections it has open, and when the last ended.
    pub(super) fn presence(&self, key: &str) -> (usize, Instant) {
        let contact = self.contact(key);
        let connections = contact.connections.lock().len();
        (connections, *contact.left.lock().get_or_insert_with(Instant::now))
    }

    /// How long it has had no connection.
    pub(super) fn absence(&self, key: &str) -> Duration {
        let (connections, left) = self.presence(key);
        if connections == 0 { left.elapsed() } else { Duration::ZERO }
    }

    pub(super) fn forget_all_but(&self, keys: &HashSet<String>) {
        self.seen.lock().retain(|key, contact| keys.contains(key) || Arc::strong_count(contact) > 1);
    }

    pub(super) async fn status(&self, key: &str, machine: &AttachedCell) -> MachineStatus {
        let (contact, traffic) = (self.contact(key), machine.status().await);
        let (connections, latest) = (contact.connections.lock().clone(), contact.latest.lock().clone());
        MachineStatus {
            state: match traffic.state {
                CellState::Revoked => MachineState::Revoked,
                CellState::Closed => MachineState::Closed,
                CellState::Running if connections.is_empty() => MachineState::Offline,
                CellState::Running => MachineState::Online,
            },
            version: latest.as_ref().map(|(greeting, _)| greeting.version.clone()),
            system: latest.as_ref().map(|(greeting, _)| greeting.system.clone()),
            last_seen: latest.map(|(_, time)| format!("{time:.0}")),
            cells: connections.iter().filter_map(|open| Some(open.cell.as_ref()?.to_string())).collect(),
            traffic: Some(traffic),
            ..machine.stored().offline()
        }
    }
}
