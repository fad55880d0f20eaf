//! Which of a log's decisions another policy would change.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use cellgate_policy_lang::{Caller, Identify, Policy, Reason, Verdict, printable};

use crate::attempts::{Attempts, Logged, LoggedProgram};

/// Displays each changed decision with its count, and a total.
#[derive(Debug, Default)]
pub struct Replay {
    /// By heading, then by line.
    changes: BTreeMap<&'static str, BTreeMap<String, u64>>,
    replayed: u64,
    skipped: u64,
    /// They turn on values, which a log does not hold.
    undecided: u64,
}

impl Replay {
    /// Decides `attempts` again under `policy`.
    pub fn new(attempts: &Attempts, policy: &Policy, identify: Identify<'_>) -> Self {
        let mut replay = Self::default();
        let mut callers = BTreeMap::new();
        for (logged, count) in attempts.iter() {
            if logged.denied.is_some_and(|reason| !is_decided_by_rules(reason, logged)) {
                replay.skipped += count;
                continue;
            }
            let mut attempt = attempts.as_made(logged);
            if let Some(program) = &logged.program {
                attempt.caller =
                    callers.entry(program).or_insert_with(|| reidentified(program, policy, identify)).clone();
            }
            let verdict = policy.judge(&attempt);
            let was_refused_for_content = logged.missed_conditions
                || matches!(logged.denied, Some(Reason::DeniedByRule | Reason::AmbiguousRequest));
            let is_open = verdict.is_assumed() && verdict.decision() != "deny";
            replay.undecided += if is_open { count } else { 0 };
            replay.replayed += count;
            if let Some((heading, detail)) =
                change(logged, &verdict).filter(|_| !(is_open && was_refused_for_content))
            {
                let line = format!("{} {}  ({detail})", attempt.caller, attempt.target);
                *replay.changes.entry(heading).or_default().entry(line).or_default() += count;
            }
        }
        replay
    }

    /// How many logged decisions would be different.
    pub fn changed(&self) -> u64 {
        self.changes.values().flat_map(BTreeMap::values).sum()
    }
}

/// The rest depend on what a log does not hold, such as headers and byte counts.
fn is_decided_by_rules(reason: Reason, logged: &Logged) -> bool {
    match reason {
        Reason::HostNotAllowed
        | Reason::PortNotAllowed
        | Reason::ProgramNotAllowed
        | Reason::ProgramUnknown
        | Reason::ProgramTainted
        | Reason::RequestNotAllowed
        | Reason::DeniedByRule => true,
        Reason::PrivateAddress => logged.address.is_some(),
        Reason::AmbiguousRequest | Reason::ProtocolNotAllowed => logged.target.request().is_some(),
        _ => false,
    }
}

/// The log has the selectors of the policy of the day. Those that are new are matched against its paths.
fn reidentified(logged: &LoggedProgram, policy: &Policy, identify: Identify<'_>) -> Caller {
    let mut program = logged.revived();
    for path in logged.script.iter().chain([&logged.path]) {
        if let Caller::Known(found) = policy.imagine_caller(path, &logged.launchers, identify) {
            program.matched.extend_from_slice(&found.matched);
            program.descends.extend_from_slice(&found.descends);
        }
    }
    Caller::Known(Arc::new(program))
}

fn change(logged: &Logged, verdict: &Verdict) -> Option<(&'static str, String)> {
    let named = |secrets: String| {
        if secrets.is_empty() { "no secret".to_owned() } else { format!("secret {secrets}") }
    };
    let secrets = named(verdict.secrets().join(", "));
    let awaits_requests = verdict.is_allowed() && verdict.rule().is_none();
    match (logged.denied, verdict.reason()) {
        (None, Some(reason)) => Some(("Now denied", reason.to_string())),
        (Some(reason), None) if awaits_requests => Some(("Now decided by request", format!("was {reason}"))),
        (Some(reason), None) => Some((
            "Now allowed",
            format!("was {reason}; rule {}, {secrets}", verdict.rule().unwrap_or_default()),
        )),
        (None, None) if awaits_requests => {
            logged.is_unread.then(|| ("Now decided by request", "was passed through".into()))
        }
        (None, None) if logged.target.request().is_some() && logged.secrets != verdict.secrets() => {
            Some(("Other secrets", format!("was {}, now {secrets}", named(logged.secrets.join(", ")))))
        }
        (None, None) | (Some(_), Some(_)) => None,
    }
}

impl fmt::Display for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (heading, lines) in &self.changes {
            writeln!(f, "{heading}:")?;
            for (line, count) in lines {
                writeln!(f, "{count:>6}  {}", printable(line))?;
            }
        }
        write!(f, "{} of {} decisions would change", self.changed(), self.replayed)?;
        if self.undecided > 0 {
            write!(f, "; {} also turn on values that a log does not hold", self.undecided)?;
        }
        if self.skipped > 0 {
            write!(f, "; {} more did not depend on rules alone", self.skipped)?;
        }
        writeln!(f)
    }
}
