//! The owner's own HTTP requests: to secret stores and token endpoints.

mod dial;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Host, Policy};
use http::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{BodyExt, Full, Limited};
use hyper::rt::{Read, Write};
use hyper_rustls::HttpsConnector;
use hyper_util::client::legacy::connect::Connection;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tower_service::Service;

use self::dial::Dialler;
use crate::BoxError;
use crate::error::Problem;
use crate::lease::Lease;

const TIME_LIMIT: Duration = Duration::from_secs(10);
const LARGEST_REPLY: usize = 1 << 20;

/// Makes one connection for each request, and follows no redirect.
#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) policy: Arc<Policy>,
    pub(crate) tls: Arc<dyn Fn() -> Arc<ClientConfig> + Send + Sync>,
    /// The parent proxy's secret. Absent from the client that fetches that secret.
    pub(crate) parent_login: Option<Arc<Lease>>,
}

pub(crate) struct Reply {
    pub(crate) status: StatusCode,
    server: String,
    body: Bytes,
}

/// A request to `url` that asks for JSON.
pub(crate) fn request(method: Method, url: &str) -> Result<Request<Bytes>, Problem> {
    let uri = Uri::try_from(url).map_err(|_| Problem::BadUrl)?;
    let host = uri.authority().map(|authority| authority.as_str()).filter(|host| !host.contains('@'));
    let host = host.filter(|_| matches!(uri.scheme_str(), Some("http" | "https"))).ok_or(Problem::BadUrl)?;
    let builder = Request::builder().header(HOST, host).header(ACCEPT, "application/json");
    let builder = builder.header(USER_AGENT, concat!("cellgate/", env!("CARGO_PKG_VERSION")));
    builder.method(method).uri(uri).body(Bytes::new()).map_err(|_| Problem::BadUrl)
}

pub(crate) fn post(url: &str, content_type: &'static str, body: String) -> Result<Request<Bytes>, Problem> {
    let mut request = request(Method::POST, url)?.map(|_| body.into());
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    Ok(request)
}

impl Client {
    pub(crate) async fn send(&self, request: Request<Bytes>) -> Result<Reply, Problem> {
        let server = request.uri().authority().map(ToString::to_string).unwrap_or_default();
        let exchange = tokio::time::timeout(TIME_LIMIT, self.route(request)).await;
        match exchange.unwrap_or_else(|_| Err("no answer within 10 seconds".into())) {
            Ok((status, body)) => Ok(Reply { status, server, body }),
            Err(error) => Err(Problem::Unreachable { server, cause: with_causes(&*error) }),
        }
    }

    async fn route(&self, request: Request<Bytes>) -> Result<(StatusCode, Bytes), BoxError> {
        let host: Host = request.uri().host().unwrap_or_default().parse()?;
        dial::refuse_metadata_host(&host)?;
        let parent = self.policy.upstream().proxy();
        let Some(parent) = parent.filter(|parent| !parent.is_bypassed_by(&host) && !dial::is_local(&host))
        else {
            return self.secure(Dialler, request).await;
        };
        let mut tunnel = Tunnel::new(format!("http://{}", parent.origin()).parse()?, Dialler);
        if let Some(login) = &self.parent_login {
            tunnel = tunnel.with_auth(login.proxy_authorization().await?);
        }
        self.secure(tunnel, request).await
    }

    async fn secure<C>(
        &self,
        mut connector: C,
        request: Request<Bytes>,
    ) -> Result<(StatusCode, Bytes), BoxError>
    where
        C: Service<Uri, Future: Send + 'static, Error: Into<BoxError>>,
        C::Response: Connection + Read + Write + Send + Unpin + 'static,
    {
        let target = dial::with_port(request.uri())?;
        if target.scheme_str() == Some("http") {
            let stream = connector.call(target).await.map_err(Into::into)?;
            return exchange(stream, request).await;
        }
        exchange(HttpsConnector::from((connector, (self.tls)())).call(target).await?, request).await
    }
}

async fn exchange(
    stream: impl Read + Write + Unpin,
    mut request: Request<Bytes>,
) -> Result<(StatusCode, Bytes), BoxError> {
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    #[expect(clippy::disallowed_methods, reason = "this is the owner's HTTP client")]
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    let reply = async move {
        let (head, body) = sender.send_request(request.map(Full::new)).await?.into_parts();
        Ok((head.status, Limited::new(body, LARGEST_REPLY).collect().await?.to_bytes()))
    };
    // The connection ends once `reply` drops the sender, and its errors surface there.
    tokio::join!(reply, connection).0
}

fn with_causes(error: &(dyn std::error::Error + 'static)) -> String {
    let mut causes: Vec<_> =
        std::iter::successors(Some(error), |error| error.source()).map(ToString::to_string).collect();
    causes.dedup();
    causes.join(": ")
}

impl Reply {
    /// A parser's own message could quote the body, so it is dropped.
    pub(crate) fn json<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        serde_json::from_slice(&self.body)
            .map_err(|_| Problem::UnexpectedReply { server: self.server.clone() })
    }

    /// `advice` is chosen by the caller. Nothing that the server wrote is repeated, as it may echo a credential.
    pub(crate) fn refusal(&self, advice: &'static str) -> Problem {
        let advice = if self.status.is_server_error() { "check that the server is healthy" } else { advice };
        Problem::Refused { server: self.server.clone(), status: self.status, advice }
    }
}
