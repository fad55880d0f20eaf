//! Credentials in the query string.

use std::borrow::Cow;

use cellgate_policy_lang::Inject;
use http::{HeaderName, HeaderValue, Uri};
use percent_encoding::{percent_decode_str, utf8_percent_encode};

use super::{Claim, Content, RESERVED};
use crate::error::Problem;

const USUAL: [&str; 17] = [
    "access_token",
    "api-key",
    "api_key",
    "apikey",
    "auth_token",
    "awsaccesskeyid",
    "bearer_token",
    "googleaccessid",
    "key",
    "oauth_token",
    "private_token",
    "subscription-key",
    "token",
    "x-amz-credential",
    "x-amz-s3session-token",
    "x-amz-security-token",
    "x-goog-credential",
];

/// Google's APIs read this parameter as further header lines, which spares a browser its preflight request.
const HEADER_LINES: &str = "$httpHeaders";

/// Google's APIs also take their own parameters with a `$` in front.
pub(crate) fn is_usual(name: &str) -> bool {
    let name = name.strip_prefix('$').unwrap_or(name);
    USUAL.iter().any(|usual| name.eq_ignore_ascii_case(usual))
}

pub(super) fn is_filled_by(inject: &Inject, name: &str) -> bool {
    matches!(inject, Inject::Query { name: ours } if ours.eq_ignore_ascii_case(name))
}

/// Each parameter that some server would find in the query, with its name and value decoded.
pub fn decoded_parameters(uri: &Uri) -> impl Iterator<Item = (Cow<'_, str>, String)> {
    parameters(uri).map(|(name, value)| (name, decoded(value)))
}

/// The headers that the query carries in Google's `$httpHeaders`.
pub fn headers_in_query(uri: &Uri) -> Vec<(HeaderName, HeaderValue)> {
    let mut lines = header_lines(uri);
    // As a server that ends a parameter at `;` would read them.
    for (_, block) in decoded_parameters(uri).filter(|(name, _)| name.eq_ignore_ascii_case(HEADER_LINES)) {
        lines.extend(block.split(['\r', '\n']).map(str::to_owned));
    }
    lines.iter().filter_map(|line| header_in(line)).collect()
}

/// Takes one header out of `$httpHeaders`, and leaves the others.
pub(super) fn remove_header(uri: &mut Uri, name: &HeaderName) -> Result<(), Problem> {
    let mut lines = header_lines(uri);
    lines.retain(|line| header_in(line).is_some_and(|(other, _)| other != name));
    let block = lines.iter().flat_map(|line| [line, "\r\n"]).collect::<String>();
    set(uri, HEADER_LINES, Some(block.as_str()).filter(|block| !block.is_empty()))
}

/// The parameter may begin after a `;`, as any can, but runs to the next `&`: a header's value may have a `;`.
fn header_lines(uri: &Uri) -> Vec<String> {
    let mut lines = Vec::new();
    for pair in uri.query().into_iter().flat_map(|query| query.split('&')) {
        let rests =
            [pair].into_iter().chain(pair.match_indices(';').filter_map(|(at, _)| pair.get(at + 1..)));
        let is_named =
            |name: &str| percent_decode_str(name).decode_utf8_lossy().eq_ignore_ascii_case(HEADER_LINES);
        let block = rests
            .filter_map(|rest| rest.split_once(['=', ';']).filter(|(name, _)| is_named(name)))
            .map(|(_, block)| decoded(block))
            .next();
        lines.extend(block.iter().flat_map(|block| block.split(['\r', '\n'])).map(str::to_owned));
    }
    lines
}

fn header_in(line: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = line.split_once(':')?;
    // What cannot be a header's value is still not nothing.
    let value = HeaderValue::try_from(value.trim()).unwrap_or(HeaderValue::from_static("?"));
    Some((name.trim().parse().ok()?, value))
}

fn decoded(value: &str) -> String {
    percent_decode_str(&value.replace('+', " ")).decode_utf8_lossy().into_owned()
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
    } else if claim.stands_for_secret(&value)
        || claim.is_aws_key_id(&value)
        || claim.is_aws_credential(&value)
    {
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
