//! `cellgate console`: the page and its part of the API on loopback, from a process that holds no cell.

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use axum::Router;
use axum::response::{IntoResponse, Response};
use cellgate_gateway::{ErrorKind, Service, port, require_owner, state_dir};
use http::Request;
use http::header::{CACHE_CONTROL, X_CONTENT_TYPE_OPTIONS};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tower_service::Service as _;

use super::{HEAD_TIME, MAX_HEAD, browser};
use crate::access::{Arrival, PRINCIPAL, Way, bearer};
use crate::error::Failure;
use crate::relay;

/// A console that has its port.
pub struct Console {
    listener: TcpListener,
    address: SocketAddr,
    shared: Arc<Shared>,
    _reservation: OwnedFd,
}

struct Shared {
    service: Arc<Service>,
    router: Router,
    /// The owner's, for as long as this process runs. It is stored nowhere.
    token: String,
}

impl Console {
    /// Call inside the runtime.
    pub fn bind(address: SocketAddr) -> Result<Self, Box<dyn Error>> {
        if !address.ip().to_canonical().is_loopback() {
            let advice = "Forward its port with ssh, or use `cellgate serve --api` with TLS";
            return Err(format!(
                "the console listens only on loopback, and {} is not. {advice}",
                address.ip()
            )
            .into());
        }
        let state = state_dir()?;
        let (listener, address) = port::listen(address)?;
        let _reservation = cellgate_proxy::reserve(address)
            .map_err(|cause| format!("cannot close {address} to cells: {cause}. Name another port"))?;
        let mut random = [0; 32];
        aws_lc_rs::rand::fill(&mut random).map_err(|_| "there is no randomness to make a token of")?;
        let token = random.iter().map(|byte| format!("{byte:02x}")).collect();
        let (router, service) = (relay::router(&state), Service::without_cells(state));
        Ok(Self { listener, address, shared: Arc::new(Shared { service, router, token }), _reservation })
    }

    /// The token is in the fragment, which a browser sends to no server.
    pub fn url(&self) -> String {
        format!("http://{}/#token={}", self.address, self.shared.token)
    }

    /// Never returns.
    pub async fn serve(self) {
        // The logs are read while the browser starts. The page reports a failure.
        let service = Arc::clone(&self.shared.service);
        tokio::task::spawn_blocking(move || service.board().catch_up());
        loop {
            let (stream, _) = port::accept(&self.listener).await;
            // Before the next is accepted, so that another user cannot fill the process with connections.
            match require_owner(&stream).await {
                Ok(()) => drop(tokio::spawn(Arc::clone(&self.shared).connection(stream))),
                Err(_) => turn_away(stream),
            }
        }
    }
}

fn turn_away(stream: TcpStream) {
    use std::io::{Read, Write};
    let body =
        r#"{"code":"forbidden","message":"this console serves only the user who started it, and root"}"#;
    let answer = format!(
        "HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let Ok(mut stream) = stream.into_std() else { return };
    // Neither waits. What is left unread would turn the close into a reset.
    let _request = stream.read(&mut [0; 4096]);
    stream.write_all(answer.as_bytes()).ok();
}

impl Shared {
    async fn connection(self: Arc<Self>, stream: TcpStream) {
        stream.set_nodelay(true).ok();
        let answer = service_fn(|request| {
            // A task of its own, so that a call is carried out in full even if the client leaves.
            let call = tokio::spawn(Arc::clone(&self).answer(request));
            async {
                let failed = |_| Failure::of_kind(ErrorKind::Failed, "the call broke off").into_response();
                let common = [(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
                Ok::<_, Infallible>((common, call.await.unwrap_or_else(failed)).into_response())
            }
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_header_size(MAX_HEAD);
        if let Err(error) = server.serve_connection(TokioIo::new(stream), answer).await {
            tracing::debug!(%error, "a connection to the console ended");
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response {
        if let Err(refusal) = browser::admit(&request, false) {
            return refusal.into_response();
        }
        let (mut head, body) = request.into_parts();
        let is_own = |token: &str| verify_slices_are_equal(token.as_bytes(), self.token.as_bytes()).is_ok();
        // Any other token is one of `cellgate token`'s, with its role.
        let way = if bearer(&head).is_some_and(is_own) {
            Way::Socket(Ok(()))
        } else {
            Way::Port { has_tls: false }
        };
        head.headers.remove(PRINCIPAL);
        head.extensions.insert(Arrival { service: Arc::clone(&self.service), way });
        let Ok(response) = self.router.clone().call(Request::from_parts(head, body)).await;
        response
    }
}
