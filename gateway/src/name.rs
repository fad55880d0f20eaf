//! A cell's name.

use std::ffi::OsString;
use std::fmt;
use std::path::Path;
use std::str::FromStr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};

const MAX_LENGTH: usize = 64;
const MAX_STEM: usize = 24;
const KEY_DIGITS: usize = 12;

/// Safe as a file name, a host name and a certificate's subject.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String")]
pub struct CellName(String);

impl CellName {
    /// Unique on this machine, and telling at a glance: `curl-20260131-093000-4242`.
    pub fn for_command(command: &[OsString]) -> Self {
        let program = command
            .first()
            .map_or(Path::new(""), Path::new)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let stem: String = program.chars().filter(char::is_ascii_alphanumeric).take(MAX_STEM).collect();
        let stem = if stem.is_empty() { "cell" } else { &stem };
        let time: String = format!("{:.0}", Timestamp::now()).replace(['-', ':', 'Z'], "").replace('T', "-");
        Self(format!("{stem}-{time}-{}", std::process::id()))
    }

    /// The host name, if it will do.
    pub fn of_this_machine() -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        host.parse().unwrap_or_else(|_| Self("machine".to_owned()))
    }

    /// The name of an invited machine: the start of this one, and of its key's fingerprint. So it cannot pass for
    /// another machine, or continue another's log.
    #[must_use]
    pub fn for_key(&self, fingerprint: &str) -> Self {
        let stem: String = self.0.chars().take(MAX_LENGTH - KEY_DIGITS - 1).collect();
        Self(format!("{stem}-{}", fingerprint.get(..KEY_DIGITS).unwrap_or_default()))
    }

    pub(crate) fn is_of_key(&self, fingerprint: &str) -> bool {
        self.0.rsplit_once('-').is_some_and(|(_, end)| Some(end) == fingerprint.get(..KEY_DIGITS))
    }

    /// As text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for CellName {
    type Err = GatewayError;

    fn from_str(text: &str) -> Result<Self, GatewayError> {
        let is_valid = text.len() <= MAX_LENGTH
            && text.starts_with(|first: char| first.is_ascii_alphanumeric())
            && text.chars().all(|next| next.is_ascii_alphanumeric() || "-_.".contains(next));
        if is_valid { Ok(Self(text.to_owned())) } else { Err(Problem::BadName.into()) }
    }
}

impl TryFrom<String> for CellName {
    type Error = GatewayError;

    fn try_from(text: String) -> Result<Self, GatewayError> {
        text.parse()
    }
}

impl fmt::Display for CellName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
