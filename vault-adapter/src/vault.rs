//! The secrets of one cell.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_policy_lang::{Host, Permit, Policy, Secret, SecretSource};
use http::request::Parts;
use http::{HeaderValue, Request};
use http_body::Body;
use secrecy::ExposeSecret;

use crate::error::{ForeignCredential, Problem, VaultError};
use crate::issuer::Issuer;
use crate::lease::Lease;
use crate::scrub::{Ledger, Scrubber};
use crate::slot::{self, Claim, Plan};
use crate::{BoxError, Outgoing, Surroundings, placeholder};

/// Holds the secrets of one policy, and adds them to the requests that it permits.
pub struct Vault {
    policy: Arc<Policy>,
    entries: BTreeMap<String, Entry>,
    ledger: Arc<Ledger>,
}

struct Entry {
    placeholder: String,
    lease: Arc<Lease>,
}

impl Vault {
    /// Reads every secret once, so that one that is missing stops the cell from starting.
    pub async fn open(policy: Arc<Policy>, _surroundings: Surroundings) -> Result<Self, VaultError> {
        let ledger = Arc::new(Ledger::new(Arc::clone(&policy)));
        let mut entries = BTreeMap::new();
        for secret in policy.secrets() {
            let lease = Lease::new(Arc::clone(secret), Issuer::new(Arc::clone(secret), Arc::clone(&ledger)));
            lease.credential().await?;
            entries.insert(secret.name().to_owned(), Entry { placeholder: placeholder::text(secret), lease });
        }
        Ok(Self { policy, entries, ledger })
    }

    /// The variables to set in the cell, with their placeholders.
    pub fn placeholder_variables(&self) -> Vec<(String, String)> {
        let variable = |secret: &Arc<Secret>| Some((secret.env()?.to_owned(), placeholder::text(secret)));
        self.policy.secrets().iter().filter_map(variable).collect()
    }

    /// The files to create in the cell, relative to its home, with their contents.
    pub fn placeholder_files(&self) -> Vec<(PathBuf, Vec<u8>)> {
        Vec::new()
    }

    /// The files that the cell must not read.
    pub fn private_paths(&self) -> Vec<PathBuf> {
        let path = |secret: &Arc<Secret>| match secret.source() {
            SecretSource::File(path) => Some(path.clone()),
            SecretSource::Env(_) => None,
        };
        self.policy.secrets().iter().filter_map(path).collect()
    }

    /// The owner's variables that must not be passed into the cell.
    pub fn private_variables(&self) -> Vec<String> {
        let variable = |secret: &Arc<Secret>| match secret.source() {
            SecretSource::Env(name) => Some(name.clone()),
            SecretSource::File(_) => None,
        };
        self.policy.secrets().iter().filter_map(variable).collect()
    }

    /// Refuses a request that brings someone else's credential. Fetches nothing.
    pub fn screen(&self, permit: &Permit, head: &Parts) -> Result<(), ForeignCredential> {
        if permit.grants().is_empty() {
            return Ok(());
        }
        Plan::new(&self.claims(permit), head).map(drop)
    }

    /// Adds the secrets that `permit` grants. The request must be in origin form, with a `Host` header.
    pub async fn inject<B>(
        &self,
        permit: &Permit,
        _encrypted: bool,
        request: Request<B>,
    ) -> Result<Request<Outgoing<B>>, VaultError>
    where
        B: Body<Data = Bytes> + Send + Unpin + 'static,
        B::Error: Into<BoxError>,
    {
        let Some(first) = permit.grants().first() else { return Ok(request.map(Outgoing)) };
        let blame_first = |problem| VaultError::new(first.secret(), problem);
        let (mut head, body) = request.into_parts();
        let claims = self.claims(permit);
        let plan = Plan::new(&claims, &head).map_err(Problem::Foreign).map_err(blame_first)?;
        plan.clear(&mut head).map_err(blame_first)?;
        for claim in claims.iter().filter(|claim| plan.fills(claim)) {
            let credential = self.lease(claim.secret)?.credential().await?;
            slot::fill(&mut head, claim.inject, &credential.value)
                .map_err(|problem| VaultError::new(claim.secret, problem))?;
        }
        Ok(Request::from_parts(head, Outgoing(body)))
    }

    /// The origin answered 401, so the next request should fetch its secrets afresh.
    pub fn rejected(&self, permit: &Permit) {
        for grant in permit.grants() {
            if let Ok(lease) = self.lease(grant.secret()) {
                lease.reject();
            }
        }
    }

    /// The `Proxy-Authorization` header for the parent proxy, if it takes one.
    pub async fn parent_authorization(&self) -> Result<Option<HeaderValue>, VaultError> {
        let Some(secret) = self.policy.upstream().proxy().and_then(|proxy| proxy.secret()) else {
            return Ok(None);
        };
        let credential = self.lease(secret)?.credential().await?;
        #[expect(clippy::disallowed_methods, reason = "this is the injection")]
        let header = slot::header::basic(&[credential.value.expose_secret()]);
        header.map(Some).map_err(|problem| VaultError::new(secret, problem))
    }

    /// Masks every present or recent value of the secrets bound to `host`; `None` if it has none.
    /// Ask after [`Vault::inject`], which may have fetched a new value.
    pub fn scrubber(&self, host: &Host) -> Option<Arc<Scrubber>> {
        self.ledger.scrubber_for(host)
    }

    /// As [`Vault::scrubber`], and masks the parent proxy's credential too, which its error pages may echo.
    pub fn scrubber_via_parent(&self, host: &Host) -> Option<Arc<Scrubber>> {
        self.ledger.scrubber_via_parent(host)
    }

    /// `path` with any secret in it masked.
    pub fn loggable_path<'a>(&self, path: &'a str) -> Cow<'a, str> {
        match self.ledger.scrubber_for_everything().and_then(|scrubber| scrubber.mask(path.as_bytes())) {
            Some(masked) => String::from_utf8_lossy(&masked).into_owned().into(),
            None => path.into(),
        }
    }

    fn claims<'a>(&'a self, permit: &'a Permit) -> Vec<Claim<'a>> {
        let claims = permit.grants().iter().map(|grant| {
            let entry = self.entries.get(grant.secret().name());
            let placeholder = entry.map_or("", |entry| &entry.placeholder);
            Claim { secret: grant.secret(), inject: grant.inject(), placeholder }
        });
        claims.collect()
    }

    /// A secret of the same name in another policy may be bound to other hosts, so names are not enough.
    fn lease(&self, secret: &Secret) -> Result<&Arc<Lease>, VaultError> {
        let lease = self.entries.get(secret.name()).map(|entry| &entry.lease);
        lease
            .filter(|lease| lease.is_for(secret))
            .ok_or_else(|| VaultError::new(secret, Problem::OtherPolicy))
    }
}

impl fmt::Debug for Vault {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Vault").field("secrets", &self.entries.keys()).finish_non_exhaustive()
    }
}
