//! A reviewer's view of a record. Unlike [`crate::Record`] it copies no text and compiles no selector,
//! which is what lets a million be read in a second.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Deref;

use cellgate_policy_lang::{Reason, Sign};
use serde::Deserialize;

use super::Moment;
use crate::parse::{self, ReadError};
use crate::{Decision, Event};

/// Serde borrows a `Cow` only where it is not inside another type.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

#[derive(Deserialize)]
#[serde(expecting = "a whole JSON object on each line")]
pub(crate) struct Entry<'a> {
    v: u32,
    pub(crate) seq: u64,
    pub(crate) time: Moment,
    #[serde(borrow)]
    pub(crate) cell: Text<'a>,
    pub(crate) event: Event,
    pub(crate) answers: Option<u64>,
    pub(crate) decision: Option<Decision>,
    pub(crate) reason: Option<Reason>,
    /// As it was found live. Older logs have none: [`Self::sign`] covers both.
    #[serde(rename = "sign")]
    pub(crate) recorded_sign: Option<Sign>,
    pub(crate) count: Option<u64>,
    pub(crate) program: Option<Text<'a>>,
    pub(crate) script: Option<Text<'a>>,
    pub(crate) tainted: Option<Text<'a>>,
    pub(crate) host: Option<Text<'a>>,
    pub(crate) port: Option<u16>,
    pub(crate) method: Option<Text<'a>>,
    pub(crate) path: Option<Text<'a>>,
    pub(crate) action: Option<Text<'a>>,
    #[serde(default)]
    pub(crate) plaintext: bool,
    pub(crate) rule: Option<Text<'a>>,
    pub(crate) secret: Option<Text<'a>>,
    pub(crate) address: Option<Text<'a>>,
    pub(crate) status: Option<u16>,
    pub(crate) bytes_out: Option<u64>,
    pub(crate) bytes_in: Option<u64>,
    pub(crate) duration_ms: Option<u64>,
    pub(crate) scrubbed: Option<u64>,
    pub(crate) tokens_in: Option<u64>,
    pub(crate) tokens_out: Option<u64>,
    #[serde(default)]
    pub(crate) broken: bool,
    pub(crate) detail: Option<Text<'a>>,
    pub(crate) machine: Option<Text<'a>>,
    pub(crate) question: Option<Text<'a>>,
    pub(crate) answer: Option<Text<'a>>,
    pub(crate) approver: Option<Text<'a>>,
    #[serde(default)]
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) pid: Option<u32>,
    #[serde(default)]
    pub(crate) arguments: Vec<Text<'a>>,
    pub(crate) change: Option<Text<'a>>,
    pub(crate) file: Option<Text<'a>>,
    pub(crate) sha256: Option<Text<'a>>,
    pub(crate) exit: Option<u8>,
}

impl<'a> Entry<'a> {
    pub(crate) fn parse(text: &'a [u8], line: u64) -> Result<Self, ReadError> {
        parse::parse(text, line, |entry: &Self| entry.v)
    }

    /// What a rule's `programs` would name.
    pub(crate) fn who(&self) -> &str {
        self.script.as_deref().or(self.program.as_deref()).unwrap_or_default()
    }

    /// The sign that it is by itself.
    pub(crate) fn sign(&self) -> Option<Sign> {
        if self.scrubbed.is_some_and(|count| count > 0) {
            return Some(Sign::ScrubbedEcho);
        }
        self.recorded_sign.or_else(|| Sign::of_refusal(self.reason?, self.host.as_deref()))
    }

    pub(crate) fn is_traffic(&self) -> bool {
        matches!(self.event, Event::Connection | Event::Request | Event::Datagram) && self.decision.is_some()
    }

    /// Whether an `outcome` will answer it.
    pub(crate) fn is_allowed_traffic(&self) -> bool {
        self.is_traffic() && self.decision == Some(Decision::Allow)
    }

    /// Whether `[cell] exec` kept a program from starting.
    pub(crate) fn is_refused_program(&self) -> bool {
        self.event == Event::Exec && self.change.as_deref() == Some("refused")
    }

    /// The `seq` of the decision, if this is its outcome.
    pub(crate) fn outcome_of(&self) -> Option<u64> {
        self.answers.filter(|_| self.event == Event::Outcome)
    }
}
