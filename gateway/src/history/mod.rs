//! Keeps a policy that a cell may have widened from being used unseen.
//!
//! The `index` says which folders cells could write, and when. A file's change time, which no process can
//! set, then shows whether a cell could be its author. If so, the policy is compared with its `revision`
//! from the last use, and one that is wider needs `--accept`. A policy that was found in a project is nobody's
//! word, so it is compared whoever wrote it.

mod copies;
mod footprint;
mod index;
mod links;
mod period;
mod revision;
mod suspects;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;

use self::footprint::{now, wait_for_file_clock};
use self::index::{Lock, Locked, revisions_in};
pub use self::links::{checkout_around, output_path};
use self::period::{End, Period};
use self::revision::{Revision, Revisions};
pub(crate) use self::suspects::Suspects;
use crate::error::{GatewayError, Problem, failed_to};
use crate::policy_source::{NEW_HOST_KEYS, PolicySource, acceptance, fingerprint, load_roots};
use crate::unaccepted::{Cause, Unaccepted};

#[derive(Clone)]
pub(crate) struct History {
    folder: PathBuf,
}

/// A cell can write until this is dropped, or this process dies.
pub(crate) struct Writing {
    history: History,
    lock: Option<Lock>,
    syncing: Option<JoinHandle<Result<(), GatewayError>>>,
}

impl History {
    pub(crate) fn of(state: &Path) -> Self {
        Self { folder: state.join("history") }
    }

    pub(crate) fn suspects(&self) -> Result<Suspects, GatewayError> {
        if !self.folder.exists() {
            return Ok(Suspects::default());
        }
        let index = Locked::open(&self.folder)?;
        let suspects = Suspects::of(&index);
        index.save().map(|()| suspects)
    }

    /// Whether a policy of this name has been in use.
    pub(crate) fn knows(&self, file: &Path) -> bool {
        revisions_in(&self.folder, &Revision::key_of(Some(file))).exists()
    }

    /// Notes that the policy is about to be used, unless a cell could have widened it.
    /// Call it after the files have been read, so that no write comes too late to be noticed.
    pub(crate) fn admit(
        &self,
        source: &PolicySource,
        policy: &Policy,
        roots: &Roots,
        accepted: Option<&str>,
    ) -> Result<(), GatewayError> {
        let current = Revision::of(source, policy, roots);
        if current.is_empty() {
            return Ok(());
        }
        let (mut index, key) = (Locked::open(&self.folder)?, current.key());
        let path = index.revisions_of(&key);
        let earlier = Revisions::read(&path)?;
        let fingerprint = acceptance(policy, roots);
        let mut is_trusted = true;
        let is_found = source.project().is_some();
        for revision in earlier.each().filter(|_| accepted != Some(&fingerprint)) {
            // The owner's own ssh adds to these all the time, so only a cell's change needs accepting.
            let mut host_keys = current.known_hosts_changed_since(revision, roots);
            if let Some(file) = host_keys.find(|file| index.cell_could_have_changed(&key, file)) {
                index.save()?;
                let changes = current.changes_since(revision, source, policy).0 + NEW_HOST_KEYS;
                let unaccepted = Unaccepted::new(file, changes, fingerprint, Cause::CellCouldWrite);
                return Err(Problem::Unaccepted(unaccepted).into());
            }
            let mut changed = current.files_changed_since(revision, source, policy, roots);
            let Some(file) = changed.find(|file| is_found || index.cell_could_have_changed(&key, file))
            else {
                continue;
            };
            let cause = match (is_found, revision.is_empty()) {
                (true, true) => Cause::NewInProject,
                (true, false) => Cause::WiderInProject,
                (false, _) => Cause::CellCouldWrite,
            };
            let (changes, may_widen) = current.changes_since(revision, source, policy);
            if may_widen || matches!(cause, Cause::NewInProject) {
                index.save()?;
                return Err(Problem::Unaccepted(Unaccepted::new(file, changes, fingerprint, cause)).into());
            }
            is_trusted = false;
        }
        index.note_use(&key, &current.digests(roots))?;
        earlier.replace(&path, current, is_trusted)?;
        index.save()
    }

    /// A project's policy also holds a cell back, so one that is gone counts as a change. Once that is accepted,
    /// the policy is forgotten.
    pub(crate) fn admit_absence(
        &self,
        source: &PolicySource,
        policy: &Policy,
        accepted: Option<&str>,
    ) -> Result<(), GatewayError> {
        let (fingerprint, none) = (fingerprint(policy, "gone"), Revision::default());
        for gone in source.missing() {
            let path = revisions_in(&self.folder, &Revision::key_of(gone.file()));
            let Some(file) = gone.file().filter(|_| path.exists()) else { continue };
            let _locked = Locked::open(&self.folder)?;
            let earlier = Revisions::read(&path)?;
            let used = earlier.each().filter(|revision| !revision.is_empty());
            let widening = used.map(|revision| none.changes_since(revision, &gone, policy)).find(|it| it.1);
            let Some((changes, _)) = widening else { continue };
            if accepted != Some(&fingerprint) {
                let refusal = Unaccepted::new(file, changes, fingerprint, Cause::GoneFromProject);
                return Err(Problem::Unaccepted(refusal).into());
            }
            earlier.replace(&path, none.clone(), true)?;
        }
        Ok(())
    }

    /// Call before a cell of this process can write in `folders`, but for the `frozen` files. The record goes to
    /// the disk in the background: call [`Writing::wait_until_durable`] before the cell's command starts.
    pub(crate) fn begin(self, folders: &[PathBuf], frozen: &[PathBuf]) -> Result<Writing, GatewayError> {
        if folders.is_empty() {
            return Ok(Writing { history: self, lock: None, syncing: None });
        }
        let mut index = Locked::open(&self.folder)?;
        let (name, lock) = index.new_lock()?;
        let period = Period::new(folders, frozen, End::WithLock(name));
        let (from, written) = (period.from, index.add(period)?);
        let syncing = thread::Builder::new().spawn(move || {
            let _locked = index;
            written.sync()
        });
        let syncing = syncing.map_err(failed_to("start a thread"))?;
        wait_for_file_clock(from);
        Ok(Writing { history: self, lock: Some(lock), syncing: Some(syncing) })
    }

    /// The same for a container, which outlives its gateway. It can write until `witness`, made here, is removed.
    pub(crate) fn begin_while(&self, witness: &Path, folders: &[PathBuf]) -> Result<(), GatewayError> {
        if folders.is_empty() {
            return Ok(());
        }
        File::create(witness).map_err(|cause| Problem::Unsaved { path: witness.to_owned(), cause })?;
        let mut index = Locked::open(&self.folder)?;
        let period = Period::new(folders, &[], End::WithPath(witness.to_owned()));
        let from = period.from;
        index.add(period)?.sync()?;
        drop(index);
        wait_for_file_clock(from);
        Ok(())
    }

    fn end_periods(&self) {
        let ended = Locked::open(&self.folder).and_then(|index| {
            let ended = index.opened;
            index.save().map(|()| ended)
        });
        wait_for_file_clock(ended.unwrap_or_else(|_| now()));
    }
}

/// Notes that the owner agrees to `policy`, whose own file is `file`.
pub fn accept_policy(state: &Path, file: &Path, policy: &Policy) -> Result<(), GatewayError> {
    let (source, roots) = (PolicySource::new(Some(file.into()), Vec::new()), load_roots(policy)?);
    History::of(state).admit(&source, policy, &roots, Some(&acceptance(policy, &roots)))
}

/// Notes that the cells which have gone can write no more. A failure only leaves more files suspect.
pub fn end_write_periods(state: &Path) {
    History::of(state).end_periods();
}

impl Writing {
    pub(crate) fn wait_until_durable(&mut self) -> Result<(), GatewayError> {
        let Some(syncing) = self.syncing.take() else { return Ok(()) };
        syncing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            drop(lock);
            self.history.end_periods();
        }
    }
}
