//! The proof that an action is allowed and on record, which every step towards an origin takes.

use std::ops::Deref;
use std::sync::Arc;

use super::action::Attempt;
use super::journal::Journal;
use super::ledger::Allowance;
use super::limits::Reserved;
use super::memory::Admission;
use super::transfer::Basis;
use super::{Refusal, Snapshot, Transfer};

/// An action whose record has reached the kernel. Only [`Unwritten::written`] makes one.
pub(crate) struct Clearance {
    transfer: Arc<Transfer>,
    snapshot: Arc<Snapshot>,
}

/// A clearance that cannot be used yet, since its record may not have reached the file.
#[must_use]
pub(super) struct Unwritten(Clearance);

impl Unwritten {
    pub(super) fn record(
        journal: &Arc<Journal>,
        snapshot: Arc<Snapshot>,
        attempt: Attempt,
        basis: Basis,
        allowance: Option<Arc<Allowance>>,
        reserved: Reserved,
    ) -> Result<Self, Refusal> {
        Ok(Self(Clearance {
            transfer: Transfer::begin(journal, attempt, basis, allowance, reserved)?,
            snapshot,
        }))
    }

    /// Waits for the record, then for what was charged to be stored, then for memory.
    pub(super) async fn written(self, admission: Option<Admission>) -> Result<Clearance, Refusal> {
        self.0.transfer.await_record().await?;
        if let Some(stored) = self.0.transfer.charge(|| 0) {
            stored.await?;
        }
        if let Some(admission) = admission {
            let buffers = admission.buffers().await.map_err(|fault| self.0.fail(fault))?;
            self.0.transfer.set_buffers(buffers);
        }
        // The owner may have cut it off meanwhile.
        self.0.failure().cloned().map_or(Ok(self.0), Err)
    }
}

impl Clearance {
    /// The terms that were in force when it was decided.
    pub(crate) fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Gives up the right to dial, so that a long transfer keeps no replaced policy or secret in memory.
    pub(crate) fn into_transfer(self) -> Arc<Transfer> {
        self.transfer
    }
}

impl Deref for Clearance {
    type Target = Arc<Transfer>;

    fn deref(&self) -> &Arc<Transfer> {
        &self.transfer
    }
}
