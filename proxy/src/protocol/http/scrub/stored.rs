//! A body that its reader may check or join with others, and so should get byte for byte.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use futures_util::{StreamExt, future, stream};
use http::header::ETAG;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use hyper::body::Incoming;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::decode::{Coding, Source, decode};
use crate::BoxError;

/// How long a response's head may wait, in case the body shows that it must change.
pub(super) const MAX_HOLD: Duration = Duration::from_secs(2);
/// Encoded bytes are released once this many more have been decoded: two of zstd's blocks.
const LAG: usize = 256 * 1024;
/// The lag, and the chunks at each end of it.
pub(super) const CHECKING_MEMORY: usize = 1 << 20;

const CHECKSUMS: [&str; 10] = [
    "content-digest",
    "content-md5",
    "digest",
    "docker-content-digest",
    "repr-digest",
    "x-amz-checksum-",
    "x-amz-crc32",
    "x-checksum-",
    "x-goog-hash",
    "x-ms-content-crc64",
];

fn is_checksum(name: &HeaderName) -> bool {
    CHECKSUMS.iter().any(|start| name.as_str().starts_with(start))
}

pub(super) fn has_checksum(headers: &HeaderMap) -> bool {
    headers.keys().any(is_checksum)
}

pub(super) fn strong_validator(headers: &HeaderMap) -> Option<&HeaderValue> {
    headers.get(ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"))
}

/// Takes back what the head says of the exact bytes, since the cell will get others.
pub(super) fn disown(headers: &mut HeaderMap) {
    for name in headers.keys().filter(|name| is_checksum(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
    let weak =
        strong_validator(headers).map(|tag| HeaderValue::from_bytes(&[b"W/", tag.as_bytes()].concat()));
    if let Some(Ok(weak)) = weak {
        headers.insert(ETAG, weak);
    }
}

/// As much of a body as came within its limits.
pub(super) struct Held {
    pub(super) start: Bytes,
    /// `None` if that is all of it.
    pub(super) rest: Option<Source>,
}

impl Held {
    pub(super) async fn read(mut body: Incoming, limit: usize) -> Self {
        let (mut start, deadline) = (Vec::with_capacity(limit), Instant::now() + MAX_HOLD);
        let next = loop {
            match timeout_at(deadline, body.frame()).await {
                Ok(None) => return Self { start: start.into(), rest: None },
                Ok(Some(frame)) => match frame.as_ref().ok().and_then(Frame::data_ref) {
                    // The first piece shows what the file is, so it is always taken.
                    Some(data) if start.is_empty() || start.len() + data.len() <= limit => {
                        start.extend_from_slice(data);
                    }
                    _ => break Some(frame),
                },
                Err(_) => break None,
            }
        };
        let rest = stream::iter(next).chain(BodyStream::new(body)).map(|frame| frame.map_err(BoxError::from));
        Self { start: start.into(), rest: Some(StreamBody::new(rest).boxed_unsync()) }
    }

    pub(super) fn into_source(self) -> Source {
        let start = stream::once(future::ok(Frame::data(self.start)));
        StreamBody::new(start.chain(stream::iter(self.rest).flat_map(BodyStream::new))).boxed_unsync()
    }
}

/// A compressed body as it was sent. It breaks off ahead of any bytes that would decode to a secret.
pub(super) struct Checked {
    /// What the decoder has been given.
    given: Arc<Mutex<Given>>,
    /// `None` once all of it has proved clean.
    decoded: Option<Source>,
    stream: ScrubStream,
    /// It is the first range of a file, so the decoder will find it cut short.
    is_start: bool,
    trailers: Option<Frame<Bytes>>,
}

#[derive(Default)]
struct Given {
    chunks: VecDeque<Bytes>,
    length: usize,
    has_ended: bool,
}

/// Notes what is read from a source.
struct Tapped(Source, Arc<Mutex<Given>>);

impl Checked {
    pub(super) fn new(codings: &[Coding], source: Source, scrubber: &Arc<Scrubber>, is_start: bool) -> Self {
        let given = Arc::default();
        let decoded = decode(codings, Tapped(source, Arc::clone(&given)).boxed_unsync());
        Self { given, decoded: Some(decoded), stream: scrubber.stream(), is_start, trailers: None }
    }

    fn poll_decode(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        // A small file may inflate a thousandfold.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let Some(decoded) = &mut self.decoded else { return Poll::Ready(Ok(())) };
        let frame = ready!(Pin::new(decoded).poll_frame(cx));
        turn.made_progress();
        match frame.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(piece))) => drop(self.stream.push(piece)),
            Some(Ok(Err(trailers))) => self.trailers = Some(trailers),
            Some(Err(error)) if !(self.is_start && self.given.lock().has_ended) => {
                return Poll::Ready(Err(error));
            }
            Some(Err(_)) | None => {
                self.stream.finish();
                self.decoded = None;
            }
        }
        Poll::Ready(if self.stream.masked() == 0 { Ok(()) } else { Err(HoldsSecret.into()) })
    }

    fn release(&mut self) -> Option<Bytes> {
        let given = &mut *self.given.lock();
        // The last chunk is still being decoded.
        let ends = given.chunks.front()?.len() + given.chunks.back()?.len();
        if self.decoded.is_some() && given.length < ends + LAG {
            return None;
        }
        given.chunks.pop_front().inspect(|chunk| given.length -= chunk.len())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("a compressed file holds a secret")]
pub(super) struct HoldsSecret;

impl Body for Checked {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            if self.stream.masked() > 0 {
                return Poll::Ready(Some(Err(HoldsSecret.into())));
            }
            if let Some(chunk) = self.release() {
                return Poll::Ready(Some(Ok(Frame::data(chunk))));
            }
            if self.decoded.is_none() {
                return Poll::Ready(self.trailers.take().map(Ok));
            }
            match self.poll_decode(cx)? {
                Poll::Ready(()) => {}
                Poll::Pending => {
                    return self
                        .release()
                        .map_or(Poll::Pending, |chunk| Poll::Ready(Some(Ok(Frame::data(chunk)))));
                }
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.decoded.is_none() && self.trailers.is_none() && self.given.lock().chunks.is_empty()
    }
}

impl Body for Tapped {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        let given = &mut *self.1.lock();
        match &frame {
            Some(Ok(frame)) => {
                given.length += frame.data_ref().map_or(0, Bytes::len);
                given.chunks.extend(frame.data_ref().filter(|data| !data.is_empty()).cloned());
            }
            Some(Err(_)) => {}
            None => given.has_ended = true,
        }
        Poll::Ready(frame)
    }
}
