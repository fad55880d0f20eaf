//! Tries a change on a copy of the rules, so that no advice is given that would not work.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::exact::exact_conditions;
use super::proposal::exact_paths;
use crate::pattern::{HostPattern, PortRange};
use crate::rule::{Coverage, Effect, Programs, Rule, Treatment};
use crate::rule_set::RuleSet;
use crate::source::Location;
use crate::{Attempt, Decision, Diagnostics, Policy, Source, Verdict};

impl Policy {
    /// What would still stop `attempt` if the rule of a [`Proposal`](crate::Proposal) for it were added, and
    /// what the owner could do about that.
    pub fn obstacle_beyond_a_rule(&self, attempt: &Attempt) -> Option<String> {
        let verdict = self.judge_with(exact_rule(attempt)?, attempt);
        let remedy = match &verdict.outcome {
            Decision::Allow(_) | Decision::NeedsRequests => return None,
            Decision::Ask(_) | Decision::NeedsContent(_) => "narrow or remove that rule".to_owned(),
            Decision::Deny(denial) => denial.remedy(),
        };
        Some(format!("{}, so {remedy}", verdict.obstacle()?.1))
    }

    /// Whether the policy would load with `edited` in place of its namesake, and then allow `attempt`.
    pub(super) fn allows_with(&self, edited: Rule, attempt: &Attempt) -> bool {
        let is_rival = |other: &Rule| {
            let grants = edited.treatment.grant.as_ref().zip(other.treatment.grant.as_ref());
            grants.is_some_and(|(ours, theirs)| ours.clashes_with(theirs))
                && other.covers.overlaps(&edited.covers)
        };
        !self.rules.iter().any(is_rival) && self.judge_with(edited, attempt).is_allowed()
    }

    /// Only the rules that bear on `attempt` are copied.
    fn judge_with(&self, rule: Rule, attempt: &Attempt) -> Verdict {
        let host = &attempt.target.origin().host;
        let addresses = attempt
            .resolves_to
            .into_iter()
            .flat_map(|ip| [ip, crate::special_addresses::final_destination(ip)]);
        let hosts: Vec<_> = addresses.map(Into::into).chain([host.clone()]).collect();
        let found = hosts.iter().flat_map(|host| self.rules.for_host(host)).map(|found| found.rule);
        let rules: BTreeMap<_, _> = found.chain([&rule]).map(|rule| (&rule.name, rule)).collect();
        let unmatched = self.rules.unmatched(host).map(|found| found.rule.clone());
        let trial = Self {
            rules: Arc::new(RuleSet::new(rules.into_values().cloned().collect(), unmatched)),
            limits: self.limits.clone(),
            reactions: self.reactions.clone(),
            cell: self.cell.clone(),
            upstream: self.upstream.clone(),
            log: self.log.clone(),
            sources: Vec::new(),
            additions: Vec::new(),
            repeats: Vec::new(),
            selectors: Vec::new(),
            mentions: Vec::new(),
            secrets: Vec::new(),
            secret_places: Vec::new(),
            known_hosts_place: None,
            tests: Vec::new(),
            imposed_cell_tables: None,
            load_warnings: Diagnostics::default(),
        };
        trial.judge(attempt)
    }
}

fn exact_rule(attempt: &Attempt) -> Option<Rule> {
    let (origin, request) = (attempt.target.origin(), attempt.target.request());
    let covers = Coverage {
        programs: Programs::Any,
        hosts: vec![HostPattern::parse(&origin.host.to_string()).ok()?],
        ports: vec![PortRange { first: origin.port, last: origin.port }],
        methods: request.iter().map(|request| request.method.to_owned()).collect(),
        paths: request.map_or(Some(Vec::new()), |request| exact_paths(request.path))?,
        conditions: exact_conditions(attempt.target.operations()).ok()?,
    };
    Some(Rule {
        name: "the new rule".into(),
        is_named: false,
        place: Location { source: Source::new(String::new(), None, String::new()), span: 0..0 },
        effect: Effect::Allow,
        covers,
        treatment: Treatment::default(),
    })
}
