//! Appending to a log.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::chain::Link;
use crate::reader::{self, LONGEST_LINE, ReadError};
use crate::record::{Record, VERSION};

/// Deferred records are written once they fill this much.
const LARGEST_BACKLOG: usize = 1 << 16;

/// Why the log cannot be written.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the log {} {problem}", path.display())]
pub struct LogError {
    path: PathBuf,
    problem: Problem,
}

#[derive(Clone, Debug, thiserror::Error)]
enum Problem {
    #[error("cannot be opened: {0}. Name a file that you can write with --log")]
    Unopenable(Arc<io::Error>),
    #[error("is not a regular file. Name one with --log")]
    Irregular,
    #[error("is in use by another cell. Give this one its own --name or --log")]
    InUse,
    #[error("holds something other than cellgate's records, and was left alone. Name another with --log")]
    Foreign,
    #[error("has format version {0}, which is newer than this cellgate. Upgrade, or name another with --log")]
    TooNew(u32),
    #[error("cannot be written: {0}. No traffic passes without its record: make room, and start again")]
    Unwritable(Arc<io::Error>),
}

impl From<io::Error> for Problem {
    fn from(cause: io::Error) -> Self {
        Self::Unopenable(Arc::new(cause))
    }
}

/// Proof that a record has reached the kernel, so that it outlives this process.
#[derive(Debug)]
pub struct Written(u64);

impl Written {
    /// The record's number.
    pub fn seq(&self) -> u64 {
        self.0
    }
}

/// One cell's log, locked against other writers while it is open.
pub struct Log {
    path: PathBuf,
    cell: String,
    tail: Mutex<Tail>,
}

struct Tail {
    file: File,
    seq: u64,
    link: Link,
    backlog: Vec<u8>,
    clock: Clock,
    /// A failed write may have left half a line, so nothing may follow it.
    failure: Option<Problem>,
}

impl Log {
    /// Creates the file for its owner alone, or continues the chain that it holds.
    pub fn open(path: &Path, cell: &str) -> Result<Self, LogError> {
        let tail = Tail::open(path).map_err(|problem| LogError { path: path.to_owned(), problem })?;
        Ok(Self { path: path.to_owned(), cell: cell.to_owned(), tail: Mutex::new(tail) })
    }

    /// Writes a record now, after any that were deferred.
    pub fn write(&self, record: Record<'_>) -> Result<Written, LogError> {
        self.with_tail(|tail| {
            tail.append(&self.cell, record)?;
            tail.flush()?;
            Ok(Written(tail.seq))
        })
    }

    /// Gives a record its place in the chain, and leaves the system call to the next `write` or `flush`.
    pub fn defer(&self, record: Record<'_>) -> Result<(), LogError> {
        self.with_tail(|tail| {
            tail.append(&self.cell, record)?;
            if tail.backlog.len() >= LARGEST_BACKLOG { tail.flush() } else { Ok(()) }
        })
    }

    /// Writes the deferred records. Fails if any earlier write did.
    pub fn flush(&self) -> Result<(), LogError> {
        self.with_tail(Tail::flush)
    }

    fn with_tail<T>(&self, action: impl FnOnce(&mut Tail) -> io::Result<T>) -> Result<T, LogError> {
        let mut tail = self.tail.lock();
        let problem = match tail.failure.clone() {
            Some(problem) => problem,
            None => match action(&mut tail) {
                Ok(result) => return Ok(result),
                Err(cause) => tail.failure.insert(Problem::Unwritable(Arc::new(cause))).clone(),
            },
        };
        Err(LogError { path: self.path.clone(), problem })
    }
}

impl Tail {
    fn open(path: &Path) -> Result<Self, Problem> {
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed())
            .open(path)?;
        if !file.metadata()?.is_file() {
            return Err(Problem::Irregular);
        }
        file.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Problem::InUse,
            TryLockError::Error(cause) => cause.into(),
        })?;
        let (backlog, clock) = Default::default();
        let mut tail = Self { file, seq: 0, link: Link::FIRST, backlog, clock, failure: None };
        tail.resume()?;
        Ok(tail)
    }

    /// Picks up after the file's last line. A line torn by a crash stays, and is chained like any other.
    fn resume(&mut self) -> Result<(), Problem> {
        let length = self.file.metadata()?.len();
        if length == 0 {
            return Ok(());
        }
        let start = length.saturating_sub(2 * LONGEST_LINE);
        let mut end = vec![0; usize::try_from(length - start).map_err(io::Error::other)?];
        self.file.read_exact_at(&mut end, start)?;

        let text = end.strip_suffix(b"\n").unwrap_or_else(|| {
            self.backlog.push(b'\n');
            &end
        });
        let mut lines = text.rsplit(|&byte| byte == b'\n').peekable();
        self.link = Link::after(lines.peek().unwrap_or(&text));
        for line in lines {
            match reader::parse(line, 0) {
                Ok(record) => {
                    self.seq = record.seq;
                    break;
                }
                Err(ReadError::TooNew { version, .. }) => return Err(Problem::TooNew(version)),
                Err(_) if is_torn_record(line) => {}
                Err(_) => return Err(Problem::Foreign),
            }
        }
        Ok(())
    }

    fn append(&mut self, cell: &str, record: Record<'_>) -> io::Result<()> {
        let start = self.backlog.len();
        let (seq, time) = (self.seq + 1, self.clock.now().into());
        let record =
            Record { v: VERSION, seq, time, cell: cell.into(), prev: self.link.as_str().into(), ..record };
        serde_json::to_writer(&mut self.backlog, &record)?;
        self.link = Link::after(self.backlog.split_at(start).1);
        self.backlog.push(b'\n');
        self.seq = seq;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&self.backlog)?;
        self.backlog.clear();
        Ok(())
    }
}

/// Whether a line could be the start of a record whose write was cut short.
fn is_torn_record(line: &[u8]) -> bool {
    let opening = format!("{{\"v\":{VERSION},\"seq\":");
    !line.is_empty() && line.iter().zip(opening.bytes()).all(|(&found, expected)| found == expected)
}

/// The time as text, formatted once a millisecond however many records fall in it.
#[derive(Default)]
struct Clock {
    millisecond: i64,
    text: String,
}

impl Clock {
    fn now(&mut self) -> &str {
        let now = Timestamp::now();
        if now.as_millisecond() != self.millisecond {
            *self = Self { millisecond: now.as_millisecond(), text: format!("{now:.3}") };
        }
        &self.text
    }
}
