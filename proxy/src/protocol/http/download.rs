//! A response's body on its way in: scrubbed if its host has a secret, counted, and never falsely complete.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::Either;
use hyper::body::Incoming;
use tokio::time::{Sleep, sleep};

use super::ending::Ending;
use super::origin::{Lease, Uploading};
use super::scrub::Scrubbed;
use super::tokens::Counter;
use crate::BoxError;
use crate::checkpoint::{Direction, Transfer};

/// The head is not counted as the body is, so it gets a moment to be written.
const FLUSH: Duration = Duration::from_millis(10);

pub(super) struct Download {
    body: Either<Incoming, Scrubbed>,
    transfer: Arc<Transfer>,
    lease: Option<Lease>,
    framing: Framing,
    /// The request's body, if this response refuses it.
    pub(super) refused: Option<Uploading>,
    /// Present while a model's answer has not been settled.
    pub(super) counter: Option<Box<Counter>>,
    state: State,
}

/// How the client knows where the body ends.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Framing {
    Marked,
    /// By the close, since it speaks HTTP/1.0.
    Close,
    /// By the close, since that is all that the origin gives.
    AsTheOrigin,
}

enum State {
    Streaming,
    Ended,
    /// hyper discards what it has not yet written when it sees an error, so that waits.
    Closing {
        ending: Ending,
        is_whole: bool,
        flushed: Option<Pin<Box<Sleep>>>,
    },
}

impl Download {
    pub(super) fn new(
        body: Either<Incoming, Scrubbed>,
        transfer: Arc<Transfer>,
        lease: Lease,
        framing: Framing,
    ) -> Self {
        Self {
            body,
            transfer,
            lease: Some(lease),
            framing,
            refused: None,
            counter: None,
            state: State::Streaming,
        }
    }

    /// For a body that was read ahead of its head, which has yet to have its moment.
    pub(super) fn await_head_again(&mut self) {
        if let State::Closing { flushed, .. } = &mut self.state {
            *flushed = None;
        }
    }

    fn is_whole(&self) -> bool {
        self.is_end_stream()
            || matches!(self.state, State::Closing { is_whole: true, .. })
            || matches!(&self.body, Either::Right(scrubbed) if scrubbed.is_all_given())
    }

    /// Before the cell has the last byte, so that its next request finds the tokens that this one did not use.
    fn settle_if_ended(&mut self) {
        if self.counter.as_ref().is_some_and(|counter| counter.has_ended() || self.is_whole())
            && let Some(counter) = self.counter.take()
        {
            counter.settle(&self.transfer, true);
        }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { state, transfer, .. } = &mut *self;
        match state {
            State::Streaming => {}
            State::Ended => return Poll::Ready(None),
            State::Closing { ending, flushed, .. } => {
                ready!(transfer.poll_written(Direction::ToCell, cx));
                ready!(Pin::new(flushed.get_or_insert_with(|| Box::pin(sleep(FLUSH)))).poll(cx));
                return Poll::Ready(Some(Err((*ending).into())));
            }
        }
        self.state = match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Ok(frame)) => {
                match frame.data_ref() {
                    Some(data) => {
                        self.transfer.progress.bytes_in.fetch_add(data.len() as u64, Relaxed);
                        self.counter.iter_mut().for_each(|counter| counter.push(data));
                    }
                    None => self.state = State::Ended,
                }
                self.settle_if_ended();
                return Poll::Ready(Some(Ok(frame)));
            }
            Some(Err(error)) => {
                tracing::debug!(%error, "a response broke off");
                let ending = if self.framing == Framing::Marked { Ending::Close } else { Ending::Reset };
                State::Closing { ending, is_whole: false, flushed: None }
            }
            None if self.framing == Framing::AsTheOrigin
                && self.lease.as_ref().is_some_and(Lease::ended_bare) =>
            {
                State::Closing { ending: Ending::Close, is_whole: true, flushed: None }
            }
            None => State::Ended,
        };
        self.settle_if_ended();
        self.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        match self.state {
            State::Streaming => self.body.is_end_stream(),
            State::Ended => true,
            State::Closing { .. } => false,
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let (progress, is_whole) = (&self.transfer.progress, self.is_whole());
        if let Either::Right(scrubbed) = &self.body {
            progress.scrubbed.fetch_add(scrubbed.masked(), Relaxed);
        }
        self.counter.take().into_iter().for_each(|counter| counter.settle(&self.transfer, is_whole));
        if is_whole {
            progress.complete.store(true, Relaxed);
            if let Some(lease) = self.lease.take() {
                lease.give_back();
            }
        }
        self.refused.iter().for_each(Uploading::abandon);
    }
}
