//! `http://cellgate.internal/`: what a cell may know about itself. Nothing here leaves, so nothing is decided.

mod setup;

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use cellgate_certs::Authority;
use cellgate_policy_lang::GIT_SIGNER;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::checkpoint::Checkpoint;
use crate::net::Client;

pub(crate) const PORT: u16 = 80;
/// These bound what a cell can have held for it here, which its memory budget does not count.
const MAX_HEAD: usize = 8192;
const MAX_AT_ONCE: usize = 32;
const MAX_TIME: Duration = Duration::from_secs(10);
const INDEX: &str = "\
/policy       what this cell may reach
/ca.pem       the certificate that its programs must trust
/env          the placeholders that stand for its secrets, for a shell
/setup        a script that installs those: eval \"$(curl -fsS http://cellgate.internal/setup)\"
/known_hosts  the host key that its SSH clients must trust
/git-signer   the program that has git's commits signed, if the cell may sign
";

pub(crate) struct About(Semaphore);

impl About {
    pub(crate) fn new() -> Self {
        Self(Semaphore::new(MAX_AT_ONCE))
    }

    pub(crate) async fn serve(&self, checkpoint: &Checkpoint, authority: &Authority, client: Client) {
        let _turn = self.0.acquire().await;
        // Boxed, so that a connection which waits for its turn takes little room.
        Box::pin(timeout(MAX_TIME, answer(checkpoint, authority, client))).await.ok();
    }
}

async fn answer(checkpoint: &Checkpoint, authority: &Authority, client: Client) {
    let service = service_fn(|request: Request<Incoming>| {
        let snapshot = checkpoint.snapshot();
        let (status, text) = match request.uri().path() {
            _ if checkpoint.is_revoked() => {
                (StatusCode::FORBIDDEN, "The owner has cut this cell off.\n".to_owned())
            }
            "/" => (StatusCode::OK, INDEX.to_owned()),
            "/policy" => (StatusCode::OK, snapshot.policy.overview()),
            "/ca.pem" => (StatusCode::OK, authority.certificate_pem()),
            "/known_hosts" => (StatusCode::OK, setup::known_hosts(&snapshot, authority)),
            "/git-signer" => (StatusCode::OK, GIT_SIGNER.to_owned()),
            "/env" => (StatusCode::OK, setup::exports(&snapshot)),
            "/setup" => (StatusCode::OK, setup::script(&snapshot, authority)),
            _ => (StatusCode::NOT_FOUND, INDEX.to_owned()),
        };
        let mut response = Response::new(Full::<Bytes>::from(text));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD);
    if let Err(error) = server.serve_connection(TokioIo::new(client), service).await {
        tracing::debug!(%error, "a request to cellgate.internal broke off");
    }
}
