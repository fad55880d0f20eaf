//! The record of what someone did about a group of denials.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{Event, NewRecord, Record};

/// What became of a group.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ruling {
    /// It was looked at, and needs no more.
    Reviewed,
    /// An earlier review was taken back.
    Reopened,
    /// A rule was added for it.
    Allowed,
}

/// One person's word on one group.
#[derive(Clone, Debug)]
pub struct Review<'a> {
    /// The group's id.
    pub group: &'a str,
    /// The time of the group's last record that they were shown.
    pub until: &'a str,
    /// What they did.
    pub ruling: Ruling,
    /// Their token, or their account.
    pub approver: &'a str,
    /// What they called themselves.
    pub reviewer: Option<&'a str>,
    /// Their note, or the rule.
    pub note: &'a str,
    /// The group in a line, so that the record can be read by itself.
    pub subject: &'a str,
}

impl Ruling {
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Reviewed => "reviewed",
            Self::Reopened => "reopened",
            Self::Allowed => "allowed",
        }
    }
}

impl<'a> NewRecord<'a> {
    /// Someone dealt with a group of denials.
    pub fn review(review: &Review<'a>) -> Self {
        let text = |text: &'a str| Some(Cow::from(text)).filter(|text| !text.is_empty());
        Self(Record {
            group: text(review.group),
            until: text(review.until),
            answer: text(review.ruling.as_str()),
            approver: text(review.approver),
            reviewer: review.reviewer.and_then(text),
            detail: text(review.note),
            action: text(review.subject),
            ..Record::new(Event::Review)
        })
    }
}
