//! What a rule asks of a request beyond its method and path: `query`, `json`, and one protocol's names.
//!
//! An `[[allow]]` is strict: everything must fit, exactly. A `[[deny]]` or `[[ask]]` is loose: it is enough that
//! one thing fits, as any origin might read it.

mod json;
mod keys;
mod protocol;
mod query;
mod values;

use std::borrow::Cow;
use std::fmt;

pub use self::json::{Members, members};
pub(crate) use self::keys::{Key, Keys, Seen, Segment, is_same_name};
pub(crate) use self::protocol::{Git, GraphQl, Mcp, Protocol};
pub(crate) use self::query::parameters;
pub(crate) use self::values::{Accepted, Number, Values};
use crate::{Operation, Reason};

#[derive(Clone, Debug, Default, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Conditions {
    pub(crate) is_loose: bool,
    pub(crate) query: Keys,
    pub(crate) json: Keys,
    pub(crate) protocol: Option<Protocol>,
}

/// How a request stands to some conditions.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Fit {
    No,
    Flawed(Flaw),
    /// It turns on values that are not at hand, as in a log.
    Unknown,
    Yes,
}

/// Why a request cannot be examined. It never quotes the request.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Flaw {
    pub(crate) reason: Reason,
    pub(crate) why: Cow<'static, str>,
}

/// One part of a request, which may be unknown (`None`) or unreadable.
pub(crate) type Part<T> = Option<Result<T, Flaw>>;

/// What conditions are put to.
#[derive(Clone, Default)]
pub(crate) struct Facts<'a> {
    pub(crate) query: Option<&'a str>,
    /// Empty if there is no body.
    pub(crate) json: Part<&'a str>,
    /// `Ok(None)` if the request is not of the conditions' protocol.
    pub(crate) operations: Part<Option<&'a [Operation]>>,
}

impl Flaw {
    /// `why` is a sentence without its full stop.
    pub fn ambiguous(why: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: Reason::AmbiguousRequest, why: why.into() }
    }

    /// `why` is a sentence without its full stop, and states the limit.
    pub fn too_large(why: impl Into<Cow<'static, str>>) -> Self {
        Self { reason: Reason::LimitExceeded, why: why.into() }
    }

    /// The reason to log.
    pub fn reason(&self) -> Reason {
        self.reason
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.why)
    }
}

impl Fit {
    fn of<T>(part: Part<T>, judge: impl FnOnce(T) -> Self) -> Self {
        part.map_or(Self::Unknown, |part| part.map_or_else(Self::Flawed, judge))
    }

    /// Whether any of `fits` holds, if `is_loose`, or else all. A flaw is never passed over for a yes.
    fn combined(is_loose: bool, fits: impl Iterator<Item = Self>) -> Self {
        if !is_loose {
            return fits.min().unwrap_or(Self::Yes);
        }
        fits.max_by_key(|fit| (matches!(fit, Self::Flawed(_)), fit.clone())).unwrap_or(Self::No)
    }
}

impl From<bool> for Fit {
    fn from(fits: bool) -> Self {
        if fits { Self::Yes } else { Self::No }
    }
}

impl Conditions {
    /// `seen` gains the values that made loose conditions fit, for the owner who is asked about them.
    pub(crate) fn fit(&self, facts: Facts<'_>, seen: &mut Seen) -> Fit {
        let is_loose = self.is_loose;
        let named = self.protocol.as_ref().map_or(Fit::Yes, |protocol| {
            Fit::of(facts.operations, |all| all.map_or(Fit::No, |all| protocol.fit(all, is_loose, seen)))
        });
        if named == Fit::No || (self.query.is_empty() && self.json.is_empty()) {
            return named;
        }
        let query = (!self.query.is_empty())
            .then(|| Fit::of(facts.query.map(Ok), |text| self.query.fit_query(text, is_loose, seen)));
        let json = (!self.json.is_empty()).then(|| {
            Fit::of(facts.json, |text| self.json.fit_json(text, json::Strings::StayText, is_loose, seen))
        });
        named.min(Fit::combined(is_loose, query.into_iter().chain(json)))
    }

    /// Whether only an HTTP request can fit.
    pub(crate) fn are_about_http(&self) -> bool {
        !self.query.is_empty()
            || !self.json.is_empty()
            || matches!(self.protocol, Some(Protocol::GraphQl(_) | Protocol::Mcp(_)))
    }

    /// Whether all that fits `other` plainly fits these too.
    pub(crate) fn contain(&self, other: &Self) -> bool {
        let has_values = |one: &Self| !one.query.is_empty() || !one.json.is_empty();
        let names = match (&self.protocol, &other.protocol) {
            (Some(ours), Some(theirs)) => ours.contains(theirs, self.is_loose),
            (ours, _) => ours.is_none(),
        };
        let values = !has_values(self)
            || (has_values(other)
                && self.query.contain(&other.query, self.is_loose)
                && self.json.contain(&other.json, self.is_loose));
        self.is_loose == other.is_loose && names && values
    }

    /// Whether plainly nothing fits both.
    pub(crate) fn exclude(&self, other: &Self) -> bool {
        let names = self.protocol.as_ref().zip(other.protocol.as_ref());
        !self.is_loose
            && !other.is_loose
            && (names.is_some_and(|(ours, theirs)| ours.excludes(theirs))
                || self.query.exclude(&other.query)
                || self.json.exclude(&other.json))
    }
}

/// As they are written in a policy.
impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let keys = [("query", &self.query), ("json", &self.json)].into_iter();
        let keys = keys.filter(|(_, keys)| !keys.is_empty()).map(|(name, keys)| format!("{name} = {keys}"));
        f.write_str(&self.protocol.iter().map(Protocol::to_string).chain(keys).collect::<Vec<_>>().join(", "))
    }
}
