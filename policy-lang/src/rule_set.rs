//! A policy's rules, in an order that owes nothing to the file, and indexed by host.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use ipnet::IpNet;

use crate::Host;
use crate::pattern::{HostPattern, parents};
use crate::rule::{Programs, Rule};

/// Process-wide, so that a connection pooled under one policy is never reused under the next.
static NEXT_SCOPE: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Default)]
pub(crate) struct RuleSet {
    rules: Vec<Rule>,
    /// Present unless `unmatched` is "deny". It ranks after all the others, and no lookup by host finds it.
    unmatched: Option<Rule>,
    /// For each rule, a number shared only by those with the same grant and the same private addresses.
    scopes: Vec<u64>,
    by_name: HashMap<Box<str>, Vec<Entry>>,
    by_fixed_suffix: HashMap<Box<str>, Vec<Entry>>,
    by_network: HashMap<IpNet, Vec<Entry>>,
    prefix_lengths: BTreeSet<u8>,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    rank: usize,
    pattern: usize,
}

/// A rule found by one of its host patterns.
#[derive(Clone, Copy)]
pub(crate) struct Candidate<'a> {
    /// Of several rules that fit, the one with the lowest rank is named.
    pub(crate) rank: usize,
    pub(crate) rule: &'a Rule,
    pub(crate) pattern: &'a HostPattern,
}

impl RuleSet {
    pub(crate) fn new(mut rules: Vec<Rule>, unmatched: Option<Rule>) -> Self {
        rules.sort_by_cached_key(precedence);
        let mut set = Self::default();
        let mut scopes = HashMap::new();
        for (rank, rule) in rules.iter().enumerate() {
            let listed: Vec<_> = rule.covers.deliberate_networks().collect();
            let scope = scopes.entry((&rule.treatment.grant, &rule.treatment.addresses, listed));
            set.scopes.push(*scope.or_insert_with(|| NEXT_SCOPE.fetch_add(1, Ordering::Relaxed)));
            for (pattern, host) in rule.covers.hosts.iter().enumerate() {
                set.bucket(host).push(Entry { rank, pattern });
            }
        }
        set.scopes.push(NEXT_SCOPE.fetch_add(1, Ordering::Relaxed));
        Self { rules, unmatched, ..set }
    }

    fn bucket(&mut self, pattern: &HostPattern) -> &mut Vec<Entry> {
        match pattern {
            HostPattern::Name(name) => self.by_name.entry(name.as_str().into()).or_default(),
            HostPattern::Names(names) => self.by_fixed_suffix.entry(names.fixed_suffix().into()).or_default(),
            HostPattern::Network(network) => {
                self.prefix_lengths.insert(network.prefix_len());
                self.by_network.entry(*network).or_default()
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter()
    }

    pub(crate) fn get(&self, rank: usize) -> Option<&Rule> {
        self.rules.get(rank).or(self.unmatched.as_ref().filter(|_| rank == self.rules.len()))
    }

    pub(crate) fn for_unmatched(&self) -> Option<&Rule> {
        self.unmatched.as_ref()
    }

    /// The rule for traffic to `host` that no other covers. Only a rule that names it opens the owner's loopback.
    pub(crate) fn unmatched(&self, host: &Host) -> Option<Candidate<'_>> {
        let rule = self.unmatched.as_ref().filter(|_| !host.is_owner_loopback())?;
        Some(Candidate { rank: self.rules.len(), rule, pattern: rule.covers.hosts.first()? })
    }

    pub(crate) fn scope(&self, rank: usize) -> Option<u64> {
        self.scopes.get(rank).copied()
    }

    /// The rules whose `hosts` cover `host`, once for each pattern that does.
    pub(crate) fn for_host<'a>(&'a self, host: &Host) -> impl Iterator<Item = Candidate<'a>> {
        let found = match host {
            Host::Name(name) => self.look_up(Some(name.as_str()), None, None),
            Host::Address(address) => self.look_up(None, None, Some(address.ip())),
        };
        found.filter(move |candidate| candidate.rule.reaches(candidate.pattern, host))
    }

    /// The rules with a pattern that may be as wide as `pattern` or wider. Of two patterns that overlap,
    /// at least one finds the other.
    pub(crate) fn around<'a>(&'a self, pattern: &HostPattern) -> impl Iterator<Item = Candidate<'a>> {
        match pattern {
            HostPattern::Name(name) => self.look_up(Some(name.as_str()), None, None),
            HostPattern::Names(names) => self.look_up(None, Some(names.fixed_suffix()), None),
            HostPattern::Network(network) => self.look_up(None, None, Some(network.addr())),
        }
    }

    fn look_up<'a, 'n>(
        &'a self,
        name: Option<&'n str>,
        suffix: Option<&'n str>,
        ip: Option<IpAddr>,
    ) -> impl Iterator<Item = Candidate<'a>> {
        let exact = name.and_then(|name| self.by_name.get(name));
        let suffixes = suffix.into_iter().chain(name.or(suffix).into_iter().flat_map(parents));
        let networks = ip.into_iter().flat_map(|ip| {
            self.prefix_lengths.iter().filter_map(move |length| Some(IpNet::new(ip, *length).ok()?.trunc()))
        });
        exact
            .into_iter()
            .chain(suffixes.filter_map(|suffix| self.by_fixed_suffix.get(suffix)))
            .chain(networks.filter_map(|network| self.by_network.get(&network)))
            .flatten()
            .filter_map(|&Entry { rank, pattern }| {
                let rule = self.rules.get(rank)?;
                Some(Candidate { rank, rule, pattern: rule.covers.hosts.get(pattern)? })
            })
    }
}

/// Rules with a secret come first, then the narrower. The name counts last, as it may be a line number.
fn precedence(rule: &Rule) -> impl Ord + use<> {
    let Rule { covers, treatment: terms, .. } = rule;
    let breadth = (
        covers.hosts.iter().map(HostPattern::breadth).max(),
        covers.conditions.is_none(),
        covers.paths.is_empty(),
        covers.methods.is_empty(),
        covers.programs == Programs::Any,
    );
    let secret = terms.grant.as_ref().map(|grant| grant.secret().name().to_owned());
    let treatment = (terms.addresses.clone(), terms.upload_limit, terms.inspect, terms.plaintext);
    (secret.is_none(), breadth, covers.clone(), secret, treatment, rule.name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Policy;

    #[test]
    fn a_lookup_visits_only_the_rules_near_its_host() {
        let rule = |n: u32| {
            format!(
                "{{ programs = '*', hosts = ['h{n}.test', '*.h{n}.test', '10.{}.{}.0/24'] }},\n",
                n / 256,
                n % 256
            )
        };
        let text = format!("allow = [{}]", (0..1000).map(rule).collect::<String>());
        let policy = Policy::parse("p.toml".as_ref(), &text).unwrap();

        for host in ["h7.test", "a.h7.test", "10.0.7.1"] {
            assert_eq!(policy.rules.around(&HostPattern::parse(host).unwrap()).count(), 1, "{host}");
        }
    }
}
