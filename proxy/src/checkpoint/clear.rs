//! The one way through the checkpoint: decide, examine, ask, charge, record.

use std::sync::Arc;

use cellgate_policy_lang::{self as policy, Body, Content, Decision, Limit, Reason, Terms, Wanted};
use tokio::time::Instant;

use super::action::Attempt;
use super::approval::{Approval, Consulted, Waiter};
use super::clearance::Unwritten;
use super::limits::Prepaid;
use super::memory::Admission;
use super::transfer::Basis;
use super::{Action, Checkpoint, Clearance, Connection, Fault, Preview, Refusal, Transfer};
use crate::read::tokens::Estimate;

/// What one look at the policy makes of an action that it does not refuse.
enum Step {
    Allowed(Unwritten),
    Held(Box<Waiter>),
    NeedsRequests,
    Needs(Box<Reading>),
}

/// What must be read of an action before it can be decided.
enum Need {
    Findings(Wanted),
    Preview,
    Estimate(Arc<Limit>),
    /// Whether these limits, whose counts are elsewhere, have room for it.
    Room(Vec<Arc<Limit>>),
}

/// Dropping it before it has an outcome records that the client gave up.
struct Reading {
    checkpoint: Arc<Checkpoint>,
    attempt: Attempt,
    need: Need,
    has_outcome: bool,
}

/// What has been learnt of one action, over all the looks at it.
#[derive(Default)]
struct Known {
    admission: Option<Admission>,
    preview: Option<Box<Preview>>,
    estimate: Option<Option<Estimate>>,
    /// The owner's answer to this very action.
    approval: Option<Approval>,
    prepaid: Option<Prepaid>,
}

impl Checkpoint {
    /// Decides, asks, charges and records. `None` if the rules need to see the requests inside instead.
    ///
    /// The first decision is made and recorded before this returns, since hyper drops a future unpolled when its
    /// client has gone. The action is kept meanwhile, so that what was screened is what is sent.
    pub(crate) fn clear<A: Action>(
        self: Arc<Self>,
        connection: &Arc<Connection>,
        mut action: A,
    ) -> impl Future<Output = (Result<Option<Clearance>, Refusal>, A)> + use<A> {
        let mut known = Known::default();
        let mut step = self.decide(Attempt::new(connection, action.kind()), &action, &mut known);
        async move {
            let mut deadline = None;
            let cleared = loop {
                // Nothing that was waited for is acted on directly, since the policy may have been replaced.
                let attempt = match step {
                    Err(refusal) => break Err(refusal),
                    Ok(Step::NeedsRequests) => break Ok(None),
                    Ok(Step::Allowed(unwritten)) => break unwritten.written(known.admission).await.map(Some),
                    Ok(Step::Needs(reading)) => Box::pin(reading.read(&mut action, &mut known)).await,
                    Ok(Step::Held(mut waiter)) => {
                        let deadline = *deadline.get_or_insert_with(|| Instant::now() + self.patience);
                        Box::pin(waiter.wait(deadline, action.abandoned())).await.map(|approval| {
                            known.approval = approval;
                            waiter.attempt().clone()
                        })
                    }
                };
                step = attempt.and_then(|attempt| self.decide(attempt, &action, &mut known));
            };
            (cleared, action)
        }
    }

    /// All of it happens under one read lock, so a reload finds everything that the policy before it allowed.
    fn decide(
        self: &Arc<Self>,
        attempt: Attempt,
        action: &impl Action,
        known: &mut Known,
    ) -> Result<Step, Refusal> {
        let refuse = |fault| self.journal.refuse(&attempt, fault, None);
        let needs = |need| {
            let (checkpoint, attempt) = (Arc::clone(self), attempt.clone());
            Ok(Step::Needs(Box::new(Reading { checkpoint, attempt, need, has_outcome: false })))
        };
        let in_force = self.in_force.read();
        let snapshot = in_force.snapshot().map_err(refuse)?;
        let decision = attempt.decide(&snapshot.policy);
        let mut other_readings = Vec::new();
        if decision.terms().is_some() {
            other_readings = attempt.decide_other_methods(&snapshot.policy, action).map_err(refuse)?;
        }
        if !matches!(decision, Decision::Deny(_) | Decision::NeedsRequests)
            && let (None, Some(demand)) = (&known.admission, action.demand())
        {
            known.admission = Some(self.memory.admit(demand).map_err(refuse)?);
        }
        let on_tokens = decision.terms().into_iter().flat_map(Terms::limits).find(|it| it.tokens.is_some());
        if let (Some(limit), None) = (on_tokens, known.estimate) {
            return needs(Need::Estimate(Arc::clone(limit)));
        }

        let basis = match decision {
            Decision::NeedsRequests => return Ok(Step::NeedsRequests),
            Decision::NeedsContent(wanted) => return needs(Need::Findings(wanted)),
            Decision::Deny(denial) => return Err(refuse(denial.into())),
            Decision::Allow(permit) => Basis::Permit(permit),
            Decision::Ask(question) => {
                match self.approvals.consult(
                    &attempt,
                    question,
                    known.preview.as_deref(),
                    known.approval.take(),
                    action.continues().and_then(Transfer::approved),
                )? {
                    Consulted::Approved(approved) => Basis::Approved(approved),
                    Consulted::Held(waiter) => return Ok(Step::Held(waiter)),
                    Consulted::NeedsPreview => return needs(Need::Preview),
                }
            }
        };
        let terms = basis.terms();
        let is_alike = |other: &Decision| other.terms().is_some_and(|other: &Terms| other.are_same_as(terms));
        if !other_readings.iter().all(is_alike) {
            return Err(refuse(Fault::second_method("which the policy gives other terms")));
        }
        action.screen(&snapshot.vault, terms).map_err(refuse)?;

        let allowance = in_force.allowance(terms).map_err(refuse)?;
        let limits = if action.is_counted() { terms.limits() } else { &[] };
        let shared = self.limits.shared_among(limits);
        let prepaid = known.prepaid.take().filter(|prepaid| prepaid.is_for(&shared));
        if prepaid.is_none() && !shared.is_empty() {
            if let Basis::Approved(approved) = &basis {
                known.approval = Some(approved.kept());
            }
            return needs(Need::Room(shared));
        }
        let reserved = self.limits.charge(limits, known.estimate.flatten(), prepaid).map_err(refuse)?;
        if let Some(allowance) = &allowance {
            let (now, later) = action.size();
            if let Err(fault) = allowance.spend(now, later) {
                reserved.refund();
                return Err(refuse(fault));
            }
        }
        Unwritten::record(&self.journal, Arc::clone(snapshot), attempt, basis, allowance, reserved)
            .map(Step::Allowed)
    }

    /// Puts a later message of an upgraded request to the rules in force, as though it were that request's body.
    pub(crate) fn check_message(&self, transfer: &Transfer, message: &[u8]) -> Result<(), Fault> {
        let (snapshot, attempt) = (self.snapshot(), &transfer.attempt);
        let (Connection { caller, origin, .. }, Some(request)) = (&*attempt.connection, attempt.request())
        else {
            return Ok(());
        };
        let decide = |action| snapshot.policy.decide(caller, origin, action);
        let Decision::NeedsContent(wanted) = decide(policy::Action::Request(request)) else { return Ok(()) };
        let header = |name: &str| (name == "content-type").then(|| "application/json".to_owned());
        let content = Content { query: attempt.query(), header: &header, body: Body::Whole(message) };
        let findings = wanted.examine(request, &content).findings;
        match snapshot.policy.decide(caller, origin, policy::Action::Examined(request, &findings)) {
            Decision::Deny(denial) => Err(denial.into()),
            _ if findings.meet_a_restriction() => {
                let why = "This message needs the owner's approval, which a WebSocket cannot wait for.";
                Err(Fault::new(Reason::AwaitingApproval, why))
            }
            _ => Ok(()),
        }
    }
}

impl Reading {
    /// Gives the attempt to decide again.
    async fn read(
        mut self: Box<Self>,
        action: &mut impl Action,
        known: &mut Known,
    ) -> Result<Attempt, Refusal> {
        let Self { checkpoint, attempt, need, has_outcome } = &mut *self;
        let read = match need {
            Need::Findings(wanted) => {
                known.preview = None;
                action.examine(wanted, checkpoint).await.map(|it| attempt.findings = Some(Arc::new(it)))
            }
            Need::Preview => action.preview(checkpoint).await.map(|it| known.preview = Some(Box::new(it))),
            Need::Estimate(limit) => {
                action.estimate(limit, checkpoint).await.map(|it| known.estimate = Some(it))
            }
            Need::Room(limits) => checkpoint
                .limits
                .prepay(limits, known.estimate.flatten())
                .await
                .map(|it| known.prepaid = Some(it)),
        };
        *has_outcome = true;
        read.map(|()| attempt.clone()).map_err(|fault| checkpoint.journal.refuse(attempt, fault, None))
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        if !self.has_outcome {
            let why = match self.need {
                Need::Room(_) => {
                    "The request was given up before its limits had been checked, so none of it was sent."
                }
                _ => "The request was given up before its body had been examined, so none of it was sent.",
            };
            self.checkpoint.journal.refuse(&self.attempt, Fault::new(Reason::AmbiguousRequest, why), None);
        }
    }
}
