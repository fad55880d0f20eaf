//! Where a cell's policy is read from, at its start and at each reload.

use std::fmt;
use std::path::PathBuf;

use aws_lc_rs::digest::{Context, SHA256};
use cellgate_policy_lang::{Policy, Selector};
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};

/// A policy file and presets. With neither, the policy denies everything.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PolicySource {
    file: Option<PathBuf>,
    presets: Vec<String>,
}

impl PolicySource {
    /// A relative `file` is read from the working directory of the process that loads it.
    pub fn new(file: Option<PathBuf>, presets: Vec<String>) -> Self {
        Self { file, presets }
    }

    /// The error holds every mistake found.
    pub fn load(&self) -> Result<Policy, GatewayError> {
        let policy = Policy::from_sources(self.file.as_deref(), &self.presets);
        Ok(policy.map_err(|mistakes| Problem::Policy(mistakes.to_string()))?)
    }

    /// For another process to load.
    pub(crate) fn absolute(&self) -> Self {
        let file = self.file.as_ref().map(|file| std::path::absolute(file).unwrap_or_else(|_| file.clone()));
        Self { file, presets: self.presets.clone() }
    }
}

impl fmt::Display for PolicySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.iter().map(|file| file.display().to_string());
        let all: Vec<String> = file.chain(self.presets.iter().map(|name| format!("preset:{name}"))).collect();
        f.pad(&all.join(" "))
    }
}

/// Stands for the text of the owner's files together with `more`. Presets come with the binary, and are left out.
pub(crate) fn fingerprint(policy: &Policy, more: &str) -> String {
    let files = policy.sources().filter(|source| source.path().is_some());
    digest_of(files.map(|source| source.text()).chain([more]))
}

/// Stands for the programs that a policy names. A paired machine must have told its own apart by the same list.
pub(crate) fn edition(policy: &Policy) -> String {
    digest_of(policy.selectors().iter().map(Selector::as_str))
}

fn digest_of<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let mut digest = Context::new(&SHA256);
    for text in texts {
        digest.update(&text.len().to_be_bytes());
        digest.update(text.as_bytes());
    }
    hex::encode(digest.finish().as_ref().split_at(16).0)
}
