//! What makes a rule the same rule in another version of its policy.

use serde::{Deserialize, Serialize};

use crate::pattern::{HostPattern, PortRange};
use crate::rule::{Coverage, Programs, Rule};
use crate::{Policy, UploadLimit};

/// A rule's identity: the name that the owner gave it, and the traffic that it covers. Comments, order, files
/// and the rule's other keys play no part. It is stored, so its fields keep their names and their spelling.
#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct RuleId {
    name: Option<String>,
    covers: Covers,
}

#[derive(Clone, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub(crate) struct Covers {
    programs: Vec<String>,
    children: bool,
    hosts: Vec<String>,
    ports: Vec<String>,
    methods: Vec<String>,
    paths: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    conditions: Option<String>,
}

impl Covers {
    pub(crate) fn of(covers: &Coverage) -> Self {
        fn sorted(items: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
            let mut texts: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
            texts.sort();
            texts
        }
        let (programs, children) = match &covers.programs {
            Programs::Any => (sorted(["*"]), false),
            Programs::Named { selectors, children } => {
                (sorted(selectors.iter().map(|selector| selector.as_written())), *children)
            }
        };
        Self {
            programs,
            children,
            hosts: sorted(&covers.hosts),
            ports: sorted(&covers.ports),
            methods: sorted(&covers.methods),
            paths: sorted(&covers.paths),
            conditions: covers.conditions.as_ref().map(ToString::to_string),
        }
    }
}

impl RuleId {
    fn of(rule: &Rule) -> Self {
        Self { name: rule.is_named.then(|| rule.name.to_string()), covers: Covers::of(&rule.covers) }
    }

    /// Whether the two cover the same traffic, whatever they are called.
    pub fn covers_same_as(&self, other: &Self) -> bool {
        self.covers == other.covers
    }

    /// Whether the owner gave the two one name, whatever they cover.
    pub fn is_namesake_of(&self, other: &Self) -> bool {
        self.name.is_some() && self.name == other.name
    }

    /// Whether the two share a host and a port, so that one may be an edit of the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        fn any_pair<T, E>(
            [a, b]: [&[String]; 2],
            parse: impl Fn(&str) -> Result<T, E>,
            overlap: impl Fn(&T, &T) -> bool,
        ) -> bool {
            let [a, b] = [a, b].map(|texts| texts.iter().flat_map(|text| parse(text)).collect::<Vec<_>>());
            a.iter().any(|a| b.iter().any(|b| overlap(a, b)))
        }
        let (ours, theirs) = (&self.covers, &other.covers);
        any_pair([&ours.ports, &theirs.ports], PortRange::parse, |a, b| a.overlaps(*b))
            && any_pair([&ours.hosts, &theirs.hosts], HostPattern::parse, HostPattern::overlaps)
    }
}

impl Policy {
    /// Each `upload_limit`, with the identity of its rule.
    pub fn upload_limits(&self) -> impl Iterator<Item = (UploadLimit, RuleId)> {
        self.rules.iter().filter_map(|rule| Some((rule.upload_limit()?, RuleId::of(rule))))
    }
}
