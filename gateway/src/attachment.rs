//! What the owner asks for in attaching a cell, and what they are told.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use cellgate_policy_lang::{DnsName, Host};
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use serde::{Deserialize, Serialize};

use crate::error::{GatewayError, Problem};
use crate::labels::Labels;
use crate::name::CellName;
use crate::policy_source::PolicySource;
use crate::source::Source;
use crate::status::GuestConfig;

/// A sandbox for `serve` to become the way out of.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Attachment {
    /// The cell's name.
    pub name: CellName,
    /// What it may reach.
    pub policy: PolicySource,
    /// Where its traffic comes from.
    pub source: Source,
    /// By default, named after the cell, in the state directory.
    pub log: Option<PathBuf>,
    /// What the cell's resolver appends to names.
    pub search_domains: Vec<String>,
    /// By default, a share of the gateway's descriptors.
    #[serde(rename = "max_connections")]
    pub max_connections: Option<u32>,
    /// For finding it, and for adding up what it uses.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// When it ends by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires: Option<Expiry>,
    /// It comes from the file of `serve --cells`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_declared: bool,
    /// For a machine that enrolled itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) enrolment: Option<Enrolment>,
    /// The fingerprint that an earlier refusal of the policy gave.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accepted: Option<String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Enrolment {
    /// Its id.
    pub(crate) invitation: String,
    pub(crate) is_ephemeral: bool,
}

/// The end of a cell's life, in milliseconds since 1970. It displays as RFC 3339.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Expiry(i64);

impl Expiry {
    /// `lifetime` from now: a number of seconds, or a time such as `15m` or `7d`.
    pub fn after(lifetime: &str) -> Result<Self, GatewayError> {
        const ALLOWED: RangeInclusive<SignedDuration> =
            SignedDuration::from_secs(1)..=SignedDuration::from_hours(24 * 3650);
        let with_unit =
            || lifetime.parse::<Span>().ok()?.to_duration(SpanRelativeTo::days_are_24_hours()).ok();
        let length = lifetime.parse().ok().map(SignedDuration::from_secs).or_else(with_unit);
        let length = length.filter(|length| ALLOWED.contains(length)).ok_or(Problem::BadLifetime)?;
        Ok(Self((Timestamp::now() + length).as_millisecond()))
    }

    pub(crate) fn millisecond(self) -> i64 {
        self.0
    }

    pub(crate) fn has_come(self) -> bool {
        Timestamp::now().as_millisecond() >= self.0
    }
}

impl fmt::Display for Expiry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0}", Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX))
    }
}

/// A cell that has been attached.
#[derive(Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Attached {
    /// Its name.
    pub name: String,
    /// Where its traffic comes from, with any port that the gateway chose.
    pub source: String,
    /// Where its records go.
    pub log: PathBuf,
    /// What to put into it.
    #[serde(rename = "kit")]
    pub guest: GuestConfig,
    /// Rules that can never match, and the like.
    pub warnings: Vec<String>,
}

impl Attachment {
    /// With the default log and limits.
    pub fn new(name: CellName, policy: PolicySource, source: Source) -> Self {
        Self {
            name,
            policy,
            source,
            log: None,
            search_domains: Vec::new(),
            max_connections: None,
            labels: Labels::default(),
            expires: None,
            is_declared: false,
            enrolment: None,
            accepted: None,
        }
    }

    /// `serve` has a working directory and descriptors of its own.
    pub fn for_gateway(self) -> Result<Self, GatewayError> {
        let log = self.log.map(|log| std::path::absolute(&log).unwrap_or(log));
        Ok(Self { policy: self.policy.for_gateway()?, log, ..self })
    }

    pub(crate) fn is_ephemeral(&self) -> bool {
        self.enrolment.as_ref().is_some_and(|it| it.is_ephemeral)
    }

    pub(crate) fn search_domains(&self) -> Result<Vec<DnsName>, GatewayError> {
        let parse = |text: &String| match text.parse() {
            Ok(Host::Name(name)) => Ok(name),
            _ => Err(Problem::BadSearchDomain(text.clone()).into()),
        };
        self.search_domains.iter().map(parse).collect()
    }
}
