//! Runs hyper on one connection from the cell, until it ends or its proxy is retired.

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use cellgate_policy_lang::Reason;
use http::header::CONNECTION;
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use super::ending::{Ending, FromCell};
use super::idle::{IDLE_AFTER, IdleTimer, Parkable};
use super::{MAX_HEAD, Session, executor};
use crate::checkpoint::{Checkpoint, Fault, Kind, causes};
use crate::net::{Duplex, Throttled};

const IDLE_WHEN_RETIRED: Duration = Duration::from_secs(10);
/// For each HTTP/1 request.
const MAX_HEADERS: usize = 128;
const MAX_STREAMS: u32 = 256;
/// Requests that a client may open and cancel in one burst, before its connection is taken for a flood.
const MAX_CANCELLED: usize = 1024;

impl Session {
    pub(super) async fn serve(self: Arc<Self>, stream: impl FromCell, keeps_alive: bool) {
        let connection = Arc::clone(&self.connection);
        let stream = Throttled::new(stream, move || connection.is_narrow.load(Relaxed));
        let ended = match self.window {
            Some(window) => Box::pin(self.serve_http2(stream, window)).await,
            None => self.serve_http1(stream, keeps_alive).await,
        };
        match ended {
            Err(error) if error.is_parse() => self.record_unparsed(&error),
            Err(error) => tracing::debug!(%error, "an HTTP connection from the cell ended"),
            Ok(()) => {}
        }
    }

    async fn serve_http2(self: &Arc<Self>, stream: impl Duplex + 'static, window: u32) -> hyper::Result<()> {
        let (executor, streams) = executor::in_this_task();
        let mut server = http2::Builder::new(executor);
        server
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_CANCELLED)
            .max_header_list_size(MAX_HEAD)
            .initial_stream_window_size(window)
            // Each stream's window is reserved, so one that is stalled need not stall the others.
            .initial_connection_window_size(window * MAX_STREAMS);
        let service = service_fn(|request| Arc::clone(self).exchange(request));
        let served = async {
            let (mut served, mut is_closing) =
                (pin!(server.serve_connection(TokioIo::new(stream), service)), false);
            loop {
                tokio::select! {
                    biased;
                    () = self.hang_up.notified() => return Ok(()),
                    ended = &mut served => return ended,
                    // GOAWAY tells the client which requests were taken, so none is lost.
                    () = self.http.checkpoint.retired.cancelled(), if !is_closing => {
                        served.as_mut().graceful_shutdown();
                        is_closing = true;
                    }
                }
            }
        };
        streams.run_beside(served).await
    }

    async fn serve_http1(
        self: &Arc<Self>,
        stream: Throttled<impl FromCell, impl Fn() -> bool + Send + Unpin + 'static>,
        keeps_alive: bool,
    ) -> hyper::Result<()> {
        let timer = IdleTimer::default();
        let mut stream = Parkable::new(stream, &timer);
        loop {
            let service = service_fn(|request| Arc::clone(self).exchange(request));
            let mut served = Box::new(
                self.http1(&timer, keeps_alive)
                    .serve_connection(TokioIo::new(stream), service)
                    .with_upgrades(),
            );
            let ended = tokio::select! {
                biased;
                ended = &mut *served => ended,
                () = self.left_idle() => {
                    std::pin::Pin::new(&mut *served).graceful_shutdown();
                    (&mut *served).await
                }
            };
            let Err(error) = ended else { return Ok(()) };
            let Some((io, unparsed)) = unbox(served).into_parts().map(|it| (it.io, it.read_buf)) else {
                return Err(error);
            };
            stream = io.into_inner();
            let ending = causes(&error).find_map(|it| it.downcast_ref::<Ending>()).copied();
            if let Some(ending) = ending {
                if let Err(error) = Box::pin(ending.apply(stream.stream.into_inner())).await {
                    tracing::debug!(%error, "a client did not stay for the end of a response");
                }
                return Err(error);
            }
            // A body's error may be a timeout too, and has a cause.
            let is_idle = error.is_timeout() && std::error::Error::source(&error).is_none();
            if !is_idle {
                return Err(error);
            }
            let parked = tokio::select! {
                biased;
                woken = stream.park(unparsed) => woken.map(ControlFlow::Continue),
                () = self.left_idle() => stream.shutdown().await.map(ControlFlow::Break),
            };
            if !matches!(parked, Ok(ControlFlow::Continue(()))) {
                return Ok(());
            }
        }
    }

    fn http1(&self, timer: &IdleTimer, keeps_alive: bool) -> http1::Builder {
        let may_be_held = || self.http.checkpoint.snapshot().policy.may_ask_about(&self.connection.origin);
        let mut server = http1::Builder::new();
        server
            .auto_date_header(false)
            .preserve_header_case(true)
            .max_header_size(MAX_HEAD as usize)
            .max_headers(MAX_HEADERS)
            .keep_alive(keeps_alive)
            .timer(timer.clone())
            .header_read_timeout(IDLE_AFTER)
            // Under TLS a close means that the client has gone, and its request is cancelled at the origin.
            // Nor may a request whose client has gone use up the owner's approval.
            .half_close(!self.is_encrypted() && !may_be_held());
        server
    }

    /// HTTP/1 cannot close without a race against the next request. So a retired proxy says so in its next
    /// response, and closes unannounced only a connection that the client has left alone for long.
    async fn left_idle(&self) {
        let Checkpoint { retired, outdated, .. } = &*self.http.checkpoint;
        retired.cancelled().await;
        let rested = async {
            loop {
                let was_idle = self.connection.under_way().is_empty();
                tokio::time::sleep(IDLE_WHEN_RETIRED).await;
                if was_idle && self.connection.under_way().is_empty() {
                    return;
                }
            }
        };
        Box::pin(outdated.run_until_cancelled(rested)).await;
    }

    pub(super) fn last_if_retired<B>(&self, mut reply: Response<B>) -> Response<B> {
        let may_close = self.window.is_none() && reply.status() != StatusCode::SWITCHING_PROTOCOLS;
        if may_close && self.http.checkpoint.retired.is_cancelled() {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }

    /// hyper has already answered 400 or 431.
    fn record_unparsed(&self, error: &hyper::Error) {
        let fault = if error.is_parse_too_large() {
            let limit = format!(
                "The request has more than {MAX_HEADERS} headers, {MAX_HEAD} bytes of them, or a 64 KiB target."
            );
            Fault::new(Reason::LimitExceeded, limit)
        } else {
            Fault::new(Reason::AmbiguousRequest, format!("The request is not valid HTTP: {error}."))
        };
        self.http.checkpoint.refuse(&self.connection, Kind::Unparsed, fault);
    }
}

/// Frees the box, which a move out of it would keep until the end of its scope.
#[expect(clippy::boxed_local, reason = "that is the point")]
fn unbox<T>(boxed: Box<T>) -> T {
    *boxed
}
