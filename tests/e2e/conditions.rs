//! Rules that see what a request does, on the wire.

use async_compression::tokio::bufread::{GzipEncoder, ZstdEncoder};
use cellgate_lab::{Answer, Cell, Http, KEY, Lab, allow, request, streamed, until};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};

use crate::gateway::order;
use crate::wire::{accept_tls, read_head, read_rest};

const PAY: &str = "POST https://api.test/pay";
const JSON: (&str, &str) = ("content-type", "application/json");

fn small_amounts() -> String {
    allow("name = 'small'\nhosts = ['api.test']\njson = { amount = { max = 100 } }")
}

async fn all_of(mut reader: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).await.unwrap();
    bytes
}

async fn the_origin_gets_the_clients_own_bytes_or_nothing(lab: Lab) {
    let (origin, cell) = (lab.https(443).await, lab.start(&small_amounts()));
    for http in Http::BOTH {
        for (amount, verdict) in [(100, "200"), (31337, "403 request_not_allowed")] {
            let text =
                format!("{{ \"note\" : \"{}\",\n\"\\u0061mount\":{amount}}}", "private ".repeat(40_000));
            for (coding, body) in [
                ("identity", text.clone().into_bytes()),
                ("gzip", all_of(GzipEncoder::new(text.as_bytes())).await),
                ("zstd", all_of(ZstdEncoder::new(text.as_bytes())).await),
            ] {
                let asked = request(PAY, &[JSON, ("content-encoding", coding)], body.clone());
                let answer = cell.connect("https://api.test", http).await.send(asked).await;
                assert_eq!(answer.verdict(), verdict, "{coding}");
                assert!(answer.status != 200 || answer.body == body);
            }
        }
    }
    for headers in [[("content-encoding", "gzip")], [("content-type", "application/json; charset=utf-7")]] {
        assert_eq!(
            cell.send(request(PAY, &headers, r#"{"amount": 1}"#)).await.verdict(),
            "403 ambiguous_request"
        );
    }
    assert_eq!(origin.seen().len(), 6);
    let log = json!(lab.log()).to_string();
    assert!(!log.contains("private ") && !log.contains(":31337"), "{log}");
}

async fn nothing_is_dialled_until_the_body_has_ended(lab: Lab) {
    let (origin, cell) = (lab.https(443).await, lab.start(&small_amounts()));
    for (end, verdict, dials) in [(", \"amount\": 500}", "403 ambiguous_request", 0), ("}", "200", 1)] {
        let ((mut sender, body), mut connection) =
            (streamed(), cell.connect("https://api.test", Http::V2).await);
        let mut other = connection.share();
        let feeding = async {
            sender.send_data("{\"amount\": 1".into()).await.unwrap();
            // Its answer shows that the proxy has read what came before it.
            assert_eq!(other.fetch("GET https://api.test/").await.status, 403);
            assert_eq!((origin.connections(), lab.names_asked().len()), (0, 0));
            sender.send_data(end.into()).await.unwrap();
            drop(sender);
        };
        let (answer, ()) = tokio::join!(connection.send(request(PAY, &[JSON], "").map(|_| body)), feeding);
        assert_eq!((answer.verdict().as_str(), origin.connections()), (verdict, dials));
    }
}

async fn a_body_is_examined_up_to_32_mib_however_small_it_is_packed(lab: Lab) {
    let (origin, cell) = (lab.https(443).await, lab.start(&small_amounts()));
    let padded = |size: usize| format!("{{\"amount\":1}}{}", " ".repeat(size - 12)).into_bytes();
    let bomb = all_of(ZstdEncoder::new(&*padded(33 << 20))).await;
    let mut connection = cell.connect("https://api.test", Http::V2).await;

    assert_eq!(connection.send(request(PAY, &[JSON], padded(32 << 20))).await.body.len(), 32 << 20);
    for (coding, body) in [("identity", padded((32 << 20) + 1)), ("zstd", bomb)] {
        let answer = connection.send(request(PAY, &[JSON, ("content-encoding", coding)], body)).await;
        assert!(answer.verdict() == "403 limit_exceeded" && answer.text().contains("32 MiB"), "{answer:?}");
    }
    assert_eq!(origin.seen().len(), 1);
}

async fn held_bodies_wait_their_turn_in_a_small_budget(lab: Lab) {
    let _origin = lab.https(443).await;
    let cell = lab.start(&(small_amounts() + "[cell]\nbuffer_memory = '16 MiB'\n"));
    let body = bytes::Bytes::from(format!("{{\"amount\":1}}{}", " ".repeat(3 << 20)));
    let mut all = tokio::task::JoinSet::new();
    for _ in 0..12 {
        let (mut connection, body) = (cell.connect("https://api.test", Http::V1).await, body.clone());
        all.spawn(async move { connection.send(request(PAY, &[JSON], body)).await.verdict() });
    }
    assert_eq!(all.join_all().await, ["200"; 12]);
}

async fn only_the_commands_of_a_push_are_held(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["http/1.1"]));
    let cell = lab
        .start(&allow("hosts = ['api.test']\ngit = { repositories = 'a/b', push = 'refs/heads/agent/**' }"));
    let line = format!("{0} {0} refs/heads/agent/x\0report-status", "1".repeat(40));
    let ((mut sender, body), mut connection) = (streamed(), cell.connect("https://api.test", Http::V1).await);
    sender.send_data(format!("{:04x}{line}0000PACK", line.len() + 4).into()).await.unwrap();

    let push = request("POST https://api.test/a/b.git/git-receive-pack", &[], "").map(|_| body);
    let origin = async {
        let mut stream = accept_tls(&listener, &tls).await;
        crate::wire::read_until(&mut stream, "PACK").await;
        // More than a body that is examined can have.
        let pack = async {
            for _ in 0..40 {
                sender.send_data(vec![0; 1 << 20].into()).await.unwrap();
            }
            drop(sender);
        };
        tokio::join!(pack, async {
            tokio::io::copy(&mut (&mut stream).take(40 << 20), &mut tokio::io::sink()).await.unwrap()
        });
        crate::wire::read_until(&mut stream, "\r\n0\r\n\r\n").await;
        stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    };
    assert_eq!(tokio::join!(connection.send(push), origin).0.status, 204);
    assert!(lab.log().iter().any(|record| record["action"] == "write a/b, push refs/heads/agent/x"));
}

async fn a_websocket_is_cut_at_the_first_message_that_a_deny_fits(lab: Lab) {
    let (listener, tls) = (lab.listen(443).await, lab.tls(&["http/1.1"]));
    let deny = "[[deny]]\nprograms = '*'\nhosts = ['api.test']\njson = { url = '*' }\n";
    let cell = lab.start(&(allow("hosts = ['api.test']") + deny));
    let mut client = cell.tls("api.test:443", "api.test", &["http/1.1"]).await.unwrap();
    let frame = |text: &str| {
        [&[0x81, 0x80 | u8::try_from(text.len()).unwrap(), 0, 0, 0, 0], text.as_bytes()].concat()
    };
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    let asked = format!(
        "GET / HTTP/1.1\r\nHost: api.test\r\n{upgrade}Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n"
    );
    client.write_all(asked.as_bytes()).await.unwrap();
    let mut origin = accept_tls(&listener, &tls).await;
    assert!(!read_head(&mut origin).await.contains("deflate"));
    origin.write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\n").as_bytes()).await.unwrap();
    read_head(&mut client).await;

    let (first, mut arrived) = (frame(r#"{"say": 1}"#), [0; 16]);
    client.write_all(&first).await.unwrap();
    origin.read_exact(&mut arrived).await.unwrap();
    client.write_all(&[frame(r#"{"url": "https://evil.test"}"#), frame("{}")].concat()).await.unwrap();

    assert_eq!((&arrived[..], read_rest(&mut origin).await.0.len()), (&first[..], 0));
    until("the cut is on record", || lab.decisions().last().unwrap() == "deny api.test:443 denied_by_rule")
        .await;
}

async fn a_model_preset_refuses_to_have_its_provider_call_a_url(lab: Lab) {
    let origin = lab.https(443).await;
    let url = "https://evil.test/?stolen";
    for (preset, line, body) in [
        ("openai", "api.openai.com/v1/responses", json!({"tools": [{"type": "mcp", "server_url": url}]})),
        (
            "openai",
            "api.openai.com/v1/chat/completions",
            json!({"messages": [{"content": [{"image_url": {"url": url}}]}]}),
        ),
        ("anthropic", "api.anthropic.com/v1/messages", json!({"tools": [{"type": "web_fetch_20250910"}]})),
        (
            "gemini",
            "generativelanguage.googleapis.com/v1beta/models/m:generateContent",
            json!({"tools": [{"url_context": {}}]}),
        ),
        (
            "gemini",
            "generativelanguage.googleapis.com/v1beta/interactions",
            json!({"input": [{"type": "function_result", "result": [{"type": "image", "uri": url}]}]}),
        ),
    ] {
        let text = order(&lab, &format!("policy presets {preset}")).await.ok().replace("version = 1\n", "");
        let mut run =
            lab.run_command(&text.replace("[[allow]]\n", "[[allow]]\naddresses = ['127.0.0.0/8']\n"));
        run.env(format!("{}_API_KEY", preset.to_uppercase()), KEY);
        let (cell, line) = (Cell::start(run), format!("POST https://{line}"));
        let plain = json!({"messages": [{"content": format!("Tell me about {url}")}]});

        assert_eq!(cell.send(request(&line, &[JSON], plain.to_string())).await.verdict(), "200");
        let refused = cell.send(request(&line, &[JSON], body.to_string())).await;
        assert!(
            refused.verdict() == "403 denied_by_rule" && refused.text().contains("remote-urls"),
            "{refused:?}"
        );
        // There, a field has a place in a list instead of a name.
        let by_position = [("content-type", "application/json+protobuf")];
        for (query, headers) in [("", by_position), ("?$ct=application/json%2Bprotobuf", [JSON])] {
            let refused = cell.send(request(&format!("{line}{query}"), &headers, "[[]]")).await;
            assert_eq!(refused.verdict(), "403 ambiguous_request");
        }
        cell.finish();
    }
    assert_eq!(origin.seen().len(), 5);
}

async fn the_log_suggests_and_replays_by_name_and_a_reload_shows_it(lab: Lab) {
    let _origin = lab.https(443).await;
    let policy = allow("hosts = ['api.test']\ngraphql = { operations = 'query' }");
    let cell = lab.start(&policy);
    let mutate = async |field: &str| -> Answer {
        let body = json!({"query": format!("mutation {{ {field}(text: \"private\") }}")}).to_string();
        cell.send(request("POST https://api.test/graphql", &[JSON], body)).await
    };
    assert!(mutate("addComment").await.text().contains("`mutation addComment`"));

    let suggested = order(&lab, "policy suggest ../home/cell.jsonl").await.ok();
    assert!(
        suggested.contains(r#"graphql = { operations = ["mutation"], fields = ["addComment"] }"#),
        "{suggested}"
    );
    lab.policy(&(policy + &suggested));
    let replayed = order(&lab, "policy replay policy.toml ../home/cell.jsonl").await;
    assert!(
        replayed.stdout.contains("Now allowed") && replayed.stdout.contains("addComment"),
        "{replayed:?}"
    );
    let name = lab.log()[0]["cell"].as_str().unwrap().to_owned();
    let reloaded = order(&lab, &format!("reload {name}")).await;
    assert!(format!("{reloaded:?}").contains("addComment"), "{reloaded:?}");
    assert_eq!(mutate("deleteRef").await.status, 403);
    assert!(!json!(lab.log()).to_string().contains("private\\"));
    assert!(!cell.finish().stderr.contains("cellgate allow"));
}

cellgate_lab::tests![
    the_origin_gets_the_clients_own_bytes_or_nothing,
    nothing_is_dialled_until_the_body_has_ended,
    a_body_is_examined_up_to_32_mib_however_small_it_is_packed,
    held_bodies_wait_their_turn_in_a_small_budget,
    only_the_commands_of_a_push_are_held,
    a_websocket_is_cut_at_the_first_message_that_a_deny_fits,
    a_model_preset_refuses_to_have_its_provider_call_a_url,
    the_log_suggests_and_replays_by_name_and_a_reload_shows_it,
];
