//! Gets records into the log without holding up a thread that other cells share.
//!
//! A log in the state directory is written on the spot: that is a copy into the kernel's cache, on the disk that
//! all cells share. One that is elsewhere, or that waits for its disk, has a queue and a thread while it is busy.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cellgate_audit::{Deferred, Log, LogError};
use tokio::sync::{Notify, SetOnce, mpsc, watch};

use crate::checkpoint::Tasks;

/// How long an outcome may wait to share a system call with the next decision.
const FLUSH_DELAY: Duration = Duration::from_millis(50);
/// With this many records queued, all that is new is refused until the disk has caught up.
const MAX_QUEUED: usize = 1 << 15;
const MAX_BATCH: usize = 1024;

/// Puts one record in the chain, and gives whoever waits for it to be written.
type Job = Box<dyn FnOnce(&Log) -> Option<(Deferred, Arc<Queued>)> + Send>;

pub(super) struct Writer {
    log: Arc<Log>,
    mode: Mode,
}

enum Mode {
    Direct { unflushed: Arc<Notify> },
    Queue { jobs: mpsc::UnboundedSender<Job>, length: watch::Sender<usize> },
}

/// Stands for one record, from when it is handed to the writer.
pub(in crate::checkpoint) enum Receipt {
    Chained(Deferred),
    Queued(Arc<Queued>),
    Failed(Box<LogError>),
}

#[derive(Default)]
pub(in crate::checkpoint) struct Queued {
    seq: OnceLock<u64>,
    written: SetOnce<Result<u64, LogError>>,
}

impl Writer {
    pub(super) fn new(log: Arc<Log>, may_stall: bool, tasks: &Tasks) -> Self {
        let mode = if may_stall {
            let ((jobs, queue), length) = (mpsc::unbounded_channel(), watch::Sender::new(0));
            // Not among the cell's tasks, whose last records come as they are cut.
            tokio::spawn(drain(Arc::clone(&log), queue, length.clone()));
            Mode::Queue { jobs, length }
        } else {
            let unflushed = Arc::new(Notify::new());
            tasks.spawn(flush_soon(Arc::clone(&log), Arc::clone(&unflushed)));
            Mode::Direct { unflushed }
        };
        Self { log, mode }
    }

    pub(super) fn is_full(&self) -> bool {
        matches!(&self.mode, Mode::Queue { length, .. } if *length.borrow() >= MAX_QUEUED)
    }

    /// `chain` gives the record its place. Records keep the order of these calls.
    pub(super) fn defer(
        &self,
        chain: impl FnOnce(&Log) -> Result<Deferred, LogError> + Send + 'static,
    ) -> Receipt {
        let Mode::Queue { jobs, length } = &self.mode else {
            return chain(&self.log).map_or_else(|error| Receipt::Failed(error.into()), Receipt::Chained);
        };
        let queued = Arc::new(Queued::default());
        let receipt = Receipt::Queued(Arc::clone(&queued));
        enqueue(jobs, length, move |log| match chain(log) {
            Ok(record) => queued.seq.set(record.seq()).ok().map(|()| (record, queued)),
            Err(error) => queued.written.set(Err(error)).ok().and(None),
        });
        receipt
    }

    /// The same, for a record that is to be written whether or not anyone waits for it.
    pub(super) fn write(
        &self,
        chain: impl FnOnce(&Log) -> Result<Deferred, LogError> + Send + 'static,
    ) -> Receipt {
        match self.defer(chain) {
            Receipt::Chained(record) => match self.log.commit(&record) {
                Ok(_) => Receipt::Chained(record),
                Err(error) => Receipt::Failed(error.into()),
            },
            receipt => receipt,
        }
    }

    /// The same, for a record that follows `earlier` and is in no hurry. The log reports its own failures.
    pub(super) fn follow(
        &self,
        earlier: &Receipt,
        chain: impl FnOnce(&Log, u64) -> Result<Deferred, LogError> + Send + 'static,
    ) {
        let earlier = earlier.seq();
        let chain = move |log: &Log| chain(log, earlier()?).ok();
        match &self.mode {
            Mode::Queue { jobs, length } => enqueue(jobs, length, |log| chain(log).and(None)),
            Mode::Direct { unflushed } => chain(&self.log).into_iter().for_each(|_| unflushed.notify_one()),
        }
    }

    /// Gives the record's number once it has reached the kernel.
    pub(super) async fn written(&self, receipt: &Receipt) -> Result<u64, LogError> {
        match receipt {
            Receipt::Chained(record) => self.log.commit(record).map(|written| written.seq()),
            Receipt::Queued(queued) => Box::pin(queued.written.wait()).await.clone(),
            Receipt::Failed(error) => Err(LogError::clone(error)),
        }
    }

    /// Returns when nothing is queued.
    pub(super) async fn settle(&self) {
        if let Mode::Queue { length, .. } = &self.mode {
            drop(length.subscribe().wait_for(|length| *length == 0).await);
        }
    }
}

impl Receipt {
    /// Gives the record's number to any record that is chained after it.
    pub(super) fn seq(&self) -> impl FnOnce() -> Option<u64> + Send + use<> {
        let (known, queued) = match self {
            Self::Chained(record) => (Some(record.seq()), None),
            Self::Queued(queued) => (None, Some(Arc::clone(queued))),
            Self::Failed(_) => (None, None),
        };
        move || known.or_else(|| queued?.seq.get().copied())
    }
}

fn enqueue(
    jobs: &mpsc::UnboundedSender<Job>,
    length: &watch::Sender<usize>,
    job: impl FnOnce(&Log) -> Option<(Deferred, Arc<Queued>)> + Send + 'static,
) {
    length.send_modify(|length| *length += 1);
    if jobs.send(Box::new(job)).is_err() {
        tracing::debug!("a record came after the runtime had stopped");
    }
}

/// Each batch shares one write, and one wait for the disk.
async fn drain(log: Arc<Log>, mut queue: mpsc::UnboundedReceiver<Job>, length: watch::Sender<usize>) {
    loop {
        let (log, mut batch) = (Arc::clone(&log), Vec::new());
        let count @ 1.. = queue.recv_many(&mut batch, MAX_BATCH).await else { return };
        let write = move || {
            let awaited: Vec<_> = batch.into_iter().filter_map(|job| job(&log)).collect();
            let flushed = log.flush();
            for (record, queued) in awaited {
                queued.written.set(flushed.clone().map(|()| record.seq())).ok();
            }
        };
        if tokio::task::spawn_blocking(write).await.is_err() {
            tracing::debug!("the runtime stopped with records queued");
        }
        length.send_modify(|length| *length -= count);
    }
}

async fn flush_soon(log: Arc<Log>, unflushed: Arc<Notify>) {
    loop {
        // The log reports its own failures, and recovers from those that pass.
        log.flush().ok();
        unflushed.notified().await;
        tokio::time::sleep(FLUSH_DELAY).await;
    }
}
