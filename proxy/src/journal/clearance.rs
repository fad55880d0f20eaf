//! The proof that an attempt is allowed and on record, which every step towards an origin takes.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use cellgate_audit::{Deferred, Event, Record};
use cellgate_policy_lang::{Origin, Permit, Request};
use parking_lot::Mutex;

use super::{Attempt, Journal};
use crate::fault::Fault;
use crate::refusal::Refusal;
use crate::upstream::admitted;

/// A clearance that cannot be used yet, since its record may not have reached the file.
#[must_use]
pub(crate) struct Unwritten(Arc<Clearance>);

impl Unwritten {
    pub(super) fn new(
        journal: &Arc<Journal>,
        attempt: Attempt,
        permit: Permit,
        record: Deferred,
        was_approved: bool,
    ) -> Self {
        journal.under_way.fetch_add(1, Relaxed);
        let clearance = Arc::new(Clearance {
            journal: Arc::clone(journal),
            attempt,
            permit,
            record,
            since: Instant::now(),
            failure: OnceLock::new(),
            was_approved,
            renewed: Mutex::default(),
            is_other_protocol: false.into(),
            outcome: Outcome::default(),
        });
        clearance.attempt.subject.remember(&clearance);
        Self(clearance)
    }

    pub(crate) fn permit(&self) -> &Permit {
        &self.0.permit
    }

    /// In a busy cell, other requests that have arrived are decided first, so that all share one write.
    pub(crate) async fn written(self) -> Result<Arc<Clearance>, Refusal> {
        let Clearance { journal, attempt, record, failure, .. } = &*self.0;
        if journal.under_way.load(Relaxed) > 1 {
            tokio::task::yield_now().await;
        }
        journal.log.commit(record).map_err(|_| Refusal::unrecorded(&attempt.subject))?;
        journal.counts.lock().allowed += 1;
        // The owner may have cut it off meanwhile.
        failure.get().cloned().map_or(Ok(self.0), Err)
    }
}

/// A permit whose record is in the log. Dropping it records the outcome, even if its task was cancelled.
pub(crate) struct Clearance {
    journal: Arc<Journal>,
    attempt: Attempt,
    permit: Permit,
    record: Deferred,
    since: Instant,
    failure: OnceLock<Refusal>,
    was_approved: bool,
    /// What a later policy made of the same attempt. The origin's address must suit it too.
    renewed: Mutex<Option<Box<Permit>>>,
    /// It is relayed, and has shown that it is not HTTPS.
    pub(crate) is_other_protocol: AtomicBool,
    pub(crate) outcome: Outcome,
}

/// Filled in as the traffic passes.
#[derive(Default)]
pub(crate) struct Outcome {
    address: OnceLock<IpAddr>,
    pub(crate) status: AtomicU16,
    pub(crate) bytes_out: AtomicU64,
    pub(crate) bytes_in: AtomicU64,
    pub(crate) scrubbed: AtomicU64,
    pub(crate) complete: AtomicBool,
}

impl Clearance {
    pub(super) fn seq(&self) -> u64 {
        self.record.seq()
    }

    pub(crate) fn permit(&self) -> &Permit {
        &self.permit
    }

    pub(crate) fn origin(&self) -> &Origin {
        self.permit.origin()
    }

    pub(crate) fn request(&self) -> Option<Request<'_>> {
        self.attempt.as_request()
    }

    pub(crate) fn was_approved(&self) -> bool {
        self.was_approved
    }

    /// Notes the address that was dialled, unless a parent proxy chose it.
    pub(crate) fn reaches(&self, address: Option<IpAddr>) -> Result<(), Fault> {
        if let Some(address) = address {
            self.outcome.address.get_or_init(|| address);
        }
        self.check_address(self.renewed.lock().as_deref())
    }

    pub(crate) fn renew(&self, permit: Permit) -> Result<(), Fault> {
        self.check_address(Some(self.renewed.lock().insert(Box::new(permit))))
    }

    fn check_address(&self, renewed: Option<&Permit>) -> Result<(), Fault> {
        let Some((permit, &address)) = renewed.zip(self.outcome.address.get()) else { return Ok(()) };
        admitted(permit, &[address]).map(drop)
    }

    /// Records a failure after the decision. Only the first counts: later ones are its effects.
    pub(crate) fn fail(&self, fault: Fault) -> Refusal {
        self.failure.get_or_init(|| self.journal.record_fault(&self.attempt, fault, Some(self))).clone()
    }
}

impl Drop for Clearance {
    fn drop(&mut self) {
        self.journal.under_way.fetch_sub(1, Relaxed);
        let outcome = &self.outcome;
        let mut record = Record::new(Event::Outcome);
        record.cell = self.attempt.subject.cell.as_deref().unwrap_or_default().into();
        record.answers = Some(self.record.seq());
        record.address = outcome.address.get().copied();
        record.status = Some(outcome.status.load(Relaxed)).filter(|&status| status > 0);
        record.bytes_out = Some(outcome.bytes_out.load(Relaxed));
        record.bytes_in = Some(outcome.bytes_in.load(Relaxed));
        record.duration_ms = self.since.elapsed().as_millis().try_into().ok();
        record.scrubbed = Some(outcome.scrubbed.load(Relaxed)).filter(|&count| count > 0);
        record.broken = !outcome.complete.load(Relaxed);
        {
            let mut counts = self.journal.counts.lock();
            counts.bytes_out += record.bytes_out.unwrap_or_default();
            counts.bytes_in += record.bytes_in.unwrap_or_default();
            counts.scrubbed += record.scrubbed.unwrap_or_default();
        }
        if self.journal.log.defer(record).is_ok() {
            self.journal.deferred.notify_one();
        }
    }
}
