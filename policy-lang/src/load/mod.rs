//! Text to policy: `files` finds the sources, `draft` gathers their tables, and `link` joins them.

mod conditions;
mod draft;
mod files;
mod limits;
mod link;
mod log;
mod reactions;
mod rules;
mod settings;
mod test_cases;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use self::files::Loader;
use crate::{Diagnostics, Policy};

impl Policy {
    /// Reads a policy file and what it includes. The error holds every mistake found.
    pub fn load(path: &Path) -> Result<Self, Diagnostics> {
        Self::from_sources(Some(path), &[])
    }

    /// Joins a policy file and built-in presets. With neither, the policy denies everything.
    pub fn from_sources(file: Option<&Path>, presets: &[String]) -> Result<Self, Diagnostics> {
        Loader::default().load(file, presets)
    }

    /// The same, with the cell's paths and programs starting at `project` in place of the working directory.
    pub fn of_project(project: &Path, file: &Path, presets: &[String]) -> Result<Self, Diagnostics> {
        Loader::default().in_project(Some(project)).load(Some(file), presets)
    }

    /// As [`Self::from_sources`], with `text` in place of the file's content.
    pub fn from_text(name: &Path, text: &str, presets: &[String]) -> Result<Self, Diagnostics> {
        let mut loader = Loader::default();
        loader.add_text(name, text.to_owned(), None);
        loader.load(None, presets)
    }

    /// The policy that once had these `texts`, by [`Source::path`](crate::Source::path). No file is read.
    pub fn from_snapshot(
        project: Option<&Path>,
        file: Option<&Path>,
        presets: &[String],
        texts: BTreeMap<PathBuf, String>,
    ) -> Result<Self, Diagnostics> {
        Loader::of_snapshot(texts).in_project(project).load(file, presets)
    }

    /// Joins texts that name no file of this machine's.
    pub(crate) fn from_gateway(texts: impl Iterator<Item = String>) -> Result<Self, Diagnostics> {
        let mut loader = Loader::default();
        texts.for_each(|text| loader.add_unfiled("the gateway's policy", text));
        loader.finish()
    }

    /// Reads a text that is no file of the policy's.
    pub(crate) fn unfiled(name: &str, text: &str) -> Result<Self, Diagnostics> {
        let mut loader = Loader::default();
        loader.add_unfiled(name, text.to_owned());
        loader.finish()
    }

    /// Reads a text that was sent to the API, and no file. It is fit for use only after [`Self::under_ceiling`].
    pub fn of_tenant(text: &str) -> Result<Self, Diagnostics> {
        Loader::of_tenant(text).finish()
    }

    /// Reads `text` as though it were the file `name`.
    pub fn parse(name: &Path, text: &str) -> Result<Self, Diagnostics> {
        Self::from_text(name, text, &[])
    }
}
