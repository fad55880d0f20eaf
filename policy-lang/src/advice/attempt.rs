//! Runs an imagined or a logged attempt through every check that the proxy would put it to.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use crate::target::Stated;
use crate::{
    Action, Body, Caller, Content, Decision, Findings, Host, Inspection, Operation, Origin, Policy, Program,
    Reason, Request, Target, Terms, Verb, Wanted,
};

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
    pub(super) outcome: Decision,
    pub(super) inspection: Option<Inspection>,
    inspected: bool,
    pub(super) findings: Findings,
    is_assumed: bool,
}

impl Policy {
    /// Decides `attempt` without opening a socket or reading a secret.
    pub fn judge(&self, attempt: &Attempt) -> Verdict {
        let Attempt { caller, target, resolves_to } = attempt;
        let origin = target.origin();
        let inspection = self.inspection(caller, origin).ok();
        let is_https = target.request().map_or(origin.has_https_port(), |request| request.encrypted);
        let inspected =
            inspection == Some(Inspection::Required) || (inspection == Some(Inspection::Https) && is_https);
        let action = match (target.request(), target.operations()) {
            (Some(request), _) => Action::Request(request),
            (None, []) if !matches!(inspection, Some(Inspection::Login(_))) => Action::Connect,
            (None, operations) => Action::Login(operations),
        };
        let (mut decision, mut findings, mut is_assumed) =
            (self.decide(caller, origin, action), Findings::default(), false);
        if let (Decision::NeedsContent(wanted), Some(request)) = (&decision, target.request()) {
            findings = target.stated.examine(wanted, request);
            is_assumed = findings.assume_the_best();
            decision = self.decide(caller, origin, Action::Examined(request, &findings));
        }
        let address = match &origin.host {
            Host::Address(address) => Some(address.ip()),
            // A parent proxy is sent the name, and resolves it itself.
            name => {
                resolves_to.filter(|_| self.upstream.proxy().is_none_or(|proxy| proxy.is_bypassed_by(name)))
            }
        };
        let denial = address.and_then(|ip| match &decision {
            Decision::Allow(permit) => permit.terms().admit(ip, false).err(),
            Decision::NeedsRequests => self.admit_some_request(caller, origin, ip).err(),
            Decision::Ask(_) | Decision::Deny(_) | Decision::NeedsContent(_) => None,
        });
        let outcome = denial.map_or(decision, Decision::Deny);
        Verdict { outcome, inspection, inspected, findings, is_assumed }
    }

    /// Whether some call of an MCP tool could pass, if need be with the owner's approval.
    pub fn may_call_tool(&self, caller: &Caller, origin: &Origin, request: Request<'_>, tool: &str) -> bool {
        let target = Target::new(origin.clone(), Some(request)).doing(vec![Operation::new(Verb::Tool, tool)]);
        self.judge(&Attempt { caller: caller.clone(), target, resolves_to: None }).outcome.terms().is_some()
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

impl Stated {
    fn examine(&self, wanted: &Wanted, request: Request<'_>) -> Findings {
        let Some(query) = self.query.as_deref().filter(|_| self.operations.is_empty()) else {
            return wanted.examine_names(request, self.query.as_deref(), &self.operations);
        };
        // The headers that a client of any of the protocols would send.
        let header = |name: &str| match name {
            "content-type" => Some("application/json".to_owned()),
            "accept" => Some("text/event-stream".to_owned()),
            "mcp-session-id" => Some(String::new()),
            _ => None,
        };
        let body = Body::Whole(self.body.as_deref().unwrap_or_default().as_bytes());
        wanted.examine(request, &Content { query, header: &header, body }).findings
    }
}

impl Verdict {
    /// Whether it turns on values that were not given, and were taken to be in the attempt's favour.
    pub fn is_assumed(&self) -> bool {
        self.is_assumed
    }

    /// Whether the attempt would go ahead.
    pub fn is_allowed(&self) -> bool {
        matches!(self.outcome, Decision::Allow(_) | Decision::NeedsRequests)
    }

    /// `allow`, `ask` or `deny`.
    pub fn decision(&self) -> &'static str {
        match &self.outcome {
            Decision::Allow(_) | Decision::NeedsRequests => "allow",
            Decision::Ask(_) => "ask",
            Decision::Deny(_) | Decision::NeedsContent(_) => "deny",
        }
    }

    /// Why not, if it would not.
    pub fn reason(&self) -> Option<Reason> {
        self.obstacle().map(|(reason, _)| reason)
    }

    /// The same, with a sentence for the owner.
    pub(super) fn obstacle(&self) -> Option<(Reason, String)> {
        match &self.outcome {
            Decision::Allow(_) | Decision::NeedsRequests => None,
            Decision::Ask(question) => {
                let why = format!("Rule `{}` holds this for the owner's approval", question.rule());
                Some((Reason::AwaitingApproval, why))
            }
            Decision::Deny(denial) => Some((denial.reason(), denial.why())),
            Decision::NeedsContent(_) => Some((Reason::AmbiguousRequest, "Its content is not known".into())),
        }
    }

    /// The rule that decided, as the log would name it.
    pub fn rule(&self) -> Option<&str> {
        match &self.outcome {
            Decision::Allow(permit) => Some(permit.terms().rule()),
            Decision::Ask(question) => Some(question.rule()),
            Decision::Deny(denial) => denial.rule(),
            Decision::NeedsRequests | Decision::NeedsContent(_) => None,
        }
    }

    /// The names of the secrets that would be added, sorted.
    pub fn secrets(&self) -> Vec<&str> {
        let grants = self.outcome.terms().map(Terms::grants);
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
