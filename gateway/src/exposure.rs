//! Which of the owner's files a running cell can reach, so that a reload gives it no say and no secret.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cellgate_cell::{IsPlanted, View};
use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;
use cellgate_proxy::Snapshot;
use cellgate_vault_adapter::{Vault, is_within_reach};
use rustix::fs::{Mode, OFlags};

use crate::error::{GatewayError, Problem};
use crate::policy_source::acceptance;
use crate::unaccepted::{Cause, Unaccepted};

/// The default is a cell that shares no file with its gateway.
#[derive(Default)]
pub(crate) struct Exposure {
    /// Present once cellgate has made the cell.
    view: Option<View>,
    writable: Vec<PathBuf>,
    /// What a container is given, writable or not. Nothing in it can be hidden or frozen.
    mounted: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    frozen: Vec<Frozen>,
}

/// A path that was made read-only for the cell. It stays so until the owner replaces what it names.
struct Frozen {
    path: PathBuf,
    real: PathBuf,
    /// The entry at `path` and the file at `real`, held open so that nothing else can get their inodes.
    held: [File; 2],
}

impl Frozen {
    fn at(path: &Path) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let hold = |path: &Path| rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from);
        let (path, real) = (std::path::absolute(path).ok()?, path.canonicalize().ok()?);
        Some(Self { held: [hold(&path)?, hold(&real)?], path, real })
    }

    /// A cell cannot bring this about again once it has ceased, so it also held while the file was read.
    fn is_intact(&self) -> bool {
        let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let is_held = |(path, held): (&PathBuf, &File)| {
            identity(path.symlink_metadata()).is_some_and(|now| Some(now) == identity(held.metadata()))
        };
        self.path.canonicalize().is_ok_and(|real| real == self.real)
            && [&self.path, &self.real].into_iter().zip(&self.held).all(is_held)
    }
}

impl Exposure {
    pub(crate) fn of_view(policy: &Policy) -> Result<Self, GatewayError> {
        Ok(Self { writable: cellgate_cell::writable_directories(policy)?, ..Self::default() })
    }

    pub(crate) fn note_view(&mut self, view: View) {
        self.view = Some(view);
    }

    /// For a container with these folders, each writable or not, unless it could change `policy`.
    pub(crate) fn of_mounts(mounts: &[(PathBuf, bool)], policy: &Policy) -> Result<Self, GatewayError> {
        let paths = |only_writable: bool| -> Vec<PathBuf> {
            let chosen = mounts.iter().filter(|(_, is_writable)| *is_writable || !only_writable);
            chosen.map(|(path, _)| path.clone()).collect()
        };
        let exposure = Self { writable: paths(true), mounted: paths(false), ..Self::default() };
        let known_hosts = policy.known_hosts_files();
        let trusted = policy.upstream().ca_files().iter().chain(&known_hosts).map(PathBuf::as_path);
        refuse_any_within(&exposure.writable, policy.paths().chain(trusted), "change")?;
        Ok(exposure)
    }

    pub(crate) fn writable(&self) -> &[PathBuf] {
        &self.writable
    }

    /// Notes what is about to be hidden from the cell, and gives the files that it must not change.
    pub(crate) fn guard(
        &mut self,
        snapshot: &Snapshot,
        hidden: &[PathBuf],
        is_planted: IsPlanted<'_>,
    ) -> Vec<PathBuf> {
        // These count as files that the cell could have written, at a reload and at the next start.
        let left_to_git = cellgate_cell::replaced_by_checkout(&snapshot.policy, is_planted);
        let deciding = deciding_files(&snapshot.policy, &snapshot.roots).map(Path::to_owned);
        let frozen: Vec<PathBuf> = deciding.filter(|path| !left_to_git.contains(path)).collect();
        self.frozen = frozen.iter().filter_map(|path| Frozen::at(path)).collect();
        self.hidden = hidden.to_vec();
        frozen
    }

    /// A file stays read-only for the cell while it is edited in place. One that replaces it does not.
    pub(crate) fn refuse_if_cell_wrote(
        &self,
        policy: &Policy,
        roots: &Roots,
        changes: String,
    ) -> Result<(), GatewayError> {
        let is_frozen =
            |path: &Path| self.frozen.iter().any(|frozen| frozen.path == path && frozen.is_intact());
        let is_open = |path: &&Path| {
            !std::path::absolute(path)
                .is_ok_and(|path| !is_within_reach(&self.writable, &path) || is_frozen(&path))
        };
        match deciding_files(policy, roots).find(is_open) {
            Some(path) => Err(Problem::Unaccepted(Unaccepted::new(
                path,
                changes,
                acceptance(policy, roots),
                Cause::CellCouldWrite,
            ))
            .into()),
            None => Ok(()),
        }
    }

    pub(crate) fn refuse_if_cell_sees(&self, vault: &Vault) -> Result<(), GatewayError> {
        refuse_any_within(&self.mounted, vault.private_paths().iter().map(PathBuf::as_path), "read")?;
        let Some(view) = &self.view else { return Ok(()) };
        let is_seen =
            |path: &PathBuf| !self.hidden.iter().any(|hidden| path.starts_with(hidden)) && view.shows(path);
        vault
            .private_paths()
            .into_iter()
            .find(is_seen)
            .map_or(Ok(()), |path| Err(Problem::CellSeesSecret(path).into()))
    }
}

fn refuse_any_within<'a>(
    mounts: &[PathBuf],
    mut files: impl Iterator<Item = &'a Path>,
    access: &'static str,
) -> Result<(), Problem> {
    let reached = files.find(|file| is_within_reach(mounts, file));
    reached.map_or(Ok(()), |path| Err(Problem::SharedWithContainer { access, path: path.to_owned() }))
}

fn deciding_files<'a>(policy: &'a Policy, roots: &'a Roots) -> impl Iterator<Item = &'a Path> {
    let known_hosts = roots.known_hosts().files().map(|(path, _)| path);
    policy.paths().chain(roots.files().iter().map(PathBuf::as_path)).chain(known_hosts)
}
