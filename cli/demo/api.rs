//! The demo's API: HTTPS on the host's loopback, which wants its key and carelessly echoes it.

use std::convert::Infallible;
use std::future::ready;
use std::net::Ipv4Addr;
use std::sync::mpsc::{self, Receiver, Sender};

use bytes::Bytes;
use cellgate_certs::Authority;
use http::header::AUTHORIZATION;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::{Failure, HOST};

pub(super) struct Api {
    pub(super) port: u16,
    pub(super) key: String,
    /// The PEM certificate that signs the API's own.
    pub(super) root: String,
    authorizations: Receiver<String>,
    _runtime: Runtime,
}

impl Api {
    pub(super) fn start() -> Result<Self, Failure> {
        let mut random = [0; 16];
        aws_lc_rs::rand::fill(&mut random)?;
        let key = format!("sk-real-{:032x}", u128::from_le_bytes(random));
        let authority = Authority::new("demo API")?;
        let tls = TlsAcceptor::from(authority.server_for(HOST)?);
        let (seen, authorizations) = mpsc::channel();

        let runtime = Runtime::new()?;
        let listener = runtime.block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))?;
        let port = listener.local_addr()?.port();
        let expected = format!("Bearer {key}");
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serve(tls.clone(), stream, expected.clone(), seen.clone()));
            }
        });
        Ok(Self { port, key, root: authority.certificate_pem(), authorizations, _runtime: runtime })
    }

    /// The `Authorization` header of each request so far.
    pub(super) fn authorizations(&self) -> Vec<String> {
        self.authorizations.try_iter().collect()
    }
}

async fn serve(
    tls: TlsAcceptor,
    stream: TcpStream,
    expected: String,
    seen: Sender<String>,
) -> Result<(), Failure> {
    let service = service_fn(move |request: Request<Incoming>| {
        let given =
            request.headers().get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or_default();
        // It fails only once the demo has ended.
        seen.send(given.to_owned()).ok();
        let mut response =
            Response::new(Full::<Bytes>::from(serde_json::json!({ "you_sent": given }).to_string()));
        if given != expected {
            *response.status_mut() = StatusCode::UNAUTHORIZED;
        }
        ready(Ok::<_, Infallible>(response))
    });
    let stream = TokioIo::new(tls.accept(stream).await?);
    Ok(http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await?)
}
