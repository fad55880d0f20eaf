//! Credentials in the query string.

use std::borrow::Cow;

use cellgate_policy_lang::Inject;
use http::Uri;
use percent_encoding::{percent_decode_str, utf8_percent_encode};

use super::{Claim, Content, RESERVED};
use crate::error::Problem;

const USUAL: [&str; 12] = [
    "access_token",
    "api-key",
    "api_key",
    "apikey",
    "auth_token",
    "awsaccesskeyid",
    "key",
    "private_token",
    "subscription-key",
    "token",
    "x-amz-credential",
    "x-goog-credential",
];

pub(super) fn is_usual(name: &str) -> bool {
    USUAL.iter().any(|usual| name.eq_ignore_ascii_case(usual))
}

pub(super) fn is_filled_by(inject: &Inject, name: &str) -> bool {
    matches!(inject, Inject::Query { name: ours } if ours.eq_ignore_ascii_case(name))
}

/// Each decoded name with its undecoded value.
pub(super) fn parameters(uri: &Uri) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    uri.query().into_iter().flat_map(|query| query.split('&')).flat_map(readings)
}

/// Some servers also split at `;`, so one pair can be several parameters.
fn readings(pair: &str) -> impl Iterator<Item = (Cow<'_, str>, &str)> {
    pair.split(';').map(|parameter| {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        (percent_decode_str(name).decode_utf8_lossy(), value)
    })
}

pub(super) fn content(claim: &Claim<'_>, value: &str) -> Content {
    let value = percent_decode_str(value).decode_utf8_lossy();
    if value.is_empty() {
        Content::Nothing
    } else if value == claim.secret.placeholder() || claim.is_aws_credential(&value) {
        Content::Placeholder
    } else {
        Content::Foreign
    }
}

/// Leaves one parameter called `name`, where the first was or else last, or none if there is no `value`.
/// The other pairs keep their bytes and their order.
pub(crate) fn set(uri: &mut Uri, name: &str, value: Option<&str>) -> Result<(), Problem> {
    let encode = |text| utf8_percent_encode(text, RESERVED);
    let filled = value.map(|value| format!("{}={}", encode(name), encode(value)));
    let mut filled = filled.as_deref();

    let query = uri.query().filter(|query| !query.is_empty());
    let mut pairs = Vec::new();
    for pair in query.into_iter().flat_map(|query| query.split('&')) {
        let is_named = readings(pair).any(|(other, _)| other.eq_ignore_ascii_case(name));
        pairs.extend(if is_named { filled.take() } else { Some(pair) });
    }
    pairs.extend(filled);

    let separator = if pairs.is_empty() { "" } else { "?" };
    let target = [uri.path(), separator, &pairs.join("&")].concat();
    super::retarget(uri, target)
}
