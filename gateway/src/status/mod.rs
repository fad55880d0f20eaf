//! What the owner is told. `--json` prints these as they are.

mod machine;
mod question;

use std::path::PathBuf;

use cellgate_proxy::Counts;
use serde::{Deserialize, Serialize};

pub use self::machine::{MachineState, MachineStatus};
pub use self::question::{JoinRequest, Question};
use crate::labels::Labels;
use crate::name::CellName;
use crate::policy_source::PolicySource;

/// All that is running under one state directory.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Status {
    /// Whether `serve` is running.
    pub serving: bool,
    /// Those of `run` and of `serve`, by name.
    pub cells: Vec<CellStatus>,
    /// Where machines can ask to join, if `serve` accepts any.
    pub pairing_url: Option<String>,
    /// Those that have asked to join, or have been approved.
    pub machines: Vec<MachineStatus>,
    /// Processes that did not answer, whose cells are missing above.
    pub warnings: Vec<String>,
}

/// One cell.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CellStatus {
    /// Its name.
    pub name: String,
    /// What it was given when it was made.
    #[serde(default)]
    pub labels: Labels,
    /// In a fleet, the gateway that serves it. A machine may have several, joined by commas.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// `run`, or how it is attached.
    pub source: String,
    /// Whether traffic can pass.
    pub state: CellState,
    /// Why it is closed, and what to do.
    pub message: Option<String>,
    /// What the owner should know about it, though it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// When it ends by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<String>,
    /// Its policy file and presets.
    pub policy: String,
    /// The project that a `run` works in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<PathBuf>,
    /// The ports of a `run` that are on the host's loopback.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub published: Vec<cellgate_policy_lang::Publication>,
    /// Its log.
    pub log: Option<PathBuf>,
    /// When this process began to serve it.
    pub started: Option<String>,
    /// How many connections it has open.
    pub connections: usize,
    /// How many of its questions await the owner.
    pub pending: usize,
    /// Totals since `started`.
    #[serde(flatten)]
    pub counts: Counts,
}

/// Whether a cell's traffic can pass.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CellState {
    /// By its policy.
    Running,
    /// Not since the owner cut it off.
    Revoked,
    /// Not until a fault is put right.
    Closed,
}

impl CellState {
    /// As in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Revoked => "revoked",
            Self::Closed => "closed",
        }
    }
}

impl CellStatus {
    pub(crate) fn closed(
        name: &CellName,
        labels: &Labels,
        source: String,
        policy: &PolicySource,
        why: String,
    ) -> Self {
        Self {
            name: name.to_string(),
            labels: labels.clone(),
            gateway: None,
            source,
            state: CellState::Closed,
            message: Some(why),
            policy: policy.absolute().to_string(),
            warning: None,
            expires: None,
            project: None,
            published: Vec::new(),
            log: None,
            started: None,
            connections: 0,
            pending: 0,
            counts: Counts::default(),
        }
    }
}

/// What a reload did.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Reloaded {
    /// As `policy diff` prints them.
    pub changes: String,
    /// How many open connections the new policy forbade.
    pub cut: usize,
    /// What it could not change, and the like.
    pub warnings: Vec<String>,
}

/// The policy that is in force for a cell, without its private addresses or where its secrets are kept.
#[derive(Deserialize, Serialize)]
pub struct PolicyOverview {
    /// What the cell may reach, a line for each rule.
    pub overview: String,
    /// The signs that `[[on]]` notifies of.
    pub notifies: Vec<String>,
    /// The signs for which it revokes.
    pub revokes: Vec<String>,
}

/// What to put into a sandbox that cellgate did not make. None of it is a secret's value or a private key.
#[derive(Debug, Deserialize, Serialize)]
pub struct GuestConfig {
    /// The certificate of the cell's authority, as PEM.
    pub ca: String,
    /// That and every root that the gateway trusts.
    pub bundle: String,
    /// The variables that make clients read such a bundle.
    pub bundle_variables: Vec<String>,
    /// The placeholders, and the proxy settings if the cell needs any.
    pub variables: Vec<(String, String)>,
    /// Placeholders in files, by their path in the cell's home.
    pub home_files: Vec<(PathBuf, Vec<u8>)>,
    /// Lines for the cell's `known_hosts`, if cellgate logs in over SSH for it.
    #[serde(default)]
    pub known_hosts: String,
}
