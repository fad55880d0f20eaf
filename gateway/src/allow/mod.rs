//! Rules that the owner adds while they work: `cellgate allow`, and the same from a cell's terminal.

mod request;
mod saved;

use std::path::PathBuf;
use std::sync::Arc;

use cellgate_audit::ADDED;
use cellgate_policy_lang::{Addition, Policy};

pub(crate) use self::request::what_stays;
pub use self::request::{Added, Allow, Allowed, Consent};
pub use self::saved::{SavedRules, project_of};
use crate::error::GatewayError;

/// All that a cell's policy has besides its files.
#[derive(Clone, Default)]
pub(crate) struct Additions {
    /// `None` if the cell has nowhere to keep any.
    pub(crate) saved: Option<SavedRules>,
    /// The project that a `run` works in.
    pub(crate) project: Option<PathBuf>,
    pub(crate) observes: bool,
    /// For the cell's life.
    pub(crate) session: Vec<String>,
}

impl Additions {
    pub(crate) fn new(saved: Option<SavedRules>, project: Option<PathBuf>, observes: bool) -> Self {
        Self { saved, project, observes, session: Vec::new() }
    }

    /// It blocks.
    pub(crate) fn applied_to(&self, base: &Arc<Policy>) -> Result<Arc<Policy>, GatewayError> {
        let mut policy = Arc::clone(base);
        if let Some(saved) = &self.saved
            && let Some(text) = saved.read()?
        {
            policy = Arc::new(policy.with_rules(&format!("{ADDED}{}", saved.path().display()), &text)?);
        }
        if !self.session.is_empty() {
            let text = format!("version = 1\n\n{}", self.session.join("\n"));
            policy = Arc::new(policy.with_rules(&format!("{ADDED}this-run"), &text)?);
        }
        Ok(if self.observes { Arc::new(policy.observing()) } else { policy })
    }

    pub(crate) fn with(&self, rule: &Addition) -> Self {
        let (mut more, rule) = (self.clone(), rule.to_string());
        more.session.extend((!self.session.contains(&rule)).then_some(rule));
        more
    }
}
