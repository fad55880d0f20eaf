//! The policy in force, and what becomes of open connections when the owner changes or withdraws it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_certs::Roots;
use cellgate_policy_lang::{Denial, Permit, Policy, Reason, Route};
use cellgate_vault_adapter::Vault;

use crate::Proxy;
use crate::fault::Fault;
use crate::flow::Subject;
use crate::journal::{Attempt, Clearance};
use crate::tasks::Tasks;
use crate::upstream::Upstreams;

/// A policy, and what was loaded for it. A reload replaces all three at once.
#[derive(Clone)]
pub struct Terms {
    /// Decides.
    pub policy: Arc<Policy>,
    /// Verifies origins.
    pub roots: Arc<Roots>,
    /// Holds the secrets.
    pub vault: Arc<Vault>,
}

/// A request keeps the regime that allowed it until it ends.
pub(crate) struct Regime {
    pub(crate) policy: Arc<Policy>,
    pub(crate) vault: Arc<Vault>,
    pub(crate) upstreams: Upstreams,
}

/// Each decision is made and recorded under a read lock on this, so a change misses none.
pub(crate) struct InForce {
    regime: Arc<Regime>,
    is_revoked: bool,
}

impl Regime {
    fn new(Terms { policy, roots, vault }: Terms, tasks: &Tasks) -> Arc<Self> {
        let upstreams = Upstreams::new(Arc::clone(&policy), roots, Arc::clone(&vault), tasks);
        Arc::new(Self { policy, vault, upstreams })
    }
}

impl InForce {
    pub(crate) fn new(terms: Terms, tasks: &Tasks) -> Self {
        Self { regime: Regime::new(terms, tasks), is_revoked: false }
    }

    pub(crate) fn regime(&self) -> Result<&Arc<Regime>, Fault> {
        if self.is_revoked { Err(revoked()) } else { Ok(&self.regime) }
    }

    pub(crate) fn vault(&self) -> Arc<Vault> {
        Arc::clone(&self.regime.vault)
    }
}

fn revoked() -> Fault {
    Fault::new(Reason::Revoked, "The owner has cut this cell off. Nothing more will pass.")
}

impl Proxy {
    /// Puts new terms in force, and cuts the connections that they forbid. Returns how many.
    pub fn reload(&self, terms: Terms) -> usize {
        let regime = Regime::new(terms, &self.tasks);
        let earlier = {
            let mut in_force = self.in_force.write();
            self.journal.mask_with(Arc::clone(&regime.vault));
            std::mem::replace(&mut in_force.regime, Arc::clone(&regime))
        };
        self.dns.adopt(&regime.policy);
        self.approvals.decide_again();
        let review = Review { earlier: &earlier.policy, policy: &regime.policy };
        let open = self.flows.not_refused();
        let forbidden = open.iter().filter_map(|subject| Some((subject, review.of(subject).err()?)));
        forbidden.map(|(subject, fault)| self.cut(subject, fault)).count()
    }

    /// Cuts every connection, and refuses all later ones. Returns how many were open.
    pub fn revoke(&self) -> usize {
        self.in_force.write().is_revoked = true;
        self.approvals.forget_all();
        self.flows.not_refused().iter().map(|subject| self.cut(subject, revoked())).count()
    }

    /// Whether the owner has cut the cell off.
    pub fn is_revoked(&self) -> bool {
        self.in_force.read().is_revoked
    }

    fn cut(&self, subject: &Arc<Subject>, fault: Fault) {
        let under_way = subject.under_way();
        subject.tasks.cut();
        if under_way.is_empty() {
            self.journal.refuse(&Attempt::connection(subject), fault);
        } else {
            under_way.iter().for_each(|clearance| drop(clearance.fail(fault.clone())));
        }
    }
}

/// Decides again, under a new policy, what an earlier one allowed.
struct Review<'a> {
    earlier: &'a Policy,
    policy: &'a Policy,
}

impl Review<'_> {
    fn of(&self, subject: &Subject) -> Result<(), Fault> {
        if self.policy.restricts_a_program_unknown_to(self.earlier, &subject.origin) {
            return Err(changed("restricts a program by a name that this connection was never checked for"));
        }
        match self.policy.authorize_connection(&subject.caller, &subject.origin) {
            Err(denial) if denial.reason() != Reason::AwaitingApproval => Err(denial.into()),
            _ => subject.under_way().iter().try_for_each(|clearance| self.of_clearance(subject, clearance)),
        }
    }

    fn of_clearance(&self, Subject { caller, origin, .. }: &Subject, old: &Clearance) -> Result<(), Fault> {
        let decided = match old.request() {
            Some(request) => self.policy.authorize_request(caller, origin, &request),
            None => match self.policy.authorize_connection(caller, origin) {
                Ok(Route::Inspect) => return Err(changed("reads the requests on this connection")),
                Ok(Route::PassThrough(permit)) => Ok(permit),
                Err(denial) => Err(denial),
            },
        };
        let permit =
            decided.or_else(|denial| if old.was_approved() { approved(denial) } else { Err(denial) })?;

        if old.request().is_none()
            && old.permit().passes_https()
            && !permit.passes_https()
            && !old.is_other_protocol.load(Relaxed)
        {
            return Err(changed("opens the HTTPS on this connection"));
        }
        let is_kept = |name| permit.grants().iter().any(|grant| grant.secret().name() == name);
        if !old.permit().grants().iter().all(|grant| is_kept(grant.secret().name())) {
            return Err(changed("no longer adds the secret that this request carried"));
        }
        let has_secret = |policy: &Policy| !policy.secrets_bound_to(&origin.host).is_empty();
        if old.request().is_some() && has_secret(self.policy) && !has_secret(self.earlier) {
            return Err(changed("gives this host a secret, which this response is not searched for"));
        }
        let limit = |permit: &Permit| permit.upload_limit().map_or(u64::MAX, |limit| limit.bytes);
        if limit(&permit) < limit(old.permit()) {
            return Err(changed("has a lower upload limit"));
        }
        old.renew(permit)
    }
}

fn approved(denial: Denial) -> Result<Permit, Denial> {
    Ok(denial.into_question()?.approved())
}

fn changed(how: &str) -> Fault {
    Fault::new(
        Reason::Revoked,
        format!("The policy was reloaded, and {how}. A new connection is decided afresh."),
    )
}
