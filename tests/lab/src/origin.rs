//! HTTP origins that remember what reached them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use http::{HeaderMap, Request, Response, Version};
use http_body_util::channel::{Channel, Sender};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Any body.
pub type Body = UnsyncBoxBody<Bytes, Error>;

/// A body of known length.
pub fn full(content: impl Into<Bytes>) -> Body {
    Full::new(content.into()).map_err(Error::from).boxed_unsync()
}

/// A body that is sent as the test feeds it, and ends when the sender is dropped.
pub fn streamed() -> (Sender<Bytes, Error>, Body) {
    let (sender, body) = Channel::new(4);
    (sender, body.boxed_unsync())
}

/// The head of a request, as it reached an origin.
#[derive(Clone, Debug)]
pub struct Seen {
    /// The method, then the path and query: `GET /v1/models?limit=1`.
    pub line: String,
    /// From `Host` or `:authority`.
    pub host: String,
    /// The version that the proxy spoke.
    pub version: Version,
    /// Its headers.
    pub headers: HeaderMap,
    /// Which of the origin's connections it came on, from 0.
    pub connection: usize,
}

impl Seen {
    /// A header's values, joined by commas. Empty if it has none.
    pub fn header(&self, name: &str) -> String {
        let values: Vec<&str> =
            self.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect();
        values.join(", ")
    }
}

/// A running origin.
#[derive(Clone, Default)]
pub struct Origin {
    seen: Arc<Mutex<Vec<Seen>>>,
    connections: Arc<AtomicUsize>,
}

impl Origin {
    /// Every request so far.
    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().clone()
    }

    /// The [`Seen::line`] of every request so far.
    pub fn lines(&self) -> Vec<String> {
        self.seen().into_iter().map(|seen| seen.line).collect()
    }

    /// How many connections it has accepted.
    pub fn connections(&self) -> usize {
        self.connections.load(SeqCst)
    }

    pub(crate) fn start<H, F>(listener: TcpListener, tls: Option<TlsAcceptor>, handler: H) -> Self
    where
        H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let origin = Self::default();
        let shared = origin.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (origin, tls, handler) = (shared.clone(), tls.clone(), handler.clone());
                let number = origin.connections.fetch_add(1, SeqCst);
                stream.set_nodelay(true).unwrap();
                tokio::spawn(async move {
                    match tls {
                        Some(tls) => origin.serve(tls.accept(stream).await?, number, handler).await,
                        None => origin.serve(stream, number, handler).await,
                    }
                });
            }
        });
        origin
    }

    async fn serve<H, F>(
        self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        connection: usize,
        handler: H,
    ) -> Result<(), Error>
    where
        H: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let service = service_fn(move |request: Request<Incoming>| {
            let (uri, headers) = (request.uri(), request.headers().clone());
            let host = uri.authority().map(ToString::to_string);
            self.seen.lock().push(Seen {
                line: format!(
                    "{} {}",
                    request.method(),
                    uri.path_and_query().map_or("", |target| target.as_str())
                ),
                host: host
                    .or_else(|| Some(headers.get("host")?.to_str().ok()?.to_owned()))
                    .unwrap_or_default(),
                version: request.version(),
                headers,
                connection,
            });
            let response = handler(request);
            async move { Ok::<_, Infallible>(response.await) }
        });
        auto::Builder::new(TokioExecutor::new())
            .serve_connection_with_upgrades(TokioIo::new(stream), service)
            .await
    }
}

/// Answers `ok`, or with the request's body if it has one.
pub(crate) async fn echo(request: Request<Incoming>) -> Response<Body> {
    let body = request.into_body().collect().await.map(|body| body.to_bytes()).unwrap_or_default();
    Response::new(full(if body.is_empty() { "ok".into() } else { body }))
}
