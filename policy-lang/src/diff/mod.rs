//! Compares what two policies mean.
//!
//! Patterns cut each part of a request (host, port, program, method, path) into a few sorts, within which
//! no rule can tell one value from another. `hosts`, `samples` and `contents` find a value of each sort, and `traffic`
//! puts every combination to both evaluators.

mod contents;
mod hosts;
mod limits;
mod outcome;
mod reactions;
mod regions;
mod samples;
mod settings;
mod traffic;

use std::collections::BTreeSet;
use std::fmt;

use crate::{Policy, printable};

/// How one policy differs from another. Displays each difference under a heading.
#[derive(Debug, Default)]
pub struct Diff(BTreeSet<Finding>);

#[derive(Debug, Eq, Ord, PartialEq, PartialOrd)]
struct Finding {
    topic: Topic,
    direction: Direction,
    text: String,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Topic {
    Reach,
    Secrets,
    Terms,
    Reactions,
    Settings,
    /// A difference that may never arise, or a comparison that was too costly to finish.
    Doubt,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
enum Direction {
    Wider,
    Narrower,
}

impl Diff {
    /// What changes when `new` replaces `old`. Rule names, order, comments and tests play no part.
    pub fn between(old: &Policy, new: &Policy) -> Self {
        let mut findings: BTreeSet<_> =
            [traffic::compare, limits::compare, reactions::compare, settings::compare]
                .iter()
                .flat_map(|it| it(old, new))
                .collect();
        // A doubtful narrowing is worth a line only when the alternative is to call the two the same.
        let is_faint =
            |finding: &Finding| (finding.topic, finding.direction) == (Topic::Doubt, Direction::Narrower);
        if !findings.iter().all(is_faint) {
            findings.retain(|finding| !is_faint(finding));
        }
        Self(findings)
    }

    /// Adds the differences that `other` has.
    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Whether the two certainly mean the same.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Only what the new policy gives a cell, or may give it, if there is any.
    pub(crate) fn widening(mut self) -> Option<String> {
        self.0.retain(|finding| finding.direction == Direction::Wider);
        self.may_widen().then(|| self.to_string().trim_end().to_owned())
    }

    /// Whether the new policy gives a cell anything that the old one did not, or may do so.
    pub fn may_widen(&self) -> bool {
        self.0.iter().any(|finding| finding.direction == Direction::Wider)
    }
}

impl Finding {
    fn heading(&self) -> &'static str {
        match (self.topic, self.direction) {
            (Topic::Reach, Direction::Wider) => "Newly reachable",
            (Topic::Reach, Direction::Narrower) => "No longer reachable",
            (Topic::Secrets, _) => "Secrets",
            (Topic::Terms, _) => "Private addresses, inspection and limits",
            (Topic::Reactions, _) => "Signs of attack",
            (Topic::Settings, _) => "Settings",
            (Topic::Doubt, _) => "Cannot tell",
        }
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut heading = None;
        for finding in &self.0 {
            if heading.replace(finding.heading()) != Some(finding.heading()) {
                writeln!(f, "{}:", finding.heading())?;
            }
            let mark = match (finding.topic, finding.direction) {
                (Topic::Doubt, Direction::Wider) => "? may widen:",
                (Topic::Doubt, Direction::Narrower) => "? may narrow:",
                (_, Direction::Wider) => "+",
                (_, Direction::Narrower) => "-",
            };
            writeln!(f, "  {mark} {}", printable(&finding.text))?;
        }
        Ok(())
    }
}
