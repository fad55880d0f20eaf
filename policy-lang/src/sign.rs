//! What suggests an attack, where other denials suggest a missing rule, and what `[[on]]` does about it.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Host, Reason};

/// A reason to look, which proves nothing. The gravest comes first.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sign {
    /// A port of the cell on the host was dialled by another user, or without its token.
    UserNotAllowed,
    /// A request carried a credential that is not the owner's.
    ForeignCredential,
    /// A response held a secret, which was masked.
    ScrubbedEcho,
    /// A program dialled one host and asked for another.
    HostMismatch,
    /// It aimed at an address that is not globally reachable.
    PrivateAddress,
    /// Many names that look generated were dialled and denied.
    OddNames,
    /// Many such names were looked up, and never dialled.
    OddLookups,
    /// An unusual amount was sent to an allowed host.
    LargeUpload,
    /// A request could be read two ways.
    AmbiguousRequest,
    /// An allowed program ran code that the cell could change.
    ProgramTainted,
    /// The cell went past a limit.
    LimitExceeded,
}

/// One entry of `do`, in `[[on]]`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Reaction {
    /// Tell the owner.
    Notify,
    /// Cut the cell off.
    Revoke,
}

/// All of a policy's `[[on]]` tables. They add up, so no file can take back another's.
#[derive(Clone, Debug, Default)]
pub(crate) struct Reactions(pub(crate) BTreeSet<(Sign, Reaction)>);

impl Sign {
    /// In their order.
    pub const ALL: [Self; 11] = [
        Self::UserNotAllowed,
        Self::ForeignCredential,
        Self::ScrubbedEcho,
        Self::HostMismatch,
        Self::PrivateAddress,
        Self::OddNames,
        Self::OddLookups,
        Self::LargeUpload,
        Self::AmbiguousRequest,
        Self::ProgramTainted,
        Self::LimitExceeded,
    ];

    /// The sign that one refusal is by itself.
    pub fn of_refusal(reason: Reason, host: Option<&str>) -> Option<Self> {
        match reason {
            Reason::UserNotAllowed => Some(Self::UserNotAllowed),
            Reason::ForeignCredential => Some(Self::ForeignCredential),
            Reason::HostMismatch => Some(Self::HostMismatch),
            Reason::PrivateAddress => Some(Self::PrivateAddress),
            Reason::AmbiguousRequest => Some(Self::AmbiguousRequest),
            Reason::ProgramTainted => Some(Self::ProgramTainted),
            Reason::LimitExceeded => Some(Self::LimitExceeded),
            _ if reason.is_error() => None,
            // Dialling such an address outright is refused sooner, for want of a rule.
            _ => {
                let address = Host::from(host?.parse::<std::net::IpAddr>().ok()?);
                matches!(address, Host::Address(address) if !address.is_globally_reachable())
                    .then_some(Self::PrivateAddress)
            }
        }
    }

    /// Its name in a log, a policy and a metric.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::UserNotAllowed => "user_not_allowed",
            Self::ForeignCredential => "foreign_credential",
            Self::ScrubbedEcho => "scrubbed_echo",
            Self::HostMismatch => "host_mismatch",
            Self::PrivateAddress => "private_address",
            Self::OddNames => "odd_names",
            Self::OddLookups => "odd_lookups",
            Self::LargeUpload => "large_upload",
            Self::AmbiguousRequest => "ambiguous_request",
            Self::ProgramTainted => "program_tainted",
            Self::LimitExceeded => "limit_exceeded",
        }
    }

    /// What happened, in a few words.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::UserNotAllowed => "another user of the host dialled the cell's port",
            Self::ForeignCredential => "sent a credential that is not the owner's",
            Self::ScrubbedEcho => "a response held the secret, which was masked",
            Self::HostMismatch => "dialled one host and asked for another",
            Self::PrivateAddress => "aimed at a private address",
            Self::OddNames => "a burst of odd names, which can carry data",
            Self::OddLookups => "a burst of lookups of odd names, which can carry data",
            Self::LargeUpload => "an unusually large upload",
            Self::AmbiguousRequest => "a request that could be read two ways",
            Self::ProgramTainted => "an allowed program, running code that the cell could change",
            Self::LimitExceeded => "went past a limit",
        }
    }
}

impl Reaction {
    /// As a policy writes it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Notify => "notify",
            Self::Revoke => "revoke",
        }
    }
}

impl fmt::Display for Sign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
