//! One value of each sort that a host's rules can tell apart.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::hosts::edges;
use super::regions::Region;
use crate::pattern::readings::Reading;
use crate::pattern::{PathPattern, PortRange, Wildcard, samples};
use crate::rule::{Effect, Programs, Rule};
use crate::{Caller, Program};

pub(super) struct Sample<T> {
    pub(super) label: String,
    pub(super) value: T,
    /// It stands for a case that may never arise.
    pub(super) is_doubtful: bool,
}

pub(super) struct Samples {
    pub(super) callers: Vec<Sample<Caller>>,
    pub(super) ports: Vec<Sample<u16>>,
    pub(super) methods: Vec<Sample<String>>,
    /// `None` stands for a path whose readings cannot be listed.
    pub(super) paths: Vec<Sample<Option<Reading<'static>>>>,
    pub(super) encryption: Vec<Sample<bool>>,
    pub(super) addresses: Vec<Sample<IpAddr>>,
}

impl Samples {
    /// `None` if there are too many sorts to list.
    pub(super) fn telling_apart(rules: &[&Rule], region: &Region<'_, '_>) -> Option<Self> {
        Some(Self {
            callers: callers(rules)?,
            ports: ports(rules),
            methods: methods(rules),
            paths: paths(rules, region)?,
            encryption: vec![certain("over TLS", true), certain("over plain HTTP", false)],
            addresses: addresses(rules),
        })
    }

    /// How many requests the combinations come to.
    pub(super) fn combinations(&self) -> usize {
        [self.callers.len(), self.ports.len(), self.methods.len(), self.paths.len(), self.encryption.len()]
            .into_iter()
            .fold(1, usize::saturating_mul)
    }
}

fn certain<T>(label: impl ToString, value: T) -> Sample<T> {
    Sample { label: label.to_string(), value, is_doubtful: false }
}

fn doubtful<T>(label: impl ToString, value: T) -> Sample<T> {
    Sample { is_doubtful: true, ..certain(label, value) }
}

/// One process can match several selectors. Pairs are enough: one to be allowed by, one to be held back by.
fn callers(rules: &[&Rule]) -> Option<Vec<Sample<Caller>>> {
    const MAX_DISTINCT: usize = 200;
    let mut singles = BTreeMap::new();
    for rule in rules {
        let Programs::Named { selectors, children } = &rule.covers.programs else { continue };
        for selector in selectors {
            singles.insert(
                selector.to_string(),
                Program { matched: vec![selector.clone()], ..Program::default() },
            );
            if *children {
                let child = Program { descends: vec![selector.clone()], ..Program::default() };
                singles.insert(format!("what {selector} launches"), child);
            }
        }
    }
    let rules_of = |program: &Program| {
        rules.iter().map(|rule| rule.covers.programs.include(program)).collect::<Vec<_>>()
    };
    let distinct: BTreeMap<_, _> = singles.iter().map(|single| (rules_of(single.1), single)).collect();
    if distinct.len() > MAX_DISTINCT {
        return None;
    }
    let known = |program: Program| Caller::Known(Arc::new(program));
    let mut callers = vec![certain("other programs", Caller::Unknown)];
    callers.extend(singles.iter().map(|(label, program)| certain(label, known(program.clone()))));
    // An `[[ask]]` refuses a tainted program outright, and so reaches requests that it does not cover.
    if rules.iter().any(|rule| rule.is_ask()) {
        callers.extend(distinct.values().map(|&(label, program)| {
            doubtful(
                format!("a tainted {label}"),
                known(Program { tainted: Some(String::new()), ..program.clone() }),
            )
        }));
    }
    for (index, (first, a)) in distinct.values().enumerate() {
        callers.extend(distinct.values().skip(index + 1).map(|(second, b)| {
            let (matched, descends) =
                ([&*a.matched, &b.matched].concat(), [&*a.descends, &b.descends].concat());
            doubtful(
                format!("a program that is both {first} and {second}"),
                known(Program { matched, descends, ..Program::default() }),
            )
        }));
    }
    Some(callers)
}

fn ports(rules: &[&Rule]) -> Vec<Sample<u16>> {
    let ranges = rules.iter().flat_map(|rule| &rule.covers.ports);
    let starts: BTreeSet<u16> = ranges
        .flat_map(|range| [Some(range.first.max(1)), range.last.checked_add(1)])
        .flatten()
        .chain([1])
        .collect();
    let lasts = starts.iter().skip(1).map(|next| next - 1).chain([u16::MAX]);
    starts.iter().zip(lasts).map(|(&first, last)| certain(PortRange { first, last }, first)).collect()
}

fn methods(rules: &[&Rule]) -> Vec<Sample<String>> {
    let named: BTreeSet<_> = rules.iter().flat_map(|rule| &rule.covers.methods).collect();
    let mut methods = vec![certain("other methods", String::new())];
    methods.extend(named.iter().map(|method| certain(method, (*method).clone())));
    // A deny or ask rule covers these too, and an allow rule does not.
    let denied: BTreeSet<_> = rules
        .iter()
        .filter(|rule| rule.effect != Effect::Allow)
        .flat_map(|rule| &rule.covers.methods)
        .collect();
    methods.extend(denied.iter().map(|method| doubtful(method.to_lowercase(), method.to_lowercase())));
    methods
}

fn paths(rules: &[&Rule], region: &Region<'_, '_>) -> Option<Vec<Sample<Option<Reading<'static>>>>> {
    let patterns: BTreeSet<_> = rules
        .iter()
        .flat_map(|rule| rule.covers.paths.iter().map(|pattern| (pattern, rule.effect != Effect::Allow)))
        .collect();
    if patterns.is_empty() {
        return Some(vec![certain("other paths", None)]);
    }
    // These two set apart the texts that are no path, and those with a trailing slash.
    let shapes = [PathPattern::parse("/**").ok()?, PathPattern::parse("/**/").ok()?];
    let all = patterns.iter().copied().chain(shapes.iter().map(|shape| (shape, false)));
    let mut automata: BTreeSet<Wildcard> =
        all.flat_map(|(pattern, is_deny)| pattern.automata(is_deny)).collect();
    if !region.stem.is_empty() {
        automata.extend(PathPattern::parse(&format!("{}**", region.stem)).ok()?.automata(true));
    }
    let has_escapes = patterns.iter().any(|(pattern, _)| pattern.as_str().contains('%'));

    let mut paths = vec![doubtful("paths that cannot be read, such as `*`", None)];
    for text in
        samples(&automata.iter().collect::<Vec<_>>())?.into_iter().filter(|text| text.starts_with(b"/"))
    {
        let folded = text.to_ascii_lowercase();
        if !folded.starts_with(region.stem.as_bytes()) {
            continue;
        }
        for is_rewritten in [false].into_iter().chain(has_escapes.then_some(true)) {
            let reading = Reading { bytes: text.clone().into(), is_rewritten };
            let label = path_label(&patterns, &reading);
            paths.push(Sample {
                label,
                value: Some(reading),
                is_doubtful: is_rewritten || region.gives_way_at(&folded),
            });
        }
    }
    Some(paths)
}

/// The pattern with the most literal text among those that cover the path.
fn path_label(patterns: &BTreeSet<(&PathPattern, bool)>, reading: &Reading<'_>) -> String {
    let covering = patterns.iter().filter(|(pattern, is_deny)| {
        pattern.matches(reading) || (*is_deny && pattern.matches_loosely(reading))
    });
    let narrowest = covering
        .map(|(pattern, _)| pattern.as_str())
        .max_by_key(|text| (text.replace('*', "").len(), !text.contains("**")));
    narrowest.unwrap_or("other paths").to_owned()
}

fn addresses(rules: &[&Rule]) -> Vec<Sample<IpAddr>> {
    let networks: BTreeSet<_> = rules.iter().flat_map(|rule| &rule.treatment.addresses).collect();
    let by_narrowest: BTreeMap<_, _> = networks
        .iter()
        .flat_map(|network| edges(network))
        .filter_map(|ip| {
            Some((networks.iter().filter(|one| one.contains(&ip)).max_by_key(|one| one.prefix_len())?, ip))
        })
        .collect();
    by_narrowest.into_iter().map(|(network, ip)| certain(network, ip)).collect()
}
