//! A request with one reading, as the checkpoint sees it.

use std::time::Duration;

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use cellgate_policy_lang::{
    self as policy, Content, Examined, Extent, Findings, Flaw, Limit, Reason, Terms, Verb, Wanted, is_push,
};
use cellgate_vault_adapter::Vault;
use http::request::Parts;
use http_body::Body;

use super::head::{Upgrade, size_of_fields};
use super::held::{Held, MAX_PAUSE, is_compressed};
use super::overrides;
use super::telling::telling_headers;
use super::unread::Unread;
use crate::checkpoint::{
    Action, Checkpoint, Demand, Fault, Hint, HostHeader, Kind, MAX_READ, Preview, RequestLine,
};
use crate::read::tokens::{self, Estimate};

/// What hyper keeps for a request besides the bytes of its head.
const BOOKKEEPING: usize = 2048;
/// A streaming call may wait for its answer before it sends more, so the owner is asked about what has come.
const PAUSE_BEFORE_ASKING: Duration = Duration::from_secs(1);

pub(super) struct Asked {
    pub(super) line: RequestLine,
    pub(super) head: Parts,
    pub(super) body: Unread,
    pub(super) host: HostHeader,
    pub(super) upgrade: Upgrade,
    pub(super) lacks_sni: bool,
    pub(super) window: Option<u32>,
    /// Present once anything has looked past its head.
    pub(super) seen: Option<Box<Seen>>,
}

#[derive(Default)]
pub(super) struct Seen {
    pub(super) held: Held,
    pub(super) examined: Examined,
    /// A limit on tokens takes it for a call of a model.
    pub(super) calls_a_model: bool,
}

impl Asked {
    fn size_of_head(&self) -> usize {
        let target = self.head.uri.path_and_query().map_or(0, |target| target.as_str().len());
        self.head.method.as_str().len() + target + size_of_fields(&self.head.headers)
    }

    async fn whole(
        &mut self,
        pause: Duration,
        checkpoint: &Checkpoint,
    ) -> Result<Result<Bytes, Flaw>, Fault> {
        let held = &mut self.seen.get_or_insert_default().held;
        held.read_whole(&mut self.body, &self.head.headers, pause, checkpoint).await
    }

    async fn read_push(&mut self, checkpoint: &Checkpoint) -> Result<(), Fault> {
        self.seen.get_or_insert_default().held.read_push(&mut self.body, &self.head.headers, checkpoint).await
    }

    /// Of all that decides what the origin does with it, and that a retry repeats.
    fn digest(&self, body: &[u8]) -> Vec<u8> {
        let mut digest = Context::new(&SHA256);
        let labels =
            ["content-type", "content-encoding"].map(|name| header(&self.head, name).unwrap_or_default());
        let (query, headers) = (self.head.uri.query(), telling_headers(&self.head.headers));
        digest.update(format!("{query:?} {labels:?} {headers:?}").as_bytes());
        digest.update(body);
        digest.finish().as_ref().to_vec()
    }
}

fn header(head: &Parts, name: &str) -> Option<String> {
    let values = head.headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
    values.reduce(|all, next| format!("{all},{next}").into()).map(String::from)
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
        let held = self.seen.as_ref().map_or(0, |seen| seen.held.bytes().len());
        (self.size_of_head() as u64, self.body.size_hint().lower() + held as u64)
    }

    fn demand(&self) -> Option<Demand> {
        let body = self.body.size_hint().upper().and_then(|size| size.try_into().ok()).unwrap_or(usize::MAX);
        let sent_ahead = self.window.map_or(0, |window| body.min(window as usize));
        Some(Demand { received: BOOKKEEPING + self.size_of_head() + sent_ahead, body })
    }

    async fn examine(&mut self, wanted: &Wanted, checkpoint: &Checkpoint) -> Result<Findings, Fault> {
        let whole = match wanted.extent(self.line.as_request()) {
            Extent::Nothing => Some(Ok(Bytes::new())),
            Extent::Whole => Some(self.whole(MAX_PAUSE, checkpoint).await?),
            Extent::Commands => self.read_push(checkpoint).await.map(|()| None)?,
        };
        let Seen { held, examined, .. } = &mut **self.seen.get_or_insert_default();
        let body = match (&whole, &held.push) {
            (Some(Ok(bytes)), _) => policy::Body::Whole(bytes),
            (None, Some(Ok((push, _)))) => policy::Body::Commands(&push.operations),
            (Some(Err(flaw)), _) | (None, Some(Err(flaw))) => policy::Body::Unreadable(flaw.clone()),
            (None, None) => policy::Body::Unreadable(Flaw::ambiguous("The push was not read")),
        };
        let (query, header) =
            (self.head.uri.query().unwrap_or_default(), |name: &str| header(&self.head, name));
        *examined = wanted.examine(self.line.as_request(), &Content { query, header: &header, body });
        Ok(examined.findings.clone())
    }

    async fn preview(&mut self, checkpoint: &Checkpoint) -> Result<Preview, Fault> {
        let is_streaming = self.window.is_some() && self.body.size_hint().upper().is_none();
        let whole = if is_push(self.line.as_request()) {
            self.read_push(checkpoint).await.map(|()| None)?
        } else {
            self.whole(if is_streaming { PAUSE_BEFORE_ASKING } else { MAX_PAUSE }, checkpoint).await?.ok()
        };
        let mut heading = Vec::from_iter(self.head.uri.query().map(|query| format!("?{query}")));
        heading.extend(telling_headers(&self.head.headers));
        let Some(Seen { held, examined, .. }) = self.seen.as_deref() else { return Ok(Preview::default()) };
        let mut lines = examined.values.clone();
        let sent = match &held.push {
            // The ids name what the pack must hold, and git packs it anew for a retry.
            Some(Ok((push, length))) if push.operations.iter().all(|it| it.verb != Verb::PushOptions) => {
                lines.extend_from_slice(&push.updates);
                if held.decoded.is_some() { Some(held.bytes()) } else { held.bytes().get(..*length) }
            }
            _ => {
                let body = whole.as_deref().unwrap_or(held.bytes());
                if examined.findings.operations().is_empty() || held.push.is_some() {
                    let start = body.get(..MAX_READ).unwrap_or(body);
                    lines.extend(
                        (start.len() < body.len()).then(|| format!("(the body has {} bytes)", body.len())),
                    );
                    lines.push(String::from_utf8_lossy(start).into_owned());
                }
                held.is_whole().then(|| held.bytes())
            }
        };
        let Some(sent) = sent else {
            lines.insert(
                0,
                "(more of the body follows unseen, so an approval passes only the request that is held)"
                    .into(),
            );
            return Ok(Preview { heading, lines, digest: Some(fastrand::u128(..).to_le_bytes().into()) });
        };
        Ok(Preview { heading, lines, digest: Some(self.digest(sent)) })
    }

    async fn estimate(&mut self, limit: &Limit, checkpoint: &Checkpoint) -> Result<Option<Estimate>, Fault> {
        let about = |fault: Fault| Fault {
            rule: Some(limit.name.to_string()),
            explanation: format!("Limit `{}` counts tokens. {}", limit.name, fault.explanation),
            ..fault
        };
        if self.upgrade == Upgrade::WebSocket {
            let fault = Fault::new(
                Reason::LimitExceeded,
                "They cannot be reserved on a WebSocket: use plain requests.",
            );
            return Err(about(Fault { hint: Some(Box::new(Hint::WithoutUpgrade)), ..fault }));
        }
        let whole = self.whole(MAX_PAUSE, checkpoint).await?;
        let estimate = tokens::estimate(self.line.as_request(), whole.as_deref().map_err(Flaw::clone));
        let estimate = estimate.map_err(|flaw| about(flaw.into()))?;
        let seen = self.seen.get_or_insert_default();
        // On a path that is not known, only the body could show that it calls no model.
        if let Err(flaw) = whole
            && (is_compressed(&self.head.headers) || tokens::may_start_object(seen.held.bytes()))
        {
            return Err(about(flaw.into()));
        }
        seen.calls_a_model = estimate.is_some();
        Ok(estimate)
    }
}
