//! Speaks MCP on a rule's behalf: a refusal becomes an error that the model reads, and a list of tools shows only
//! those that may be called.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use cellgate_policy_lang::{self as policy, Findings, McpCall, Origin, Verb, mcp_calls};
use futures_util::stream;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::{Response, StatusCode, Uri};
use http_body::{Body, Frame};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::buffer::Spare;
use super::head::is_event_stream;
use super::refusal::typed;
use crate::BoxError;
use crate::checkpoint::{Checkpoint, Connection, RequestLine};
use crate::read::events::{Event, Events};
use crate::read::tool_list;

/// In the range that JSON-RPC leaves to servers, and that MCP does not use.
const REFUSED: i32 = -32090;
const MAX_QUEUED: usize = 64;

/// The open streams of the older transport, which is where its clients look for answers. By where they post.
#[derive(Default)]
pub(super) struct Streams(Mutex<HashMap<(Origin, String), mpsc::Sender<Bytes>>>);

/// One response on its way to the cell.
pub(super) struct Filter {
    pub(super) checkpoint: Arc<Checkpoint>,
    pub(super) streams: Arc<Streams>,
    pub(super) connection: Arc<Connection>,
    /// Its target is where the client posts its calls.
    pub(super) line: RequestLine,
}

struct Filtering<B> {
    filter: Filter,
    body: Option<B>,
    is_stream: bool,
    events: Events,
    memory: Spare,
    /// Part of an event that was too large to hold has gone ahead.
    is_amid_event: bool,
    refusals: (mpsc::Sender<Bytes>, mpsc::Receiver<Bytes>),
}

/// Whether the response to a request could hold a list of tools.
pub(super) fn may_list_tools(findings: &Findings) -> bool {
    findings
        .operations()
        .iter()
        .any(|it| it.verb == Verb::Mcp && matches!(&*it.name, "tools/list" | "listen"))
}

impl Streams {
    /// `None` if nothing in `body` awaits an answer.
    pub(super) fn refuse(
        &self,
        origin: &Origin,
        target: &Uri,
        body: &[u8],
        why: &str,
    ) -> Option<Response<Full<Bytes>>> {
        let (calls, is_batch) = mcp_calls(body)?;
        let answer = |McpCall { id, is_tool }| match is_tool {
            true => {
                let result = json!({"resultType": "complete", "content": [{"type": "text", "text": why}], "isError": true});
                json!({"jsonrpc": "2.0", "id": id, "result": result})
            }
            false => json!({"jsonrpc": "2.0", "id": id, "error": {"code": REFUSED, "message": why}}),
        };
        let answers: Vec<Value> = calls.into_iter().map(answer).collect();
        let first = answers.first()?.to_string();
        let Some(stream) = self.0.lock().get(&key(origin, target)).filter(|it| !it.is_closed()).cloned()
        else {
            let json = if is_batch { Value::from(answers).to_string() } else { first };
            return Some(typed(StatusCode::OK, "application/json", json));
        };
        let events: String =
            answers.iter().map(|answer| format!("event: message\ndata: {answer}\n\n")).collect();
        stream.try_send(events.into()).ok()?;
        Some(typed(StatusCode::ACCEPTED, "text/plain", "Accepted"))
    }
}

/// A session is named in the query, or else in the path.
fn key(origin: &Origin, target: &Uri) -> (Origin, String) {
    (origin.clone(), target.query().unwrap_or(target.path()).to_owned())
}

impl Filter {
    pub(super) fn apply<B>(self, response: Response<B>) -> Response<UnsyncBoxBody<Bytes, BoxError>>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + Unpin + 'static,
    {
        let (mut head, body) = response.into_parts();
        let body = body.map_err(Into::into);
        if head.status != StatusCode::OK || head.headers.contains_key(CONTENT_ENCODING) {
            return Response::from_parts(head, body.boxed_unsync());
        }
        head.headers.remove(CONTENT_LENGTH);
        let filtering = Filtering {
            filter: self,
            body: Some(body),
            is_stream: is_event_stream(&head.headers),
            events: Events::default(),
            memory: Spare::default(),
            is_amid_event: false,
            refusals: mpsc::channel(MAX_QUEUED),
        };
        let pieces = stream::try_unfold(filtering, |mut filtering| async move {
            Ok(filtering.next().await?.map(|piece| (Frame::data(piece), filtering)))
        });
        Response::from_parts(head, StreamBody::new(pieces).boxed_unsync())
    }

    fn filtered(&self, json: &[u8]) -> Option<String> {
        let (snapshot, Connection { caller, origin, .. }) = (self.checkpoint.snapshot(), &*self.connection);
        let request = policy::Request { method: "POST", ..self.line.as_request() };
        tool_list::filtered(json, &|tool| snapshot.policy.may_call_tool(caller, origin, request, tool))
    }
}

impl<B: Body<Data = Bytes, Error = BoxError> + Unpin> Filtering<B> {
    async fn next(&mut self) -> Result<Option<Bytes>, BoxError> {
        loop {
            if let Some(event) = self.is_stream.then(|| self.events.next()).flatten() {
                return Ok(Some(self.pass(event)));
            }
            // What cannot be held passes as it is. A tool that is listed after all is still refused.
            if !self.memory.covers(self.events.len(), &self.filter.checkpoint) {
                self.is_amid_event = true;
                return Ok(Some(self.events.take_rest()));
            }
            let Some(body) = &mut self.body else { return Ok(None) };
            let frame = tokio::select! {
                frame = body.frame() => frame.transpose()?,
                Some(refusal) = self.refusals.1.recv(), if !self.is_amid_event => return Ok(Some(refusal)),
            };
            match frame {
                Some(frame) => self.events.push(frame.data_ref().map_or(&[], |data| data)),
                None => {
                    self.body = None;
                    let rest = self.events.take_rest();
                    return Ok(Some(self.filter.filtered(&rest).map_or(rest, Bytes::from)));
                }
            }
        }
    }

    fn pass(&mut self, event: Event) -> Bytes {
        self.is_amid_event = false;
        let data = event.field("data");
        if event.field("event") == b"endpoint"
            && let Ok(target) =
                Uri::try_from(data.trim_ascii()).or_else(|_| Uri::try_from([b"/", &*data].concat()))
        {
            let mut streams = self.filter.streams.0.lock();
            streams.retain(|_, stream| !stream.is_closed() && !stream.same_channel(&self.refusals.0));
            streams.insert(key(&self.filter.connection.origin, &target), self.refusals.0.clone());
            self.filter.line.target = target;
        }
        self.filter.filtered(&data).map_or_else(|| event.0.clone(), |data| event.with_data(&data))
    }
}
