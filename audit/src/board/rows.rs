//! Sums by cell, group and time. When there are too many, older ones are joined, so that a time is known the more
//! exactly the more recent it is.

use std::collections::HashMap;
use std::ops::AddAssign;

use serde::Serialize;

const MAX_ROWS: usize = if cfg!(test) { 1 << 10 } else { 1 << 20 };
/// Decisions this close share a row, and what comes of them joins it for longer.
const GRAIN: i64 = 100;
const OUTCOME_TIME: i64 = 60_000;
/// At first, rows are joined within this fraction of their age.
const FINEST: u64 = 4096;

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Sum {
    pub(super) records: u64,
    /// Decisions, or signs.
    pub(super) count: u64,
    /// Of those that were allowed, how many were then refused or failed.
    pub(super) failed: u64,
    pub(super) bytes_out: u64,
    pub(super) bytes_in: u64,
    pub(super) tokens_in: u64,
    pub(super) tokens_out: u64,
}

/// Times are milliseconds since 1970.
#[derive(Clone)]
pub(super) struct Row {
    pub(super) cell: usize,
    /// `None` for records that are in no group, such as those of programs and files.
    pub(super) group: Option<usize>,
    pub(super) first: i64,
    /// Of the last decision, if it has any.
    pub(super) last: i64,
    pub(super) sum: Sum,
}

#[derive(Default)]
pub(super) struct Rows {
    pub(super) all: Vec<Row>,
    /// Rows up to this time were given up.
    pub(super) forgotten: Option<i64>,
    latest: HashMap<(usize, Option<usize>), usize>,
}

impl Rows {
    pub(super) fn add(&mut self, cell: usize, group: Option<usize>, time: i64, sum: &Sum) {
        let (next, is_outcome) = (self.all.len(), group.is_some() && sum.count == 0);
        let latest = self.latest.entry((cell, group)).or_insert(next);
        match self.all.get_mut(*latest) {
            Some(row) if is_outcome && (0..OUTCOME_TIME).contains(&(time - row.first)) => row.sum += sum,
            Some(row) if row.first.div_euclid(GRAIN) == time.div_euclid(GRAIN) => {
                (row.first, row.last) = (row.first.min(time), row.last.max(time));
                row.sum += sum;
            }
            _ => {
                *latest = next;
                self.all.push(Row { cell, group, first: time, last: time, sum: *sum });
            }
        }
        if self.all.len() >= MAX_ROWS {
            self.shrink();
        }
    }

    fn shrink(&mut self) {
        self.latest.clear();
        let newest = self.all.iter().map(|row| row.first).max().unwrap_or(0);
        let mut fraction = FINEST;
        while self.all.len() > MAX_ROWS / 2 && fraction > 0 {
            join(&mut self.all, |time| (newest.abs_diff(time) / fraction).next_power_of_two().cast_signed());
            fraction /= 4;
        }
        if self.all.len() > MAX_ROWS / 2 {
            self.all.sort_unstable_by_key(|row| std::cmp::Reverse(row.last));
            self.forgotten = self.forgotten.max(self.all.get(MAX_ROWS / 2).map(|row| row.last));
            self.all.truncate(MAX_ROWS / 2);
        }
    }
}

/// Joins the rows of each cell and group that begin in one interval, whose length `grain` gives for a time.
pub(super) fn join(rows: &mut Vec<Row>, grain: impl Fn(i64) -> i64) {
    rows.sort_unstable_by_key(|row| (row.cell, row.group, row.first));
    rows.dedup_by(|next, kept| {
        let grain = grain(next.first);
        let is_same = (next.cell, next.group) == (kept.cell, kept.group)
            && next.first.div_euclid(grain) == kept.first.div_euclid(grain);
        if is_same {
            kept.last = kept.last.max(next.last);
            kept.sum += &next.sum;
        }
        is_same
    });
}

impl AddAssign<&Self> for Sum {
    fn add_assign(&mut self, other: &Self) {
        self.records += other.records;
        self.count += other.count;
        self.failed += other.failed;
        self.bytes_out = self.bytes_out.saturating_add(other.bytes_out);
        self.bytes_in = self.bytes_in.saturating_add(other.bytes_in);
        self.tokens_in = self.tokens_in.saturating_add(other.tokens_in);
        self.tokens_out = self.tokens_out.saturating_add(other.tokens_out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Sum =
        Sum { records: 1, count: 1, failed: 0, bytes_out: 0, bytes_in: 0, tokens_in: 0, tokens_out: 0 };

    #[test]
    fn joining_keeps_every_count_and_recent_times() {
        let mut rows = Rows::default();
        for second in 0..100_000 {
            rows.add(second % 3, Some(0), i64::try_from(second).unwrap() * 1000, &ONE);
        }
        let since =
            |time| rows.all.iter().filter(|row| row.first >= time).map(|row| row.sum.count).sum::<u64>();
        assert!(rows.all.len() < MAX_ROWS && rows.forgotten.is_none());
        assert_eq!((since(0), since(99_990_000)), (100_000, 10));
    }

    #[test]
    fn what_cannot_be_joined_gives_way_from_the_oldest_and_says_so() {
        let mut rows = Rows::default();
        (0..MAX_ROWS).for_each(|cell| rows.add(cell, None, cell.try_into().unwrap(), &ONE));
        assert_eq!((rows.forgotten, rows.all.iter().map(|row| row.first).min()), (Some(511), Some(512)));
    }
}
