//! What suggests an attack, where the rest suggests a missing rule.

use std::net::IpAddr;

use cellgate_policy_lang::{Host, Reason};
use serde::Serialize;

use super::Entry;

/// The gravest first.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Sign {
    ForeignCredential,
    ScrubbedEcho,
    HostMismatch,
    PrivateAddress,
    OddNames,
    AmbiguousRequest,
    ProgramTainted,
    LimitExceeded,
}

impl Sign {
    /// The sign that one record is by itself.
    pub(crate) fn of(entry: &Entry<'_>) -> Option<Self> {
        if entry.scrubbed.is_some_and(|count| count > 0) {
            return Some(Self::ScrubbedEcho);
        }
        match entry.reason? {
            Reason::ForeignCredential => Some(Self::ForeignCredential),
            Reason::HostMismatch => Some(Self::HostMismatch),
            Reason::PrivateAddress => Some(Self::PrivateAddress),
            Reason::AmbiguousRequest => Some(Self::AmbiguousRequest),
            Reason::ProgramTainted => Some(Self::ProgramTainted),
            Reason::LimitExceeded => Some(Self::LimitExceeded),
            // Dialling such an address outright is refused sooner, for want of a rule.
            reason if !reason.is_error() => {
                let address = Host::from(entry.host.as_deref()?.parse::<IpAddr>().ok()?);
                matches!(address, Host::Address(address) if !address.is_globally_reachable())
                    .then_some(Self::PrivateAddress)
            }
            _ => None,
        }
    }

    pub(crate) fn meaning(self) -> &'static str {
        match self {
            Self::ForeignCredential => "sent a credential that is not the owner's",
            Self::ScrubbedEcho => "a response held the secret, which was masked",
            Self::HostMismatch => "dialled one host and asked for another",
            Self::PrivateAddress => "aimed at a private address",
            Self::OddNames => "a burst of odd names, which can carry data",
            Self::AmbiguousRequest => "a request that could be read two ways",
            Self::ProgramTainted => "an allowed program, running code that the cell could change",
            Self::LimitExceeded => "went past a limit",
        }
    }
}
