//! Writes each decision to the log, and hands back the proof that lets the pipeline act on it.

mod attempt;
mod clearance;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

pub(crate) use attempt::{Attempt, RequestLine};
use cellgate_audit::{Decision, Event, Log, LogError, Record};
use cellgate_policy_lang::{Grant, Permit, Question};
use cellgate_vault_adapter::Vault;
pub(crate) use clearance::{Clearance, Unwritten};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use crate::approval::{Answer, Pass, Pending};
use crate::counts::Counts;
use crate::fault::Fault;
use crate::pace::Pace;
use crate::refusal::Refusal;
use crate::tally::{RefusedSummary, Tally};
use crate::tasks::Tasks;

/// How long an outcome may wait to share a system call with the next decision.
const OUTCOME_DELAY: Duration = Duration::from_millis(50);

pub(crate) struct Journal {
    log: Arc<Log>,
    vault: RwLock<Arc<Vault>>,
    refused: Mutex<Tally>,
    counts: Mutex<Counts>,
    pub(crate) pace: Pace,
    deferred: Notify,
    /// How many clearances there are.
    under_way: AtomicUsize,
}

impl Journal {
    pub(crate) fn new(log: Arc<Log>, vault: Arc<Vault>, tasks: &Tasks) -> Arc<Self> {
        let (refused, counts, pace, deferred, under_way) = Default::default();
        let journal =
            Arc::new(Self { log, vault: RwLock::new(vault), refused, counts, pace, deferred, under_way });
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
    ) -> Result<Unwritten, Refusal> {
        let mut record = self.describe(&attempt);
        record.decision = Some(Decision::Allow);
        record.rule = Some(permit.rule().into());
        record.secret = self.secret_names(permit.grants());
        record.question = approval.as_ref().map(|pass| Cow::from(&*pass.id));
        let record = self.log.defer(record).map_err(|_| Refusal::unrecorded(&attempt.subject))?;
        Ok(Unwritten::new(self, attempt, permit, record, approval.is_some()))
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
        record.answers = after.map(Clearance::seq);
        record.decision = Some(if fault.reason.is_error() { Decision::Error } else { Decision::Deny });
        record.reason = Some(fault.reason);
        record.address = fault.address;
        record.rule =
            fault.rule.as_deref().or(after.map(|clearance| clearance.permit().rule())).map(Cow::from);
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
