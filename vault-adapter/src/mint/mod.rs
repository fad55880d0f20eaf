//! Exchanges a long-lived credential for a short-lived token.

#![expect(clippy::disallowed_methods, reason = "a root credential is proved to its issuer here")]

pub(crate) mod github;
pub(crate) mod google;
mod jwt;
pub(crate) mod oauth2;
pub(crate) mod refresh;
pub(crate) mod sign_in;

use std::time::Duration;

use secrecy::SecretString;

pub(crate) struct Minted {
    pub(crate) token: SecretString,
    /// If the issuer says.
    pub(crate) valid_for: Option<Duration>,
}
