//! The values that one key accepts.

use std::fmt;

use crate::pattern::TextPattern;
use crate::text::{listed, toml_string};

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Values {
    /// All values but these.
    pub(crate) is_negated: bool,
    pub(crate) accepted: Vec<Accepted>,
}

#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) enum Accepted {
    Text(TextPattern),
    Flag(bool),
    /// Both ends are included.
    Range {
        min: Option<Number>,
        max: Option<Number>,
    },
}

/// In fixed point, so that two ids of 64 bits are never taken for one, as floats would be.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(crate) struct Number {
    whole: i128,
    fraction: u64,
}

/// A value in a request.
#[derive(Clone, Copy)]
pub(super) enum Found<'a> {
    Null,
    Flag(bool),
    Number(Number),
    Text(&'a str),
    /// Text of a query, which has no other way to write a number.
    Parameter(&'a str),
    /// A list or an object.
    Container,
}

impl Values {
    pub(super) fn fit(&self, found: Found<'_>, is_loose: bool) -> bool {
        let is_listed = |loosely| self.accepted.iter().any(|one| one.matches(found, loosely));
        match found {
            Found::Null => false,
            Found::Container if self.is_negated => is_loose,
            _ if self.is_negated => !is_listed(!is_loose),
            _ => is_listed(is_loose),
        }
    }

    pub(super) fn contain(&self, other: &Self) -> bool {
        let (outer, inner) = if self.is_negated { (other, self) } else { (self, other) };
        self.is_negated == other.is_negated
            && inner.accepted.iter().all(|inner| outer.accepted.iter().any(|outer| outer.contains(inner)))
    }

    pub(super) fn exclude(&self, other: &Self) -> bool {
        let are_apart = |ours: &Accepted| other.accepted.iter().all(|theirs| ours.excludes(theirs));
        !self.is_negated && !other.is_negated && self.accepted.iter().all(are_apart)
    }

    /// JSON for values at and around the edges of what is accepted.
    pub(crate) fn examples(&self) -> Vec<serde_json::Value> {
        let edges = |accepted: &Accepted| match accepted {
            Accepted::Text(pattern) => TextPattern::examples([pattern]).into_iter().map(Into::into).collect(),
            Accepted::Flag(flag) => vec![(*flag).into(), (!flag).into()],
            Accepted::Range { min, max } => {
                let near = |end: &Number| [0, -1, 1].map(|by| Number { whole: end.whole + by, ..*end });
                min.iter().chain(max).flat_map(near).filter_map(|it| it.to_string().parse().ok()).collect()
            }
        };
        self.accepted.iter().flat_map(edges).chain(["x".into()]).collect()
    }
}

impl Accepted {
    /// `loosely`, a value counts in every type that an origin might turn it into.
    fn matches(&self, found: Found<'_>, loosely: bool) -> bool {
        let text = match found {
            Found::Parameter(text) => Some(text),
            Found::Text(text) if loosely => Some(text),
            _ => None,
        };
        match (self, found) {
            (Self::Text(pattern), Found::Text(text) | Found::Parameter(text)) => {
                pattern.matches(text, loosely)
            }
            (Self::Text(pattern), _) if pattern.as_str() == "*" => true,
            (Self::Text(pattern), Found::Flag(_) | Found::Number(_)) => {
                loosely && pattern.matches(&found.to_string(), true)
            }
            (Self::Flag(flag), Found::Flag(found)) => *flag == found,
            (Self::Flag(flag), Found::Number(number)) => loosely && *flag == (number != Number::from(0)),
            (Self::Flag(flag), _) if loosely => text.is_some_and(|text| may_mean(text, *flag)),
            (Self::Flag(flag), _) => text == Some(&flag.to_string()),
            (Self::Range { min, max }, _) => {
                let is_within = |it| min.is_none_or(|min| min <= it) && max.is_none_or(|max| it <= max);
                match found {
                    Found::Number(number) => is_within(number),
                    // Origins make numbers of `1_000`, `0x10` and `500 EUR`.
                    _ => text.is_some_and(|text| Number::parse(text).map_or(loosely, is_within)),
                }
            }
            (Self::Text(_), _) => false,
        }
    }

    fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(ours), _) if ours.as_str() == "*" => true,
            (Self::Text(_), Self::Text(theirs)) if theirs.as_str() == "*" => false,
            (Self::Text(ours), Self::Text(theirs)) => ours.contains(theirs),
            (Self::Range { min, max }, Self::Range { min: from, max: to }) => {
                min <= from && max.is_none_or(|max| to.is_some_and(|to| to <= max))
            }
            _ => self == other,
        }
    }

    fn excludes(&self, other: &Self) -> bool {
        let is_below = |max: &Option<Number>, min: &Option<Number>| max.zip(*min).is_some_and(|(a, b)| a < b);
        match (self, other) {
            (Self::Text(ours), Self::Text(theirs)) => !ours.overlaps(theirs),
            (Self::Flag(ours), Self::Flag(theirs)) => ours != theirs,
            (Self::Range { min, max }, Self::Range { min: from, max: to }) => {
                is_below(max, from) || is_below(to, min)
            }
            _ => false,
        }
    }
}

/// Origins differ on which words are true: some take any text for it, and some only their own word.
fn may_mean(text: &str, flag: bool) -> bool {
    !text.eq_ignore_ascii_case(&(!flag).to_string())
}

impl Number {
    /// A plain decimal number, as JSON writes one.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let number: serde_json::Number = text.parse().ok()?;
        number.as_i128().map(Self::from).or_else(|| number.as_f64().map(Self::from_float))
    }

    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the casts saturate")]
    pub(super) fn from_float(value: f64) -> Self {
        let whole = value.floor().clamp(-1e36, 1e36) as i128;
        Self { whole, fraction: ((value - value.floor()) * 2f64.powi(64)).ceil() as u64 }
    }
}

impl From<i128> for Number {
    fn from(whole: i128) -> Self {
        Self { whole, fraction: 0 }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.fraction {
            0 => self.whole.fmt(f),
            fraction => (self.whole as f64 + fraction as f64 / 2f64.powi(64)).fmt(f),
        }
    }
}

impl fmt::Display for Found<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Flag(flag) => flag.fmt(f),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) | Self::Parameter(text) => f.write_str(text),
            Self::Container => f.write_str("…"),
        }
    }
}

impl fmt::Display for Accepted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(pattern) => f.write_str(&toml_string(pattern.as_str())),
            Self::Flag(flag) => flag.fmt(f),
            Self::Range { min: Some(min), max: Some(max) } if min == max => min.fmt(f),
            Self::Range { min, max } => {
                let ends = [("min", min), ("max", max)].into_iter();
                write!(
                    f,
                    "{{ {} }}",
                    listed(ends.filter_map(|(key, end)| Some(format!("{key} = {}", (*end)?))))
                )
            }
        }
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.is_negated, self.accepted.as_slice()) {
            (true, all) => write!(f, "{{ not = [{}] }}", listed(all)),
            (false, [range @ Accepted::Range { .. }]) => range.fmt(f),
            (false, all) => write!(f, "[{}]", listed(all)),
        }
    }
}
