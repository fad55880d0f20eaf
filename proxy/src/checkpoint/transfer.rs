//! Allowed traffic while it is under way: what it has moved, and how it ends.

use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Instant;

use bytes::Bytes;
use cellgate_audit::{Outcome, Tokens};
use cellgate_policy_lang::{Decision, Origin, Permit, Terms};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use super::action::Attempt;
use super::approval::Approved;
use super::journal::{Journal, LARGE_UPLOAD, Receipt};
use super::ledger::Allowance;
use super::limits::Reserved;
use super::memory::{Backlog, Buffers};
use super::{Fault, Refusal, Width, admitted};

/// Why an action may go ahead. There is no third way.
pub(super) enum Basis {
    Permit(Permit),
    Approved(Box<Approved>),
}

/// Dropping it records the outcome, even if its task was cancelled.
pub(crate) struct Transfer {
    journal: Arc<Journal>,
    pub(super) attempt: Attempt,
    pub(super) basis: Basis,
    receipt: OnceLock<Receipt>,
    allowance: Option<Arc<Allowance>>,
    reserved: Reserved,
    /// Set once its limits have been settled.
    tokens: OnceLock<Option<Tokens>>,
    buffers: OnceLock<Buffers>,
    since: Instant,
    failure: OnceLock<Refusal>,
    /// What a later policy made of the same attempt. The origin's address must suit it too.
    renewed: Mutex<Option<Box<Decision>>>,
    address: OnceLock<IpAddr>,
    /// Its upload is on record as a sign.
    is_large: AtomicBool,
    /// It is relayed, and has shown that it is not HTTPS.
    pub(crate) is_other_protocol: AtomicBool,
    pub(crate) progress: Progress,
}

/// Filled in as the traffic passes.
#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) status: AtomicU16,
    pub(crate) bytes_out: AtomicU64,
    pub(crate) bytes_in: AtomicU64,
    pub(crate) scrubbed: AtomicU64,
    pub(crate) complete: AtomicBool,
}

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    ToOrigin,
    ToCell,
}

/// Bytes that keep their transfer's memory reserved until they have been written.
struct Queued {
    bytes: Bytes,
    transfer: Arc<Transfer>,
    direction: Direction,
}

impl Basis {
    pub(super) fn terms(&self) -> &Terms {
        match self {
            Self::Permit(permit) => permit.terms(),
            Self::Approved(approved) => approved.terms(),
        }
    }

    /// The id of the question that the owner answered.
    pub(super) fn question(&self) -> Option<&str> {
        let Self::Approved(approved) = self else { return None };
        Some(approved.id())
    }
}

impl Transfer {
    /// Puts the decision in the log's chain, and the transfer where a reload will find it.
    pub(super) fn begin(
        journal: &Arc<Journal>,
        attempt: Attempt,
        basis: Basis,
        allowance: Option<Arc<Allowance>>,
        reserved: Reserved,
    ) -> Result<Arc<Self>, Refusal> {
        let (receipt, tokens, buffers, failure, renewed, address, is_other_protocol, progress) =
            Default::default();
        let (journal, since) = (Arc::clone(journal), Instant::now());
        let transfer = Arc::new(Self {
            journal,
            attempt,
            basis,
            receipt,
            allowance,
            reserved,
            tokens,
            buffers,
            since,
            failure,
            renewed,
            address,
            is_large: AtomicBool::new(false),
            is_other_protocol,
            progress,
        });
        let receipt = transfer.journal.allow(&transfer).ok_or_else(Refusal::unrecorded)?;
        transfer.receipt.get_or_init(|| receipt);
        transfer.attempt.connection.remember(&transfer);
        Ok(transfer)
    }

    pub(super) async fn await_record(&self) -> Result<(), Refusal> {
        let receipt = self.receipt.get().ok_or_else(Refusal::unrecorded)?;
        self.journal.await_allowed(receipt).await.map_err(|_| Refusal::unrecorded())
    }

    pub(super) fn approved(&self) -> Option<&Approved> {
        let Basis::Approved(approved) = &self.basis else { return None };
        Some(approved)
    }

    pub(crate) fn terms(&self) -> &Terms {
        self.basis.terms()
    }

    pub(crate) fn origin(&self) -> &Origin {
        self.terms().origin()
    }

    /// Takes bytes from the rule's upload limit, if it has one. They may be sent once the result has been awaited.
    #[must_use]
    pub(crate) fn charge(
        self: &Arc<Self>,
        bytes: impl FnOnce() -> usize,
    ) -> Option<BoxFuture<'static, Result<(), Refusal>>> {
        self.watch_upload();
        let (allowance, transfer) = (Arc::clone(self.allowance.as_ref()?), Arc::clone(self));
        let spent = allowance.spend(bytes() as u64, 0);
        Some(Box::pin(async move {
            spent.map_err(|fault| transfer.fail(fault))?;
            allowance.stored().await.map_err(|fault| transfer.fail(fault))
        }))
    }

    /// Says whether it has sent so much that this is a sign, which it records the first time.
    fn watch_upload(&self) -> bool {
        let sent = self.progress.bytes_out.load(Relaxed);
        if sent >= LARGE_UPLOAD
            && let Some(receipt) = self.receipt.get()
            && !self.is_large.swap(true, Relaxed)
        {
            self.journal.large_upload(
                &self.attempt,
                receipt,
                format!("It has sent {} MiB so far.", sent >> 20),
            );
        }
        sent >= LARGE_UPLOAD
    }

    /// Settles its limits with the tokens that its answer counted, once. An answer that broke off, or that gave no
    /// count, costs all that it could have. One that is an error, and a request that never left, cost nothing.
    pub(crate) fn settle(&self, counted: Option<Tokens>, is_whole: bool) -> Option<Tokens> {
        *self.tokens.get_or_init(|| {
            let Progress { status, bytes_out, bytes_in, .. } = &self.progress;
            let cost = match (status.load(Relaxed), counted) {
                (_, Some(_)) if is_whole => counted,
                (300.., _) => counted,
                (0, _) if bytes_out.load(Relaxed) == 0 => None,
                _ => self.reserved.at_most(counted, is_whole.then(|| bytes_in.load(Relaxed))),
            };
            self.reserved.settle(cost.unwrap_or_default());
            cost
        })
    }

    /// Notes the address that was dialled, unless a parent proxy chose it.
    pub(crate) fn reaches(&self, address: Option<IpAddr>) -> Result<(), Fault> {
        if let Some(address) = address {
            self.address.get_or_init(|| address);
        }
        self.check_address(self.renewed.lock().as_deref())
    }

    pub(super) fn renew(&self, decision: Decision) -> Result<(), Fault> {
        self.check_address(Some(self.renewed.lock().insert(Box::new(decision))))
    }

    fn check_address(&self, renewed: Option<&Decision>) -> Result<(), Fault> {
        let Some((terms, &address)) = renewed.and_then(Decision::terms).zip(self.address.get()) else {
            return Ok(());
        };
        admitted(terms, &[address]).map(drop)
    }

    /// Records a failure after the decision. Only the first counts: later ones are its effects.
    pub(crate) fn fail(&self, mut fault: Fault) -> Refusal {
        fault.rule.get_or_insert_with(|| self.terms().rule().to_owned());
        self.failure.get_or_init(|| self.journal.refuse(&self.attempt, fault, self.receipt.get())).clone()
    }

    pub(super) fn failure(&self) -> Option<&Refusal> {
        self.failure.get()
    }

    pub(super) fn set_buffers(&self, buffers: Buffers) {
        self.attempt.connection.is_narrow.store(buffers.width == Width::Narrow, Relaxed);
        self.buffers.get_or_init(|| buffers);
    }

    /// How much may be buffered for it.
    pub(crate) fn width(&self) -> Width {
        self.buffers.get().map_or(Width::Narrow, |buffers| buffers.width)
    }

    /// Gives back all of its memory but `bytes`.
    pub(crate) fn keep_only(&self, bytes: usize) {
        self.buffers.get().into_iter().for_each(|buffers| buffers.reservation.shrink_to(bytes));
    }

    /// Ready when so little is waiting to be written that more may be read.
    pub(crate) fn poll_room(&self, direction: Direction, cx: &mut Context<'_>) -> Poll<()> {
        self.backlog(direction)
            .map_or(Poll::Ready(()), |backlog| backlog.poll_below(self.width().backlog(), cx))
    }

    /// Ready when nothing is waiting to be written.
    pub(crate) fn poll_written(&self, direction: Direction, cx: &mut Context<'_>) -> Poll<()> {
        self.backlog(direction).map_or(Poll::Ready(()), |backlog| backlog.poll_below(1, cx))
    }

    /// Counts `bytes` as waiting to be written, until they are dropped.
    pub(crate) fn queue(self: &Arc<Self>, direction: Direction, bytes: Bytes) -> Bytes {
        self.backlog(direction).into_iter().for_each(|backlog| backlog.add(bytes.len()));
        Bytes::from_owner(Queued { bytes, transfer: Arc::clone(self), direction })
    }

    fn backlog(&self, direction: Direction) -> Option<&Backlog> {
        self.buffers.get()?.backlogs.get(direction as usize)
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let is_large = self.watch_upload();
        let Some(receipt) = self.receipt.take() else { return };
        let Progress { status, bytes_out, bytes_in, scrubbed, complete } = &self.progress;
        let outcome = Outcome {
            address: self.address.get().copied(),
            status: Some(status.load(Relaxed)).filter(|&status| status > 0),
            bytes_out: bytes_out.load(Relaxed),
            bytes_in: bytes_in.load(Relaxed),
            duration: self.since.elapsed(),
            scrubbed: scrubbed.load(Relaxed),
            tokens: self.settle(None, complete.load(Relaxed)),
            is_complete: complete.load(Relaxed),
        };
        if outcome.bytes_out > 0 && !is_large && self.terms().grants().is_empty() {
            self.journal.add_upload(&self.attempt, &receipt, outcome.bytes_out);
        }
        self.journal.conclude(receipt, &self.attempt.connection, outcome);
    }
}

impl AsRef<[u8]> for Queued {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.transfer
            .backlog(self.direction)
            .into_iter()
            .for_each(|backlog| backlog.remove(self.bytes.len()));
    }
}
