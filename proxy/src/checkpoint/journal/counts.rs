//! Running totals of one cell's traffic, for `status` and for metrics.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use cellgate_policy_lang::{Reason, Sign};
use serde::{Deserialize, Serialize};

/// Totals since a proxy was made.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Connections and requests that were allowed.
    pub allowed: u64,
    /// Denials and failures.
    pub refused: BTreeMap<Reason, u64>,
    /// Bytes that left the cell, in exchanges that have ended.
    pub bytes_out: u64,
    /// Bytes that entered it.
    pub bytes_in: u64,
    /// Echoes of a secret that were masked.
    pub scrubbed: u64,
    /// Signs of attack.
    #[serde(default)]
    pub signs: BTreeMap<Sign, u64>,
}

impl AddAssign<&Self> for Counts {
    fn add_assign(&mut self, other: &Self) {
        let Self { allowed, refused, bytes_out, bytes_in, scrubbed, signs } = other;
        self.allowed += allowed;
        self.bytes_out += bytes_out;
        self.bytes_in += bytes_in;
        self.scrubbed += scrubbed;
        signs.iter().for_each(|(sign, count)| *self.signs.entry(*sign).or_default() += count);
        refused.iter().for_each(|(reason, count)| *self.refused.entry(*reason).or_default() += count);
    }
}
