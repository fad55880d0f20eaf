//! Serves the routes on one connection. Each has one call, so that an upgrade never has to close one that is idle.

mod browser;
mod console;
mod port;

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::response::IntoResponse;
use cellgate_gateway::{Call, ErrorKind, Gate, Pass};
use http::header::{CACHE_CONTROL, CONNECTION, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tower_service::Service as _;

pub use self::console::Console;
pub use self::port::ApiPort;
use crate::access::{Arrival, Way};
use crate::error::Failure;
use crate::routes::ROUTER;

/// How long a client has to say what it wants, and how long once an upgrade is waiting for it.
const HEAD_TIME: Duration = Duration::from_secs(10);
const HEAD_TIME_IN_UPGRADE: Duration = Duration::from_secs(2);
const MAX_HEAD: usize = 64 << 10;

/// Serves one connection to a control socket.
pub fn carry(Call { service, stream, admitted, pass }: Call) -> Pin<Box<dyn Future<Output = ()> + Send>> {
    Box::pin(serve(stream, Arrival { service, way: Way::Socket(admitted) }, pass))
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, arrival: Arrival, pass: Pass) {
    let (service, pass) = (Arc::clone(&arrival.service), Mutex::new(Some(pass)));
    let answer = service_fn(|mut request: Request<Incoming>| {
        // An upgrade waits for every pass, so it cannot hold one.
        let pass = pass.lock().take().filter(|_| request.uri().path() != "/v1/owner/upgrade");
        request.extensions_mut().insert(arrival.clone());
        let admitted = match arrival.way {
            Way::Port { has_tls } => browser::admit(&request, has_tls),
            Way::Socket(_) => Ok(()),
        };
        // A task of its own, so that a call is carried out in full even if the client leaves.
        let call = tokio::spawn(async move {
            if let Err(refusal) = admitted {
                return refusal.into_response();
            }
            let Ok(response) = ROUTER.clone().call(request).await;
            drop(pass);
            response
        });
        async {
            let failed = |_| Failure::of_kind(ErrorKind::Failed, "the call broke off").into_response();
            let mut response = call.await.unwrap_or_else(failed);
            let next = if response.status() == StatusCode::SWITCHING_PROTOCOLS { "upgrade" } else { "close" };
            let common =
                [(CONNECTION, next), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
            response
                .headers_mut()
                .extend(common.map(|(name, value)| (name, HeaderValue::from_static(value))));
            Ok::<_, Infallible>(response)
        }
    });
    let silence = async {
        out_of_patience(service.gate()).await;
        if pass.lock().is_none() {
            std::future::pending().await
        }
    };
    let connection =
        http1::Builder::new().max_header_size(MAX_HEAD).serve_connection(TokioIo::new(stream), answer);
    tokio::select! {
        ended = connection.with_upgrades() => {
            ended.unwrap_or_else(|error| tracing::debug!(%error, "a connection to the API failed"));
        }
        () = silence => {}
    }
}

async fn out_of_patience(gate: &Gate) {
    let upgrade = async {
        gate.paused().await;
        tokio::time::sleep(HEAD_TIME_IN_UPGRADE).await;
    };
    let _either = tokio::time::timeout(HEAD_TIME, upgrade).await;
}
