//! What awaits the owner's answer.

use std::fmt;
use std::net::IpAddr;

use cellgate_policy_lang::printable;
use cellgate_proxy::Pending;
use serde::{Deserialize, Serialize};

/// It displays as one line that is safe for a terminal.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", tag = "kind")]
#[non_exhaustive]
pub enum Question {
    /// A connection or request that a rule leaves to the owner.
    Traffic {
        /// The cell, or the paired machine, that asks.
        cell: String,
        /// What it asks for.
        #[serde(flatten)]
        about: Box<Pending>,
    },
    /// A machine's request to join.
    Machine(JoinRequest),
}

/// All but `id`, `code` and `address` is the machine's own account of itself.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct JoinRequest {
    /// For `approve` and `reject`.
    pub id: String,
    /// What `cellgate pair` printed on the machine.
    pub code: String,
    /// The name that it asks for.
    pub machine: String,
    /// Where the request came from.
    pub address: IpAddr,
    /// Its cellgate's version.
    pub version: String,
    /// Its kernel and processor.
    pub system: String,
}

impl Question {
    /// For `approve` and `reject`.
    pub fn id(&self) -> &str {
        match self {
            Self::Traffic { about, .. } => &about.id,
            Self::Machine(request) => &request.id,
        }
    }

    /// The name of the cell or machine that asks.
    pub fn asker(&self) -> &str {
        match self {
            Self::Traffic { cell, .. } => cell,
            Self::Machine(request) => &request.machine,
        }
    }
}

impl fmt::Display for Question {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&match self {
            Self::Traffic { about, .. } => describe(about),
            Self::Machine(JoinRequest { code, address, version, system, .. }) => {
                format!("to join, with code {code}, from {address} (cellgate {version} on {system})")
            }
        }))
    }
}

/// What the cell chose comes last, so that it cannot push the destination out of sight.
fn describe(
    Pending { program, script, tainted, host, port, method, path, action, secret, .. }: &Pending,
) -> String {
    let mut text = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    text.extend(secret.iter().map(|secret| format!(" with secret {secret}")));
    text.extend(tainted.iter().map(|_| " (tainted)"));
    text += &format!(" <- {program}");
    text.extend(script.iter().chain(method).chain(path).map(|part| format!(" {part}")));
    text.extend(action.iter().map(|action| format!(" [{action}]")));
    text
}
