//! What becomes of open connections when the owner changes or withdraws the policy.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_policy_lang::{Decision, Policy, Reason, Sign, Terms};

use super::{Checkpoint, Connection, Fault, Kind, Snapshot, Transfer};

impl Checkpoint {
    /// Puts a new snapshot in force, and cuts the connections that it forbids. Returns how many.
    pub(crate) fn reload(&self, snapshot: Snapshot) -> usize {
        let snapshot = Arc::new(snapshot);
        let earlier = self.in_force.replace(Arc::clone(&snapshot), &self.ledger);
        self.approvals.decide_again();
        let review = Review { earlier: &earlier.policy, policy: &snapshot.policy };
        let open = self.connections.not_refused();
        let forbidden = open.iter().filter_map(|connection| Some((connection, review.of(connection).err()?)));
        forbidden.map(|(connection, fault)| self.cut(connection, fault)).count()
    }

    /// Cuts every connection, and refuses all later ones. Returns how many were open.
    pub(crate) fn revoke(&self) -> usize {
        self.in_force.revoke();
        self.approvals.forget_all();
        let visits = Arc::strong_count(&self.open_visits) - 1;
        self.visits.cut();
        visits + self.cut_all(&Fault::revoked())
    }

    pub(crate) fn cut_all(&self, fault: &Fault) -> usize {
        self.connections.not_refused().iter().map(|connection| self.cut(connection, fault.clone())).count()
    }

    pub(crate) fn tripped_by(&self) -> Option<Sign> {
        self.in_force.tripped_by()
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.in_force.read().is_revoked()
    }

    pub(crate) fn has_lapsed(&self) -> bool {
        self.in_force.read().has_lapsed()
    }

    fn cut(&self, connection: &Arc<Connection>, fault: Fault) {
        let under_way = connection.under_way();
        connection.tasks.cut();
        if under_way.is_empty() {
            self.refuse(connection, Kind::Connect, fault);
        } else {
            under_way.iter().for_each(|transfer| drop(transfer.fail(fault.clone())));
        }
    }
}

/// Decides again, under a new policy, what an earlier one allowed.
struct Review<'a> {
    earlier: &'a Policy,
    policy: &'a Policy,
}

impl Review<'_> {
    fn of(&self, connection: &Connection) -> Result<(), Fault> {
        if self.policy.restricts_a_program_unknown_to(self.earlier, &connection.origin) {
            return Err(changed("restricts a program by a name that this connection was never checked for"));
        }
        self.policy.inspection(&connection.caller, &connection.origin)?;
        connection.under_way().iter().try_for_each(|transfer| self.of_transfer(transfer))
    }

    fn of_transfer(&self, transfer: &Transfer) -> Result<(), Fault> {
        let decision = transfer.attempt.decide(self.policy);
        let new = match &decision {
            Decision::Allow(permit) => permit.terms(),
            Decision::Ask(question) if transfer.basis.question().is_some() => question.terms(),
            Decision::Ask(question) => {
                let unasked = changed("holds this for the owner's approval");
                return Err(Fault {
                    reason: Reason::AwaitingApproval,
                    rule: Some(question.rule().into()),
                    ..unasked
                });
            }
            Decision::NeedsRequests => return Err(changed("reads the requests on this connection")),
            Decision::NeedsContent(_) => {
                return Err(changed("examines this request, which has already been sent"));
            }
            Decision::Deny(denial) => return Err(denial.into()),
        };
        let (old, is_request) = (transfer.terms(), transfer.attempt.request().is_some());

        let may_be_https = !is_request && !transfer.is_other_protocol.load(Relaxed);
        if may_be_https && old.passes_https() && !new.passes_https() {
            return Err(changed("opens the HTTPS on this connection"));
        }
        let is_kept = |name| new.grants().iter().any(|grant| grant.secret().name() == name);
        if !old.grants().iter().all(|grant| is_kept(grant.secret().name())) {
            return Err(changed("no longer adds the secret that this request carried"));
        }
        if !new.keeps_login_of(old) {
            return Err(changed("would not make the login that this connection has"));
        }
        let has_secret = |policy: &Policy| !policy.secrets_bound_to(&old.origin().host).is_empty();
        if is_request && has_secret(self.policy) && !has_secret(self.earlier) {
            return Err(changed("gives this host a secret, which this response is not searched for"));
        }
        let limit = |terms: &Terms| terms.upload_limit().map_or(u64::MAX, |limit| limit.bytes);
        if limit(new) < limit(old) {
            return Err(changed("has a lower upload limit"));
        }
        if transfer.progress.status.load(Relaxed) == 101 && new.limits().iter().any(|it| it.tokens.is_some())
        {
            return Err(changed("limits tokens, which cannot be counted on a WebSocket"));
        }
        transfer.renew(decision)
    }
}

fn changed(how: &str) -> Fault {
    Fault::new(
        Reason::Revoked,
        format!("The policy was reloaded, and {how}. A new connection is decided afresh."),
    )
}
