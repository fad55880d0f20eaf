//! One `[[allow]]`, `[[ask]]` or `[[deny]]`, and what it covers.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::condition::Conditions;
use crate::pattern::readings::{Reading, Readings};
use crate::pattern::{HostPattern, PathPattern, PortRange};
use crate::source::Location;
use crate::{Caller, Grant, Host, Program, Selector, special_addresses};

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    /// Unique in its policy.
    pub(crate) name: Arc<str>,
    /// Whether the owner wrote the name. Otherwise it is a line number.
    pub(crate) is_named: bool,
    pub(crate) place: Location,
    pub(crate) effect: Effect,
    pub(crate) covers: Coverage,
    pub(crate) treatment: Treatment,
}

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Effect {
    Deny,
    /// Allows, once the owner has approved.
    Ask,
    Allow,
}

/// The traffic that a rule is about. Each list is sorted, so equal coverage compares equal.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Coverage {
    pub(crate) programs: Programs,
    pub(crate) hosts: Vec<HostPattern>,
    pub(crate) ports: Vec<PortRange>,
    /// Empty for any method.
    pub(crate) methods: Vec<String>,
    /// Empty for any path.
    pub(crate) paths: Vec<PathPattern>,
    pub(crate) conditions: Option<Arc<Conditions>>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Programs {
    Named { selectors: Vec<Selector>, children: bool },
    Any,
}

/// How the traffic that a rule allows is treated.
#[derive(Clone, Debug, Default)]
pub(crate) struct Treatment {
    pub(crate) grant: Option<Grant>,
    pub(crate) addresses: Vec<IpNet>,
    /// `None` leaves it to the other rules, and to the default.
    pub(crate) inspect: Option<bool>,
    pub(crate) plaintext: bool,
    pub(crate) upload_limit: Option<u64>,
}

/// How much a cell may send under one rule, over its life.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct UploadLimit {
    /// The name of the rule to count against. Unique in its policy.
    pub rule: Arc<str>,
    /// The limit.
    pub bytes: u64,
}

impl Rule {
    pub(crate) fn upload_limit(&self) -> Option<UploadLimit> {
        self.treatment.upload_limit.map(|bytes| UploadLimit { rule: self.name.clone(), bytes })
    }

    pub(crate) fn is_deny(&self) -> bool {
        self.effect == Effect::Deny
    }

    pub(crate) fn is_ask(&self) -> bool {
        self.effect == Effect::Ask
    }

    /// What `unmatched` stands for: any traffic, with no secret and no private address.
    pub(crate) fn for_unmatched(name: String, place: Location, effect: Effect) -> Option<Self> {
        let covers = Coverage {
            programs: Programs::Any,
            hosts: vec![HostPattern::parse("**").ok()?],
            ports: vec![PortRange::ALL],
            methods: Vec::new(),
            paths: Vec::new(),
            conditions: None,
        };
        Some(Self {
            name: name.into(),
            is_named: false,
            place,
            effect,
            covers,
            treatment: Treatment::default(),
        })
    }

    /// Whether `pattern`, one of this rule's own, takes it to `host`.
    pub(crate) fn reaches(&self, pattern: &HostPattern, host: &Host) -> bool {
        pattern.matches(host)
            && (self.is_deny() || wildcard_opens(pattern, host, self.treatment.grant.is_some()))
    }

    pub(crate) fn applies_to(&self, caller: &Caller) -> bool {
        match (&self.covers.programs, caller) {
            (_, Caller::Unmarked) | (Programs::Named { .. }, Caller::Unknown) => false,
            (Programs::Any, _) => true,
            (programs, Caller::Known(program)) => {
                programs.include(program) && (self.is_deny() || program.tainted.is_none())
            }
        }
    }

    /// A tainted program gains nothing from a rule that names it, and must not slip its question either.
    pub(crate) fn asks_about_tainted(&self, caller: &Caller) -> bool {
        self.is_ask()
            && !self.applies_to(caller)
            && matches!(caller, Caller::Known(program) if self.covers.programs.include(program))
    }

    /// Whether the rule can be enforced only by reading the HTTP inside a connection.
    pub(crate) fn needs_inspection(&self) -> bool {
        let Treatment { grant, inspect, upload_limit, .. } = &self.treatment;
        self.covers.filters_requests() || grant.is_some() || *inspect == Some(true) || upload_limit.is_some()
    }

    pub(crate) fn covers_method(&self, method: &str) -> bool {
        // Some servers take `delete` for `DELETE`, and others for a method of its own.
        let matches =
            |listed: &String| listed == method || (self.is_deny() && listed.eq_ignore_ascii_case(method));
        self.covers.methods.is_empty() || self.covers.methods.iter().any(matches)
    }

    /// Whether it denies its hosts on `port` whatever the program and the request.
    pub(crate) fn closes_hosts_to_all(&self, port: u16) -> bool {
        self.is_deny()
            && self.covers.programs == Programs::Any
            && self.covers.port(port)
            && !self.covers.filters_requests()
    }

    /// Whether the rule lets `host` lead to `ip`, which is not globally reachable.
    pub(crate) fn admits(&self, host: &Host, ip: IpAddr) -> bool {
        self.treatment.addresses.iter().any(|network| network.contains(&ip))
            || (host.is_owner_loopback() && ip.is_loopback())
            || (*host == Host::from(ip)
                && self.covers.deliberate_networks().any(|listed| listed.contains(&ip)))
    }
}

/// A wildcard never opens the owner's loopback, nor sends a secret to a name that has another owner.
pub(crate) fn wildcard_opens(pattern: &HostPattern, host: &Host, has_secret: bool) -> bool {
    let (HostPattern::Names(names), Host::Name(name)) = (pattern, host) else { return true };
    let strays = has_secret && names.leaves_its_owner(name.as_str());
    !strays && !host.is_owner_loopback()
}

impl Coverage {
    pub(crate) fn filters_requests(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty() || self.conditions.is_some()
    }

    /// Whether an origin could read a request's method and path as ones that are covered.
    pub(crate) fn could_cover<'p>(&self, method: &str, readings: impl Fn() -> Option<Readings<'p>>) -> bool {
        let could_be_read_so = |all: Readings<'_>| {
            let mut patterns = self.paths.iter();
            patterns.any(|pattern| all.iter().any(|one| pattern.matches(one) || pattern.matches_loosely(one)))
        };
        (self.methods.is_empty() || self.methods.iter().any(|listed| listed.eq_ignore_ascii_case(method)))
            && (self.paths.is_empty() || readings().is_none_or(could_be_read_so))
    }

    pub(crate) fn port(&self, port: u16) -> bool {
        self.ports.iter().any(|range| range.contains(port))
    }

    pub(crate) fn path(&self, reading: &Reading<'_>) -> bool {
        self.paths.is_empty() || self.paths.iter().any(|pattern| pattern.matches(reading))
    }

    /// The networks in `hosts` that the owner can only have listed in order to reach private addresses.
    pub(crate) fn deliberate_networks(&self) -> impl Iterator<Item = IpNet> {
        self.hosts.iter().filter_map(|pattern| match pattern {
            HostPattern::Network(network) if special_addresses::is_deliberate(network) => Some(*network),
            _ => None,
        })
    }
}

impl Programs {
    pub(crate) fn include(&self, program: &Program) -> bool {
        let Self::Named { selectors, children } = self else { return true };
        let any_named = |known: &[Selector]| known.iter().any(|one| selectors.binary_search(one).is_ok());
        any_named(&program.matched) || (*children && any_named(&program.descends))
    }
}
