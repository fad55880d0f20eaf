//! Decides which shared files the cell sees masked.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::survey::Scope;
use super::version::MAX_FILE_BYTES;
use crate::error::{At, CellError, During};
use crate::git::{Git, Repository};
use crate::masking::{Format, Masker};
use crate::step::Step;
use crate::tree;

/// A file that is searched only for where it lies, or as a possible key, is no larger than this.
const MAX_KEY_BYTES: u64 = 256 << 10;

/// The system's own, which every cell sees.
const SYSTEM_FILES: [(&str, Format); 6] = [
    ("/etc/environment", Format::Dotenv),
    ("/etc/gitconfig", Format::GitSettings),
    ("/etc/npmrc", Format::Settings),
    ("/etc/pip.conf", Format::Settings),
    ("/usr/etc/npmrc", Format::Settings),
    ("/usr/local/etc/npmrc", Format::Settings),
];

pub(super) struct Credentials {
    pub(super) masker: Masker,
    /// Every file that may hold one, by its real path.
    formats: BTreeMap<PathBuf, Format>,
    /// Those that do.
    pub(super) masked: BTreeSet<PathBuf>,
    /// Those that cannot be masked, and what the policy hides.
    pub(super) hidden: BTreeSet<PathBuf>,
}

impl Credentials {
    /// `is_seen` says whether the cell sees a path of the host.
    pub(super) fn find(
        masker: Masker,
        candidates: Vec<(PathBuf, Format)>,
        scope: &Scope,
        is_seen: impl Fn(&Path) -> bool,
    ) -> Self {
        let (formats, masked, hidden) = Default::default();
        let mut found = Self { masker, formats, masked, hidden };
        let system = SYSTEM_FILES.map(|(path, format)| (PathBuf::from(path), format));
        for (name, format) in candidates.into_iter().chain(system) {
            let format = if scope.is_shown(&name) { Format::Public } else { format };
            let is_link = name.is_symlink();
            let Some(path) = (if is_link { name.canonicalize().ok() } else { Some(name) }) else { continue };
            if scope.is_skipped(&path) || (is_link && !is_seen(&path)) {
                continue;
            }
            let known = found.formats.entry(path).or_insert(format);
            if !known.is_for_credentials() && format.is_for_credentials() {
                *known = format;
            }
        }
        for (path, &format) in &found.formats {
            if format == Format::Public && !found.masker.knows_secrets() {
                continue;
            }
            match tree::read(path, if format.is_for_credentials() { MAX_FILE_BYTES } else { MAX_KEY_BYTES }) {
                Ok(text) if found.masker.mask(format, &text).is_some() => {
                    _ = found.masked.insert(path.clone())
                }
                // The cell could make its user's file readable.
                Err(_) if format.is_for_credentials() && path.is_file() && scope.top_of(path).is_some() => {
                    found.hidden.insert(path.clone());
                }
                _ => {}
            }
        }
        found
    }

    pub(super) fn candidates(&self) -> impl Iterator<Item = &Path> {
        let likely = self
            .formats
            .iter()
            .filter(|(path, format)| format.is_for_credentials() || self.masked.contains(*path));
        likely.map(|(path, _)| path.as_path())
    }

    /// The text that the cell sees of `path`, unless that is the file's own.
    pub(super) fn mask(&self, scope: &Scope, path: &Path, text: &[u8]) -> Option<Vec<u8>> {
        let by_name = || Format::of(path.parent()?, path.file_name()?).filter(|_| !scope.is_shown(path));
        let format = self.formats.get(path).copied().or_else(by_name).unwrap_or(Format::Public);
        self.masker.mask(format, text)
    }

    /// Takes in a file that has been written during the run, if it holds a secret of the policy or a token of a
    /// known issuer. A key or a password may be the cell's own, made for a test.
    pub(super) fn adopt_if_owners(&mut self, path: &Path, format: Format) -> bool {
        let is_owners = |text: Vec<u8>| {
            self.masker.finds_declared(format, &text) || self.masker.finds_token(format, &text)
        };
        let could_be = self.masker.knows_secrets() || format.is_for_credentials();
        let is_adopted = could_be && tree::read(path, MAX_KEY_BYTES).is_ok_and(is_owners);
        if is_adopted {
            self.formats.insert(path.to_owned(), format);
        }
        is_adopted
    }

    /// The cell can read what git tracks from the repository, whatever is mounted over the file.
    pub(super) fn review_tracked(
        &mut self,
        git: &Git,
        repository: &Repository,
        tracked: &BTreeSet<PathBuf>,
        secret_files: &[PathBuf],
    ) -> Result<(), CellError> {
        let is_candidate = |path: &&PathBuf| self.formats.contains_key(*path) || secret_files.contains(path);
        let paths: Vec<&Path> = tracked.iter().filter(is_candidate).map(PathBuf::as_path).collect();
        let is_key = |path: &Path| matches!(self.formats.get(path), Some(Format::Key | Format::Secret));
        let paths: Vec<&Path> =
            paths.into_iter().filter(|path| self.masker.knows_secrets() || is_key(path)).collect();
        let stored = repository.stored_versions(git, &paths).at(&repository.work_tree).during(Step::Plan)?;
        let mut published = Vec::new();
        for (path, text) in stored {
            let format = self.formats.get(&path).copied().unwrap_or(Format::Public);
            let is_unchanged = tree::read(&path, MAX_FILE_BYTES).is_ok_and(|now| now == text);
            let is_secret_file = is_unchanged && secret_files.contains(&path);
            if is_secret_file || self.masker.finds_declared(format, &text) {
                return Err(CellError::TrackedSecret(path));
            }
            // A committed key is a test's, and masking it would only fail that test.
            published.extend((is_unchanged && is_key(&path)).then_some(path));
        }
        for path in published {
            self.masked.remove(&path);
            self.formats.insert(path, Format::Public);
        }
        // Git cannot work beside a tracked file that it cannot read.
        for path in self.hidden.extract_if(.., |path| tracked.contains(path)) {
            self.formats.insert(path.clone(), Format::Secret);
            self.masked.insert(path);
        }
        Ok(())
    }
}
