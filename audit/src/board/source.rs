//! Where a live board's records come from.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::{Path, PathBuf};

use crate::archive::Archive;
use crate::chain::Link;
use crate::feed::Changes;
use crate::lines::{Lines, Position};

/// The records of a state directory, or of a fleet: the same that `/v1/events` gives. Its methods block.
pub trait RecordSource: Send {
    /// Gives `take` each record that it has not given yet, with a small number for its log. Each log keeps its order.
    fn read(&mut self, take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()>;

    /// A new source of those logs alone, from their start.
    fn again(&self, logs: &[usize]) -> Box<dyn RecordSource>;

    /// A log's file if this machine has it, or else what to call the log.
    fn place(&self, log: usize) -> Result<PathBuf, String>;
}

/// The logs of one state directory. It reads them one after another, which is far quicker than the feed's merging.
pub struct LogFolder {
    logs: Vec<Tail>,
    numbers: HashMap<PathBuf, usize>,
    /// Finds new logs and those that have grown, given the feed's folder. Without it, each of `logs` is looked at.
    changes: Option<(Changes, PathBuf)>,
}

struct Tail {
    path: PathBuf,
    /// Where the last line that was read begins, and its hash.
    last: Option<(Position, Link)>,
}

impl LogFolder {
    /// Nothing is read yet.
    pub fn new(state_dir: &Path) -> Self {
        let changes = (Changes::new(Archive::new(state_dir)), state_dir.join("events"));
        Self { logs: Vec::new(), numbers: HashMap::new(), changes: Some(changes) }
    }

    fn number(&mut self, path: PathBuf) -> usize {
        *self.numbers.entry(path).or_insert_with_key(|path| {
            self.logs.push(Tail { path: path.clone(), last: None });
            self.logs.len() - 1
        })
    }
}

impl RecordSource for LogFolder {
    fn read(&mut self, take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()> {
        let changed: BTreeSet<usize> = match &mut self.changes {
            Some((changes, feed)) => changes.take(feed)?.into_iter().map(|log| self.number(log)).collect(),
            None => (0..self.logs.len()).collect(),
        };
        for log in changed {
            self.logs.get_mut(log).into_iter().for_each(|tail| tail.read(|line| take(log, line)));
        }
        Ok(())
    }

    fn again(&self, logs: &[usize]) -> Box<dyn RecordSource> {
        let logs =
            logs.iter().filter_map(|&log| Some(Tail { path: self.logs.get(log)?.path.clone(), last: None }));
        Box::new(Self { logs: logs.collect(), numbers: HashMap::new(), changes: None })
    }

    fn place(&self, log: usize) -> Result<PathBuf, String> {
        self.logs.get(log).map(|tail| tail.path.clone()).ok_or_else(String::new)
    }
}

impl Tail {
    fn read(&mut self, mut take: impl FnMut(&[u8])) {
        let (mut lines, mut last, mut line) = (self.resume(), None, Vec::new());
        loop {
            let before = lines.position();
            match lines.advance() {
                Ok(true) => {
                    last = Some(before);
                    lines.line().clone_into(&mut line);
                }
                Ok(false) => break,
                // It is counted as a line that is no record, and holds up no other log.
                Err(_) => break take(b"?"),
            }
            if !lines.trimmed().is_empty() {
                take(lines.trimmed());
            }
        }
        self.last = last.map(|position| (position, Link::after(&line))).or(self.last);
    }

    /// After the last line that was read, or at the start of a namesake that has taken the log's place.
    fn resume(&self) -> Lines {
        let Some((position, link)) = self.last else { return Lines::resume(&self.path, Position::START) };
        let mut lines = Lines::resume(&self.path, position);
        match lines.advance() {
            Ok(true) if Link::after(lines.line()).as_str() == link.as_str() => lines,
            // Retention has removed that part.
            Ok(true) if lines.position().part > position.part => Lines::resume(&self.path, position),
            _ => Lines::resume(&self.path, Position::START),
        }
    }
}
