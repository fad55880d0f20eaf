//! Traffic that waits for the owner: what an `[[ask]]` rule covers, and what `unmatched = "ask"` catches.

use super::denial::Cause;
use super::{Candidates, Decision, Permit, Question, Terms};
use crate::pattern::readings::Readings;
use crate::rule::Rule;
use crate::rule_set::Needed;
use crate::{Origin, Policy};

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
    let asking = rules.iter().map(|found| found.rule).filter(|rule| rule.is_ask());
    asking
        .filter(|rule| rule.covers.could_cover(method, &readings))
        .min_by_key(|rule| !rule.covers.filters_requests())
}

pub(super) fn allow_unless(asking: Option<&Rule>, terms: Terms) -> Decision {
    let Some(rule) = asking else { return Decision::Allow(Permit(terms)) };
    let is_about_connection = !rule.covers.filters_requests();
    Decision::Ask(Question { rule: rule.name.clone(), is_about_connection, terms })
}

impl Policy {
    /// For a request that no rule covers, on a connection that some rule allows.
    pub(super) fn unmatched_request(
        &self,
        origin: &Origin,
        asking: Option<&Rule>,
        cause: Cause,
    ) -> Result<Decision, Cause> {
        let unmatched = self.rules.unmatched(&origin.host).ok_or(cause)?;
        let terms = Terms::new(&self.rules, origin, &[unmatched])?;
        if !unmatched.rule.is_ask() {
            return Ok(allow_unless(asking, terms));
        }
        Ok(Decision::Ask(Question { rule: unmatched.rule.name.clone(), is_about_connection: false, terms }))
    }

    /// Whether anything sent to `origin` could be held for the owner.
    pub fn may_ask_about(&self, origin: &Origin) -> bool {
        let mut rules =
            self.rules.at_host(&origin.host, Needed::ForConnection).chain(self.rules.unmatched(&origin.host));
        rules.any(|found| found.rule.is_ask() && found.rule.covers.port(origin.port))
    }
}
