//! What is remembered of each allowed decision until its outcome.

use std::collections::BTreeMap;

/// Far more than cells keep open at once. It bounds the memory for logs whose outcomes are missing.
const MOST: usize = 1 << 15;

/// By the log's index and the decision's `seq`.
pub(crate) struct Unanswered<T>(BTreeMap<(usize, u64), T>);

impl<T> Default for Unanswered<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T> Unanswered<T> {
    /// Gives back whatever had to make room.
    pub(crate) fn insert(&mut self, log: usize, seq: u64, value: T) -> Option<T> {
        let oldest = if self.0.len() >= MOST { self.0.pop_first() } else { None };
        self.0.insert((log, seq), value).or(oldest.map(|(_, value)| value))
    }

    pub(crate) fn get(&self, log: usize, seq: u64) -> Option<&T> {
        self.0.get(&(log, seq))
    }

    pub(crate) fn take(&mut self, log: usize, seq: u64) -> Option<T> {
        self.0.remove(&(log, seq))
    }

    pub(crate) fn into_values(self) -> impl Iterator<Item = T> {
        self.0.into_values()
    }
}
