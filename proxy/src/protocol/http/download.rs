//! A response's body on its way in: scrubbed if its host has a secret, counted, and never falsely complete.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame};
use http_body_util::Either;
use hyper::body::Incoming;

use super::origin::Lease;
use super::scrub::Scrubbed;
use crate::BoxError;
use crate::checkpoint::Transfer;

pub(super) struct Download {
    body: Either<Incoming, Scrubbed>,
    transfer: Arc<Transfer>,
    lease: Option<Lease>,
    state: State,
}

enum State {
    Streaming,
    Ended,
    /// The error waits one turn, since hyper discards what it has not yet flushed when it sees one.
    Failing(Option<BoxError>),
}

impl Download {
    pub(super) fn new(body: Either<Incoming, Scrubbed>, transfer: Arc<Transfer>, lease: Lease) -> Self {
        Self { body, transfer, lease: Some(lease), state: State::Streaming }
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.state {
            State::Streaming => {}
            State::Ended => return Poll::Ready(None),
            State::Failing(error) => {
                return Poll::Ready(Some(Err(error.take().unwrap_or("the body failed".into()))));
            }
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)) {
            Some(Ok(frame)) => {
                match frame.data_ref() {
                    Some(data) => drop(self.transfer.progress.bytes_in.fetch_add(data.len() as u64, Relaxed)),
                    None => self.state = State::Ended,
                }
                Poll::Ready(Some(Ok(frame)))
            }
            Some(Err(error)) => {
                tracing::debug!(%error, "a response broke off");
                // As text only: hyper would pass an HTTP/2 reset on with its code, and NO_ERROR reads as success.
                self.state = State::Failing(Some(error.to_string().into()));
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            None => {
                self.state = State::Ended;
                Poll::Ready(None)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match self.state {
            State::Streaming => self.body.is_end_stream(),
            State::Ended => true,
            State::Failing(_) => false,
        }
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        let progress = &self.transfer.progress;
        if let Either::Right(scrubbed) = &self.body {
            progress.scrubbed.fetch_add(scrubbed.masked(), Relaxed);
        }
        if self.is_end_stream() {
            progress.complete.store(true, Relaxed);
            if let Some(lease) = self.lease.take() {
                lease.give_back();
            }
        }
    }
}
