//! Stand-ins for the Anthropic and OpenAI APIs. Each streams one answer, and only for the real key.
//! Offered a shell tool, the model first runs a command with it, and then answers with what that printed.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use cellgate_lab::{Body, Http, KEY, Lab, Origin, full, streamed};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

pub(crate) const ANSWER: &str = "streamed through the gate";
/// What it prints is not in its own text, so finding that in a request shows that it ran.
const COMMAND: &str = "echo ran-$((6 * 7))";
pub(crate) const COMMAND_OUTPUT: &str = "ran-42";

/// Claude Code joins messages that have one id.
static NEXT_ID: AtomicU32 = AtomicU32::new(1);

/// The model's use of a tool.
pub(crate) struct Call {
    pub(crate) id: String,
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) input: Value,
}

pub(crate) async fn start(lab: &Lab) -> Origin {
    lab.https_with(443, &Http::BOTH, answer).await
}

pub(crate) async fn answer(request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let has_key = [("x-api-key", KEY.to_owned()), ("authorization", format!("Bearer {KEY}"))]
        .iter()
        .any(|(name, value)| head.headers.get(*name).is_some_and(|sent| sent == value));
    let text = String::from_utf8_lossy(&body.collect().await.unwrap().to_bytes()).into_owned();
    let asked: Value = serde_json::from_str(&text).unwrap_or_default();
    let has_run = text.contains(COMMAND_OUTPUT);
    let reply = if has_run { format!("{ANSWER} {COMMAND_OUTPUT}") } else { ANSWER.to_owned() };
    let wants_tool = |name: &str| {
        // A command that fails is not asked for again.
        !has_run
            && !text.contains("function_call_output")
            && text.contains("Use your shell")
            && asked["tools"].to_string().contains(&format!("\"{name}\""))
    };

    let call = |tool: &str, key: &str| {
        let (id, name) = ("call_1".to_owned(), tool.to_owned());
        wants_tool(tool).then(|| Call { id, name, namespace: None, input: json!({key: COMMAND}) })
    };
    let events = match (has_key, head.method.as_str(), head.uri.path()) {
        (true, "POST", "/v1/messages") => messages(&reply, call("Bash", "command")),
        (true, "POST", "/v1/responses") => responses(&reply, call("exec_command", "cmd")),
        // A client that tries a WebSocket first takes 426 as the word to use plain requests.
        (true, "GET", "/v1/responses") => return Response::builder().status(426).body(full("")).unwrap(),
        _ => return Response::builder().status(if has_key { 404 } else { 401 }).body(full("{}")).unwrap(),
    };
    stream(events)
}

pub(crate) fn stream(events: Vec<Value>) -> Response<Body> {
    let (mut sender, body) = streamed();
    tokio::spawn(async move {
        for event in events {
            let frame = format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
            // A client may hang up on an answer that it no longer needs.
            sender.send_data(frame.into()).await.ok();
        }
    });
    Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
}

pub(crate) fn messages(reply: &str, call: Option<Call>) -> Vec<Value> {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": format!("msg_{}", NEXT_ID.fetch_add(1, Relaxed)), "type": "message", "role": "assistant", "model": "stand-in", "content": [], "usage": usage});
    let (block, deltas, stop_reason): (_, Vec<Value>, _) = if let Some(Call { id, name, input, .. }) = call {
        let input = json!({"type": "input_json_delta", "partial_json": input.to_string()});
        (json!({"type": "tool_use", "id": id, "name": name, "input": {}}), vec![input], "tool_use")
    } else {
        let words = reply.split_inclusive(' ').map(|word| json!({"type": "text_delta", "text": word}));
        (json!({"type": "text", "text": ""}), words.collect(), "end_turn")
    };
    let mut events = vec![
        json!({"type": "message_start", "message": message}),
        json!({"type": "content_block_start", "index": 0, "content_block": block}),
    ];
    events.extend(
        deltas.into_iter().map(|delta| json!({"type": "content_block_delta", "index": 0, "delta": delta})),
    );
    events.extend([
        json!({"type": "content_block_stop", "index": 0}),
        json!({"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}),
        json!({"type": "message_stop"}),
    ]);
    events
}

pub(crate) fn responses(reply: &str, call: Option<Call>) -> Vec<Value> {
    let message = |text: &str| json!({"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": text}]});
    let mut events = vec![json!({"type": "response.created", "response": {"id": "resp_1"}})];
    let item = if let Some(Call { id, name, namespace, input }) = call {
        json!({"type": "function_call", "call_id": id, "name": name, "namespace": namespace, "arguments": input.to_string()})
    } else {
        events.push(json!({"type": "response.output_item.added", "output_index": 0, "item": message("")}));
        events.extend(
            reply
                .split_inclusive(' ')
                .map(|word| json!({"type": "response.output_text.delta", "item_id": "msg_1", "delta": word})),
        );
        message(reply)
    };
    let usage = json!({"input_tokens": 1, "output_tokens": 1, "total_tokens": 2});
    events.extend([
        json!({"type": "response.output_item.done", "output_index": 0, "item": item}),
        json!({"type": "response.completed", "response": {"id": "resp_1", "usage": usage}}),
    ]);
    events
}
