//! Sorts all hosts by which patterns of two policies cover them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};

use crate::pattern::{HostPattern, NamePattern, samples};
use crate::rule_set::{Candidate, Needed};
use crate::{Host, Policy};

/// Hosts that every rule of both policies treats alike.
pub(super) struct HostSort<'a> {
    /// The narrowest pattern that covers them.
    pub(super) label: String,
    pub(super) example: Host,
    /// The old policy's rules for them, and the new one's.
    pub(super) rules: [Vec<Candidate<'a>>; 2],
    /// There may be no such host.
    pub(super) is_doubtful: bool,
}

/// `Err` names a pattern whose neighbours were too many to sort out.
pub(super) fn sorts(policies: [&Policy; 2]) -> Vec<Result<HostSort<'_>, String>> {
    let rules = policies.iter().flat_map(|policy| policy.rules.iter());
    let patterns: BTreeSet<_> = rules.flat_map(|rule| &rule.covers.hosts).collect();
    let mut examples = BTreeSet::new();
    let mut wildcard_sets = BTreeSet::new();
    let mut sorts = Vec::new();
    for pattern in patterns {
        match pattern {
            HostPattern::Name(name) => examples.extend([Host::Name(name.clone())]),
            HostPattern::Network(network) => examples.extend(edges(network).map(Host::from)),
            HostPattern::Names(_) => match sets_with(pattern, policies) {
                Some(sets) => wildcard_sets.extend(sets),
                None => sorts.push(Err(pattern.to_string())),
            },
        }
    }
    let mut exact = BTreeMap::new();
    for sort in examples.into_iter().filter_map(|host| of_host(host, policies)) {
        exact.entry(sort.label.clone()).or_insert(sort);
    }
    sorts.extend(exact.into_values().map(Ok));
    sorts.extend(wildcard_sets.iter().flat_map(|set| of_wildcards(set, policies)).map(Ok));
    sorts
}

/// The first address in `network` and the first after it. Any gap between networks begins at one of those.
pub(super) fn edges(network: &IpNet) -> impl Iterator<Item = IpAddr> + use<> {
    let after = match network.broadcast() {
        IpAddr::V4(last) => IpAddr::from(last.saturating_add(1)),
        IpAddr::V6(last) => IpAddr::from(last.saturating_add(1)),
    };
    [network.addr(), after].into_iter()
}

fn of_host(example: Host, policies: [&Policy; 2]) -> Option<HostSort<'_>> {
    let rules = policies.map(|policy| policy.rules.for_host(&example).collect::<Vec<_>>());
    let narrowest =
        rules.iter().flatten().map(|found| found.pattern).min_by_key(|pattern| pattern.breadth())?;
    Some(HostSort { label: narrowest.to_string(), example, rules, is_doubtful: false })
}

/// Each set of wildcards, `pattern` among them, that is exactly the set covering some name.
fn sets_with<'a>(pattern: &HostPattern, policies: [&'a Policy; 2]) -> Option<Vec<BTreeSet<&'a HostPattern>>> {
    let nearby: BTreeSet<_> = policies
        .iter()
        .flat_map(|policy| policy.rules.around(pattern, Needed::All))
        .map(|found| found.pattern)
        .collect();
    let wildcards: Vec<_> = nearby.iter().filter_map(|one| Some(&names(one)?.wildcard)).collect();
    let covering = |text: Vec<u8>| -> BTreeSet<_> {
        let covers =
            |one: &&HostPattern| names(one).is_some_and(|one| one.wildcard.matches(text.iter().copied()));
        nearby.iter().copied().filter(covers).collect()
    };
    Some(samples(&wildcards)?.into_iter().map(covering).filter(|set| set.contains(pattern)).collect())
}

fn of_wildcards<'a>(set: &BTreeSet<&HostPattern>, policies: [&'a Policy; 2]) -> Vec<HostSort<'a>> {
    let narrowest =
        set.iter().min_by_key(|one| (one.breadth(), one.to_string().contains("**"), !one.to_string().len()));
    let Some(narrowest) = narrowest else { return Vec::new() };
    let Some(example) = names(narrowest).and_then(|one| one.example().parse::<Host>().ok()) else {
        return Vec::new();
    };
    let sort = |is_doubtful: bool| {
        let applies = |found: &Candidate<'_>| {
            let strays = names(found.pattern)
                .is_some_and(|one| is_doubtful || one.leaves_its_owner(&example.to_string()));
            set.contains(found.pattern) && !(strays && found.rule.treatment.grant.is_some())
        };
        let rules =
            policies.map(|policy| policy.rules.around(narrowest, Needed::All).filter(applies).collect());
        let caveat = if is_doubtful { " (under a public suffix)" } else { "" };
        HostSort { label: format!("{narrowest}{caveat}"), example: example.clone(), rules, is_doubtful }
    };
    // A deep wildcard with a secret stops at any public suffix below it, and those cannot be listed.
    let usual = sort(false);
    let has_secret = usual.rules.iter().flatten().any(|found| found.rule.treatment.grant.is_some());
    let is_deep = !set.iter().filter_map(|one| names(one)).any(NamePattern::is_shallow);
    [usual].into_iter().chain((has_secret && is_deep).then(|| sort(true))).collect()
}

fn names(pattern: &HostPattern) -> Option<&NamePattern> {
    match pattern {
        HostPattern::Names(names) => Some(names),
        _ => None,
    }
}
