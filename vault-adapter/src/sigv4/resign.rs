//! Signs a client's request again, with the real keys in place of the placeholder.

use std::collections::BTreeMap;

use bytes::Bytes;
use cellgate_policy_lang::AwsSigning;
use http::HeaderValue;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;

use super::chunks::MAX_CHUNK;
use super::{ALGORITHM, AwsKeys, ChunkSigner, Scope, sha256_hex, sign};
use crate::error::Problem;
use crate::slot::query;
use crate::{BoxError, Outgoing};

const PAYLOAD_HASH: &str = "x-amz-content-sha256";

/// Outside S3 the signature covers the body and is sent before it, so the body is held in memory.
const MAX_HELD_BODY: usize = 32 << 20;

/// What a presigned URL has in place of the `Authorization` and date headers.
const PRESIGNING: [&str; 6] = [
    "x-amz-algorithm",
    "x-amz-credential",
    "x-amz-date",
    "x-amz-expires",
    "x-amz-signature",
    "x-amz-signedheaders",
];

/// What is kept of the client's own signature.
pub(crate) struct Resigning {
    scope: Scope,
    signed_headers: Vec<String>,
}

impl Resigning {
    /// Reads the client's signature, and removes it if it is in the URL. The policy's scope wins over the client's.
    pub(crate) fn begin(head: &mut Parts, settings: &AwsSigning) -> Result<Self, Problem> {
        let mut fields = header_fields(head);
        if fields.is_empty() {
            fields = take_query_fields(head)?;
        }
        let field = |name| fields.get(name).map_or("", String::as_str);
        // KEY/DATE/REGION/SERVICE/aws4_request
        let from_end = |index| field("credential").rsplit('/').nth(index).filter(|part| is_label(part));
        let region = settings.region.as_deref().or(from_end(2));
        let service = settings.service.as_deref().or(from_end(1));
        let (region, service) = region.zip(service).ok_or(Problem::NoScope)?;
        Ok(Self {
            scope: Scope { region: region.into(), service: service.into() },
            signed_headers: field("signedheaders").split(';').map(str::to_owned).collect(),
        })
    }

    /// `reserve` is asked for the memory that signing the body takes.
    pub(crate) async fn finish<B, F: Future<Output = Option<impl Send + 'static>>>(
        self,
        head: &mut Parts,
        body: B,
        keys: &AwsKeys,
        reserve: impl FnOnce(usize) -> F,
        now: impl Fn() -> Timestamp,
    ) -> Result<Outgoing<B>, Problem>
    where
        B: Body<Data = Bytes> + Unpin,
        B::Error: Into<BoxError>,
    {
        let length = body.size_hint().upper().and_then(|length| usize::try_from(length).ok());
        let at_most = |most: usize| length.map_or(most, |length| length.min(most));
        let no_memory = || Problem::UnsignableBody("the cell's memory for buffers is all in use".into());
        if self.scope.is_s3() {
            head.headers.entry(PAYLOAD_HASH).or_insert(HeaderValue::from_static("UNSIGNED-PAYLOAD"));
        }
        let Some(declared) = head.headers.get(PAYLOAD_HASH).cloned() else {
            let reserved = reserve(at_most(MAX_HELD_BODY)).await.ok_or_else(no_memory)?;
            let (mut body, mut held) = (Limited::new(body, MAX_HELD_BODY), Vec::new());
            held.reserve_exact(at_most(MAX_HELD_BODY));
            while let Some(frame) = body.frame().await {
                if let Some(data) = frame.map_err(Problem::UnsignableBody)?.data_ref() {
                    held.extend_from_slice(data);
                }
            }
            sign(head, keys, &self.scope, &sha256_hex(&held), &self.signed_headers, now())?;
            return Ok(Outgoing::held(held, reserved));
        };

        let declared = declared.to_str().map_err(|_| Problem::UnknownPayload)?;
        let signer = sign(head, keys, &self.scope, declared, &self.signed_headers, now())?;
        match declared {
            "STREAMING-AWS4-HMAC-SHA256-PAYLOAD" | "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER" => {
                let reserved = reserve(at_most(MAX_CHUNK)).await.ok_or_else(no_memory)?;
                Ok(Outgoing::resigned(body, ChunkSigner::new(signer), reserved))
            }
            "UNSIGNED-PAYLOAD" | "STREAMING-UNSIGNED-PAYLOAD-TRAILER" => Ok(Outgoing::unchanged(body)),
            // The service checks it against the body.
            hash if hex::decode(hash).is_ok_and(|hash| hash.len() == 32) => Ok(Outgoing::unchanged(body)),
            _ => Err(Problem::UnknownPayload),
        }
    }
}

/// By lowercase name.
fn header_fields(head: &Parts) -> BTreeMap<String, String> {
    let header =
        head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix(ALGORITHM));
    let fields =
        header.into_iter().flat_map(|fields| fields.split(',')).filter_map(|field| field.split_once('='));
    fields.map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned())).collect()
}

/// By lowercase name, without `x-amz-`.
fn take_query_fields(head: &mut Parts) -> Result<BTreeMap<String, String>, Problem> {
    let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let fields: BTreeMap<_, _> = pairs
        .filter_map(|(name, value)| {
            Some((name.to_ascii_lowercase().strip_prefix("x-amz-")?.into(), value.into()))
        })
        .collect();
    if fields.contains_key("credential") {
        PRESIGNING.iter().try_for_each(|name| query::set(&mut head.uri, name, None))?;
    }
    Ok(fields)
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}
