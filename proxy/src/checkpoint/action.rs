//! What a protocol asks leave to do.

use std::sync::Arc;

use cellgate_policy_lang::{
    self as policy, Decision, Findings, Limit, Operation, Policy, Reason, Request, Terms, Wanted,
};
use cellgate_vault_adapter::Vault;
use http::{Method, Uri};

use super::{Checkpoint, Connection, Fault, Preview, Transfer};
use crate::read::tokens::Estimate;

/// All that the checkpoint needs to know of it. The defaults are those of a connection that is only relayed.
pub(crate) trait Action {
    /// What the rules see, and what the record says.
    fn kind(&self) -> Kind;

    /// The methods that an origin could take a request for, besides its own.
    fn other_methods(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }

    /// The step that it follows, such as a greeting before a login. An approval of that one's connection covers it.
    fn continues(&self) -> Option<&Transfer> {
        None
    }

    /// Whether limits count it. They count a login or a push once, at its first step.
    fn is_counted(&self) -> bool {
        self.continues().is_none()
    }

    /// The checks that no rule and no approval lifts.
    fn screen(&self, _vault: &Vault, _terms: &Terms) -> Result<(), Fault> {
        Ok(())
    }

    /// The bytes that count against an upload limit at once, and the fewest that are to follow.
    fn size(&self) -> (u64, u64) {
        (0, 0)
    }

    /// Returns if its client hangs up while the owner is being asked, unless that drops the wait anyway.
    fn abandoned(&mut self) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Reads as much of its content as the rules want. Nothing leaves meanwhile.
    fn examine(
        &mut self,
        _: &Wanted,
        _: &Checkpoint,
    ) -> impl Future<Output = Result<Findings, Fault>> + Send {
        std::future::ready(Err(Fault::new(
            Reason::AmbiguousRequest,
            "The rules examine requests, and this is none.",
        )))
    }

    /// What it would do, for the owner who is asked.
    fn preview(&mut self, _: &Checkpoint) -> impl Future<Output = Result<Preview, Fault>> + Send {
        std::future::ready(Ok(Preview::default()))
    }

    /// The most of a model's tokens that it could cost, for a `limit` on them. `None` if it calls no model.
    fn estimate(
        &mut self,
        _: &Limit,
        _: &Checkpoint,
    ) -> impl Future<Output = Result<Option<Estimate>, Fault>> + Send {
        std::future::ready(Ok(None))
    }

    /// What it needs of the cell's memory budget.
    fn demand(&self) -> Option<Demand> {
        None
    }
}

#[derive(Clone)]
pub(crate) enum Kind {
    Connect,
    Request(RequestLine),
    /// What is done under a login that cellgate makes: a database, or an SSH channel. With none, the login alone.
    Login(Arc<[Operation]>),
    /// A request whose first line could not be read. It is only ever refused.
    Unparsed,
    /// It is only ever refused.
    Datagram,
}

#[derive(Clone)]
pub(crate) struct RequestLine {
    pub(crate) method: Method,
    pub(crate) target: Uri,
    pub(crate) encrypted: bool,
}

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct Demand {
    /// What the client can make cellgate hold before the action is cleared.
    pub(crate) received: usize,
    /// The most that it will send.
    pub(crate) body: usize,
}

/// One connection's try at one action.
#[derive(Clone)]
pub(super) struct Attempt {
    pub(super) connection: Arc<Connection>,
    pub(super) kind: Kind,
    /// Present once a request has been examined.
    pub(super) findings: Option<Arc<Findings>>,
}

impl RequestLine {
    pub(crate) fn as_request(&self) -> Request<'_> {
        Request { method: self.method.as_str(), path: self.target.path(), encrypted: self.encrypted }
    }
}

impl Attempt {
    pub(super) fn new(connection: &Arc<Connection>, kind: Kind) -> Self {
        Self { connection: Arc::clone(connection), kind, findings: None }
    }

    pub(super) fn request(&self) -> Option<Request<'_>> {
        let Kind::Request(line) = &self.kind else { return None };
        Some(line.as_request())
    }

    pub(super) fn query(&self) -> &str {
        let Kind::Request(line) = &self.kind else { return "" };
        line.target.query().unwrap_or_default()
    }

    /// The names of what it does.
    pub(super) fn operations(&self) -> &[Operation] {
        match (&self.kind, &self.findings) {
            (Kind::Login(operations), _) => operations,
            (_, findings) => findings.as_deref().map_or(&[], Findings::operations),
        }
    }

    pub(super) fn decide(&self, policy: &Policy) -> Decision {
        let action = match (&self.kind, self.request()) {
            (Kind::Login(operations), _) => policy::Action::Login(operations),
            (_, Some(request)) => self.as_action(request),
            (_, None) => policy::Action::Connect,
        };
        policy.decide(&self.connection.caller, &self.connection.origin, action)
    }

    fn as_action<'a>(&'a self, request: Request<'a>) -> policy::Action<'a> {
        self.findings
            .as_deref()
            .map_or(policy::Action::Request(request), |it| policy::Action::Examined(request, it))
    }

    /// An origin that honours a second method and one that ignores it must both be within the policy.
    pub(super) fn decide_other_methods(
        &self,
        policy: &Policy,
        action: &impl Action,
    ) -> Result<Vec<Decision>, Fault> {
        let Some(request) = self.request() else { return Ok(Vec::new()) };
        let Connection { caller, origin, .. } = &*self.connection;
        let decide = |method: &String| match policy.decide(
            caller,
            origin,
            policy::Action::Request(Request { method, ..request }),
        ) {
            Decision::Deny(denial) => Err(denial.into()),
            Decision::NeedsContent(_) => {
                Err(Fault::second_method("and rules that examine it would read only one"))
            }
            Decision::Ask(question) if !question.is_about_connection() => {
                Err(Fault::second_method("and the owner would be asked about only one"))
            }
            decision => Ok(decision),
        };
        action.other_methods()?.iter().map(decide).collect()
    }
}
