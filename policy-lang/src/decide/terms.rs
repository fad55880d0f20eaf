//! What goes with traffic that a policy allows or asks about, and the guard on the address that it goes to.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use smallvec::SmallVec;

use super::Inspection;
use super::denial::{Cause, Denial};
use crate::rule::{Rule, UploadLimit};
use crate::rule_set::{Candidate, RuleSet};
use crate::{Caller, Grant, Host, Inject, Limit, Origin, special_addresses};

/// Where traffic may go, with which secrets and under which limit. They say how, and not whether.
pub struct Terms {
    origin: Origin,
    rules: Arc<RuleSet>,
    /// The rules whose terms apply, never none. If any has a secret, all do.
    ranks: SmallVec<[usize; 2]>,
    grants: SmallVec<[Grant; 1]>,
    upload_limit: Option<UploadLimit>,
    passes_https: bool,
    limits: Vec<Arc<Limit>>,
}

/// An address that was admitted. Only [`Terms::admit`] makes one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Destination(SocketAddr);

/// Equal for two sets of terms only if they grant the same secrets and admit the same addresses.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub struct Scope(SmallVec<[u64; 2]>);

impl Terms {
    /// `allowing` holds every allow rule that matched, by rank.
    pub(crate) fn new(
        rules: &Arc<RuleSet>,
        origin: &Origin,
        allowing: &[Candidate<'_>],
    ) -> Result<Self, Cause> {
        let first = allowing.first().ok_or(Cause::HostNotAllowed)?.rule;
        let has_secret = first.treatment.grant.is_some();
        let deciding = allowing.iter().filter(|found| found.rule.treatment.grant.is_some() == has_secret);

        let mut grants = SmallVec::<[Grant; 1]>::new();
        for Candidate { rule, .. } in deciding.clone() {
            let Some(grant) = rule.treatment.grant.as_ref().filter(|grant| !grants.contains(grant)) else {
                continue;
            };
            // Loading rejects the clashes it can see, but two selectors can turn out to be one program.
            let rival = deciding
                .clone()
                .find(|other| other.rule.treatment.grant.iter().any(|g| g.clashes_with(grant)));
            if let Some(rival) = rival {
                return Err(Cause::RivalSecrets { rule: rule.name.clone(), rival: rival.rule.name.clone() });
            }
            grants.push(grant.clone());
        }

        let most_generous = allowing
            .iter()
            .map(|found| found.rule)
            .min_by_key(|rule| rule.treatment.upload_limit.map(Reverse))
            .and_then(Rule::upload_limit);
        Ok(Self {
            origin: origin.clone(),
            rules: rules.clone(),
            ranks: deciding.map(|found| found.rank).collect(),
            grants,
            upload_limit: most_generous,
            passes_https: Inspection::under(allowing) == Inspection::Off,
            limits: Vec::new(),
        })
    }

    pub(super) fn limit(&mut self, limits: Vec<Arc<Limit>>) {
        self.passes_https &= limits.is_empty();
        self.limits = limits;
    }

    /// Each `[[limit]]` that counts this traffic.
    pub fn limits(&self) -> &[Arc<Limit>] {
        &self.limits
    }

    /// The host and port that may be dialled.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// The name of the rule that allowed it: one with a secret if there is one, and then the narrowest.
    pub fn rule(&self) -> &str {
        self.deciding_rules().next().map_or("", |rule| &rule.name)
    }

    /// Whether no rule covers it, and it passes only because the policy observes.
    pub fn is_observed(&self) -> bool {
        let unmatched = self.rules.for_unmatched().filter(|rule| !rule.is_ask());
        unmatched.is_some_and(|unmatched| self.deciding_rules().all(|rule| std::ptr::eq(rule, unmatched)))
    }

    /// Whether a rule names this private host, or lists private addresses that it may lead to.
    pub fn opens_private(&self) -> bool {
        match &self.origin.host {
            Host::Address(address) => self.rule_not_admitting(address.ip()).is_none(),
            host => {
                host.is_owner_loopback()
                    || self.deciding_rules().any(|rule| !rule.treatment.addresses.is_empty())
            }
        }
    }

    /// Whether the connection may carry HTTPS unopened.
    pub fn passes_https(&self) -> bool {
        self.passes_https
    }

    /// The secrets to add. There are several only if each goes in a place of its own.
    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The one of them that is shown in the TLS handshake, if any.
    pub fn certificate_grant(&self) -> Option<&Grant> {
        self.grants.iter().find(|grant| *grant.inject() == Inject::ClientCertificate)
    }

    /// The key under which a connection made on these terms may be pooled, together with its origin.
    pub fn scope(&self) -> Scope {
        let mut scopes: SmallVec<[u64; 2]> =
            self.ranks.iter().filter_map(|rank| self.rules.scope(*rank)).collect();
        scopes.sort_unstable();
        scopes.dedup();
        Scope(scopes)
    }

    /// The limit that this traffic counts against. `None` if some rule allows it without one.
    pub fn upload_limit(&self) -> Option<&UploadLimit> {
        self.upload_limit.as_ref()
    }

    /// Decides whether the address that the origin resolved to may be dialled. `is_own` says that it is
    /// one of this machine's own addresses.
    pub fn admit(&self, resolved: IpAddr, is_own: bool) -> Result<Destination, Denial> {
        let ip = resolved.to_canonical();
        let refuse = |cause| Err(Denial::new(cause, &Caller::Unknown, &self.origin));
        if let Some(rule) = self.rule_denying(ip) {
            return refuse(Cause::DeniedAddress { rule: rule.name.clone(), ip });
        }
        if let Some(purpose) = special_addresses::purpose(ip).or(is_own.then_some("local"))
            && let Some(rule) = self.rule_not_admitting(ip)
        {
            return refuse(Cause::PrivateAddress { rule: rule.name.clone(), ip, purpose });
        }
        Ok(Destination(SocketAddr::new(ip, self.origin.port)))
    }

    /// Each secret needs a rule of its own to admit a private address: it cannot borrow another's.
    pub(crate) fn rule_not_admitting(&self, ip: IpAddr) -> Option<&Rule> {
        self.deciding_rules().find(|rule| {
            !self.deciding_rules().any(|peer| {
                peer.treatment.grant == rule.treatment.grant && peer.admits(&self.origin.host, ip)
            })
        })
    }

    /// No name may lead around a rule that closes an address to everyone.
    fn rule_denying(&self, ip: IpAddr) -> Option<&Rule> {
        let spellings = [ip, special_addresses::final_destination(ip)].map(Host::from);
        spellings
            .iter()
            .flat_map(|host| self.rules.for_host(host))
            .filter(|found| found.rule.closes_hosts_to_all(self.origin.port))
            .min_by_key(|found| found.rank)
            .map(|found| found.rule)
    }

    /// Whether both add the same secrets, admit the same addresses and count against the same limit.
    pub fn are_same_as(&self, other: &Self) -> bool {
        self.scope() == other.scope()
            && self.upload_limit == other.upload_limit
            && self.limits == other.limits
    }

    pub(super) fn deciding_rules(&self) -> impl Iterator<Item = &Rule> {
        self.ranks.iter().filter_map(|rank| self.rules.get(*rank))
    }
}

impl Destination {
    /// The address and port to dial.
    pub fn socket_addr(&self) -> SocketAddr {
        self.0
    }
}

impl fmt::Debug for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Terms")
            .field("origin", &self.origin)
            .field("rule", &self.rule())
            .finish_non_exhaustive()
    }
}
