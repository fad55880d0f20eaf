//! A response body with its secrets masked, decoded first if it is compressed.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use http::header::{CONTENT_ENCODING, CONTENT_RANGE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;

use super::decode::{Coding, Decoded};
use super::envelopes::Envelopes;
use super::{Offered, unscannable};
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Fault, Reservation, Transfer, root_cause};
use crate::protocol::http::head::{is_only_chunked, tokens};

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

/// The largest compressed file that is held whole, so as to be passed on as it was stored.
const MAX_STORED: usize = 16 << 20;
/// Bounds what such a file may inflate to, at 512 MiB.
const MAX_STORED_PIECES: usize = 16 * 1024;

/// These describe the compressed bytes, and would be false of the decoded ones.
const OF_THE_ENCODED_FORM: [&str; 7] = [
    "accept-ranges",
    "content-digest",
    "content-encoding",
    "content-length",
    "content-md5",
    "digest",
    "repr-digest",
];

pub(crate) struct Scrubbed {
    source: Either<Incoming, Either<Decoded, Full<Bytes>>>,
    scrubber: Arc<Scrubber>,
    stream: ScrubStream,
    envelopes: Option<Envelopes>,
    masked_trailers: u64,
    /// What follows the source's last data: the held tail, then the trailers. `None` until then.
    ending: Option<(Bytes, Option<HeaderMap>)>,
    _reserved: Option<Reservation>,
}

/// A stored file, whose memory stays reserved until the last of it has been written.
struct Held {
    bytes: Bytes,
    _reserved: Option<Reservation>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Scrubbed {
    /// Corrects `headers` to describe the body that the cell will get.
    pub(crate) async fn new(
        headers: &mut HeaderMap,
        body: Incoming,
        offered: Offered,
        scrubber: Arc<Scrubber>,
        transfer: &Transfer,
        checkpoint: &Checkpoint,
    ) -> Result<Self, Fault> {
        let from = |source, headers: &HeaderMap, _reserved| Self {
            envelopes: Envelopes::of(headers),
            source,
            stream: scrubber.stream(),
            scrubber: Arc::clone(&scrubber),
            masked_trailers: 0,
            ending: None,
            _reserved,
        };
        let origin = transfer.origin();
        let Some(coding) = coding(headers).map_err(|what| unscannable(origin, what))? else {
            return Ok(from(Either::Left(body), headers, None));
        };
        // If nobody asked for this coding, it is a file that was stored so, whose reader wants those very bytes.
        let size = body.size_hint().exact().and_then(|size| usize::try_from(size).ok());
        let held = size.filter(|&size| size <= MAX_STORED && !offered.includes(coding));
        let reserved = Some(Box::pin(checkpoint.reserve_memory(coding.memory() + held.unwrap_or(0))).await?);
        let decoded = match held {
            None => Decoded::new(coding, body),
            Some(size) => {
                let stored = read_whole(body, size)
                    .await
                    .map_err(|error| Fault::unreachable(origin, root_cause(&error)))?;
                if is_clean(&scrubber, coding, &stored).await {
                    let stored = Full::new(Bytes::from_owner(Held { bytes: stored, _reserved: reserved }));
                    return Ok(from(Either::Right(Either::Right(stored)), &HeaderMap::new(), None));
                }
                Decoded::new(coding, Full::new(stored))
            }
        };
        for name in OF_THE_ENCODED_FORM {
            headers.remove(name);
        }
        Ok(from(Either::Right(Either::Left(decoded)), headers, reserved))
    }

    pub(crate) fn masked(&self) -> u64 {
        self.stream.masked() + self.masked_trailers
    }

    fn scrub(&mut self, chunk: Bytes) -> Result<Bytes, BoxError> {
        let ends_a_message =
            self.envelopes.as_mut().map_or(Ok(false), |envelopes| envelopes.end_with(&chunk))?;
        Ok(if ends_a_message || self.source.is_end_stream() {
            self.stream.push_last(chunk)
        } else {
            self.stream.push(chunk)
        })
    }

    fn end(&mut self, mut trailers: Option<HeaderMap>) {
        self.masked_trailers =
            trailers.as_mut().map_or(0, |trailers| super::fields(&self.scrubber, trailers));
        self.ending = Some((self.stream.finish(), trailers));
    }
}

/// Unlike `collect`, it never holds the body twice.
async fn read_whole(mut body: Incoming, size: usize) -> hyper::Result<Bytes> {
    let mut whole = Vec::with_capacity(size);
    while let Some(frame) = body.frame().await {
        frame?.data_ref().into_iter().for_each(|data| whole.extend_from_slice(data));
    }
    Ok(whole.into())
}

/// Whether neither the bytes nor what they decode to hold a secret. In any doubt, no.
async fn is_clean(scrubber: &Arc<Scrubber>, coding: Coding, stored: &Bytes) -> bool {
    let (mut decoded, mut stream) = (Decoded::new(coding, Full::new(stored.clone())), scrubber.stream());
    for _ in 0..MAX_STORED_PIECES {
        match decoded.frame().await.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(piece))) => drop(stream.push(piece)),
            Some(_) => return false,
            None => {
                stream.finish();
                return stream.masked() == 0 && scrubber.mask(stored).is_none();
            }
        }
        tokio::task::consume_budget().await;
    }
    false
}

fn coding(headers: &HeaderMap) -> Result<Option<Coding>, &'static str> {
    let is_real = |coding: &&[u8]| !coding.eq_ignore_ascii_case(b"identity");
    if headers.contains_key(TRANSFER_ENCODING) && !is_only_chunked(headers) {
        return Err("a Transfer-Encoding other than `chunked`");
    }
    if tokens(headers, &GRPC_ENCODING).any(|coding| is_real(&coding)) {
        return Err("compressed gRPC messages");
    }
    // Some S3 servers repeat an upload's `aws-chunked` on its download, whose body has no such framing.
    let mut codings =
        tokens(headers, &CONTENT_ENCODING).filter(is_real).filter(|name| *name != b"aws-chunked");
    match (codings.next(), codings.next()) {
        (None, _) => Ok(None),
        (Some(_), Some(_)) => Err("more than one Content-Encoding"),
        (Some(_), None) if headers.contains_key(CONTENT_RANGE) => Err("a range of a compressed body"),
        (Some(name), None) => {
            Coding::named(name).map(Some).ok_or("a Content-Encoding other than gzip, deflate, br or zstd")
        }
    }
}

impl Body for Scrubbed {
    type Data = Bytes;
    type Error = BoxError;

    /// After an error the held tail is never released: it may be most of a secret.
    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            if let Some((tail, trailers)) = &mut self.ending {
                let frame = if tail.is_empty() {
                    trailers.take().map(Frame::trailers)
                } else {
                    Some(Frame::data(std::mem::take(tail)))
                };
                return Poll::Ready(frame.map(Ok));
            }
            match ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => {
                    let clean = self.scrub(chunk)?;
                    if self.source.is_end_stream() {
                        self.end(None);
                    }
                    if !clean.is_empty() {
                        return Poll::Ready(Some(Ok(Frame::data(clean))));
                    }
                }
                Some(Err(frame)) => self.end(frame.into_trailers().ok()),
                None => self.end(None),
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.ending, Some((tail, None)) if tail.is_empty())
    }
}
