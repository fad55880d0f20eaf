//! Runs an imagined or a logged attempt through every check that the proxy would put it to.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use crate::{Caller, Denial, Host, Inspection, Permit, Policy, Program, Question, Reason, Route, Target};

/// Finds the installed program that a name or a path stands for, and the selectors that it matches.
pub type Identify<'a> = &'a dyn Fn(&str) -> Option<Program>;

/// A program's attempt to reach something.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// Who tries.
    pub caller: Caller,
    /// What they try to reach.
    pub target: Target,
    /// The address that the name leads to. Without it, a public one is assumed.
    pub resolves_to: Option<IpAddr>,
}

/// What a policy makes of an [`Attempt`].
#[derive(Debug)]
pub struct Verdict {
    /// `Ok(None)` for a connection whose requests would each be decided.
    pub(super) outcome: Result<Option<Permit>, Denial>,
    pub(super) inspection: Option<Inspection>,
    inspected: bool,
}

impl Policy {
    /// Decides `attempt` without opening a socket or reading a secret.
    pub fn judge(&self, attempt: &Attempt) -> Verdict {
        let Attempt { caller, target, resolves_to } = attempt;
        let origin = target.origin();
        let route = self.authorize_connection(caller, origin);
        let inspection = self.inspection(caller, origin);
        let is_https = target.request().map_or(origin.has_https_port(), |request| request.encrypted);
        let inspected =
            inspection == Some(Inspection::Required) || (inspection == Some(Inspection::Https) && is_https);
        let permit = match (target.request(), route) {
            (Some(request), _) => self.authorize_request(caller, origin, &request).map(Some),
            (None, Ok(Route::PassThrough(permit))) => Ok(Some(permit)),
            (None, Ok(Route::Inspect)) => Ok(None),
            (None, Err(denial)) => Err(denial),
        };
        let address = match &origin.host {
            Host::Address(address) => Some(address.ip()),
            // A parent proxy is sent the name, and resolves it itself.
            name => {
                resolves_to.filter(|_| self.upstream.proxy().is_none_or(|proxy| proxy.is_bypassed_by(name)))
            }
        };
        let outcome = permit.and_then(|permit| match (permit, address) {
            (Some(permit), Some(ip)) => permit.admit(ip, false).map(|_| Some(permit)),
            (None, Some(ip)) => self.admit_some_request(caller, origin, ip).map(|()| None),
            (permit, None) => Ok(permit),
        });
        Verdict { outcome, inspection, inspected }
    }

    /// The caller that `program` would be, if started by `launchers`. One that is not installed is taken
    /// to be whatever the policy spells the same way, so that answers do not depend on the machine.
    pub fn imagine_caller(&self, program: &str, launchers: &[String], identify: Identify<'_>) -> Caller {
        let find = |name: &str| {
            identify(name).unwrap_or_else(|| {
                let spelled =
                    name.parse::<crate::Selector>().map_or_else(|_| name.into(), |one| one.to_string());
                let matches =
                    |one: &&crate::Selector| one.as_str() == spelled || one.matches_path(Path::new(&spelled));
                let matched = self.selectors.iter().filter(matches).cloned().collect();
                Program { path: spelled.into(), matched, ..Program::default() }
            })
        };
        let mut program = find(program);
        for launcher in launchers.iter().map(|name| find(name)) {
            program.launchers.push(launcher.path);
            program.descends.extend(launcher.matched);
        }
        Caller::Known(Arc::new(program))
    }
}

impl Verdict {
    /// Whether the attempt would go ahead.
    pub fn is_allowed(&self) -> bool {
        self.outcome.is_ok()
    }

    /// `allow`, `ask` or `deny`.
    pub fn decision(&self) -> &'static str {
        match &self.outcome {
            Ok(_) => "allow",
            Err(denial) if denial.question().is_some() => "ask",
            Err(_) => "deny",
        }
    }

    /// Why not, if it would not.
    pub fn reason(&self) -> Option<Reason> {
        self.outcome.as_ref().err().map(Denial::reason)
    }

    /// The rule that decided, as the log would name it.
    pub fn rule(&self) -> Option<&str> {
        match &self.outcome {
            Ok(permit) => permit.as_ref().map(Permit::rule),
            Err(denial) => denial.rule(),
        }
    }

    /// The names of the secrets that would be added, sorted.
    pub fn secrets(&self) -> Vec<&str> {
        let grants = match &self.outcome {
            Ok(permit) => permit.as_ref().map(Permit::grants),
            Err(denial) => denial.question().map(Question::grants),
        };
        let mut names: Vec<_> = grants.into_iter().flatten().map(|grant| grant.secret().name()).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    /// Whether cellgate would end TLS and read the requests.
    pub fn is_inspected(&self) -> bool {
        self.inspected
    }
}
