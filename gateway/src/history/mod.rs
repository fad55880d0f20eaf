//! Keeps a policy that a cell may have widened from being used unseen.
//!
//! The `ledger` says which folders cells could write, and when. A file's change time, which no process can
//! set, then shows whether a cell could be its author. If so, the policy is compared with its `snapshot`
//! from the last use, and one that is wider needs the owner's word.

mod footprint;
mod ledger;
mod period;
mod snapshot;

use std::fs::File;
use std::path::{Path, PathBuf};

use cellgate_certs::Roots;
use cellgate_policy_lang::Policy;

use self::footprint::{now, wait_for_file_clock};
use self::ledger::Locked;
use self::period::{End, Period};
use self::snapshot::{Snapshot, Snapshots};
use crate::error::{GatewayError, Problem};
use crate::policy_source::PolicySource;
use crate::unseen::{Unseen, acceptance};

#[derive(Clone)]
pub(crate) struct History {
    folder: PathBuf,
}

/// A cell can write until this is dropped, or this process dies.
pub(crate) struct Writing {
    history: History,
    lock: Option<File>,
}

impl History {
    pub(crate) fn of(state: &Path) -> Self {
        Self { folder: state.join("history") }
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
        let current = Snapshot::of(source, policy, roots);
        if current.is_empty() {
            return Ok(());
        }
        let (mut ledger, key) = (Locked::open(&self.folder)?, current.key());
        let path = ledger.snapshots_of(&key);
        let earlier = Snapshots::read(&path)?;
        let fingerprint = acceptance(policy, roots);
        let mut is_trusted = true;
        for snapshot in earlier.each().filter(|_| accepted != Some(&fingerprint)) {
            let mut changed = current.files_changed_since(snapshot, source, policy, roots);
            let Some(file) = changed.find(|file| ledger.cell_could_have_changed(&key, file)) else {
                continue;
            };
            if let Some(changes) = current.widening_since(snapshot, source, policy) {
                ledger.save()?;
                return Err(Problem::Unseen(Unseen::new(file, changes, fingerprint)).into());
            }
            is_trusted = false;
        }
        ledger.note_use(&key, &current.digests(roots))?;
        earlier.replace(&path, current, is_trusted)?;
        ledger.save()
    }

    /// Call before a cell of this process can write in `folders`, but for the `frozen` files.
    pub(crate) fn begin(self, folders: &[PathBuf], frozen: &[PathBuf]) -> Result<Writing, GatewayError> {
        if folders.is_empty() {
            return Ok(Writing { history: self, lock: None });
        }
        let ledger = Locked::open(&self.folder)?;
        let (name, lock) = ledger.new_lock()?;
        Self::add(ledger, Period::new(folders, frozen, End::WithLock(name)))?;
        Ok(Writing { history: self, lock: Some(lock) })
    }

    /// The same for a container, which outlives its gateway. It can write until `witness`, made here, is removed.
    pub(crate) fn begin_while(&self, witness: &Path, folders: &[PathBuf]) -> Result<(), GatewayError> {
        if folders.is_empty() {
            return Ok(());
        }
        File::create(witness).map_err(|cause| Problem::Unsaved { path: witness.to_owned(), cause })?;
        Self::add(Locked::open(&self.folder)?, Period::new(folders, &[], End::WithPath(witness.to_owned())))
    }

    fn add(mut ledger: Locked, period: Period) -> Result<(), GatewayError> {
        let from = period.from;
        ledger.add(period);
        ledger.save()?;
        drop(ledger);
        wait_for_file_clock(from);
        Ok(())
    }

    /// Ends the periods of cells that have gone. If this fails they only end later, which errs on the safe side.
    pub(crate) fn settle(&self) {
        let settled = Locked::open(&self.folder).and_then(|mut ledger| ledger.save().map(|()| ledger.opened));
        wait_for_file_clock(settled.unwrap_or_else(|_| now()));
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if let Some(lock) = self.lock.take() {
            // A child that has yet to `exec` would otherwise keep it locked.
            lock.unlock().unwrap_or_default();
            self.history.settle();
        }
    }
}
