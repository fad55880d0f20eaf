//! Writes each decision to the log, and hands back the proof that lets the pipeline act on it.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cellgate_audit::{Decision, Event, Log, Record, Written};
use cellgate_policy_lang::{Caller, Origin, Permit};
use cellgate_vault_adapter::Vault;
use http::{Method, Uri};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::fault::Fault;
use crate::refusal::Refusal;
use crate::tally::{RefusedSummary, Tally};
use crate::tasks::Tasks;

/// How long an outcome may wait to share a system call with the next decision.
const OUTCOME_DELAY: Duration = Duration::from_millis(50);

/// Who dialled what.
#[derive(Debug)]
pub(crate) struct Subject {
    pub(crate) caller: Caller,
    pub(crate) origin: Origin,
}

/// The thing to be decided.
pub(crate) struct Attempt {
    event: Event,
    subject: Arc<Subject>,
    request: Option<RequestLine>,
}

pub(crate) struct RequestLine {
    pub(crate) method: Method,
    pub(crate) target: Uri,
    pub(crate) encrypted: bool,
}

impl Attempt {
    pub(crate) fn of(event: Event, subject: &Arc<Subject>) -> Self {
        Self { event, subject: Arc::clone(subject), request: None }
    }

    pub(crate) fn connection(subject: &Arc<Subject>) -> Self {
        Self::of(Event::Connection, subject)
    }

    pub(crate) fn request(subject: &Arc<Subject>, line: RequestLine) -> Self {
        Self { request: Some(line), ..Self::of(Event::Request, subject) }
    }
}

pub(crate) struct Journal {
    log: Arc<Log>,
    vault: Arc<Vault>,
    refused: Mutex<Tally>,
    deferred: Notify,
}

impl Journal {
    pub(crate) fn new(log: Arc<Log>, vault: Arc<Vault>, tasks: &Tasks) -> Arc<Self> {
        let journal = Arc::new(Self { log, vault, refused: Mutex::default(), deferred: Notify::new() });
        tasks.spawn(Arc::clone(&journal).flush_outcomes());
        journal
    }

    /// Records that an attempt is allowed. If that fails, it is not.
    pub(crate) fn clear(
        self: &Arc<Self>,
        attempt: Attempt,
        permit: Permit,
    ) -> Result<Arc<Clearance>, Refusal> {
        let mut record = self.describe(&attempt);
        record.decision = Some(Decision::Allow);
        record.rule = Some(permit.rule().into());
        record.secret = self.secret_names(&permit);
        let written = self.log.write(record).map_err(|_| Refusal::unrecorded(&attempt.subject))?;
        Ok(Arc::new(Clearance {
            journal: Arc::clone(self),
            attempt,
            permit,
            written,
            since: Instant::now(),
            failure: OnceLock::new(),
            outcome: Outcome::default(),
        }))
    }

    pub(crate) fn refuse(&self, attempt: &Attempt, fault: Fault) -> Refusal {
        self.record_fault(attempt, fault, None)
    }

    fn record_fault(&self, attempt: &Attempt, fault: Fault, after: Option<&Clearance>) -> Refusal {
        let mut record = self.describe(attempt);
        record.answers = after.map(|clearance| clearance.written.seq());
        record.decision = Some(if fault.reason.is_error() { Decision::Error } else { Decision::Deny });
        record.reason = Some(fault.reason);
        record.address = fault.address;
        record.rule = fault.rule.as_deref().or(after.map(|clearance| clearance.permit.rule())).map(Cow::from);
        record.detail =
            Some(self.vault.loggable_path(fault.for_owner.as_ref().unwrap_or(&fault.explanation)));
        self.refused.lock().count(&record);
        match self.log.write(record) {
            Ok(written) => Refusal::recorded(&attempt.subject, fault, &written),
            Err(_) => Refusal::unrecorded(&attempt.subject),
        }
    }

    fn describe<'a>(&self, attempt: &'a Attempt) -> Record<'a> {
        let mut record = Record::of_attempt(attempt.event, &attempt.subject.caller, &attempt.subject.origin);
        if let Some(line) = &attempt.request {
            record.method = Some(line.method.as_str().into());
            record.path = Some(self.vault.loggable_path(line.target.path()));
            record.plaintext = !line.encrypted;
        }
        record
    }

    /// An optional secret that is absent is not added, and so not named.
    fn secret_names<'a>(&self, permit: &'a Permit) -> Option<Cow<'a, str>> {
        let held =
            permit.grants().iter().map(|grant| grant.secret()).filter(|secret| self.vault.holds(secret));
        held.map(|secret| Cow::from(secret.name())).reduce(|names, name| format!("{names},{name}").into())
    }

    pub(crate) fn take_refused(&self) -> RefusedSummary {
        std::mem::take(&mut *self.refused.lock()).into()
    }

    async fn flush_outcomes(self: Arc<Self>) {
        // The log remembers a failure, and refuses every later decision with it.
        while self.log.flush().is_ok() {
            self.deferred.notified().await;
            tokio::time::sleep(OUTCOME_DELAY).await;
        }
    }
}

/// A permit whose record is in the log. Dropping it records the outcome, even if its task was cancelled.
pub(crate) struct Clearance {
    journal: Arc<Journal>,
    attempt: Attempt,
    permit: Permit,
    written: Written,
    since: Instant,
    failure: OnceLock<Refusal>,
    pub(crate) outcome: Outcome,
}

/// Filled in as the traffic passes.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) address: OnceLock<IpAddr>,
    pub(crate) status: AtomicU16,
    pub(crate) bytes_out: AtomicU64,
    pub(crate) bytes_in: AtomicU64,
    pub(crate) scrubbed: AtomicU64,
    pub(crate) complete: AtomicBool,
}

impl Clearance {
    pub(crate) fn permit(&self) -> &Permit {
        &self.permit
    }

    pub(crate) fn origin(&self) -> &Origin {
        self.permit.origin()
    }

    /// Records a failure after the decision. Only the first counts: later ones are its effects.
    pub(crate) fn fail(&self, fault: Fault) -> Refusal {
        self.failure.get_or_init(|| self.journal.record_fault(&self.attempt, fault, Some(self))).clone()
    }
}

impl Drop for Clearance {
    fn drop(&mut self) {
        let outcome = &self.outcome;
        let mut record = Record::new(Event::Outcome);
        record.answers = Some(self.written.seq());
        record.address = outcome.address.get().copied();
        record.status = Some(outcome.status.load(Relaxed)).filter(|&status| status > 0);
        record.bytes_out = Some(outcome.bytes_out.load(Relaxed));
        record.bytes_in = Some(outcome.bytes_in.load(Relaxed));
        record.duration_ms = self.since.elapsed().as_millis().try_into().ok();
        record.scrubbed = Some(outcome.scrubbed.load(Relaxed)).filter(|&count| count > 0);
        record.broken = !outcome.complete.load(Relaxed);
        if self.journal.log.defer(record).is_ok() {
            self.journal.deferred.notify_one();
        }
    }
}
