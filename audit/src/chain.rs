//! The hash that ties each line to the one before.

use std::borrow::Cow;

use aws_lc_rs::digest::{SHA256, digest};
use serde::Deserialize;

use crate::parse::{self, ReadError};

/// A line's SHA-256 in lowercase hexadecimal, as the next line's `prev` holds it.
#[derive(Clone, Copy)]
pub(crate) struct Link([u8; 64]);

impl Link {
    pub(crate) const FIRST: Self = Self([b'0'; 64]);

    pub(crate) fn after(line: &[u8]) -> Self {
        let mut link = Self::FIRST;
        let filled = hex::encode_to_slice(digest(&SHA256, line), &mut link.0);
        debug_assert!(filled.is_ok(), "32 bytes are 64 digits");
        link
    }

    pub(crate) fn as_str(&self) -> &str {
        str::from_utf8(&self.0).unwrap_or_default()
    }
}

/// The fields of a line that hold the chain together.
#[derive(Deserialize)]
#[serde(expecting = "a whole JSON object on each line")]
pub(crate) struct Chained<'a> {
    pub(crate) v: u32,
    pub(crate) seq: u64,
    #[serde(borrow)]
    pub(crate) cell: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) event: Cow<'a, str>,
    #[serde(borrow)]
    pub(crate) prev: Cow<'a, str>,
    pub(crate) change: Option<Cow<'a, str>>,
    pub(crate) trajectory_bytes: Option<u64>,
    pub(crate) kept_from: Option<u64>,
    pub(crate) keep_days: Option<u32>,
    pub(crate) signer: Option<String>,
}

impl<'a> Chained<'a> {
    pub(crate) fn parse(text: &'a [u8], line: u64) -> Result<Self, ReadError> {
        parse::parse(text, line, |chained: &Self| chained.v)
    }
}
