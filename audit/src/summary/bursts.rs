//! The sign of attack that no one record shows: a burst of odd names.

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;

use crate::review::Moment;

/// A burst is this many different names, refused in one cell within [`BURST_MILLISECONDS`].
const BURST_OF_GENERATED: usize = 10;
const BURST_IN_ONE_DOMAIN: usize = 20;
const BURST_MILLISECONDS: i64 = 60_000;
const MAX_RECENT: usize = 64;
const MAX_FLAGGED: usize = 1 << 17;

/// Finds bursts of refused names, and remembers the domains that took part in one.
#[derive(Default)]
pub(super) struct Bursts {
    recent: HashMap<usize, VecDeque<Name>>,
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

impl Bursts {
    pub(super) fn add(&mut self, log: usize, time: Moment, host: &str) {
        let (millisecond, name) = (time.millisecond(), self.hasher.hash_one(host));
        let recent = self.recent.entry(log).or_default();
        while recent.front().is_some_and(|old| millisecond - old.millisecond > BURST_MILLISECONDS) {
            recent.pop_front();
        }
        if recent.iter().any(|old| old.name == name) || host.parse::<IpAddr>().is_ok() {
            return;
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
            if one.is_flagged && self.flagged.len() < MAX_FLAGGED {
                self.flagged.insert(one.domain);
            }
        }
    }

    /// One name for all the hosts of a burst, if this host is among them.
    pub(super) fn family(&self, host: &str) -> Option<String> {
        let domain = domain_of(host);
        let is_flagged = self.flagged.contains(&self.hasher.hash_one(domain));
        is_flagged
            .then(|| if looks_generated(domain) { GENERATED.to_owned() } else { format!("**.{domain}") })
    }
}

const GENERATED: &str = "(generated names)";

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
