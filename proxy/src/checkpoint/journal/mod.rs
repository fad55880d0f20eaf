//! Puts each decision in the log, and keeps the totals.

mod counts;
mod pace;
mod signs;
mod tally;
mod writer;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_audit::{Deferred, Event, Log, LogError, NewRecord, Outcome, Record, Reply, Traffic};
use cellgate_policy_lang::{Operation, Question, Reason, Sign, Terms, spelled};
use cellgate_vault_adapter::Vault;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use self::counts::Counts;
use self::pace::Pace;
pub(super) use self::signs::LARGE_UPLOAD;
use self::signs::Signs;
pub use self::signs::{Alarm, OnSign};
use self::tally::Tally;
pub use self::tally::{Refused, RefusedSummary};
pub(super) use self::writer::Receipt;
use self::writer::Writer;
use super::action::Attempt;
use super::snapshot::InForce;
use super::{Answer, Connection, Fault, Hint, Kind, Lasts, Pending, Tasks, Transfer};

pub(super) struct Journal {
    writer: Writer,
    /// Its vault masks what is recorded.
    in_force: Arc<InForce>,
    refused: Mutex<Tally>,
    pub(super) on_refusal: Notify,
    counts: Mutex<Counts>,
    signs: Signs,
    pace: Pace,
    transfers: AtomicUsize,
}

/// A refusal that has been given to the log, or that the log's failure caused.
#[derive(Clone)]
pub(crate) struct Refusal(Option<Arc<Recorded>>);

struct Recorded {
    journal: Arc<Journal>,
    receipt: Receipt,
    reason: Reason,
    explanation: String,
    hint: Option<Box<Hint>>,
    /// Slows a cell that floods its log.
    delay: Duration,
}

/// What a refused program may be told.
pub(crate) struct Explained {
    /// Its reason and its record's number. `None` if the log could not take it.
    pub(crate) recorded: Option<(Reason, u64)>,
    pub(crate) explanation: String,
    pub(crate) hint: Option<Box<Hint>>,
    pub(crate) delay: Duration,
}

impl Explained {
    pub(crate) fn culprits(&self) -> &[Operation] {
        match self.hint.as_deref() {
            Some(Hint::Culprits(culprits)) => culprits,
            _ => &[],
        }
    }
}

impl Refusal {
    pub(super) fn unrecorded() -> Self {
        Self(None)
    }

    /// Waits for its record.
    pub(crate) async fn explained(&self) -> Explained {
        if let Some(Recorded { journal, receipt, reason, explanation, hint, delay }) = self.0.as_deref()
            && let Ok(seq) = journal.writer.written(receipt).await
        {
            return Explained {
                recorded: Some((*reason, seq)),
                explanation: explanation.clone(),
                hint: hint.clone(),
                delay: *delay,
            };
        }
        let explanation = "The log cannot be written, and nothing passes without its record. \
                           The owner has been told why. If the disk is full, a retry passes once it has room.";
        Explained { recorded: None, explanation: explanation.into(), hint: None, delay: Duration::ZERO }
    }
}

impl Journal {
    pub(super) fn new(
        log: Arc<Log>,
        may_stall: bool,
        in_force: Arc<InForce>,
        tasks: &Tasks,
        on_sign: Option<OnSign>,
    ) -> Arc<Self> {
        let (refused, on_refusal, counts, pace, transfers) = Default::default();
        Arc::new(Self {
            writer: Writer::new(log, may_stall, tasks),
            signs: Signs::new(Arc::clone(&in_force), on_sign),
            in_force,
            refused,
            on_refusal,
            counts,
            pace,
            transfers,
        })
    }

    /// Records that a transfer is allowed. If that fails, it is not.
    pub(super) fn allow(&self, transfer: &Arc<Transfer>) -> Option<Receipt> {
        if self.writer.is_full() {
            return None;
        }
        if transfer.terms().is_observed() {
            self.refused.lock().count_observed();
        }
        let (transfer, snapshot) = (Arc::clone(transfer), self.in_force.latest());
        let receipt = self.writer.defer(move |log| {
            let (Transfer { attempt, basis, .. }, vault) = (&*transfer, &*snapshot.vault);
            let secrets = secret_names(basis.terms(), vault);
            let traffic = traffic(attempt, vault).observed_if(basis.terms().is_observed());
            let record = traffic.allowed(basis.terms().rule(), secrets, basis.question());
            log.defer(record.in_cell(attempt.connection.cell.as_deref()))
        });
        self.transfers.fetch_add(1, Relaxed);
        Some(receipt)
    }

    /// In a busy cell, other requests that have arrived are decided first, so that all share one write.
    pub(super) async fn await_allowed(&self, receipt: &Receipt) -> Result<(), LogError> {
        if self.transfers.load(Relaxed) > 1 {
            tokio::task::yield_now().await;
        }
        self.writer.written(receipt).await?;
        self.counts.lock().allowed += 1;
        Ok(())
    }

    pub(super) fn conclude(&self, allowed: Receipt, connection: &Connection, outcome: Outcome) {
        let Connection { caller, origin, cell, .. } = connection;
        let (cell, sign) = (cell.clone(), (outcome.scrubbed > 0).then_some(Sign::ScrubbedEcho));
        if let Some(sign) = sign {
            self.signs.raise(sign, &Record::of_attempt(Event::Outcome, caller, origin));
        }
        self.transfers.fetch_sub(1, Relaxed);
        {
            let mut counts = self.counts.lock();
            counts.bytes_out += outcome.bytes_out;
            counts.bytes_in += outcome.bytes_in;
            counts.scrubbed += outcome.scrubbed;
        }
        self.writer.follow(&allowed, move |log, seq| {
            log.defer(NewRecord::outcome(seq, outcome).showing(sign).in_cell(cell.as_deref()))
        });
    }

    /// Takes what a transfer with no secret has sent in all, when that was no sign by itself.
    pub(super) fn add_upload(&self, attempt: &Attempt, allowed: &Receipt, bytes: u64) {
        if let Some(total) = self.signs.add_upload(&attempt.connection.origin.host, bytes) {
            let detail = format!("The cell has sent this host {} MiB within 10 minutes.", total >> 20);
            self.large_upload(attempt, allowed, detail);
        }
    }

    pub(super) fn large_upload(&self, attempt: &Attempt, allowed: &Receipt, detail: String) {
        let (attempt, snapshot) = (attempt.clone(), self.in_force.latest());
        let connection = Arc::clone(&attempt.connection);
        self.writer.follow(allowed, move |log, seq| {
            let record = traffic(&attempt, &snapshot.vault).suspect(seq, Sign::LargeUpload, detail);
            log.defer(record.in_cell(attempt.connection.cell.as_deref()))
        });
        let about = Record::of_attempt(Event::Sign, &connection.caller, &connection.origin);
        self.signs.raise(Sign::LargeUpload, &about);
    }

    /// Writes the sign that `record` shows on it, and acts on that. `known` is one that was found elsewhere.
    pub(super) fn examined<'a>(&self, record: NewRecord<'a>, known: Option<Sign>) -> NewRecord<'a> {
        let sign = known.or_else(|| self.signs.of_refusal(&record));
        sign.inspect(|&sign| self.signs.raise(sign, &record));
        record.showing(sign)
    }

    /// For a record that nothing waits for. The log reports its own failures.
    pub(super) fn note(&self, record: NewRecord<'static>) {
        if !self.writer.is_full() {
            self.writer.write(move |log| log.defer(record));
        }
    }

    /// `after` is the record that had allowed it.
    pub(super) fn refuse(
        self: &Arc<Self>,
        attempt: &Attempt,
        fault: Fault,
        after: Option<&Receipt>,
    ) -> Refusal {
        if after.is_none() && self.writer.is_full() {
            return Refusal::unrecorded();
        }
        let (reason, explanation, hint) = (fault.reason, fault.explanation.clone(), fault.hint.clone());
        // A datagram's sender has had its answer from the kernel, and cannot be made to wait.
        let is_paced = !reason.is_error() && !matches!(attempt.kind, Kind::Datagram);
        let delay = if is_paced { self.pace.charge(Instant::now()) } else { Duration::ZERO };
        let (journal, attempt, after) = (Arc::clone(self), attempt.clone(), after.map(Receipt::seq));
        let receipt = self
            .writer
            .write(move |log| log.defer(journal.refusal(&attempt, &fault, after.and_then(|seq| seq()))));
        Refusal(Some(Arc::new(Recorded {
            journal: Arc::clone(self),
            receipt,
            reason,
            explanation,
            hint,
            delay,
        })))
    }

    pub(super) async fn refuse_as_reported(
        self: &Arc<Self>,
        attempt: Attempt,
        fault: Fault,
        run: Arc<str>,
        number: u64,
    ) -> Result<(), LogError> {
        let journal = Arc::clone(self);
        self.write(move |log| log.defer(journal.refusal(&attempt, &fault, None).reported(&run, number))).await
    }

    /// Counts a refusal, and makes its record.
    fn refusal<'a>(&self, attempt: &'a Attempt, fault: &'a Fault, answers: Option<u64>) -> NewRecord<'a> {
        let (Connection { caller, origin, cell, .. }, snapshot) =
            (&*attempt.connection, self.in_force.latest());
        let refused = cellgate_audit::Refused {
            reason: fault.reason,
            detail: snapshot.vault.loggable_path(fault.for_owner.as_ref().unwrap_or(&fault.explanation)),
            rule: fault.rule.as_deref(),
            address: fault.address,
            question: fault.question.as_deref(),
            answers,
        };
        let record = match attempt.kind {
            Kind::Datagram => NewRecord::datagram(caller, origin, refused).by_guest(attempt.connection.guest),
            _ => traffic(attempt, &snapshot.vault).refused(refused),
        };
        let is_expected = |host: &str| snapshot.policy.expects_denial(caller, host, record.path.as_deref());
        if !record.host.as_deref().is_some_and(is_expected) {
            self.refused.lock().count(&record, caller);
            self.on_refusal.notify_one();
        }
        *self.counts.lock().refused.entry(fault.reason).or_default() += 1;
        self.examined(record, None).in_cell(cell.as_deref())
    }

    /// Gives a question its id, and records that it was asked. The owner is shown just what the record holds.
    pub(super) fn ask(&self, attempt: &Attempt, question: &Question) -> Result<Pending, Refusal> {
        let (id, snapshot) = (format!("{:08x}", fastrand::u32(..)), self.in_force.latest());
        let secrets = secret_names(question.terms(), &snapshot.vault);
        let pending = Pending::as_recorded(&traffic(attempt, &snapshot.vault).asked(
            id.into(),
            question.rule(),
            secrets,
        ));
        let (attempt, Pending { id, rule, secret, .. }) = (attempt.clone(), pending.clone());
        let receipt = self.writer.write(move |log| {
            let record = traffic(&attempt, &snapshot.vault).asked(id.into(), &rule, secret.map(Cow::from));
            log.defer(record.in_cell(attempt.connection.cell.as_deref()))
        });
        if matches!(receipt, Receipt::Failed(_)) { Err(Refusal::unrecorded()) } else { Ok(pending) }
    }

    pub(super) async fn answer(
        &self,
        attempt: Attempt,
        to: Pending,
        reply: Reply,
        answer: Answer,
    ) -> Result<(), LogError> {
        let snapshot = self.in_force.latest();
        let write = move |log: &Log| {
            let detail = if let Lasts::For(time) = answer.lasts {
                Some(format!("For {}.", spelled(time)))
            } else {
                None
            };
            let record = traffic(&attempt, &snapshot.vault).answered(
                &to.id,
                &to.rule,
                reply,
                &answer.approver,
                detail,
            );
            log.defer(record.in_cell(attempt.connection.cell.as_deref()))
        };
        self.write(write).await
    }

    /// Returns once the record that `chain` makes has reached the kernel.
    pub(super) async fn write(
        &self,
        chain: impl FnOnce(&Log) -> Result<Deferred, LogError> + Send + 'static,
    ) -> Result<(), LogError> {
        self.writer.written(&self.writer.write(chain)).await.map(drop)
    }

    /// It masks what is recorded.
    pub(super) fn vault(&self) -> Arc<Vault> {
        Arc::clone(&self.in_force.latest().vault)
    }

    pub(super) fn delay(&self) -> Duration {
        self.pace.debt(Instant::now())
    }

    pub(super) fn counts(&self) -> Counts {
        let signs = self.signs.counts();
        Counts { signs, ..self.counts.lock().clone() }
    }

    pub(super) fn refused(&self) -> Vec<Refused> {
        self.refused.lock().kinds().to_vec()
    }

    pub(super) async fn settle(&self) -> RefusedSummary {
        self.writer.settle().await;
        std::mem::take(&mut *self.refused.lock()).into()
    }
}

fn traffic<'a>(attempt: &'a Attempt, vault: &Vault) -> Traffic<'a> {
    let Connection { caller, origin, .. } = &*attempt.connection;
    let traffic = match &attempt.kind {
        Kind::Request(line) => {
            let path = vault.loggable_path(line.target.path());
            Traffic::request(caller, origin, line.method.as_str(), path, line.encrypted)
        }
        Kind::Unparsed => Traffic::unparsed_request(caller, origin),
        Kind::Connect | Kind::Login(_) | Kind::Datagram => Traffic::connection(caller, origin),
    };
    traffic.by_guest(attempt.connection.guest).doing(
        Operation::action(attempt.operations()).map(|action| vault.loggable_path(&action).into_owned()),
    )
}

/// An optional secret that is absent is not added, and so not named.
fn secret_names<'a>(terms: &'a Terms, vault: &Vault) -> Option<Cow<'a, str>> {
    let held = terms.grants().iter().map(|grant| grant.secret()).filter(|secret| vault.holds(secret));
    held.map(|secret| Cow::from(secret.name())).reduce(|names, name| format!("{names},{name}").into())
}
