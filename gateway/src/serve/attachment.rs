//! What the owner asks for in attaching a cell, and what they are told.

use std::path::PathBuf;

use cellgate_policy_lang::{DnsName, Host};
use serde::{Deserialize, Serialize};

use crate::control::Kit;
use crate::error::{GatewayError, Problem};
use crate::{CellName, PolicySource, Source};

/// A sandbox for `serve` to become the way out of.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Attachment {
    /// The cell's name.
    pub name: CellName,
    /// What it may reach.
    pub policy: PolicySource,
    /// Where its traffic comes from.
    pub source: Source,
    /// By default, named after the cell, in the state directory.
    pub log: Option<PathBuf>,
    /// What the cell's resolver appends to names.
    pub search_domains: Vec<String>,
    /// By default, a share of the gateway's descriptors.
    pub most_connections: Option<u32>,
}

/// A cell that has been attached.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Attached {
    /// Its name.
    pub name: String,
    /// Where its traffic comes from, with any port that the gateway chose.
    pub source: String,
    /// Where its records go.
    pub log: PathBuf,
    /// What to put into it.
    pub kit: Kit,
    /// Rules that can never match, and the like.
    pub warnings: Vec<String>,
}

impl Attachment {
    /// With the default log and limits.
    pub fn new(name: CellName, policy: PolicySource, source: Source) -> Self {
        Self { name, policy, source, log: None, search_domains: Vec::new(), most_connections: None }
    }

    /// `serve` has a working directory of its own.
    pub(crate) fn with_absolute_paths(self) -> Self {
        let log = self.log.map(|log| std::path::absolute(&log).unwrap_or(log));
        Self { policy: self.policy.absolute(), log, ..self }
    }

    pub(super) fn search_domains(&self) -> Result<Vec<DnsName>, GatewayError> {
        let parse = |text: &String| match text.parse() {
            Ok(Host::Name(name)) => Ok(name),
            _ => Err(Problem::BadSearchDomain(text.clone()).into()),
        };
        self.search_domains.iter().map(parse).collect()
    }
}
