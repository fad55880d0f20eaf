//! Traffic that waits for the owner: what an `[[ask]]` rule covers, and what `unmatched = "ask"` catches.

use std::sync::Arc;

use super::denial::Cause;
use super::readings::Readings;
use super::{Candidates, Permit};
use crate::rule::Rule;
use crate::{Grant, Origin, Policy};

/// A permit that is held back until the owner approves.
#[derive(Debug)]
pub struct Question {
    rule: Arc<str>,
    is_about_connection: bool,
    permit: Permit,
}

impl Question {
    /// The rule that asks, or the place of `unmatched = "ask"`.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Whether the rule asks about all that the program sends to this host and port, whatever the request.
    pub fn is_about_connection(&self) -> bool {
        self.is_about_connection
    }

    /// The secrets that approval would add.
    pub fn grants(&self) -> &[Grant] {
        self.permit.grants()
    }

    /// Call only with the owner's approval in hand.
    pub fn approved(self) -> Permit {
        self.permit
    }
}

/// The rule that asks about a connection that is not inspected.
pub(super) fn about_connection<'a>(rules: &Candidates<'a>) -> Option<&'a Rule> {
    rules.iter().map(|found| found.rule).find(|rule| rule.is_ask())
}

/// The rule that asks about a request. Like a deny, it covers whatever the origin could read as its own.
/// One with `methods` or `paths` comes first, so that approving a whole connection does not answer it.
pub(crate) fn about_request<'a, 'p>(
    rules: &Candidates<'a>,
    method: &str,
    readings: impl Fn() -> Option<Readings<'p>>,
) -> Option<&'a Rule> {
    let could_cover = |rule: &&Rule| {
        let (methods, paths) = (&rule.covers.methods, &rule.covers.paths);
        let could_be_read_so = |all: Readings<'_>| {
            paths
                .iter()
                .any(|pattern| all.iter().any(|one| pattern.matches(one) || pattern.matches_loosely(one)))
        };
        (methods.is_empty() || methods.iter().any(|listed| listed.eq_ignore_ascii_case(method)))
            && (paths.is_empty() || readings().is_none_or(could_be_read_so))
    };
    let asking = rules.iter().map(|found| found.rule).filter(|rule| rule.is_ask());
    asking.filter(could_cover).min_by_key(|rule| !rule.covers.filters_requests())
}

pub(super) fn hold_if(asking: Option<&Rule>, permit: Permit) -> Result<Permit, Cause> {
    let Some(rule) = asking else { return Ok(permit) };
    let is_about_connection = !rule.covers.filters_requests();
    Err(Cause::Held(Box::new(Question { rule: rule.name.clone(), is_about_connection, permit })))
}

impl Policy {
    /// For a request that no rule covers, on a connection that some rule allows.
    pub(super) fn ask_about_unmatched_request(&self, origin: &Origin, cause: Cause) -> Cause {
        let Some(unmatched) = self.rules.unmatched(&origin.host) else { return cause };
        let Ok(permit) = Permit::new(&self.rules, origin, &[unmatched]) else { return cause };
        let rule = unmatched.rule.name.clone();
        Cause::Held(Box::new(Question { rule, is_about_connection: false, permit }))
    }

    /// Whether anything sent to `origin` could be held for the owner.
    pub fn may_ask_about(&self, origin: &Origin) -> bool {
        let mut rules = self.rules.for_host(&origin.host).chain(self.rules.unmatched(&origin.host));
        rules.any(|found| found.rule.is_ask() && found.rule.covers.port(origin.port))
    }
}
