//! The signature that a client made with the placeholder, in a header or in a presigned URL.

use std::collections::BTreeMap;

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue};
use jiff::Timestamp;

use super::ALGORITHM;
use crate::error::Problem;
use crate::slot::query;

/// What a presigned URL has in place of the `Authorization` and date headers.
const PRESIGNING: [&str; 6] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-signature",
    "x-amz-signedheaders",
];
/// The same in version 2, where the URL also repeats two headers.
const PRESIGNING_2: [&str; 5] = ["awsaccesskeyid", "content-md5", "content-type", "expires", "signature"];

/// Each costs a pass over the URL. S3 allows only 2 KiB of metadata.
const MAX_RESTORED: usize = 128;

/// All is empty for a request that is not signed.
#[derive(Default)]
pub(super) struct Presented {
    pub(super) key_id: String,
    pub(super) region: Option<String>,
    pub(super) service: Option<String>,
    pub(super) signed_headers: Vec<String>,
    /// S3's older signature, which names no region. boto3 still presigns with it by default.
    pub(super) is_version_2: bool,
}

impl Presented {
    /// Removes it if it is in the URL. `None`, with nothing changed, if that URL has expired.
    pub(super) fn take(head: &mut Parts, now: Timestamp) -> Result<Option<Self>, Problem> {
        let header =
            head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if let Some(fields) = header.strip_prefix(ALGORITHM) {
            let fields = fields.split(',').filter_map(|field| field.trim().split_once('='));
            let fields: BTreeMap<_, _> =
                fields.map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
            let field = |name| fields.get(name).copied().unwrap_or_default();
            return Ok(Some(Self::of_version_4(field("credential"), field("signedheaders"))));
        }
        if let Some((key_id, _)) = header.strip_prefix("AWS ").and_then(|rest| rest.rsplit_once(':')) {
            return Ok(Some(Self::of_version_2(key_id)));
        }

        let parameters = query::decoded_parameters(&head.uri);
        let parameters: BTreeMap<_, _> =
            parameters.map(|(name, value)| (name.to_ascii_lowercase(), value)).collect();
        let field = |name| parameters.get(name).map_or("", String::as_str);
        let (presented, expiry, presigning) = if parameters.contains_key("x-amz-credential") {
            let signed = field("x-amz-date").parse::<Timestamp>().ok().map(Timestamp::as_second);
            let expiry =
                signed.zip(field("x-amz-expires").parse().ok()).map(|(at, life)| at.saturating_add(life));
            (
                Self::of_version_4(field("x-amz-credential"), field("x-amz-signedheaders")),
                expiry,
                &PRESIGNING[..],
            )
        } else if parameters.contains_key("awsaccesskeyid") {
            (Self::of_version_2(field("awsaccesskeyid")), field("expires").parse().ok(), &PRESIGNING_2[..])
        } else {
            return Ok(Some(Self::default()));
        };
        if expiry.is_some_and(|expiry: i64| expiry < now.as_second()) {
            return Ok(None);
        }
        presigning.iter().try_for_each(|name| query::set(&mut head.uri, name, None))?;
        if presented.is_version_2 {
            restore_headers(head, &parameters)?;
        }
        Ok(Some(presented))
    }

    /// `credential` is `KEY/DATE/REGION/SERVICE/aws4_request`.
    fn of_version_4(credential: &str, signed_headers: &str) -> Self {
        let from_end = |index| credential.rsplitn(5, '/').nth(index);
        let label = |index| from_end(index).filter(|part| is_label(part)).map(str::to_owned);
        Self {
            key_id: from_end(4).unwrap_or_default().to_owned(),
            region: label(2),
            service: label(1),
            signed_headers: signed_headers.split(';').map(str::to_owned).collect(),
            is_version_2: false,
        }
    }

    fn of_version_2(key_id: &str) -> Self {
        Self { key_id: key_id.to_owned(), service: Some("s3".into()), is_version_2: true, ..Self::default() }
    }
}

/// Version 2 moves the `x-amz-` headers into a presigned URL. Tokens are left to be judged where they are.
fn restore_headers(head: &mut Parts, parameters: &BTreeMap<String, String>) -> Result<(), Problem> {
    let moved = parameters.iter().filter(|(name, _)| name.starts_with("x-amz-") && !query::is_usual(name));
    for (name, value) in moved.take(MAX_RESTORED) {
        if let (Ok(header), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            head.headers.entry(header).or_insert(value);
            query::set(&mut head.uri, name, None)?;
        }
    }
    Ok(())
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
