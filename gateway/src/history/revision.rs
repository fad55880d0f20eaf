//! A policy's files as they were when it was used, and what has changed since.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use cellgate_certs::Roots;
use cellgate_policy_lang::{Diagnostics, Diff, Policy};
use serde::{Deserialize, Serialize};

use super::footprint::{digest_of, digest_of_file, real_name, storable};
use crate::error::GatewayError;
use crate::files;
use crate::policy_source::{NEW_ROOTS, PolicySource};

/// The default is that of a policy which was never used.
#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Revision {
    file: Option<PathBuf>,
    /// A path with no text led to a file that had been read already.
    texts: BTreeMap<PathBuf, Option<String>>,
    /// The digest of each certificate in `ca_files`.
    roots: BTreeSet<String>,
    /// The digest of each file of SSH host keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    known_hosts: BTreeMap<PathBuf, String>,
}

#[derive(Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Revisions {
    /// The last that the owner wrote or accepted.
    trusted: Revision,
    /// A later one that was used since it was no wider. Beside other presets it might be, so it is not trusted.
    narrower: Option<Revision>,
}

impl Revisions {
    pub(super) fn read(path: &Path) -> Result<Self, GatewayError> {
        Ok(files::read_if_present(path)?.unwrap_or_default())
    }

    pub(super) fn each(&self) -> impl Iterator<Item = &Revision> {
        self.narrower.iter().chain([&self.trusted])
    }

    pub(super) fn replace(self, path: &Path, used: Revision, is_trusted: bool) -> Result<(), GatewayError> {
        let new = if is_trusted {
            Self { trusted: used, narrower: None }
        } else {
            Self { trusted: self.trusted.clone(), narrower: Some(used) }
        };
        if new == self { Ok(()) } else { files::write(path, &new) }
    }
}

impl Revision {
    pub(super) fn of(source: &PolicySource, policy: &Policy, roots: &Roots) -> Self {
        let mut texts: BTreeMap<_, _> = policy.paths().map(|path| (storable(path), None)).collect();
        texts.extend(
            policy.sources().filter_map(|it| Some((storable(it.path()?), Some(it.text().to_owned())))),
        );
        Self {
            file: source.absolute().file().map(storable),
            texts,
            roots: roots.private().map(digest_of).collect(),
            known_hosts: (roots.known_hosts().files())
                .map(|(path, text)| (storable(path), digest_of(text.as_bytes())))
                .collect(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Stands for the name of the policy's own file.
    pub(super) fn key(&self) -> String {
        Self::key_of(self.file.as_deref())
    }

    pub(super) fn key_of(file: Option<&Path>) -> String {
        let name = file.map(|file| real_name(&storable(file))).unwrap_or_default();
        digest_of(name.as_os_str().as_encoded_bytes())
    }

    pub(super) fn digests(&self, roots: &Roots) -> BTreeMap<PathBuf, String> {
        let texts = self
            .texts
            .iter()
            .filter_map(|(path, text)| Some((path.clone(), digest_of(text.as_ref()?.as_bytes()))));
        let known_hosts = roots.known_hosts().files().map(|(path, _)| path);
        let trusted = roots.files().iter().map(PathBuf::as_path).chain(known_hosts);
        texts.chain(trusted.filter_map(|path| Some((storable(path), digest_of_file(path)?)))).collect()
    }

    pub(super) fn files_changed_since<'a>(
        &self,
        earlier: &Self,
        source: &PolicySource,
        policy: &'a Policy,
        roots: &'a Roots,
    ) -> impl Iterator<Item = &'a Path> {
        let differs = |path: &&Path| self.texts.get(&storable(path)) != earlier.texts.get(&storable(path));
        let root_files = roots.files().iter().map(PathBuf::as_path).filter(|_| self.adds_roots_to(earlier));
        policy.paths().filter(|path| !source.is_piped_as(path)).filter(differs).chain(root_files)
    }

    pub(super) fn known_hosts_changed_since<'a>(
        &self,
        earlier: &Self,
        roots: &'a Roots,
    ) -> impl Iterator<Item = &'a Path> {
        let differs =
            |path: &&Path| self.known_hosts.get(&storable(path)) != earlier.known_hosts.get(&storable(path));
        roots.known_hosts().files().map(|(path, _)| path).filter(differs)
    }

    /// All the changes, and whether any of them may give a cell more.
    pub(super) fn changes_since(
        &self,
        earlier: &Self,
        source: &PolicySource,
        policy: &Policy,
    ) -> (String, bool) {
        // One that no longer loads is no measure.
        let old = |presets| earlier.load(source, presets).or_else(|_| Policy::from_sources(None, &[]));
        let Ok(mut diff) = old(source.presets()).map(|old| Diff::between(&old, policy)) else {
            return (String::new(), true);
        };
        // A project's policy is accepted for every agent, so no preset may hide a part of it.
        if source.project().is_some()
            && !source.presets().is_empty()
            && let (Ok(old), Ok(alone)) = (old(&[]), self.load(source, &[]))
        {
            diff.merge(Diff::between(&old, &alone));
        }
        let adds_roots = self.adds_roots_to(earlier);
        (format!("{diff}{}", if adds_roots { NEW_ROOTS } else { "" }), diff.may_widen() || adds_roots)
    }

    fn load(&self, source: &PolicySource, presets: &[String]) -> Result<Policy, Diagnostics> {
        let texts = self.texts.iter().filter_map(|(path, text)| Some((path.clone(), text.clone()?)));
        let project = source.project().filter(|_| self.file.is_some());
        Policy::from_snapshot(project, self.file.as_deref(), presets, texts.collect())
    }

    fn adds_roots_to(&self, earlier: &Self) -> bool {
        !self.roots.is_subset(&earlier.roots)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn revisions_in_format_1_still_open() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/history-1/policy.json");
        let Revisions { trusted, narrower } = Revisions::read(&path).unwrap();
        let widening = |host: &str| {
            let text = format!("version = 1\n[[allow]]\nprograms = ['*']\nhosts = ['{host}']");
            let policy = Policy::parse("agent.toml".as_ref(), &text).unwrap();
            let (changes, may_widen) = trusted.changes_since(&trusted, &PolicySource::default(), &policy);
            may_widen.then_some(changes)
        };
        assert!(narrower.is_none() && widening("api.test").is_none());
        assert!(widening("other.test").unwrap().contains("other.test"));
    }
}
