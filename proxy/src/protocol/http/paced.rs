//! A body that is read no faster than it is written, so that its transfer stays within its memory.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};

use crate::checkpoint::{Direction, Transfer};

/// A last piece this small is not worth counting, which spares a small message an allocation.
const MAX_UNCOUNTED: usize = 4096;

pub(super) struct Paced<B> {
    pub(super) body: B,
    transfer: Arc<Transfer>,
    direction: Direction,
}

impl<B> Paced<B> {
    pub(super) fn new(body: B, transfer: &Arc<Transfer>, direction: Direction) -> Self {
        Self { body, transfer: Arc::clone(transfer), direction }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for Paced<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.body.is_end_stream() {
            ready!(self.transfer.poll_room(self.direction, cx));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let count = |data: Bytes| match data.len() {
            ..=MAX_UNCOUNTED if self.body.is_end_stream() => data,
            _ => self.transfer.queue(self.direction, data),
        };
        Poll::Ready(frame.map(|frame| Ok(frame?.map_data(count))))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
