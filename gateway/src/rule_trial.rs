//! Rules for a group of denials: what they would change, and then adding them.

use std::io;
use std::path::Path;

use cellgate_audit::{ADDED, Attempts, Replay};
use cellgate_cell::Programs;
use cellgate_policy_lang::{Addition, Diff, Policy};
use serde::{Deserialize, Serialize};

use crate::allow::{Additions, Allow, Consent, SavedRules};
use crate::error::{ErrorKind, GatewayError, failed_to};

/// Rules for one cell.
#[derive(Deserialize, Serialize)]
pub struct RuleRequest {
    /// None has a secret or a private address.
    pub rules: Vec<Addition>,
    /// Otherwise nothing is changed.
    pub adds: bool,
    /// Otherwise a token asks, and the ceiling applies whoever attached the cell.
    pub is_owners: bool,
}

/// What rules would change, or have.
#[derive(Default, Deserialize, Serialize)]
pub struct RuleTrial {
    /// As TOML.
    pub rule: String,
    /// As `policy diff` prints it.
    pub diff: String,
    /// As `policy replay` prints it, for the cell's log.
    pub replay: String,
    /// What else will have them, what they do not lift, and the like.
    pub warnings: Vec<String>,
    /// They are in force, or saved for the next run.
    pub is_added: bool,
}

impl RuleRequest {
    /// For a `run` that has ended: the rules are those of its project's next. It blocks.
    pub fn for_ended_run(&self, state: &Path, log: &Path) -> Result<RuleTrial, GatewayError> {
        let attempts = attempts(log)?;
        let (project, policy) = attempts.last_run().ok_or_else(|| {
            conflict(
                "this cell has ended, and has no project to keep a rule in. Copy the rule into its policy",
            )
        })?;
        let policy = policy.ok_or_else(|| {
            conflict(
                "this cell has ended, and its policy has changed since. Copy the rule, or run the cell again",
            )
        })?;
        let saved = SavedRules::of_project(state, project);
        let policy = Additions::new(Some(saved.clone()), None, false).applied_to(&policy.into())?;
        let trial = self.trial(&policy, &attempts, Some(project))?;
        if self.adds {
            let rules = self.allows().map(|allow| allow.complete(&[]).map_err(needs));
            rules.collect::<Result<Vec<_>, _>>()?.iter().try_for_each(|rule| saved.add(rule))?;
        }
        Ok(RuleTrial { is_added: self.adds, ..trial })
    }

    /// No name is looked up, since a cell chose it. It blocks.
    pub(crate) fn trial(
        &self,
        policy: &Policy,
        attempts: &Attempts,
        project: Option<&Path>,
    ) -> Result<RuleTrial, GatewayError> {
        let rule = Addition::joined(&self.rules);
        let wider = policy.with_rules(&format!("{ADDED}console"), &format!("version = 1\n\n{rule}"))?;
        let programs = Programs::resolve(&wider);
        let replay = Replay::new(attempts, &wider, &|path| programs.identify(path)).to_string();
        let warnings = project.map(|project| format!("Every later run in {} has it too.", project.display()));
        let (diff, warnings) = (Diff::between(policy, &wider).to_string(), Vec::from_iter(warnings));
        Ok(RuleTrial { rule, diff, replay, warnings, is_added: false })
    }

    pub(crate) fn allows(&self) -> impl Iterator<Item = Allow> {
        self.rules.iter().map(|rule| Allow { rule: rule.clone(), is_saved: true, is_private: false })
    }
}

/// Damaged lines are passed over. The page says that there are some.
pub(crate) fn attempts(log: &Path) -> Result<Attempts, GatewayError> {
    let mut attempts = Attempts::default();
    let records = cellgate_audit::read(log).map_err(failed_to::<io::Error>("read the cell's log"))?;
    records.flatten().for_each(|record| attempts.add(&record));
    Ok(attempts)
}

pub(crate) fn needs(consent: Consent) -> GatewayError {
    conflict(&format!("{consent}. Only its owner can allow that, with `cellgate allow {}`", consent.option()))
}

fn conflict(message: &str) -> GatewayError {
    GatewayError::relayed(ErrorKind::Conflict, message.to_owned(), None)
}
