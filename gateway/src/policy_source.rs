//! Where a cell's policy is read from, at its start and at each reload.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest::{Context, SHA256};
use cellgate_certs::Roots;
use cellgate_policy_lang::{Policy, Selector};
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};

/// What a project's own policy is called.
pub const PROJECT_POLICY: &str = "cellgate.toml";
/// What a piped policy is called. It counts as lying in the caller's directory, where its paths start from.
const PIPED: &str = "(piped)";
/// More than a policy may have, so that its loader is the one to refuse it.
const MAX_PIPED: u64 = 9 << 20;
/// A change that `policy diff` cannot see, worded as it would.
pub(crate) const NEW_HOST_KEYS: &str = "Roots of trust:\n  + a change in a known_hosts file\n";
pub(crate) const NEW_ROOTS: &str = "Roots of trust:\n  + a new certificate in ca_files or SSL_CERT_FILE\n";

/// A policy file and presets. With neither, the policy denies everything.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct PolicySource {
    file: Option<PathBuf>,
    presets: Vec<String>,
    /// The file's content, if it could be read only once, by the caller.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    /// `text` was sent to the API, so it may use nothing of this machine's that `ceiling` does not grant.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_tenants: bool,
    #[serde(skip)]
    ceiling: Option<Arc<Policy>>,
    /// The project in which `file` was found. The owner did not name it, and must have accepted it.
    #[serde(skip)]
    project: Option<PathBuf>,
    /// The folder from which a project's policy was looked for, if none was found.
    #[serde(skip)]
    sought_from: Option<PathBuf>,
}

impl PolicySource {
    /// A relative `file` is read from the working directory of the process that loads it.
    pub fn new(file: Option<PathBuf>, presets: Vec<String>) -> Self {
        Self { file, presets, ..Self::default() }
    }

    /// A text that was sent to the API.
    pub fn of_tenant(text: String) -> Self {
        Self { text: Some(text), is_tenants: true, ..Self::default() }
    }

    pub(crate) fn is_tenants(&self) -> bool {
        self.is_tenants
    }

    /// What only a paired machine would act on. `policy` is what this gave.
    pub(crate) fn check_for_machines(&self, policy: &Policy) -> Result<(), GatewayError> {
        let checked = self.is_tenants.then(|| policy.check_programs_under(self.ceiling.as_deref()));
        Ok(checked.unwrap_or(Ok(()))?)
    }

    /// With the ceiling of the gateway that is to load it.
    pub(crate) fn under(self, ceiling: Option<&Arc<Policy>>) -> Self {
        Self { ceiling: ceiling.cloned(), ..self }
    }

    /// The policy of `project`, which is the one around `folder`, if it has one, and `presets`.
    pub fn around(folder: &Path, project: Option<&Path>, presets: Vec<String>) -> Self {
        match project.filter(|project| has_policy(project)) {
            Some(project) => Self::of_project(project, presets),
            None => Self { sought_from: Some(folder.to_owned()), ..Self::new(None, presets) },
        }
    }

    fn of_project(folder: &Path, presets: Vec<String>) -> Self {
        Self { project: Some(folder.to_owned()), ..Self::new(Some(folder.join(PROJECT_POLICY)), presets) }
    }

    /// Each project's policy that might have been found, had its file been there.
    pub(crate) fn missing(&self) -> impl Iterator<Item = Self> {
        let folders = self.sought_from.iter().flat_map(|folder| folder.ancestors());
        let vacant = folders.filter(|folder| !folder.join(PROJECT_POLICY).exists());
        vacant.map(|folder| Self::of_project(folder, self.presets.clone()))
    }

    pub(crate) fn project(&self) -> Option<&Path> {
        self.project.as_deref()
    }

    /// Whether it has neither a file nor a preset.
    pub fn is_empty(&self) -> bool {
        self.file.is_none() && self.presets.is_empty()
    }

    pub(crate) fn with_preset(&self, preset: String) -> Self {
        Self { presets: [self.presets.clone(), vec![preset]].concat(), ..self.clone() }
    }

    /// The error holds every mistake found.
    pub fn load(&self) -> Result<Policy, GatewayError> {
        let policy = match (&self.file, &self.text, &self.project) {
            (_, text, _) if self.is_tenants => {
                let policy = Policy::of_tenant(text.as_deref().unwrap_or_default())?;
                return Ok(policy.under_ceiling(self.ceiling.as_deref())?);
            }
            (Some(name), Some(text), _) => Policy::from_text(name, text, &self.presets),
            (Some(file), _, Some(project)) => Policy::of_project(project, file, &self.presets),
            (file, ..) => Policy::from_sources(file.as_deref(), &self.presets),
        };
        Ok(policy?)
    }

    /// For another process to load. What only this one can read, such as its input, is read now.
    pub fn for_gateway(&self) -> Result<Self, GatewayError> {
        let Some(path) = self.file.as_ref().filter(|path| is_callers_own(path)) else {
            return Ok(self.absolute());
        };
        let read = || {
            // Standard input may be a socket, or another user's pipe, which cannot be opened by name.
            let is_input = ["-", "/dev/stdin"].iter().any(|name| path == *name);
            let input: Box<dyn Read> =
                if is_input { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let text = io::read_to_string(input.take(MAX_PIPED))?;
            if text.trim().is_empty() {
                return Err(io::Error::other("it is empty. Check the command that was to write it"));
            }
            Ok(Self { file: Some(path::absolute(PIPED)?), text: Some(text), ..self.clone() })
        };
        Ok(read().map_err(|cause| Problem::PipedPolicy { path: path.clone(), cause })?)
    }

    pub(crate) fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    pub(crate) fn presets(&self) -> &[String] {
        &self.presets
    }

    /// Whether `path` is only the name of a text that was piped in.
    pub(crate) fn is_piped_as(&self, path: &Path) -> bool {
        self.text.is_some() && self.file() == Some(path)
    }

    pub(crate) fn absolute(&self) -> Self {
        let file = self.file.as_ref().map(|file| path::absolute(file).unwrap_or_else(|_| file.clone()));
        Self { file, ..self.clone() }
    }
}

/// A policy's files as they were when it was last put in force.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct LastGood {
    texts: BTreeMap<PathBuf, String>,
    /// It stands for the roots too, which are not kept.
    acceptance: String,
}

impl LastGood {
    /// `None` if there is no file that could change.
    pub(crate) fn of(source: &PolicySource, policy: &Policy, roots: &Roots) -> Option<Self> {
        source.file()?;
        let texts = policy.sources().filter_map(|it| Some((it.path()?.to_owned(), it.text().to_owned())));
        Some(Self { texts: texts.collect(), acceptance: acceptance(policy, roots) })
    }

    /// `None` if it no longer loads, or its `ca_files` have changed too.
    pub(crate) fn load(&self, source: &PolicySource) -> Option<Policy> {
        let (policy, changed_roots) = self.load_here(source).ok()?;
        changed_roots.is_none().then_some(policy)
    }

    /// Also gives the roots that it has on this machine, if they are not those that it had.
    pub(crate) fn load_here(&self, source: &PolicySource) -> Result<(Policy, Option<Roots>), GatewayError> {
        let policy = Policy::from_snapshot(None, source.file(), source.presets(), self.texts.clone())?;
        let roots = Some(load_roots(&policy)?).filter(|roots| acceptance(&policy, roots) != self.acceptance);
        Ok((policy, roots))
    }
}

fn has_policy(project: &Path) -> bool {
    project.join(PROJECT_POLICY).symlink_metadata().is_ok()
}

/// Standard input, a pipe, or one of this process's descriptors.
fn is_callers_own(path: &Path) -> bool {
    let is_own = |step: &PathBuf| ["/proc/self", "/proc/thread-self"].iter().any(|own| step == *own);
    path == "-"
        || path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
        || cellgate_cell::Trail::of(path).steps.iter().any(is_own)
}

impl fmt::Display for PolicySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file.iter().map(|file| file.display().to_string());
        let file = file.chain(self.is_tenants.then(|| "(api)".to_owned()));
        let all: Vec<String> = file.chain(self.presets.iter().map(|name| format!("preset:{name}"))).collect();
        f.pad(&all.join(" "))
    }
}

/// Stands for the text of the owner's files together with `more`. Presets come with the binary, and are left out.
pub(crate) fn fingerprint(policy: &Policy, more: &str) -> String {
    let files = policy.sources().filter(|source| source.path().is_some());
    digest_of(files.map(|source| source.text()).chain([more]))
}

/// What `--accept` must say. It stands for every file that decides, so a later change needs another.
pub(crate) fn acceptance(policy: &Policy, roots: &Roots) -> String {
    let host_keys = roots.known_hosts().files().map(|(_, text)| text.to_owned());
    fingerprint(policy, &roots.private().map(hex::encode).chain(host_keys).collect::<Vec<_>>().join(" "))
}

/// What the origins of `policy` are verified against.
pub(crate) fn load_roots(policy: &Policy) -> Result<Roots, GatewayError> {
    Ok(Roots::load(policy.upstream().ca_files())?.with_known_hosts(&policy.known_hosts_files())?)
}

/// Stands for the programs that a policy names. A paired machine must have told its own apart by the same list.
pub fn programs_digest(policy: &Policy) -> String {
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
