//! What an MCP client's request does, over streamable HTTP or the older transport with server-sent events.

use super::{Content, Read, batch, ends_in};
use crate::condition::{Flaw, members};
use crate::{Operation, Request, Verb};

/// The handshake, the listings, and what follows up a call that was allowed.
const OWN_METHODS: [&str; 15] = [
    "initialize",
    "server/discover",
    "ping",
    "logging/setLevel",
    "subscriptions/listen",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/unsubscribe",
    "tasks/get",
    "tasks/result",
    "tasks/list",
    "tasks/update",
    "tasks/cancel",
];
const KEYS: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];

/// A message that awaits an answer.
#[derive(Debug)]
pub struct McpCall {
    /// What its answer must carry.
    pub id: serde_json::Value,
    /// Whether it calls a tool, whose failure is a result that the model reads.
    pub is_tool: bool,
}

/// The messages of a body that await answers, and whether the body is a batch.
pub fn mcp_calls(body: &[u8]) -> Option<(Vec<McpCall>, bool)> {
    let (text, mut calls) = (str::from_utf8(body).ok()?, Vec::new());
    for message in batch(text).ok()? {
        let message = members(message).ok()?;
        if let Some((id, method)) = message.get("id").ok()?.zip(message.text("method").ok()?) {
            let id = serde_json::from_str(Some(id).filter(|id| !id.starts_with(['[', '{']))?).ok()?;
            calls.push(McpCall { id, is_tool: method == "tools/call" });
        }
    }
    Some((calls, text.trim_start().starts_with('[')))
}

/// For a rule with no `paths`. Elsewhere on the host, a request that looks like MCP could do anything.
pub(super) fn may_be_endpoint(request: Request<'_>, is_loose: bool) -> bool {
    match request.method {
        "POST" => is_loose || ends_in(request, &["", "mcp", "sse", "message", "messages"]),
        // A longer path may well be something's name.
        "DELETE" if request.path.trim_end_matches('/').matches('/').count() > 2 => false,
        _ => ends_in(request, &["", "mcp", "sse"]),
    }
}

pub(super) fn read(request: Request<'_>, content: &Content<'_>, text: &str) -> Result<Option<Read>, Flaw> {
    content.check_no_upgrade()?;
    let header = content.header;
    if text.is_empty() {
        let name = match request.method {
            "GET" if header("accept").is_some_and(|it| it.contains("text/event-stream")) => "listen",
            "DELETE" if header("mcp-session-id").is_some() => "close",
            _ => return Ok(None),
        };
        return Ok(Some(Read { operations: vec![Operation::new(Verb::Mcp, name)], values: Vec::new() }));
    }
    if request.method != "POST" || content.form(text).nth(1).is_some() {
        return Err(not_mcp());
    }
    let mut read = Read::default();
    for message in batch(text)? {
        let (method, operation) = operation(message)?;
        // A gateway in front of the server may go by these.
        let is_other =
            |name: &str, own: &str| header(name).is_some_and(|it| it != own && !it.starts_with("=?"));
        let is_named = matches!(operation.verb, Verb::Tool | Verb::Prompt | Verb::Resource);
        if is_other("mcp-method", &method) || (is_named && is_other("mcp-name", &operation.name)) {
            return Err(Flaw::ambiguous("Its Mcp-Method or Mcp-Name header differs from its body"));
        }
        read.values.extend(match &operation.arguments {
            Some(arguments) => Some(format!("{} {arguments}", operation.name)),
            None => is_named.then(|| operation.name.clone()),
        });
        read.operations.push(operation);
    }
    Ok(Some(read))
}

fn operation(message: &str) -> Result<(String, Operation), Flaw> {
    let message = members(message)?;
    if message.text("jsonrpc")?.as_deref() != Some("2.0") || !message.names().all(|it| KEYS.contains(&it)) {
        return Err(not_mcp());
    }
    let Some(method) = message.text("method")? else {
        return Ok((String::new(), Operation::new(Verb::Mcp, "response")));
    };
    let params = || members(message.get("params")?.ok_or_else(not_mcp)?);
    let operation = match method.as_str() {
        "tools/call" => {
            let params = params()?;
            let arguments = params.get("arguments")?.unwrap_or("{}");
            members(arguments)?;
            let name = params.text("name")?.ok_or_else(not_mcp)?;
            Operation { arguments: Some(arguments.to_owned()), ..Operation::new(Verb::Tool, name) }
        }
        "prompts/get" => Operation::new(Verb::Prompt, params()?.text("name")?.ok_or_else(not_mcp)?),
        "resources/read" | "resources/subscribe" => {
            let uri = params()?.text("uri")?.filter(|uri| !uri.is_empty()).ok_or_else(not_mcp)?;
            if may_lead_elsewhere(&uri) {
                return Err(Flaw::ambiguous(
                    "The resource's URI has a dot segment, a backslash or a control character, and so may lead elsewhere",
                ));
            }
            Operation::new(Verb::Resource, uri)
        }
        own if OWN_METHODS.contains(&own) || own.starts_with("notifications/") => {
            Operation::new(Verb::Mcp, own)
        }
        other => Operation::new(Verb::Method, other),
    };
    Ok((method, operation))
}

/// A URL parser drops tabs, newlines and outer spaces, turns backslashes round, and then resolves dot segments.
fn may_lead_elsewhere(uri: &str) -> bool {
    let dotted = uri.to_ascii_lowercase().replace("%2e", ".");
    dotted.contains("..")
        || dotted.split('/').any(|segment| segment == ".")
        || uri.contains(|it: char| it.is_control() || it == '\\')
        || uri.trim() != uri
}

fn not_mcp() -> Flaw {
    Flaw::ambiguous("The body is not a message of MCP")
}
