//! A request's body on its way out: counted, and held to its rule's budget.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::Reason;
use http::header::EXPECT;
use http::{Request, StatusCode};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::Notify;

use crate::BoxError;
use crate::budget::{Budget, size_of_fields};
use crate::fault::{Fault, root_cause};
use crate::journal::Clearance;

/// As long as clients themselves wait for `100 Continue` from an origin that may never send it.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct Upload {
    body: Incoming,
    clearance: Arc<Clearance>,
    budget: Budget,
    go_ahead: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
}

impl Upload {
    pub(super) fn new(body: Incoming, clearance: &Arc<Clearance>, budget: &Budget) -> Self {
        Self { body, clearance: Arc::clone(clearance), budget: budget.clone(), go_ahead: None }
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
            tokio::time::timeout(CONTINUE_TIMEOUT, continued.notified()).await.unwrap_or_default();
        }));
    }

    fn count(&self, frame: Frame<Bytes>) -> Result<Frame<Bytes>, BoxError> {
        let length = frame.data_ref().map_or(0, Bytes::len);
        if let Err(fault) = self.budget.spend(|| length + frame.trailers_ref().map_or(0, size_of_fields), 0) {
            self.clearance.fail(fault);
            return Err("the upload limit was reached".into());
        }
        self.clearance.outcome.bytes_out.fetch_add(length as u64, Relaxed);
        Ok(frame)
    }

    /// Keeps the blame off the origin, whose connection fails next.
    fn blame_client(&self, error: hyper::Error) -> BoxError {
        if self.clearance.outcome.status.load(Relaxed) == 0 {
            let why = format!("The request's body broke off before its end: {}.", root_cause(&error));
            self.clearance.fail(Fault::new(Reason::AmbiguousRequest, why));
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
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.as_mut().poll(cx));
            self.go_ahead = None;
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        Poll::Ready(frame.map(|frame| self.count(frame.map_err(|error| self.blame_client(error))?)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
