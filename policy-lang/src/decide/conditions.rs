//! Leaves out the rules whose conditions a request or a login does not meet.

use std::sync::Arc;

use super::Candidates;
use super::denial::Cause;
use crate::condition::{Conditions, Facts, Fit};
use crate::pattern::readings::Readings;
use crate::rule::Rule;
use crate::{Findings, Operation, Wanted};

/// Why the rules cannot be narrowed down.
pub(crate) enum Unmet {
    Wanted(Wanted),
    Denied(Cause),
}

/// The conditions of those of `rules` that could cover a request.
pub(crate) fn wanted<'a, 'p>(
    rules: impl Iterator<Item = &'a Rule>,
    method: &str,
    readings: impl Fn() -> Option<Readings<'p>>,
) -> Wanted {
    let relevant =
        rules.filter(|rule| rule.covers.conditions.is_some() && rule.covers.could_cover(method, &readings));
    let mut wanted: Vec<_> = relevant.filter_map(|rule| rule.covers.conditions.clone()).collect();
    wanted.sort();
    wanted.dedup();
    Wanted(wanted)
}

/// Gives the cause to name if no rule that is left allows the request. Only a request that could pass is examined.
pub(crate) fn keep_for_request<'p>(
    rules: &mut Candidates<'_>,
    has_fallback: bool,
    method: &str,
    readings: impl Fn() -> Option<Readings<'p>>,
    findings: Option<&Findings>,
) -> Result<Option<Cause>, Unmet> {
    if rules.iter().all(|found| found.rule.covers.conditions.is_none()) {
        return Ok(None);
    }
    let could_cover = |rule: &Rule| rule.covers.could_cover(method, &readings);
    let could_pass =
        has_fallback || rules.iter().any(|found| !found.rule.is_deny() && could_cover(found.rule));
    rules.retain(|found| found.rule.covers.conditions.is_none() || (could_pass && could_cover(found.rule)));

    let fit = |conditions: &Arc<Conditions>| findings?.of(conditions).cloned();
    if rules.iter().filter_map(|found| found.rule.covers.conditions.as_ref()).any(|it| fit(it).is_none()) {
        return Err(Unmet::Wanted(wanted(rules.iter().map(|found| found.rule), method, &readings)));
    }
    keep_fitting(rules, findings.map_or(&[], Findings::operations), fit).map_err(Unmet::Denied)
}

/// The same for what is done under a login, which rules about HTTP do not cover.
pub(super) fn keep_for_login(
    rules: &mut Candidates<'_>,
    operations: &[Operation],
) -> Result<Option<Cause>, Cause> {
    rules.retain(|found| !is_about_http(found.rule));
    let facts = Facts { operations: Some(Ok(Some(operations))), ..Facts::default() };
    keep_fitting(rules, operations, |conditions| Some(conditions.fit(facts.clone(), &mut Vec::new())))
}

/// An `[[allow]]` that cannot read a request does not cover it. A `[[deny]]` or `[[ask]]` that cannot refuses it.
fn keep_fitting(
    rules: &mut Candidates<'_>,
    operations: &[Operation],
    fit: impl Fn(&Arc<Conditions>) -> Option<Fit>,
) -> Result<Option<Cause>, Cause> {
    let (mut kept, mut flaw, mut missed) = (Candidates::new(), None, Vec::new());
    for found in rules.drain(..) {
        let Some(conditions) = &found.rule.covers.conditions else {
            kept.push(found);
            continue;
        };
        let rule = found.rule.name.clone();
        match fit(conditions) {
            Some(Fit::Flawed(flaw)) if conditions.is_loose => return Err(Cause::Unreadable { rule, flaw }),
            Some(Fit::Flawed(found)) => flaw = flaw.or(Some(Cause::Unreadable { rule, flaw: found })),
            Some(Fit::Yes) if found.rule.is_deny() => {
                let conditions = Arc::clone(conditions);
                return Err(Cause::DeniedContent {
                    rule,
                    culprits: culprits(&conditions, operations),
                    conditions,
                });
            }
            Some(Fit::Yes) => kept.push(found),
            _ if conditions.is_loose => {}
            _ => missed.push(Arc::clone(conditions)),
        }
    }
    *rules = kept;
    let fewest = missed.iter().map(|conditions| culprits(conditions, operations)).min_by_key(Vec::len);
    Ok(flaw.or(fewest.map(|culprits| Cause::ContentNotAllowed { culprits, allowed: missed })))
}

fn culprits(conditions: &Conditions, operations: &[Operation]) -> Vec<Operation> {
    conditions
        .protocol
        .iter()
        .flat_map(|protocol| protocol.culprits(operations, conditions.is_loose))
        .collect()
}

pub(crate) fn is_about_http(Rule { covers, .. }: &Rule) -> bool {
    !covers.methods.is_empty()
        || !covers.paths.is_empty()
        || covers.conditions.as_ref().is_some_and(|conditions| conditions.are_about_http())
}
