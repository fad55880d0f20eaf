//! A reason to refuse, before it has been recorded.

use std::error::Error;
use std::fmt::Display;
use std::iter;
use std::net::IpAddr;
use std::time::Duration;

use cellgate_policy_lang::{Denial, Flaw, Operation, Origin, Reason};
use cellgate_vault_adapter::VaultError;

/// The remedy for whatever cannot work while cellgate reads it.
pub(crate) const PASS_THROUGH: &str = "To pass it through unopened, the owner could add `inspect = false` to its \
    rule, provided that no rule for it has a `secret`, or a key that looks at requests.";

#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) reason: Reason,
    pub(crate) rule: Option<String>,
    /// For the agent and the owner alike.
    pub(crate) explanation: String,
    /// Replaces the explanation for the owner, where it says more than a cell should learn.
    pub(crate) for_owner: Option<String>,
    /// The resolved address, where that is what was refused.
    pub(crate) address: Option<IpAddr>,
    /// The id of the question that the owner was asked about it.
    pub(crate) question: Option<Box<str>>,
    /// Boxed, since few faults have one and every `Result` has room for it.
    pub(crate) hint: Option<Box<Hint>>,
}

/// What a protocol may put in its own form for a refusal.
#[derive(Clone, Debug)]
pub(crate) enum Hint {
    /// A rule's conditions refused it: these operations for their own sake, and the others only went with them.
    Culprits(Vec<Operation>),
    /// A retry would pass after this long.
    RetryAfter(Duration),
    /// It could pass as plain requests.
    WithoutUpgrade,
}

impl Fault {
    pub(crate) fn new(reason: Reason, explanation: impl Into<String>) -> Self {
        Self {
            reason,
            rule: None,
            explanation: explanation.into(),
            for_owner: None,
            address: None,
            question: None,
            hint: None,
        }
    }

    pub(crate) fn about_question(reason: Reason, id: &str, rule: &str, explanation: String) -> Self {
        Self { question: Some(id.into()), rule: Some(rule.to_owned()), ..Self::new(reason, explanation) }
    }

    pub(crate) fn revoked() -> Self {
        Self::new(Reason::Revoked, "The owner has cut this cell off. Nothing more will pass.")
    }

    pub(crate) fn lapsed() -> Self {
        let why = "The gateway has lost its fleet's database, and could miss a revocation. Nothing passes until it is back.";
        Self::new(Reason::Revoked, why)
    }

    pub(crate) fn second_method(trouble: &str) -> Self {
        let why = format!(
            "A header gives this request a second method, {trouble}. Send it with the method that it means."
        );
        Self::new(Reason::AmbiguousRequest, why)
    }

    /// `place` is where the client named the other host.
    pub(crate) fn host_mismatch(origin: &Origin, place: &str) -> Self {
        let why = format!(
            "The program dialled {origin}, but its {place} does not name that. No rule lifts this check."
        );
        Self::new(Reason::HostMismatch, why)
    }

    pub(crate) fn unreachable(origin: &Origin, cause: impl Display) -> Self {
        Self::new(Reason::UpstreamUnreachable, format!("{origin} is allowed, but gave no answer: {cause}."))
    }
}

impl From<Denial> for Fault {
    fn from(denial: Denial) -> Self {
        Self::from(&denial)
    }
}

impl From<&Denial> for Fault {
    fn from(denial: &Denial) -> Self {
        Self {
            rule: denial.rule().map(str::to_owned),
            for_owner: Some(denial.to_string()),
            hint: denial.culprits().map(|culprits| Box::new(Hint::Culprits(culprits.to_vec()))),
            ..Self::new(denial.reason(), denial.explanation())
        }
    }
}

impl From<Flaw> for Fault {
    fn from(flaw: Flaw) -> Self {
        Self::new(flaw.reason(), format!("{flaw}."))
    }
}

impl From<VaultError> for Fault {
    fn from(error: VaultError) -> Self {
        let why = "The credential for this request is unavailable, so nothing was sent. The owner's log has the cause.";
        Self { for_owner: Some(error.to_string()), ..Self::new(Reason::SecretUnavailable, why) }
    }
}

/// An error and all that caused it. `io::Error::source` skips the error that it wraps; this does not.
pub(crate) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => error.source(),
    })
}

/// The innermost cause, which is the one that tells a person something.
pub(crate) fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    causes(error).last().unwrap_or(error)
}
