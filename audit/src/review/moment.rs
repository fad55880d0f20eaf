//! A time, as a record holds it and as a reviewer types it.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::InvalidFilter;
use super::entry::Text;

/// Parses from RFC 3339, from a date or a date and time in UTC, or from a time ago such as `90m`.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Moment(Timestamp);

impl Moment {
    pub(crate) fn at(millisecond: i64) -> Self {
        Self(Timestamp::from_millisecond(millisecond).unwrap_or_default())
    }

    /// Since 1970.
    pub fn millisecond(self) -> i64 {
        self.0.as_millisecond()
    }

    /// `2026-01-31 09:30:00`, with this many decimals.
    pub(crate) fn spaced(self, decimals: usize) -> String {
        format!("{:.decimals$}", self.0).replace('T', " ").replace('Z', "")
    }
}

impl FromStr for Moment {
    type Err = InvalidFilter;

    fn from_str(text: &str) -> Result<Self, InvalidFilter> {
        let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
        let ago = |(unit, length): (char, i64)| {
            let seconds = i64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) * length;
            Timestamp::from_millisecond(Timestamp::now().as_millisecond() - seconds * 1000).ok()
        };
        let units = [('s', 1), ('m', 60), ('h', 3600), ('d', 24 * 3600)];
        let time = text.parse().ok().or_else(in_utc).or_else(|| units.into_iter().find_map(ago));
        let fix = "write a time ago (30s, 90m, 12h, 7d), or one in UTC (2026-01-31, \"2026-01-31 09:30\")";
        time.map(Self).ok_or_else(|| InvalidFilter(fix.to_owned()))
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.0)
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Text::deserialize(deserializer)?
            .parse()
            .map(Self)
            .map_err(|_| Error::custom("`time` is not RFC 3339"))
    }
}
