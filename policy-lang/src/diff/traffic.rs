//! Puts a request of every sort to both policies, and words the differences.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use smallvec::smallvec;

use super::hosts::{self, HostSort};
use super::outcome::{Change, Outcome, Probe};
use super::regions::{Region, Regions};
use super::samples::{Sample, Samples};
use super::{Direction, Finding, Topic, contents};
use crate::decide::conditions::wanted;
use crate::grouping::{Row, merged};
use crate::rule::Rule;
use crate::rule_set::Candidate;
use crate::text::listed;
use crate::{Host, Origin, Policy};

/// Roughly, how many patterns may be tried in all before the rest is given up on.
const BUDGET: usize = 500_000_000;

/// Columns: program, port, method, path, encryption, content, host. An empty one stands for any value.
type Traffic = Row<7>;
const HOST: usize = 6;

struct Comparison<'a> {
    policies: [&'a Policy; 2],
    budget: usize,
    changes: BTreeMap<(Change, bool), Vec<Traffic>>,
    findings: Vec<Finding>,
    /// Upload limits that count the same traffic: the old rule's name, and the new one's.
    meters: BTreeSet<(Arc<str>, Arc<str>)>,
}

pub(super) fn compare(old: &Policy, new: &Policy) -> Vec<Finding> {
    let policies = [old, new];
    let mut comparison = Comparison {
        policies,
        budget: BUDGET,
        changes: BTreeMap::new(),
        findings: Vec::new(),
        meters: BTreeSet::new(),
    };
    for sort in hosts::sorts(policies) {
        if let Err(label) = sort.and_then(|sort| comparison.compare_host(&sort).ok_or(sort.label)) {
            comparison.doubt(format!("the rules for {label} have too many combinations to compare"));
        }
    }
    comparison.compare_meters();
    comparison.finish()
}

impl Comparison<'_> {
    /// `None` if it would cost too much.
    fn compare_host(&mut self, sort: &HostSort<'_>) -> Option<()> {
        if !may_differ(&sort.rules, &sort.example) {
            return Some(());
        }
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        for region in
            Regions::of(&sort.rules).iter().filter(|region| may_differ(&region.rules, &sort.example))
        {
            let rules: Vec<&Rule> = region.rules.iter().flatten().map(|found| found.rule).collect();
            let samples = Samples::telling_apart(&rules, &region)?;
            for (change, rows) in self.try_all(sort, &region, &samples, &rules)? {
                let rows = merged(rows, &[5, 4, 3, 2, 1, 0]).into_iter();
                changes
                    .entry(change)
                    .or_default()
                    .extend(rows.map(|row| without_full_columns(row, &samples, &region)));
            }
        }
        let is_certain =
            |direction| changes.keys().any(|(change, doubtful)| change.direction == direction && !doubtful);
        let (widens, narrows) = (is_certain(Direction::Wider), is_certain(Direction::Narrower));
        changes.retain(|(change, doubtful), _| {
            !doubtful || !(if change.direction == Direction::Wider { widens } else { narrows })
        });
        for (change, rows) in changes {
            self.changes.entry(change).or_default().extend(rows);
        }
        let rules: Vec<&Rule> = sort.rules.iter().flatten().map(|found| found.rule).collect();
        let [old, new] = sort.rules.each_ref().map(|rules| meaning(rules, &sort.example));
        if old != new && !widens && addresses_depend_on_grouping(&rules) && !has_no_other_addresses(sort) {
            self.doubt(format!("the private addresses of {} now come from other rules", sort.label));
        }
        Some(())
    }

    fn try_all(
        &mut self,
        sort: &HostSort<'_>,
        region: &Region<'_, '_>,
        samples: &Samples,
        rules: &[&Rule],
    ) -> Option<BTreeMap<(Change, bool), Vec<Traffic>>> {
        let patterns = rules.iter().map(|rule| 1 + rule.covers.paths.len()).sum();
        let cost = samples.combinations().saturating_mul(patterns);
        self.budget = self.budget.checked_sub(cost)?;
        let cost_of_line = cost / (samples.methods.len() * samples.paths.len());

        let (mut changes, mut known_ways) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for (method, path) in pairs(&samples.methods, &samples.paths) {
            let readings = || Some(smallvec![path.value.clone()?]);
            let ways = match known_ways.entry(wanted(rules.iter().copied(), &method.value, readings)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => {
                    let ways = contents::ways(new.key())?;
                    new.insert(ways)
                }
            };
            self.budget = self.budget.checked_sub(cost_of_line.saturating_mul(ways.len() - 1))?;
            for ((caller, port), encrypted) in pairs(&samples.callers, &samples.ports)
                .flat_map(|pair| samples.encryption.iter().map(move |one| (pair, one)))
            {
                let origin = Origin { host: sort.example.clone(), port: port.value };
                let is_doubtful =
                    sort.is_doubtful || caller.is_doubtful || method.is_doubtful || path.is_doubtful;
                let probe = |findings| Probe {
                    caller: &caller.value,
                    origin: &origin,
                    method: &method.value,
                    path: path.value.as_ref(),
                    encrypted: encrypted.value,
                    findings,
                    addresses: &samples.addresses,
                };
                let mut contents = BTreeMap::<_, BTreeSet<String>>::new();
                for way in ways.iter() {
                    for change in self.changes_for(region, &probe(&way.value)) {
                        let is_doubtful = is_doubtful || way.is_doubtful || change.topic == Topic::Doubt;
                        contents.entry((change, is_doubtful)).or_default().insert(way.label.clone());
                    }
                }
                for (key, mut content) in contents {
                    if ways.iter().all(|way| way.is_doubtful || content.contains(&way.label)) {
                        content.clear();
                    }
                    let labels = [
                        &caller.label,
                        &port.label,
                        &method.label,
                        &path.label,
                        &encrypted.label,
                        &sort.label,
                    ];
                    let [a, b, c, d, e, host] = labels.map(|label| BTreeSet::from([label.clone()]));
                    changes.entry(key).or_default().push([a, b, c, d, e, content, host]);
                }
            }
        }
        Some(changes)
    }

    fn changes_for(&mut self, region: &Region<'_, '_>, probe: &Probe<'_>) -> Vec<Change> {
        let ([old_policy, new_policy], [old_rules, new_rules]) = (self.policies, &region.rules);
        let (old, new) =
            (Outcome::of(old_policy, old_rules, probe), Outcome::of(new_policy, new_rules, probe));
        self.meters.extend(old.meter().zip(new.meter()));
        old.changes_to(&new)
    }

    /// A limit that is split in two lets twice as much through.
    fn compare_meters(&mut self) {
        let mut partners: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (old, new) in &self.meters {
            partners.entry((Direction::Wider, old)).or_default().push(format!("`{new}`"));
            partners.entry((Direction::Narrower, new)).or_default().push(format!("`{old}`"));
        }
        for ((direction, rule), others) in partners.into_iter().filter(|(_, others)| others.len() > 1) {
            let text = match direction {
                Direction::Wider => format!(
                    "what shared the upload limit of `{rule}` now has one each under {}",
                    listed(others)
                ),
                Direction::Narrower => {
                    format!("the upload limits of {} are now one, under `{rule}`", listed(others))
                }
            };
            self.findings.push(Finding { topic: Topic::Terms, direction, text });
        }
    }

    fn doubt(&mut self, text: String) {
        self.findings.push(Finding { topic: Topic::Doubt, direction: Direction::Wider, text });
    }

    fn finish(mut self) -> Vec<Finding> {
        for ((change, is_doubtful), rows) in self.changes {
            let topic = if is_doubtful { Topic::Doubt } else { change.topic };
            self.findings.extend(merged(rows, &[HOST]).iter().map(|row| Finding {
                topic,
                direction: change.direction,
                text: format!("{}{}", change.lead_in, describe(row)),
            }));
        }
        self.findings
    }
}

/// Which limits share a meter shows only across hosts, so those rules are always tried.
fn may_differ([old, new]: &[Vec<Candidate<'_>>; 2], host: &Host) -> bool {
    meaning(old, host) != meaning(new, host)
        || old.iter().any(|found| found.rule.treatment.upload_limit.is_some())
}

/// All that decides how `host`'s rules treat it.
fn meaning<'a>(rules: &[Candidate<'a>], host: &Host) -> BTreeSet<impl Ord + use<'a>> {
    let describe = |&Candidate { rule, .. }: &Candidate<'a>| {
        let (covers, terms) = (&rule.covers, &rule.treatment);
        let listed = matches!(host, Host::Address(address) if rule.admits(host, address.ip()));
        let treatment = (&terms.addresses, listed, terms.inspect, terms.plaintext, terms.upload_limit);
        let grant = terms.grant.as_ref().map(super::outcome::describe_grant);
        (
            rule.effect,
            covers.programs.clone(),
            &covers.ports,
            &covers.methods,
            &covers.paths,
            &covers.conditions,
            grant,
            treatment,
        )
    };
    rules.iter().map(describe).collect()
}

/// Whether the old rules all admit the same addresses, however they group, and no new one admits any other.
fn has_no_other_addresses(sort: &HostSort<'_>) -> bool {
    let [old, new] = sort.rules.each_ref().map(|rules| {
        let allowing = rules.iter().map(|found| found.rule).filter(|rule| !rule.is_deny());
        let ranges =
            allowing.map(|rule| (&rule.treatment.addresses, rule.covers.deliberate_networks().collect()));
        ranges.collect::<BTreeSet<(_, Vec<_>)>>()
    });
    let Some((wide, all_listed)) = old.first().filter(|_| old.len() == 1) else { return false };
    new.iter().all(|(addresses, listed)| {
        addresses.iter().all(|network| wide.iter().any(|outer| outer.contains(network)))
            && listed.iter().all(|network| all_listed.contains(network))
    })
}

/// The readings of one path, and the secrets of one request, must agree on addresses rule by rule. No
/// single sample shows that.
fn addresses_depend_on_grouping(rules: &[&Rule]) -> bool {
    let secrets: BTreeSet<_> = rules
        .iter()
        .filter_map(|rule| rule.treatment.grant.as_ref())
        .map(super::outcome::describe_grant)
        .collect();
    let allowing = || rules.iter().filter(|rule| !rule.is_deny());
    let ranges: BTreeSet<_> = allowing()
        .map(|rule| (&rule.treatment.addresses, rule.covers.deliberate_networks().collect::<Vec<_>>()))
        .collect();
    ranges.len() > 1 && (secrets.len() > 1 || allowing().any(|rule| !rule.covers.paths.is_empty()))
}

fn pairs<'a, A, B>(first: &'a [A], second: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    first.iter().flat_map(move |a| second.iter().map(move |b| (a, b)))
}

fn without_full_columns(mut row: Traffic, samples: &Samples, region: &Region<'_, '_>) -> Traffic {
    fn clear_if_full<T>(column: &mut BTreeSet<String>, samples: &[Sample<T>]) {
        if samples.iter().all(|sample| sample.is_doubtful || column.contains(&sample.label)) {
            column.clear();
        }
    }
    let [programs, ports, methods, paths, encryption, ..] = &mut row;
    clear_if_full(programs, &samples.callers);
    clear_if_full(ports, &samples.ports);
    clear_if_full(methods, &samples.methods);
    if region.is_whole_host() {
        clear_if_full(paths, &samples.paths);
    }
    clear_if_full(encryption, &samples.encryption);
    name_exceptions(programs, &samples.callers, "any program");
    name_exceptions(methods, &samples.methods, "any method");
    row
}

/// The first sample stands for all that no rule names. With it, what is left out is the shorter story.
fn name_exceptions<T>(column: &mut BTreeSet<String>, samples: &[Sample<T>], any: &str) {
    if samples.first().is_some_and(|unnamed| column.contains(&unnamed.label)) {
        let absent = samples.iter().filter(|sample| !sample.is_doubtful && !column.contains(&sample.label));
        *column = BTreeSet::from([format!("{any} but {}", listed(absent.map(|sample| &sample.label)))]);
    }
}

fn describe([programs, ports, methods, paths, encryption, content, hosts]: &Traffic) -> String {
    let programs = if programs.is_empty() { "any program".to_owned() } else { listed(programs) };
    let ports = if ports.is_empty() { "any port".to_owned() } else { format!("port {}", listed(ports)) };
    let request: String = [methods, paths, encryption, content]
        .into_iter()
        .filter(|column| !column.is_empty())
        .map(|column| format!("  {}", listed(column)))
        .collect();
    format!("{programs} -> {}  {ports}{request}", listed(hosts))
}
