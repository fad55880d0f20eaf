//! Requests to secret stores and token endpoints, and their answers.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ACCEPT, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Limited};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use crate::error::Problem;
use crate::owner::{OwnerClient, OwnerDialler, Tls, retry_after, with_causes};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_REPLY: usize = 1 << 20;

pub(crate) const RETRIES: u32 = 4;
/// Fewer, since the usual cause is a wrong address.
const RETRIES_UNANSWERED: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// No retry starts later than this after the first try. A request in the cell may be waiting.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) dialler: OwnerDialler,
    pub(crate) tls: Tls,
}

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    server: String,
    body: Bytes,
}

/// A request to `url` that asks for JSON.
pub(crate) fn request(method: Method, url: &str) -> Result<Request<Bytes>, Problem> {
    let uri = Uri::try_from(url).map_err(|_| Problem::BadUrl)?;
    let host = uri.authority().map(|authority| authority.as_str()).filter(|host| !host.contains('@'));
    let host = host.filter(|_| matches!(uri.scheme_str(), Some("http" | "https"))).ok_or(Problem::BadUrl)?;
    let builder = Request::builder().header(HOST, host).header(ACCEPT, "application/json");
    builder.method(method).uri(uri).body(Bytes::new()).map_err(|_| Problem::BadUrl)
}

pub(crate) fn post(url: &str, content_type: &'static str, body: String) -> Result<Request<Bytes>, Problem> {
    let mut request = request(Method::POST, url)?.map(|_| body.into());
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Ok(request)
}

impl Client {
    /// For a request that does no harm if it arrives twice. Gives the last outcome.
    pub(crate) async fn send_again_while(
        &self,
        is_passing: impl Fn(&Reply) -> bool,
        retries: u32,
        request: Request<Bytes>,
    ) -> Result<Reply, Problem> {
        let (started, mut pause) = (Instant::now(), FIRST_PAUSE);
        for retry in 0..retries {
            let outcome = self.send(request.clone()).await;
            let asked = match &outcome {
                Ok(reply) if is_passing(reply) => retry_after(&reply.headers),
                Err(_) if retry < RETRIES_UNANSWERED => None,
                _ => return outcome,
            };
            // Cells that were turned away together should not come back together.
            let wait = pause.mul_f32(1.0 + fastrand::f32() / 4.0).max(asked.unwrap_or_default());
            if wait > PATIENCE.saturating_sub(started.elapsed()) {
                return outcome;
            }
            tokio::time::sleep(wait).await;
            pause *= 2;
        }
        self.send(request).await
    }

    pub(crate) async fn send(&self, request: Request<Bytes>) -> Result<Reply, Problem> {
        let server = request.uri().authority().map_or(String::new(), ToString::to_string);
        let exchange = async {
            let client = OwnerClient::for_stores(self.dialler.clone(), self.tls.clone());
            let (head, body) = client.send(request).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY).collect().await.map_err(|error| with_causes(&*error))?;
            Ok((head, body.to_bytes()))
        };
        let exchanged = tokio::time::timeout(TIME_LIMIT, exchange).await;
        match exchanged.unwrap_or_else(|_| Err("no answer within 10 seconds".to_owned())) {
            Ok((head, body)) => Ok(Reply { status: head.status, headers: head.headers, server, body }),
            Err(cause) => Err(Problem::Unreachable { server, cause }),
        }
    }
}

impl Reply {
    /// Whether it tells of trouble that may be over in a moment.
    pub(crate) fn is_passing(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
            || (self.status.is_server_error() && self.status != StatusCode::NOT_IMPLEMENTED)
    }

    /// A parser's own message could quote the body, so it is dropped.
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_json::from_slice(&self.body)
            .map_err(|_| Problem::UnexpectedReply { server: self.server.clone() })
    }

    /// `advice` is chosen by the caller. Nothing that the server wrote is repeated, as it may echo a credential.
    pub(crate) fn refusal(&self, advice: &'static str) -> Problem {
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "it is limiting requests; try later, or raise `ttl`",
            StatusCode::PRECONDITION_FAILED => "it has not caught up with its cluster; try again",
            status if status.is_server_error() => "check that the server is healthy",
            _ => advice,
        };
        Problem::Refused { server: self.server.clone(), status: self.status, advice }
    }
}
