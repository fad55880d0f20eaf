//! An HTTP client for the sockets that the agent hands out.

use bytes::Bytes;
use http::header::HOST;
use http::{HeaderMap, Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Body, full};

/// A version of HTTP.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Http {
    /// HTTP/1.1.
    V1,
    /// HTTP/2.
    V2,
}

impl Http {
    /// Each version, for tests that must hold under either.
    pub const BOTH: [Self; 2] = [Self::V1, Self::V2];

    /// Its name in ALPN.
    pub fn alpn(self) -> &'static str {
        match self {
            Self::V1 => "http/1.1",
            Self::V2 => "h2",
        }
    }
}

/// A request from a line such as `GET https://api.test/`.
pub fn request(line: &str, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Request<Body> {
    let (method, url) = line.split_once(' ').unwrap();
    let builder = Request::builder().method(method).uri(url.trim());
    headers
        .iter()
        .fold(builder, |builder, (name, value)| builder.header(*name, *value))
        .body(full(body))
        .unwrap()
}

/// A whole response.
#[derive(Debug)]
pub struct Answer {
    /// Its status.
    pub status: u16,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body.
    pub body: Bytes,
    /// Its trailers, if any.
    pub trailers: HeaderMap,
}

impl Answer {
    /// Reads a response to its end.
    pub async fn read(response: Response<Incoming>) -> hyper::Result<Self> {
        let (head, body) = response.into_parts();
        let body = body.collect().await?;
        let trailers = body.trailers().cloned().unwrap_or_default();
        Ok(Self { status: head.status.as_u16(), headers: head.headers, body: body.to_bytes(), trailers })
    }

    /// The body as text.
    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    /// The body as JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// `200` for an origin's answer, or `403 host_not_allowed` for cellgate's.
    pub fn verdict(&self) -> String {
        if self.headers.contains_key("proxy-status") {
            format!("{} {}", self.status, self.json()["reason"].as_str().unwrap())
        } else {
            self.status.to_string()
        }
    }
}

/// A connection that can carry several requests.
pub struct Connection(Sender);

enum Sender {
    V1(http1::SendRequest<Body>),
    V2(http2::SendRequest<Body>),
}

impl Connection {
    /// Speaks HTTP over any stream.
    pub async fn over(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static, http: Http) -> Self {
        Self(match http {
            Http::V1 => {
                let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.unwrap();
                tokio::spawn(connection.with_upgrades());
                Sender::V1(sender)
            }
            Http::V2 => {
                let (sender, connection) =
                    http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
                tokio::spawn(connection);
                Sender::V2(sender)
            }
        })
    }

    /// Another handle on an HTTP/2 connection, for requests at the same time.
    pub fn share(&self) -> Self {
        let Sender::V2(sender) = &self.0 else { panic!("HTTP/1 has one request at a time") };
        Self(Sender::V2(sender.clone()))
    }

    /// Sends a request whose URL is absolute, and returns when the response's head has come.
    pub async fn begin(&mut self, mut request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match &mut self.0 {
            Sender::V1(sender) => {
                let url = std::mem::take(request.uri_mut());
                *request.uri_mut() = url.path_and_query().unwrap().clone().into();
                request
                    .headers_mut()
                    .entry(HOST)
                    .or_insert(url.authority().unwrap().as_str().parse().unwrap());
                sender.ready().await?;
                sender.send_request(request).await
            }
            Sender::V2(sender) => sender.send_request(request).await,
        }
    }

    /// Sends a request, and reads the whole response.
    pub async fn send(&mut self, request: Request<Body>) -> Answer {
        Answer::read(self.begin(request).await.unwrap()).await.unwrap()
    }

    /// The same, for a line such as `GET https://api.test/` with no headers or body.
    pub async fn fetch(&mut self, line: &str) -> Answer {
        self.send(request(line, &[], "")).await
    }
}
