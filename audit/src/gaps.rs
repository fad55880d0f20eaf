//! Which records a log lacks. Every reader keeps count of them, so that no answer looks complete when it is not.

use cellgate_policy_lang::printable;

use crate::record::{MISSED, Record};
use crate::text::{clipped, counted};

const MAX_LISTED: usize = 5;
const MAX_DETAIL: usize = 400;

/// Follows one log's records, before any filter.
#[derive(Debug, Default)]
pub struct Gaps {
    last: u64,
    /// How many of the next numbers may have been on lines that could not be read.
    damaged: u64,
    listed: Vec<String>,
    unlisted: u64,
}

impl Gaps {
    /// Takes the log's next record.
    pub fn add(&mut self, record: &Record<'_>) {
        self.follow(record.seq);
        self.note(record.seq, record.change.as_deref(), record.detail.as_deref());
    }

    /// Takes a line that is no record. The reader reports it, so it is not reported as a gap too.
    pub fn pass_damage(&mut self) {
        self.damaged += 1;
    }

    /// A sentence for each gap that was found since the last call.
    pub fn take(&mut self) -> Vec<String> {
        if let count @ 1.. = std::mem::take(&mut self.unlisted) {
            self.listed.push(format!("records are missing in {}", counted(count, "more place")));
        }
        std::mem::take(&mut self.listed)
    }

    /// Finds records that were written, and are gone.
    pub(crate) fn follow(&mut self, seq: u64) {
        let expected = std::mem::replace(&mut self.last, seq).saturating_add(1);
        if seq > expected.saturating_add(std::mem::take(&mut self.damaged)) {
            self.list(|| format!("{}: removed by retention or otherwise", missing(expected, seq - 1)));
        }
    }

    /// Finds the log's own word that something was never written.
    pub(crate) fn note(&mut self, seq: u64, change: Option<&str>, detail: Option<&str>) {
        if change == Some(MISSED) {
            let detail = clipped(detail.unwrap_or("it gives no cause"), MAX_DETAIL);
            self.list(|| format!("records are missing, as record {seq} says: {}", printable(&detail)));
        }
    }

    fn list(&mut self, gap: impl FnOnce() -> String) {
        if self.listed.len() < MAX_LISTED { self.listed.push(gap()) } else { self.unlisted += 1 }
    }
}

pub(crate) fn missing(first: u64, last: u64) -> String {
    if first == last {
        format!("record {first} is missing")
    } else {
        format!("records {first} to {last} are missing")
    }
}
