//! The refusal of a policy that the owner has yet to see.

use std::fmt;
use std::path::Path;

use cellgate_policy_lang::printable;
use serde::{Deserialize, Serialize};

/// Displays the changes, and how to accept them.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Unaccepted {
    file: String,
    changes: String,
    fingerprint: String,
    #[serde(default)]
    cause: Cause,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) enum Cause {
    #[default]
    CellCouldWrite,
    NewInProject,
    WiderInProject,
    GoneFromProject,
}

impl Unaccepted {
    pub(crate) fn new(file: &Path, changes: String, fingerprint: String, cause: Cause) -> Self {
        Self { file: printable(&file.to_string_lossy()).into_owned(), changes, fingerprint, cause }
    }

    /// What `--accept` must say.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// Which file it is, and what it would change, as whole lines.
    pub fn changes(&self) -> String {
        let Self { file, changes, cause, .. } = self;
        match cause {
            Cause::CellCouldWrite => {
                format!("a cell could have written {file}, which widens the policy:\n{changes}")
            }
            Cause::NewInProject if changes.is_empty() => {
                format!("this project has a policy that you have not accepted, {file}. It allows nothing.\n")
            }
            Cause::NewInProject => {
                format!("this project has a policy that you have not accepted, {file}:\n{changes}")
            }
            Cause::GoneFromProject => {
                format!("{file} is gone, and without it this project's policy is wider:\n{changes}")
            }
            Cause::WiderInProject => {
                format!("{file} has changed, and widens this project's policy:\n{changes}")
            }
        }
    }
}

impl fmt::Display for Unaccepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}It was not put in force. ", self.changes())?;
        let fingerprint = &self.fingerprint;
        match self.cause {
            Cause::CellCouldWrite => write!(
                f,
                "If the above is your own change, add --accept {fingerprint}. \
                 A policy that no cell can write needs no such step"
            ),
            Cause::NewInProject | Cause::WiderInProject | Cause::GoneFromProject => {
                write!(f, "If you agree to the above, add --accept {fingerprint}")
            }
        }
    }
}
