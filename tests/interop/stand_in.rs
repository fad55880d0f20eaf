//! Stand-ins for the Anthropic and OpenAI APIs. Each streams one answer, and only for the real key.
//! Offered a shell tool, the model first runs a command with it, and then answers with what that printed.

use cellgate_lab::{Body, Http, KEY, Lab, Origin, full, streamed};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

pub(crate) const ANSWER: &str = "streamed through the gate";
/// What it prints is not in its own text, so finding that in a request shows that it ran.
const COMMAND: &str = "echo ran-$((6 * 7))";
pub(crate) const COMMAND_OUTPUT: &str = "ran-42";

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

    let events = match (has_key, head.method.as_str(), head.uri.path()) {
        (true, "POST", "/v1/messages") => messages(&reply, wants_tool("Bash")),
        (true, "POST", "/v1/responses") => responses(&reply, wants_tool("exec_command")),
        // A client that tries a WebSocket first takes 426 as the word to use plain requests.
        (true, "GET", "/v1/responses") => return Response::builder().status(426).body(full("")).unwrap(),
        _ => return Response::builder().status(if has_key { 404 } else { 401 }).body(full("{}")).unwrap(),
    };
    let (mut sender, body) = streamed();
    tokio::spawn(async move {
        for event in events {
            let frame = format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap());
            sender.send_data(frame.into()).await.unwrap();
        }
    });
    Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
}

fn messages(reply: &str, runs_command: bool) -> Vec<Value> {
    let usage = json!({"input_tokens": 1, "output_tokens": 1});
    let message = json!({"id": "msg_1", "type": "message", "role": "assistant", "model": "stand-in", "content": [], "usage": usage});
    let (block, deltas, stop_reason): (_, Vec<Value>, _) = if runs_command {
        let input =
            json!({"type": "input_json_delta", "partial_json": json!({"command": COMMAND}).to_string()});
        (json!({"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}), vec![input], "tool_use")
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

fn responses(reply: &str, runs_command: bool) -> Vec<Value> {
    let message = |text: &str| json!({"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": text}]});
    let mut events = vec![json!({"type": "response.created", "response": {"id": "resp_1"}})];
    let item = if runs_command {
        json!({"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": json!({"cmd": COMMAND}).to_string()})
    } else {
        events.push(json!({"type": "response.output_item.added", "output_index": 0, "item": message("")}));
        events.extend(
            reply
                .split_inclusive(' ')
                .map(|word| json!({"type": "response.output_text.delta", "delta": word})),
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
