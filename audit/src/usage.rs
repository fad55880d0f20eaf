//! What cells have used: requests, bytes and tokens, totalled from their logs.

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::review::{InvalidFilter, Moment, Records, ReviewError};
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
            let owner = || (seen.log, entry.cell.split('/').next().unwrap_or_default().to_owned());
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
            let row = rows.entry(name).or_default();
            match (entry.decision, entry.event) {
                (Some(Decision::Allow), Event::Request) => row.requests += 1,
                (Some(Decision::Allow), _) => row.connections += 1,
                (Some(Decision::Deny), _) => row.denied += 1,
                _ => {}
            }
            for (total, more) in [
                (&mut row.bytes_out, entry.bytes_out),
                (&mut row.bytes_in, entry.bytes_in),
                (&mut row.tokens_in, entry.tokens_in),
                (&mut row.tokens_out, entry.tokens_out),
            ] {
                *total = total.saturating_add(more.unwrap_or(0));
            }
            Ok(())
        })?;
        Ok(Self { usage: rows.into_iter().map(|(name, row)| UsageRow { name, ..row }).collect() })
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
