//! All that a policy decides about one request, and how two such answers differ.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use bytesize::ByteSize;
use smallvec::smallvec;

use super::samples::Sample;
use super::{Direction, Topic};
use crate::decide::{allows_some, applicable, ask, conditions, login};
use crate::pattern::readings::Reading;
use crate::rule_set::Candidate;
use crate::{Caller, Findings, Grant, Host, Inspection, Origin, Policy, Request, Terms, UploadLimit};

pub(super) struct Probe<'a> {
    pub(super) caller: &'a Caller,
    pub(super) origin: &'a Origin,
    pub(super) method: &'a str,
    pub(super) path: Option<&'a Reading<'a>>,
    pub(super) encrypted: bool,
    pub(super) findings: &'a Findings,
    pub(super) addresses: &'a [Sample<IpAddr>],
}

#[derive(Default)]
pub(super) struct Outcome {
    connects: bool,
    allowed: bool,
    /// Only once the owner has approved.
    is_held: bool,
    inspection: Inspection,
    /// It is a login that is made without TLS.
    lacks_tls: bool,
    secrets: BTreeSet<String>,
    /// The private ranges that the name may resolve into.
    addresses: BTreeSet<String>,
    /// The host is an address, and may be dialled even if it is private.
    is_listed: bool,
    /// The host is an address that no name may lead to.
    is_closed: bool,
    limit: Option<UploadLimit>,
}

#[derive(Clone, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Change {
    pub(super) topic: Topic,
    pub(super) direction: Direction,
    /// What is said before the traffic that it concerns.
    pub(super) lead_in: String,
}

impl Outcome {
    /// `rules` are those that `policy` has for the host.
    pub(super) fn of(policy: &Policy, rules: &[Candidate<'_>], probe: &Probe<'_>) -> Self {
        let &Probe { caller, origin, method, path, encrypted, findings, addresses } = probe;
        let bare_address = match &origin.host {
            Host::Address(address) => Some(address.ip()),
            Host::Name(_) => None,
        };
        let is_closed =
            bare_address.is_some() && rules.iter().any(|found| found.rule.closes_hosts_to_all(origin.port));
        let Ok(mut rules) = applicable(rules.iter().copied(), caller, origin.port) else {
            return Self { is_closed, ..Self::default() };
        };
        let unmatched = policy.rules.unmatched(&origin.host);
        if !allows_some(&rules) {
            let Some(unmatched) = unmatched else { return Self { is_closed, ..Self::default() } };
            rules.push(unmatched);
        }
        let inspection = Inspection::under(&rules);
        let (request, readings) =
            (Request { method, path: "", encrypted }, || Some(smallvec![path?.clone()]));
        let is_login = matches!(inspection, Inspection::Login(_));
        rules.retain(|found| !is_login || !conditions::is_about_http(found.rule));
        let has_fallback = policy.rules.for_unmatched().is_some();
        if conditions::keep_for_request(&mut rules, has_fallback, method, readings, Some(findings)).is_err() {
            return Self { connects: true, ..Self::default() };
        }
        let is_held = ask::about_request(&rules, method, readings).is_some();
        let decided = if is_login {
            let terms = login::has_login(&rules).then(|| Terms::new(&policy.rules, origin, &rules));
            let Some(Ok(terms)) = terms else { return Self { connects: true, ..Self::default() } };
            Ok(terms)
        } else {
            policy.decide_request(rules, origin, &request, readings)
        };
        let terms = match decided {
            Ok(terms) => terms,
            Err(cause) => {
                let unmatched = unmatched.filter(|_| cause.is_for_want_of_a_rule());
                let is_held = unmatched.is_some_and(|found| is_held || found.rule.is_ask());
                return Self { connects: true, allowed: unmatched.is_some(), is_held, ..Self::default() };
            }
        };
        let admits = |ip| terms.rule_not_admitting(ip).is_none();
        Self {
            connects: true,
            allowed: true,
            is_held,
            inspection,
            lacks_tls: is_login && terms.is_plaintext(),
            secrets: terms.grants().iter().map(describe_grant).collect(),
            addresses: addresses
                .iter()
                .filter(|one| admits(one.value))
                .map(|one| one.label.clone())
                .collect(),
            is_listed: bare_address.is_some_and(admits),
            is_closed,
            limit: terms.upload_limit().cloned(),
        }
    }

    pub(super) fn meter(&self) -> Option<Arc<str>> {
        self.limit.as_ref().map(|limit| limit.rule.clone())
    }

    pub(super) fn changes_to(&self, new: &Self) -> Vec<Change> {
        let mut changes = new.gains_over(self, Direction::Wider);
        changes.extend(self.gains_over(new, Direction::Narrower));
        changes
    }

    /// What this outcome lets happen and `other` does not, worded for a change in `direction`.
    fn gains_over(&self, other: &Self, direction: Direction) -> Vec<Change> {
        let now = if direction == Direction::Wider { "now" } else { "no longer" };
        let mut gains = Vec::new();
        if self.allowed && !other.allowed {
            let lead_in = if self.is_held { "with the owner's approval: " } else { "" };
            gains.push((Topic::Reach, lead_in.to_owned()));
        } else if self.allowed && !self.is_held && other.is_held {
            gains.push((Topic::Reach, "without asking: ".to_owned()));
        } else if self.connects && !other.connects {
            gains.push((Topic::Doubt, format!("a connection is {now} accepted for ")));
        }
        for secret in self.secrets.difference(&other.secrets) {
            gains.push((Topic::Secrets, format!("{secret} {now} goes with: ")));
        }
        for range in self.addresses.difference(&other.addresses) {
            gains.push((Topic::Terms, format!("{range} can {now} be reached by: ")));
        }
        if other.is_closed && !self.is_closed {
            gains.push((Topic::Terms, format!("an allowed name can {now} lead to: ")));
        }
        if self.allowed && other.allowed {
            gains.extend(
                self.looser_terms(other, direction).into_iter().map(|lead_in| (Topic::Terms, lead_in)),
            );
        }
        gains.into_iter().map(|(topic, lead_in)| Change { topic, direction, lead_in }).collect()
    }

    fn looser_terms(&self, other: &Self, direction: Direction) -> Vec<String> {
        let is_wider = direction == Direction::Wider;
        let now = if is_wider { "now" } else { "no longer" };
        let mut terms = Vec::new();
        let unread = match (self.inspection, other.inspection) {
            (Inspection::Off, Inspection::Required | Inspection::Login(_)) => Some("TLS and other protocols"),
            (Inspection::Off, Inspection::Https) => Some("HTTPS requests"),
            (Inspection::Https, Inspection::Required | Inspection::Login(_)) => {
                Some("protocols other than HTTP")
            }
            _ => None,
        };
        terms.extend(unread.map(|what| format!("{what} {now} pass unread for: ")));
        if matches!(other.inspection, Inspection::Login(_))
            && !matches!(self.inspection, Inspection::Login(_))
        {
            terms.push(format!("HTTP {now} passes for: "));
        }
        if self.lacks_tls && !other.lacks_tls {
            terms.push(format!("the login is {now} made without TLS for: "));
        }
        if self.is_listed && !other.is_listed {
            terms.push(format!("private addresses are {now} included in: "));
        }
        let [loose, tight] = [self, other].map(|one| one.limit.as_ref().map(|limit| limit.bytes));
        if tight.is_some_and(|tight| loose.is_none_or(|loose| loose > tight)) {
            let show =
                |bytes: Option<u64>| bytes.map_or("none".to_owned(), |bytes| ByteSize(bytes).to_string());
            let (from, to) = if is_wider { (tight, loose) } else { (loose, tight) };
            terms.push(format!("the upload limit goes from {} to {} for: ", show(from), show(to)));
        }
        terms
    }
}

pub(super) fn describe_grant(grant: &Grant) -> String {
    format!("`{}` (as {})", grant.secret().name(), grant.inject())
}
