//! Rules that would allow what a log shows to have been denied.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use cellgate_policy_lang::{Attempt, Caller, Policy, Proposal, Reason, Target, Verb, printable};

use crate::attempts::Attempts;

/// Displays as TOML that can be appended to a policy: the rules, then comments on what was left out.
#[derive(Debug, Default)]
pub struct Suggestion {
    proposal: Proposal,
    left_out: BTreeMap<String, u64>,
    has_untried_question: bool,
    /// Each host of a suggested rule with each secret that other rules send there.
    secrets: BTreeSet<(String, String)>,
}

impl Suggestion {
    /// The narrowest rules for the denials among `attempts`. None has a secret or a private address.
    pub fn new(attempts: &Attempts) -> Self {
        let (mut suggestion, policy) = (Self::default(), attempts.policy().map(|policy| policy.enforcing()));
        for (logged, count) in attempts.iter() {
            let mut attempt = attempts.as_made(logged);
            let reason = match logged.denied {
                Some(reason) => reason,
                None if logged.was_observed => as_if_denied(&mut attempt, policy.as_ref()),
                None => continue,
            };
            let added = match reason {
                Reason::DeniedByRule if logged.was_asked => Err("the owner rejected it".to_owned()),
                _ if logged.missed_conditions && misses_by_value(&attempt, policy.as_ref()) => {
                    Err("its values did not fit a rule, and the log holds no values".to_owned())
                }
                _ => suggestion.add(&attempt, reason, count, policy.as_ref()),
            };
            if let Err(why) = added {
                let line = format!("{} {}: {reason}; {why}", attempt.caller, attempt.target);
                *suggestion.left_out.entry(line).or_default() += count;
            }
        }
        suggestion
    }

    /// With the `policy` that denied it, the rule is tried before it is suggested.
    fn add(
        &mut self,
        attempt: &Attempt,
        reason: Reason,
        count: u64,
        policy: Option<&Policy>,
    ) -> Result<(), String> {
        // Such a request may also have been refused for its headers, which no rule lifts.
        let is_ambiguous_path =
            |policy: &Policy| policy.judge(attempt).reason() == Some(Reason::AmbiguousRequest);
        let may_help = match reason {
            Reason::AwaitingApproval => true,
            Reason::AmbiguousRequest => policy.is_some_and(is_ambiguous_path),
            _ => false,
        };
        if let Some(why) = obstacle(reason, &attempt.caller).filter(|_| !may_help) {
            return Err(why.to_owned());
        }
        Proposal::default().add(attempt, count)?;
        if let Some(why) = policy.and_then(|policy| policy.obstacle_beyond_a_rule(attempt)) {
            return Err(why);
        }
        let host = &attempt.target.origin().host;
        let secrets = policy.into_iter().flat_map(|policy| policy.secrets_bound_to(host));
        self.secrets.extend(secrets.map(|secret| (host.to_string(), secret.name().to_owned())));
        self.has_untried_question |= reason == Reason::AwaitingApproval && policy.is_none();
        Ok(self.proposal.add(attempt, count)?)
    }
}

/// A rule for its names alone would then allow every value.
fn misses_by_value(attempt: &Attempt, policy: Option<&Policy>) -> bool {
    let is_tool = attempt.target.operations().iter().any(|operation| operation.verb == Verb::Tool);
    attempt.target.operations().is_empty()
        || policy.map_or(is_tool, |policy| policy.judge(attempt).is_allowed())
}

/// An observed request would have been refused with its whole connection, unless a rule allows that.
fn as_if_denied(attempt: &mut Attempt, policy: Option<&Policy>) -> Reason {
    let reason = policy.and_then(|policy| policy.judge(attempt).reason()).unwrap_or(Reason::HostNotAllowed);
    if reason != Reason::RequestNotAllowed {
        attempt.target = Target::new(attempt.target.origin().clone(), None);
    }
    reason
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
        _ if reason.is_for_want_of_a_rule() => None,
        (Reason::PrivateAddress, _) => Some("a private address is for the owner to open"),
        (Reason::AwaitingApproval, _) => {
            Some("approve it, or get a rule for it from `cellgate policy suggest`")
        }
        (Reason::LimitExceeded, _) => Some(
            "its record names the limit, which the policy can raise if it is an `upload_limit` or a [[limit]]",
        ),
        (Reason::ProtocolNotAllowed, _) => Some("its record says what its rule would need"),
        (Reason::AmbiguousRequest, _) => Some("`cellgate policy explain` says whether a rule would help"),
        _ => Some("another [[allow]] would not change that"),
    }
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
        if self.has_untried_question {
            writeln!(
                f,
                "# Where an [[ask]] put the question, narrow that rule too: it beats any [[allow]]."
            )?;
        }
        for (host, secret) in &self.secrets {
            writeln!(f, "# These send no key to {host}. Where one is needed, add: secret = {secret:?}")?;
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
