//! Signs a client's request again, with the real keys in place of the placeholder.

use bytes::Bytes;
use cellgate_policy_lang::AwsSigning;
use http::HeaderValue;
use http::request::Parts;
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;

use super::chunks::MAX_CHUNK;
use super::presented::Presented;
use super::version2::{self, Endpoint};
use super::{AwsKeys, ChunkSigner, Scope, TokenHeader, sha256_hex, sign};
use crate::error::Problem;
use crate::slot::query;
use crate::{BoxError, Outgoing};

const PAYLOAD_HASH: &str = "x-amz-content-sha256";

/// Outside S3 the signature covers the body and is sent before it, so the body is held in memory.
const MAX_HELD_BODY: usize = 32 << 20;

/// Where S3 Access Grants gives out keys.
const DATA_ACCESS: &str = "/accessgrantsinstance/dataaccess";

/// What is kept of the client's own signature.
pub(crate) struct Resigning {
    pub(crate) key_id: String,
    manner: Manner,
}

enum Manner {
    Version4 { scope: Scope, signed_headers: Vec<String> },
    Version2 { bucket: Option<String> },
}

impl Resigning {
    /// Reads the client's signature, and removes it if it is in the URL. The policy's scope wins over the client's.
    /// `None` for a presigned URL that has expired, which is left for the service to refuse.
    pub(crate) fn begin(
        head: &mut Parts,
        settings: &AwsSigning,
        now: Timestamp,
    ) -> Result<Option<Self>, Problem> {
        let Some(presented) = Presented::take(head, now)? else { return Ok(None) };
        let Presented { key_id, region, service, signed_headers, is_version_2 } = presented;
        let service = settings.service.clone().or(service).ok_or(Problem::NoScope)?;
        let region = match settings.region.clone().or(region) {
            Some(region) => region,
            None if !is_version_2 => return Err(Problem::NoScope),
            None => match Endpoint::of(head) {
                Endpoint::Regional(region) => region,
                Endpoint::Global(bucket) if service == "s3" => {
                    return Ok(Some(Self { key_id, manner: Manner::Version2 { bucket } }));
                }
                Endpoint::Global(_) => return Err(Problem::NoScope),
            },
        };
        Ok(Some(Self {
            key_id,
            manner: Manner::Version4 { scope: Scope { region, service }, signed_headers },
        }))
    }

    /// If the answer may hold new keys, where their token will go. A service accepts only a signature for itself.
    pub(crate) fn asks_for_keys(&self, head: &Parts) -> Option<TokenHeader> {
        let Manner::Version4 { scope, .. } = &self.manner else { return None };
        let is_session = |(name, value): (_, String)| {
            name == "session" && (value.is_empty() || scope.service == "s3express")
        };
        if scope.is_s3() && query::decoded_parameters(&head.uri).any(is_session) {
            return Some(TokenHeader::S3Session);
        }
        let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
        (scope.service == "sts" || (scope.is_s3() && path.contains(DATA_ACCESS)))
            .then_some(TokenHeader::Security)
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
        let (scope, signed_headers) = match self.manner {
            Manner::Version4 { scope, signed_headers } => (scope, signed_headers),
            Manner::Version2 { bucket } => {
                return version2::sign(head, keys, bucket.as_deref(), now())
                    .map(|()| Outgoing::unchanged(body));
            }
        };
        let length = body.size_hint().upper().and_then(|length| usize::try_from(length).ok());
        let at_most = |most: usize| length.map_or(most, |length| length.min(most));
        let no_memory = || Problem::UnsignableBody("the cell's memory for buffers is all in use".into());
        if scope.is_s3() {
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
            sign(head, keys, &scope, &sha256_hex(&held), &signed_headers, now())?;
            return Ok(Outgoing::held(held, reserved));
        };

        let declared = declared.to_str().map_err(|_| Problem::UnknownPayload)?;
        let signer = sign(head, keys, &scope, declared, &signed_headers, now())?;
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
