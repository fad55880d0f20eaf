//! Writes each decision to the log, and hands back the proof that lets the pipeline act on it.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cellgate_audit::{Decision, Event, Log, LogError, Record, Written};
use cellgate_policy_lang::{Grant, Origin, Permit, Question, Request};
use cellgate_vault_adapter::Vault;
use http::{Method, Uri};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::approval::{Answer, Pass, Pending};
use crate::counts::Counts;
use crate::fault::Fault;
use crate::flow::Subject;
use crate::pace::Pace;
use crate::refusal::Refusal;
use crate::tally::{RefusedSummary, Tally};
use crate::tasks::Tasks;
use crate::upstream::admitted;

/// How long an outcome may wait to share a system call with the next decision.
const OUTCOME_DELAY: Duration = Duration::from_millis(50);

/// The thing to be decided.
#[derive(Clone)]
pub(crate) struct Attempt {
    event: Event,
    pub(crate) subject: Arc<Subject>,
    request: Option<RequestLine>,
}

#[derive(Clone)]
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

    pub(crate) fn as_request(&self) -> Option<Request<'_>> {
        let RequestLine { method, target, encrypted } = self.request.as_ref()?;
        Some(Request { method: method.as_str(), path: target.path(), encrypted: *encrypted })
    }
}

pub(crate) struct Journal {
    log: Arc<Log>,
    vault: RwLock<Arc<Vault>>,
    refused: Mutex<Tally>,
    counts: Mutex<Counts>,
    pub(crate) pace: Pace,
    deferred: Notify,
}

impl Journal {
    pub(crate) fn new(log: Arc<Log>, vault: Arc<Vault>, tasks: &Tasks) -> Arc<Self> {
        let (refused, counts, pace, deferred) = Default::default();
        let journal = Arc::new(Self { log, vault: RwLock::new(vault), refused, counts, pace, deferred });
        tasks.spawn(Arc::clone(&journal).flush_outcomes());
        journal
    }

    pub(crate) fn mask_with(&self, vault: Arc<Vault>) {
        *self.vault.write() = vault;
    }

    /// Records that an attempt is allowed. If that fails, it is not.
    pub(crate) fn clear(
        self: &Arc<Self>,
        attempt: Attempt,
        permit: Permit,
        approval: Option<Pass>,
    ) -> Result<Arc<Clearance>, Refusal> {
        let mut record = self.describe(&attempt);
        record.decision = Some(Decision::Allow);
        record.rule = Some(permit.rule().into());
        record.secret = self.secret_names(permit.grants());
        record.question = approval.as_ref().map(|pass| Cow::from(&*pass.id));
        let written = self.log.write(record).map_err(|_| Refusal::unrecorded(&attempt.subject))?;
        self.counts.lock().allowed += 1;
        let clearance = Arc::new(Clearance {
            journal: Arc::clone(self),
            attempt,
            permit,
            written,
            since: Instant::now(),
            failure: OnceLock::new(),
            was_approved: approval.is_some(),
            renewed: Mutex::default(),
            outcome: Outcome::default(),
        });
        clearance.attempt.subject.remember(&clearance);
        Ok(clearance)
    }

    /// Gives a question its id, and records that it was asked.
    pub(crate) fn record_question(&self, attempt: &Attempt, question: &Question) -> Result<Pending, Refusal> {
        let mut record = self.describe(attempt);
        record.event = Event::Approval;
        record.question = Some(format!("{:08x}", fastrand::u32(..)).into());
        record.answer = Some("asked".into());
        record.rule = Some(question.rule().into());
        record.secret = self.secret_names(question.grants());
        let pending = Pending::as_recorded(&record);
        self.log.write(record).map(|_| pending).map_err(|_| Refusal::unrecorded(&attempt.subject))
    }

    pub(crate) fn record_answer(
        &self,
        attempt: &Attempt,
        to: &Pending,
        answer: Answer,
    ) -> Result<(), LogError> {
        let mut record = self.describe(attempt);
        record.event = Event::Approval;
        record.question = Some(to.id.as_str().into());
        record.rule = Some(to.rule.as_str().into());
        record.answer = Some(Cow::from(match (answer.approves, answer.always) {
            (true, false) => "approved_once",
            (true, true) => "approved",
            (false, false) => "rejected_once",
            (false, true) => "rejected",
        }));
        self.log.write(record).map(drop)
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
        record.question = fault.question.as_deref().map(Cow::from);
        record.detail =
            Some(self.vault.read().loggable_path(fault.for_owner.as_ref().unwrap_or(&fault.explanation)));
        self.refused.lock().count(&record);
        *self.counts.lock().refused.entry(fault.reason).or_default() += 1;
        // A datagram's sender has had its answer from the kernel, and cannot be made to wait.
        let is_paced = !fault.reason.is_error() && attempt.event != Event::Datagram;
        let delay = if is_paced { self.pace.charge(Instant::now().into()) } else { Duration::ZERO };
        match self.log.write(record) {
            Ok(written) => Refusal::recorded(&attempt.subject, fault, &written, delay),
            Err(_) => Refusal::unrecorded(&attempt.subject),
        }
    }

    fn describe<'a>(&self, attempt: &'a Attempt) -> Record<'a> {
        let mut record = Record::of_attempt(attempt.event, &attempt.subject.caller, &attempt.subject.origin);
        record.cell = attempt.subject.cell.as_deref().unwrap_or_default().into();
        if let Some(line) = &attempt.request {
            record.method = Some(line.method.as_str().into());
            record.path = Some(self.vault.read().loggable_path(line.target.path()));
            record.plaintext = !line.encrypted;
        }
        record
    }

    /// An optional secret that is absent is not added, and so not named.
    fn secret_names<'a>(&self, grants: &'a [Grant]) -> Option<Cow<'a, str>> {
        let held = grants.iter().map(|grant| grant.secret()).filter(|secret| self.vault.read().holds(secret));
        held.map(|secret| Cow::from(secret.name())).reduce(|names, name| format!("{names},{name}").into())
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counts.lock().clone()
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
    was_approved: bool,
    /// What a later policy made of the same attempt. The origin's address must suit it too.
    renewed: Mutex<Option<Box<Permit>>>,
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
        let outcome = &self.outcome;
        let mut record = Record::new(Event::Outcome);
        record.cell = self.attempt.subject.cell.as_deref().unwrap_or_default().into();
        record.answers = Some(self.written.seq());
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
