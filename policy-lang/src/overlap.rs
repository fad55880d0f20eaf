//! How the traffic of two rules relates, for the checks that compare rules with each other.

use crate::Selector;
use crate::pattern::{HostPattern, PathPattern};
use crate::rule::{Coverage, Programs};

impl Coverage {
    /// Whether one request could fall under both.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.programs.overlap(&other.programs) && self.overlaps_for_some_program(other)
    }

    pub(crate) fn overlaps_for_some_program(&self, other: &Self) -> bool {
        any_pair(&self.ports, &other.ports, |a, b| a.overlaps(*b))
            && any_pair(&self.methods, &other.methods, String::eq)
            && any_pair(&self.paths, &other.paths, PathPattern::overlaps)
            && any_pair(&self.hosts, &other.hosts, HostPattern::overlaps)
            && !self.conditions.as_ref().zip(other.conditions.as_ref()).is_some_and(|(a, b)| a.exclude(b))
    }

    /// Whether every request under `other` plainly falls under this too.
    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.programs.contain(&other.programs)
            && each_within(&self.ports, &other.ports, |a, b| a.contains(b.first) && a.contains(b.last))
            && self.contains_requests(other)
            && each_within(&self.hosts, &other.hosts, HostPattern::contains)
    }

    /// Like [`Self::contains`], for methods, paths and conditions alone.
    pub(crate) fn contains_requests(&self, other: &Self) -> bool {
        each_within(&self.methods, &other.methods, String::eq)
            && each_within(&self.paths, &other.paths, PathPattern::contains)
            && self
                .conditions
                .as_ref()
                .is_none_or(|ours| other.conditions.as_ref().is_some_and(|it| ours.contain(it)))
    }
}

impl Programs {
    /// With `children`, any program could be the one that is launched.
    pub(crate) fn overlap(&self, other: &Self) -> bool {
        match (self, other) {
            (
                Self::Named { selectors: a, children: false },
                Self::Named { selectors: b, children: false },
            ) => any_pair(a, b, Selector::visibly_overlaps),
            _ => true,
        }
    }

    pub(crate) fn contain(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, _) => true,
            (Self::Named { .. }, Self::Any) => false,
            (
                Self::Named { selectors: a, children: ours },
                Self::Named { selectors: b, children: theirs },
            ) => ours >= theirs && each_within(a, b, Selector::eq),
        }
    }
}

/// An empty list stands for everything.
fn any_pair<T>(a: &[T], b: &[T], overlap: impl Fn(&T, &T) -> bool) -> bool {
    a.is_empty() || b.is_empty() || a.iter().any(|a| b.iter().any(|b| overlap(a, b)))
}

/// An empty list stands for everything.
fn each_within<T>(outer: &[T], inner: &[T], contains: impl Fn(&T, &T) -> bool) -> bool {
    outer.is_empty() || (!inner.is_empty() && inner.iter().all(|b| outer.iter().any(|a| contains(a, b))))
}
