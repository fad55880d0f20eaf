//! Credentials in headers.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cellgate_policy_lang::Inject;
use http::{HeaderName, HeaderValue};
use secrecy::zeroize::Zeroizing;

use super::{Claim, Content};
use crate::error::Problem;
use crate::scrub::has_base64_mask;

pub(crate) const AWS_ALGORITHM: &str = "AWS4-HMAC-SHA256";

/// Cookies are left out: CDNs set them on API hosts, and SDKs send them back.
const USUAL: [&str; 17] = [
    "authorization",
    "api-key",
    "apikey",
    "job-token",
    "ocp-apim-subscription-key",
    "private-token",
    "x-access-token",
    "x-amz-s3session-token",
    "x-amz-security-token",
    "x-api-key",
    "x-api-token",
    "x-apikey",
    "x-auth-key",
    "x-auth-token",
    "x-goog-api-key",
    "x-subscription-token",
    "x-vault-token",
];

pub(super) fn is_usual(name: &HeaderName) -> bool {
    USUAL.iter().any(|usual| is_alias(name, usual))
}

/// True of the very header that `inject` writes.
pub(super) fn is_filled_by(inject: &Inject, name: &HeaderName) -> bool {
    inject.header() == Some(name.as_str())
}

/// True of any header that an origin could take for the one that `inject` writes.
pub(super) fn resembles(inject: &Inject, name: &HeaderName) -> bool {
    inject.header().is_some_and(|written| is_alias(name, written))
}

/// Servers in the CGI tradition read `_` and `-` alike.
fn is_alias(name: &HeaderName, other: &str) -> bool {
    let fold = |byte: u8| if byte == b'_' { b'-' } else { byte };
    name.as_str().len() == other.len() && name.as_str().bytes().map(fold).eq(other.bytes().map(fold))
}

pub(super) fn content(claim: &Claim<'_>, value: &HeaderValue) -> Content {
    let Ok(text) = value.to_str().map(str::trim) else { return Content::Foreign };
    let prefix = match claim.inject {
        Inject::Header { prefix, .. } => prefix.trim(),
        _ => "",
    };
    let (scheme, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    let rest = rest.trim_start();
    let after_prefix = text.strip_prefix(prefix).map(str::trim_start);

    if [Some(text), Some(rest), after_prefix].into_iter().flatten().any(|it| claim.stands_for_secret(it)) {
        Content::Placeholder
    } else if after_prefix == Some("") || text.is_empty() || (rest.is_empty() && is_common_scheme(scheme)) {
        Content::Nothing
    } else if is_our_aws_signature(claim, scheme, rest) {
        Content::Placeholder
    } else if scheme.eq_ignore_ascii_case("basic") {
        basic_content(claim, rest)
    } else {
        Content::Foreign
    }
}

fn is_our_aws_signature(claim: &Claim<'_>, scheme: &str, fields: &str) -> bool {
    match scheme {
        AWS_ALGORITHM => {
            let credential = fields.strip_prefix("Credential=").and_then(|rest| rest.split(',').next());
            credential.is_some_and(|credential| claim.is_aws_credential(credential))
        }
        "AWS" => fields.rsplit_once(':').is_some_and(|(id, _)| claim.is_aws_key_id(id)),
        _ => false,
    }
}

/// What `Bearer $KEY` leaves when the variable is unset.
fn is_common_scheme(word: &str) -> bool {
    ["bearer", "token", "basic"].iter().any(|scheme| word.eq_ignore_ascii_case(scheme))
}

/// Clients put a token in either half, with anything in the other.
fn basic_content(claim: &Claim<'_>, encoded: &str) -> Content {
    if has_base64_mask(encoded) {
        return Content::Placeholder;
    }
    let decoded = STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let Some((user, password)) = decoded.as_deref().and_then(|pair| pair.split_once(':')) else {
        return Content::Foreign;
    };
    let is_our_user = matches!(claim.inject, Inject::Basic { user: ours } if ours == user);
    if claim.stands_for_secret(user) || claim.stands_for_secret(password) {
        Content::Placeholder
    } else if password.is_empty() && (user.is_empty() || is_our_user) {
        Content::Nothing
    } else {
        Content::Foreign
    }
}

/// Marked sensitive, which keeps it out of Debug output and out of HTTP/2's compression table.
pub(crate) fn prefixed(prefix: &str, value: &str) -> Result<HeaderValue, Problem> {
    let mut header =
        HeaderValue::try_from([prefix, value].concat()).map_err(|_| Problem::ControlCharacter)?;
    header.set_sensitive(true);
    Ok(header)
}

/// `parts` joined are `USER:PASSWORD`.
pub(crate) fn basic(parts: &[&str]) -> Result<HeaderValue, Problem> {
    let pair = Zeroizing::new(parts.concat());
    prefixed("Basic ", &Zeroizing::new(STANDARD.encode(&*pair)))
}
