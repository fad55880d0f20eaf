//! `log summary`: what was refused, which secret went where, and what is new.

mod group;
mod tally;
mod text;

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::sync::Arc;

use cellgate_policy_lang::{Reason, Sign};
use serde::Serialize;

pub(crate) use self::group::{Class, Group, Groups, OTHERS};
use self::tally::{Counts, Tally};
use crate::bursts::family_of;
use crate::review::{Moment, Records, ReviewError};
use crate::text::{grouped, inert_json};

/// Displays as tables of the leading rows, or with `{:#}` of all.
#[derive(Debug, Serialize)]
pub struct Summary {
    #[serde(flatten)]
    counts: Counts,
    pub(crate) damaged_lines: u64,
    /// A sentence for each place where a log lacks records, which the counts therefore lack too.
    pub(crate) missing: Vec<String>,
    /// Whether there were too many groups to keep every name.
    pub(crate) merged: bool,
    cells: BTreeMap<Arc<str>, Counts>,
    /// Denials.
    pub(crate) groups: Vec<Group>,
    /// Responses in which a secret was masked.
    pub(crate) echoes: Vec<Group>,
    /// Other signs of attack in which nothing was denied.
    pub(crate) signs: Vec<Group>,
    /// What `[cell] exec` kept from starting.
    pub(crate) refused_programs: Vec<Group>,
    pub(crate) failures: Vec<Group>,
    /// What was allowed.
    pub(crate) routes: Vec<Group>,
    pub(crate) secrets: Vec<SecretUse>,
    pub(crate) hosts: Vec<HostTraffic>,
    #[serde(skip)]
    is_compared: bool,
}

#[derive(Debug, Serialize)]
pub(crate) struct SecretUse {
    secret: String,
    host: String,
    program: String,
    uses: u64,
    failed: u64,
    first: Moment,
    last: Moment,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct HostTraffic {
    host: String,
    count: u64,
    bytes_out: u64,
    bytes_in: u64,
}

/// A group as people are shown it: the hosts of a burst share one.
pub(crate) struct Finding {
    pub(crate) group: Group,
    /// How many groups it stands for.
    pub(crate) names: u64,
}

impl Finding {
    /// Also gives the index of each group's finding.
    pub(crate) fn of(groups: impl Iterator<Item = Group>) -> (Vec<Self>, Vec<usize>) {
        let (mut findings, mut places, mut bursts) = (Vec::<Self>::new(), Vec::new(), BTreeMap::new());
        for group in groups {
            if !matches!(group.sign, Some(Sign::OddNames | Sign::OddLookups)) {
                places.push(findings.len());
                findings.push(Self { group, names: 1 });
                continue;
            }
            let host = family_of(&group.host);
            let place =
                *bursts.entry((group.who().to_owned(), host.clone(), group.reason)).or_insert_with(|| {
                    let detail = format!("One of the names was {}.", group.host);
                    findings
                        .push(Self { group: Group { host, count: 0, detail, ..group.clone() }, names: 0 });
                    findings.len() - 1
                });
            if let Some(burst) = findings.get_mut(place) {
                burst.group.absorb(&group);
                burst.names += 1;
            }
            places.push(place);
        }
        (findings, places)
    }

    /// What became of these attempts, in a few words.
    pub(crate) fn why(&self) -> String {
        let Group { class, sign, reason, secret, rule, .. } = &self.group;
        match (reason, sign) {
            (Some(reason), Some(Sign::OddNames)) => {
                format!("{reason}: a burst of odd names ({})", grouped(self.names))
            }
            (Some(Reason::PrivateAddress), _) => Reason::PrivateAddress.to_string(),
            (Some(reason), Some(Sign::PrivateAddress)) => format!("{reason}: a private address"),
            (Some(reason), _) => reason.to_string(),
            (None, Some(sign)) if *sign != Sign::ScrubbedEcho => sign.to_string(),
            (None, Some(_)) if secret.is_empty() => "a secret was scrubbed from the response".to_owned(),
            (None, Some(_)) => format!("secret {secret} scrubbed from the response"),
            (None, None) if *class != Class::Allowed => "not in [cell] exec".to_owned(),
            (None, None) if secret.is_empty() => format!("allowed by {rule}"),
            (None, None) => format!("allowed by {rule}, with secret {secret}"),
        }
    }
}

impl Summary {
    /// Reads `records` to their end, in memory that does not grow with them.
    pub fn of(records: &mut Records) -> Result<Self, ReviewError> {
        let mut tally = Tally::default();
        records.for_each(|seen| {
            tally.add(seen);
            Ok(())
        })?;
        Ok(tally.finish(records))
    }

    /// Marks each group that `earlier` does not have as new.
    pub fn compare_with(&mut self, earlier: &Self) {
        let is_new = earlier.lacks();
        let Self { groups, echoes, signs, refused_programs, failures, routes, .. } = self;
        for group in [groups, echoes, signs, refused_programs, failures, routes].into_iter().flatten() {
            group.is_new = Some(is_new(group));
        }
        self.is_compared = true;
    }

    /// Tells whether a group is none of its own.
    pub(crate) fn lacks(&self) -> impl Fn(&Group) -> bool {
        let known: HashSet<_> = self.all().map(|group| (group.identity(), group.traffic.is_some())).collect();
        move |group| !known.contains(&(group.identity(), group.traffic.is_some()))
    }

    /// Writes one line of JSON that is safe to print.
    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&inert_json(&serde_json::to_vec(self)?))?;
        out.write_all(b"\n")
    }

    fn all(&self) -> impl Iterator<Item = &Group> {
        [&self.groups, &self.echoes, &self.signs, &self.refused_programs, &self.failures, &self.routes]
            .into_iter()
            .flatten()
    }

    /// Every group, the gravest first.
    fn findings(&self) -> Vec<Finding> {
        let mut findings = Finding::of(self.all().cloned()).0;
        findings.sort_by_key(|finding| rank(&finding.group));
        findings
    }
}

fn rank(group: &Group) -> impl Ord + use<> {
    (group.class, group.sign, Reverse(group.count), group.first)
}

fn secret_uses(routes: &[Group]) -> Vec<SecretUse> {
    let mut uses = BTreeMap::new();
    for route in routes {
        for secret in route.secret.split(',').filter(|name| !name.is_empty()) {
            let one = uses.entry((secret, &route.host, route.who())).or_insert_with(|| SecretUse {
                secret: secret.to_owned(),
                host: route.host.clone(),
                program: route.who().to_owned(),
                uses: 0,
                failed: 0,
                first: route.first,
                last: route.last,
            });
            one.uses += route.count;
            one.failed += route.traffic.unwrap_or_default().failed;
            (one.first, one.last) = (one.first.min(route.first), one.last.max(route.last));
        }
    }
    uses.into_values().collect()
}

fn host_traffic(routes: &[Group]) -> Vec<HostTraffic> {
    let mut hosts = BTreeMap::new();
    for route in routes.iter().filter(|route| !route.host.is_empty()) {
        let new = || HostTraffic { host: route.host.clone(), ..HostTraffic::default() };
        let (host, traffic) =
            (hosts.entry(&route.host).or_insert_with(new), route.traffic.unwrap_or_default());
        host.count += route.count;
        host.bytes_out = host.bytes_out.saturating_add(traffic.bytes_out);
        host.bytes_in = host.bytes_in.saturating_add(traffic.bytes_in);
    }
    let mut hosts: Vec<_> = hosts.into_values().collect();
    hosts.sort_by_key(|host| Reverse((host.bytes_out, host.count)));
    hosts
}
