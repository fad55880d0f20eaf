//! A board that keeps up with its records. It reads only when it is asked, so it costs nothing while nobody looks.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;
use std::path::PathBuf;

use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};

use super::story::Story;
use super::{Board, Chain, Overview, RecordSource, Scope, ShownGroup, ShownStory};
use crate::gaps::Gaps;
use crate::record::log_name;
use crate::review::{Entry, Seen};
use crate::text::counted;
use crate::verify::Trust;

/// Lines are parsed this many at a time. A full batch is shared with a second thread.
const BATCH: usize = 4096;
const MAX_BATCH_BYTES: usize = 8 << 20;
const MAX_STORIES: usize = 8;
const STORY_ROOM: usize = 100;
const MAX_GAPS: usize = 5;

/// What the console shows. Its methods block.
pub struct LiveBoard {
    state: Mutex<State>,
    /// Those that were asked for lately, the latest last.
    stories: Mutex<VecDeque<LiveStory>>,
    /// Tells its versions from those of an earlier process.
    began: i64,
}

struct State {
    source: Box<dyn RecordSource>,
    taken: Taken,
}

#[derive(Default)]
struct Taken {
    board: Board,
    lines: u64,
    damaged: u64,
    /// By log.
    gaps: BTreeMap<usize, Gaps>,
    missing: Vec<String>,
}

struct LiveStory {
    key: (String, String, Vec<usize>),
    source: Box<dyn RecordSource>,
    story: Story,
}

#[derive(Default)]
struct Batch {
    text: Vec<u8>,
    lines: Vec<(usize, Range<usize>)>,
}

impl LiveBoard {
    /// Nothing is read yet.
    pub fn new(source: Box<dyn RecordSource>) -> Self {
        let state = Mutex::new(State { source, taken: Taken::default() });
        Self { state, stories: Mutex::default(), began: Timestamp::now().as_millisecond() }
    }

    /// Reads what has come, so that the next answer is quick.
    pub fn catch_up(&self) -> io::Result<()> {
        self.caught_up().map(drop)
    }

    /// `None` if its version is still `unless`.
    pub fn overview(&self, scope: &Scope, unless: Option<&str>) -> io::Result<Option<Overview>> {
        let Taken { board, lines, damaged, missing, .. } = &self.caught_up()?.taken;
        let version = format!("{:x}-{lines}", self.began);
        if unless == Some(&version) {
            return Ok(None);
        }
        let mut overview = board.overview(scope);
        overview.version = version;
        overview.notices.extend(lacking(*damaged, missing));
        Ok(Some(overview))
    }

    /// One group, under no filter.
    pub fn group(&self, id: &str) -> io::Result<Option<ShownGroup>> {
        Ok(self.caught_up()?.taken.board.group(id))
    }

    /// `None` if no record is of that cell. A paired machine's story is that of all its cells.
    pub fn story(&self, cell: &str, scope: &Scope) -> io::Result<Option<ShownStory>> {
        let state = self.caught_up()?;
        let key = (cell.to_owned(), scope.key.clone(), state.taken.board.logs_of(cell));
        if key.2.is_empty() {
            return Ok(None);
        }
        let known = self.stories.lock().iter().position(|story| story.key == key);
        let known =
            known.and_then(|place| self.stories.lock().remove(place)).filter(|story| story.key == key);
        let new =
            || LiveStory { source: state.source.again(&key.2), key: key.clone(), story: Story::default() };
        let mut live = known.unwrap_or_else(new);
        // A long log then holds up no other answer.
        drop(state);

        let LiveStory { source, story, .. } = &mut live;
        source.read(&mut |log, line| match Entry::parse(line, 0) {
            Ok(entry) if *entry.cell == *cell || log_name(&entry.cell) == cell => {
                story.add(log, &entry, scope, STORY_ROOM);
            }
            Ok(entry) if log_name(cell) == &*entry.cell => story.note_policy(&entry),
            _ => {}
        })?;
        let (shown, mut stories) = (story.shown(), self.stories.lock());
        stories.push_back(live);
        if stories.len() > MAX_STORIES {
            stories.pop_front();
        }
        Ok(Some(shown))
    }

    /// Verifies each log that has records of the cell, from its first line.
    pub fn chains(&self, cell: &str, trust: &Trust) -> io::Result<Vec<Chain>> {
        let places = self.places(cell)?.into_iter();
        Ok(places.map(|place| place.map_or_else(Chain::elsewhere, |log| Chain::of(&log, trust))).collect())
    }

    /// The last of those logs that this machine has.
    pub fn log_of(&self, cell: &str) -> io::Result<Option<PathBuf>> {
        Ok(self.places(cell)?.into_iter().flatten().next_back())
    }

    fn places(&self, cell: &str) -> io::Result<Vec<Result<PathBuf, String>>> {
        let state = self.caught_up()?;
        Ok(state.taken.board.logs_of(cell).into_iter().map(|log| state.source.place(log)).collect())
    }

    fn caught_up(&self) -> io::Result<MutexGuard<'_, State>> {
        let (mut state, mut batch) = (self.state.lock(), Batch::default());
        let State { source, taken } = &mut *state;
        let before = taken.lines;
        let read = source.read(&mut |log, line| {
            batch.lines.push((log, batch.text.len()..batch.text.len() + line.len()));
            batch.text.extend_from_slice(line);
            if batch.lines.len() >= BATCH || batch.text.len() >= MAX_BATCH_BYTES {
                batch.empty_into(taken);
            }
        });
        batch.empty_into(taken);
        for (&log, gaps) in taken.gaps.iter_mut().filter(|_| taken.lines > before) {
            let name = || source.place(log).map_or_else(|name| name, |file| file.display().to_string());
            taken.missing.extend(gaps.take().into_iter().map(|gap| format!("{}: {gap}", name())));
        }
        read.map(|()| state)
    }
}

/// A sentence for each way in which the counts are not complete.
pub(super) fn lacking(damaged: u64, missing: &[String]) -> Vec<String> {
    let damaged =
        (damaged > 0).then(|| format!("{} of the logs could not be read.", counted(damaged, "line")));
    let gaps = missing.iter().take(MAX_GAPS).map(|gap| format!("The counts are not complete. {gap}"));
    let more = missing.len().saturating_sub(MAX_GAPS) as u64;
    let more = (more > 0).then(|| format!("Records are missing in {}.", counted(more, "more place")));
    damaged.into_iter().chain(gaps).chain(more).collect()
}

impl Batch {
    fn empty_into(&mut self, taken: &mut Taken) {
        let parse = |(log, range): &(usize, Range<usize>)| {
            let line = self.text.get(range.clone()).unwrap_or_default();
            Entry::parse(line, 0).map(|entry| Seen { log: *log, line, entry }).map_err(|_| *log)
        };
        // This thread also adds up, so it takes the smaller share.
        let (own, rest) =
            self.lines.split_at(if self.lines.len() < BATCH { self.lines.len() } else { BATCH * 2 / 5 });
        std::thread::scope(|threads| {
            let helper = std::thread::Builder::new();
            let helper = (!rest.is_empty())
                .then(|| helper.spawn_scoped(threads, || Vec::from_iter(rest.iter().map(parse))));
            own.iter().for_each(|line| taken.add(&parse(line)));
            match helper.and_then(|helper| helper.ok()?.join().ok()) {
                Some(parsed) => parsed.iter().for_each(|seen| taken.add(seen)),
                None => rest.iter().for_each(|line| taken.add(&parse(line))),
            }
        });
        self.text.clear();
        self.lines.clear();
    }
}

impl Taken {
    /// An error is the log of a line that is no record.
    fn add(&mut self, seen: &Result<Seen<'_>, usize>) {
        self.lines += 1;
        match seen {
            Ok(seen @ Seen { log, entry, .. }) => {
                let gaps = self.gaps.entry(*log).or_default();
                gaps.follow(entry.seq);
                gaps.note(entry.seq, entry.change.as_deref(), entry.detail.as_deref());
                self.board.add(seen);
            }
            Err(log) => {
                self.gaps.entry(*log).or_default().pass_damage();
                self.damaged += 1;
            }
        }
    }
}
