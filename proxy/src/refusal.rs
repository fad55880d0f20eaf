//! What a refused agent sees. Every refusal is rendered here.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use cellgate_audit::Written;
use cellgate_policy_lang::{Caller, Reason};
use http::header::{CONNECTION, CONTENT_TYPE, EXPECT};
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::client::Client;
use crate::fault::Fault;
use crate::flow::Subject;
use crate::intercept::end_tls;
use crate::opening::Opening;
use crate::tasks::Tasks;
use crate::{Proxy, pace};

/// How long a refused client may take to hear why.
const PATIENCE: Duration = Duration::from_secs(10);

/// A refusal that is in the log, or that the log's failure caused.
#[derive(Clone)]
pub(crate) struct Refusal {
    subject: Arc<Subject>,
    recorded: Option<(Reason, u64)>,
    explanation: Arc<str>,
    /// Slows a cell that floods its log.
    delay: Duration,
}

impl Refusal {
    pub(crate) fn recorded(subject: &Arc<Subject>, fault: Fault, written: &Written, delay: Duration) -> Self {
        let recorded = Some((fault.reason, written.seq()));
        Self { subject: Arc::clone(subject), recorded, explanation: fault.explanation.into(), delay }
    }

    pub(crate) fn unrecorded(subject: &Arc<Subject>) -> Self {
        let explanation = "The log cannot be written, and nothing passes without its record. \
                           The owner could make room for it and start the cell again.";
        Self {
            subject: Arc::clone(subject),
            recorded: None,
            explanation: explanation.into(),
            delay: Duration::ZERO,
        }
    }

    pub(crate) async fn paced_response(&self) -> Response<Full<Bytes>> {
        pace::wait(self.delay).await;
        self.response()
    }

    fn response(&self) -> Response<Full<Bytes>> {
        let reason = self.recorded.map_or("log_unavailable", |(reason, _)| reason.as_str());
        let (status, proxy_error) = self.status();
        let program = match &self.subject.caller {
            Caller::Known(program) => program.path.to_string_lossy(),
            _ => "unknown".into(),
        };
        let body = serde_json::json!({
            "reason": reason,
            "program": program,
            "host": self.subject.origin.host.to_string(),
            "port": self.subject.origin.port,
            "seq": self.recorded.map(|(_, seq)| seq),
            "message": format!("cellgate refused this, not the service. {}", self.explanation),
        });

        let mut response = Response::new(Full::from(format!("{body}\n")));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Ok(value) =
            HeaderValue::try_from(format!("cellgate; error={proxy_error}; details=\"{reason}\""))
        {
            response.headers_mut().insert("proxy-status", value);
        }
        response
    }

    /// The status, and the nearest of RFC 9209's error types.
    fn status(&self) -> (StatusCode, &'static str) {
        match self.recorded.map(|(reason, _)| reason) {
            None | Some(Reason::SecretUnavailable) => {
                (StatusCode::SERVICE_UNAVAILABLE, "proxy_internal_error")
            }
            Some(Reason::UpstreamUntrusted) => (StatusCode::BAD_GATEWAY, "tls_certificate_error"),
            Some(reason) if reason.is_error() => (StatusCode::BAD_GATEWAY, "destination_unavailable"),
            Some(Reason::PrivateAddress) => (StatusCode::FORBIDDEN, "destination_ip_prohibited"),
            Some(_) => (StatusCode::FORBIDDEN, "http_request_denied"),
        }
    }
}

/// Tells a refused flow why, if it turns out to speak HTTP. Any other gets a reset.
pub(crate) async fn explain(proxy: Arc<Proxy>, mut client: Client, refusal: Refusal) {
    let Subject { origin, tasks, is_refused, .. } = &*refusal.subject;
    is_refused.store(true, Relaxed);
    let Ok(opening) = timeout(wait_for_first_bytes(origin.port), client.opening()).await else { return };
    let answer = async {
        match opening {
            Opening::Http1 | Opening::Http2 => {
                answer_with(&refusal, tasks, client, opening == Opening::Http2).await;
            }
            Opening::Tls { offers_http: Some(true) | None, server_name } => {
                // The client checks the certificate against the name that it sent, whatever it dialled.
                let name = server_name.unwrap_or_else(|| origin.host.to_string());
                if let Ok((stream, is_http2)) = end_tls(&proxy.authority, &name, client).await {
                    answer_with(&refusal, tasks, stream, is_http2).await;
                }
            }
            _ => {}
        }
    };
    timeout(PATIENCE, answer).await.unwrap_or_default();
}

/// Silence means either a client that is still loading its roots or a protocol whose server speaks first.
pub(crate) fn wait_for_first_bytes(port: u16) -> Duration {
    match port {
        80 | 443 | 8443 => PATIENCE,
        // FTP, SSH, SMTP, POP3, IMAP, mail submission, MySQL
        21 | 22 | 25 | 110 | 143 | 587 | 3306 => Duration::ZERO,
        _ => Duration::from_secs(1),
    }
}

/// Answers what has been asked so far and closes, so that each retry is a new flow with its own record.
async fn answer_with(
    refusal: &Refusal,
    tasks: &Tasks,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    is_http2: bool,
) {
    let answered = Notify::new();
    let service = service_fn(|request: Request<Incoming>| {
        let mut response = refusal.response();
        if request.version() < Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        discard_body(tasks, request);
        answered.notify_one();
        std::future::ready(Ok::<_, Infallible>(response))
    });
    let ended = if is_http2 {
        let connection = http2::Builder::new(tasks.clone()).serve_connection(TokioIo::new(stream), service);
        tokio::pin!(connection);
        tokio::select! {
            ended = &mut connection => ended,
            () = answered.notified() => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        }
    } else {
        http1::Builder::new().half_close(true).serve_connection(TokioIo::new(stream), service).await
    };
    if let Err(error) = ended {
        tracing::debug!(%error, "a refused client did not stay to hear why");
    }
}

/// Reads a refused request's body away. Most clients look at the response only once they have sent it all.
pub(crate) fn discard_body(tasks: &Tasks, request: Request<Incoming>) {
    if request.body().is_end_stream() || request.headers().contains_key(EXPECT) {
        return;
    }
    let mut body = request.into_body();
    tasks.spawn(timeout(PATIENCE, async move { while let Some(Ok(_)) = body.frame().await {} }));
}
