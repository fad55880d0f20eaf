//! Turns what a store holds into a credential that a request can carry.

use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::Secret;
use secrecy::{ExposeSecret, SecretString};

use crate::error::Problem;
use crate::scrub::Ledger;
use crate::store::{self, Store};

const DEFAULT_TTL: Duration = Duration::from_secs(300);

pub(crate) struct Issuer {
    secret: Arc<Secret>,
    store: Box<dyn Store>,
    ledger: Arc<Ledger>,
}

/// A credential that the scrubbers already know.
pub(crate) struct Credential {
    pub(crate) value: SecretString,
    pub(crate) lifetime: Duration,
}

impl Issuer {
    pub(crate) fn new(secret: Arc<Secret>, ledger: Arc<Ledger>) -> Self {
        Self { store: store::open(secret.source()), secret, ledger }
    }

    pub(crate) async fn issue(&self) -> Result<Credential, Problem> {
        let value = self.store.read().await?;
        #[expect(clippy::disallowed_methods, reason = "checks that a request can carry it")]
        if value.expose_secret().contains(char::is_control) {
            return Err(Problem::ControlCharacter);
        }
        self.ledger.remember(self.secret.name(), &value);
        Ok(Credential { value, lifetime: DEFAULT_TTL })
    }
}
