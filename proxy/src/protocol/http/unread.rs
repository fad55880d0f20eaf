//! A request's body, which is read away if it is dropped unfinished. Most clients look at the response only once
//! they have sent everything, and a close with bytes unread would destroy it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::request::Parts;
use http::{HeaderMap, Version};
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::checkpoint::Connection;

const MAX_DRAINING: Duration = Duration::from_secs(30);
const PIECE: usize = 128 << 10;

pub(super) struct Unread {
    /// `None` only during the drop.
    body: Option<Incoming>,
    /// `None` once there is nothing to read away.
    connection: Option<Arc<Connection>>,
    /// The client sends nothing until the body is first read.
    is_held_back: bool,
    /// What was examined, and comes first.
    read: Option<Box<Read>>,
}

struct Read {
    bytes: Bytes,
    trailers: Option<HeaderMap>,
    has_ended: bool,
}

impl Unread {
    pub(super) fn new(head: &Parts, body: Incoming, connection: &Arc<Connection>) -> Self {
        // A streaming call has no end to wait for, and HTTP/2 can tell its client to stop.
        let is_call = head.version == Version::HTTP_2 && body.size_hint().upper().is_none();
        let connection = (!body.is_end_stream() && !is_call).then(|| Arc::clone(connection));
        let is_held_back = connection.is_some() && head.headers.contains_key(EXPECT);
        Self { body: Some(body), connection, is_held_back, read: None }
    }

    pub(super) fn put_back(&mut self, bytes: Bytes, trailers: Option<HeaderMap>, has_ended: bool) {
        self.read = Some(Box::new(Read { bytes, trailers, has_ended }));
    }

    /// Reads the rest away, for a client that will look at no response before that.
    pub(super) async fn drain(&mut self) {
        while let Ok(Some(Ok(_))) = timeout(MAX_DRAINING, self.frame()).await {}
    }
}

impl Body for Unread {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.is_held_back = false;
        if let Some(Read { bytes, trailers, has_ended }) = self.read.as_deref_mut() {
            if !bytes.is_empty() {
                // An empty remainder would keep all of the memory reserved.
                let piece = if bytes.len() > PIECE { bytes.split_to(PIECE) } else { std::mem::take(bytes) };
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
            if *has_ended {
                return Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(trailers))));
            }
        }
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let frame = ready!(Pin::new(body).poll_frame(cx));
        if !matches!(frame, Some(Ok(_))) {
            self.connection = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        match self.read.as_deref() {
            Some(Read { bytes, trailers, .. }) if !bytes.is_empty() || trailers.is_some() => false,
            Some(Read { has_ended: true, .. }) => true,
            _ => self.body.as_ref().is_none_or(Body::is_end_stream),
        }
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.body.as_ref().map(Body::size_hint).unwrap_or_default();
        let Some(read) = &self.read else { return rest };
        let (length, mut all) = (read.bytes.len() as u64, SizeHint::new());
        all.set_lower(rest.lower() + length);
        rest.upper().into_iter().for_each(|upper| all.set_upper(upper + length));
        all
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        if let Some((mut body, connection)) = self.body.take().zip(self.connection.as_ref())
            && !body.is_end_stream()
            && !self.is_held_back
        {
            let drain = async move { while let Some(Ok(_)) = body.frame().await {} };
            connection.tasks.spawn(async { timeout(MAX_DRAINING, drain).await });
        }
    }
}
