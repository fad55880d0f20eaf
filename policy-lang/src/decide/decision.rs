//! A policy's three answers. Each is made only by the evaluator, and none can be turned into another.

use std::sync::Arc;

use super::{Denial, Terms};
use crate::Wanted;

/// What a policy says about an [`Action`](super::Action).
#[derive(Debug)]
#[must_use]
pub enum Decision {
    /// It may go ahead.
    Allow(Permit),
    /// It may go ahead once the owner approves.
    Ask(Question),
    /// It may not.
    Deny(Denial),
    /// The rules look at what is inside it, so each request must be decided instead.
    NeedsRequests,
    /// The rules look at its query or its body, which must be examined first.
    NeedsContent(Wanted),
}

/// Proof that the policy allows one connection or request without asking. It cannot be cloned.
#[derive(Debug)]
pub struct Permit(pub(super) Terms);

/// What to put to the owner. It never becomes a [`Permit`]: it counts only beside the owner's answer.
#[derive(Debug)]
pub struct Question {
    pub(super) rule: Arc<str>,
    pub(super) is_about_connection: bool,
    pub(super) terms: Terms,
}

impl Decision {
    /// The terms on which it would go ahead, with the owner's approval if need be.
    pub fn terms(&self) -> Option<&Terms> {
        match self {
            Self::Allow(permit) => Some(permit.terms()),
            Self::Ask(question) => Some(question.terms()),
            Self::Deny(_) | Self::NeedsRequests | Self::NeedsContent(_) => None,
        }
    }
}

impl Permit {
    /// The terms on which it is allowed.
    pub fn terms(&self) -> &Terms {
        &self.0
    }
}

impl Question {
    /// The rule that asks, or the place of `unmatched = "ask"`.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Whether the rule asks about all that the program sends to this host and port, whatever the request.
    pub fn is_about_connection(&self) -> bool {
        self.is_about_connection
    }

    /// The terms that would hold once it is approved.
    pub fn terms(&self) -> &Terms {
        &self.terms
    }
}
