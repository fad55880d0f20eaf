//! A loaded policy, and what it declares besides its decisions.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::agent::Agent;
use crate::limit::{Limit, Limits};
use crate::rule::{Effect, Programs, Rule};
use crate::rule_set::RuleSet;
use crate::sign::{Reaction, Reactions, Sign};
use crate::source::Location;
use crate::target::TestCase;
use crate::{
    Caller, CellSettings, Diagnostics, Host, Origin, Secret, Selector, SelectorKind, Source, UpstreamSettings,
};

/// A checked policy. It never changes, and holds no secret's value.
#[derive(Clone, Debug)]
pub struct Policy {
    pub(crate) sources: Vec<Arc<Source>>,
    /// Rules that the owner added outside those.
    pub(crate) additions: Vec<Arc<Source>>,
    /// Includes that led to a file which had been read already.
    pub(crate) repeats: Vec<PathBuf>,
    pub(crate) rules: Arc<RuleSet>,
    pub(crate) limits: Limits,
    pub(crate) reactions: Reactions,
    pub(crate) selectors: Vec<Selector>,
    pub(crate) mentions: Vec<(Selector, Location)>,
    pub(crate) secrets: Vec<Arc<Secret>>,
    pub(crate) secret_places: Vec<(String, Location)>,
    pub(crate) known_hosts_place: Option<Location>,
    pub(crate) tests: Vec<TestCase>,
    pub(crate) cell: CellSettings,
    /// For a tenant: the `[cell]` tables that are in force in place of those in `sources`.
    pub(crate) imposed_cell_tables: Option<Vec<toml::Table>>,
    pub(crate) upstream: UpstreamSettings,
    pub(crate) log: crate::LogSettings,
    pub(crate) load_warnings: Diagnostics,
}

impl Policy {
    /// The files and presets that it was read from, the owner's own file first.
    pub fn sources(&self) -> impl Iterator<Item = &Source> {
        self.sources.iter().map(Arc::as_ref)
    }

    /// Every path that loading it followed. Whoever can change what one leads to can change the policy.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.sources().filter_map(Source::path).chain(self.repeats.iter().map(PathBuf::as_path))
    }

    /// The agents whose presets it has.
    pub fn agents(&self) -> impl Iterator<Item = &'static Agent> {
        let presets = || self.sources().filter(|it| it.path().is_none()).map(Source::name);
        Agent::all().filter(move |agent| presets().any(|it| it.strip_prefix("preset:") == Some(agent.preset)))
    }

    /// Whether an agent's preset expects this to be refused, so that it is logged and not announced.
    pub fn expects_denial(&self, caller: &Caller, host: &str, path: Option<&str>) -> bool {
        let Caller::Known(program) = caller else { return false };
        self.agents().any(|agent| agent.expects_denial(program, host, path))
    }

    /// The hosts of its `[[allow]]` rules, each once: those with a secret first.
    pub fn allowed_hosts(&self) -> Vec<String> {
        let mut rules: Vec<_> = self.rules.iter().filter(|rule| rule.effect == Effect::Allow).collect();
        rules.sort_by_key(|rule| rule.treatment.grant.is_none());
        let mut seen = std::collections::HashSet::new();
        let hosts = rules.iter().flat_map(|rule| &rule.covers.hosts).map(ToString::to_string);
        hosts.filter(|host| seen.insert(host.clone())).collect()
    }

    /// Every distinct entry of `programs`, other than `"*"`.
    pub fn selectors(&self) -> &[Selector] {
        &self.selectors
    }

    /// Whether some rule allows programs that it does not name: by `"*"`, a glob or `children`.
    pub fn allows_unnamed_programs(&self) -> bool {
        let allows_unnamed = |rule: &Rule| match &rule.covers.programs {
            Programs::Named { selectors, children } => {
                *children || selectors.iter().any(|selector| matches!(selector.kind(), SelectorKind::Glob))
            }
            Programs::Any => true,
        };
        self.rules.for_unmatched().is_some()
            || self.rules.iter().filter(|rule| !rule.is_deny()).any(allows_unnamed)
    }

    /// Whether this name stands for `unmatched`, and not for a rule.
    pub fn is_for_unmatched(&self, rule: &str) -> bool {
        self.rules.for_unmatched().is_some_and(|unmatched| *unmatched.name == *rule)
    }

    /// The rules that apply only where a cell can tell its programs apart.
    pub fn rules_naming_programs(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().filter(|rule| rule.covers.programs != Programs::Any).map(|rule| &*rule.name)
    }

    /// Whether some `[[allow]]` or `[[ask]]` means `host`, as opposed to covering it among all names.
    pub fn names(&self, host: &Host) -> bool {
        self.rules.for_host(host).any(|found| !found.rule.is_deny() && !found.pattern.is_open_to_strangers())
    }

    /// Whether a `[[deny]]`, `[[ask]]` or `[[limit]]` for `origin` names a program that `earlier` did not. A caller
    /// that was identified under `earlier` may be that program without showing it.
    pub fn restricts_a_program_unknown_to(&self, earlier: &Self, origin: &Origin) -> bool {
        let is_new = |selector: &Selector| earlier.selectors.binary_search(selector).is_err();
        let rules = self.rules.for_host(&origin.host).map(|found| found.rule);
        let rules = rules.filter(|rule| rule.effect != Effect::Allow).map(|rule| &rule.covers);
        let limits = self.limits().iter().map(|limit| &limit.covers);
        rules.chain(limits.filter(|it| it.hosts.iter().any(|host| host.matches(&origin.host)))).any(|covers| {
            covers.port(origin.port)
                && matches!(&covers.programs, Programs::Named { selectors, .. } if selectors.iter().any(is_new))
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
        let grants = self.rules.for_host(host).filter_map(|found| found.rule.treatment.grant.as_ref());
        let mut secrets: Vec<_> = grants.map(|grant| grant.secret().clone()).collect();
        secrets.sort_by(|a, b| a.name().cmp(b.name()));
        secrets.dedup_by(|a, b| a.name() == b.name());
        secrets
    }

    /// Each `[[limit]]`.
    pub fn limits(&self) -> &[Arc<Limit>] {
        &self.limits.0
    }

    /// Whether some `[[on]]` asks for this.
    pub fn reacts(&self, sign: Sign, reaction: Reaction) -> bool {
        self.reactions.0.contains(&(sign, reaction))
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
