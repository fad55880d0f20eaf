//! One `[[limit]]`: how much may pass of some traffic, whichever rule allows it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::pattern::readings::readings;
use crate::rule::{Coverage, Programs};
use crate::secret::read::duration;
use crate::text::listed;
use crate::{Caller, Origin, Request};

/// It covers traffic as a `[[deny]]` does. It displays as its amounts.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limit {
    /// The owner's name for it, or its place.
    pub name: Arc<str>,
    /// What its counts are kept under. Comments, order and amounts play no part.
    pub id: String,
    /// How fast requests may come.
    pub rate: Option<Rate>,
    /// How many requests and connections in all.
    pub requests: Option<u64>,
    /// How many of a model's tokens in all, read and written.
    pub tokens: Option<u64>,
    /// The totals start again this long after their first use. Otherwise they are for the cell's life.
    pub per: Option<Duration>,
    /// A label. All cells with one value for it have one count.
    pub shared_by: Option<String>,
    pub(crate) covers: Coverage,
}

/// `count` at once, and then as many again in each `period`, evenly.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Rate {
    /// Never 0.
    pub count: u32,
    /// Never 0.
    pub period: Duration,
}

/// A policy's limits.
#[derive(Clone, Debug, Default)]
pub(crate) struct Limits(pub(crate) Vec<Arc<Limit>>);

impl Limits {
    /// Those that count a request or, without one, a connection or a login.
    pub(crate) fn on(
        &self,
        caller: &Caller,
        origin: &Origin,
        request: Option<Request<'_>>,
    ) -> Vec<Arc<Limit>> {
        let counts = |limit: &&Arc<Limit>| match request {
            Some(request) => limit.covers.could_cover(request.method, || readings(request.path)),
            None => !limit.covers.filters_requests(),
        };
        self.for_connection(caller, origin).filter(counts).cloned().collect()
    }

    pub(crate) fn for_connection(
        &self,
        caller: &Caller,
        origin: &Origin,
    ) -> impl Iterator<Item = &Arc<Limit>> {
        self.0.iter().filter(move |limit| {
            let covers = &limit.covers;
            let is_named = matches!(caller, Caller::Known(program) if covers.programs.include(program));
            covers.port(origin.port)
                && (is_named || covers.programs == Programs::Any)
                && covers.hosts.iter().any(|pattern| pattern.matches(&origin.host))
        })
    }
}

impl Limit {
    /// Whether it plainly lets through nothing that `other` would not.
    pub(crate) fn is_as_tight_as(&self, other: &Self) -> bool {
        let is_within = |ours: Option<u64>, theirs: Option<u64>| {
            theirs.is_none_or(|theirs| ours.is_some_and(|ours| ours <= theirs))
        };
        let is_slower = |ours: Rate, theirs: Rate| {
            ours.count <= theirs.count && ours.period / ours.count >= theirs.period / theirs.count
        };
        let has_totals = other.requests.is_some() || other.tokens.is_some();
        self.id == other.id
            && self.shared_by == other.shared_by
            && self.covers.contains(&other.covers)
            && other.rate.is_none_or(|theirs| self.rate.is_some_and(|ours| is_slower(ours, theirs)))
            && is_within(self.requests, other.requests)
            && is_within(self.tokens, other.tokens)
            && (!has_totals || self.per.is_none_or(|ours| other.per.is_some_and(|theirs| ours >= theirs)))
    }
}

/// Reads a length of time as a policy writes one: `30s`, `5m`, `12h` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    duration(text).map_err(|mistake| mistake.to_string())
}

/// As a policy writes a length of time, in the largest unit that it is a whole number of.
pub fn spelled(time: Duration) -> String {
    let units = [(24 * 3600, "d"), (3600, "h"), (60, "m")];
    let (length, unit) =
        units.into_iter().find(|(it, _)| time.as_secs().is_multiple_of(*it)).unwrap_or((1, "s"));
    format!("{}{unit}", time.as_secs() / length)
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} requests in {}", self.count, spelled(self.period))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let span = self.per.map_or("in all".to_owned(), |per| format!("per {}", spelled(per)));
        let totals = [(self.requests, "requests"), (self.tokens, "tokens")].into_iter();
        let totals = totals.filter_map(|(amount, unit)| Some(format!("{} {unit} {span}", amount?)));
        let shared = self.shared_by.iter().map(|label| format!("shared by `{label}`"));
        f.write_str(&listed(self.rate.iter().map(Rate::to_string).chain(totals).chain(shared)))
    }
}
