//! The messages. All that a machine ever sends is here, apart from the bytes of its flows.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_cell::Activity;
use cellgate_policy_lang::{Caller, CellPart, Policy, Program, Selector, printable};
use serde::{Deserialize, Serialize};

use crate::CellName;
use crate::visitors::Visit;

/// Who is speaking, by their own account. Only the key is proof.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Greeting {
    pub(crate) machine: CellName,
    /// The cell that this connection is for.
    pub(crate) cell: Option<CellName>,
    pub(crate) version: String,
    /// The kernel's name and release, and the processor's kind.
    pub(crate) system: String,
}

/// How a machine stands with the gateway. It is the answer to a request to join, and the body of each refusal.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case", tag = "state")]
pub(crate) enum Standing {
    Approved,
    AwaitingApproval {
        code: String,
    },
    Revoked,
    /// Never asked, or rejected, or its request expired.
    Unknown,
    NameTaken,
    TooManyRequests,
    /// Approved, but the gateway cannot serve it just now.
    Closed,
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Approved => "this machine is approved",
            Self::AwaitingApproval { code } => {
                let code = printable(code);
                return write!(
                    f,
                    "this machine is awaiting_approval. On the gateway: cellgate approve {code} --policy FILE"
                );
            }
            Self::Revoked => "the gateway has revoked this machine. `cellgate pair URL` asks to join anew",
            Self::Unknown => "this machine is not paired with that gateway. `cellgate pair URL` asks to join",
            Self::NameTaken => {
                "the gateway already has a machine or a cell of that name. Choose another with --name"
            }
            Self::TooManyRequests => "the gateway has had too many requests from here. Try again in a minute",
            Self::Closed => "the gateway cannot serve this machine now. `cellgate status` there says why",
        })
    }
}

/// What a machine needs to make a cell. It holds certificates and placeholders, and no key or secret.
#[derive(Deserialize, Serialize)]
pub(crate) struct Brief {
    pub(crate) edition: String,
    pub(crate) policy: CellPart,
    /// As PEM: the cell's authority, and the owner's private roots.
    pub(crate) trusted: String,
    pub(crate) for_browsers: bool,
    pub(crate) variables: Vec<(String, String)>,
    pub(crate) home_files: Vec<(PathBuf, Vec<u8>)>,
}

/// Events of one run, in order. It is sent again until it is acknowledged.
#[derive(Deserialize, Serialize)]
pub(crate) struct Batch {
    pub(crate) cell: CellName,
    /// Random, since a cell's name can be used again.
    pub(crate) run: u64,
    /// The number of the first event. They count from 1.
    pub(crate) first: u64,
    /// Some of these may already be in the log.
    pub(crate) is_resent: bool,
    pub(crate) events: Vec<Happening>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Happening {
    Activity(Activity),
    /// A visit from the machine's loopback to a port that the policy publishes.
    Inbound(Visit),
    /// A packet that the cell's kernel refused.
    Datagram {
        caller: SentCaller,
        host: String,
        port: u16,
    },
    /// A connection that was reset on the machine, since the gateway was out of reach.
    Unsent {
        caller: SentCaller,
        host: String,
        port: u16,
    },
}

/// A [`Caller`], with its selectors named as the gateway names them.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SentCaller {
    Known {
        path: String,
        script: Option<String>,
        launchers: Vec<String>,
        matched: Vec<String>,
        descends: Vec<String>,
        tainted: Option<String>,
    },
    Unknown,
    Unmarked,
}

impl SentCaller {
    pub(crate) fn new(caller: &Caller, names: &BTreeMap<Selector, Vec<String>>) -> Self {
        let program = match caller {
            Caller::Known(program) => program,
            Caller::Unknown => return Self::Unknown,
            Caller::Unmarked => return Self::Unmarked,
        };
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let named = |selectors: &[Selector]| {
            selectors.iter().filter_map(|one| names.get(one)).flatten().cloned().collect()
        };
        Self::Known {
            path: text(&program.path),
            script: program.script.as_deref().map(text),
            launchers: program.launchers.iter().map(|path| text(path)).collect(),
            matched: named(&program.matched),
            descends: named(&program.descends),
            tainted: program.tainted.clone(),
        }
    }

    /// A machine can claim any of the policy's programs, and nothing more than that.
    pub(crate) fn under(self, policy: &Policy) -> Caller {
        let known =
            |names: Vec<String>| names.iter().filter_map(|name| policy.selector(name)).cloned().collect();
        match self {
            Self::Known { path, script, launchers, matched, descends, tainted } => {
                Caller::Known(Arc::new(Program {
                    path: path.into(),
                    script: script.map(Into::into),
                    launchers: launchers.into_iter().map(Into::into).collect(),
                    matched: known(matched),
                    descends: known(descends),
                    tainted,
                }))
            }
            Self::Unknown => Caller::Unknown,
            Self::Unmarked => Caller::Unmarked,
        }
    }
}
