//! The owner's own traffic: to stores, token endpoints, collectors and gateways. No cell has a say in where it goes.

mod dial;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::{RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use rustix::net::sockopt;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tower_service::Service;

pub(crate) use self::dial::Login;
pub use self::dial::OwnerDialler;
use crate::{BoxError, BoxFuture};

/// A peer that acknowledges nothing for this long is gone. One that is only quiet still answers probes.
const SILENCE_MILLISECONDS: u32 = 12_000;
const PROBE_INTERVAL: Duration = Duration::from_secs(4);
/// Shorter than it takes to find one connection dead, so its idle neighbours are not tried next.
const MAX_IDLE: Duration = Duration::from_secs(4);
/// For the name, the connection, a parent's tunnel and the handshake.
const CONNECT_TIME: Duration = Duration::from_secs(15);

/// Verifies servers. It is called only when one is contacted over TLS, since parsing the system's roots is slow.
pub type Tls = Arc<dyn Fn() -> Arc<ClientConfig> + Send + Sync>;

/// The owner's HTTP client. It follows no redirect.
#[derive(Clone)]
#[expect(clippy::disallowed_types, reason = "this is the owner's HTTP client")]
pub struct OwnerClient(legacy::Client<Connector, Full<Bytes>>);

#[derive(Clone)]
struct Connector(OwnerDialler, Tls);

#[derive(Clone)]
struct Tcp(OwnerDialler);

impl OwnerClient {
    /// One that keeps its connections for the next request.
    pub fn new(dialler: OwnerDialler, tls: Tls) -> Self {
        let mut builder = legacy::Builder::new(TokioExecutor::new());
        Self(builder.pool_timer(TokioTimer::new()).pool_idle_timeout(MAX_IDLE).build(Connector(dialler, tls)))
    }

    /// One that makes a connection for each request, and none to a cloud's metadata service.
    pub(crate) fn for_stores(mut dialler: OwnerDialler, tls: Tls) -> Self {
        dialler.refuses_metadata = true;
        Self(
            legacy::Builder::new(TokioExecutor::new())
                .pool_max_idle_per_host(0)
                .build(Connector(dialler, tls)),
        )
    }

    /// The request's URL is absolute. An error gives each of its causes.
    pub async fn send(&self, mut request: Request<Bytes>) -> Result<Response<Incoming>, String> {
        let name = HeaderValue::from_static(concat!("cellgate/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().entry(USER_AGENT).or_insert(name);
        let sent = self.0.request(request.map(Full::new)).await;
        // The outermost error only names the stage.
        sent.map_err(|error| with_causes(std::error::Error::source(&error).unwrap_or(&error)))
    }
}

impl Service<Uri> for Connector {
    type Response = MaybeHttpsStream<TokioIo<TcpStream>>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let (mut tcp, tls) = (Tcp(self.0.clone()), Arc::clone(&self.1));
        let connecting = async move {
            if url.scheme_str() == Some("http") {
                return tcp.call(url).await.map(MaybeHttpsStream::Http);
            }
            HttpsConnector::from((tcp, tokio::task::spawn_blocking(move || tls()).await?)).call(url).await
        };
        Box::pin(async {
            let connected = tokio::time::timeout(CONNECT_TIME, connecting).await;
            connected.unwrap_or_else(|_| Err("no connection within 15 seconds".into()))
        })
    }
}

impl Service<Uri> for Tcp {
    type Response = TokioIo<TcpStream>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Self::Response, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        let dialler = self.0.clone();
        Box::pin(async move {
            let stream = dialler.dial(&url).await?;
            sockopt::set_tcp_keepidle(&stream, PROBE_INTERVAL)?;
            sockopt::set_tcp_keepintvl(&stream, PROBE_INTERVAL)?;
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_user_timeout(&stream, SILENCE_MILLISECONDS)?;
            Ok(TokioIo::new(stream))
        })
    }
}

/// How long a response's `Retry-After` asks to be left alone, whether it gives seconds or a date.
pub fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let left = DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(Timestamp::now());
        Some(left.try_into().unwrap_or_default())
    })
}

pub(crate) fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}
