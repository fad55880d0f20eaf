//! The end of the chain: gives each record its number, its link and, when one is due, a signature.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::error::Problem;
use super::file::LiveFile;
use super::resume::LastLine;
use super::retention::{self, Beginning};
use super::room::{Room, Share, Usage};
use super::stall::Stall;
use crate::archive::Archive;
use crate::chain::Link;
use crate::key::SigningKey;
use crate::parse::{LONGEST_LINE, VERSION};
use crate::record::{Event, NewRecord, Record};
use crate::text::inert_json;

/// A record is a checkpoint if it comes this many records or bytes, or this long, after the last.
const CHECKPOINT_RECORDS: u64 = 1000;
const CHECKPOINT_BYTES: u64 = LONGEST_LINE / 2;
const CHECKPOINT_MILLISECONDS: u64 = 10_000;
const SEEK_ROOM_EVERY: Duration = Duration::from_mins(1);
/// What an idle log may keep of its buffer.
const IDLE_BACKLOG: usize = 1 << 12;

pub(super) struct Tail {
    pub(super) file: LiveFile,
    pub(super) seq: u64,
    /// The last `seq` that is in the file.
    pub(super) written: u64,
    pub(super) backlog: Vec<u8>,
    /// Something may have been lost, so nothing may follow.
    pub(super) failure: Option<Problem>,
    pub(super) stall: Option<Stall>,
    pub(super) room: Room,
    /// The shares that are spent, and whose `missed` record is written.
    pub(super) spent: Vec<Share>,
    room_sought: Option<Instant>,
    pub(super) kept: Beginning,
    /// Whether the next record is to state `kept`.
    must_state_kept: bool,
    pub(super) removable: Option<Removable>,
    /// There may be a part to make, compress or remove.
    pub(super) is_untidy: bool,
    pub(super) is_stopped: bool,
    /// Present once the file is another process's.
    pub(super) relay: Option<super::Relay>,
    has_written: bool,
    trajectory_bytes: u64,
    link: Link,
    clock: Clock,
    /// `None` if the next record has to be one.
    checkpoint: Option<Checkpoint>,
    terms: Terms,
}

pub(super) struct Terms {
    pub(super) cell: String,
    pub(super) key: Option<SigningKey>,
    pub(super) keep_days: Option<u32>,
    /// The line that this run follows, until the archive has been told.
    pub(super) continued: Option<(Archive, Link)>,
}

/// Record `stated_by` says that the parts `before` this one are removed.
pub(super) struct Removable {
    pub(super) before: u64,
    pub(super) stated_by: u64,
}

struct Checkpoint {
    seq: u64,
    millisecond: i64,
    bytes_since: u64,
}

impl Tail {
    /// `room` is given what the log already holds.
    pub(super) fn new(file: LiveFile, last: &LastLine, terms: Terms, mut room: Room) -> io::Result<Self> {
        let (parts, numbers) = (&file.parts, file.parts.numbers()?);
        let oldest = numbers.first().and_then(|&number| Some((number, parts.open(number).ok()??)));
        let kept = oldest.map(|(number, content)| Beginning::of(number, &content)).transpose()?.flatten();
        let kept = kept.unwrap_or(Beginning::OF_ALL);
        let in_parts = numbers.iter().map(|&number| retention::length(parts, number));
        let total = in_parts.fold(file.end.offset, u64::saturating_add);
        let trajectory = last.trajectory_bytes.saturating_sub(kept.trajectory_bytes).min(total);
        room.used = Usage { total, trajectory };
        Ok(Self {
            file,
            seq: last.seq,
            written: last.seq,
            backlog: if last.lacks_newline { vec![b'\n'] } else { Vec::new() },
            failure: None,
            stall: None,
            room,
            spent: Vec::new(),
            room_sought: None,
            kept,
            must_state_kept: false,
            removable: None,
            is_untidy: !numbers.is_empty(),
            is_stopped: false,
            relay: None,
            has_written: false,
            trajectory_bytes: last.trajectory_bytes,
            link: last.link,
            clock: Clock::default(),
            checkpoint: None,
            terms,
        })
    }

    /// Gives the record's `seq`, or `None` if it was left out because the trajectory's share is spent.
    pub(super) fn append(&mut self, record: NewRecord<'_>) -> Result<Option<u64>, Problem> {
        if let Some(relay) = &self.relay {
            self.seq = relay(&record).map_err(Problem::unwritable)?;
            self.written = self.seq;
            return Ok(Some(self.seq));
        }
        let share = Share::of(&record);
        match self.resume().and_then(|()| self.rotate_if_due().map_err(|cause| self.stall_on(cause))) {
            // The end of traffic under way is kept, and there is only so much of that.
            Err(Problem::NoRoom(_)) if record.answers.is_some() => {}
            Err(problem) => {
                self.stall
                    .iter_mut()
                    .for_each(|stall| stall.refused += u64::from(share == Some(Share::Decisions)));
                return Err(problem);
            }
            Ok(()) => {}
        }
        let Some(share) = share.filter(|&share| !self.room.admits(share)) else {
            self.add(record).map_err(Problem::unwritable)?;
            return Ok(Some(self.seq));
        };
        // Parts age while nothing is written, and may by now be old enough to make room.
        if self.room_sought.is_none_or(|when| when.elapsed() >= SEEK_ROOM_EVERY) {
            (self.room_sought, self.is_untidy) = (Some(Instant::now()), true);
        }
        if !self.spent.contains(&share) {
            self.spent.push(share);
            let missed = record.into_missed(self.room.explain(share));
            self.add(missed).map_err(Problem::unwritable)?;
            self.flush()?;
        }
        if share == Share::Decisions { Err(Problem::Full(self.room.max_decisions)) } else { Ok(None) }
    }

    pub(super) fn flush(&mut self) -> Result<(), Problem> {
        self.resume()?;
        self.write_backlog().map_err(|cause| self.stall_on(cause))
    }

    /// Ends a stall, if there is room by now for all that waited and for the record of the gap.
    fn resume(&mut self) -> Result<(), Problem> {
        if self.stall.is_none() {
            return Ok(());
        }
        self.write_backlog().and_then(|()| self.rotate_if_due()).map_err(Problem::unwritten)?;
        if let Some(stall) = self.stall.take() {
            self.add(stall.account(self.seq)).map_err(Problem::unwritable)?;
        }
        self.flush()
    }

    fn stall_on(&mut self, cause: io::Error) -> Problem {
        let problem = Problem::unwritten(cause);
        if matches!(problem, Problem::NoRoom(_)) {
            self.stall = Some(Stall::new(problem.clone(), self.written + 1));
        }
        problem
    }

    /// Makes a stall last, and leaves the file ending in a whole line.
    pub(super) fn give_up(&mut self) {
        if let Some(Stall { problem: Problem::NoRoom(cause), .. }) = self.stall.take() {
            self.failure.get_or_insert(Problem::Unwritable(cause));
            // If this fails, readers take the line for one that a crash tore.
            self.file.abandon(&self.backlog).ok();
        }
    }

    fn write_backlog(&mut self) -> io::Result<()> {
        if !self.backlog.is_empty() {
            self.file.append(&self.backlog)?;
            self.is_untidy |=
                self.removable.as_ref().is_some_and(|removable| removable.stated_by > self.written);
            self.written = self.seq;
            self.backlog.clear();
            self.backlog.shrink_to(IDLE_BACKLOG);
            self.has_written = true;
        }
        // Not at opening: a cell that then fails to start has continued nothing.
        if let Some((archive, link)) = self.terms.continued.as_ref().filter(|_| self.has_written) {
            archive.note_continued(link)?;
            self.terms.continued = None;
        }
        Ok(())
    }

    /// Gives up what precedes `kept`. The next record says so, and only then may those parts be removed.
    pub(super) fn keep_from(&mut self, kept: Beginning, freed: Usage) {
        self.room.release(freed);
        self.spent.retain(|&share| !self.room.admits(share));
        (self.kept, self.must_state_kept, self.checkpoint) = (kept, true, None);
    }

    /// Each part begins with a checkpoint, so that it can become the log's beginning.
    pub(super) fn note_rotation(&mut self) {
        (self.checkpoint, self.is_untidy) = (None, true);
    }

    fn rotate_if_due(&mut self) -> io::Result<()> {
        match self.file.due_rotation(self.backlog.len()) {
            None => {}
            // Copying is too slow to be done here.
            Some(rotation) if rotation.keeps_inode => self.is_untidy = true,
            Some(_) => {
                self.write_backlog()?;
                self.file.rotate_by_rename()?;
                self.note_rotation();
            }
        }
        Ok(())
    }

    fn add(&mut self, NewRecord(record): NewRecord<'_>) -> io::Result<()> {
        let event = record.event;
        let length = self.chain(record)?;
        self.is_stopped = event == Event::Stop;
        self.room.used.total = self.room.used.total.saturating_add(length);
        if matches!(event, Event::Exec | Event::File) {
            self.room.used.trajectory += length;
            self.trajectory_bytes = self.trajectory_bytes.saturating_add(length);
        }
        Ok(())
    }

    /// Gives the line's length, with its newline.
    fn chain(&mut self, record: Record<'_>) -> io::Result<u64> {
        let (start, seq, event) = (self.backlog.len(), self.seq + 1, record.event);
        let cell = if record.cell.is_empty() { self.terms.cell.as_str().into() } else { record.cell };
        let time = self.clock.now().into();
        let record = Record { v: VERSION, seq, time, cell, prev: self.link.as_str().into(), ..record };
        serde_json::to_writer(&mut self.backlog, &record)?;
        if let Cow::Owned(inert) = inert_json(self.backlog.split_at(start).1) {
            self.backlog.splice(start.., inert);
        }
        let millisecond = self.clock.millisecond;
        match self.checkpoint.as_mut().filter(|last| !last.is_old(seq, millisecond)) {
            Some(last) if !matches!(event, Event::Start | Event::Stop) => {
                last.bytes_since += (self.backlog.len() - start) as u64;
            }
            _ => {
                self.checkpoint = Some(Checkpoint { seq, millisecond, bytes_since: 0 });
                self.make_checkpoint(start)?;
            }
        }
        let line = self.backlog.split_at(start).1;
        let length = line.len() as u64;
        if length >= LONGEST_LINE {
            return Err(io::Error::other("a record is longer than any reader would take"));
        }
        (self.seq, self.link) = (seq, Link::after(line));
        self.backlog.push(b'\n');
        Ok(length + 1)
    }

    /// Reopens the record that begins at `start`, for the fields that only the log itself may write.
    fn make_checkpoint(&mut self, start: usize) -> io::Result<()> {
        self.backlog.pop();
        let kept_from = std::mem::take(&mut self.must_state_kept).then_some(self.kept.seq);
        if kept_from.is_some() {
            self.removable = Some(Removable { before: self.kept.part, stated_by: self.seq + 1 });
        }
        for (name, value) in [
            ("kept_from", kept_from),
            ("keep_days", self.terms.keep_days.map(u64::from)),
            ("trajectory_bytes", Some(self.trajectory_bytes).filter(|&bytes| bytes > 0)),
        ] {
            value.map_or(Ok(()), |value| write!(self.backlog, ",\"{name}\":{value}"))?;
        }
        match &self.terms.key {
            Some(key) => key.close_signed(&mut self.backlog, start),
            None => self.backlog.push(b'}'),
        }
        Ok(())
    }
}

impl Checkpoint {
    fn is_old(&self, seq: u64, millisecond: i64) -> bool {
        seq - self.seq >= CHECKPOINT_RECORDS
            || self.bytes_since >= CHECKPOINT_BYTES
            || millisecond.abs_diff(self.millisecond) >= CHECKPOINT_MILLISECONDS
    }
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
