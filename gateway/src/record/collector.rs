//! An OTLP/HTTP collector. This is the owner's own traffic, to an address that the owner chose.

use std::error::Error;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cellgate_audit::{OtlpBatch, OtlpEncoding};
use cellgate_certs::Roots;
use cellgate_vault_adapter::{OwnerClient, OwnerDialler};
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Method, Request};
use http_body_util::{BodyExt, Collected, Limited};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::block_in_place;

use super::bookmarks::{Bookmark, Bookmarks};
use super::environment::{Endpoint, Misconfigured};
use crate::process::tell_owner;

pub(super) const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds the connections, and the batches in memory, however many cells are behind.
const MAX_IN_FLIGHT: usize = 8;
const MAX_REPLY: usize = 1 << 16;

pub(super) struct Collector {
    endpoint: Endpoint,
    pub(super) bookmarks: Bookmarks,
    roots: Arc<Roots>,
    dialler: OwnerDialler,
    client: OwnerClient,
    in_flight: Semaphore,
    swept: Mutex<Option<Instant>>,
    is_down: AtomicBool,
}

/// Why records are still waiting.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct Undelivered {
    cause: String,
    pub(super) retry_after: Option<Duration>,
}

impl Collector {
    pub(super) fn new(
        endpoint: Endpoint,
        state: &Path,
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
            bookmarks: Bookmarks::of(state, &endpoint.url),
            roots: Arc::clone(&roots),
            endpoint,
            dialler: dialler.clone(),
            client: OwnerClient::new(dialler.clone(), Arc::new(move || roots.client())),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            swept: Mutex::new(None),
            is_down: AtomicBool::new(false),
        })
    }

    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        (&self.endpoint, &self.bookmarks, self.roots.files(), self.dialler.parent())
            == (&other.endpoint, &other.bookmarks, other.roots.files(), other.dialler.parent())
    }

    /// Without the path or query, which may hold a token.
    pub(super) fn name(&self) -> &str {
        self.endpoint.url.authority().map_or("", |authority| authority.as_str())
    }

    /// Delivers what earlier runs left behind, unless that was done a moment ago. Gives the number of logs.
    pub(super) async fn sweep(&self) -> Result<usize, Undelivered> {
        let (mut swept, mut logs) = (self.swept.lock().await, 0);
        if swept.is_some_and(|time| time.elapsed() < SWEEP_INTERVAL) {
            return Ok(0);
        }
        *swept = Some(Instant::now());
        let mut failure = None;
        let mut abandoned = block_in_place(|| self.bookmarks.abandoned());
        while let Some(mut bookmark) = block_in_place(|| abandoned.next()) {
            match self.catch_up(&mut bookmark).await.and_then(|()| Ok(block_in_place(|| bookmark.remove())?))
            {
                Ok(()) => logs += 1,
                Err(cause) if self.is_down.load(Relaxed) => return Err(cause),
                // One log that cannot be read does not hold up the others.
                Err(cause) => failure = Some(cause),
            }
        }
        failure.map_or(Ok(logs), Err)
    }

    /// Delivers everything after the bookmark, moving it as each batch is accepted.
    pub(super) async fn catch_up(&self, bookmark: &mut Bookmark) -> Result<(), Undelivered> {
        loop {
            let _turn = self.in_flight.acquire().await;
            let Some(batch) = self.next_batch(bookmark).await? else { return Ok(()) };
            let (first, last) = batch.seqs;
            let (reply, log) = (self.post(batch.body).await?, bookmark.cursor.log.display());
            // OTLP forbids sending these again.
            if let Some(count) = self.endpoint.encoding.rejected_in(&reply) {
                let name = self.name();
                tell_owner(format_args!("{name} dropped {count} of records {first} to {last} of {log}"));
            }
            if let Some(seq) = bookmark.cursor.seq.filter(|seq| first > seq + 1) {
                tell_owner(format_args!(
                    "records {} to {} of {log} were gone before they could be shipped",
                    seq + 1,
                    first - 1
                ));
            }
            (bookmark.cursor.next, bookmark.cursor.seq) = (batch.end, Some(last));
            block_in_place(|| bookmark.save())?;
        }
    }

    async fn next_batch(&self, bookmark: &Bookmark) -> io::Result<Option<OtlpBatch>> {
        let (log, from) = (bookmark.cursor.log.clone(), bookmark.cursor.next);
        let (resource, encoding) = (self.endpoint.resource.clone(), self.endpoint.encoding);
        tokio::task::spawn_blocking(move || {
            let batch = OtlpBatch::read(&log, from, &resource, encoding);
            batch.map_err(|cause| io::Error::other(format!("{}: {cause}", log.display())))
        })
        .await?
    }

    /// Tells the owner once for each outage.
    async fn post(&self, body: Vec<u8>) -> Result<Bytes, Undelivered> {
        let posted = tokio::time::timeout(self.endpoint.time_limit, self.exchange(body)).await;
        let posted = posted.unwrap_or_else(|_| Err(io::Error::other("it did not answer in time").into()));
        let was_down = self.is_down.swap(posted.is_err(), Relaxed);
        posted.inspect_err(|cause| {
            if !was_down {
                tell_owner(format_args!("the collector at {} is not taking records: {cause}", self.name()));
            }
        })
    }

    async fn exchange(&self, body: Vec<u8>) -> Result<Bytes, Undelivered> {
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
        let reply = Limited::new(reply, MAX_REPLY).collect().await;
        if head.status.is_success() {
            return Ok(reply.map(Collected::to_bytes).unwrap_or_default());
        }
        let seconds = head.headers.get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Undelivered {
            cause: format!("it answered {}", head.status),
            retry_after: seconds.map(Duration::from_secs),
        })
    }
}

fn root_cause(error: &(dyn Error + 'static)) -> Undelivered {
    let root = std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error);
    Undelivered { cause: root.to_string(), retry_after: None }
}

impl From<io::Error> for Undelivered {
    fn from(cause: io::Error) -> Self {
        root_cause(&cause)
    }
}
