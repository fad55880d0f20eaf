//! Rules that would allow what a log shows to have been denied.

use std::collections::BTreeMap;
use std::fmt;

use cellgate_policy_lang::{Caller, Proposal, Reason, printable};

use crate::attempts::Attempts;

/// Displays as TOML that can be appended to a policy: the rules, then comments on what was left out.
#[derive(Debug, Default)]
pub struct Suggestion {
    proposal: Proposal,
    left_out: BTreeMap<String, u64>,
}

impl Suggestion {
    /// The narrowest rules for the denials among `attempts`. None has a secret or a private address.
    pub fn new(attempts: &Attempts) -> Self {
        let mut suggestion = Self::default();
        for (logged, count) in attempts.iter() {
            let Some(reason) = logged.denied else { continue };
            let attempt = attempts.as_made(logged);
            let obstacle =
                obstacle(reason, &attempt.caller).or_else(|| suggestion.proposal.add(&attempt, count).err());
            if let Some(why) = obstacle {
                let line = format!("{} {}: {reason}; {why}", attempt.caller, attempt.target);
                *suggestion.left_out.entry(line).or_default() += count;
            }
        }
        suggestion
    }
}

/// Why a further allow rule is not the answer.
pub(crate) fn obstacle(reason: Reason, caller: &Caller) -> Option<&'static str> {
    match (reason, caller) {
        (_, Caller::Unmarked) => Some("no rule applies to an unmarked connection"),
        (Reason::CertificateRejected, _) => {
            Some("point it at $SSL_CERT_FILE, or add `inspect = false` to its rule")
        }
        (_, Caller::Known(program)) if program.tainted.is_some() => {
            Some("no rule can name a tainted program")
        }
        _ if is_for_want_of_a_rule(reason) => None,
        (Reason::PrivateAddress, _) => Some("a private address is for the owner to open"),
        _ => Some("another [[allow]] would not change that"),
    }
}

pub(crate) fn is_for_want_of_a_rule(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::HostNotAllowed
            | Reason::PortNotAllowed
            | Reason::ProgramNotAllowed
            | Reason::ProgramUnknown
            | Reason::RequestNotAllowed
    )
}

impl fmt::Display for Suggestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rules = self.proposal.rules();
        if rules.is_empty() && self.left_out.is_empty() {
            return writeln!(f, "# Nothing was denied.");
        }
        if !rules.is_empty() {
            writeln!(f, "# The cell chose these hosts and paths. Keep only the rules that you recognise.")?;
        }
        for (count, rule) in rules {
            write!(f, "\n# denied {count} {}\n{rule}", if count == 1 { "time" } else { "times" })?;
        }
        if !self.left_out.is_empty() {
            writeln!(f, "\n# No rule is suggested for:")?;
        }
        self.left_out.iter().try_for_each(|(line, count)| writeln!(f, "# {count:>5}  {}", printable(line)))
    }
}
