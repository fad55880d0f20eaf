//! Serves HTTP to a cell, and decides each request on its own.

mod download;
mod exchange;
mod head;
mod upload;
mod websocket;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_audit::Event;
use cellgate_policy_lang::Reason;
use exchange::Session;
pub(crate) use head::{is_only_chunked, tokens};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
pub(crate) use upload::Upload;

use crate::Proxy;
use crate::client::Client;
use crate::fault::Fault;
use crate::flow::Subject;
use crate::intercept::not_http;
use crate::journal::Attempt;
use crate::upstream::Spare;

/// The limit on a request's headers, and on an HTTP/2 response's.
pub(crate) const LARGEST_HEAD: u32 = 256 * 1024;
const MOST_STREAMS: u32 = 256;
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 16 << 20;

/// How the client's requests reach the proxy.
#[derive(Clone, Copy)]
pub(crate) struct Transport {
    pub(crate) encrypted: bool,
    pub(crate) is_http2: bool,
    /// False for TLS without SNI, which no secret may ride on.
    pub(crate) names_host: bool,
    pub(crate) keeps_alive: bool,
}

impl Transport {
    pub(crate) fn plain(is_http2: bool) -> Self {
        Self { encrypted: false, is_http2, names_host: true, keeps_alive: true }
    }
}

pub(crate) async fn serve_plain(
    proxy: Arc<Proxy>,
    subject: Arc<Subject>,
    transport: Transport,
    spare: Option<Spare>,
    client: Client,
) {
    serve(proxy, subject, Transport { keeps_alive: !client.is_for_one_request, ..transport }, spare, client)
        .await;
}

pub(crate) async fn serve(
    proxy: Arc<Proxy>,
    subject: Arc<Subject>,
    transport: Transport,
    spare: Option<Spare>,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) {
    let session = Arc::new(Session::new(proxy, subject, transport, spare));
    let service = service_fn(|request| Arc::clone(&session).exchange(request));
    let ended = if transport.is_http2 {
        let mut server = http2::Builder::new(session.subject.tasks.clone());
        server
            .auto_date_header(false)
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(LARGEST_HEAD)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        Box::pin(server.serve_connection(TokioIo::new(stream), service)).await
    } else {
        let mut server = http1::Builder::new();
        server
            .auto_date_header(false)
            .preserve_header_case(true)
            .max_header_size(LARGEST_HEAD as usize)
            .keep_alive(transport.keeps_alive)
            // Under TLS a close means that the client has gone, and its request is cancelled at the origin.
            // Nor may a request whose client has gone use up the owner's approval.
            .half_close(!transport.encrypted && !session.may_be_held());
        Box::pin(server.serve_connection(TokioIo::new(stream), service).with_upgrades()).await
    };
    match ended {
        Err(error) if error.is_parse() => session.record_unparsed(&error),
        Err(error) => tracing::debug!(%error, "an HTTP connection from the cell ended"),
        Ok(()) => {}
    }
}

impl Session {
    fn may_be_held(&self) -> bool {
        self.proxy
            .in_force
            .read()
            .regime()
            .is_ok_and(|regime| regime.policy.may_ask_about(&self.subject.origin))
    }

    /// hyper has already answered 400 or 431.
    fn record_unparsed(&self, error: &hyper::Error) {
        let fault = if error.is_parse_too_large() {
            let limit = format!(
                "The request has more than 100 headers, {LARGEST_HEAD} bytes of them, or a 64 KiB target."
            );
            Fault::new(Reason::LimitExceeded, limit)
        } else if self.transport.encrypted && !self.has_spoken_http.load(Relaxed) && !is_bad_header(error) {
            not_http(&self.subject.origin)
        } else {
            Fault::new(Reason::AmbiguousRequest, format!("The request is not valid HTTP: {error}."))
        };
        self.proxy.journal.refuse(&Attempt::of(Event::Request, &self.subject), fault);
    }
}

/// A request line that parsed, followed by headers that did not. hyper tells them apart only in words.
fn is_bad_header(error: &hyper::Error) -> bool {
    let words = error.to_string();
    ["header", "content-length", "transfer-encoding"].iter().any(|word| words.contains(word))
}
