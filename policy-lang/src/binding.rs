//! Where a secret can be sent, in a form that outlasts its policy.

use std::collections::BTreeSet;

use crate::pattern::HostPattern;
use crate::rule::wildcard_opens;
use crate::{Grant, Host, Inject, Policy, Secret};

/// The hosts that a secret is bound to, for any program and port.
#[derive(Clone, Debug, Default)]
pub struct Binding(BTreeSet<HostPattern>);

impl Binding {
    /// Whether `host` is one of them.
    pub fn covers(&self, host: &Host) -> bool {
        self.0.iter().any(|pattern| pattern.matches(host) && wildcard_opens(pattern, host, true))
    }

    /// Adds the hosts of `other`, and says whether any was new.
    pub fn widen(&mut self, other: &Self) -> bool {
        let before = self.0.len();
        self.0.extend(other.0.iter().cloned());
        self.0.len() > before
    }

    /// Drops each pattern that shares a host with `other`, unless `kept` has it. Says whether any went.
    pub fn narrow(&mut self, other: &Self, kept: &Self) -> bool {
        let before = self.0.len();
        self.0.retain(|own| kept.0.contains(own) || !other.0.iter().any(|it| it.overlaps(own)));
        self.0.len() < before
    }
}

impl Policy {
    /// Each way in which `secret` is used: its own `inject`, and that of every rule that adds it.
    pub fn injections_of<'a>(&'a self, secret: &'a Secret) -> impl Iterator<Item = &'a Inject> {
        let grants = self.rules.iter().filter_map(|rule| rule.treatment.grant.as_ref());
        let own = grants.filter(|grant| grant.secret().name() == secret.name());
        secret.inject().into_iter().chain(own.map(Grant::inject))
    }

    /// The hosts to which some rule can send `secret`.
    pub fn binding_of(&self, secret: &Secret) -> Binding {
        let granting = self.rules.iter().filter(|rule| {
            rule.treatment.grant.as_ref().is_some_and(|grant| grant.secret().name() == secret.name())
        });
        Binding(granting.flat_map(|rule| rule.covers.hosts.iter().cloned()).collect())
    }
}
