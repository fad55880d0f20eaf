//! Rules that the owner adds to a policy from outside its files.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::proposal::{exact_program, exact_request};
use crate::diagnostic::Mistake;
use crate::rule::{Effect, Rule};
use crate::rule_set::RuleSet;
use crate::source::Location;
use crate::syntax::document::Report;
use crate::text::{listed, toml_string};
use crate::{Caller, Diagnostics, Policy, Request, Source, special_addresses};

/// One rule, with no secret. It displays as TOML.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Addition {
    /// An entry of `hosts`.
    pub host: String,
    /// Its `ports`.
    pub ports: Vec<u16>,
    /// An entry of `programs`. `None` is every program.
    pub program: Option<String>,
    /// A method, and each reading of a path. `None` is every request.
    pub request: Option<(String, Vec<String>)>,
    /// The private addresses that the host may lead to.
    pub addresses: Vec<IpAddr>,
    /// `inspect = false`.
    pub passes_https: bool,
    /// `[[ask]]`, in place of `[[allow]]`.
    pub asks: bool,
}

impl Addition {
    /// Narrows it to the program of `caller`, if an entry of `programs` can pick just that.
    #[must_use]
    pub fn for_caller(self, caller: &Caller) -> Self {
        Self { program: exact_program(caller).ok().filter(|program| program != "*"), ..self }
    }

    /// Narrows it to one request, or says why no rule can.
    pub fn for_request(self, request: Request<'_>) -> Result<Self, &'static str> {
        Ok(Self { request: Some(exact_request(request)?), ..self })
    }

    /// Several, as TOML.
    pub fn joined(rules: &[Self]) -> String {
        rules.iter().map(Self::to_string).collect::<Vec<_>>().join("\n")
    }

    /// What an address is set aside for, unless it is public.
    pub fn purpose_of(address: IpAddr) -> Option<&'static str> {
        special_addresses::purpose(address.to_canonical())
    }
}

impl fmt::Display for Addition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "[[{}]]", if self.asks { "ask" } else { "allow" })?;
        writeln!(f, "programs = [{}]", toml_string(self.program.as_deref().unwrap_or("*")))?;
        writeln!(f, "hosts = [{}]", toml_string(&self.host))?;
        writeln!(f, "ports = [{}]", listed(&self.ports))?;
        if let Some((method, paths)) = &self.request {
            let paths = listed(paths.iter().map(|path| toml_string(path)));
            writeln!(f, "methods = [{}]\npaths = [{paths}]", toml_string(method))?;
        }
        if !self.addresses.is_empty() {
            writeln!(f, "addresses = [{}]", listed(self.addresses.iter().map(|ip| format!("\"{ip}\""))))?;
        }
        if self.passes_https {
            writeln!(f, "inspect = false")?;
        }
        Ok(())
    }
}

impl Policy {
    /// The same policy, with the rules in `text` too. No file is read again. `name` must be new to it.
    pub fn with_rules(&self, name: &str, text: &str) -> Result<Self, Diagnostics> {
        let (added, empty) = (Self::unfiled(name, text)?, Self::from_sources(None, &[])?);
        let has_more = !added.secrets.is_empty()
            || added.sources.len() > 1
            || !added.limits().is_empty()
            || !added.reactions.0.is_empty()
            || added.rules.for_unmatched().is_some()
            || (&added.cell, &added.log) != (&empty.cell, &empty.log);
        if has_more {
            let report = Report::default();
            let mistake =
                Mistake::new(format!("{name} has more than rules"), "move the rest to a policy file");
            report.push(mistake.error_near(None));
            return Err(report.into_diagnostics());
        }
        let rules = self.rules.iter().chain(added.rules.iter()).cloned().collect();
        let selectors: BTreeSet<_> = self.selectors.iter().chain(&added.selectors).cloned().collect();
        Ok(Self {
            rules: Arc::new(RuleSet::new(rules, self.rules.for_unmatched().cloned())),
            selectors: selectors.into_iter().collect(),
            additions: [self.additions.clone(), added.sources].concat(),
            ..self.clone()
        })
    }

    /// What [`Self::with_rules`] has added.
    pub fn additions(&self) -> impl Iterator<Item = &Source> {
        self.additions.iter().map(Arc::as_ref)
    }

    /// The same policy with `unmatched = "observe"`.
    #[must_use]
    pub fn observing(&self) -> Self {
        let place = Location { source: Source::new(String::new(), None, String::new()), span: 0..0 };
        self.with_unmatched(Rule::for_unmatched("--observe".to_owned(), place, Effect::Allow))
    }

    /// The same policy, except that it denies what it would only observe.
    #[must_use]
    pub fn enforcing(&self) -> Self {
        self.with_unmatched(self.rules.for_unmatched().filter(|rule| rule.is_ask()).cloned())
    }

    fn with_unmatched(&self, unmatched: Option<Rule>) -> Self {
        Self {
            rules: Arc::new(RuleSet::new(self.rules.iter().cloned().collect(), unmatched)),
            ..self.clone()
        }
    }
}
