//! The refusal of a policy that a cell may have widened, and the fingerprint that accepts it.

use std::fmt;
use std::path::Path;

use cellgate_certs::Roots;
use cellgate_policy_lang::{Policy, printable};
use serde::{Deserialize, Serialize};

use crate::policy_source::fingerprint;

/// A change that `policy diff` cannot see, in its manner.
pub(crate) const NEW_ROOTS: &str = "Roots of trust:\n  + a new certificate in ca_files or SSL_CERT_FILE\n";

/// Displays the changes, and how to accept them.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Unseen {
    file: String,
    changes: String,
    pub(crate) fingerprint: String,
}

impl Unseen {
    pub(crate) fn new(file: &Path, changes: String, fingerprint: String) -> Self {
        Self { file: printable(&file.to_string_lossy()).into_owned(), changes, fingerprint }
    }
}

impl fmt::Display for Unseen {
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

/// What `--accept` must say. It stands for every file that decides, so a later change needs another.
pub(crate) fn acceptance(policy: &Policy, roots: &Roots) -> String {
    fingerprint(policy, &roots.private().map(hex::encode).collect::<Vec<_>>().join(" "))
}
