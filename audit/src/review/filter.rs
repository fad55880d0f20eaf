//! Which records a reviewer asked for.

use std::str::FromStr;

use cellgate_policy_lang::{Host, Reason};
use globset::{GlobBuilder, GlobMatcher};

use super::{Entry, Moment};
use crate::{Decision, Event};

/// A record must pass every field that is set, by any one of that field's entries.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Only records with `"decision":"deny"`.
    pub denied: bool,
    /// Cells' names. Of `MACHINE/CELL`, either half will do.
    pub cells: Vec<Pattern>,
    /// The path or the file name of a program or its script.
    pub programs: Vec<Pattern>,
    /// Names or addresses.
    pub hosts: Vec<Pattern>,
    /// Secrets' names.
    pub secrets: Vec<Pattern>,
    /// Why it was denied, or how it failed.
    pub reasons: Vec<Reason>,
    /// Kinds of record.
    pub events: Vec<Event>,
    /// From this time on.
    pub since: Option<Moment>,
    /// Before this time.
    pub until: Option<Moment>,
}

/// A whole name, in any case, where `*` stands for any text.
#[derive(Clone, Debug)]
pub struct Pattern(GlobMatcher);

/// Text that is not a [`Pattern`] or a [`Moment`].
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidFilter(pub(crate) String);

impl Pattern {
    /// Takes any spelling of a host for the one that a log holds.
    pub fn of_host(text: &str) -> Result<Self, InvalidFilter> {
        text.parse::<Host>().map_or_else(|_| text.parse(), |host| host.to_string().parse())
    }
}

impl FromStr for Pattern {
    type Err = InvalidFilter;

    fn from_str(text: &str) -> Result<Self, InvalidFilter> {
        let pieces: Vec<_> = text.split('*').map(globset::escape).collect();
        let glob = GlobBuilder::new(&pieces.join("*")).case_insensitive(true).backslash_escape(false).build();
        glob.map(|glob| Self(glob.compile_matcher())).map_err(|error| InvalidFilter(error.kind().to_string()))
    }
}

impl Filter {
    pub(crate) fn passes(&self, entry: &Entry<'_>) -> bool {
        let paths = [&entry.program, &entry.script].into_iter().flatten();
        let programs = paths.flat_map(|path| spellings_of_program(path));
        (!self.denied || entry.decision == Some(Decision::Deny))
            && (self.reasons.is_empty() || entry.reason.is_some_and(|reason| self.reasons.contains(&reason)))
            && (self.events.is_empty() || self.events.contains(&entry.event))
            && self.since.is_none_or(|since| entry.time >= since)
            && self.until.is_none_or(|until| entry.time < until)
            && any_matches(&self.cells, spellings_of_cell(&entry.cell))
            && any_matches(&self.programs, programs)
            && any_matches(&self.hosts, entry.host.as_deref().into_iter())
            && any_matches(&self.secrets, entry.secret.iter().flat_map(|names| names.split(',')))
    }

    /// An outcome names no program, host or secret, so it passes those filters if its decision did.
    pub(crate) fn needs_decisions(&self) -> bool {
        let asks_for_outcomes = self.events.is_empty() || self.events.contains(&Event::Outcome);
        asks_for_outcomes && !(self.programs.is_empty() && self.hosts.is_empty() && self.secrets.is_empty())
    }
}

pub(crate) fn spellings_of_cell(name: &str) -> impl Iterator<Item = &str> {
    std::iter::once(name).chain(name.split('/'))
}

pub(crate) fn spellings_of_program(path: &str) -> impl Iterator<Item = &str> {
    std::iter::once(path).chain(path.rsplit('/').next())
}

pub(crate) fn any_matches<'a>(patterns: &[Pattern], mut texts: impl Iterator<Item = &'a str>) -> bool {
    patterns.is_empty() || texts.any(|text| patterns.iter().any(|pattern| pattern.0.is_match(text)))
}
