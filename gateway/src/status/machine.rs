//! What the owner is told of a paired machine.

use serde::{Deserialize, Serialize};

use super::{CellStatus, JoinRequest};

/// One machine. `version`, `system` and `cells` are its own account of itself.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct MachineStatus {
    /// Its name.
    pub name: String,
    /// Whether it can run cells.
    pub state: MachineState,
    /// Its cellgate's version.
    pub version: Option<String>,
    /// Its kernel and processor.
    pub system: Option<String>,
    /// The time of its last heartbeat since the gateway started.
    pub last_seen: Option<String>,
    /// The cells that are running on it.
    pub cells: Vec<String>,
    /// The id of the invitation that enrolled it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invitation: Option<String>,
    /// It is forgotten when it leaves.
    #[serde(default)]
    pub ephemeral: bool,
    /// Its policy, log and totals, once it is approved.
    pub traffic: Option<CellStatus>,
}

/// Whether a machine can run cells.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MachineState {
    /// It has asked to join, and gets nothing.
    AwaitingApproval,
    /// It is running a cell.
    Online,
    /// It is approved, and not connected.
    Offline,
    /// The owner has cut it off.
    Revoked,
    /// The gateway cannot serve it until a fault is put right.
    Closed,
}

impl MachineState {
    /// As in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::AwaitingApproval => "awaiting_approval",
            Self::Online => "online",
            Self::Offline => "offline",
            Self::Revoked => "revoked",
            Self::Closed => "closed",
        }
    }
}

impl From<JoinRequest> for MachineStatus {
    fn from(JoinRequest { machine, version, system, .. }: JoinRequest) -> Self {
        Self {
            name: machine,
            state: MachineState::AwaitingApproval,
            version: Some(version),
            system: Some(system),
            last_seen: None,
            cells: Vec::new(),
            invitation: None,
            ephemeral: false,
            traffic: None,
        }
    }
}
