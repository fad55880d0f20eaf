//! A response body with its secrets masked, and a head that is true of what the cell gets.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cellgate_policy_lang::Reason;
use cellgate_vault_adapter::{ScrubStream, Scrubber};
use http::HeaderMap;
use http::header::{ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH};
use http::response::Parts;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either};
use hyper::body::Incoming;
use tokio::time::timeout;

use super::decode::{Coding, Source, decode};
use super::envelopes::Envelopes;
use super::labels::{self, Extent};
use super::stored::{self, CHECKING_MEMORY, Checked, Held, HoldsSecret, MAX_HOLD};
use super::{Offered, unscannable};
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Fault, Reservation, Transfer};

/// The most that is held of a compressed file of known size, and of any other file.
const MAX_HELD_COMPRESSED: usize = 16 << 20;
const MAX_HELD: usize = 1 << 20;

pub(crate) struct Scrubbed {
    source: Either<Incoming, Source>,
    scrubber: Arc<Scrubber>,
    stream: ScrubStream,
    envelopes: Option<Envelopes>,
    /// What is left of a known length. hyper asks for nothing after that.
    left: Option<u64>,
    /// In trailers, or where a compressed file broke off.
    found_elsewhere: u64,
    /// What follows the source's last data: the held tail, then the trailers. `None` until then.
    ending: Option<(Bytes, Option<HeaderMap>)>,
    _reserved: Option<Arc<Reservation>>,
}

/// Held bytes, whose memory stays reserved until the last of them has been written.
struct Reserved(Bytes, #[expect(dead_code, reason = "held for its drop")] Arc<Reservation>);

impl AsRef<[u8]> for Reserved {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Scrubbed {
    /// Corrects the head to describe the body that the cell will get.
    pub(crate) async fn new(
        Parts { status, headers, .. }: &mut Parts,
        body: Incoming,
        offered: Offered,
        scrubber: Arc<Scrubber>,
        transfer: &Transfer,
        checkpoint: &Checkpoint,
    ) -> Result<Self, Fault> {
        let codings = labels::codings(headers).map_err(|what| unscannable(transfer.origin(), what))?;
        let size = body.size_hint().exact().and_then(|size| usize::try_from(size).ok());
        let is_checked = stored::has_checksum(headers);
        if codings.is_empty() && !(is_checked && size.is_some_and(|size| size <= MAX_HELD)) {
            return Ok(Self::of(Either::Left(body), headers, scrubber, None));
        }
        let (extent, decoders) =
            (Extent::of(*status, headers), codings.iter().map(|coding| coding.memory()).sum::<usize>());
        // A file that was stored compressed is sent so whether that was asked for or not.
        let is_stored = is_checked
            || extent.is_some()
            || stored::strong_validator(headers).is_some()
            || (size.is_some() && !codings.iter().all(|&coding| offered.includes(coding)));
        if !is_stored {
            let reserved = Arc::new(Box::pin(checkpoint.reserve_memory(decoders)).await?);
            let source = decoded(headers, &codings, body.map_err(BoxError::from).boxed_unsync());
            return Ok(Self::of(Either::Right(source), headers, scrubber, Some(reserved)));
        }
        let is_holdable =
            |size| size <= MAX_HELD_COMPRESSED && (codings.is_empty() || extent != Some(Extent::Later));
        let limit = size.map_or(MAX_HELD, |size| if is_holdable(size) { size } else { 0 });
        let checking = if codings.is_empty() { 0 } else { decoders + CHECKING_MEMORY };
        let reserved = Arc::new(Box::pin(checkpoint.reserve_memory(limit + checking)).await?);
        let mut held = Box::pin(Held::read(body, limit)).await;
        held.start = Bytes::from_owner(Reserved(held.start, Arc::clone(&reserved)));
        let source = Box::pin(as_stored(headers, held, &codings, extent, &scrubber)).await.map_err(|HoldsSecret| {
            transfer.progress.scrubbed.fetch_add(1, Relaxed);
            let why = format!(
                "{} answered with a range of a compressed file that holds its secret, so the answer was withheld. \
                 Ask for the whole file.",
                transfer.origin()
            );
            Fault::new(Reason::UpstreamUnreachable, why)
        })?;
        Ok(Self::of(Either::Right(source), headers, scrubber, Some(reserved)))
    }

    fn of(
        source: Either<Incoming, Source>,
        headers: &HeaderMap,
        scrubber: Arc<Scrubber>,
        _reserved: Option<Arc<Reservation>>,
    ) -> Self {
        let is_boxed = matches!(source, Either::Right(_));
        let length = headers.get(CONTENT_LENGTH).filter(|_| is_boxed);
        Self {
            envelopes: Envelopes::of(headers)
                .filter(|_| !is_boxed || !headers.contains_key(CONTENT_ENCODING)),
            source,
            stream: scrubber.stream(),
            scrubber,
            left: length.and_then(|length| length.to_str().ok()?.parse().ok()),
            found_elsewhere: 0,
            ending: None,
            _reserved,
        }
    }

    /// Whether all of a known length has been given. Trailers may follow.
    pub(crate) fn is_all_given(&self) -> bool {
        self.left == Some(0)
    }

    pub(crate) fn masked(&self) -> u64 {
        self.stream.masked() + self.found_elsewhere
    }

    fn scrub(&mut self, chunk: Bytes) -> Result<Bytes, BoxError> {
        let ends_a_message =
            self.envelopes.as_mut().map_or(Ok(false), |envelopes| envelopes.end_with(&chunk))?;
        self.left = self.left.map(|left| left.saturating_sub(chunk.len() as u64));
        Ok(if ends_a_message || self.left == Some(0) || self.source.is_end_stream() {
            self.stream.push_last(chunk)
        } else {
            self.stream.push(chunk)
        })
    }

    fn end(&mut self, mut trailers: Option<HeaderMap>) {
        self.found_elsewhere =
            trailers.as_mut().map_or(0, |trailers| super::fields(&self.scrubber, trailers));
        self.ending = Some((self.stream.finish(), trailers));
    }
}

/// The very bytes that were stored, unless they prove to hold a secret while the head can still change.
async fn as_stored(
    headers: &mut HeaderMap,
    held: Held,
    codings: &[Coding],
    extent: Option<Extent>,
    scrubber: &Arc<Scrubber>,
) -> Result<Source, HoldsSecret> {
    let codings = if labels::can_be_decoded(codings, extent, &held.start) { codings } else { &[] };
    let is_echoed = scrubber.mask(&held.start).is_some();
    if is_echoed {
        stored::disown(headers);
    }
    if codings.is_empty() {
        return Ok(held.into_source());
    }
    let mut trial =
        Checked::new(codings, Held { start: held.start.clone(), rest: None }.into_source(), scrubber, true);
    let trial = timeout(MAX_HOLD, async move {
        while trial.frame().await.transpose()?.is_some() {}
        Ok::<_, BoxError>(())
    });
    match trial.await {
        Ok(Ok(())) if held.rest.is_none() && !is_echoed => Ok(held.into_source()),
        Ok(Err(error)) if error.is::<HoldsSecret>() => match extent {
            Some(_) => Err(HoldsSecret),
            None => Ok(decoded(headers, codings, held.into_source())),
        },
        _ => Ok(Checked::new(codings, held.into_source(), scrubber, extent.is_some()).boxed_unsync()),
    }
}

fn decoded(headers: &mut HeaderMap, codings: &[Coding], source: Source) -> Source {
    for name in [ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_LENGTH] {
        headers.remove(name);
    }
    stored::disown(headers);
    decode(codings, source)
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
            let frame = ready!(Pin::new(&mut self.source).poll_frame(cx)).transpose();
            let frame = frame.inspect_err(|error| self.found_elsewhere = error.is::<HoldsSecret>().into())?;
            match frame.map(Frame::into_data) {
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
