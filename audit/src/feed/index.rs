//! Which lines of which log have which numbers: `events/FIRST.index-1`, a line of JSON for each run of records.
//!
//! Each file begins by repeating the latest run of every log, with a count of 0, so that only the newest has to be
//! read to go on.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::lines::Position;

const EXTENSION: &str = "index-1";
/// Runs in one file, and files that are kept.
const MAX_RUNS: usize = if cfg!(test) { 8 } else { 1 << 16 };
const MAX_FILES: usize = if cfg!(test) { 4 } else { 128 };

/// Records that follow one another in one log, and in the feed.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Run {
    pub(super) first: u64,
    pub(super) count: u64,
    /// From the folder of logs.
    pub(super) log: PathBuf,
    pub(super) from: Position,
    pub(super) to: Position,
    /// Of its first record, which shows that the log is still the same.
    pub(super) seq: u64,
    pub(super) time: String,
    /// The time of its last.
    pub(super) until: String,
}

/// A place in the index.
pub(super) struct Bookmark {
    file: u64,
    offset: u64,
    /// The number after those that have been read, which names the next file.
    next: u64,
    open: Option<BufReader<File>>,
}

/// The index's end, for adding to it.
pub(super) struct Index {
    folder: PathBuf,
    end: Option<Bookmark>,
    latest: HashMap<PathBuf, Run>,
    runs_in_file: usize,
    unsaved: Vec<u8>,
}

impl Bookmark {
    /// At the start of the file that has the record after `after`. `None` if that has been removed.
    pub(super) fn near(folder: &Path, after: u64) -> io::Result<Option<Self>> {
        let files = files(folder)?;
        let holder = files.iter().rfind(|&&first| first <= after.saturating_add(1));
        let oldest = (after == 0).then(|| files.first().unwrap_or(&1));
        Ok(holder.or(oldest).or(files.is_empty().then_some(&1)).copied().map(Self::at_start_of))
    }

    fn at_start_of(file: u64) -> Self {
        Self { file, offset: 0, next: file, open: None }
    }

    /// `None` at the end, for now.
    pub(super) fn next(&mut self, folder: &Path) -> io::Result<Option<Run>> {
        loop {
            if let Some(run) = self.next_in_file(folder)? {
                return Ok(Some(run));
            }
            // A later file is made only once this one is whole, so a second look misses nothing.
            let Some(later) = files(folder)?.into_iter().find(|&file| file > self.file) else {
                return Ok(None);
            };
            if let Some(run) = self.next_in_file(folder)? {
                return Ok(Some(run));
            }
            *self = Self::at_start_of(later);
        }
    }

    fn next_in_file(&mut self, folder: &Path) -> io::Result<Option<Run>> {
        let mut file = match self.open.take().ok_or(()).or_else(|()| self.reopen(folder)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let mut line = Vec::new();
        file.read_until(b'\n', &mut line)?;
        // A line that is not whole is being written, or was torn by a crash and will be cut off.
        let Some(Ok(run)) = line.strip_suffix(b"\n").map(serde_json::from_slice::<Run>) else {
            return Ok(None);
        };
        (self.offset, self.next) = (self.offset + line.len() as u64, run.first + run.count);
        self.open = Some(file);
        Ok(Some(run))
    }

    fn reopen(&self, folder: &Path) -> io::Result<BufReader<File>> {
        let mut file = File::open(path(folder, self.file))?;
        file.seek(SeekFrom::Start(self.offset)).map(|_| BufReader::new(file))
    }
}

impl Index {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, end: None, latest: HashMap::new(), runs_in_file: 0, unsaved: Vec::new() }
    }

    /// Keeps other processes out until the result is dropped, and takes in what they have added.
    pub(super) fn lock(&mut self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::create(self.folder.join("lock"))?;
        lock.lock()?;
        let mut end = match self.end.take() {
            Some(end) => end,
            None => Bookmark::at_start_of(files(&self.folder)?.pop().unwrap_or(1)),
        };
        while let Some(run) = end.next(&self.folder)? {
            self.runs_in_file = if run.count == 0 { 0 } else { self.runs_in_file + 1 };
            self.latest.insert(run.log.clone(), run);
        }
        self.end = Some(end);
        Ok(lock)
    }

    pub(super) fn latest(&self, log: &Path) -> Option<&Run> {
        self.latest.get(log)
    }

    /// Gives the run its numbers. A log for which `exists` is false may be forgotten.
    pub(super) fn push(&mut self, run: Run, exists: impl Fn(&Path) -> bool) -> io::Result<()> {
        if self.runs_in_file >= MAX_RUNS {
            self.latest.retain(|log, _| exists(log));
            self.begin_file()?;
        }
        let end = self.end.as_mut().ok_or(ErrorKind::NotConnected)?;
        let run = Run { first: end.next, ..run };
        writeln!(self.unsaved, "{}", serde_json::to_string(&run)?)?;
        (end.next, self.runs_in_file) = (end.next + run.count, self.runs_in_file + 1);
        self.latest.insert(run.log.clone(), run);
        Ok(())
    }

    /// Writes what has been pushed, and gives the last number.
    pub(super) fn save(&mut self) -> io::Result<u64> {
        let end = self.end.as_mut().ok_or(ErrorKind::NotConnected)?;
        if !self.unsaved.is_empty() {
            let mut file = OpenOptions::new().append(true).create(true).open(path(&self.folder, end.file))?;
            file.set_len(end.offset)?;
            file.write_all(&self.unsaved)?;
            end.offset += std::mem::take(&mut self.unsaved).len() as u64;
        }
        Ok(end.next - 1)
    }

    fn begin_file(&mut self) -> io::Result<()> {
        let (first, mut text) = (self.save()? + 1, Vec::new());
        for run in self.latest.values() {
            writeln!(text, "{}", serde_json::to_string(&Run { first, count: 0, ..run.clone() })?)?;
        }
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(&text)?;
        draft.as_file().sync_all()?;
        draft.persist(path(&self.folder, first))?;
        self.end = Some(Bookmark { offset: text.len() as u64, ..Bookmark::at_start_of(first) });
        self.runs_in_file = 0;
        let excess = files(&self.folder)?.into_iter().rev().skip(MAX_FILES);
        excess.map(|file| path(&self.folder, file)).try_for_each(fs::remove_file)
    }
}

fn path(folder: &Path, first: u64) -> PathBuf {
    folder.join(format!("{first}.{EXTENSION}"))
}

/// The first number of each, in order.
fn files(folder: &Path) -> io::Result<Vec<u64>> {
    let first = |name: &str| name.strip_suffix(EXTENSION)?.strip_suffix('.')?.parse::<u64>().ok();
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        files.extend(entry?.file_name().to_str().and_then(first));
    }
    files.sort_unstable();
    Ok(files)
}
