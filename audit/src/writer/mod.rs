//! Appending to a log. A caller's thread only chains and writes; `sync` and `tidy` do the rest on theirs.

mod error;
mod file;
mod resume;
mod retention;
mod room;
mod shared;
mod stall;
mod sync;
mod tail;
mod tidy;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use cellgate_policy_lang::LogSettings;
use parking_lot::Mutex;

pub use self::error::LogError;
use self::error::Problem;
use self::file::{LiveFile, Rotation};
use self::retention::Retention;
use self::room::{Room, Share};
pub use self::shared::Observer;
use self::shared::Shared;
use self::tail::{Tail, Terms};
use crate::archive::Archive;
use crate::key::SigningKey;
use crate::lines::Position;
use crate::parts::Parts;
use crate::record::{NewRecord, Record};

/// Deferred records are written once they fill this much.
const MAX_BACKLOG: usize = 1 << 16;
/// A batch is written in pieces of this size, and between them a decision gets its turn.
const MAX_BATCH: usize = 1 << 18;

/// Proof that a record has reached the kernel, so that it outlives this process.
#[derive(Debug)]
pub struct Written(u64);

impl Written {
    /// The record's number.
    pub fn seq(&self) -> u64 {
        self.0
    }
}

/// A record that has its place in the chain, and may not have reached the kernel.
#[derive(Debug)]
pub struct Deferred(u64);

impl Deferred {
    /// The record's number.
    pub fn seq(&self) -> u64 {
        self.0
    }
}

/// How a log is kept. By default it is unsigned, and is neither rotated nor removed.
#[derive(Default)]
#[non_exhaustive]
pub struct LogOptions {
    /// Signs the checkpoints.
    pub key: Option<SigningKey>,
    /// Remembers that a run was appended, so that cutting off the whole run shows.
    pub archive: Option<Archive>,
    /// The policy's `[log]` table.
    pub settings: LogSettings,
    /// The file is cellgate's own, in a folder that no cell sees: it rotates by default, and expires.
    pub is_archived: bool,
    /// Follows the writes.
    pub observer: Option<Observer>,
}

/// Has the process that took a log over write a record, and gives the record's number.
pub type Relay = Box<dyn Fn(&Record<'_>) -> std::io::Result<u64> + Send + Sync>;

/// One cell's log, locked against other writers while it is open.
pub struct Log(Arc<Shared>);

impl Log {
    /// Creates the file for its owner alone, or continues the chain that it holds.
    pub fn open(path: &Path, cell: &str) -> Result<Self, LogError> {
        Self::open_with(path, cell, LogOptions::default())
    }

    /// The same, with checkpoints and rotation as `options` say.
    pub fn open_with(path: &Path, cell: &str, options: LogOptions) -> Result<Self, LogError> {
        let LogOptions { key, archive, settings, is_archived, observer } = options;
        let rotate_at = settings.rotate_at().or(is_archived.then(|| settings.usual_part_size()));
        let keep_days = settings.keep_days().filter(|_| is_archived);
        let retention = Retention { keep_parts: settings.keep_parts(), keep_days };
        let window = rotate_at.zip(retention.keep_parts).map(|(at, parts)| at.saturating_mul(parts.into()));
        let open = || {
            let (file, last) =
                LiveFile::open(path, rotate_at.map(|at| Rotation { at, keeps_inode: !is_archived }))?;
            let parts = file.parts.clone();
            let continued = archive.filter(|_| last.seq > 0).map(|archive| (archive, last.link));
            let terms = Terms { cell: cell.to_owned(), key, keep_days, continued };
            let tail = Mutex::new(Tail::new(file, &last, terms, Room::new(&settings, window))?);
            let (awaits_sync, awaits_tidying, is_dropped, tidying, synced) = Default::default();
            let (path, waits_for_disk) = (path.to_owned(), settings.sync());
            let log = Shared {
                path,
                observer,
                retention,
                waits_for_disk,
                awaits_sync,
                awaits_tidying,
                is_dropped,
                tidying,
                synced,
                tail,
            };
            // Now, so that `start` states it and the first decision has the room. Tidying reports a failure.
            tidy::plan_removal(&log, &parts).ok();
            Ok(Self(Arc::new(log)))
        };
        open().map_err(|problem| LogError { path: path.to_owned(), problem })
    }

    /// Writes a record now, after any that were deferred.
    pub fn write<'a>(&self, record: impl Into<NewRecord<'a>>) -> Result<Written, LogError> {
        let seq = self.with_tail(|tail| {
            let seq = tail.append(record.into())?;
            tail.flush()?;
            Ok(seq.unwrap_or(tail.seq))
        })?;
        self.written(seq)
    }

    /// Writes a burst of `exec` or `file` records, with one system call for each 256 KiB of them.
    /// Those past the trajectory's share are left out, which is no error.
    pub fn write_batch<'a>(&self, records: impl IntoIterator<Item = NewRecord<'a>>) -> Result<(), LogError> {
        // Making a record can be slow, so it is not done under the lock.
        let mut records = records.into_iter().collect::<Vec<_>>().into_iter();
        while records.len() > 0 {
            self.with_tail(|tail| {
                while tail.backlog.len() < MAX_BATCH
                    && let Some(record) = records.next()
                {
                    tail.append(record)?;
                }
                tail.flush()
            })?;
        }
        Ok(())
    }

    /// Gives a record its place in the chain, and leaves the system call to whoever next writes.
    pub fn defer<'a>(&self, record: impl Into<NewRecord<'a>>) -> Result<Deferred, LogError> {
        self.with_tail(|tail| {
            let seq = tail.append(record.into())?;
            if tail.backlog.len() >= MAX_BACKLOG && tail.stall.is_none() {
                tail.flush()?;
            }
            Ok(Deferred(seq.unwrap_or(tail.seq)))
        })
    }

    /// Writes the deferred records, unless this one is in the file already.
    pub fn commit(&self, record: &Deferred) -> Result<Written, LogError> {
        self.with_tail(|tail| if tail.written < record.0 { tail.flush() } else { Ok(()) })?;
        self.written(record.0)
    }

    /// Writes the deferred records. Fails while the disk has no room, and for good after any other failure.
    pub fn flush(&self) -> Result<(), LogError> {
        let seq = self.with_tail(|tail| tail.flush().map(|()| tail.written))?;
        self.written(seq).map(drop)
    }

    /// Blocks until every record is on the disk, and every part is compressed or removed as it should be.
    pub fn settle(&self) -> Result<(), LogError> {
        self.flush()?;
        tidy::now(&self.0);
        sync::through(&self.0, self.with_tail(|tail| Ok(tail.written))?)
    }

    /// Writes `stop`, and settles. It blocks, since the process may end as soon as it returns.
    pub fn close(&self, exit: Option<u8>) -> Result<(), LogError> {
        if self.0.tail.lock().relay.is_some() {
            return Ok(());
        }
        // So that `stop` can state what is to be removed.
        let settled = if self.parts_folder().is_some() { self.settle() } else { Ok(()) };
        let closed = settled.and_then(|()| self.write(NewRecord::stop(exit))).and_then(|_| self.settle());
        closed.map_err(|error| {
            let mut tail = self.0.tail.lock();
            tail.give_up();
            tail.failure.clone().map_or(error, |problem| self.0.error(problem))
        })
    }

    /// Lets another process open the log and go on with its chain. Later records go to `relay`. It blocks.
    pub fn hand_over(&self, relay: Relay) {
        self.0.is_dropped.store(true, SeqCst);
        let _interrupted = self.0.tidying.lock();
        let mut tail = self.0.tail.lock();
        if tail.failure.is_some() || tail.flush().is_err() {
            tail.give_up();
        }
        tail.relay = Some(relay);
        tail.file.file.unlock().ok();
    }

    /// The other end of a [`Relay`].
    pub fn write_relayed(&self, record: Record<'_>) -> Result<Written, LogError> {
        self.write(NewRecord(record))
    }

    /// Why no decision can be recorded at present.
    pub fn obstacle(&self) -> Option<LogError> {
        let tail = self.0.tail.lock();
        let full = (!tail.room.admits(Share::Decisions)).then_some(Problem::Full(tail.room.max_decisions));
        let stalled = tail.stall.as_ref().map(|stall| stall.problem.clone());
        tail.failure.clone().or(stalled).or(full).map(|problem| self.0.error(problem))
    }

    /// The end of what has been written.
    pub fn position(&self) -> Position {
        self.0.tail.lock().file.end
    }

    /// The folder of its rotated parts, if there is one. A cell must be kept from it as from the file.
    pub fn parts_folder(&self) -> Option<PathBuf> {
        Some(Parts::of(&self.0.path).folder).filter(|folder| folder.is_dir())
    }

    fn written(&self, seq: u64) -> Result<Written, LogError> {
        if self.0.waits_for_disk {
            sync::through(&self.0, seq)?;
        }
        Ok(Written(seq))
    }

    fn with_tail<T>(&self, action: impl FnOnce(&mut Tail) -> Result<T, Problem>) -> Result<T, LogError> {
        let log = &self.0;
        let mut tail = log.tail.lock();
        if let Some(problem) = &tail.failure {
            return Err(log.error(problem.clone()));
        }
        let (before, was_stalled) = (tail.file.end, tail.stall.is_some());
        let result = match action(&mut tail) {
            Err(problem @ Problem::Unwritable(_)) => return Err(log.fail(tail, problem)),
            result => result.map_err(|problem| log.error(problem)),
        };
        let (has_grown, is_untidy) = (tail.file.end != before, std::mem::take(&mut tail.is_untidy));
        let stall =
            tail.stall.as_ref().filter(|_| !was_stalled).map(|stall| log.error(stall.problem.clone()));
        drop(tail);
        let unserved = |cause| log.fail(log.tail.lock(), Problem::unwritable(cause));
        if is_untidy {
            tidy::soon(log).map_err(unserved)?;
        }
        if let Some(stall) = stall {
            sync::soon(log).map_err(unserved)?;
            log.tell(Err(&stall));
        }
        if has_grown {
            sync::soon(log).map_err(unserved)?;
            log.tell(Ok(()));
            // Only the first decision that finds the log full writes anything.
            let full = result.as_ref().err().filter(|error| matches!(error.problem, Problem::Full(_)));
            full.inspect(|&full| log.tell(Err(full)));
        }
        result
    }
}

impl Drop for Log {
    /// Lets the next writer in at once, though a last sync may still be waiting with the file open.
    fn drop(&mut self) {
        self.0.is_dropped.store(true, SeqCst);
        let _interrupted = self.0.tidying.lock();
        let mut tail = self.0.tail.lock();
        tail.give_up();
        tail.file.file.unlock().ok();
    }
}
