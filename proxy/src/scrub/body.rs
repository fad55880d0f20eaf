//! A response body with its secrets masked, decoded first if it is compressed.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cellgate_policy_lang::Origin;
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use http::header::{CONTENT_ENCODING, CONTENT_RANGE, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName};
use http_body::{Body, Frame};
use http_body_util::Either;
use hyper::body::Incoming;

use super::decode::{Coding, Decoded};
use super::unscannable;
use crate::BoxError;
use crate::fault::Fault;
use crate::http::{is_only_chunked, tokens};

const GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");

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
    source: Either<Incoming, Decoded>,
    scrubber: Arc<Scrubber>,
    stream: ScrubStream,
    masked_trailers: u64,
    /// What follows the source's last data: the held tail, then the trailers. `None` until then.
    ending: Option<(Bytes, Option<HeaderMap>)>,
}

impl Scrubbed {
    /// Corrects `headers` to describe the body that the cell will get.
    pub(crate) fn new(
        headers: &mut HeaderMap,
        body: Incoming,
        scrubber: Arc<Scrubber>,
        origin: &Origin,
    ) -> Result<Self, Fault> {
        let source = match coding(headers).map_err(|what| unscannable(origin, what))? {
            None => Either::Left(body),
            Some(coding) => {
                for name in OF_THE_ENCODED_FORM {
                    headers.remove(name);
                }
                Either::Right(Decoded::new(coding, body))
            }
        };
        Ok(Self { source, stream: scrubber.stream(), scrubber, masked_trailers: 0, ending: None })
    }

    pub(crate) fn masked(&self) -> u64 {
        self.stream.masked() + self.masked_trailers
    }

    fn end(&mut self, mut trailers: Option<HeaderMap>) {
        self.masked_trailers =
            trailers.as_mut().map_or(0, |trailers| super::fields(&self.scrubber, trailers));
        self.ending = Some((self.stream.finish(), trailers));
    }
}

fn coding(headers: &HeaderMap) -> Result<Option<Coding>, &'static str> {
    let is_real = |coding: &&[u8]| !coding.eq_ignore_ascii_case(b"identity");
    if headers.contains_key(TRANSFER_ENCODING) && !is_only_chunked(headers) {
        return Err("a Transfer-Encoding other than `chunked`");
    }
    if tokens(headers, &GRPC_ENCODING).any(|coding| is_real(&coding)) {
        return Err("compressed gRPC messages");
    }
    let mut codings = tokens(headers, &CONTENT_ENCODING).filter(is_real);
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
                    let clean = self.stream.push(chunk);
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
