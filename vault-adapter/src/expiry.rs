//! The times at which stores and issuers say that a credential ends.

use std::time::Duration;

/// From now until an RFC 3339 time; zero if it has passed.
pub(crate) fn time_until(expiry: &str) -> Option<Duration> {
    let left = expiry.parse::<jiff::Timestamp>().ok()?.duration_since(jiff::Timestamp::now());
    Some(left.try_into().unwrap_or_default())
}
