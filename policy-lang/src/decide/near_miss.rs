//! Picks the most telling reason when no rule allows a connection.

use super::denial::Cause;
use crate::rule::Rule;
use crate::rule_set::RuleSet;
use crate::{Caller, Origin};

/// How an allow rule for the host misses, nearest first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Miss {
    Taint,
    Program,
    Port,
    ProgramAndPort,
}

pub(super) fn most_specific(rules: &RuleSet, caller: &Caller, origin: &Origin) -> Cause {
    let nearest = rules
        .for_host(&origin.host)
        .filter(|found| !found.rule.is_deny())
        .map(|found| (miss(found.rule, caller, origin), found))
        // Between a wrong program and a wrong port, the rule that names the host more exactly tells more.
        .min_by_key(|(miss, found)| {
            (*miss != Miss::Taint, *miss == Miss::ProgramAndPort, found.pattern.breadth(), *miss, found.rank)
        });
    match nearest {
        None => Cause::HostNotAllowed,
        Some((Miss::Taint, _)) => Cause::ProgramTainted,
        Some((Miss::Program, _)) if matches!(caller, Caller::Unknown) => Cause::ProgramUnknown,
        Some((Miss::Program, _)) => Cause::ProgramNotAllowed,
        // A rule such as "wget may read any site" says nothing about this host.
        Some((Miss::ProgramAndPort, found)) if found.pattern.is_open_to_strangers() => Cause::HostNotAllowed,
        Some((Miss::Port | Miss::ProgramAndPort, _)) => Cause::PortNotAllowed,
    }
}

fn miss(rule: &Rule, caller: &Caller, origin: &Origin) -> Miss {
    let is_named = matches!(caller, Caller::Known(program) if rule.covers.programs.include(program));
    match (rule.covers.port(origin.port), is_named || rule.applies_to(caller)) {
        (true, true) => Miss::Taint,
        (true, false) => Miss::Program,
        (false, true) => Miss::Port,
        (false, false) => Miss::ProgramAndPort,
    }
}
