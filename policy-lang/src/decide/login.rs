//! Decides what is done under a login that cellgate makes.

use super::denial::Cause;
use super::{Candidates, Decision, Terms, ask, conditions};
use crate::condition::Protocol;
use crate::rule::Rule;
use crate::{Grant, LoginProtocol, Operation, Origin, Policy};

impl Rule {
    pub(crate) fn lists_databases(&self) -> bool {
        self.covers.conditions.as_ref().is_some_and(|it| matches!(it.protocol, Some(Protocol::Databases(_))))
    }
}

impl Policy {
    pub(super) fn decide_login(
        &self,
        mut rules: Candidates<'_>,
        origin: &Origin,
        operations: &[Operation],
    ) -> Result<Decision, Cause> {
        let all = rules.clone();
        let miss = conditions::keep_for_login(&mut rules, operations)?;
        if operations.is_empty() && all.iter().any(|found| found.rule.lists_databases()) {
            before_a_database(&mut rules, &all);
        }
        // A rule with no login may hold one for approval, and cannot make one.
        if rules.is_empty() || (has_login(&all) && !has_login(&rules)) {
            let culprits = operations.to_vec();
            return Err(miss.unwrap_or(Cause::ContentNotAllowed {
                nearest: None,
                culprits,
                allowed: Vec::new(),
            }));
        }
        let asking = ask::about_request(&rules, "", || None);
        Ok(ask::allow_unless(asking, Terms::new(&self.rules, origin, &rules)?))
    }

    /// The protocol in which some rule logs in at `origin`, or else the one whose port that is.
    pub fn likely_login_at(&self, origin: &Origin) -> Option<LoginProtocol> {
        let rules = self.rules.for_host(&origin.host).filter(|found| found.rule.covers.port(origin.port));
        let listed = rules.filter_map(|found| found.rule.login_protocol()).min();
        listed
            .or_else(|| LoginProtocol::ALL.into_iter().find(|protocol| protocol.usual_port() == origin.port))
    }
}

pub(crate) fn has_login(rules: &Candidates<'_>) -> bool {
    rules.iter().any(|found| found.rule.login_protocol().is_some())
}

/// Some clients need their server before they name a database. One rule that lists some stands in until then.
fn before_a_database<'a>(rules: &mut Candidates<'a>, all: &Candidates<'a>) {
    if !has_login(rules) {
        let listing =
            all.iter().filter(|found| found.rule.lists_databases() && found.rule.login_protocol().is_some());
        rules.extend(listing.min_by_key(|found| found.rule.is_ask()).copied());
        rules.sort_unstable_by_key(|found| found.rank);
    }
}

impl Terms {
    /// The secret that logs in, in which protocol and as whom.
    pub fn login(&self) -> Option<(&Grant, LoginProtocol, &str)> {
        self.grants()
            .iter()
            .find_map(|grant| grant.inject().login().map(|(protocol, user)| (grant, protocol, user)))
    }

    /// Whether the login is made without TLS. Every rule that has it must say so.
    pub fn is_plaintext(&self) -> bool {
        self.deciding_rules().all(|rule| rule.treatment.plaintext)
    }

    /// Whether a login that was made on `earlier` terms is one that these could have made.
    pub fn keeps_login_of(&self, earlier: &Self) -> bool {
        let named = |(grant, protocol, user): (&Grant, _, &str)| {
            (grant.secret().name().to_owned(), protocol, user.to_owned())
        };
        let is_as_safe = earlier.login().is_none() || self.is_plaintext() || !earlier.is_plaintext();
        self.login().map(named) == earlier.login().map(named) && is_as_safe
    }
}
