//! The sign of attack that no one record shows: a burst of odd names.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

/// A burst is this many different names, from one cell within [`BURST_MILLISECONDS`].
const BURST_OF_GENERATED: usize = 10;
const BURST_IN_ONE_DOMAIN: usize = 20;
const BURST_MILLISECONDS: i64 = 60_000;
const MAX_RECENT: usize = 64;
const MAX_FLAGGED: usize = 1 << 17;
const GENERATED: &str = "(generated names)";

/// One cell's names of the last minute.
#[derive(Default)]
pub struct RecentNames {
    names: VecDeque<Name>,
    hasher: RandomState,
}

/// Finds the bursts in several logs, and remembers the domains that took part in one.
#[derive(Default)]
pub(crate) struct Bursts {
    recent: HashMap<usize, RecentNames>,
    flagged: HashSet<u64>,
    hasher: RandomState,
}

struct Name {
    millisecond: i64,
    name: u64,
    domain: u64,
    looks_generated: bool,
    is_flagged: bool,
}

impl RecentNames {
    /// Takes the next name, at a time on any one clock, and says whether it belongs to a burst.
    pub fn add(&mut self, millisecond: i64, host: &str) -> bool {
        self.add_and_flag(millisecond, host, |_| ())
    }

    /// `flag` is given the domain of each name that is now found to belong to one.
    fn add_and_flag(&mut self, millisecond: i64, host: &str, mut flag: impl FnMut(u64)) -> bool {
        let (recent, name) = (&mut self.names, self.hasher.hash_one(host));
        while recent.front().is_some_and(|old| millisecond - old.millisecond > BURST_MILLISECONDS) {
            recent.pop_front();
        }
        if let Some(old) = recent.iter().find(|old| old.name == name) {
            return old.is_flagged;
        }
        if host.parse::<IpAddr>().is_ok() {
            return false;
        }
        if recent.len() == MAX_RECENT {
            recent.pop_front();
        }
        let (domain, looks_generated) = (self.hasher.hash_one(domain_of(host)), looks_generated(host));
        recent.push_back(Name { millisecond, name, domain, looks_generated, is_flagged: false });

        let many_generated = recent.iter().filter(|one| one.looks_generated).count() >= BURST_OF_GENERATED;
        let many_in_domain = recent.iter().filter(|one| one.domain == domain).count() >= BURST_IN_ONE_DOMAIN;
        for one in recent.iter_mut().filter(|one| !one.is_flagged) {
            one.is_flagged =
                (many_generated && one.looks_generated) || (many_in_domain && one.domain == domain);
            if one.is_flagged {
                flag(one.domain);
            }
        }
        recent.back().is_some_and(|added| added.is_flagged)
    }
}

impl Bursts {
    /// As [`RecentNames::add`].
    pub(crate) fn add(&mut self, log: usize, millisecond: i64, host: &str) -> bool {
        let Self { recent, flagged, hasher } = self;
        let new = || RecentNames { names: VecDeque::new(), hasher: hasher.clone() };
        recent.entry(log).or_insert_with(new).add_and_flag(millisecond, host, |domain| {
            flagged.extend((flagged.len() < MAX_FLAGGED).then_some(domain));
        })
    }

    /// One name for all the hosts of a burst, if this host is among them.
    pub(crate) fn family(&self, host: &str) -> Option<String> {
        self.flagged.contains(&self.hasher.hash_one(domain_of(host))).then(|| family_of(host))
    }
}

/// What all the hosts of this one's burst are called.
pub(crate) fn family_of(host: &str) -> String {
    match domain_of(host) {
        domain if looks_generated(domain) || domain == GENERATED => GENERATED.to_owned(),
        domain => format!("**.{}", domain.trim_start_matches("**.")),
    }
}

fn domain_of(host: &str) -> &str {
    psl::domain_str(host).unwrap_or(host)
}

/// Whether some label is very long, keeps changing between letters and digits, or cannot be pronounced.
fn looks_generated(host: &str) -> bool {
    host.as_bytes().split(|&byte| byte == b'.').any(|label| {
        let changes = label.array_windows().filter(|[a, b]| a.is_ascii_digit() != b.is_ascii_digit()).count();
        let mut runs = label.split(|byte| b"aeiouy-_".contains(byte));
        label.len() >= 32 || changes >= 5 || (label.len() >= 10 && runs.any(|run| run.len() >= 7))
    })
}
