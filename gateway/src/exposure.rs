//! Which of the owner's files a running cell can reach, so that a reload gives it no say and no secret.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_certs::Roots;
use cellgate_policy_lang::{Diff, Policy, Source};
use cellgate_proxy::Terms;
use cellgate_vault_adapter::{Vault, is_within_reach};

use crate::error::{GatewayError, Problem};

/// The default is a cell that shares no file with its gateway.
#[derive(Default)]
pub(crate) struct Exposure {
    /// The policy that the cell's view was built from.
    view: Option<Arc<Policy>>,
    writable: Vec<PathBuf>,
    /// What a container is given, writable or not. Nothing in it can be hidden or frozen.
    mounted: Vec<PathBuf>,
    hidden: Vec<PathBuf>,
    /// Held open, so that no other file can get the inode of one.
    frozen: Vec<File>,
}

impl Exposure {
    pub(crate) fn of_view(policy: &Arc<Policy>) -> Result<Self, GatewayError> {
        let writable = cellgate_cell::writable_directories(policy)?;
        Ok(Self { view: Some(Arc::clone(policy)), writable, ..Self::default() })
    }

    /// For a container with these folders, each writable or not, unless it could change `policy`.
    pub(crate) fn of_mounts(mounts: &[(PathBuf, bool)], policy: &Policy) -> Result<Self, GatewayError> {
        let paths = |only_writable: bool| -> Vec<PathBuf> {
            let chosen = mounts.iter().filter(|(_, is_writable)| *is_writable || !only_writable);
            chosen.map(|(path, _)| path.clone()).collect()
        };
        let exposure = Self { writable: paths(true), mounted: paths(false), ..Self::default() };
        let ca_files = policy.upstream().ca_files().iter().map(PathBuf::as_path);
        refuse_any_within(
            &exposure.writable,
            policy.sources().filter_map(Source::path).chain(ca_files),
            "change",
        )?;
        Ok(exposure)
    }

    pub(crate) fn writable(&self) -> &[PathBuf] {
        &self.writable
    }

    /// Notes what is about to be hidden from the cell, and gives the files that it must not change.
    pub(crate) fn guard(&mut self, terms: &Terms, hidden: &[PathBuf]) -> Vec<PathBuf> {
        let frozen: Vec<PathBuf> = deciding_files(&terms.policy, &terms.roots).map(Path::to_owned).collect();
        self.frozen = frozen.iter().filter(|path| path.is_file()).flat_map(File::open).collect();
        self.hidden = hidden.to_vec();
        frozen
    }

    /// A file stays read-only for the cell while it is edited in place. One that replaces it does not.
    pub(crate) fn refuse_if_cell_wrote(
        &self,
        policy: &Policy,
        roots: &Roots,
        diff: &Diff,
        fingerprint: String,
    ) -> Result<(), GatewayError> {
        let identity = |file: std::fs::Metadata| (file.dev(), file.ino());
        let frozen: Vec<_> = self.frozen.iter().flat_map(File::metadata).map(identity).collect();
        let is_frozen = |path: &Path| path.metadata().is_ok_and(|file| frozen.contains(&identity(file)));
        let is_open = |path: &&Path| {
            std::path::absolute(path).is_ok_and(|path| is_within_reach(&self.writable, &path))
                && !is_frozen(path)
        };
        match deciding_files(policy, roots).find(is_open) {
            Some(path) => Err(Problem::CellCouldHaveWritten {
                path: path.to_owned(),
                changes: diff.to_string(),
                fingerprint,
            }
            .into()),
            None => Ok(()),
        }
    }

    pub(crate) fn refuse_if_cell_sees(&self, vault: &Vault) -> Result<(), GatewayError> {
        refuse_any_within(&self.mounted, vault.private_paths().iter().map(PathBuf::as_path), "read")?;
        let Some(view) = &self.view else { return Ok(()) };
        let is_seen = |path: &PathBuf| {
            !self.hidden.iter().any(|hidden| path.starts_with(hidden)) && cellgate_cell::can_see(view, path)
        };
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
    policy.sources().filter_map(Source::path).chain(roots.files().iter().map(PathBuf::as_path))
}
