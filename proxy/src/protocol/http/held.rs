//! The part of a request's body that is read before any of it leaves. The origin later gets the same bytes.

use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Flaw, Reason};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tokio::time::timeout;

use super::buffer::{Buffer, max_examined};
use super::head::tokens;
use super::scrub::{Coding, decode};
use super::unread::Unread;
use crate::checkpoint::{Checkpoint, Fault, MAX_READ, root_cause};
use crate::read::git::{Commands, Push};

/// How long a client may pause in a body that is being held.
pub(super) const MAX_PAUSE: Duration = Duration::from_mins(1);

#[derive(Default)]
pub(super) struct Held {
    start: Buffer,
    /// Takes the place of `start` when the body has ended.
    whole: Option<Bytes>,
    trailers: Option<HeaderMap>,
    /// With its compression undone.
    pub(super) decoded: Option<Result<Bytes, Flaw>>,
    /// With the length of its commands.
    pub(super) push: Option<Result<(Push, usize), Flaw>>,
}

impl Held {
    /// As the client sent them.
    pub(super) fn bytes(&self) -> &[u8] {
        self.whole.as_deref().unwrap_or(&self.start.bytes)
    }

    pub(super) fn is_whole(&self) -> bool {
        self.whole.is_some()
    }

    /// Reads the whole body, unless it is too large or pauses for too long.
    pub(super) async fn read_whole(
        &mut self,
        body: &mut Unread,
        headers: &HeaderMap,
        pause: Duration,
        checkpoint: &Checkpoint,
    ) -> Result<Result<Bytes, Flaw>, Fault> {
        if let Some(decoded) = &self.decoded {
            return Ok(decoded.clone());
        }
        let most = max_examined(checkpoint);
        let left = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let size = self.bytes().len().saturating_add(left);
        // Of one that is known to be too large, an owner who is asked still sees the start.
        let enough = if size > most { MAX_READ } else { most };
        if !self.is_whole() {
            self.start.reserve(size.min(enough), checkpoint).await?;
        }
        while !self.is_whole() && self.bytes().len() <= enough {
            if !self.read_more(body, pause, checkpoint).await? {
                return Ok(Err(Flaw::too_large(format!(
                    "The body paused for {} s before its end",
                    pause.as_secs()
                ))));
            }
        }
        let decoded = match self.whole.clone().filter(|whole| whole.len() <= most) {
            Some(whole) => decoded(whole, headers, checkpoint).await?,
            None => Err(too_large(most)),
        };
        Ok(self.decoded.insert(decoded).clone())
    }

    /// Reads the commands of a git push, and as little of the pack as comes with them.
    pub(super) async fn read_push(
        &mut self,
        body: &mut Unread,
        headers: &HeaderMap,
        checkpoint: &Checkpoint,
    ) -> Result<(), Fault> {
        let mut commands = Commands::default();
        let unfinished = || Flaw::ambiguous("The push ends amid its list of refs");
        while self.push.is_none() {
            let read = if headers.contains_key(CONTENT_ENCODING) {
                let whole = self.read_whole(body, headers, MAX_PAUSE, checkpoint).await?;
                Some(whole.and_then(|whole| commands.read(&whole)?.ok_or_else(unfinished)))
            } else {
                commands.read(self.bytes()).transpose()
            };
            self.push = read.map(|read| read.map(|push| (push, commands.length)));
            if self.push.is_none()
                && (self.is_whole() || !self.read_more(body, MAX_PAUSE, checkpoint).await?)
            {
                self.push = Some(Err(unfinished()));
            }
        }
        Ok(())
    }

    /// False if nothing came within `pause`.
    async fn read_more(
        &mut self,
        body: &mut Unread,
        pause: Duration,
        checkpoint: &Checkpoint,
    ) -> Result<bool, Fault> {
        let Ok(frame) = timeout(pause, body.frame()).await else { return Ok(false) };
        let frame = frame.transpose().map_err(|error| broke_off(&error))?;
        let has_ended = match frame.map(http_body::Frame::into_data) {
            Some(Ok(chunk)) => self.start.push(&chunk, checkpoint).await.map(|()| body.is_end_stream())?,
            last => {
                self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                true
            }
        };
        self.whole = has_ended.then(|| self.start.freeze());
        Ok(true)
    }

    pub(super) fn put_back(mut self, body: &mut Unread) {
        let has_ended = self.is_whole();
        body.put_back(self.whole.unwrap_or_else(|| self.start.freeze()), self.trailers, has_ended);
    }
}

async fn decoded(
    whole: Bytes,
    headers: &HeaderMap,
    checkpoint: &Checkpoint,
) -> Result<Result<Bytes, Flaw>, Fault> {
    let coding = match codings(headers).map(Coding::named).collect::<Vec<_>>().as_slice() {
        [] => return Ok(Ok(whole)),
        [Some(coding)] => *coding,
        _ => {
            return Ok(Err(Flaw::ambiguous(
                "The body's Content-Encoding is not one of gzip, deflate, br and zstd",
            )));
        }
    };
    let (most, _decoder) = (max_examined(checkpoint), checkpoint.reserve_memory(coding.memory()).await?);
    let mut pieces = decode(&[coding], Full::new(whole).map_err(|never| match never {}).boxed_unsync());
    let mut plain = Buffer::default();
    while let Some(frame) = pieces.frame().await {
        let Ok(Ok(piece)) = frame.map(http_body::Frame::into_data) else {
            return Ok(Err(Flaw::ambiguous("The body is not compressed as its Content-Encoding says")));
        };
        if plain.bytes.len() + piece.len() > most {
            return Ok(Err(too_large(most)));
        }
        plain.push(&piece, checkpoint).await?;
        tokio::task::coop::consume_budget().await;
    }
    Ok(Ok(plain.freeze()))
}

/// `aws-chunked` only frames an upload to S3, whose SDKs send it by default.
pub(super) fn is_compressed(headers: &HeaderMap) -> bool {
    codings(headers).any(|name| !name.eq_ignore_ascii_case(b"aws-chunked"))
}

fn codings(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    tokens(headers, &CONTENT_ENCODING).filter(|name| !name.eq_ignore_ascii_case(b"identity"))
}

pub(super) fn too_large(most: usize) -> Flaw {
    Flaw::too_large(format!(
        "The body is larger than {} MiB, which is the most that this cell can examine",
        most >> 20
    ))
}

pub(super) fn broke_off(error: &hyper::Error) -> Fault {
    Fault::new(
        Reason::AmbiguousRequest,
        format!("The request's body broke off before its end: {}.", root_cause(error)),
    )
}
