//! `[[test]]` cases: what an author expects of a policy, kept beside its rules.

use std::fmt;

use crate::target::TestCase;
use crate::text::listed;
use crate::{Attempt, Identify, Policy, Verdict, printable};

/// How one `[[test]]` case went. Displays the case and, if it failed, why.
#[derive(Debug)]
pub struct TestOutcome<'a> {
    case: &'a TestCase,
    failure: Option<String>,
}

impl Policy {
    /// Runs the `[[test]]` cases. A preset's cases describe that preset alone, so they run only when it
    /// is the whole policy.
    pub fn run_tests(&self, identify: Identify<'_>) -> Vec<TestOutcome<'_>> {
        let cases = self.tests.iter().filter(|case| !case.place.is_in_preset() || self.sources.len() == 1);
        let run = |case: &TestCase| {
            let caller = self.imagine_caller(&case.program, &case.launched_by, identify);
            case.failure(&self.judge(&Attempt {
                caller,
                target: case.target.clone(),
                resolves_to: case.resolves_to,
            }))
        };
        cases.map(|case| TestOutcome { case, failure: run(case) }).collect()
    }
}

impl TestCase {
    fn failure(&self, verdict: &Verdict) -> Option<String> {
        let (expected, got) = if verdict.decision() != self.decision {
            let got = match (verdict.obstacle(), verdict.rule()) {
                (Some((reason, why)), _) => format!("{} ({reason}): {why}", verdict.decision()),
                (None, Some(rule)) => format!("allow, by rule `{rule}`"),
                (None, None) => "allow".to_owned(),
            };
            (self.decision.to_owned(), got)
        } else if let Some(reason) = self.reason.filter(|reason| verdict.reason() != Some(*reason)) {
            (format!("reason {reason}"), or_none(verdict.reason()))
        } else if let Some(rule) = self.rule.as_deref().filter(|rule| verdict.rule() != Some(rule)) {
            (format!("rule {rule}"), or_none(verdict.rule()))
        } else {
            let mut expected = self.secrets.clone()?;
            expected.sort();
            if expected == verdict.secrets() {
                return None;
            }
            (format!("secret {}", or_none(expected)), or_none(verdict.secrets()))
        };
        Some(format!("expected {expected}, got {got}"))
    }
}

fn or_none(items: impl IntoIterator<Item = impl ToString>) -> String {
    Some(listed(items)).filter(|text| !text.is_empty()).unwrap_or_else(|| "none".to_owned())
}

impl TestOutcome<'_> {
    /// Whether the policy did as the case expects.
    pub fn passed(&self) -> bool {
        self.failure.is_none()
    }
}

impl fmt::Display for TestOutcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let TestCase { name, place, program, target, .. } = self.case;
        let title = name.clone().unwrap_or_else(|| format!("{} {target}", printable(program)));
        match &self.failure {
            None => write!(f, "ok    {place}  {title}"),
            Some(failure) => write!(f, "FAIL  {place}  {title}\n      {}", printable(failure)),
        }
    }
}
