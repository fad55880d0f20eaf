//! A request body that can start again, for when the origin cannot have acted on it.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use cellgate_vault_adapter::Outgoing;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use crate::BoxError;
use crate::checkpoint::{Checkpoint, Reservation};
use crate::protocol::http::upload::Upload;

/// Past this, the origin has been reading for too long to decline.
const MAX_KEPT: usize = 512 * 1024;

pub(crate) struct Rewindable {
    /// `None` for an empty body.
    tape: Option<Arc<Mutex<Tape>>>,
    attempt: u32,
    position: usize,
    size: SizeHint,
}

struct Tape {
    /// `None` once the origin has no more use for it.
    source: Option<Outgoing<Upload>>,
    /// Every chunk read so far, or `None` once they are no longer all kept.
    kept: Option<Vec<Bytes>>,
    room: usize,
    reserved: Option<Reservation>,
    /// Only the latest attempt may read.
    attempt: u32,
}

/// Makes the body again from its start, if it still can.
pub(super) struct Bookmark(Rewindable);

/// A body that may still be on its way when the response has ended.
pub(crate) struct Uploading(Weak<Mutex<Tape>>);

impl Uploading {
    /// An origin that has refused a request may stop reading it and yet stay open, which would leave a client that
    /// reads only after it has written waiting for ever.
    pub(crate) fn abandon(&self) {
        if let Some(tape) = self.0.upgrade() {
            tape.lock().source.take_if(|source| !source.is_end_stream());
        }
    }
}

impl Rewindable {
    pub(super) fn new(source: Outgoing<Upload>) -> Self {
        let size = source.size_hint();
        let tape = (!source.is_end_stream()).then(|| {
            Arc::new(Mutex::new(Tape {
                source: Some(source),
                kept: Some(Vec::new()),
                room: 0,
                reserved: None,
                attempt: 0,
            }))
        });
        Self { tape, attempt: 0, position: 0, size }
    }

    pub(super) fn uploading(&self) -> Option<Uploading> {
        self.tape.as_ref().map(Arc::downgrade).map(Uploading)
    }

    /// Nothing is kept until this is called, nor if the cell has no memory to spare.
    pub(super) fn bookmark(&self, checkpoint: &Checkpoint) -> Bookmark {
        if let Some(tape) = self.tape.as_ref().filter(|_| self.attempt == 0) {
            let wanted = self
                .size
                .upper()
                .and_then(|size| size.try_into().ok())
                .map_or(MAX_KEPT, |size| MAX_KEPT.min(size));
            let tape = &mut *tape.lock();
            tape.reserved = checkpoint.spare_memory(wanted);
            tape.room = if tape.reserved.is_some() { wanted } else { 0 };
        }
        Bookmark(Self { tape: self.tape.clone(), attempt: self.attempt + 1, position: 0, size: self.size })
    }
}

impl Bookmark {
    pub(super) fn rewind(self) -> Option<Rewindable> {
        if let Some(tape) = &self.0.tape {
            let mut tape = tape.lock();
            tape.kept.as_ref()?;
            tape.attempt = self.0.attempt;
        }
        Some(self.0)
    }
}

impl Body for Rewindable {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { tape: Some(tape), attempt, position, .. } = self.get_mut() else {
            return Poll::Ready(None);
        };
        let tape = &mut *tape.lock();
        if tape.attempt != *attempt {
            return Poll::Ready(Some(Err("the request was sent again on another connection".into())));
        }
        if let Some(chunk) = tape.kept.as_ref().and_then(|kept| kept.get(*position)) {
            *position += 1;
            return Poll::Ready(Some(Ok(Frame::data(chunk.clone()))));
        }
        let Some(source) = &mut tape.source else {
            return Poll::Ready(Some(Err("the origin has refused the request".into())));
        };
        if source.is_end_stream() {
            return Poll::Ready(None);
        }
        let Some(frame) = ready!(Pin::new(source).poll_frame(cx)) else { return Poll::Ready(None) };
        match (frame.as_ref().ok().and_then(Frame::data_ref), &mut tape.kept) {
            (Some(chunk), Some(kept)) if !chunk.is_empty() && chunk.len() <= tape.room => {
                tape.room -= chunk.len();
                kept.push(chunk.clone());
                *position += 1;
            }
            (Some(chunk), _) if chunk.is_empty() => {}
            _ => (tape.kept, tape.reserved) = (None, None),
        }
        Poll::Ready(Some(frame))
    }

    fn is_end_stream(&self) -> bool {
        let Some(tape) = self.tape.as_ref().map(|tape| tape.lock()) else { return true };
        let has_caught_up = tape.kept.as_ref().is_none_or(|kept| self.position == kept.len());
        tape.attempt == self.attempt && has_caught_up && tape.source.as_ref().is_some_and(Body::is_end_stream)
    }

    /// The whole body's size, which is all that hyper asks for, once, before the first frame.
    fn size_hint(&self) -> SizeHint {
        self.size
    }
}
