//! A policy's rules, in an order that owes nothing to the file, and indexed by host and path.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicU64, Ordering};

use ipnet::IpNet;
use smallvec::SmallVec;

use crate::Host;
use crate::path_index::PathIndex;
use crate::pattern::readings::readings;
use crate::pattern::{HostPattern, PathPattern, parents};
use crate::rule::{Programs, Rule};

/// Process-wide, so that a connection pooled under one policy is never reused under the next.
static NEXT_SCOPE: AtomicU64 = AtomicU64::new(0);

/// Up to this many rules for a host, it is quicker to try them all.
const MAX_SCANNED: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct RuleSet {
    rules: Vec<Rule>,
    /// Present unless `unmatched` is "deny". It ranks after all the others, and no lookup by host finds it.
    unmatched: Option<Rule>,
    /// For each rule, a number shared only by those with the same grant and the same private addresses.
    scopes: Vec<u64>,
    by_name: HashMap<Box<str>, Bucket>,
    by_fixed_suffix: HashMap<Box<str>, Bucket>,
    by_network: HashMap<IpNet, Bucket>,
    prefix_lengths: BTreeSet<u8>,
}

#[derive(Debug, Default)]
struct Bucket {
    all: Vec<Entry>,
    index: Option<Box<PathIndex<Entry>>>,
}

/// Which of a host's rules a lookup must find. It may find others too.
#[derive(Clone, Copy)]
pub(crate) enum Needed<'a> {
    All,
    /// Enough to tell whether a connection is allowed, and how it is read.
    ForConnection,
    /// Those, and each that could cover this path.
    ForPath(&'a str),
    /// Each whose paths could overlap these.
    Beside(&'a [PathPattern]),
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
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
                set.bucket(host).all.push(Entry { rank, pattern });
            }
        }
        set.scopes.push(NEXT_SCOPE.fetch_add(1, Ordering::Relaxed));
        let buckets = set
            .by_name
            .values_mut()
            .chain(set.by_fixed_suffix.values_mut())
            .chain(set.by_network.values_mut());
        for bucket in buckets.filter(|bucket| bucket.all.len() > MAX_SCANNED) {
            let found = bucket.all.iter().filter_map(|entry| Some((*entry, entry.among(&rules)?)));
            bucket.index =
                Some(Box::new(PathIndex::new(found.map(|(entry, it)| (entry, it.rule, it.pattern)))));
        }
        Self { rules, unmatched, ..set }
    }

    fn bucket(&mut self, pattern: &HostPattern) -> &mut Bucket {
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
        self.at_host(host, Needed::All)
    }

    /// The same, less some that are not `needed`.
    pub(crate) fn at_host<'a>(
        &'a self,
        host: &Host,
        needed: Needed<'_>,
    ) -> impl Iterator<Item = Candidate<'a>> {
        let buckets = match host {
            Host::Name(name) => self.look_up(Some(name.as_str()), None, None),
            Host::Address(address) => self.look_up(None, None, Some(address.ip())),
        };
        let found =
            buckets.flat_map(move |bucket| bucket.entries(needed)).filter_map(|it| it.among(&self.rules));
        found.filter(move |candidate| candidate.rule.reaches(candidate.pattern, host))
    }

    /// The rules with a pattern that may be as wide as `pattern` or wider. Of two patterns that overlap,
    /// at least one finds the other.
    pub(crate) fn around<'a>(
        &'a self,
        pattern: &HostPattern,
        needed: Needed<'_>,
    ) -> impl Iterator<Item = Candidate<'a>> {
        let buckets = match pattern {
            HostPattern::Name(name) => self.look_up(Some(name.as_str()), None, None),
            HostPattern::Names(names) => self.look_up(None, Some(names.fixed_suffix()), None),
            HostPattern::Network(network) => self.look_up(None, None, Some(network.addr())),
        };
        buckets.flat_map(move |bucket| bucket.entries(needed)).filter_map(|entry| entry.among(&self.rules))
    }

    /// The rules that could share traffic with `rule`, and whose hosts may be as wide as its own.
    pub(crate) fn beside<'a>(&'a self, rule: &'a Rule) -> impl Iterator<Item = &'a Rule> {
        let found =
            rule.covers.hosts.iter().flat_map(|host| self.around(host, Needed::Beside(&rule.covers.paths)));
        found.map(|found| found.rule)
    }

    fn look_up<'a, 'n>(
        &'a self,
        name: Option<&'n str>,
        suffix: Option<&'n str>,
        ip: Option<IpAddr>,
    ) -> impl Iterator<Item = &'a Bucket> {
        let exact = name.and_then(|name| self.by_name.get(name));
        let suffixes = suffix.into_iter().chain(name.or(suffix).into_iter().flat_map(parents));
        let networks = ip.into_iter().flat_map(|ip| {
            self.prefix_lengths.iter().filter_map(move |length| Some(IpNet::new(ip, *length).ok()?.trunc()))
        });
        exact
            .into_iter()
            .chain(suffixes.filter_map(|suffix| self.by_fixed_suffix.get(suffix)))
            .chain(networks.filter_map(|network| self.by_network.get(&network)))
    }
}

impl Bucket {
    /// In order of rank.
    fn entries<'a>(&'a self, needed: Needed<'_>) -> impl Iterator<Item = Entry> + use<'a> {
        let few = self.index.as_deref().and_then(|index| narrowed(index, needed));
        let all = if few.is_none() { &*self.all } else { &[] };
        all.iter().copied().chain(few.into_iter().flatten())
    }
}

/// `None` if any rule could be needed.
fn narrowed(index: &PathIndex<Entry>, needed: Needed<'_>) -> Option<SmallVec<[Entry; MAX_SCANNED]>> {
    let mut found: SmallVec<_> = index.always().collect();
    match needed {
        Needed::All | Needed::Beside([]) => return None,
        Needed::ForConnection => {}
        Needed::ForPath(path) => {
            for reading in readings(path)? {
                found.extend(
                    index.above(&reading.bytes.to_ascii_lowercase()).flat_map(|(_, rules)| rules).copied(),
                );
            }
        }
        Needed::Beside(paths) => {
            for stem in paths.iter().map(PathPattern::stem) {
                found.extend(
                    index
                        .above(stem.as_bytes())
                        .chain(index.below(&stem))
                        .flat_map(|(_, rules)| rules)
                        .copied(),
                );
            }
        }
    }
    found.sort_unstable();
    found.dedup();
    Some(found)
}

impl Entry {
    fn among(self, rules: &[Rule]) -> Option<Candidate<'_>> {
        let rule = rules.get(self.rank)?;
        Some(Candidate { rank: self.rank, rule, pattern: rule.covers.hosts.get(self.pattern)? })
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
            assert_eq!(
                policy.rules.around(&HostPattern::parse(host).unwrap(), Needed::All).count(),
                1,
                "{host}"
            );
        }
    }

    #[test]
    fn a_request_visits_only_the_rules_near_its_path() {
        let rule = |n| format!("{{ programs = '*', hosts = 'a.test', paths = '/v1/{n:03}/**' }},\n");
        let text = format!("allow = [{}]", (0..1000).map(rule).collect::<String>());
        let policy = Policy::parse("p.toml".as_ref(), &text).unwrap();

        assert_eq!(policy.rules.at_host(&"a.test".parse().unwrap(), Needed::ForPath("/v1/500/x")).count(), 2);
    }
}
