//! A loaded policy, and what it declares besides its decisions.

use std::sync::Arc;

use crate::advice::TestCase;
use crate::rule::Programs;
use crate::rule_set::RuleSet;
use crate::source::Place;
use crate::{CellSettings, Diagnostics, Host, Secret, Selector, SelectorKind, Source, UpstreamSettings};

/// A checked policy. It never changes, and holds no secret's value.
#[derive(Debug)]
pub struct Policy {
    pub(crate) sources: Vec<Arc<Source>>,
    pub(crate) rules: Arc<RuleSet>,
    pub(crate) selectors: Vec<Selector>,
    pub(crate) mentions: Vec<(Selector, Place)>,
    pub(crate) secrets: Vec<Arc<Secret>>,
    pub(crate) secret_places: Vec<(String, Place)>,
    pub(crate) tests: Vec<TestCase>,
    pub(crate) cell: CellSettings,
    pub(crate) upstream: UpstreamSettings,
    pub(crate) log: crate::LogSettings,
    pub(crate) load_warnings: Diagnostics,
}

impl Policy {
    /// The files and presets that it was read from, the owner's own file first.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter().map(Arc::as_ref)
    }

    /// Every distinct entry of `programs`, other than `"*"`.
    pub fn selectors(&self) -> &[Selector] {
        &self.selectors
    }

    /// Whether some rule allows programs that it does not name: by `"*"`, a glob or `children`.
    pub fn allows_unnamed_programs(&self) -> bool {
        self.rules.iter().filter(|rule| !rule.is_deny()).any(|rule| match &rule.covers.programs {
            Programs::Named { selectors, children } => {
                *children || selectors.iter().any(|selector| matches!(selector.kind(), SelectorKind::Glob))
            }
            Programs::Any => true,
        })
    }

    /// `FILE:LINE` of each use of `selector` outside presets.
    pub fn mentions_of(&self, selector: &Selector) -> Vec<String> {
        self.mentions
            .iter()
            .filter(|(used, _)| used == selector)
            .map(|(_, place)| place.to_string())
            .collect()
    }

    /// Every declared secret, by name.
    pub fn secrets(&self) -> &[Arc<Secret>] {
        &self.secrets
    }

    /// The secrets that some rule can send to `host`, for any program and port.
    pub fn secrets_bound_to(&self, host: &Host) -> Vec<Arc<Secret>> {
        let grants = self.rules.for_host(host).filter_map(|found| found.rule.terms.grant.as_ref());
        let mut secrets: Vec<_> = grants.map(|grant| grant.secret().clone()).collect();
        secrets.sort_by(|a, b| a.name().cmp(b.name()));
        secrets.dedup_by(|a, b| a.name() == b.name());
        secrets
    }

    /// The `[cell]` table.
    pub fn cell(&self) -> &CellSettings {
        &self.cell
    }

    /// The `[log]` table.
    pub fn log(&self) -> &crate::LogSettings {
        &self.log
    }

    /// The `[upstream]` table.
    pub fn upstream(&self) -> &UpstreamSettings {
        &self.upstream
    }
}
