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

    let unexamined = Findings::default();
    let findings = findings.unwrap_or(&unexamined);
    if rules
        .iter()
        .filter_map(|found| found.rule.covers.conditions.as_ref())
        .any(|it| findings.of(it).is_none())
    {
        return Err(Unmet::Wanted(wanted(rules.iter().map(|found| found.rule), method, &readings)));
    }
    keep_fitting(rules, findings).map_err(Unmet::Denied)
}

/// The same for what is done under a login, which rules about HTTP do not cover.
pub(super) fn keep_for_login(
    rules: &mut Candidates<'_>,
    operations: &[Operation],
) -> Result<Option<Cause>, Cause> {
    rules.retain(|found| !is_about_http(found.rule));
    let facts = Facts { operations: Some(Ok(Some(operations))), ..Facts::default() };
    let all = rules.iter().filter_map(|found| found.rule.covers.conditions.as_ref());
    let fits = all.map(|it| (Arc::clone(it), it.fit(facts.clone(), &mut Vec::new()))).collect();
    keep_fitting(rules, &Findings { fits, operations: operations.to_vec(), ..Findings::default() })
}

/// An `[[allow]]` that cannot read a request does not cover it. A `[[deny]]` or `[[ask]]` that cannot refuses it.
fn keep_fitting(rules: &mut Candidates<'_>, findings: &Findings) -> Result<Option<Cause>, Cause> {
    let culprits = |conditions: &Conditions| -> Vec<_> {
        conditions
            .protocol
            .iter()
            .flat_map(|it| it.culprits(&findings.operations, conditions.is_loose))
            .collect()
    };
    let (mut kept, mut unreadable, mut missed) = (Candidates::new(), None, Vec::new());
    for found in rules.drain(..) {
        let Some(conditions) = &found.rule.covers.conditions else {
            kept.push(found);
            continue;
        };
        let rule = found.rule.name.clone();
        match findings.of(conditions).cloned() {
            Some(Fit::Flawed(flaw)) if conditions.is_loose => return Err(Cause::Unreadable { rule, flaw }),
            Some(Fit::Flawed(flaw)) => unreadable = unreadable.or(Some(Cause::Unreadable { rule, flaw })),
            Some(Fit::Yes) if found.rule.is_deny() => {
                let is_own = |key: &&String| conditions.query.get(key).or(conditions.json.get(key)).is_some();
                let keys = findings.keys.iter().filter(is_own).cloned().collect();
                let is_presets = found.rule.place.is_in_preset();
                return Err(Cause::DeniedContent { rule, culprits: culprits(conditions), keys, is_presets });
            }
            Some(Fit::Yes) => kept.push(found),
            _ if conditions.is_loose => {}
            _ => missed.push((rule, Arc::clone(conditions))),
        }
    }
    *rules = kept;
    let nearest = missed.iter().map(|(rule, it)| (rule.clone(), culprits(it))).min_by_key(|(_, it)| it.len());
    let allowed = missed.into_iter().map(|(_, conditions)| conditions).collect();
    let miss =
        nearest.map(|(rule, culprits)| Cause::ContentNotAllowed { nearest: Some(rule), culprits, allowed });
    Ok(unreadable.or(miss))
}

pub(crate) fn is_about_http(Rule { covers, .. }: &Rule) -> bool {
    !covers.methods.is_empty()
        || !covers.paths.is_empty()
        || covers.conditions.as_ref().is_some_and(|conditions| conditions.are_about_http())
}
