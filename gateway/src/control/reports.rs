//! What the owner is told. `--json` prints these as they are.

use std::fmt;
use std::path::PathBuf;

use cellgate_policy_lang::printable;
use cellgate_proxy::{Counts, Pending};
use serde::{Deserialize, Serialize};

use crate::{CellName, PolicySource};

/// All that is running under one state directory.
#[derive(Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether `serve` is running.
    pub serving: bool,
    /// Those of `run` and of `serve`, by name.
    pub cells: Vec<CellStatus>,
    /// Processes that did not answer, whose cells are missing above.
    pub warnings: Vec<String>,
}

/// One cell.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct CellStatus {
    /// Its name.
    pub name: String,
    /// `run`, or how it is attached.
    pub source: String,
    /// The paired machine that it is on.
    pub machine: Option<String>,
    /// Whether traffic can pass.
    pub state: CellState,
    /// Why it is closed, and what to do.
    pub message: Option<String>,
    /// Its policy file and presets.
    pub policy: String,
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
#[non_exhaustive]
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
    pub(crate) fn closed(name: &CellName, source: String, policy: &PolicySource, why: String) -> Self {
        Self {
            name: name.to_string(),
            source,
            machine: None,
            state: CellState::Closed,
            message: Some(why),
            policy: policy.absolute().to_string(),
            log: None,
            started: None,
            connections: 0,
            pending: 0,
            counts: Counts::default(),
        }
    }
}

/// Something that awaits the owner. It displays as one line that is safe for a terminal.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Question {
    /// The cell that asks.
    pub cell: Option<String>,
    /// What it asks for.
    #[serde(flatten)]
    pub about: Pending,
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Pending { program, script, tainted, host, port, method, path, secret, .. } = &self.about;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        // What the cell chose comes last, so that it cannot push the destination out of sight.
        let mut text = format!("{host}:{port}");
        text.extend(secret.iter().map(|secret| format!(" with secret {secret}")));
        text.extend(tainted.iter().map(|_| " (tainted)"));
        text += &format!(" <- {program}");
        text.extend(script.iter().chain(method).chain(path).map(|part| format!(" {part}")));
        f.write_str(&printable(&text))
    }
}

/// What a reload did.
#[derive(Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Reloaded {
    /// As `policy diff` prints them.
    pub changes: String,
    /// How many open connections the new policy forbade.
    pub cut: usize,
    /// What it could not change, and the like.
    pub warnings: Vec<String>,
}

/// What to put into a sandbox that cellgate did not make. None of it is a secret's value or a private key.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Kit {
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
}
