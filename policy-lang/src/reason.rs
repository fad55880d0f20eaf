//! The vocabulary of refusals, shared by the log and the answer that a refused agent sees.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Why traffic did not pass.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reason {
    /// No rule allows the host.
    HostNotAllowed,
    /// The host is allowed, but not on this port.
    PortNotAllowed,
    /// The host and port are allowed, but not to this program.
    ProgramNotAllowed,
    /// The calling program could not be identified.
    ProgramUnknown,
    /// A rule names the program, but the cell could have changed its code.
    ProgramTainted,
    /// The connection is allowed, but not this method and path.
    RequestNotAllowed,
    /// A `[[deny]]` rule matched.
    DeniedByRule,
    /// The name resolved to an address that is not globally reachable.
    PrivateAddress,
    /// The dialled name, the SNI and the request name different hosts.
    HostMismatch,
    /// The origin could read the request as one that the policy treats differently.
    AmbiguousRequest,
    /// The rule cannot be applied to the protocol that the client spoke.
    ProtocolNotAllowed,
    /// The request carries a credential that is not the owner's.
    ForeignCredential,
    /// A stated limit was passed.
    LimitExceeded,
    /// The owner has not answered yet.
    AwaitingApproval,
    /// The owner cut the cell off.
    Revoked,
    /// A port on the host was dialled by another user, or without its token.
    UserNotAllowed,
    /// The secret could not be fetched.
    SecretUnavailable,
    /// The origin could not be reached.
    UpstreamUnreachable,
    /// The origin's certificate did not verify.
    UpstreamUntrusted,
    /// The client did not trust the cell's certificate.
    CertificateRejected,
    /// The client hung up during the TLS handshake, and did not say why.
    HandshakeAbandoned,
}

impl Reason {
    /// Every one, so that each can have a metric from the start.
    pub const ALL: [Self; 21] = [
        Self::HostNotAllowed,
        Self::PortNotAllowed,
        Self::ProgramNotAllowed,
        Self::ProgramUnknown,
        Self::ProgramTainted,
        Self::RequestNotAllowed,
        Self::DeniedByRule,
        Self::PrivateAddress,
        Self::HostMismatch,
        Self::AmbiguousRequest,
        Self::ProtocolNotAllowed,
        Self::ForeignCredential,
        Self::LimitExceeded,
        Self::AwaitingApproval,
        Self::Revoked,
        Self::UserNotAllowed,
        Self::SecretUnavailable,
        Self::UpstreamUnreachable,
        Self::UpstreamUntrusted,
        Self::CertificateRejected,
        Self::HandshakeAbandoned,
    ];

    /// The name used in the log and in a refusal's body.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::HostNotAllowed => "host_not_allowed",
            Self::PortNotAllowed => "port_not_allowed",
            Self::ProgramNotAllowed => "program_not_allowed",
            Self::ProgramUnknown => "program_unknown",
            Self::ProgramTainted => "program_tainted",
            Self::RequestNotAllowed => "request_not_allowed",
            Self::DeniedByRule => "denied_by_rule",
            Self::PrivateAddress => "private_address",
            Self::HostMismatch => "host_mismatch",
            Self::AmbiguousRequest => "ambiguous_request",
            Self::ProtocolNotAllowed => "protocol_not_allowed",
            Self::ForeignCredential => "foreign_credential",
            Self::LimitExceeded => "limit_exceeded",
            Self::AwaitingApproval => "awaiting_approval",
            Self::Revoked => "revoked",
            Self::UserNotAllowed => "user_not_allowed",
            Self::SecretUnavailable => "secret_unavailable",
            Self::UpstreamUnreachable => "upstream_unreachable",
            Self::UpstreamUntrusted => "upstream_untrusted",
            Self::CertificateRejected => "certificate_rejected",
            Self::HandshakeAbandoned => "handshake_abandoned",
        }
    }

    /// Whether a further `[[allow]]` would lift it.
    pub fn is_for_want_of_a_rule(self) -> bool {
        matches!(
            self,
            Self::HostNotAllowed
                | Self::PortNotAllowed
                | Self::ProgramNotAllowed
                | Self::ProgramUnknown
                | Self::RequestNotAllowed
        )
    }

    /// Whether the traffic was allowed and then failed, as opposed to being denied.
    pub fn is_error(self) -> bool {
        matches!(
            self,
            Self::SecretUnavailable
                | Self::UpstreamUnreachable
                | Self::UpstreamUntrusted
                | Self::CertificateRejected
                | Self::HandshakeAbandoned
        )
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_lists_every_reason() {
        let known = serde_json::from_str::<Reason>("\"\"").unwrap_err().to_string();
        let listed: Vec<_> = Reason::ALL.iter().map(|reason| format!("`{reason}`")).collect();
        assert!(known.contains(&format!("expected one of {} at", listed.join(", "))), "{known}");
    }
}
