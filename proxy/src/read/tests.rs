//! Each reader finds what was written, wherever the stream is cut.

use cellgate_audit::Tokens;
use cellgate_policy_lang::{Operation, Request, Verb};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Value, json};
use tungstenite::protocol::frame::Frame;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::events::Events;
use super::git::Commands;
use super::messages::Messages;
use super::tokens::{Answer, estimate};
use super::tool_list::filtered;

fn packet(line: &str) -> String {
    format!("{:04x}{line}", line.len() + 4)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_push_gives_its_refs_and_none_of_its_pack(
        refs in vec((select(vec!["refs/heads/a", "refs/tags/v1", "refs/heads/é/b"]), any::<bool>()), 1..5),
        digits in select(vec![40, 64]),
        is_signed: bool,
        step in 1..200_usize,
    ) {
        let line = |(name, deletes): &(&str, bool)| {
            format!("{} {} {name}", "1".repeat(digits), if *deletes { "0" } else { "a" }.repeat(digits))
        };
        let mut lines: Vec<_> = refs.iter().map(line).collect();
        if is_signed {
            lines = lines.iter().map(|line| format!("{line}\n")).collect();
            lines.splice(..0, ["push-cert\0report-status", "pusher A\n", "\n"].map(str::to_owned));
            lines.push("push-cert-end\n".to_owned());
        } else {
            lines[0] += "\0report-status side-band-64k";
        }
        let commands = lines.iter().map(|line| packet(line)).collect::<String>() + "0000";
        let stream = format!("{commands}{}", packet(&line(&("refs/heads/in-the-pack", false))));

        let mut reader = Commands::default();
        let mut ends = (0..stream.len()).step_by(step).chain([stream.len()]);
        let push = ends.find_map(|end| reader.read(&stream.as_bytes()[..end]).unwrap()).unwrap();

        let operation = |&(name, deletes)| Operation::new(if deletes { Verb::Delete } else { Verb::Push }, name);
        prop_assert_eq!(&push.operations, &refs.iter().map(operation).collect::<Vec<_>>());
        prop_assert_eq!(reader.length, commands.len());
        let report = String::from_utf8(push.refusal("No.", &[]).unwrap()).unwrap();
        prop_assert_eq!(report.matches("ng refs/").count(), refs.len());
    }

    #[test]
    fn events_keep_their_bytes_and_their_data(
        all in vec(vec("[a-z:{ ]{0,9}", 1..3), 0..5),
        end in select(vec!["\n", "\r\n"]),
        step in 1..40_usize,
    ) {
        let event = |lines: &Vec<String>| lines.iter().map(|line| format!("data: {line}{end}")).collect::<String>() + end;
        let stream: String = all.iter().map(event).collect();
        let (mut events, mut found) = (Events::default(), Vec::new());
        for piece in stream.as_bytes().chunks(step) {
            events.push(piece);
            found.extend(events.by_ref());
        }
        prop_assert_eq!(found.iter().flat_map(|event| event.0.to_vec()).collect::<Vec<_>>(), stream.as_bytes());
        let data: Vec<_> = found.iter().map(|event| String::from_utf8(event.field("data")).unwrap()).collect();
        prop_assert_eq!(data, all.iter().map(|lines| lines.join("\n")).collect::<Vec<_>>());
    }

    #[test]
    fn a_message_is_whole_however_it_was_fragmented(fragments in vec(vec(any::<u8>(), 0..200), 1..4), mask: [u8; 4], pings: bool) {
        let mut stream = Vec::new();
        for (at, fragment) in fragments.iter().enumerate() {
            let kind = OpCode::Data(if at == 0 { Data::Binary } else { Data::Continue });
            let ping = (pings && at > 0).then(|| Frame::ping(vec![1]));
            for mut frame in ping.into_iter().chain([Frame::message(fragment.clone(), kind, at + 1 == fragments.len())]) {
                frame.header_mut().mask = Some(mask);
                frame.format(&mut stream).unwrap();
            }
        }
        let mut messages = Messages::default();
        let whole = (0..=stream.len()).find_map(|end| messages.read(&stream[..end]).unwrap()).unwrap();
        prop_assert_eq!((whole.length, whole.message), (stream.len(), Some(fragments.concat())));
    }

    #[test]
    fn an_answer_gives_its_providers_count_and_not_the_models_words(
        input in 1..9999_u64,
        output in 1..9999_u64,
        provider in 0..4_usize,
        is_stream: bool,
        step in 1..80_usize,
    ) {
        let forged = json!({"delta": {"usage": {"output_tokens": 99_999}, "text": "\n\ndata: {\"usage\": {\"output_tokens\": 99999}}\n\n"}});
        let last = [
            json!({"usage": {"input_tokens": 0, "cache_read_input_tokens": input, "output_tokens": output}}),
            json!({"usage": {"prompt_tokens": input, "completion_tokens": output}}),
            json!({"response": {"usage": {"input_tokens": input, "output_tokens": output}}}),
            json!({"usageMetadata": {"promptTokenCount": input, "candidatesTokenCount": 1, "thoughtsTokenCount": output - 1}}),
        ][provider].clone();
        let body = if is_stream { format!("data: {forged}\n\ndata: {last}\n\n") } else { json!([forged, last]).to_string() };
        let mut answer = Answer::new(is_stream);
        body.as_bytes().chunks(step).for_each(|piece| answer.push(piece));
        answer.end();
        prop_assert_eq!(answer.tokens, Some(Tokens { input, output }));
    }

    #[test]
    fn an_estimate_is_never_under_any_bound_that_the_request_gives(
        bounds in vec((select(vec!["max_tokens", "max_completion_tokens"]), select(vec![json!(5), json!(900), json!("9000"), json!(-1)])), 0..3),
        answers in 1..4_u64,
    ) {
        let mut body = json!({"model": "m", "n": answers});
        bounds.into_iter().for_each(|(name, value)| body[name] = value);
        let given: Option<Vec<_>> = ["max_tokens", "max_completion_tokens"].iter().filter_map(|it| body.get(it)).map(Value::as_u64).collect();
        let (text, request) = (body.to_string(), Request { method: "POST", path: "/v1/chat/completions", encrypted: true });
        let found = estimate(request, Ok(text.as_bytes())).unwrap().unwrap();
        prop_assert_eq!((found.input, found.output, found.answers), (text.len() as u64, given.and_then(|it| it.into_iter().max()), answers));
    }

    #[test]
    fn a_list_loses_just_the_tools_that_are_not_kept(names in vec(select(vec!["get", "put", "\"tools\":["]), 0..5), is_batch: bool) {
        let listing = |names: Vec<&&str>| {
            let tools: Vec<_> = names.iter().map(|name| json!({"name": name, "inputSchema": {"tools": [1]}})).collect();
            let message = json!({"id": 1, "result": {"tools": tools, "zCursor": "next"}});
            if is_batch { json!([{"id": 0, "result": {}}, message]) } else { message }
        };
        let text = format!("{:#}", listing(names.iter().collect()));
        let text = filtered(text.as_bytes(), &|name| name == "get").unwrap_or(text);
        prop_assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), listing(names.iter().filter(|it| **it == "get").collect()));
    }
}

#[test]
fn a_ref_that_a_server_could_resolve_elsewhere_is_refused() {
    for name in ["refs/heads/agent/../main", "refs/heads/agent/a refs/heads/main", "HEAD", "refs/heads//main"]
    {
        let push = packet(&format!("{0} {0} {name}", "1".repeat(40))) + "0000";
        assert!(Commands::default().read(push.as_bytes()).is_err(), "{name}");
    }
}

#[test]
fn only_an_apis_own_key_bounds_an_answer_and_each_prompt_has_one() {
    for (path, body, output, answers) in [
        ("/v1/chat/completions", json!({"MaxTokens": 1}), None, 1),
        ("/v1/chat/completions", json!({"request": {"max_tokens": 1}}), None, 1),
        ("/v1/completions", json!({"max_tokens": 9, "prompt": ["a", "b", "c"], "n": 2}), Some(9), 6),
        ("/v1/responses", json!({"max_output_tokens": 9}), Some(9), 1),
        ("/v1beta/models/m:generateContent", json!({"generationConfig": {"maxOutputTokens": 9}}), Some(9), 1),
        ("/v1beta/models/m:generateContent", json!({"maxOutputTokens": 9}), None, 1),
    ] {
        let found =
            estimate(Request { method: "POST", path, encrypted: true }, Ok(body.to_string().as_bytes()));
        assert_eq!(found.unwrap().map(|it| (it.output, it.answers)), Some((output, answers)), "{body}");
    }
}

#[test]
fn an_object_with_two_readings_is_refused_on_any_path_and_other_bodies_are_no_call() {
    let found = |body: &str| {
        estimate(Request { method: "POST", path: "/invoke", encrypted: true }, Ok(body.as_bytes()))
    };
    assert!(found(r#"{"model": "m", "prompt": "a", "prompt": "a"}"#).is_err());
    assert_eq!([r#"{"name": "a"}"#, "--boundary"].map(found), [Ok(None), Ok(None)]);
}
