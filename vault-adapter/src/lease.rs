//! Caches one secret's credential, and renews it when it expires or is rejected.

use std::sync::Arc;
use std::time::Duration;

use cellgate_policy_lang::Secret;
use parking_lot::RwLock;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::error::{Problem, VaultError};
use crate::issuer::{Credential, Issuer};

/// How long a failure is repeated to callers before the store is asked again.
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A cell can provoke a 401 at will, and must not be able to flood the store that way.
const REJECTION_INTERVAL: Duration = Duration::from_secs(10);

type Outcome = Result<Arc<Credential>, VaultError>;

pub(crate) struct Lease {
    secret: Arc<Secret>,
    issuer: Issuer,
    state: RwLock<State>,
    /// Held for the length of a fetch.
    fetching: Arc<Mutex<()>>,
}

#[derive(Default)]
struct State {
    latest: Option<Fetch>,
    last_rejection: Option<Instant>,
}

struct Fetch {
    outcome: Outcome,
    finished: Instant,
    expires: Instant,
}

impl Lease {
    pub(crate) fn new(secret: Arc<Secret>, issuer: Issuer) -> Arc<Self> {
        Arc::new(Self { secret, issuer, state: RwLock::default(), fetching: Arc::default() })
    }

    pub(crate) fn is_for(&self, secret: &Secret) -> bool {
        std::ptr::eq(&*self.secret, secret)
    }

    /// However many callers wait here, they share one fetch. An expired value is never returned.
    pub(crate) async fn credential(self: &Arc<Self>) -> Outcome {
        let asked = Instant::now();
        if let Some(outcome) = self.latest_if(|fetch| asked < fetch.expires) {
            return outcome;
        }
        let turn = Arc::clone(&self.fetching).lock_owned().await;
        if let Some(outcome) = self.latest_if(|fetch| asked < fetch.finished || asked < fetch.expires) {
            return outcome;
        }
        // A task of its own, so that a client that hangs up cannot abandon a single-use token half spent.
        let lease = Arc::clone(self);
        let fetch = tokio::spawn(async move {
            let _turn = turn;
            lease.fetch().await
        });
        fetch.await.unwrap_or_else(|_| Err(VaultError::new(&self.secret, Problem::Interrupted)))
    }

    /// Drops the cached value, unless that was done a moment ago.
    pub(crate) fn reject(&self) {
        let now = Instant::now();
        let mut state = self.state.write();
        if state.last_rejection.is_none_or(|last| now >= last + REJECTION_INTERVAL) {
            *state = State { latest: None, last_rejection: Some(now) };
        }
    }

    fn latest_if(&self, is_usable: impl Fn(&Fetch) -> bool) -> Option<Outcome> {
        self.state.read().latest.as_ref().filter(|fetch| is_usable(fetch)).map(|fetch| fetch.outcome.clone())
    }

    async fn fetch(&self) -> Outcome {
        let issued = self.issuer.issue().await;
        let lifetime = issued.as_ref().map_or(RETRY_AFTER_FAILURE, |credential| credential.lifetime);
        let outcome = issued.map(Arc::new).map_err(|problem| VaultError::new(&self.secret, problem));
        let finished = Instant::now();
        self.state.write().latest =
            Some(Fetch { outcome: outcome.clone(), finished, expires: finished + lifetime });
        outcome
    }
}
