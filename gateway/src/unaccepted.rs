//! The refusal of a policy that a cell may have widened.

use std::fmt;
use std::path::Path;

use cellgate_policy_lang::printable;
use serde::{Deserialize, Serialize};

/// Displays the changes, and how to accept them.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Unaccepted {
    file: String,
    changes: String,
    pub(crate) fingerprint: String,
}

impl Unaccepted {
    pub(crate) fn new(file: &Path, changes: String, fingerprint: String) -> Self {
        Self { file: printable(&file.to_string_lossy()).into_owned(), changes, fingerprint }
    }
}

impl fmt::Display for Unaccepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { file, changes, fingerprint } = self;
        write!(
            f,
            "a cell could have written {file}, which widens the policy:\n{changes}\
             It was not put in force. If the above is your own change, add --accept {fingerprint}. \
             A policy that no cell can write needs no such step"
        )
    }
}
