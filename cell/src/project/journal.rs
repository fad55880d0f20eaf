//! What a project's obeyed files held when a cell started. It is on disk, so that they can be put back
//! however the run ends.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::copies::Copy;
use super::survey::Scope;
use super::version::Versions;
use crate::error::At;
use crate::git::{Git, History};
use crate::raw_path::RawPath;

const HEADER: &[u8] = b"cellgate journal 1\n";
/// In the state directory: a folder for each cell that has not been swept.
const RUNNING: &str = "running";
const TEMPORARY: &str = "cellgate-stateless-";

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Journal {
    pub(super) scope: Scope,
    pub(super) git: Option<Git>,
    pub(super) histories: Vec<History>,
    /// The obeyed files and folders that the cell reaches.
    pub(super) tops: BTreeSet<RawPath>,
    /// Those among them that a setting or a link names. They need not exist.
    pub(super) named: BTreeSet<RawPath>,
    /// Those that have a mount over them, so that a change is the owner's.
    pub(super) covered: BTreeSet<RawPath>,
    /// What was in all of them.
    pub(super) before: Versions,
    pub(super) copies: Vec<Copy>,
    /// The entries of `[cell] write`.
    pub(super) written: Vec<RawPath>,
    pub(super) writes_git_settings: bool,
    pub(super) work_trees: BTreeSet<RawPath>,
    pub(super) relative_hooks: Vec<RawPath>,
    /// Folders that were made to be mounted on, and go again if they stay empty.
    pub(super) scaffolding: Vec<RawPath>,
}

/// A run's folder in the state directory. Whoever holds its lock will sweep.
pub(super) struct Folder {
    pub(super) path: PathBuf,
    _lock: File,
}

impl Folder {
    /// For want of a state directory: one that lasts for this run, and longer only if something is set aside.
    pub(super) fn create_temporary(cell: &str) -> io::Result<Self> {
        let mut state = tempfile::Builder::new();
        Self::create(
            &state.prefix(TEMPORARY).permissions(Permissions::from_mode(0o700)).tempdir()?.keep(),
            cell,
        )
    }

    pub(super) fn is_temporary(&self) -> bool {
        self.state().file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(TEMPORARY.as_bytes()))
    }

    pub(super) fn create(state: &Path, cell: &str) -> io::Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let path = state
            .canonicalize()
            .at(state)?
            .join(RUNNING)
            .join(format!("{cell}-{now}-{}", std::process::id()));
        DirBuilder::new().recursive(true).mode(0o700).create(path.join("copies")).at(&path)?;
        Self::take(path, true)?.ok_or(io::ErrorKind::WouldBlock.into())
    }

    /// `None` if another process has it, and `waits` is false.
    pub(super) fn take(path: PathBuf, waits: bool) -> io::Result<Option<Self>> {
        let lock = File::open(&path).at(&path)?;
        let is_held = if waits { lock.lock().at(&path).map(|()| true)? } else { lock.try_lock().is_ok() };
        Ok(is_held.then(|| Self { path, _lock: lock }))
    }

    pub(super) fn copies(&self) -> PathBuf {
        self.path.join("copies")
    }

    pub(super) fn state(&self) -> &Path {
        self.path.ancestors().nth(2).unwrap_or(&self.path)
    }

    /// The folders of other cells, running or not, oldest first.
    pub(super) fn others(&self) -> io::Result<Vec<PathBuf>> {
        let entries = fs::read_dir(self.state().join(RUNNING))?.flatten().filter(|it| it.path() != self.path);
        let mut others: Vec<_> =
            entries.filter_map(|it| Some((it.metadata().ok()?.modified().ok()?, it.path()))).collect();
        others.sort_unstable();
        Ok(others.into_iter().map(|(_, path)| path).collect())
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.path).at(&self.path)?;
        // These fail if something was set aside.
        self.path
            .ancestors()
            .skip(1)
            .take(2)
            .filter(|_| self.is_temporary())
            .for_each(|it| drop(fs::remove_dir(it)));
        Ok(())
    }
}

impl Drop for Folder {
    /// Without a journal its cell never started, and it holds only copies.
    fn drop(&mut self) {
        if !self.path.join("journal").exists() {
            let _ = self.remove();
        }
    }
}

impl Journal {
    pub(super) fn save(&self, folder: &Path) -> io::Result<()> {
        let (draft, path) = (folder.join("journal.new"), folder.join("journal"));
        let bytes = postcard::to_extend(self, HEADER.to_vec()).map_err(io::Error::other)?;
        File::create(&draft)
            .and_then(|mut file| file.write_all(&bytes))
            .and_then(|()| fs::rename(&draft, &path))
            .at(&path)
    }

    /// `None` if its cell never started, or has been swept.
    pub(super) fn load(folder: &Path) -> io::Result<Option<Self>> {
        let path = folder.join("journal");
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.at(&path)?,
        };
        let journal = bytes.strip_prefix(HEADER).and_then(|rest| postcard::from_bytes(rest).ok());
        let unreadable = "it is damaged, or of a later cellgate; check that cell's project yourself, then delete its folder";
        journal.map(Some).ok_or(io::Error::other(unreadable)).at(&path)
    }

    pub(super) fn overlaps(&self, other: &Scope) -> bool {
        let reaches = |one: &Scope, other: &Scope| one.writable_tops().any(|top| other.is_writable(top));
        reaches(&self.scope, other) || reaches(other, &self.scope)
    }

    /// Whether `[cell] write` names `path`, which lies at or beneath the obeyed `top`, or a folder between them.
    pub(super) fn allows(&self, top: &Path, path: &Path) -> bool {
        self.written.iter().any(|entry| entry.starts_with(top) && path.starts_with(entry))
    }

    /// Whether this journal knows what the owner has at `path`, whatever its cell has put there.
    pub(super) fn vouches_for(&self, path: &Path) -> bool {
        let is_exempt = |above: &Path| {
            self.covered.contains(above)
                || (self.written.iter().any(|it| **it == *above)
                    && self.tops.iter().any(|top| above.starts_with(top)))
        };
        self.scope.is_writable(path) && !path.ancestors().any(is_exempt)
    }
}

#[cfg(test)]
mod tests {
    use super::super::version::Version;
    use super::*;

    #[test]
    fn a_journal_of_version_1_opens() {
        let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1");
        let journal = Journal::load(&sample).unwrap().unwrap();
        let top = Path::new("/tmp/project");
        assert!(journal.scope.is_writable(top) && journal.work_trees.contains(top));
        assert_eq!(
            journal.before[&*top.join(".mcp.json")],
            Version::File { content: b"{}\n".into(), mode: 0o644 }
        );
        assert!(journal.copies.iter().any(|copy| copy.masked.contains(&*top.join(".env"))));
        assert_eq!(journal.histories.len(), 1);
    }
}
