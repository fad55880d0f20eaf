//! Serves HTTP to a cell, ending its TLS if it has any, and puts each request to the checkpoint.

mod asked;
mod buffer;
mod download;
mod ending;
mod exchange;
mod head;
mod held;
mod idle;
mod issued_keys;
mod mcp;
mod origin;
mod overrides;
mod paced;
mod refusal;
mod scrub;
mod tls;
mod tokens;
mod unread;
mod upload;
mod websocket;

use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use cellgate_certs::Authority;
use cellgate_policy_lang::{Origin, Reason};
use http::header::CONNECTION;
use http::{HeaderValue, Response, StatusCode};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;

use self::ending::{Ending, FromCell};
use self::idle::{IDLE_AFTER, IdleTimer, Parkable};
use self::origin::Origins;
use crate::checkpoint::{Checkpoint, Connection, Fault, Kind, PASS_THROUGH, Sni, causes};
use crate::net::{Client, Dialler, Duplex, Opening, Spare, Stream, Throttled};

/// Nothing has been dialled, so a client that waits for the server to speak first would wait for ever.
const FIRST_BYTES: Duration = Duration::from_secs(60);
const IDLE_WHEN_RETIRED: Duration = Duration::from_secs(10);
/// The limit on a request's headers, and on an HTTP/2 response's.
const MAX_HEAD: u32 = 256 * 1024;
/// For each HTTP/1 request.
const MAX_HEADERS: usize = 128;
const MAX_STREAMS: u32 = 256;
/// Requests that a client may open and cancel in one burst, before its connection is taken for a flood.
const MAX_CANCELLED: usize = 1024;
/// What an HTTP/2 client may send ahead on one stream: on this machine, and from a paired one.
const NEAR_WINDOW: u32 = 256 << 10;
const FAR_WINDOW: u32 = 1 << 20;

/// One cell's HTTP.
pub(crate) struct Http {
    checkpoint: Arc<Checkpoint>,
    origins: Origins,
    mcp: Arc<mcp::Streams>,
    pub(crate) authority: Authority,
}

/// One connection from the cell.
struct Session {
    http: Arc<Http>,
    connection: Arc<Connection>,
    channel: Channel,
    /// `None` for HTTP/1.
    window: Option<u32>,
    spare: Mutex<Option<Spare>>,
    opened: Instant,
    /// Drops an HTTP/2 connection, with no last word on any stream.
    hang_up: Notify,
}

enum Channel {
    Plain,
    /// Without SNI, no secret may ride on it.
    Tls(Option<Sni>),
}

impl Http {
    pub(crate) fn new(checkpoint: Arc<Checkpoint>, dialler: Arc<Dialler>, authority: Authority) -> Arc<Self> {
        Arc::new(Self {
            origins: Origins::new(dialler, &checkpoint.tasks),
            mcp: Arc::default(),
            checkpoint,
            authority,
        })
    }

    /// Closes the idle connections of a policy that has been replaced. No later request could use them.
    pub(crate) fn forget_origins(&self) {
        self.origins.forget();
    }

    pub(crate) async fn serve(
        self: Arc<Self>,
        connection: Arc<Connection>,
        spare: Option<Spare>,
        mut client: Client,
    ) {
        let (origin, keeps_alive) = (&connection.origin, !client.is_for_one_request);
        let window = if matches!(client.stream, Stream::Socket(_)) { NEAR_WINDOW } else { FAR_WINDOW };
        let opened = Instant::now();
        let session = |channel, is_http2: bool| Session {
            http: Arc::clone(&self),
            connection: Arc::clone(&connection),
            channel,
            window: is_http2.then_some(window),
            spare: Mutex::new(spare),
            opened,
            hang_up: Notify::new(),
        };
        let fault = match Box::pin(timeout(FIRST_BYTES, client.opening())).await.unwrap_or(Opening::Other) {
            Opening::Nothing | Opening::Reset => return,
            opening @ (Opening::Http1 | Opening::Http2) => {
                let session = Arc::new(session(Channel::Plain, opening == Opening::Http2));
                return Box::pin(session.serve(client, keeps_alive)).await;
            }
            Opening::Tls { server_name, offers_http: Some(true) | None } => {
                match Sni::check(server_name.as_deref(), origin) {
                    Err(mismatch) => mismatch,
                    Ok(sni) => {
                        return match Box::pin(tls::accept(&self.authority, origin.host.to_string(), client))
                            .await
                        {
                            Ok((stream, is_http2)) => {
                                Box::pin(Arc::new(session(Channel::Tls(sni), is_http2)).serve_tls(stream))
                                    .await;
                            }
                            Err(failure) => {
                                if let Some(fault) = failure.fault(&connection.caller) {
                                    self.checkpoint.refuse(&connection, Kind::Connect, fault);
                                }
                            }
                        };
                    }
                }
            }
            Opening::Tls { offers_http: Some(false), .. } | Opening::Other => not_http(origin),
            Opening::Malformed(flaw) => flaw.into(),
        };
        let refusal = self.checkpoint.refuse(&connection, Kind::Connect, fault);
        Box::pin(self.explain(&connection, client, refusal)).await;
    }
}

impl Session {
    async fn serve_tls(self: Arc<Self>, mut stream: Box<TlsStream<Client>>) {
        // A look at what has been decrypted, which takes nothing from the stream.
        if self.window.is_none() && stream.fill_buf().await.is_ok_and(Opening::is_other_protocol) {
            self.http.checkpoint.refuse(&self.connection, Kind::Unparsed, not_http(&self.connection.origin));
            return;
        }
        self.serve(stream, true).await;
    }

    async fn serve(self: Arc<Self>, stream: impl FromCell, keeps_alive: bool) {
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
        let mut server = http2::Builder::new(self.connection.tasks.clone());
        server
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_pending_accept_reset_streams(MAX_CANCELLED)
            .max_header_list_size(MAX_HEAD)
            .initial_stream_window_size(window)
            // Each stream's window is reserved, so one that is stalled need not stall the others.
            .initial_connection_window_size(window * MAX_STREAMS);
        let service = service_fn(|request| Arc::clone(self).exchange(request));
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

    fn is_encrypted(&self) -> bool {
        matches!(self.channel, Channel::Tls(_))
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

fn not_http(origin: &Origin) -> Fault {
    let why = format!(
        "cellgate reads the HTTP that is sent to {origin}, and this is another protocol. {PASS_THROUGH}"
    );
    Fault::new(Reason::ProtocolNotAllowed, why)
}

/// Frees the box, which a move out of it would keep until the end of its scope.
#[expect(clippy::boxed_local, reason = "that is the point")]
fn unbox<T>(boxed: Box<T>) -> T {
    *boxed
}
