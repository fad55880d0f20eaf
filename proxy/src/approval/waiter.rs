//! One connection or request that is held for the owner's answer.

use std::sync::Arc;

use cellgate_policy_lang::Reason;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{Approvals, Open, Pass, rejected};
use crate::fault::Fault;
use crate::journal::Attempt;
use crate::refusal::Refusal;

/// Why an attempt does not go ahead at once.
pub(crate) enum Halt {
    Refused(Refusal),
    Held(Box<Waiter>),
}

/// Dropping it before it has an outcome records that the client gave up.
pub(crate) struct Waiter {
    approvals: Arc<Approvals>,
    attempt: Attempt,
    pass: Pass,
    rule: String,
    approved: watch::Receiver<Option<bool>>,
    /// Subscribed while the policy that asked is still in force, so that no change is missed.
    policy_changed: watch::Receiver<()>,
    has_outcome: bool,
}

impl Waiter {
    pub(super) fn new(approvals: &Arc<Approvals>, attempt: &Attempt, open: &Open) -> Self {
        Self {
            approvals: Arc::clone(approvals),
            attempt: attempt.clone(),
            pass: open.pass.clone(),
            rule: open.shown.rule.clone(),
            approved: open.approved.subscribe(),
            policy_changed: approvals.policy_changed.subscribe(),
            has_outcome: false,
        }
    }

    pub(crate) fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Waits, and calls `decide` whenever the owner approves or the policy changes. An approval is never
    /// acted on directly, since the policy that asked may no longer be in force.
    pub(crate) async fn settle<T>(
        mut self: Box<Self>,
        mut decide: impl FnMut(Option<Pass>) -> Result<T, Halt>,
    ) -> Result<T, Refusal> {
        let deadline = Instant::now() + self.approvals.patience;
        loop {
            let answer = tokio::select! {
                biased;
                answer = self.approved.wait_for(Option::is_some) => Ok(answer.ok().and_then(|answer| *answer)),
                _ = self.policy_changed.changed() => Ok(None),
                () = sleep_until(deadline) => Err(()),
            };
            self.has_outcome = true;
            let pass = match answer {
                Ok(Some(true)) => Some(self.pass.clone()),
                Ok(None) => None,
                Ok(Some(false)) => return Err(self.refuse(rejected(&self.pass.id, &self.rule))),
                Err(()) => return Err(self.refuse(self.unanswered("in time"))),
            };
            self = match decide(pass) {
                Ok(cleared) => return Ok(cleared),
                Err(Halt::Refused(refusal)) => return Err(refusal),
                Err(Halt::Held(again)) => again,
            };
        }
    }

    fn unanswered(&self, when: &str) -> Fault {
        let id = &self.pass.id;
        let why = format!(
            "It needs the owner's approval, which did not come {when}. The question stays open: after \
             `cellgate approve {id}`, a retry passes."
        );
        Fault::about_question(Reason::AwaitingApproval, id, &self.rule, why)
    }

    fn refuse(&self, fault: Fault) -> Refusal {
        self.approvals.journal.refuse(&self.attempt, fault)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if !self.has_outcome {
            self.refuse(self.unanswered("before the connection ended"));
        }
    }
}
