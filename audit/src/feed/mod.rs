//! The records of all logs as one numbered stream. A record keeps its number, so a reader can resume from it.
//!
//! Records are not copied: an `index` says which lines of which log come next. It grows only when someone reads,
//! so the feed costs traffic nothing, and a slow reader is only further back in the same files.

mod changes;
mod index;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;
use serde::Deserialize;

pub(crate) use self::changes::Changes;
use self::index::{Bookmark, Index, Run};
use crate::archive::Archive;
use crate::lines::{Lines, Position};
use crate::parse::ReadError;

/// The most records in one entry of the index, and about the most in one read.
const MAX_RUN: u64 = 256;

/// The feed of one state directory. Any number of processes may have it open. Its methods block.
pub struct Feed {
    archive: Archive,
    folder: PathBuf,
    indexer: Mutex<(Index, Changes)>,
}

/// One reader's place in a [`Feed`].
pub struct FeedReader {
    feed: Arc<Feed>,
    bookmark: Bookmark,
    /// A run that the bookmark has passed, and that could not be read.
    unread: Option<Run>,
    after: u64,
}

/// Why a feed cannot be read from a cursor.
#[derive(Debug, thiserror::Error)]
pub enum CursorError {
    /// Resuming would leave a gap.
    #[error("the events after cursor {0} are no longer kept. Start again from 0")]
    Forgotten(u64),
    /// It is another gateway's, or made up.
    #[error("cursor {0} has not been given out here. Start again from 0")]
    Unknown(u64),
    /// The index or a log failed.
    #[error("cannot read the events: {0}")]
    Unreadable(#[from] io::Error),
}

/// What a line must have to be a record. One that a crash tore is passed over.
#[derive(Deserialize)]
struct Stamp {
    seq: u64,
    time: String,
}

/// The records of one log that have no number yet, with the next in hand.
struct Unnumbered {
    log: PathBuf,
    lines: Lines,
    before: Position,
}

impl Feed {
    /// Nothing is read or created yet.
    pub fn new(state_dir: &Path) -> Arc<Self> {
        let (archive, folder) = (Archive::new(state_dir), state_dir.join("events"));
        let indexer = Mutex::new((Index::new(folder.clone()), Changes::new(archive.clone())));
        Arc::new(Self { archive, folder, indexer })
    }

    /// Takes in a log that is outside the state directory, for good.
    pub fn include(&self, log: &Path) -> io::Result<()> {
        Changes::include(&self.folder, log)
    }

    /// Reads on from the record with the number `after`: 0 is the start, and `None` the present.
    pub fn reader(self: &Arc<Self>, after: Option<u64>) -> Result<FeedReader, CursorError> {
        let last = self.catch_up()?;
        let after = after.unwrap_or(last);
        if after > last {
            return Err(CursorError::Unknown(after));
        }
        let bookmark = Bookmark::near(&self.folder, after)?.ok_or(CursorError::Forgotten(after))?;
        Ok(FeedReader { feed: Arc::clone(self), bookmark, unread: None, after })
    }

    /// Numbers the new records of every log, in the order of their times, and gives the last number.
    fn catch_up(&self) -> io::Result<u64> {
        let (index, changes) = &mut *self.indexer.lock();
        let _lock = index.lock()?;
        let mut number_all = || {
            let (mut logs, mut queue) = (Vec::new(), BinaryHeap::new());
            for log in changes.take(&self.folder)? {
                let name = log.strip_prefix(self.archive.folder()).unwrap_or(&log).to_owned();
                let (mut unnumbered, since) = Unnumbered::after(&log, name.clone(), index.latest(&name))?;
                while let Some(Stamp { time, seq }) = unnumbered.next()? {
                    if time > since {
                        queue.push(Reverse((time, logs.len(), seq)));
                        break;
                    }
                }
                logs.push(unnumbered);
            }
            while let Some(Reverse((time, at, seq))) = queue.pop() {
                let Some(log) = logs.get_mut(at) else { continue };
                let (from, to, until) = (log.before, log.lines.position(), time.clone());
                let mut run = Run { first: 0, count: 1, log: log.log.clone(), from, to, seq, time, until };
                while let Some(Stamp { time, seq }) = log.next()? {
                    if run.count == MAX_RUN || queue.peek().is_some_and(|Reverse(next)| next.0 < time) {
                        queue.push(Reverse((time, at, seq)));
                        break;
                    }
                    (run.count, run.to, run.until) = (run.count + 1, log.lines.position(), time);
                }
                index.push(run, |log| self.archive.folder().join(log).exists())?;
            }
            index.save()
        };
        number_all().inspect_err(|_| {
            (*index, *changes) = (Index::new(self.folder.clone()), Changes::new(self.archive.clone()));
        })
    }
}

impl FeedReader {
    /// The number of the last record that it has given, or that it was told to start after.
    pub fn cursor(&self) -> u64 {
        self.after
    }

    /// The number of the last record that there is for now.
    pub fn present(&self) -> Result<u64, CursorError> {
        Ok(self.feed.catch_up()?)
    }

    /// The next records, each with its number, as they are in their logs. Empty if there are none for now.
    pub fn read(&mut self) -> Result<Vec<(u64, String)>, CursorError> {
        let records = self.read_indexed()?;
        if records.is_empty() && self.feed.catch_up()? > self.after {
            self.read_indexed()
        } else {
            Ok(records)
        }
    }

    fn read_indexed(&mut self) -> Result<Vec<(u64, String)>, CursorError> {
        let mut records = Vec::new();
        while (records.len() as u64) < MAX_RUN {
            match self.read_run() {
                Ok(Some(more)) => records.extend(more),
                Err(error) if records.is_empty() => return Err(error),
                // The cursor has moved past these, so the error waits for the next call.
                Ok(None) | Err(_) => break,
            }
        }
        Ok(records)
    }

    /// `None` at the end of the index.
    fn read_run(&mut self) -> Result<Option<Vec<(u64, String)>>, CursorError> {
        if self.unread.is_none() {
            self.unread = self.bookmark.next(&self.feed.folder)?;
        }
        let Some(run) = &self.unread else { return Ok(None) };
        let (end, mut records) = (run.first + run.count, Vec::new());
        if self.after > 0 && run.first > self.after + 1 {
            return Err(CursorError::Forgotten(self.after));
        }
        if run.count > 0 && end > self.after + 1 {
            let mut lines = Unnumbered::at(&self.feed.archive.folder().join(&run.log), run, run.from);
            // Otherwise its log has expired.
            if lines.next()?.is_some_and(|stamp| run.begins_with(&stamp)) {
                for number in run.first..end {
                    if number > run.first && lines.next()?.is_none() {
                        break;
                    }
                    let line = || (number, String::from_utf8_lossy(lines.lines.trimmed()).into_owned());
                    records.extend((number > self.after).then(line));
                }
            }
            self.after = end - 1;
        }
        self.unread = None;
        Ok(Some(records))
    }
}

impl Run {
    fn begins_with(&self, stamp: &Stamp) -> bool {
        (stamp.seq, &stamp.time) == (self.seq, &self.time)
    }
}

impl Unnumbered {
    fn at(path: &Path, run: &Run, position: Position) -> Self {
        Self { log: run.log.clone(), lines: Lines::resume(path, position), before: position }
    }

    /// Also gives the time that a record must be later than. A log that is not as `latest` left it has been
    /// replaced by a namesake or has lost its end, and only times can then tell what is new.
    fn after(path: &Path, log: PathBuf, latest: Option<&Run>) -> io::Result<(Self, String)> {
        if let Some(run) = latest {
            let mut known = Self::at(path, run, run.from);
            if known
                .next()?
                .is_some_and(|it| run.begins_with(&it) || known.lines.position().part > run.from.part)
            {
                return Ok((Self::at(path, run, run.to), String::new()));
            }
        }
        let lines = Lines::resume(path, Position::START);
        let since = latest.map(|run| run.until.clone()).unwrap_or_default();
        Ok((Self { log, lines, before: Position::START }, since))
    }

    /// A damaged log ends here, and holds up no other. An error is a fault of the machine's, which may pass.
    fn next(&mut self) -> io::Result<Option<Stamp>> {
        let may_pass = |cause: &io::Error| {
            matches!(
                Errno::from_io_error(cause),
                Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::IO)
            )
        };
        loop {
            self.before = self.lines.position();
            match self.lines.advance() {
                Err(ReadError::Io(cause)) if may_pass(&cause) => return Err(cause),
                Ok(false) | Err(_) => return Ok(None),
                Ok(true) => {}
            }
            if let Ok(stamp) = serde_json::from_slice(self.lines.trimmed()) {
                return Ok(Some(stamp));
            }
        }
    }
}
