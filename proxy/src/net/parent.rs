//! Tunnels through a parent proxy, which resolves the name and guards the address itself.

use bytes::Bytes;
use cellgate_policy_lang::Origin;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::{HeaderValue, Request, StatusCode};
use http_body_util::Empty;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::Dialled;
use crate::BoxError;
use crate::checkpoint::{Fault, root_cause};

pub(super) async fn tunnel(
    parent: Dialled,
    origin: &Origin,
    authorization: Option<HeaderValue>,
) -> Result<Dialled, Fault> {
    match connect(parent.stream, origin, authorization).await {
        Ok(Ok(tunnel)) => Ok(tunnel),
        Ok(Err(status)) => Err(refused(origin, status)),
        Err(error) => {
            Err(Fault::unreachable(origin, format_args!("the parent proxy failed: {}", root_cause(&*error))))
        }
    }
}

pub(crate) fn refused(origin: &Origin, status: StatusCode) -> Fault {
    let remedy = match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => "check `proxy_secret`",
        _ => "list the host under `direct` if it is internal",
    };
    Fault::unreachable(origin, format_args!("the parent proxy answered {status}. The owner could {remedy}"))
}

async fn connect(
    stream: TcpStream,
    origin: &Origin,
    authorization: Option<HeaderValue>,
) -> Result<Result<Dialled, StatusCode>, BoxError> {
    let authority = origin.to_string();
    let mut request = Request::connect(&authority).header(HOST, &authority).body(Empty::<Bytes>::new())?;
    request.headers_mut().extend(authorization.map(|value| (PROXY_AUTHORIZATION, value)));

    #[expect(clippy::disallowed_methods, reason = "the cell's dialler opens its tunnel")]
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let exchange = async move {
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            return Ok(Err(response.status()));
        }
        let upgraded = hyper::upgrade::on(response).await?;
        let parts = upgraded
            .downcast::<TokioIo<TcpStream>>()
            .map_err(|_| "the tunnel is not the stream that was dialled")?;
        Ok(Ok(Dialled { stream: parts.io.into_inner(), early: parts.read_buf, address: None }))
    };
    tokio::join!(exchange, connection.with_upgrades()).0
}
