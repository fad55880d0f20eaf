//! What the owner calls a cell besides its name: its tenant, its job.

use std::collections::BTreeMap;
use std::ops::Deref;

use cellgate_policy_lang::printable;
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};

const MAX_LABELS: usize = 32;
const MAX_KEY: usize = 63;
const MAX_VALUE: usize = 253;

/// A cell's labels, by key. They stay the same for its life.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    /// From words of the form `KEY=VALUE`.
    pub fn parse(words: &[String]) -> Result<Self, GatewayError> {
        let mut labels = BTreeMap::new();
        for word in words {
            let (key, value) =
                word.split_once('=').ok_or_else(|| bad(word, "write KEY=VALUE, as in tenant=acme"))?;
            if labels.insert(key.to_owned(), value.to_owned()).is_some_and(|earlier| earlier != value) {
                return Err(bad(key, "it is given two values. Give it one"));
            }
        }
        labels.try_into()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it has each of `wanted`.
    pub fn include(&self, wanted: &Self) -> bool {
        wanted.iter().all(|(key, value)| self.get(key) == Some(value))
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = GatewayError;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self, GatewayError> {
        if let Some(excess) = labels.keys().nth(MAX_LABELS) {
            return Err(bad(excess, "a cell can have at most 32 labels"));
        }
        for (key, value) in &labels {
            let is_plain = |next: char| next.is_ascii_alphanumeric() || "-_./".contains(next);
            if key.is_empty() || key.len() > MAX_KEY || !key.chars().all(is_plain) {
                return Err(bad(key, "a key is 1 to 63 letters, digits, `-`, `_`, `.` or `/`"));
            }
            if value.chars().count() > MAX_VALUE || value.chars().any(char::is_control) {
                return Err(bad(key, "a value is at most 253 characters, and none is a control character"));
            }
        }
        Ok(Self(labels))
    }
}

impl Deref for Labels {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

fn bad(label: &str, why: &'static str) -> GatewayError {
    let label = printable(&label.chars().take(MAX_KEY).collect::<String>()).into_owned();
    Problem::BadLabel { label, why }.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_has_one_plain_key_and_one_value() {
        let parse = |words: &[&str]| Labels::parse(&words.iter().map(|&it| it.into()).collect::<Vec<_>>());
        assert_eq!(parse(&["tenant=a=b", "tenant=a=b", "job="]).unwrap()["tenant"], "a=b");
        for wrong in [&["tenant"][..], &["=a"], &["a b=c"], &["a=1", "a=2"], &["a=\x1b[2J"]] {
            assert!(parse(wrong).is_err(), "{wrong:?}");
        }
    }
}
