//! A spell in which the disk has no room. What is chained waits in memory, and all that is new is turned away.

use jiff::Timestamp;

use super::error::Problem;
use crate::record::NewRecord;

pub(super) struct Stall {
    pub(super) problem: Problem,
    since: Timestamp,
    /// The first record that did not reach the file in time.
    first_late: u64,
    pub(super) refused: u64,
}

impl Stall {
    pub(super) fn new(problem: Problem, first_late: u64) -> Self {
        Self { problem, since: Timestamp::now(), first_late, refused: 0 }
    }

    /// The record that states the gap, to follow record `last`.
    pub(super) fn account(&self, last: u64) -> NewRecord<'static> {
        let Self { since, first_late, refused, .. } = self;
        let late = (*first_late <= last).then(|| {
            format!(
                " Records from {first_late} on were written late, and what they allow may have been refused."
            )
        });
        NewRecord::missed_traffic(format!(
            "The disk had no room from {since:.3} until now. New traffic was refused with no record, {refused} \
             times, and programs and files have none.{}",
            late.unwrap_or_default()
        ))
    }
}
