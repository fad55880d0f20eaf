//! A stand-in for a token endpoint, on loopback and over TLS.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rcgen::{CertifiedKey, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

/// `token.test` is in no DNS, so only a parent proxy can reach it.
static IDENTITY: LazyLock<CertifiedKey<KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["127.0.0.1".into(), "token.test".into()]).unwrap());

pub(crate) fn trusting_config() -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(IDENTITY.cert.der().clone()).unwrap();
    let builder = ClientConfig::builder_with_provider(default_provider().into());
    builder
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth()
        .into()
}

type Answer = dyn Fn(usize, &Request<Bytes>) -> (u16, String) + Send + Sync;

pub(crate) struct Server {
    pub(crate) port: u16,
    seen: Mutex<Vec<Request<Bytes>>>,
    /// Gains a permit with each request.
    pub(crate) arrivals: Semaphore,
    /// While a test holds this, requests get no answer.
    pub(crate) gate: tokio::sync::Mutex<()>,
    answer: Box<Answer>,
}

impl Server {
    /// `answer` gets each request with its number, from 1, and gives a status and a body.
    pub(crate) async fn start(
        answer: impl Fn(usize, &Request<Bytes>) -> (u16, String) + Send + Sync + 'static,
    ) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let server = Arc::new(Self {
            port: listener.local_addr().unwrap().port(),
            seen: Mutex::default(),
            arrivals: Semaphore::new(0),
            gate: Default::default(),
            answer: Box::new(answer),
        });
        tokio::spawn(Arc::clone(&server).accept(listener));
        server
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("https://127.0.0.1:{}{path}", self.port)
    }

    pub(crate) fn seen(&self) -> Vec<Request<Bytes>> {
        self.seen.lock().clone()
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let key = IDENTITY.signing_key.serialize_der().try_into().unwrap();
        let config = ServerConfig::builder_with_provider(default_provider().into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let config = config.with_single_cert(vec![IDENTITY.cert.der().clone()], key).unwrap();
        let acceptor = TlsAcceptor::from(Arc::new(config));
        while let Ok((socket, _)) = listener.accept().await {
            let Ok(stream) = acceptor.accept(socket).await else { continue };
            let server = Arc::clone(&self);
            let service = service_fn(move |request| Arc::clone(&server).respond(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn respond(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await.unwrap().to_bytes());
        let number = {
            let mut seen = self.seen.lock();
            seen.push(request.clone());
            seen.len()
        };
        self.arrivals.add_permits(1);
        let _open = self.gate.lock().await;
        let (status, body) = (self.answer)(number, &request);
        Ok(Response::builder().status(status).header("location", "/elsewhere").body(body.into()).unwrap())
    }
}

/// Issues `access-token-N`, good for an hour.
pub(crate) fn access_token(number: usize, _: &Request<Bytes>) -> (u16, String) {
    (200, format!(r#"{{"access_token": "access-token-{number}", "expires_in": 3600}}"#))
}

pub(crate) fn form(request: &Request<Bytes>) -> BTreeMap<String, String> {
    form_urlencoded::parse(request.body()).into_owned().collect()
}
