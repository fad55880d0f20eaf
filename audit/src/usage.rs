//! What cells have used: requests, bytes and tokens, totalled from their logs.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::record::log_name;
use crate::review::{Entry, InvalidFilter, Moment, Records, ReviewError};
use crate::{Decision, Event};

/// What to total by. It parses from `cell` or `label:KEY`.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub enum UsageBy {
    /// Each cell's name.
    #[default]
    Cell,
    /// Each value of this label.
    Label(String),
}

/// The totals.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    /// Sorted by name.
    pub usage: Vec<UsageRow>,
}

/// The totals of one cell, or of one value of a label.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct UsageRow {
    /// The cell's name or the label's value. It is empty for cells that lack the label.
    pub name: String,
    /// HTTP requests that were allowed.
    pub requests: u64,
    /// Connections and logins that were allowed, and not read as HTTP.
    pub connections: u64,
    /// All that was denied.
    pub denied: u64,
    /// Bytes that left the cells.
    pub bytes_out: u64,
    /// Bytes that entered them.
    pub bytes_in: u64,
    /// Tokens that models read.
    pub tokens_in: u64,
    /// Tokens that models wrote.
    pub tokens_out: u64,
}

impl Usage {
    /// `records` must have no filter, since a cell's labels are in its `start`, which may come before `since`.
    pub fn of(records: &mut Records, by: &UsageBy, since: Option<Moment>) -> Result<Self, ReviewError> {
        let (mut rows, mut values) = (BTreeMap::<String, UsageRow>::new(), HashMap::new());
        records.for_each(|seen| {
            let entry = &seen.entry;
            // The cells of a paired machine have its labels.
            let owner = || (seen.log, log_name(&entry.cell).to_owned());
            if let (Event::Start, UsageBy::Label(key), false) = (entry.event, by, entry.cell.contains('/')) {
                values.insert(owner(), entry.labels.get(key).cloned().unwrap_or_default());
            }
            if since.is_some_and(|since| entry.time < since)
                || !(entry.is_traffic() || entry.event == Event::Outcome)
            {
                return Ok(());
            }
            let name = match by {
                UsageBy::Cell => entry.cell.to_owned(),
                UsageBy::Label(_) => values.get(&owner()).cloned().unwrap_or_default(),
            };
            rows.entry(name).or_default().count(entry);
            Ok(())
        })?;
        Ok(Self { usage: rows.into_iter().map(|(name, row)| UsageRow { name, ..row }).collect() })
    }
}

impl UsageRow {
    fn count(&mut self, entry: &Entry<'_>) {
        match (entry.decision, entry.event) {
            (Some(Decision::Allow), Event::Request) => self.requests += 1,
            (Some(Decision::Allow), _) => self.connections += 1,
            (Some(Decision::Deny), _) => self.denied += 1,
            _ => {}
        }
        for (total, more) in [
            (&mut self.bytes_out, entry.bytes_out),
            (&mut self.bytes_in, entry.bytes_in),
            (&mut self.tokens_in, entry.tokens_in),
            (&mut self.tokens_out, entry.tokens_out),
        ] {
            *total = total.saturating_add(more.unwrap_or(0));
        }
    }
}

/// Totals records as they come, by the minute, for keeping elsewhere.
#[derive(Default)]
pub struct MinuteUsage {
    /// The labels of each log that is open, by its cell.
    pub open: BTreeMap<String, BTreeMap<String, String>>,
    /// The cells whose logs have started or stopped.
    pub changed: BTreeSet<String>,
    /// By minutes since 1970, cell and labels.
    pub rows: BTreeMap<(i64, String, BTreeMap<String, String>), UsageRow>,
}

impl MinuteUsage {
    /// A line that is no record counts for nothing.
    pub fn add(&mut self, line: &str) {
        let is_plain = |it: &Entry<'_>| {
            let texts = it.labels.iter().flat_map(|(key, value)| [&**key, &**value]);
            !texts.chain([&*it.cell]).any(|text| text.contains('\0'))
        };
        let Some(entry) = Entry::parse(line.as_bytes(), 0).ok().filter(is_plain) else { return };
        let owner = log_name(&entry.cell);
        if entry.is_traffic() || entry.event == Event::Outcome {
            let (name, labels) = (entry.cell.to_owned(), self.open.get(owner).cloned().unwrap_or_default());
            let row = self.rows.entry((entry.time.millisecond() / 60_000, name.clone(), labels));
            row.or_insert_with(|| UsageRow { name, ..UsageRow::default() }).count(&entry);
        } else if matches!(entry.event, Event::Start | Event::Stop) && *owner == *entry.cell {
            self.open.remove(owner);
            self.open.extend((entry.event == Event::Start).then(|| (owner.to_owned(), entry.labels.clone())));
            self.changed.insert(owner.to_owned());
        }
    }
}

impl FromStr for UsageBy {
    type Err = InvalidFilter;

    fn from_str(text: &str) -> Result<Self, InvalidFilter> {
        match text.split_once(':') {
            None if text == "cell" => Ok(Self::Cell),
            Some(("label", key)) if !key.is_empty() => Ok(Self::Label(key.to_owned())),
            _ => Err(InvalidFilter("write `cell`, or `label:KEY` as in label:tenant".to_owned())),
        }
    }
}
