//! The rules that would allow a group of denials, or why there are none. A cell chose its names, so none may become
//! a wildcard or a private address.

use std::sync::Arc;

use cellgate_policy_lang::{Addition, Attempt, Caller, Origin, Program, Proposal, Request, Sign, Target};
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
    pub(super) fn of(rules: &Result<Vec<Addition>, &'static str>) -> Self {
        rules.as_ref().map_or_else(|why| Self::None(why), |rules| Self::Rule(Addition::joined(rules)))
    }
}

pub(super) fn rules_for(group: &Group) -> Result<Vec<Addition>, &'static str> {
    let reason = group.reason.filter(|_| group.class != Class::Failed).ok_or("no rule denied this")?;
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
    match (group.sign, obstacle(reason, &caller)) {
        (Some(Sign::PrivateAddress), _) => Err("a private address is for the owner to open"),
        (_, Some(why)) => Err(why),
        (Some(_), None) => Err("these names look like an attack"),
        _ if group.class != Class::MissingRule => Err("another [[allow]] would not change that"),
        _ if attempts.is_inexact || attempts.last_unkept.is_some() => {
            Err("not all of its names were kept; use `cellgate policy suggest`")
        }
        _ if attempts.missed_conditions => {
            Err("it missed a rule's conditions; use `cellgate policy suggest`")
        }
        _ => rules(group, caller),
    }
}

fn rules(group: &Group, caller: Caller) -> Result<Vec<Addition>, &'static str> {
    let origin = group.host.parse().ok().zip(group.port).map(|(host, port)| Origin { host, port });
    let origin = origin.ok_or("no rule can name this host")?;
    let whole = Addition { host: origin.host.to_string(), ports: vec![origin.port], ..Addition::default() };
    let whole = whole.for_caller(&caller);
    // It fails unless a rule can name just this program and this public host.
    Proposal::default().add(&Attempt { caller, target: Target::new(origin, None), resolves_to: None }, 1)?;
    if group.attempts.has_connections {
        return Ok(vec![whole]);
    }
    let mut rules = Vec::<Addition>::new();
    for (method, path, _) in &group.attempts.requests {
        let rule = whole.clone().for_request(Request { method, path, encrypted: true })?;
        match rules.iter_mut().flat_map(|rule| &mut rule.request).find(|(known, _)| known == method) {
            Some((_, paths)) => paths.extend(rule.request.into_iter().flat_map(|(_, paths)| paths)),
            None => rules.push(rule),
        }
    }
    Ok(rules)
}
