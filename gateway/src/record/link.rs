//! Requests to an OTLP/HTTP collector. This is the owner's own traffic, to an address that the owner chose.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use cellgate_audit::{OtlpEncoding, OtlpRecord};
use cellgate_certs::Roots;
use cellgate_vault_adapter::{OwnerClient, OwnerDialler, retry_after};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, StatusCode};
use http_body_util::{BodyExt, Collected, Limited};
use parking_lot::Mutex;
use tokio::task::block_in_place;
use tokio::time::Instant;

use super::environment::{Endpoint, Misconfigured};
use crate::process::tell_owner;

const MAX_REPLY: usize = 1 << 16;
pub(super) const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);
/// The only statuses after which OTLP lets a request be sent again.
const RETRYABLE: [u16; 4] = [429, 502, 503, 504];

pub(super) struct Link {
    endpoint: Endpoint,
    roots: Arc<Roots>,
    dialler: OwnerDialler,
    client: OwnerClient,
    is_down: AtomicBool,
    /// `Retry-After` holds for every log that goes to the collector.
    not_before: Mutex<Instant>,
}

/// A collector's last word on a request.
pub(super) enum Verdict {
    /// With how many records it dropped and why, if it had anything to say.
    Accepted(Option<(i64, String)>),
    Refused(StatusCode),
}

/// Why records are still waiting.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Undelivered {
    pub(super) cause: String,
    pub(super) retry_after: Option<Duration>,
}

impl Link {
    pub(super) fn new(
        endpoint: Endpoint,
        roots: &Arc<Roots>,
        dialler: &OwnerDialler,
    ) -> Result<Self, Misconfigured> {
        let roots = match &endpoint.ca_file {
            Some(file) => Roots::load(std::slice::from_ref(file)).map(Arc::new),
            None => Ok(Arc::clone(roots)),
        };
        let roots =
            roots.map_err(|cause| Misconfigured(format!("OTEL_EXPORTER_OTLP_CERTIFICATE: {cause}")))?;
        Ok(Self {
            roots: Arc::clone(&roots),
            endpoint,
            dialler: dialler.clone(),
            client: OwnerClient::new(dialler.clone(), Arc::new(move || roots.client())),
            is_down: AtomicBool::new(false),
            not_before: Mutex::new(Instant::now()),
        })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (&self.endpoint, self.roots.files(), self.dialler.parent())
            == (&other.endpoint, other.roots.files(), other.dialler.parent())
    }

    /// Without the path or query, which may hold a token.
    pub(super) fn name(&self) -> &str {
        self.endpoint.url.authority().map_or("", |authority| authority.as_str())
    }

    pub(super) fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    /// Tells the owner once for each outage.
    pub(super) async fn post(&self, records: &[OtlpRecord]) -> Result<Verdict, Undelivered> {
        let not_before = *self.not_before.lock();
        tokio::time::sleep_until(not_before).await;
        let body = block_in_place(|| self.endpoint.encoding.request(records, &self.endpoint.resource))?;
        let posted = tokio::time::timeout(self.endpoint.time_limit, self.exchange(body)).await;
        let posted = posted.unwrap_or_else(|_| Err(io::Error::other("it did not answer in time").into()));
        let was_down = self.is_down.swap(posted.is_err(), Relaxed);
        posted.inspect_err(|cause| {
            if !was_down {
                tell_owner(format_args!("the collector at {} is not taking records: {cause}", self.name()));
            }
        })
    }

    async fn exchange(&self, body: Vec<u8>) -> Result<Verdict, Undelivered> {
        let content_type = match self.endpoint.encoding {
            OtlpEncoding::Protobuf => "application/x-protobuf",
            OtlpEncoding::Json => "application/json",
        };
        let mut request = Request::new(Bytes::from(body));
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.endpoint.url.clone());
        let headers = request.headers_mut();
        headers.extend(self.endpoint.headers.clone());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));

        let (head, reply) = self.client.send(request).await.map_err(io::Error::other)?.into_parts();
        let reply =
            Limited::new(reply, MAX_REPLY).collect().await.map(Collected::to_bytes).unwrap_or_default();
        if head.status.is_success() {
            return Ok(Verdict::Accepted(self.endpoint.encoding.partial_success(&reply)));
        }
        if !RETRYABLE.contains(&head.status.as_u16()) {
            return Ok(Verdict::Refused(head.status));
        }
        let retry_after = retry_after(&head.headers).map(|asked| asked.min(MAX_RETRY_AFTER));
        let mut not_before = self.not_before.lock();
        *not_before = (Instant::now() + retry_after.unwrap_or_default()).max(*not_before);
        Err(Undelivered { cause: format!("it answered {}", head.status), retry_after })
    }
}

impl From<io::Error> for Undelivered {
    fn from(cause: io::Error) -> Self {
        let first: &(dyn Error + 'static) = &cause;
        let root = std::iter::successors(Some(first), |&error| error.source()).last().unwrap_or(first);
        Self { cause: root.to_string(), retry_after: None }
    }
}
