//! The end of the chain: gives each record its number, its link and, when one is due, a signature.

use std::borrow::Cow;
use std::io::{self, Write};

use jiff::Timestamp;

use super::error::Problem;
use super::file::{LastLine, LiveFile};
use crate::archive::Archive;
use crate::chain::Link;
use crate::key::SigningKey;
use crate::reader::LONGEST_LINE;
use crate::record::{Event, Record, VERSION};
use crate::text::inert_json;

/// A record is a checkpoint if it comes this many records, or this long, after the last.
const CHECKPOINT_RECORDS: u64 = 1000;
const CHECKPOINT_MILLISECONDS: u64 = 10_000;
/// What an idle log may keep of its buffer.
const IDLE_BACKLOG: usize = 1 << 12;

pub(super) struct Tail {
    pub(super) file: LiveFile,
    pub(super) seq: u64,
    /// The last `seq` that is in the file.
    pub(super) written: u64,
    pub(super) backlog: Vec<u8>,
    /// A failed write may have left half a line, so nothing may follow it.
    pub(super) failure: Option<Problem>,
    link: Link,
    clock: Clock,
    /// The last checkpoint's `seq` and millisecond.
    checkpoint: (u64, i64),
    terms: Terms,
    /// The line that this run follows, until the archive has been told.
    continued: Option<(Archive, Link)>,
}

pub(super) struct Terms {
    pub(super) cell: String,
    pub(super) key: Option<SigningKey>,
    pub(super) keep_days: Option<u32>,
    pub(super) sync: bool,
}

impl Tail {
    pub(super) fn new(
        file: LiveFile,
        last: &LastLine,
        terms: Terms,
        continued: Option<(Archive, Link)>,
    ) -> Self {
        let backlog = if last.lacks_newline { vec![b'\n'] } else { Vec::new() };
        let (clock, checkpoint, failure) = Default::default();
        let LastLine { seq, link, .. } = *last;
        Self { file, seq, written: seq, backlog, failure, link, clock, checkpoint, terms, continued }
    }

    pub(super) fn append(&mut self, record: Record<'_>) -> io::Result<()> {
        if !self.file.is_full_with(self.backlog.len()) {
            return self.chain(record, None);
        }
        self.flush()?;
        let kept_from = self.file.rotate(self.terms.sync)?;
        self.checkpoint = (0, 0);
        self.chain(record, kept_from)?;
        self.flush()?;
        kept_from.map_or(Ok(()), |_| self.file.expire())
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        if !self.backlog.is_empty() {
            self.file.append(&self.backlog, self.terms.sync)?;
            self.written = self.seq;
            self.backlog.clear();
            self.backlog.shrink_to(IDLE_BACKLOG);
            // Not at opening: a cell that then fails to start has continued nothing.
            if let Some((archive, link)) = self.continued.take() {
                archive.note_continued(&link)?;
            }
        }
        Ok(())
    }

    fn chain(&mut self, record: Record<'_>, kept_from: Option<u64>) -> io::Result<()> {
        let (start, seq, event) = (self.backlog.len(), self.seq + 1, record.event);
        let cell = if record.cell.is_empty() { self.terms.cell.as_str().into() } else { record.cell };
        let time = self.clock.now().into();
        let record = Record { v: VERSION, seq, time, cell, prev: self.link.as_str().into(), ..record };
        serde_json::to_writer(&mut self.backlog, &record)?;
        if let Cow::Owned(inert) = inert_json(self.backlog.split_at(start).1) {
            self.backlog.splice(start.., inert);
        }
        if matches!(event, Event::Start | Event::Stop)
            || seq - self.checkpoint.0 >= CHECKPOINT_RECORDS
            || self.clock.millisecond.abs_diff(self.checkpoint.1) >= CHECKPOINT_MILLISECONDS
        {
            self.checkpoint = (seq, self.clock.millisecond);
            self.make_checkpoint(start, kept_from)?;
        }
        let line = self.backlog.split_at(start).1;
        if line.len() as u64 >= LONGEST_LINE {
            return Err(io::Error::other("a record is longer than any reader would take"));
        }
        (self.seq, self.link) = (seq, Link::after(line));
        self.backlog.push(b'\n');
        Ok(())
    }

    /// Reopens the record that begins at `start`, for the fields that only the log itself may write.
    fn make_checkpoint(&mut self, start: usize, kept_from: Option<u64>) -> io::Result<()> {
        self.backlog.pop();
        for (name, value) in [("kept_from", kept_from), ("keep_days", self.terms.keep_days.map(u64::from))] {
            value.map_or(Ok(()), |value| write!(self.backlog, ",\"{name}\":{value}"))?;
        }
        match &self.terms.key {
            Some(key) => key.close_signed(&mut self.backlog, start),
            None => self.backlog.push(b'}'),
        }
        Ok(())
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
