//! A request's body on its way out: counted, and held to its rule's limit.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::header::EXPECT;
use http::{Request, StatusCode};
use http_body::{Body, Frame, SizeHint};
use tokio::sync::Notify;

use super::head::size_of_fields;
use super::held::broke_off;
use super::unread::Unread;
use crate::BoxError;
use crate::checkpoint::{Refusal, Transfer};

/// As long as clients themselves wait for `100 Continue` from an origin that may never send it.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct Upload {
    body: Unread,
    transfer: Arc<Transfer>,
    /// What must happen before anything more is sent.
    go_ahead: Option<BoxFuture<'static, Result<(), Refusal>>>,
    /// It has been charged for, and waits for that.
    charged: Option<Frame<Bytes>>,
}

impl Upload {
    pub(super) fn new(body: Unread, transfer: &Arc<Transfer>) -> Self {
        Self { body, transfer: Arc::clone(transfer), go_ahead: None, charged: None }
    }

    /// hyper tells the client to continue when its body is first read, so that waits for the origin's word.
    pub(super) fn await_continue(request: &mut Request<Self>) {
        if !request.headers().contains_key(EXPECT) {
            return;
        }
        let continued = Arc::new(Notify::new());
        let signal = Arc::clone(&continued);
        hyper::ext::on_informational(request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                signal.notify_one();
            }
        });
        request.body_mut().go_ahead = Some(Box::pin(async move {
            tokio::time::timeout(CONTINUE_TIMEOUT, continued.notified()).await.or(Ok(()))
        }));
    }

    /// Keeps the blame off the origin, whose connection fails next.
    fn blame_client(&self, error: hyper::Error) -> BoxError {
        if self.transfer.progress.status.load(Relaxed) == 0 {
            self.transfer.fail(broke_off(&error));
        }
        error.into()
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        loop {
            if let Some(go_ahead) = &mut self.go_ahead {
                let allowed = ready!(go_ahead.as_mut().poll(cx));
                self.go_ahead = None;
                if allowed.is_err() {
                    self.charged = None;
                    return Poll::Ready(Some(Err("the upload limit was reached".into())));
                }
            }
            if let Some(frame) = self.charged.take() {
                self.transfer
                    .progress
                    .bytes_out
                    .fetch_add(frame.data_ref().map_or(0, Bytes::len) as u64, Relaxed);
                return Poll::Ready(Some(Ok(frame)));
            }
            let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
                return Poll::Ready(None);
            };
            let frame = frame.map_err(|error| self.blame_client(error))?;
            let size =
                || frame.data_ref().map_or(0, Bytes::len) + frame.trailers_ref().map_or(0, size_of_fields);
            self.go_ahead = self.transfer.charge(size);
            self.charged = Some(frame);
        }
    }

    fn is_end_stream(&self) -> bool {
        self.charged.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
