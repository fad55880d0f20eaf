//! Credentials in the path.

use http::Uri;
use percent_encoding::{AsciiSet, percent_decode_str, utf8_percent_encode};

use super::{Claim, Content, RESERVED};
use crate::error::Problem;

/// Telegram's tokens have a colon, and Slack's webhook secrets have slashes.
const ESCAPED: &AsciiSet = &RESERVED.remove(b':').remove(b'/');

/// A path that lacks the place counts as foreign: it may be another spelling of it, with another token.
pub(super) fn content(claim: &Claim<'_>, prefix: &str, path: &str) -> Content {
    match split(prefix, path) {
        Some(("", _)) => Content::Nothing,
        Some((token, _)) if claim.stands_for_secret(&percent_decode_str(token).decode_utf8_lossy()) => {
            Content::Placeholder
        }
        _ => Content::Foreign,
    }
}

pub(super) fn has_place(prefix: &str, path: &str) -> bool {
    split(prefix, path).is_some()
}

pub(super) fn set(uri: &mut Uri, prefix: &str, value: &str) -> Result<(), Problem> {
    let (_, rest) = split(prefix, uri.path()).ok_or(Problem::UrlTooLong)?;
    let (separator, query) = uri.query().map_or(("", ""), |query| ("?", query));
    let target = format!("{prefix}{}{rest}{separator}{query}", utf8_percent_encode(value, ESCAPED));
    super::retarget(uri, target)
}

/// What is in the place, and what follows it. `None` if the rest could climb back over the place.
fn split<'a>(prefix: &str, path: &'a str) -> Option<(&'a str, &'a str)> {
    let after = path.strip_prefix(prefix)?;
    let (token, rest) = after.split_at(after.find('/').unwrap_or(after.len()));
    let climbs =
        percent_decode_str(rest).decode_utf8_lossy().split(['/', '\\', ';']).any(|part| part == "..");
    (!climbs).then_some((token, rest))
}
