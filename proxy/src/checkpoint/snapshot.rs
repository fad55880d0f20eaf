//! The terms in force: one value, swapped at once.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use cellgate_certs::Roots;
use cellgate_policy_lang::{Origin, ParentProxy, Policy, Reason, Sign, Terms};
use cellgate_vault_adapter::{Injector, Vault};
use parking_lot::{RwLock, RwLockReadGuard};

use super::ledger::{Allowance, Ledger};
use super::{Fault, Lease};

/// A policy, and what was loaded for it. An action keeps the snapshot that allowed it.
#[derive(Clone)]
pub struct Snapshot {
    /// Decides.
    pub policy: Arc<Policy>,
    /// Verifies origins.
    pub roots: Arc<Roots>,
    /// Holds the secrets.
    pub vault: Arc<Vault>,
    /// Only [`Bound`](super::Bound) uses it.
    pub(super) injector: Arc<Injector>,
}

pub(super) struct InForce(RwLock<Current>);

pub(super) struct Current {
    snapshot: Arc<Snapshot>,
    /// By the name of their rule.
    allowances: HashMap<Arc<str>, Arc<Allowance>>,
    is_revoked: bool,
    /// The sign for which `[[on]]` revokes it. It is found under the read lock.
    tripped_by: OnceLock<Sign>,
    lease: Option<Arc<Lease>>,
}

impl Snapshot {
    /// `injector` is that of the vault that was opened for `policy`.
    pub fn new(policy: Arc<Policy>, roots: Arc<Roots>, injector: Injector) -> Self {
        Self { policy, roots, vault: Arc::clone(injector.vault()), injector: Arc::new(injector) }
    }

    /// With the same secrets and roots, for a `policy` that only has further rules without any.
    #[must_use]
    pub fn with_rules_of(&self, policy: Arc<Policy>) -> Self {
        Self { policy, ..self.clone() }
    }

    pub(crate) fn parent_for(&self, origin: &Origin) -> Option<&ParentProxy> {
        self.policy.upstream().proxy().filter(|parent| !parent.is_bypassed_by(&origin.host))
    }
}

impl InForce {
    pub(super) fn new(snapshot: Snapshot, ledger: &Arc<Ledger>, lease: Option<Arc<Lease>>) -> Arc<Self> {
        let allowances = ledger.adopt(&snapshot.policy);
        let (snapshot, tripped_by) = (Arc::new(snapshot), OnceLock::new());
        Arc::new(Self(RwLock::new(Current { snapshot, allowances, is_revoked: false, tripped_by, lease })))
    }

    /// Holds off any change.
    pub(super) fn read(&self) -> RwLockReadGuard<'_, Current> {
        self.0.read()
    }

    /// Even if the cell is revoked. It may be called under [`Self::read`].
    pub(super) fn latest(&self) -> Arc<Snapshot> {
        Arc::clone(&self.0.read_recursive().snapshot)
    }

    /// Gives the snapshot that it replaces.
    pub(super) fn replace(&self, snapshot: Arc<Snapshot>, ledger: &Arc<Ledger>) -> Arc<Snapshot> {
        let mut current = self.0.write();
        current.allowances = ledger.adopt(&snapshot.policy);
        std::mem::replace(&mut current.snapshot, snapshot)
    }

    /// Refuses all that is new, and says whether this was the first time. It may be called under [`Self::read`].
    pub(super) fn trip(&self, sign: Sign) -> bool {
        self.0.read_recursive().tripped_by.set(sign).is_ok()
    }

    /// `None` once the revocation has been carried out.
    pub(super) fn tripped_by(&self) -> Option<Sign> {
        let current = self.read();
        current.tripped_by.get().copied().filter(|_| !current.is_revoked)
    }

    pub(super) fn revoke(&self) {
        self.0.write().is_revoked = true;
    }
}

impl Current {
    pub(super) fn snapshot(&self) -> Result<&Arc<Snapshot>, Fault> {
        match (self.is_revoked(), self.has_lapsed()) {
            (true, _) => Err(Fault::revoked()),
            (false, true) => Err(Fault::lapsed()),
            (false, false) => Ok(&self.snapshot),
        }
    }

    pub(super) fn is_revoked(&self) -> bool {
        self.is_revoked || self.tripped_by.get().is_some()
    }

    pub(super) fn has_lapsed(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.left().is_zero())
    }

    pub(super) fn allowances(&self) -> impl Iterator<Item = (&Arc<str>, &Arc<Allowance>)> {
        self.allowances.iter()
    }

    /// `None` if the terms have no upload limit.
    pub(super) fn allowance(&self, terms: &Terms) -> Result<Option<Arc<Allowance>>, Fault> {
        let Some(limit) = terms.upload_limit() else { return Ok(None) };
        let uncounted = || Fault::new(Reason::LimitExceeded, "The rule's upload_limit is not being counted.");
        self.allowances.get(&limit.rule).cloned().map(Some).ok_or_else(uncounted)
    }
}
