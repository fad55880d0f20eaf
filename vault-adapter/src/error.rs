//! What can go wrong. No message holds a secret's value.

use std::io;
use std::sync::Arc;

use cellgate_policy_lang::{Secret, SecretSource};

/// A secret could not be obtained or used. The message is for the owner, not for the cell.
#[derive(Clone, Debug, thiserror::Error)]
#[error("secret `{secret}` ({origin}): {problem}")]
pub struct VaultError {
    secret: Arc<str>,
    origin: Arc<str>,
    problem: Arc<Problem>,
}

impl VaultError {
    pub(crate) fn new(secret: &Secret, problem: Problem) -> Self {
        Self {
            secret: secret.name().into(),
            origin: match secret.source() {
                SecretSource::Env(name) => format!("env:{name}").into(),
                SecretSource::File(path) => format!("file:{}", path.display()).into(),
            },
            problem: Arc::new(problem),
        }
    }

    /// The name of the secret in the policy.
    pub fn secret(&self) -> &str {
        &self.secret
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Problem {
    #[error("${0} is not set; export it where cellgate starts")]
    Unset(String),
    #[error("the file cannot be read: {0}; correct the path, or let cellgate's user read it")]
    Unreadable(io::Error),
    #[error("the value is empty; put the credential there")]
    Empty,
    #[error("the value is not UTF-8; store the credential as text")]
    NotText,
    #[error("the value is larger than 64 KiB; check that the source holds only the credential")]
    TooLarge,
    #[error("the value has a line break or another control character, so no request can carry it; remove it")]
    ControlCharacter,
    #[error("the request's URL would be too long with the value in it")]
    UrlTooLong,
    #[error("`{0}` cannot be a header's name or prefix; correct `inject`")]
    BadHeader(String),
    #[error("this vault was opened for another policy")]
    OtherPolicy,
    #[error("the fetch was interrupted")]
    Interrupted,
    #[error(transparent)]
    Foreign(ForeignCredential),
}

/// A request brought a credential of its own to a host where the policy supplies one.
#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "the request has a credential of its own in {place}; send the placeholder or nothing there, \
     or have the owner set `foreign = \"replace\"` or `\"pass\"` on secret `{secret}`"
)]
pub struct ForeignCredential {
    pub(crate) place: String,
    pub(crate) secret: String,
}
