//! One request: clear, connect and verify, inject, send, scrub.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use cellgate_vault_adapter::{KeyIssue, Outgoing, Scrubber};
use http::header::{ACCEPT_ENCODING, CONTENT_LENGTH, SEC_WEBSOCKET_EXTENSIONS};
use http::{HeaderValue, Request, Response, StatusCode, Version};
use http_body::Body;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;

use super::asked::Asked;
use super::download::{Download, Framing};
use super::ending::Ending;
use super::gathered::gather;
use super::head::{self, Upgrade};
use super::origin::{Failed, Lease, Sent, Transport};
use super::paced::Paced;
use super::scrub::{self, Offered, Scrubbed};
use super::tokens::Counter;
use super::unread::Unread;
use super::upload::Upload;
use super::{Channel, Session, issued_keys, mcp, not_http, websocket};
use crate::BoxError;
use crate::checkpoint::{Bound, Clearance, Direction, Fault, HostHeader, Kind, Refusal, RequestLine};
use crate::read::tokens::is_model_call;

/// No server closes a connection that has been idle only this long.
const STILL_FRESH: Duration = Duration::from_secs(1);
const BEFORE_CUT: Duration = Duration::from_millis(100);

type Reply = Response<Either<Paced<Download>, UnsyncBoxBody<Bytes, BoxError>>>;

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
    /// The length of its body, if it gave one.
    declared: Option<u64>,
    offered: Offered,
    websocket: Option<OnUpgrade>,
    /// Rules look into each message of its WebSocket.
    is_examined: bool,
    calls_a_model: bool,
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
                let asked =
                    Asked { line, head, body, host, upgrade, lacks_sni, window: self.window, seen: None };
                Ok(Arc::clone(checkpoint).clear(&self.connection, asked))
            }
            Err(fault) => Err(checkpoint.refuse(&self.connection, Kind::Request(line), fault)),
        };
        Box::pin(async move {
            let (refusal, asked) = match clearing {
                Err(refusal) => (refusal, None),
                Ok(clearing) => match clearing.await {
                    (Err(refusal), asked) => (refusal, Some(Box::new(asked))),
                    (Ok(clearance), asked) => match self.forward(clearance, asked).await {
                        Ok(reply) => return Ok(self.last_if_retired(reply)),
                        Err(Unanswered::Declined) => {
                            return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
                        }
                        Err(Unanswered::Lost) => return Err(Box::pin(self.lose()).await),
                        Err(Unanswered::Refused(refusal)) => (refusal, None),
                    },
                },
            };
            Ok(self.last_if_retired(own(Box::pin(self.refuse(refusal, asked.map(|asked| *asked))).await)))
        })
    }

    async fn forward(&self, clearance: Option<Clearance>, asked: Asked) -> Result<Reply, Unanswered> {
        let Asked { line, mut head, mut body, host, upgrade, seen, .. } = asked;
        let (mut is_examined, mut calls_a_model, mut filter) =
            (false, is_model_call(line.as_request()), None);
        if let Some(seen) = seen {
            let findings = &seen.examined.findings;
            (is_examined, calls_a_model) = (findings.are_about_json(), calls_a_model || seen.calls_a_model);
            filter = mcp::may_list_tools(findings).then(|| self.tool_filter(line.clone()));
            seen.held.put_back(&mut body);
        }
        if (calls_a_model || filter.is_some()) && head.headers.contains_key(ACCEPT_ENCODING) {
            head.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        if is_examined {
            head.headers.remove(SEC_WEBSOCKET_EXTENSIONS);
        }
        let websocket = head.extensions.remove::<OnUpgrade>().filter(|_| upgrade == Upgrade::WebSocket);
        let transport = match (self.is_encrypted(), self.window.is_some(), &websocket) {
            (true, true, None) if head::is_grpc(&head.headers) => Transport::TlsGrpc,
            (true, _, None) => Transport::Tls,
            (true, _, Some(_)) => Transport::TlsHttp1,
            (false, true, _) => Transport::PlainHttp2,
            (false, false, _) => Transport::PlainHttp1,
        };
        // Connect first, so that no secret is fetched for a server that fails verification.
        let (clearance, lease) = self.connect(clearance, line, transport).await?;
        let fail = |fault| clearance.fail(fault);

        let mut offered = Offered::default();
        if !clearance.terms().grants().is_empty() || scrubber(&clearance, transport).is_some() {
            let is_quiet = self.http.checkpoint.is_quiet();
            offered = scrub::ask_for_what_can_be_scanned(&mut head.headers, clearance.width(), is_quiet);
        }
        let (version, declared) = (head.version, body.size_hint().exact());
        let asker = Asker { version, declared, offered, websocket, is_examined, calls_a_model };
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
        let reply = match filter {
            Some(filter) => filter.apply(reply).map(Either::Right),
            None => reply,
        };
        let Some(issue) = issue else { return Ok(reply) };
        let withheld = Box::pin(issued_keys::withhold(&issue, clearance.origin(), reply)).await;
        Ok(own(withheld.map_err(fail)?))
    }

    fn tool_filter(&self, line: RequestLine) -> Box<mcp::Filter> {
        let (checkpoint, streams) = (Arc::clone(&self.http.checkpoint), Arc::clone(&self.http.mcp));
        Box::new(mcp::Filter { checkpoint, streams, connection: Arc::clone(&self.connection), line })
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
        clearance: Option<Clearance>,
        line: RequestLine,
        transport: Transport,
    ) -> Result<(Clearance, Lease), Refusal> {
        let Self { http, connection, .. } = self;
        // A request that cannot be repeated takes no connection much more stale than the client's own would be.
        let heard_since = self.opened.checked_sub(STILL_FRESH).filter(|_| !line.method.is_safe());
        let undecided =
            || http.checkpoint.refuse(connection, Kind::Request(line), not_http(&connection.origin));
        let clearance = clearance.ok_or_else(undecided)?;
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
        Asker { version, declared, offered, websocket, is_examined, calls_a_model }: Asker,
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
                is_examined.then(|| Arc::clone(&self.http.checkpoint)),
            )?);
            return Ok(own(response.map(|_| Full::default())));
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
        body.counter = calls_a_model.then(|| Counter::new(&self.http.checkpoint, &head.headers));
        body.refused = upload.filter(|_| !head.status.is_success());
        let is_midway = body.refused.is_some() && declared > Some(clearance.progress.bytes_out.load(Relaxed));
        let body = if is_midway && version == Version::HTTP_2 && !body.is_end_stream() {
            let gathered = Box::pin(gather(body)).await;
            Either::Right(Paced::new(gathered, clearance, Direction::ToCell).boxed_unsync())
        } else {
            Either::Left(Paced::new(body, clearance, Direction::ToCell))
        };
        Ok(Response::from_parts(head, body))
    }
}

/// A reply whose body cellgate has made.
fn own(response: Response<Full<Bytes>>) -> Reply {
    response.map(|body| Either::Right(body.map_err(|never| match never {}).boxed_unsync()))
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
