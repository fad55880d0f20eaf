//! One request: clear, connect and verify, inject, send, scrub.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Reason, Terms};
use cellgate_vault_adapter::{KeyIssue, Outgoing, Scrubber, Vault};
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{Request, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use super::download::{Download, Framing};
use super::ending::Ending;
use super::head::{self, Upgrade, size_of_fields};
use super::origin::{Failed, Lease, Sent, Transport};
use super::paced::Paced;
use super::refusal::paced_response;
use super::scrub::{self, Offered, Scrubbed};
use super::unread::Unread;
use super::upload::Upload;
use super::{Channel, Session, issued_keys, not_http, overrides, websocket};
use crate::BoxError;
use crate::checkpoint::{
    Action, Bound, Clearance, Demand, Direction, Fault, HostHeader, Kind, Refusal, RequestLine,
};

/// What hyper keeps for a request besides the bytes of its head.
const BOOKKEEPING: usize = 2048;
/// No server closes a connection that has been idle only this long.
const STILL_FRESH: Duration = Duration::from_secs(1);
const BEFORE_CUT: Duration = Duration::from_millis(100);

type Reply = Response<Either<Paced<Download>, Full<Bytes>>>;

/// Why a request has no response from its origin.
enum Unanswered {
    Refused(Refusal),
    /// In these two the client gets what it would have got from the origin, so that it retries as it would have.
    Declined,
    Lost,
}

impl From<Refusal> for Unanswered {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// What a response must suit.
struct Asker {
    version: Version,
    offered: Offered,
    websocket: Option<OnUpgrade>,
}

/// A request with one reading, as the checkpoint sees it.
struct Asked {
    line: RequestLine,
    head: Parts,
    body: Unread,
    host: HostHeader,
    upgrade: Upgrade,
    lacks_sni: bool,
    window: Option<u32>,
}

impl Session {
    /// The future is boxed, since it is large and is moved several times on its way into a task.
    pub(super) fn exchange(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Pin<Box<impl Future<Output = Result<Reply, BoxError>>>> {
        let (mut head, body) = request.into_parts();
        let body = Unread::new(&head, body, &self.connection);
        let line = RequestLine {
            method: head.method.clone(),
            target: head.uri.clone(),
            encrypted: self.is_encrypted(),
        };
        let checkpoint = &self.http.checkpoint;
        let clearing = match head::normalize(&mut head, &self.connection.origin) {
            Ok((host, upgrade)) => {
                let lacks_sni = matches!(self.channel, Channel::Tls(None));
                let asked = Asked { line, head, body, host, upgrade, lacks_sni, window: self.window };
                Ok(Arc::clone(checkpoint).clear(&self.connection, asked))
            }
            Err(fault) => Err(checkpoint.refuse(&self.connection, Kind::Request(line), fault)),
        };
        Box::pin(async move {
            let refusal = match clearing {
                Err(refusal) => refusal,
                Ok(clearing) => match self.forward(clearing.await).await {
                    Ok(reply) => return Ok(reply),
                    Err(Unanswered::Declined) => {
                        return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
                    }
                    Err(Unanswered::Lost) => return Err(Box::pin(self.lose()).await),
                    Err(Unanswered::Refused(refusal)) => refusal,
                },
            };
            Ok(Box::pin(paced_response(&self.connection, refusal)).await.map(Either::Right))
        })
    }

    async fn forward(
        &self,
        (cleared, asked): (Result<Option<Clearance>, Refusal>, Asked),
    ) -> Result<Reply, Unanswered> {
        let Asked { line, mut head, body, host, upgrade, .. } = asked;
        let websocket = head.extensions.remove::<OnUpgrade>().filter(|_| upgrade == Upgrade::WebSocket);
        let transport = match (self.is_encrypted(), self.window.is_some(), &websocket) {
            (true, true, None) if head::is_grpc(&head.headers) => Transport::TlsGrpc,
            (true, _, None) => Transport::Tls,
            (true, _, Some(_)) => Transport::TlsHttp1,
            (false, true, _) => Transport::PlainHttp2,
            (false, false, _) => Transport::PlainHttp1,
        };
        // Connect first, so that no secret is fetched for a server that fails verification.
        let (clearance, lease) = self.connect(cleared, line, transport).await?;
        let fail = |fault| clearance.fail(fault);

        let mut offered = Offered::default();
        if !clearance.terms().grants().is_empty() || scrubber(&clearance, transport).is_some() {
            let is_quiet = self.http.checkpoint.is_quiet();
            offered = scrub::ask_for_what_can_be_scanned(&mut head.headers, clearance.width(), is_quiet);
        }
        let asker = Asker { version: head.version, offered, websocket };
        let mut request = Request::from_parts(head, Upload::new(body, &clearance));
        if lease.is_http1() {
            Upload::await_continue(&mut request);
        }
        let request = match self.bind(&clearance, &host, &lease).map_err(fail)? {
            Some(bound) => bound.inject(&self.http.checkpoint, request).await.map_err(fail)?,
            None => request.map(Outgoing::unchanged),
        };
        let issue = request.extensions().get::<KeyIssue>().cloned().map(Box::new);
        let sent = self.http.origins.send(&self.http.checkpoint, &clearance, transport, lease, request).await;
        let sent = sent.map_err(|failed| {
            let (fault, unanswered) = match failed {
                Failed::Otherwise(fault) => return fail(fault).into(),
                Failed::Declined(fault) if self.window.is_some() => (fault, Unanswered::Declined),
                Failed::Declined(fault) | Failed::Lost(fault) => (fault, Unanswered::Lost),
            };
            fail(fault);
            unanswered
        })?;
        let reply =
            self.reply(&clearance, scrubber(&clearance, transport), asker, sent).await.map_err(fail)?;
        let Some(issue) = issue else { return Ok(reply) };
        let withheld = Box::pin(issued_keys::withhold(&issue, clearance.origin(), reply)).await;
        Ok(withheld.map_err(fail)?.map(Either::Right))
    }

    /// Clients retry on a lost connection, but not on a reset stream. So if this request is the only one on its
    /// HTTP/2 connection, that is cut, once the client has had a moment to finish sending.
    async fn lose(self: &Arc<Self>) -> BoxError {
        if self.window.is_some() {
            tokio::time::sleep(BEFORE_CUT).await;
            // The connection's own task holds the session, and so does each request until it has a transfer.
            if Arc::strong_count(self) == 2 && self.connection.under_way().is_empty() {
                self.hang_up.notify_one();
                std::future::pending::<()>().await;
            }
        }
        Ending::Close.into()
    }

    async fn connect(
        &self,
        cleared: Result<Option<Clearance>, Refusal>,
        line: RequestLine,
        transport: Transport,
    ) -> Result<(Clearance, Lease), Refusal> {
        let Self { http, connection, .. } = self;
        // A request that cannot be repeated takes no connection much more stale than the client's own would be.
        let heard_since = self.opened.checked_sub(STILL_FRESH).filter(|_| !line.method.is_safe());
        let undecided =
            || http.checkpoint.refuse(connection, Kind::Request(line), not_http(&connection.origin));
        let clearance = cleared?.ok_or_else(undecided)?;
        let spare = self.spare.lock().take();
        let lease = http.origins.lease(&clearance, transport, spare, heard_since).await;
        let lease = lease.map_err(|fault| clearance.fail(fault))?;
        Ok((clearance, lease))
    }

    /// `None` if the request gets no secret.
    fn bind<'a>(
        &self,
        clearance: &'a Clearance,
        host: &HostHeader,
        lease: &Lease,
    ) -> Result<Option<Bound<'a>>, Fault> {
        if clearance.terms().grants().is_empty() {
            return Ok(None);
        }
        match (&self.channel, lease.verified()) {
            (Channel::Tls(Some(sni)), Some(verified)) => {
                Bound::over_tls(clearance, sni, host, verified).map(Some)
            }
            _ => Bound::in_plaintext(clearance, host).map(Some),
        }
    }

    async fn reply(
        &self,
        clearance: &Clearance,
        scrubber: Option<Arc<Scrubber>>,
        Asker { version, offered, websocket }: Asker,
        Sent { mut response, lease, upload }: Sent,
    ) -> Result<Reply, Fault> {
        clearance.progress.status.store(response.status().as_u16(), Relaxed);
        if response.status() == StatusCode::UNAUTHORIZED {
            clearance.snapshot().vault.rejected(clearance.terms());
        }
        if let Some(scrubber) = &scrubber {
            clearance.progress.scrubbed.fetch_add(scrub::head(scrubber, &mut response), Relaxed);
        }

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.connection.tasks.spawn(websocket::accept(
                websocket,
                &mut response,
                Arc::clone(clearance),
                scrubber,
            )?);
            return Ok(response.map(|_| Either::Right(Full::default())));
        }
        let (mut head, body) = response.into_parts();
        let is_unframed = lease.is_http1()
            && !body.is_end_stream()
            && head::is_unframed(&head.headers, clearance.origin())?;
        let body = match scrubber.filter(|_| !body.is_end_stream()) {
            Some(scrubber) => {
                let checkpoint = &self.http.checkpoint;
                Either::Right(Scrubbed::new(&mut head, body, offered, scrubber, clearance, checkpoint).await?)
            }
            None => Either::Left(body),
        };
        let framing = match version {
            Version::HTTP_2 => Framing::Marked,
            _ if is_unframed => Framing::AsTheOrigin,
            Version::HTTP_10 if !head.headers.contains_key(CONTENT_LENGTH) => Framing::Close,
            _ => Framing::Marked,
        };
        head::prepare_response(&mut head, framing == Framing::AsTheOrigin);
        let mut body = Download::new(body, Arc::clone(clearance), lease, framing);
        body.refused = upload.filter(|_| !head.status.is_success());
        Ok(Response::from_parts(head, Either::Left(Paced::new(body, clearance, Direction::ToCell))))
    }
}

/// Covers every secret bound to this host, whichever rule allowed the request: what one request
/// stored there, another could read back.
fn scrubber(clearance: &Clearance, transport: Transport) -> Option<Arc<Scrubber>> {
    let (vault, host) = (&clearance.snapshot().vault, &clearance.origin().host);
    match transport.forwarder(clearance) {
        Some(_) => vault.scrubber_via_parent(host),
        None => vault.scrubber(host),
    }
}

impl Asked {
    fn size_of_head(&self) -> usize {
        let target = self.head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        self.head.method.as_str().len() + target + size_of_fields(&self.head.headers)
    }
}

impl Action for Asked {
    fn kind(&self) -> Kind {
        Kind::Request(self.line.clone())
    }

    fn other_methods(&self) -> Result<Vec<String>, Fault> {
        overrides::other_methods(&self.head)
    }

    fn screen(&self, vault: &Vault, terms: &Terms) -> Result<(), Fault> {
        if self.lacks_sni && !terms.grants().is_empty() {
            return Err(Fault::host_mismatch(terms.origin(), "TLS server name, which is missing,"));
        }
        vault.screen(terms, &self.head).map_err(|foreign| Fault {
            rule: Some(terms.rule().to_owned()),
            ..Fault::new(Reason::ForeignCredential, foreign.to_string())
        })
    }

    fn size(&self) -> (u64, u64) {
        (self.size_of_head() as u64, self.body.size_hint().lower())
    }

    fn demand(&self) -> Option<Demand> {
        let body = self.body.size_hint().upper().and_then(|size| size.try_into().ok()).unwrap_or(usize::MAX);
        let sent_ahead = self.window.map_or(0, |window| body.min(window as usize));
        Some(Demand { received: BOOKKEEPING + self.size_of_head() + sent_ahead, body })
    }
}
