//! The messages. All that a machine ever sends is here, apart from its `Greeting` and the bytes of its flows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_cell::Activity;
use cellgate_gateway::{CellName, VisitReport};
use cellgate_policy_lang::{Caller, CellPart, Policy, Program, Selector, SshSetup};
use serde::{Deserialize, Serialize};

/// What a machine needs to make a cell. It holds certificates and placeholders, and no key or secret.
#[derive(Deserialize, Serialize)]
pub(crate) struct CellConfig {
    pub(crate) edition: String,
    pub(crate) policy: CellPart,
    /// As PEM: the cell's authority, and the owner's private roots.
    pub(crate) trusted: String,
    pub(crate) for_browsers: bool,
    pub(crate) variables: Vec<(String, String)>,
    pub(crate) home_files: Vec<(PathBuf, Vec<u8>)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) ssh: Option<SshSetup>,
    /// Other gateways can serve the machine too.
    #[serde(default)]
    pub(crate) is_fleet: bool,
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
    pub(crate) events: Vec<MachineEvent>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MachineEvent {
    Activity(Activity),
    /// A visit from the machine's loopback to a port that the policy publishes.
    Inbound(VisitReport),
    /// A name that the cell looked up, and did not dial.
    Lookup(cellgate_proxy::Lookup),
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

#[cfg(test)]
mod tests {
    use cellgate_gateway::{Greeting, Membership};

    use super::*;

    #[test]
    fn types_that_the_gateway_defines_keep_their_bytes_on_the_wire() {
        fn check<T: Serialize + serde::de::DeserializeOwned>(json: &str) {
            assert_eq!(serde_json::to_string(&serde_json::from_str::<T>(json).unwrap()).unwrap(), json);
        }
        check::<Greeting>(r#"{"machine":"m","cell":"c","version":"1","system":"s"}"#);
        check::<Membership>(r#"{"state":"awaiting_approval","code":"00"}"#);
        check::<Membership>(r#"{"state":"enrolled","ephemeral":true}"#);
        check::<Membership>(r#"{"state":"not_invited","why":"w"}"#);
        for state in [
            "approved",
            "revoked",
            "unknown",
            "name_taken",
            "too_many_requests",
            "closed",
            "unavailable",
            "busy",
        ] {
            check::<Membership>(&format!(r#"{{"state":"{state}"}}"#));
        }
        check::<MachineEvent>(r#"{"inbound":{"port":80,"refused":{"other_user":7},"left_out":2}}"#);
    }
}
