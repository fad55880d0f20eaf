//! Turns a dialled stream into a verified HTTP connection.

use std::future::{Ready, poll_fn, ready};
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use cellgate_certs::Roots;
use cellgate_policy_lang::{Origin, Reason};
use http::Uri;
use hyper::client::conn::{http1, http2};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::Connection as _;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower_service::Service;

use super::pool::{Connection, Sender};
use super::{Dialled, Upstreams, Wire};
use crate::BoxError;
use crate::fault::{Fault, causes, root_cause};
use crate::http::LARGEST_HEAD;
use crate::journal::Clearance;

type Stream = MaybeHttpsStream<TokioIo<TcpStream>>;

/// What one HTTP/2 response may have in flight.
const STREAM_WINDOW: u32 = 2 << 20;
/// Large, so that responses which their clients are not reading do not stall the others.
const CONNECTION_WINDOW: u32 = 1 << 30;

/// Built on first use, since parsing the system's roots would slow every start.
pub(super) struct TlsClients {
    roots: Arc<Roots>,
    any_version: OnceLock<Arc<ClientConfig>>,
    http1_only: OnceLock<Arc<ClientConfig>>,
}

impl TlsClients {
    pub(super) fn new(roots: Arc<Roots>) -> Self {
        Self { roots, any_version: OnceLock::new(), http1_only: OnceLock::new() }
    }

    fn config(&self, wire: Wire) -> Arc<ClientConfig> {
        let (config, protocols): (_, &[&[u8]]) = match wire {
            Wire::Tls => (&self.any_version, &[b"h2", b"http/1.1"]),
            _ => (&self.http1_only, &[b"http/1.1"]),
        };
        Arc::clone(config.get_or_init(|| {
            let mut config = ClientConfig::clone(&self.roots.client());
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            Arc::new(config)
        }))
    }
}

impl Upstreams {
    pub(super) async fn handshake(
        &self,
        dialled: Dialled,
        clearance: &Clearance,
        wire: Wire,
    ) -> Result<Connection, Fault> {
        let origin = clearance.origin();
        if !dialled.early.is_empty() {
            return Err(Fault::unreachable(origin, "it spoke first, which no HTTP server does"));
        }
        let stream = if wire.is_encrypted() {
            self.verify(dialled.stream, origin, wire).await.map_err(|error| failed_tls(origin, &error))?
        } else {
            MaybeHttpsStream::Http(TokioIo::new(dialled.stream))
        };
        let sender = if wire == Wire::PlainHttp2 || stream.connected().is_negotiated_h2() {
            self.start_http2(stream).await
        } else {
            self.start_http1(stream).await
        };
        let sender = sender.map_err(|error| Fault::unreachable(origin, root_cause(&error)))?;
        Ok(Connection { sender, address: dialled.address })
    }

    /// The certificate must name the host in the permit.
    async fn verify(&self, stream: TcpStream, origin: &Origin, wire: Wire) -> Result<Stream, BoxError> {
        let mut connector = HttpsConnector::from((AlreadyDialled(Some(stream)), self.tls.config(wire)));
        connector.enforce_https();
        connector.call(format!("https://{origin}").parse()?).await
    }

    async fn start_http1(&self, stream: Stream) -> hyper::Result<Sender> {
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .handshake(stream)
            .await?;
        self.tasks.spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }

    async fn start_http2(&self, stream: Stream) -> hyper::Result<Sender> {
        let (sender, mut connection) = http2::Builder::new(self.tasks.clone())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(LARGEST_HEAD)
            .handshake(stream)
            .await?;
        let most_streams = Arc::new(AtomicUsize::new(connection.current_max_send_streams()));
        let published = Arc::clone(&most_streams);
        self.tasks.spawn(poll_fn(move |cx| {
            published.store(connection.current_max_send_streams(), Relaxed);
            Pin::new(&mut connection).poll(cx)
        }));
        Ok(Sender::Http2 { sender, most_streams, streams: Arc::default() })
    }
}

fn failed_tls(origin: &Origin, error: &BoxError) -> Fault {
    let Some(rustls::Error::InvalidCertificate(why)) =
        causes(&**error).find_map(|cause| cause.downcast_ref())
    else {
        return Fault::unreachable(origin, format_args!("TLS failed: {}", root_cause(&**error)));
    };
    let why = format!(
        "The certificate of {origin} could not be verified, so nothing was sent: {why}. If a private CA signs it, \
         the owner could add that under `[upstream] ca_files`, or leave the check to the program with `inspect = false`."
    );
    Fault::new(Reason::UpstreamUntrusted, why)
}

/// Gives hyper-rustls the stream that the dialler opened, so that it never opens one itself.
struct AlreadyDialled(Option<TcpStream>);

impl Service<Uri> for AlreadyDialled {
    type Response = TokioIo<TcpStream>;
    type Error = &'static str;
    type Future = Ready<Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        ready(self.0.take().map(TokioIo::new).ok_or("the stream is already in use"))
    }
}
