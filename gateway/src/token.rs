//! Tokens for the API. Only their hashes are kept.

use std::str::FromStr;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};
use crate::name::CellName;
use crate::process::random;

const PREFIX: &str = "cgt_";

/// What a token may do. Each role can do all that those before it can.
#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// See cells, questions, events and usage.
    Reader,
    /// Answer questions.
    Approver,
    /// Everything.
    Admin,
}

/// What is known of a token, short of its hash.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Token {
    /// It is what the log calls its holder.
    pub name: CellName,
    /// What it may do.
    pub role: Role,
    /// RFC 3339.
    pub created: String,
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct StoredToken {
    #[serde(flatten)]
    pub(crate) token: Token,
    sha256: String,
}

impl Role {
    /// As in JSON.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Reader => "reader",
            Self::Approver => "approver",
            Self::Admin => "admin",
        }
    }
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let role = [Self::Reader, Self::Approver, Self::Admin].into_iter().find(|role| role.as_str() == text);
        role.ok_or("write admin, approver or reader")
    }
}

impl StoredToken {
    /// Also gives the text that its holder must show. That has 256 random bits, so a fast hash is enough.
    pub(crate) fn new(name: &str, role: Role) -> Result<(Self, String), GatewayError> {
        let name: CellName = name.parse().map_err(|_| Problem::BadTokenName)?;
        let text = format!("{PREFIX}{name}_{}", hex::encode(random::<32>()?));
        let token = Token { name, role, created: format!("{:.0}", Timestamp::now()) };
        Ok((Self { token, sha256: hash(&text) }, text))
    }

    /// Under which name to look for it.
    pub(crate) fn name_in(text: &str) -> Option<CellName> {
        text.strip_prefix(PREFIX)?.rsplit_once('_')?.0.parse().ok()
    }

    pub(crate) fn is(&self, text: &str) -> bool {
        has_hash(text, &self.sha256)
    }
}

pub(crate) fn has_hash(text: &str, sha256: &str) -> bool {
    verify_slices_are_equal(hash(text).as_bytes(), sha256.as_bytes()).is_ok()
}

pub(crate) fn hash(text: &str) -> String {
    hex::encode(digest(&SHA256, text.as_bytes()))
}
