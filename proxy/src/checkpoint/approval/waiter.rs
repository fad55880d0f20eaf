//! One connection or request that is held for the owner's answer.

use std::sync::Arc;

use cellgate_policy_lang::Reason;
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::{Approval, Approvals, Open, rejected};
use crate::checkpoint::action::Attempt;
use crate::checkpoint::{Fault, Refusal};

const ABANDONED: &str = "before the connection ended";

/// Dropping it before it has an outcome records that the client gave up.
pub(in crate::checkpoint) struct Waiter {
    approvals: Arc<Approvals>,
    attempt: Attempt,
    id: String,
    rule: String,
    answered: watch::Receiver<Option<Option<Approval>>>,
    /// Subscribed while the policy that asked is still in force, so that no change is missed.
    policy_changed: watch::Receiver<()>,
    has_outcome: bool,
}

impl Waiter {
    pub(super) fn new(approvals: &Arc<Approvals>, attempt: &Attempt, open: &Open) -> Self {
        Self {
            approvals: Arc::clone(approvals),
            attempt: attempt.clone(),
            id: open.shown.id.clone(),
            rule: open.shown.rule.clone(),
            answered: open.answered.subscribe(),
            policy_changed: approvals.policy_changed.subscribe(),
            has_outcome: false,
        }
    }

    pub(in crate::checkpoint) fn attempt(&self) -> &Attempt {
        &self.attempt
    }

    /// Returns when the attempt is to be decided again: with the owner's approval, or under another policy.
    pub(in crate::checkpoint) async fn wait(
        &mut self,
        deadline: Instant,
        abandoned: impl Future<Output = ()>,
    ) -> Result<Option<Approval>, Refusal> {
        let answer = tokio::select! {
            biased;
            () = abandoned => Err(ABANDONED),
            answer = self.answered.wait_for(Option::is_some) => Ok(answer.ok().and_then(|answer| answer.clone())),
            _ = self.policy_changed.changed() => Ok(None),
            () = sleep_until(deadline) => Err("in time"),
        };
        self.has_outcome = true;
        match answer {
            Ok(Some(None)) => Err(self.refuse(rejected(&self.id, &self.rule))),
            Ok(approval) => Ok(approval.flatten()),
            Err(when) => Err(self.refuse(self.unanswered(when))),
        }
    }

    fn unanswered(&self, when: &str) -> Fault {
        let id = &self.id;
        let why = format!(
            "It needs the owner's approval, which did not come {when}. The question stays open: after \
             `cellgate approve {id}`, the same request passes."
        );
        Fault::about_question(Reason::AwaitingApproval, id, &self.rule, why)
    }

    fn refuse(&self, fault: Fault) -> Refusal {
        self.approvals.journal.refuse(&self.attempt, fault, None)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        if !self.has_outcome {
            self.refuse(self.unanswered(ABANDONED));
        }
    }
}
