//! One request: decide, record, dial and verify, inject, scrub.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use cellgate_policy_lang::{Denial, Permit, Reason};
use cellgate_vault_adapter::Scrubber;
use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;

use super::download::Download;
use super::head::{self, Upgrade};
use super::{Transport, Upload, websocket};
use crate::approval::{Halt, Pass};
use crate::budget::{Budget, size_of_fields};
use crate::fault::Fault;
use crate::flow::Subject;
use crate::journal::{Attempt, Clearance, RequestLine, Unwritten};
use crate::refusal::{Refusal, discard_body};
use crate::regime::Regime;
use crate::scrub::{Offered, Scrubbed};
use crate::upstream::{Lease, Spare, Wire};
use crate::{Proxy, scrub};

type Reply = Response<Either<Download, Full<Bytes>>>;

/// One connection from the cell.
pub(super) struct Session {
    pub(super) proxy: Arc<Proxy>,
    pub(super) subject: Arc<Subject>,
    pub(super) transport: Transport,
    pub(super) has_spoken_http: AtomicBool,
    spare: Mutex<Option<Spare>>,
}

/// How a request that is allowed is to travel.
struct Passage {
    regime: Arc<Regime>,
    budget: Budget,
    wire: Wire,
    websocket: Option<OnUpgrade>,
    offered: Offered,
}

impl Session {
    pub(super) fn new(
        proxy: Arc<Proxy>,
        subject: Arc<Subject>,
        transport: Transport,
        spare: Option<Spare>,
    ) -> Self {
        Self { proxy, subject, transport, has_spoken_http: false.into(), spare: Mutex::new(spare) }
    }

    /// Decides and records before it returns: hyper drops the future unpolled if the client has gone.
    /// The future is boxed, since it is large and is moved several times on its way into a task.
    pub(super) fn exchange(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Pin<Box<impl Future<Output = Result<Reply, Infallible>>>> {
        self.has_spoken_http.store(true, Relaxed);
        let (mut head, body) = request.into_parts();
        let (method, target, encrypted) = (head.method.clone(), head.uri.clone(), self.transport.encrypted);
        let attempt = Attempt::request(&self.subject, RequestLine { method, target, encrypted });
        let decided = match head::normalize(&mut head, &self.subject.origin) {
            Ok(upgrade) => {
                self.clear(attempt, &mut head, &body, upgrade, None).map_err(|halt| (halt, upgrade))
            }
            Err(fault) => Err((Halt::Refused(self.proxy.journal.refuse(&attempt, fault)), Upgrade::None)),
        };
        Box::pin(async move {
            let cleared = match decided {
                Ok(cleared) => Ok(cleared),
                Err((Halt::Refused(refusal), _)) => Err(refusal),
                Err((Halt::Held(waiter), upgrade)) => {
                    let attempt = waiter.attempt().clone();
                    Box::pin(
                        waiter.settle(|pass| self.clear(attempt.clone(), &mut head, &body, upgrade, pass)),
                    )
                    .await
                }
            };
            let request = Request::from_parts(head, body);
            match self.forward(cleared, request).await {
                Ok(reply) => Ok(reply),
                Err(refusal) => Ok(refusal.paced_response().await.map(Either::Right)),
            }
        })
    }

    fn clear(
        &self,
        attempt: Attempt,
        head: &mut Parts,
        body: &Incoming,
        upgrade: Upgrade,
        pass: Option<Pass>,
    ) -> Result<(Unwritten, Passage), Halt> {
        let refuse = |fault| Halt::Refused(self.proxy.journal.refuse(&attempt, fault));
        let in_force = self.proxy.in_force.read();
        let regime = Arc::clone(in_force.regime().map_err(refuse)?);
        let decided = self.authorize(&regime, head.method.as_str(), head);
        let mut overrides = Vec::new();
        if decided.as_ref().err().is_none_or(|denial| denial.reason() == Reason::AwaitingApproval) {
            overrides = self.authorize_method_overrides(&regime, head).map_err(refuse)?;
        }
        let (permit, pass) = match decided {
            Ok(permit) => (permit, None),
            Err(denial) => self
                .proxy
                .approvals
                .consult(&attempt, denial, pass)
                .map(|(permit, pass)| (permit, Some(pass)))?,
        };
        if !overrides.iter().all(|other| other.has_same_terms(&permit)) {
            return Err(refuse(second_method("which the policy gives other terms")));
        }
        let budget = self.screen(&regime, &permit, head, body).map_err(refuse)?;
        let unwritten = self.proxy.journal.clear(attempt, permit, pass).map_err(Halt::Refused)?;
        drop(in_force);

        let websocket = head.extensions.remove::<OnUpgrade>().filter(|_| upgrade == Upgrade::WebSocket);
        let wire = match (self.transport.encrypted, self.transport.is_http2, &websocket) {
            (true, _, None) => Wire::Tls,
            (true, _, Some(_)) => Wire::TlsHttp1,
            (false, true, _) => Wire::PlainHttp2,
            (false, false, _) => Wire::PlainHttp1,
        };
        let will_be_scrubbed =
            !unwritten.permit().grants().is_empty() || self.scrubber(&regime, wire).is_some();
        let offered = if will_be_scrubbed {
            scrub::ask_for_what_can_be_scanned(&mut head.headers)
        } else {
            Offered::default()
        };
        Ok((unwritten, Passage { regime, budget, wire, websocket, offered }))
    }

    fn authorize(&self, regime: &Regime, method: &str, head: &Parts) -> Result<Permit, Denial> {
        let request = cellgate_policy_lang::Request {
            method,
            path: head.uri.path(),
            encrypted: self.transport.encrypted,
        };
        regime.policy.authorize_request(&self.subject.caller, &self.subject.origin, &request)
    }

    /// An origin that honours such a header and one that ignores it must both be within the policy.
    /// The permits are only for comparing with the request's own.
    fn authorize_method_overrides(&self, regime: &Regime, head: &Parts) -> Result<Vec<Permit>, Fault> {
        let authorize = |method: Result<String, Fault>| {
            self.authorize(regime, &method?, head).or_else(|denial| match denial.into_question()? {
                question if question.is_about_connection() => Ok(question.approved()),
                _ => Err(second_method("and the owner would be asked about only one")),
            })
        };
        head::method_overrides(&head.headers).map(authorize).collect()
    }

    /// The checks that no rule and no approval lifts.
    fn screen(
        &self,
        regime: &Regime,
        permit: &Permit,
        head: &Parts,
        body: &Incoming,
    ) -> Result<Budget, Fault> {
        if !permit.grants().is_empty() && !self.transport.names_host {
            return Err(Fault::host_mismatch(&self.subject.origin, "TLS server name, which is missing,"));
        }
        regime.vault.screen(permit, head).map_err(|foreign| Fault {
            rule: Some(permit.rule().to_owned()),
            ..Fault::new(Reason::ForeignCredential, foreign.to_string())
        })?;

        let budget = self.proxy.budgets.of(permit);
        let target = head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        budget.spend(
            || head.method.as_str().len() + target + size_of_fields(&head.headers),
            body.size_hint().lower(),
        )?;
        Ok(budget)
    }

    async fn forward(
        &self,
        cleared: Result<(Unwritten, Passage), Refusal>,
        request: Request<Incoming>,
    ) -> Result<Reply, Refusal> {
        // Connect first, so that no secret is fetched for a server that fails verification.
        let (clearance, passage, lease) = match self.connect(cleared).await {
            Ok(connected) => connected,
            Err(refusal) => {
                discard_body(&self.subject.tasks, request);
                return Err(refusal);
            }
        };
        let fail = |fault| clearance.fail(fault);
        let mut request = request.map(|body| Upload::new(body, &clearance, &passage.budget));
        if lease.is_http1() {
            Upload::await_continue(&mut request);
        }
        let Regime { vault, upstreams, .. } = &*passage.regime;
        let request = vault.inject(clearance.permit(), request).await.map_err(|error| fail(error.into()))?;
        let (response, lease) =
            upstreams.send(&clearance, passage.wire, lease, request).await.map_err(fail)?;
        self.reply(Arc::clone(&clearance), passage, lease, response).await.map_err(fail)
    }

    async fn connect(
        &self,
        cleared: Result<(Unwritten, Passage), Refusal>,
    ) -> Result<(Arc<Clearance>, Passage, Lease), Refusal> {
        let (unwritten, passage) = cleared?;
        let clearance = unwritten.written().await?;
        let spare = self.spare.lock().take();
        let lease = passage.regime.upstreams.lease(&clearance, passage.wire, spare).await;
        let lease = lease.map_err(|fault| clearance.fail(fault))?;
        Ok((clearance, passage, lease))
    }

    async fn reply(
        &self,
        clearance: Arc<Clearance>,
        passage: Passage,
        lease: Lease,
        mut response: Response<Incoming>,
    ) -> Result<Reply, Fault> {
        let Passage { regime, budget, wire, websocket, offered } = passage;
        clearance.outcome.status.store(response.status().as_u16(), Relaxed);
        if response.status() == StatusCode::UNAUTHORIZED {
            regime.vault.rejected(clearance.permit());
        }
        let scrubber = self.scrubber(&regime, wire);
        if let Some(scrubber) = &scrubber {
            clearance.outcome.scrubbed.fetch_add(scrub::head(scrubber, &mut response), Relaxed);
        }

        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let relay = websocket::accept(websocket, &mut response, clearance, budget, scrubber)?;
            self.subject.tasks.spawn(relay);
            return Ok(response.map(|_| Either::Right(Full::default())));
        }
        let (mut head, body) = response.into_parts();
        let body = match scrubber.filter(|_| !body.is_end_stream()) {
            Some(scrubber) => Either::Right(
                Scrubbed::new(&mut head.headers, body, offered, scrubber, clearance.origin()).await?,
            ),
            None => Either::Left(body),
        };
        head::prepare_response(&mut head);
        Ok(Response::from_parts(head, Either::Left(Download::new(body, clearance, lease))))
    }

    /// Covers every secret bound to this host, whichever rule allowed the request: what one request
    /// stored there, another could read back.
    fn scrubber(&self, regime: &Regime, wire: Wire) -> Option<Arc<Scrubber>> {
        let origin = &self.subject.origin;
        match regime.upstreams.forwarder_for(origin, wire) {
            Some(_) => regime.vault.scrubber_via_parent(&origin.host),
            None => regime.vault.scrubber(&origin.host),
        }
    }
}

fn second_method(trouble: &str) -> Fault {
    let why = format!(
        "A header gives this request a second method, {trouble}. Send it with the method that it means."
    );
    Fault::new(Reason::AmbiguousRequest, why)
}
