//! Compares what `[[on]]` does. A cell gains from each reaction that goes.

use super::{Direction, Finding, Topic};
use crate::Policy;

pub(super) fn compare(old: &Policy, new: &Policy) -> Vec<Finding> {
    let sides = [(old, new, Direction::Wider, "no longer"), (new, old, Direction::Narrower, "now")];
    let findings = sides.into_iter().flat_map(|(ours, theirs, direction, when)| {
        ours.reactions.0.difference(&theirs.reactions.0).map(move |(sign, reaction)| Finding {
            topic: Topic::Reactions,
            direction,
            text: format!("{sign} {when} leads to `{}`", reaction.as_str()),
        })
    });
    findings.collect()
}
