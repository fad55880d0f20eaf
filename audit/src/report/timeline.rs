//! Decisions over time, in a bounded number of intervals.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::Decision;
use crate::review::Entry;

const MAX_INTERVALS: i64 = 150;
/// From one width to the next: 0.1 s, 0.5 s, 1 s, 5 s, 15 s, 30 s, 1, 5, 15 and 30 min, 1, 3, 6, 12 and 24 h.
const WIDENINGS: [i64; 14] = [5, 2, 5, 3, 2, 2, 5, 3, 2, 2, 3, 2, 2, 2];

#[derive(Serialize)]
pub(super) struct Timeline {
    milliseconds: i64,
    /// Allowed, denied or failed, and signs of attack, by the interval's number since 1970.
    intervals: BTreeMap<i64, [u64; 3]>,
    #[serde(skip)]
    widenings: usize,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { milliseconds: 100, intervals: BTreeMap::new(), widenings: 0 }
    }
}

impl Timeline {
    pub(super) fn add(&mut self, entry: &Entry<'_>, is_sign: bool) {
        let is_allowed = entry.decision.map(|decision| decision == Decision::Allow);
        let counts = [is_allowed == Some(true), is_allowed == Some(false), is_sign].map(u64::from);
        if counts == [0; 3] {
            return;
        }
        self.count(entry.time.millisecond().div_euclid(self.milliseconds), counts);
        while self.span() > MAX_INTERVALS {
            let factor = WIDENINGS.get(self.widenings).copied().unwrap_or(2);
            (self.milliseconds, self.widenings) = (self.milliseconds * factor, self.widenings + 1);
            for (number, counts) in std::mem::take(&mut self.intervals) {
                self.count(number.div_euclid(factor), counts);
            }
        }
    }

    fn count(&mut self, number: i64, counts: [u64; 3]) {
        self.intervals
            .entry(number)
            .or_default()
            .iter_mut()
            .zip(counts)
            .for_each(|(sum, count)| *sum += count);
    }

    fn span(&self) -> i64 {
        let ends = self.intervals.first_key_value().zip(self.intervals.last_key_value());
        ends.map_or(0, |((first, _), (last, _))| last - first)
    }
}
