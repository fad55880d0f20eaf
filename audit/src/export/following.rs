//! An export that goes on from a cursor, through the feed.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{csv, ocsf};
use crate::Event;
use crate::feed::{CursorError, Feed, FeedReader};
use crate::record::log_name;
use crate::review::{Entry, Filter};
use crate::text::inert_json;

/// Of each log. Past this, the oldest decision is written without its outcome.
const MAX_OPEN: usize = 1 << 14;

/// What to write.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum ExportFormat {
    /// Each record as it is stored, with its `cursor` first.
    Json,
    /// A row for each record.
    Csv,
    /// An event for each decision on traffic, and for each other sign.
    Ocsf,
}

/// All that is needed to go on with no gap or repeat.
#[derive(Default, Deserialize, Serialize)]
pub struct ExportPlace {
    /// The cursor of the last record that was read, as `/v1/events` numbers them.
    pub after: u64,
    /// Allowed decisions that await their outcome, by log and then by `seq` as text that sorts.
    #[serde(default)]
    open: BTreeMap<String, BTreeMap<String, String>>,
}

/// The records of a state directory, from some place on.
pub struct Export {
    reader: FeedReader,
    place: ExportPlace,
    format: ExportFormat,
    filter: Filter,
}

impl Export {
    /// Nothing is written yet.
    pub fn new(
        feed: &Arc<Feed>,
        place: ExportPlace,
        format: ExportFormat,
        filter: Filter,
    ) -> Result<Self, CursorError> {
        Ok(Self { reader: feed.reader(Some(place.after))?, place, format, filter })
    }

    /// Writes what comes before the first record, unless this goes on from an earlier export.
    pub fn begin(&self, out: &mut impl Write) -> io::Result<()> {
        if self.format == ExportFormat::Csv && self.place.after == 0 {
            csv::write_heading(out)
        } else {
            Ok(())
        }
    }

    /// The next records, to be given to [`Self::write`]. Empty if there are none for now.
    pub fn read(&mut self) -> Result<Vec<(u64, String)>, CursorError> {
        self.reader.read()
    }

    /// Writes those that pass the filter.
    pub fn write(&mut self, records: &[(u64, String)], out: &mut impl Write) -> io::Result<()> {
        for (cursor, line) in records {
            self.write_one(*cursor, line, out)?;
            self.place.after = *cursor;
        }
        Ok(())
    }

    /// Writes the decisions that have no outcome yet, for an export that nothing will go on from.
    pub fn finish(mut self, out: &mut impl Write) -> io::Result<()> {
        let open = std::mem::take(&mut self.place.open);
        self.give_up(open.into_values().flat_map(BTreeMap::into_values), out)
    }

    /// Where it has got to.
    pub fn place(&self) -> &ExportPlace {
        &self.place
    }

    fn write_one(&mut self, cursor: u64, line: &str, out: &mut impl Write) -> io::Result<()> {
        let entry = Entry::parse(line.as_bytes(), 0).map_err(io::Error::other)?;
        let (log, key) = (log_name(&entry.cell), |seq: u64| format!("{seq:020}"));
        if matches!(entry.event, Event::Start | Event::Stop) && *entry.cell == *log {
            let lost = self.place.open.remove(log).unwrap_or_default();
            self.give_up(lost.into_values(), out)?;
        }
        let is_ocsf = self.format == ExportFormat::Ocsf;
        let decision = entry.outcome_of().map(|seq| self.place.open.get_mut(log)?.remove(&key(seq)));
        let passes = match &decision {
            Some(decision) if is_ocsf || self.filter.needs_decisions() => decision.is_some(),
            _ => self.filter.passes(&entry),
        };
        if !passes {
            return Ok(());
        }
        if entry.is_allowed_traffic() && (is_ocsf || self.filter.needs_decisions()) {
            let open = self.place.open.entry(log.to_owned()).or_default();
            open.insert(key(entry.seq), if is_ocsf { line.to_owned() } else { String::new() });
            let oldest = (open.len() > MAX_OPEN).then(|| open.pop_first()).flatten();
            self.give_up(oldest.into_iter().map(|(_, line)| line), out)?;
        }
        match (self.format, decision.flatten()) {
            (ExportFormat::Csv, _) => csv::write_row(line.as_bytes(), out),
            (ExportFormat::Json, _) => {
                write!(out, "{{\"cursor\":{cursor},")?;
                out.write_all(&inert_json(line.trim_start_matches('{').as_bytes()))?;
                out.write_all(b"\n")
            }
            (ExportFormat::Ocsf, Some(decision)) if !decision.is_empty() => {
                ocsf::write_event(decision.as_bytes(), Some(&entry), out)
            }
            (ExportFormat::Ocsf, None) if !entry.is_allowed_traffic() && ocsf::stands_alone(&entry) => {
                ocsf::write_event(line.as_bytes(), None, out)
            }
            (ExportFormat::Ocsf, _) => Ok(()),
        }
    }

    fn give_up(&self, decisions: impl Iterator<Item = String>, out: &mut impl Write) -> io::Result<()> {
        let mut decisions = decisions.filter(|line| self.format == ExportFormat::Ocsf && !line.is_empty());
        decisions.try_for_each(|line| ocsf::write_event(line.as_bytes(), None, out))
    }
}
