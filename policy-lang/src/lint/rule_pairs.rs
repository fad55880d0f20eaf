//! Warnings about what one rule does to another.

use crate::Host;
use crate::diagnostic::Mistake;
use crate::pattern::HostPattern;
use crate::rule::{Effect, Programs, Rule, Treatment};
use crate::rule_set::RuleSet;
use crate::source::Location;

/// What the other rules do to `rule`, each with the place to show it at.
pub(super) fn check<'a>(rules: &'a RuleSet, rule: &'a Rule) -> impl Iterator<Item = (Mistake, &'a Location)> {
    let wider = || rules.beside(rule).filter(|other| other.name != rule.name);
    let overridden = wider()
        .find_map(|other| denied_entirely(rule, other))
        .or_else(|| wider().find_map(|other| opened_by(rule, other)))
        .or_else(|| wider().find_map(|other| undone(rule, other)))
        .or_else(|| wider().find_map(|other| redundant(rule, other)));
    overridden.into_iter().chain(evaded(rules, rule)).filter(|(_, place)| !place.is_in_preset())
}

fn denied_entirely<'a>(rule: &'a Rule, other: &Rule) -> Option<(Mistake, &'a Location)> {
    (!rule.is_deny() && other.is_deny() && other.covers.contains(&rule.covers)).then(|| {
        let cause =
            format!("this rule is shadowed: the [[deny]] at {} covers all that it allows", other.place);
        (
            Mistake::new(cause, "deny always wins, whatever the order: narrow that rule, or remove this one"),
            &rule.place,
        )
    })
}

fn opened_by<'a>(rule: &'a Rule, other: &Rule) -> Option<(Mistake, &'a Location)> {
    let passes_https = rule.treatment.inspect == Some(false);
    (passes_https && other.needs_inspection() && other.covers.overlaps(&rule.covers)).then(|| {
        let cause =
            format!("TLS is opened despite `inspect = false`, where the rule at {} applies", other.place);
        let fix = "a rule that looks at requests always wins: separate them by programs, hosts or ports";
        (Mistake::new(cause, fix), &rule.place)
    })
}

fn undone<'a>(narrow: &'a Rule, wide: &'a Rule) -> Option<(Mistake, &'a Location)> {
    let (ours, theirs) = (&narrow.covers, &wide.covers);
    let shares_traffic = narrow.effect == Effect::Allow
        && wide.effect == Effect::Allow
        && theirs.programs.overlap(&ours.programs)
        && theirs.contains_requests(ours)
        && theirs.overlaps_for_some_program(ours)
        && ours.hosts.iter().any(|host| theirs.hosts.iter().any(|wider| reaches_all(wide, wider, host)));
    if !shares_traffic {
        return None;
    }
    // A wide rule for one program, beside a narrow one for all, is an exception made on purpose.
    if ours.programs == Programs::Any && theirs.programs != Programs::Any {
        return None;
    }
    let limit = |rule: &Rule| rule.treatment.upload_limit.unwrap_or(u64::MAX);
    // A rule with methods or paths and a limit of its own is how a preset is widened on purpose.
    if narrow.place.is_in_preset() && wide.treatment.upload_limit.is_some() && theirs.filters_requests() {
        return None;
    }
    let lifted = if limit(wide) > limit(narrow) {
        "`upload_limit`"
    } else if ours.conditions.is_some() && theirs.conditions.is_none() && narrow.treatment.grant.is_none() {
        "conditions"
    } else if !ours.contains_requests(theirs)
        && (narrow.treatment.grant.is_none() || !theirs.filters_requests())
    {
        "`methods` or `paths`"
    } else {
        return None;
    };
    let cause =
        format!("the wide rule at {} undoes the {lifted} of the rule at {}", wide.place, narrow.place);
    let fix = "rules add up, so the wider one holds: narrow it, or close the rest with a [[deny]]";
    Some((Mistake::new(cause, fix), if wide.place.is_in_preset() { &narrow.place } else { &wide.place }))
}

fn redundant<'a>(rule: &'a Rule, other: &Rule) -> Option<(Mistake, &'a Location)> {
    let Treatment { grant, addresses, inspect, plaintext, upload_limit } = &rule.treatment;
    let adds_nothing = rule.effect == other.effect
        && *grant == other.treatment.grant
        && addresses.iter().all(|ours| other.treatment.addresses.iter().any(|theirs| theirs.contains(ours)))
        && inspect
            .is_none_or(|on| if on { other.needs_inspection() } else { other.treatment.inspect == *inspect })
        && *plaintext <= other.treatment.plaintext
        && upload_limit.is_none()
        && other.treatment.upload_limit.is_none()
        && other.covers.contains(&rule.covers)
        && rule
            .covers
            .hosts
            .iter()
            .all(|host| other.covers.hosts.iter().any(|wider| reaches_all(other, wider, host)));
    // Of two equal rules, only the later is the spare one.
    let position = |rule: &'_ Rule| {
        (!rule.place.is_in_preset(), rule.place.source.name().to_owned(), rule.place.span.start)
    };
    let is_spare = || position(rule) > position(other) || !rule.covers.contains(&other.covers);
    (adds_nothing && is_spare()).then(|| {
        let cause = format!("this rule is shadowed: the rule at {} already covers it", other.place);
        (Mistake::new(cause, "remove one of them"), &rule.place)
    })
}

/// A deny or ask that names programs stops those files, and an allow for any program lets a copy through.
fn evaded<'a>(rules: &RuleSet, deny: &'a Rule) -> Option<(Mistake, &'a Location)> {
    if deny.effect == Effect::Allow || deny.covers.programs == Programs::Any {
        return None;
    }
    let allow = rules.iter().find(|allow| {
        allow.effect == Effect::Allow
            && matches!(allow.covers.programs, Programs::Any | Programs::Named { children: true, .. })
            && allow.covers.overlaps_for_some_program(&deny.covers)
    })?;
    let table = if deny.is_ask() { "ask" } else { "deny" };
    let cause = format!(
        "a copy of the program would evade this [[{table}]], and be allowed by the rule at {}",
        allow.place
    );
    let fix = format!("{table} programs = [\"*\"], or name the programs in the [[allow]]");
    Some((Mistake::new(cause, fix), &deny.place))
}

/// Whether `pattern`, one of `rule`'s, does all for `host` that listing `host` itself would.
fn reaches_all(rule: &Rule, pattern: &HostPattern, host: &HostPattern) -> bool {
    match host {
        HostPattern::Name(name) => rule.reaches(pattern, &Host::Name(name.clone())),
        HostPattern::Network(_) if !rule.is_deny() && pattern.is_open_to_strangers() => host == pattern,
        _ => pattern.contains(host),
    }
}
