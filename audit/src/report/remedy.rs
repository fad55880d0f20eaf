//! The rule that would allow a group of denials, or why there is none.

use std::sync::Arc;

use cellgate_policy_lang::{Attempt, Caller, Origin, Program, Proposal, Request, Sign, Target};
use serde::Serialize;

use crate::suggest::obstacle;
use crate::summary::{Class, Group};

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Remedy {
    Rule(String),
    None(&'static str),
}

impl Remedy {
    pub(super) fn of(group: &Group) -> Option<Self> {
        let reason = group.reason.filter(|_| group.class != Class::Failed)?;
        let attempts = &group.attempts;
        let caller = match group.program.as_str() {
            "unknown" => Caller::Unknown,
            path => Caller::Known(Arc::new(Program {
                path: path.into(),
                script: Some(&group.script).filter(|script| !script.is_empty()).map(Into::into),
                tainted: attempts.is_tainted.then(String::new),
                ..Program::default()
            })),
        };
        let rule = match (group.sign, obstacle(reason, &caller)) {
            (Some(Sign::PrivateAddress), _) => Err("a private address is for the owner to open"),
            (_, Some(why)) => Err(why),
            (Some(_), None) => Err("these names look like an attack"),
            _ if group.class != Class::MissingRule => Err("another [[allow]] would not change that"),
            _ if attempts.is_inexact => Err("not all of its names were kept; use `cellgate policy suggest`"),
            _ => rule(group, &caller),
        };
        Some(rule.map_or_else(Self::None, Self::Rule))
    }
}

fn rule(group: &Group, caller: &Caller) -> Result<String, &'static str> {
    let origin = group.host.parse().ok().zip(group.port).map(|(host, port)| Origin { host, port });
    let (origin, attempts) = (origin.ok_or("no rule can name this host")?, &group.attempts);
    let requests =
        attempts.requests.iter().map(|(method, path)| Some(Request { method, path, encrypted: true }));
    let (mut proposal, mut why) =
        (Proposal::default(), attempts.has_more_requests.then_some("too many to keep"));
    for request in requests.chain(attempts.has_connections.then_some(None)) {
        let target = Target::new(origin.clone(), request);
        why = proposal.add(&Attempt { caller: caller.clone(), target, resolves_to: None }, 1).err().or(why);
    }
    match (proposal.to_string(), why) {
        (rules, Some(why)) if rules.is_empty() => Err(why),
        (rules, Some(why)) => Ok(format!("{rules}# Some requests are left out: {why}.\n")),
        (rules, None) => Ok(rules),
    }
}
