//! A verdict in words and, for a denial, the nearest rule and the smallest change that would allow it.

use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;

use super::proposal::{exact_paths, exact_program};
use crate::pattern::readings::readings;
use crate::pattern::{HostPattern, PortRange};
use crate::rule::{Effect, Programs, Rule};
use crate::syntax::words;
use crate::text::{listed, toml_string};
use crate::{
    Attempt, Caller, Decision, Inspection, LoginProtocol, Operation, Policy, Proposal, Reason, Selector,
    Terms, Verdict,
};

/// Displays a [`Verdict`] for a person.
#[derive(Debug)]
pub struct Explanation<'a> {
    policy: &'a Policy,
    attempt: &'a Attempt,
    verdict: Verdict,
}

/// An entry that a rule lacks: the key, and the value in TOML if one can say just this.
type Gap = (&'static str, Option<String>);

impl Policy {
    /// Judges `attempt`, and works out what its author would want to know.
    pub fn explain<'a>(&'a self, attempt: &'a Attempt) -> Explanation<'a> {
        Explanation { policy: self, attempt, verdict: self.judge(attempt) }
    }
}

impl Explanation<'_> {
    /// The decision itself.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// The allow rule that needs the fewest additions, if the denial is for want of a rule.
    pub fn nearest_rule(&self) -> Option<&str> {
        self.nearest().map(|(rule, _)| &*rule.name)
    }

    /// For a denial, what the owner could change. It may run over several lines.
    pub fn change(&self) -> Option<String> {
        let new_rule = self.new_rule();
        Some(match &self.verdict.outcome {
            Decision::Allow(_) | Decision::NeedsRequests | Decision::NeedsContent(_) => return None,
            Decision::Ask(_) => {
                let answer = "answer it with `cellgate pending` and `cellgate approve`";
                match new_rule {
                    Ok((rule, None)) => format!("{answer}\nor, not to be asked again, {rule}"),
                    _ => answer.to_owned(),
                }
            }
            // A rule of its own would lack the secret, and one without conditions would undo these.
            Decision::Deny(denial) if denial.culprits().is_some() && wants_a_rule(denial.reason()) => {
                let rule = denial.rule().map_or("a rule".to_owned(), |rule| self.describe_rule(rule));
                format!("extend the conditions of {rule}, or add a rule like it")
            }
            Decision::Deny(denial) if !wants_a_rule(denial.reason()) => match new_rule {
                Ok((rule, None)) if denial.reason() == Reason::AmbiguousRequest => rule,
                _ => denial.remedy(),
            },
            Decision::Deny(_) => match (self.edit_that_works(), new_rule) {
                (Some(edit), Ok((rule, None))) => format!("{edit}\nor, to allow nothing else, {rule}"),
                (Some(change), _) | (None, Ok((change, None))) => change,
                (None, Ok((rule, Some(obstacle)))) => format!("a rule is not enough. {obstacle}; and {rule}"),
                (None, Err(why)) => format!("write a rule by hand: {why}"),
            },
        })
    }

    /// The instruction to add a rule for just this attempt, and what would stop the attempt even then.
    fn new_rule(&self) -> Result<(String, Option<String>), &'static str> {
        let (mut proposal, mut attempt) = (Proposal::default(), self.attempt.clone());
        if !self.verdict.findings.operations().is_empty() {
            attempt.target = attempt.target.doing(self.verdict.findings.operations().to_vec());
        }
        proposal.add(&attempt, 1)?;
        Ok((format!("add this rule:\n{proposal}"), self.policy.obstacle_beyond_a_rule(&attempt)))
    }

    fn edit_that_works(&self) -> Option<String> {
        let (rule, gaps) = self.nearest()?;
        let (text, Attempt { caller, target, .. }) = (edit(rule, &gaps)?, self.attempt);
        let (mut edited, mut attempt, origin) = (rule.clone(), self.attempt.clone(), target.origin());
        let covers = &mut edited.covers;
        for (key, _) in &gaps {
            match (*key, &mut covers.programs) {
                ("programs", Programs::Named { selectors, .. }) => {
                    if let Caller::Known(program) = &mut attempt.caller {
                        let selector = Selector::parse(&exact_program(caller).ok()?).ok()?;
                        Arc::make_mut(program).matched.push(selector.clone());
                        selectors.push(selector);
                        selectors.sort();
                    } else {
                        covers.programs = Programs::Any;
                    }
                }
                ("hosts", _) => covers.hosts.push(HostPattern::parse(&origin.host.to_string()).ok()?),
                ("ports", _) => covers.ports.push(PortRange { first: origin.port, last: origin.port }),
                // As it would be loaded, in upper case.
                ("methods", _) => covers.methods.push(words::method(target.request()?.method).ok()?),
                ("paths", _) => covers.paths.extend(exact_paths(target.request()?.path)?),
                _ => return None,
            }
        }
        self.policy.allows_with(edited, &attempt).then_some(text)
    }

    fn nearest(&self) -> Option<(&Rule, Vec<Gap>)> {
        self.verdict.reason().filter(|reason| wants_a_rule(*reason) && self.verdict.rule().is_none())?;
        let host = self.attempt.target.origin().host.to_string();
        let spelling_distance = |rule: &Rule| {
            rule.covers.hosts.iter().map(|pattern| strsim::levenshtein(&pattern.to_string(), &host)).min()
        };
        let allowing = self.policy.rules.iter().filter(|rule| rule.effect == Effect::Allow);
        allowing.map(|rule| (rule, self.gaps(rule))).min_by_key(|(rule, gaps)| {
            (gaps.iter().any(|(key, _)| *key == "hosts"), gaps.len(), spelling_distance(rule))
        })
    }

    fn gaps(&self, rule: &Rule) -> Vec<Gap> {
        let Attempt { caller, target, .. } = self.attempt;
        let origin = target.origin();
        let quoted = |text: Option<String>| text.as_deref().map(toml_string);
        let mut gaps = Vec::new();
        if !rule.applies_to(caller) {
            gaps.push(("programs", quoted(exact_program(caller).ok())));
        }
        if !rule.covers.hosts.iter().any(|pattern| rule.reaches(pattern, &origin.host)) {
            gaps.push(("hosts", quoted(Some(origin.host.to_string()))));
        }
        if !rule.covers.port(origin.port) {
            gaps.push(("ports", Some(origin.port.to_string())));
        }
        let Some(request) = target.request() else { return gaps };
        if !rule.covers_method(request.method) {
            gaps.push(("methods", quoted(Some(request.method.to_owned()))));
        }
        let is_covered =
            readings(request.path).is_some_and(|all| all.iter().all(|one| rule.covers.path(one)));
        if !rule.covers.paths.is_empty() && !is_covered {
            let paths =
                exact_paths(request.path).map(|all| listed(all.iter().map(|one| toml_string(one.as_str()))));
            gaps.push(("paths", paths));
        }
        if !request.encrypted && rule.treatment.grant.is_some() && !rule.treatment.plaintext {
            gaps.push(("plaintext", None));
        }
        gaps
    }

    fn describe_rule(&self, name: &str) -> String {
        match self.policy.rules.iter().find(|rule| &*rule.name == name) {
            Some(rule) if rule.place.to_string() != name => format!("{name} ({})", rule.place),
            _ => name.to_owned(),
        }
    }

    fn allowed_lines(&self, terms: Option<&Terms>) -> Vec<(&'static str, String)> {
        let Attempt { caller, target, .. } = self.attempt;
        let Some(terms) = terms else {
            let rules = self.policy.rules_for(caller, target.origin(), crate::rule_set::Needed::All);
            let names = listed(rules.iter().flatten().map(|found| self.describe_rule(&found.rule.name)));
            return vec![
                ("rules", names),
                ("TLS", "opened: each request is decided; give a URL to ask about one".into()),
            ];
        };
        let mut lines = vec![("rule", self.describe_rule(terms.rule()))];
        lines.push(("TLS", self.tls().into()));
        let grants = terms.grants().iter();
        lines.extend(
            grants.map(|grant| ("secret", format!("{}, as {}", grant.secret().name(), grant.inject()))),
        );
        let limit = terms.upload_limit();
        lines
            .extend(limit.map(|limit| {
                ("upload", format!("at most {} under `{}`", ByteSize(limit.bytes), limit.rule))
            }));
        lines
            .extend(terms.limits().iter().map(|limit| ("limit", format!("{limit}, under `{}`", limit.name))));
        lines
    }

    fn denied_lines(&self, reason: Reason, why: &str) -> Vec<(&'static str, String)> {
        let mut lines = vec![("reason", format!("{reason}: {why}"))];
        lines.extend(self.verdict.rule().map(|rule| ("rule", self.describe_rule(rule))));
        lines.extend(self.verdict.is_inspected().then(|| ("TLS", self.tls().into())));
        lines.extend(
            self.verdict.secrets().into_iter().map(|name| ("secret", format!("{name}, once approved"))),
        );
        lines.extend(self.nearest().map(|(rule, gaps)| {
            let keys = listed(gaps.iter().map(|(key, _)| format!("`{key}`")));
            ("nearest", format!("{}, which misses on {keys}", self.describe_rule(&rule.name)))
        }));
        lines.extend(self.change().map(|change| ("change", change)));
        lines
    }

    fn tls(&self) -> &'static str {
        let terms = self.verdict.outcome.terms();
        let login = terms.and_then(Terms::login).map(|(_, protocol, _)| protocol);
        match self.attempt.target.request() {
            _ if login == Some(LoginProtocol::Ssh) => "none: SSH, to a host whose key is known",
            _ if login.is_some() && terms.is_some_and(Terms::is_plaintext) => {
                "none: the rule says `plaintext`"
            }
            _ if login.is_some() => "required of the server, and verified before the login",
            Some(request) if !request.encrypted => "none: plain HTTP is always read",
            _ if self.verdict.is_inspected() => "opened, so that each request can be read",
            _ if self.verdict.inspection == Some(Inspection::Https) => {
                "opened if it offers HTTP; any other protocol is passed through"
            }
            _ => "passed through untouched",
        }
    }
}

fn wants_a_rule(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::HostNotAllowed
            | Reason::PortNotAllowed
            | Reason::ProgramNotAllowed
            | Reason::ProgramUnknown
            | Reason::RequestNotAllowed
    )
}

/// `None` where an edit is unwise or impossible: it never takes a secret to a new host.
fn edit(rule: &Rule, gaps: &[Gap]) -> Option<String> {
    let lacks_host = gaps.iter().any(|(key, _)| *key == "hosts");
    if rule.place.is_in_preset() || (lacks_host && (rule.treatment.grant.is_some() || gaps.len() > 1)) {
        return None;
    }
    let addition = |(key, value): &Gap| {
        let keeps_default = *key == "ports" && rule.covers.ports == [PortRange::HTTPS];
        let value = value.as_ref()?;
        Some(if keeps_default {
            format!("set ports = [443, {value}]")
        } else {
            format!("add {value} to `{key}`")
        })
    };
    let additions = gaps.iter().map(addition).collect::<Option<Vec<_>>>()?;
    let grant = rule.treatment.grant.as_ref();
    let caution = grant.map(|grant| format!(", which also sends it secret `{}`", grant.secret().name()));
    Some(format!("in the rule at {}, {}{}", rule.place, additions.join(" and "), caution.unwrap_or_default()))
}

impl fmt::Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines = match self.verdict.obstacle() {
            None => self.allowed_lines(self.verdict.outcome.terms()),
            Some((reason, why)) => self.denied_lines(reason, &why),
        };
        let action = Operation::action(self.verdict.findings.operations());
        lines.extend(action.filter(|_| self.attempt.target.operations().is_empty()).map(|it| ("action", it)));
        lines.extend(
            self.verdict
                .is_assumed()
                .then(|| ("assumes", "that its values fit; give its body to be sure".into())),
        );
        write!(f, "{}: {} {}", self.verdict.decision(), self.attempt.caller, self.attempt.target)?;
        for (label, text) in lines {
            write!(f, "\n  {label:<8} {}", text.trim_end().replace('\n', "\n           "))?;
        }
        Ok(())
    }
}
