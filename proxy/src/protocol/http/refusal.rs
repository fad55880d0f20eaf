//! What a refused agent sees, if it speaks HTTP.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Caller, Reason, Verb, printable};
use http::header::{CONNECTION, CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode, Version};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::asked::{Asked, Seen};
use super::unread::Unread;
use super::{Http, Session, executor, tls};
use crate::checkpoint::{Connection, Explained, Hint, Refusal};
use crate::net::{Client, Opening, wait_for_first_bytes};

/// How long a refused client may take to hear why.
const PATIENCE: Duration = Duration::from_secs(10);

impl Http {
    /// Tells a refused connection why, if it turns out to speak HTTP. Any other gets a reset.
    pub(crate) async fn explain(&self, connection: &Arc<Connection>, mut client: Client, refusal: Refusal) {
        let origin = &connection.origin;
        connection.is_refused.store(true, Relaxed);
        let refusal = refusal.explained().await;
        let Ok(opening) = timeout(wait_for_first_bytes(origin.port), client.opening()).await else { return };
        let answer = async {
            match opening {
                Opening::Http1 | Opening::Http2 => {
                    answer_with(&refusal, connection, client, opening == Opening::Http2).await;
                }
                Opening::Tls { offers_http: Some(true) | None, server_name } => {
                    // The client checks the certificate against the name that it sent, whatever it dialled.
                    let name = server_name.unwrap_or_else(|| origin.host.to_string());
                    if let Ok((stream, is_http2)) = tls::accept(&self.authority, name, client).await {
                        answer_with(&refusal, connection, stream, is_http2).await;
                    }
                }
                _ => {}
            }
        };
        if timeout(PATIENCE, answer).await.is_err() {
            tracing::debug!("a refused client was too slow to hear why");
        }
    }
}

impl Session {
    /// The answer to one refused request, which a cell that floods its log must wait for. If a rule read it as git
    /// or as MCP, the answer is in that protocol, where its user will see it.
    pub(super) async fn refuse(&self, refusal: Refusal, asked: Option<Asked>) -> Response<Full<Bytes>> {
        let (refusal, connection) = (refusal.explained().await, &self.connection);
        if !refusal.delay.is_zero() {
            tokio::time::sleep(refusal.delay).await;
        }
        let plain = response(&refusal, connection, asked.as_ref().map(|asked| &asked.head.headers));
        let Some(Asked { seen: Some(seen), mut body, line, .. }) = asked else { return plain };
        let (Seen { held, examined, .. }, why) = (*seen, message(&refusal, connection));
        if let Some(Ok((push, _))) = &held.push
            && let Some(report) = push.refusal(&refusal.explanation, refusal.culprits())
        {
            drop(held);
            body.drain().await;
            return typed(StatusCode::OK, "application/x-git-receive-pack-result", report);
        }
        let is_fetch = examined.findings.operations().first().is_some_and(|it| it.verb == Verb::Fetch);
        match held.decoded {
            // git prints a refusal only if it is plain text.
            _ if is_fetch && line.target.path().ends_with("/info/refs") => {
                let (mut head, _) = plain.into_parts();
                head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
                Response::from_parts(head, Full::from(format!("{}\n", printable(&why))))
            }
            Some(Ok(body)) if examined.findings.is_mcp() => {
                self.http.mcp.refuse(&connection.origin, &line.target, &body, &why).unwrap_or(plain)
            }
            _ => plain,
        }
    }
}

pub(super) fn typed(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

fn message(refusal: &Explained, Connection { origin, .. }: &Connection) -> String {
    let next_step = if refusal.recorded.is_some_and(|(reason, _)| reason.is_for_want_of_a_rule()) {
        let host = if origin.port == 443 { origin.host.to_string() } else { origin.to_string() };
        // A rule for the whole host would undo the conditions that this missed.
        let ask = match refusal.hint.as_deref() {
            Some(Hint::Culprits(_)) => String::new(),
            _ => format!(" If you need it, ask the owner to run `cellgate allow {host}`."),
        };
        format!("{ask} http://cellgate.internal/policy lists what this cell may reach.")
    } else {
        String::new()
    };
    format!("cellgate refused this, not the service. {}{next_step}", refusal.explanation)
}

fn response(
    refusal: &Explained,
    connection @ Connection { caller, origin, .. }: &Connection,
    asked: Option<&HeaderMap>,
) -> Response<Full<Bytes>> {
    let (reason, seq) = refusal.recorded.unzip();
    let (status, proxy_error) = status(reason);
    let reason = reason.map_or("log_unavailable", Reason::as_str);
    let program = match caller {
        Caller::Known(program) => program.path.to_string_lossy(),
        _ => "unknown".into(),
    };
    let mut body = serde_json::json!({
        "reason": reason,
        "program": program,
        "host": origin.host.to_string(),
        "port": origin.port,
        "seq": seq,
        "message": message(refusal, connection),
    });
    // kubectl and Helm print only the message of a `Status`.
    let agent = asked.and_then(|headers| headers.get(USER_AGENT)?.to_str().ok()).unwrap_or_default();
    if let Some(fields) =
        body.as_object_mut().filter(|_| agent.contains(" kubernetes/") || agent.starts_with("Helm/"))
    {
        let status = [("apiVersion", "v1"), ("kind", "Status"), ("status", "Failure")];
        fields.extend(status.map(|(name, value)| (name.to_owned(), value.into())));
    }

    let mut response = typed(status, "application/json", format!("{body}\n"));
    match refusal.hint.as_deref() {
        Some(Hint::RetryAfter(wait)) => {
            *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            response.headers_mut().insert(RETRY_AFTER, wait.as_secs().into());
        }
        // Codex takes this status, and no other, for its cue to send plain requests at once.
        Some(Hint::WithoutUpgrade) => *response.status_mut() = StatusCode::UPGRADE_REQUIRED,
        Some(Hint::Culprits(_)) | None => {}
    }
    if let Ok(value) = HeaderValue::try_from(format!("cellgate; error={proxy_error}; details=\"{reason}\"")) {
        response.headers_mut().insert("proxy-status", value);
    }
    response
}

/// The status, and the nearest of RFC 9209's error types.
fn status(reason: Option<Reason>) -> (StatusCode, &'static str) {
    match reason {
        None | Some(Reason::SecretUnavailable) => (StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_error"),
        Some(Reason::UpstreamUntrusted) => (StatusCode::BAD_GATEWAY, "tls_certificate_error"),
        Some(reason) if reason.is_error() => (StatusCode::BAD_GATEWAY, "destination_unavailable"),
        Some(Reason::PrivateAddress) => (StatusCode::FORBIDDEN, "destination_ip_prohibited"),
        Some(_) => (StatusCode::FORBIDDEN, "http_request_denied"),
    }
}

/// Answers what has been asked so far and closes, so that each retry is a new flow with its own record.
async fn answer_with(
    refusal: &Explained,
    connection: &Arc<Connection>,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    is_http2: bool,
) {
    let answered = Notify::new();
    let service = service_fn(|request: Request<Incoming>| {
        let mut response = response(refusal, connection, Some(request.headers()));
        if request.version() < Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let (head, body) = request.into_parts();
        drop(Unread::new(&head, body, connection));
        answered.notify_one();
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let ended = if is_http2 {
        let (executor, streams) = executor::in_this_task();
        let served = async {
            let mut served =
                pin!(http2::Builder::new(executor).serve_connection(TokioIo::new(stream), service));
            tokio::select! {
                biased;
                // GOAWAY leaves ahead of the answer, so that the client's next try is a new decision.
                () = answered.notified() => {
                    served.as_mut().graceful_shutdown();
                    served.await
                }
                ended = &mut served => ended,
            }
        };
        Box::pin(streams.run_beside(served)).await
    } else {
        http1::Builder::new().half_close(true).serve_connection(TokioIo::new(stream), service).await
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a refused client did not stay to hear why");
    }
}
