//! Caches one secret's credential, and renews it when it expires or is rejected.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cellgate_policy_lang::Secret;
use http::HeaderValue;
use parking_lot::RwLock;
use secrecy::ExposeSecret;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::BoxFuture;
use crate::error::{Problem, VaultError};
use crate::issuer::{Credential, Issuer};
use crate::sigv4::Sessions;
use crate::slot::header;
use crate::store::Stores;

/// How long a failure is repeated to callers before the store is asked again.
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A cell can provoke a 401 at will, and must not be able to flood the store that way.
const REJECTION_INTERVAL: Duration = Duration::from_secs(10);

type Outcome = Result<Arc<Credential>, VaultError>;

pub(crate) struct Lease {
    issuer: Issuer,
    state: RwLock<State>,
    /// Held for the length of a fetch.
    fetching: Arc<Mutex<()>>,
    /// What AWS issued to requests that were signed with it.
    pub(crate) sessions: Arc<Sessions>,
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
    /// The monotonic clock stops while a laptop sleeps, and a token's life does not.
    expires_by_calendar: SystemTime,
}

impl Lease {
    pub(crate) fn new(issuer: Issuer) -> Arc<Self> {
        Arc::new(Self {
            issuer,
            state: RwLock::default(),
            fetching: Arc::default(),
            sessions: Arc::default(),
        })
    }

    pub(crate) fn secret(&self) -> &Secret {
        self.issuer.secret()
    }

    /// However many callers wait here, they share one fetch. An expired value is never returned.
    pub(crate) async fn credential(self: &Arc<Self>) -> Outcome {
        let asked = Instant::now();
        if let Some(outcome) = self.cached(asked) {
            return outcome;
        }
        let turn = Arc::clone(&self.fetching).lock_owned().await;
        if let Some(outcome) = self.cached(asked) {
            return outcome;
        }
        // A task of its own, so that a client that hangs up cannot abandon a single-use token half spent.
        let lease = Arc::clone(self);
        let fetch = tokio::spawn(async move {
            let _turn = turn;
            lease.fetch().await
        });
        fetch.await.unwrap_or_else(|_| Err(VaultError::new(self.secret(), Problem::Interrupted)))
    }

    /// For a secret whose value is `USER:PASSWORD`. Boxed, because fetching another lease may call this.
    pub(crate) fn proxy_authorization(self: &Arc<Self>) -> BoxFuture<'_, Result<HeaderValue, VaultError>> {
        Box::pin(async {
            let credential = self.credential().await?;
            #[expect(clippy::disallowed_methods, reason = "this is the injection")]
            let header = credential.token().and_then(|login| header::basic(&[login.expose_secret()]));
            header.map_err(|problem| VaultError::new(self.secret(), problem))
        })
    }

    pub(crate) fn stores(&self) -> &Stores {
        self.issuer.stores()
    }

    /// Why the last fetch failed, if it did.
    pub(crate) fn failure(&self) -> Option<VaultError> {
        self.state.read().latest.as_ref()?.outcome.as_ref().err().cloned()
    }

    pub(crate) async fn settle(&self) {
        drop(self.fetching.lock().await);
    }

    /// Drops the cached value, unless that was done a moment ago.
    pub(crate) fn reject(&self) {
        let now = Instant::now();
        let mut state = self.state.write();
        if state.last_rejection.is_none_or(|last| now >= last + REJECTION_INTERVAL) {
            *state = State { latest: None, last_rejection: Some(now) };
        }
    }

    /// A fetch that finished after the caller asked is the one it waited for, however short its life.
    fn cached(&self, asked: Instant) -> Option<Outcome> {
        let state = self.state.read();
        let fetch = state.latest.as_ref()?;
        let is_fresh = asked < fetch.expires && SystemTime::now() < fetch.expires_by_calendar;
        (is_fresh || asked < fetch.finished).then(|| fetch.outcome.clone())
    }

    async fn fetch(&self) -> Outcome {
        let (outcome, lifetime) = match self.issuer.issue().await {
            Ok((credential, lifetime)) => (Ok(Arc::new(credential)), lifetime),
            Err(problem) => (Err(VaultError::new(self.secret(), problem)), RETRY_AFTER_FAILURE),
        };
        let finished = Instant::now();
        self.state.write().latest = Some(Fetch {
            outcome: outcome.clone(),
            finished,
            expires: finished + lifetime,
            expires_by_calendar: SystemTime::now() + lifetime,
        });
        outcome
    }
}
