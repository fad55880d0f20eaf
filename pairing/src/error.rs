//! Why a machine could not pair, or could not use its gateway.

use std::io;

use cellgate_gateway::{GatewayError, Membership};
use cellgate_policy_lang::printable;

/// The message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PairingError {
    /// What could go wrong without pairing too.
    #[error("{0}")]
    Local(#[from] GatewayError),
    /// The runtime did not start.
    #[error("cannot start the network: {0}")]
    Threads(io::Error),
    /// The text is no pairing URL.
    #[error(
        "a pairing URL is cellgate://HOST:PORT/ and 64 hexadecimal digits. `cellgate status` on the gateway shows it"
    )]
    BadUrl,
    /// The gateway's address, and why it gave no answer.
    #[error("cannot reach the gateway at {}: {}. Check that `cellgate serve --pairing` runs there", .0, printable(.1))]
    Unreachable(String, String),
    /// The same, for one that took the connection.
    #[error("the gateway at {} did not answer: {}. It may be overloaded, or behind a balancer that has none to offer", .0, printable(.1))]
    Unanswered(String, String),
    /// The URLs end differently.
    #[error("these gateways have different keys, so they are not one fleet. Give URLs that end alike")]
    NotOneFleet,
    /// The server at this address has another key.
    #[error(
        "the server at {0} does not hold the key that the URL names. Take the URL from `cellgate status` on the gateway"
    )]
    WrongGateway(String),
    /// The gateway answered, and refused.
    #[error("{}", explain(.0))]
    Refused(Membership),
}

impl PairingError {
    /// The gateway will not have this machine, however often it tries.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self, Self::Refused(Membership::Revoked | Membership::Unknown))
    }
}

impl From<cellgate_certs::CertError> for PairingError {
    fn from(error: cellgate_certs::CertError) -> Self {
        Self::Local(error.into())
    }
}

fn explain(membership: &Membership) -> String {
    String::from(match membership {
        Membership::Approved | Membership::Enrolled { .. } => "this machine is approved",
        Membership::AwaitingApproval { code } => {
            let code = printable(code);
            return format!(
                "this machine is awaiting_approval. On the gateway: cellgate approve {code} --policy FILE"
            );
        }
        Membership::NotInvited { why } => {
            return format!(
                "CELLGATE_INVITE was refused: {}. `cellgate invite` on the gateway makes an invitation",
                printable(why)
            );
        }
        Membership::Unavailable | Membership::Busy => {
            "the gateway cannot take this machine on now. It may be stopping, or have lost its database or the token's issuer. Try again"
        }
        Membership::Revoked => "the gateway has revoked this machine. `cellgate pair URL` asks to join anew",
        Membership::Unknown => {
            "this machine is not paired with that gateway. `cellgate pair URL` asks to join, or set CELLGATE_INVITE"
        }
        Membership::NameTaken => {
            "the gateway already has a machine or a cell of that name. Choose another with --name"
        }
        Membership::TooManyRequests => {
            "the gateway has had too many requests from here. Try again in a minute"
        }
        Membership::Closed => "the gateway cannot serve this machine now. `cellgate status` there says why",
    })
}
