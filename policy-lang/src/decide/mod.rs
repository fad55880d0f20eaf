//! The evaluator. Deny beats ask, ask beats allow, and no step looks at the order of rules.

pub(crate) mod ask;
pub(crate) mod conditions;
mod decision;
mod denial;
mod inspection;
pub(crate) mod login;
mod near_miss;
mod terms;

use std::net::IpAddr;

use smallvec::SmallVec;

use self::conditions::Unmet;
pub use self::decision::{Decision, Permit, Question};
use self::denial::Cause;
pub use self::denial::Denial;
pub use self::inspection::Inspection;
pub use self::terms::{Destination, Scope, Terms};
use crate::pattern::readings::{Reading, Readings, readings};
use crate::rule::Rule;
use crate::rule_set::{Candidate, Needed};
use crate::{Caller, Findings, Operation, Origin, Policy, Request};

/// Sorted by rank, with no rule twice.
pub(crate) type Candidates<'a> = SmallVec<[Candidate<'a>; 8]>;

/// What a program asks to do at an origin.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    /// Have its connection relayed, for as long as that is not HTTP or HTTPS that is to be opened.
    Connect,
    /// Send one HTTP request.
    Request(Request<'a>),
    /// The same, once it has been examined as [`Decision::NeedsContent`] asked.
    Examined(Request<'a>, &'a Findings),
    /// Do these things under a login that cellgate makes: open a database, or an SSH channel. With none, it is the
    /// login alone. Whether the way to the origin is encrypted is for the protocol to check.
    Login(&'a [Operation]),
}

impl<'a> Action<'a> {
    fn request(self) -> Option<Request<'a>> {
        match self {
            Self::Request(request) | Self::Examined(request, _) => Some(request),
            Self::Connect | Self::Login(_) => None,
        }
    }
}

impl Policy {
    /// Decides an action, before anything is resolved or dialled. A request repeats its connection's checks.
    pub fn decide(&self, caller: &Caller, origin: &Origin, action: Action<'_>) -> Decision {
        let needed = action.request().map_or(Needed::ForConnection, |request| Needed::ForPath(request.path));
        let decided = self.rules_for(caller, origin, needed).and_then(|rules| match action {
            Action::Connect
                if Inspection::under(&rules).max(self.limits.inspection(caller, origin))
                    >= Inspection::Required =>
            {
                Ok(Decision::NeedsRequests)
            }
            Action::Connect => {
                Ok(ask::allow_unless(ask::about_connection(&rules), Terms::new(&self.rules, origin, &rules)?))
            }
            Action::Request(request) => self.decide_http(rules, origin, request, None),
            Action::Examined(request, findings) => self.decide_http(rules, origin, request, Some(findings)),
            Action::Login(operations) => self.decide_login(rules, origin, operations),
        });
        let mut decision = decided.unwrap_or_else(|cause| Decision::Deny(Denial::new(cause, caller, origin)));
        if let Decision::Allow(Permit(terms)) | Decision::Ask(Question { terms, .. }) = &mut decision {
            terms.limit(self.limits.on(caller, origin, action.request()));
        }
        decision
    }

    fn decide_http(
        &self,
        mut rules: Candidates<'_>,
        origin: &Origin,
        request: Request<'_>,
        findings: Option<&Findings>,
    ) -> Result<Decision, Cause> {
        let (readings, has_fallback) = (|| readings(request.path), self.rules.for_unmatched().is_some());
        let miss = match conditions::keep_for_request(
            &mut rules,
            has_fallback,
            request.method,
            readings,
            findings,
        ) {
            Ok(miss) => miss,
            Err(Unmet::Wanted(wanted)) => return Ok(Decision::NeedsContent(wanted)),
            Err(Unmet::Denied(cause)) => return Err(cause),
        };
        let asking = ask::about_request(&rules, request.method, readings);
        match self.decide_request(rules, origin, &request, readings) {
            Err(cause) if cause.is_for_want_of_a_rule() => {
                self.unmatched_request(origin, asking, miss.unwrap_or(cause))
            }
            decided => Ok(ask::allow_unless(asking, decided?)),
        }
    }

    /// Whether any allow rule for an inspected connection admits `ip`.
    pub(crate) fn admit_some_request(
        &self,
        caller: &Caller,
        origin: &Origin,
        ip: IpAddr,
    ) -> Result<(), Denial> {
        let refuse = |cause| Denial::new(cause, caller, origin);
        let rules = self.rules_for(caller, origin, Needed::All).map_err(refuse)?;
        let allowing = rules.iter().filter(|found| !found.rule.is_deny());
        let answers = allowing
            .map(|found| Terms::new(&self.rules, origin, &[*found]).map_err(refuse)?.admit(ip, false));
        answers.reduce(|first, next| if next.is_ok() { next } else { first }).transpose().map(drop)
    }

    /// The rules for this program, host and port, provided that they allow the connection.
    pub(crate) fn rules_for(
        &self,
        caller: &Caller,
        origin: &Origin,
        needed: Needed<'_>,
    ) -> Result<Candidates<'_>, Cause> {
        if matches!(caller, Caller::Unmarked) {
            return Err(Cause::Unmarked);
        }
        let mut rules = applicable(self.rules.at_host(&origin.host, needed), caller, origin.port)?;
        if !allows_some(&rules) {
            match (near_miss::most_specific(&self.rules, caller, origin), self.rules.unmatched(&origin.host))
            {
                (cause @ Cause::ProgramTainted, _) | (cause, None) => return Err(cause),
                (_, Some(unmatched)) => rules.push(unmatched),
            }
        }
        Ok(rules)
    }

    /// Decides as though every question were approved. `readings` is called only if some rule looks at the path.
    pub(crate) fn decide_request<'p>(
        &self,
        mut rules: Candidates<'_>,
        origin: &Origin,
        request: &Request<'_>,
        readings: impl FnOnce() -> Option<Readings<'p>>,
    ) -> Result<Terms, Cause> {
        rules.retain(|found| found.rule.covers_method(request.method));
        if let Some(rule) = denies(&rules).find(|rule| rule.covers.paths.is_empty()) {
            return Err(Cause::Denied { rule: rule.name.clone() });
        }
        if rules.iter().all(|found| found.rule.covers.paths.is_empty()) {
            return self.terms(rules, origin, request);
        }

        let readings = readings().ok_or(Cause::AmbiguousPath { rule: None })?;
        check_denied_paths(&rules, &readings)?;
        let mut outcomes = readings.iter().map(|reading| {
            let allowing =
                rules.iter().filter(|found| !found.rule.is_deny() && found.rule.covers.path(reading));
            self.terms(allowing.copied().collect(), origin, request)
        });
        let as_sent = outcomes.next().ok_or(Cause::AmbiguousPath { rule: None })?;
        let agree = outcomes.all(|other| match (&as_sent, &other) {
            (Ok(first), Ok(other)) => first.are_same_as(other),
            (first, other) => first.is_err() && other.is_err(),
        });
        if agree { as_sent } else { Err(Cause::AmbiguousPath { rule: None }) }
    }

    /// `allowing` holds the allow rules that cover the request.
    fn terms(
        &self,
        mut allowing: Candidates<'_>,
        origin: &Origin,
        request: &Request<'_>,
    ) -> Result<Terms, Cause> {
        allowing.retain(|found| found.rule.login_protocol().is_none());
        let first = allowing.first().ok_or_else(|| Cause::request_not_allowed(request))?.rule;
        allowing.retain(|found| {
            request.encrypted || found.rule.treatment.grant.is_none() || found.rule.treatment.plaintext
        });
        if allowing.is_empty() {
            return Err(Cause::SecretInPlaintext { rule: first.name.clone() });
        }
        Terms::new(&self.rules, origin, &allowing)
    }
}

/// Those of a host's rules that apply to `caller` and `port`, unless one refuses the whole connection.
pub(crate) fn applicable<'a>(
    for_host: impl Iterator<Item = Candidate<'a>>,
    caller: &Caller,
    port: u16,
) -> Result<Candidates<'a>, Cause> {
    let (mut rules, mut slips_a_question) = (Candidates::new(), false);
    for_host.filter(|found| found.rule.covers.port(port)).for_each(|found| {
        if found.rule.applies_to(caller) {
            rules.push(found);
        }
        slips_a_question |= found.rule.asks_about_tainted(caller);
    });
    rules.sort_unstable_by_key(|found| found.rank);
    rules.dedup_by_key(|found| found.rank);

    if let Some(rule) = denies(&rules).find(|rule| !rule.covers.filters_requests()) {
        return Err(Cause::Denied { rule: rule.name.clone() });
    }
    if slips_a_question { Err(Cause::ProgramTainted) } else { Ok(rules) }
}

pub(crate) fn allows_some(rules: &Candidates<'_>) -> bool {
    rules.iter().any(|found| !found.rule.is_deny())
}

fn check_denied_paths(rules: &Candidates<'_>, readings: &[Reading<'_>]) -> Result<(), Cause> {
    if let Some(rule) = denies(rules).find(|rule| readings.iter().all(|reading| rule.covers.path(reading))) {
        return Err(Cause::Denied { rule: rule.name.clone() });
    }
    let could_cover = |rule: &&Rule| {
        rule.covers
            .paths
            .iter()
            .any(|pattern| readings.iter().any(|reading| pattern.matches_loosely(reading)))
    };
    match denies(rules).find(could_cover) {
        Some(rule) => Err(Cause::AmbiguousPath { rule: Some(rule.name.clone()) }),
        None => Ok(()),
    }
}

fn denies<'a>(rules: &Candidates<'a>) -> impl Iterator<Item = &'a Rule> {
    rules.iter().map(|found| found.rule).filter(|rule| rule.is_deny())
}
