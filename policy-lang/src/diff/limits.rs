//! Compares each `[[limit]]` with the one that has its count.

use super::{Direction, Finding, Topic};
use crate::text::listed;
use crate::{Limit, Policy};

pub(super) fn compare(old: &Policy, new: &Policy) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (ours, theirs, direction) in [(old, new, Direction::Wider), (new, old, Direction::Narrower)] {
        for limit in ours.limits() {
            let other = theirs.limits().iter().find(|other| other.id == limit.id);
            if other.is_some_and(|other| other.is_as_tight_as(limit)) {
                continue;
            }
            let (name, show) = (&limit.name, |it: &Limit| format!("{it} for {}", listed(&it.covers.hosts)));
            let text = match (other, direction) {
                (None, Direction::Wider) => format!("limit `{name}` and its count are gone: {}", show(limit)),
                (None, Direction::Narrower) => format!("limit `{name}` is new: {}", show(limit)),
                (Some(new), Direction::Wider) => {
                    format!("limit `{name}` goes from {} to {}", show(limit), show(new))
                }
                (Some(old), Direction::Narrower) => {
                    format!("limit `{name}` goes from {} to {}", show(old), show(limit))
                }
            };
            // Other traffic, or other cells, may share the count.
            let is_certain =
                other.is_none_or(|it| it.covers == limit.covers && it.shared_by == limit.shared_by);
            findings.push(Finding {
                topic: if is_certain { Topic::Terms } else { Topic::Doubt },
                direction,
                text,
            });
        }
    }
    findings
}
