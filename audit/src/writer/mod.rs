//! Appending to a log.

mod error;
mod file;
mod tail;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cellgate_policy_lang::LogSettings;
use parking_lot::Mutex;

pub use self::error::LogError;
use self::error::Problem;
pub(crate) use self::file::read_end;
use self::file::{LiveFile, Rotation};
use self::tail::{Tail, Terms};
use crate::archive::Archive;
use crate::key::SigningKey;
use crate::lines::Position;
use crate::parts::Parts;
use crate::record::Record;

/// Deferred records are written once they fill this much.
const LARGEST_BACKLOG: usize = 1 << 16;
const USUAL_PART: u64 = 64 << 20;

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

/// Told each time that records reach the file, and once if that fails. It must not block.
pub type Observer = Box<dyn Fn(Result<(), &LogError>) + Send + Sync>;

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

/// One cell's log, locked against other writers while it is open.
pub struct Log {
    path: PathBuf,
    observer: Option<Observer>,
    tail: Mutex<Tail>,
}

impl Log {
    /// Creates the file for its owner alone, or continues the chain that it holds.
    pub fn open(path: &Path, cell: &str) -> Result<Self, LogError> {
        Self::open_with(path, cell, LogOptions::default())
    }

    /// The same, with checkpoints and rotation as `options` say.
    pub fn open_with(path: &Path, cell: &str, options: LogOptions) -> Result<Self, LogError> {
        let LogOptions { key, archive, settings, is_archived, observer } = options;
        let rotation = settings.rotate_at().or(is_archived.then_some(USUAL_PART));
        let rotation =
            rotation.map(|at| Rotation { at, keep: settings.keep_parts().into(), keeps_inode: !is_archived });
        let keep_days = settings.keep_days().filter(|_| is_archived);
        let terms = Terms { cell: cell.to_owned(), key, keep_days, sync: settings.sync() };
        let opened = LiveFile::open(path, rotation).and_then(|(file, last)| {
            if terms.sync {
                file.sync_name()?;
            }
            let continued = archive.filter(|_| last.seq > 0).map(|archive| (archive, last.link));
            Ok(Tail::new(file, &last, terms, continued))
        });
        let tail = opened.map_err(|problem| LogError { path: path.to_owned(), problem })?;
        Ok(Self { path: path.to_owned(), observer, tail: Mutex::new(tail) })
    }

    /// Writes a record now, after any that were deferred.
    pub fn write(&self, record: Record<'_>) -> Result<Written, LogError> {
        self.with_tail(|tail| {
            tail.append(record)?;
            tail.flush()?;
            Ok(Written(tail.seq))
        })
    }

    /// Gives a record its place in the chain, and leaves the system call to whoever next writes.
    pub fn defer(&self, record: Record<'_>) -> Result<Deferred, LogError> {
        self.with_tail(|tail| {
            tail.append(record)?;
            if tail.backlog.len() >= LARGEST_BACKLOG {
                tail.flush()?;
            }
            Ok(Deferred(tail.seq))
        })
    }

    /// Writes the deferred records, unless this one is in the file already.
    pub fn commit(&self, record: &Deferred) -> Result<Written, LogError> {
        self.with_tail(|tail| {
            if tail.written < record.0 {
                tail.flush()?;
            }
            Ok(Written(record.0))
        })
    }

    /// Writes the deferred records. Fails if any earlier write did.
    pub fn flush(&self) -> Result<(), LogError> {
        self.with_tail(Tail::flush)
    }

    /// The end of what has been written.
    pub fn position(&self) -> Position {
        self.tail.lock().file.end
    }

    /// The folder of its rotated parts, if there is one. A cell must be kept from it as from the file.
    pub fn parts_folder(&self) -> Option<PathBuf> {
        Some(Parts::of(&self.path).folder).filter(|folder| folder.is_dir())
    }

    /// Its rotated parts, oldest first.
    pub fn parts(&self) -> io::Result<Vec<PathBuf>> {
        let parts = Parts::of(&self.path);
        Ok(parts.numbers()?.into_iter().map(|number| parts.path(number)).collect())
    }

    fn with_tail<T>(&self, action: impl FnOnce(&mut Tail) -> io::Result<T>) -> Result<T, LogError> {
        let error = |problem: &Problem| LogError { path: self.path.clone(), problem: problem.clone() };
        let mut tail = self.tail.lock();
        if let Some(problem) = &tail.failure {
            return Err(error(problem));
        }
        let before = tail.file.end;
        let result = action(&mut tail)
            .map_err(|cause| error(tail.failure.insert(Problem::Unwritable(Arc::new(cause)))));
        let is_news = result.is_err() || tail.file.end != before;
        drop(tail);
        if let Some(observer) = self.observer.as_ref().filter(|_| is_news) {
            observer(result.as_ref().map(drop));
        }
        result
    }
}
