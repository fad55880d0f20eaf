//! Several logs as one sequence.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use cellgate_policy_lang::printable;

use super::{Entry, Filter, Unanswered};
use crate::gaps::Gaps;
use crate::lines::Lines;
use crate::parse::{self, ReadError};

/// Why a review stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReviewError {
    /// A log could not be read, or is no log.
    #[error("{}", printable(&format!("{}: {cause}", path.display())))]
    Log {
        /// As it was named.
        path: PathBuf,
        /// What is wrong with it.
        cause: ReadError,
    },
    /// The result could not be written.
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
}

/// The records of some logs that pass a filter, merged by time. Each log keeps its own order.
pub struct Records {
    sources: Vec<Source>,
    known: HashSet<PathBuf>,
    filter: Filter,
    passed: Unanswered<()>,
    follows: bool,
}

struct Source {
    path: PathBuf,
    lines: Lines,
    records: u64,
    gaps: Gaps,
    damaged: u64,
    first_damage: Option<ReadError>,
    holds_other_text: bool,
}

/// One record on its way past.
pub(crate) struct Seen<'a> {
    /// Which log it is from, counted in the order they were added.
    pub(crate) log: usize,
    pub(crate) line: &'a [u8],
    pub(crate) entry: Entry<'a>,
}

impl Records {
    /// With `follows`, each reading takes up where the last ended, and a half-written line is waited for.
    pub fn new(filter: Filter, follows: bool) -> Self {
        Self { sources: Vec::new(), known: HashSet::new(), filter, passed: Unanswered::default(), follows }
    }

    /// Adds a log, unless it is there already.
    pub fn add(&mut self, log: &Path) -> Result<(), ReviewError> {
        let is_new = !self.known.contains(log)
            && self.known.insert(log.canonicalize().unwrap_or_else(|_| log.to_owned()));
        self.known.insert(log.to_owned());
        if is_new {
            let path = log.to_owned();
            let lines = Lines::open(log, self.follows)
                .map_err(|cause| ReviewError::Log { path: path.clone(), cause: cause.into() })?;
            let (records, gaps, damaged, first_damage, holds_other_text) = Default::default();
            self.sources.push(Source { path, lines, records, gaps, damaged, first_damage, holds_other_text });
        }
        Ok(())
    }

    /// A line for each log's damaged lines, and for each gap in its records, found since the last call.
    pub fn take_warnings(&mut self) -> Vec<String> {
        let warnings = self.sources.iter_mut().filter_map(|source| {
            let (first, count) = (source.first_damage.take()?, std::mem::take(&mut source.damaged));
            let warning = format!("{}: {first} (lines left out: {count})", source.path.display());
            Some(printable(&warning).into_owned())
        });
        [warnings.collect(), self.take_gaps()].concat()
    }

    pub(crate) fn take_gaps(&mut self) -> Vec<String> {
        let gaps = self.sources.iter_mut().flat_map(|Source { path, gaps, .. }| {
            gaps.take().into_iter().map(|gap| format!("{}: {gap}", printable(&path.to_string_lossy())))
        });
        gaps.collect()
    }

    pub(crate) fn paths(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.sources.iter().map(|source| &*source.path)
    }

    pub(crate) fn damaged_lines(&self) -> u64 {
        self.sources.iter().map(|source| source.damaged).sum()
    }

    /// Reads as far as the logs go at present.
    pub(crate) fn for_each(
        &mut self,
        mut take: impl FnMut(&Seen<'_>) -> io::Result<()>,
    ) -> Result<(), ReviewError> {
        let mut queue = BinaryHeap::new();
        for (log, source) in self.sources.iter_mut().enumerate() {
            queue.extend(source.advance()?.map(|time| Reverse((time, log))));
        }
        while let Some(Reverse((_, log))) = queue.pop() {
            let Some(source) = self.sources.get_mut(log) else { break };
            let line = source.lines.trimmed();
            match Entry::parse(line, source.lines.number()) {
                Ok(entry) => {
                    source.records += 1;
                    source.gaps.follow(entry.seq);
                    source.gaps.note(entry.seq, entry.change.as_deref(), entry.detail.as_deref());
                    let seen = Seen { log, line, entry };
                    if passes(&self.filter, &mut self.passed, &seen) {
                        take(&seen)?;
                    }
                }
                Err(damage @ ReadError::Malformed { .. }) => {
                    source.holds_other_text |= !parse::is_torn(line) || line.ends_with(b"}");
                    source.gaps.pass_damage();
                    source.damaged += 1;
                    source.first_damage.get_or_insert(damage);
                }
                Err(cause) => return Err(source.unusable(cause)),
            }
            queue.extend(source.advance()?.map(|time| Reverse((time, log))));
        }
        Ok(())
    }
}

fn passes(filter: &Filter, passed: &mut Unanswered<()>, Seen { log, entry, .. }: &Seen<'_>) -> bool {
    if !filter.needs_decisions() {
        return filter.passes(entry);
    }
    if let Some(seq) = entry.outcome_of() {
        return passed.take(*log, seq).is_some();
    }
    let passes = filter.passes(entry);
    if passes && entry.is_allowed_traffic() {
        passed.insert(*log, entry.seq, ());
    }
    passes
}

impl Source {
    /// Moves to the next line, and gives what to sort it by.
    fn advance(&mut self) -> Result<Option<[u8; 24]>, ReviewError> {
        while self.lines.advance().map_err(|cause| self.unusable(cause))? {
            if !self.lines.trimmed().is_empty() {
                return Ok(Some(time_text(self.lines.trimmed()).unwrap_or_default()));
            }
        }
        let is_no_log = self.records == 0 && self.holds_other_text;
        self.first_damage.take_if(|_| is_no_log).map_or(Ok(None), |cause| Err(self.unusable(cause)))
    }

    fn unusable(&self, cause: ReadError) -> ReviewError {
        ReviewError::Log { path: self.path.clone(), cause }
    }
}

/// Times sort as text, so a line need not be parsed to wait its turn.
fn time_text(line: &[u8]) -> Option<[u8; 24]> {
    const KEY: &[u8] = b"\"time\":";
    let value = line.get(line.windows(KEY.len()).position(|window| window == KEY)? + KEY.len()..)?;
    value.trim_ascii_start().first_chunk().copied()
}
