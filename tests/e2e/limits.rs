//! `[[limit]]`, and `cellgate usage`.

use cellgate_lab::{Answer, Body, Connection, Http, Lab, Origin, allow, full, request, streamed};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::gateway::{Gateway, Port, allow_any, json, order};

const MESSAGES: &str = "POST https://api.test/v1/messages";
const GET: &str = "GET https://api.test/";

fn limit(lines: &str) -> String {
    format!("[[limit]]\nname = 'model'\nhosts = ['api.test']\n{lines}\n")
}

fn limited(lines: &str) -> String {
    allow("hosts = ['api.test', 'other.test']") + &limit(lines)
}

/// A request of 100 bytes, so that it reserves 100 more than `max_tokens`.
fn ask(line: &str, body: &Value) -> Request<Body> {
    request(line, &[("content-type", "application/json")], format!("{:100}", body.to_string()))
}

/// Answers when `open` is true. Each answer took 10 tokens and wrote 20, and the request says in which form.
async fn model(lab: &Lab, open: watch::Receiver<bool>) -> Origin {
    let handler = move |request: Request<Incoming>| {
        let mut open = open.clone();
        async move {
            let path = request.uri().path().to_owned();
            let asked: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
            open.wait_for(|is_open| *is_open).await.unwrap();
            let events = match path.rsplit(['/', ':']).next().unwrap() {
                "messages" if asked["stream"] == true => vec![
                    json!({"message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}),
                    json!({"usage": {"output_tokens": 20}}),
                ],
                _ if asked["background"] == true => vec![json!({"status": "queued", "usage": null})],
                "messages" => vec![json!({"usage": {"input_tokens": 10, "output_tokens": 20}})],
                "completions" => vec![json!({"usage": {"prompt_tokens": 10, "completion_tokens": 20}})],
                "responses" => {
                    vec![json!({"response": {"usage": {"input_tokens": 10, "output_tokens": 20}}})]
                }
                "generateContent" => {
                    vec![json!({"usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 20}})]
                }
                _ => return Response::builder().status(400).body(full("{}")).unwrap(),
            };
            if asked["stream"] != true {
                return Response::new(full(events[0].to_string()));
            }
            let (mut sender, body) = streamed();
            tokio::spawn(async move {
                for event in events {
                    sender.send_data(format!("data: {event}\n\n").into()).await.unwrap();
                    if asked["fails"] == true {
                        return sender.send_data("event: error\ndata: {}\n\n".into()).await.unwrap();
                    }
                    if asked["stalls"] == true {
                        std::future::pending::<()>().await;
                    }
                }
            });
            Response::builder().header("content-type", "text/event-stream").body(body).unwrap()
        }
    };
    lab.https_with(443, &Http::BOTH, handler).await
}

/// As the refusal of a request that is far too large says.
async fn tokens_left(connection: &mut Connection) -> u64 {
    let refused = connection.send(ask(MESSAGES, &json!({"max_tokens": 9_999_999}))).await;
    assert_eq!(refused.verdict(), "403 limit_exceeded");
    refused.text().split_once("` has ").unwrap().1.split(' ').next().unwrap().parse().unwrap()
}

async fn past_a_rate_is_429_and_past_a_total_403_and_neither_is_sent(lab: Lab) {
    let origin = lab.https(443).await;
    for (lines, verdict) in [("rate = '2/h'", "429 limit_exceeded"), ("requests = 2", "403 limit_exceeded")] {
        let cell = lab.start(&limited(lines));
        assert_eq!([cell.fetch(GET).await.status, cell.fetch(GET).await.status], [200; 2]);
        let refused = cell.fetch(GET).await;
        let wait = refused.headers.get("retry-after").map(|it| it.to_str().unwrap().parse::<u32>().unwrap());

        assert_eq!(refused.verdict(), verdict);
        assert_eq!(wait.is_some_and(|wait| (1500..=1800).contains(&wait)), refused.status == 429);
        assert_eq!(cell.fetch("GET https://other.test/").await.status, 200);
        cell.finish();
    }
    assert_eq!(origin.seen().len(), 6);
}

async fn a_hundred_requests_at_once_cannot_overshoot(lab: Lab) {
    let (opener, open) = watch::channel(false);
    let (origin, cell) = (model(&lab, open).await, lab.start(&limited("tokens = 10_000")));
    let (mut connection, mut all) =
        (cell.connect("https://api.test", Http::V2).await, tokio::task::JoinSet::new());
    for _ in 0..100 {
        let mut connection = connection.share();
        all.spawn(async move { connection.send(ask(MESSAGES, &json!({"max_tokens": 900}))).await.verdict() });
    }
    for _ in 0..90 {
        assert_eq!(all.join_next().await.unwrap().unwrap(), "403 limit_exceeded");
    }
    opener.send(true).unwrap();

    assert_eq!(all.join_all().await, ["200"; 10]);
    assert_eq!((origin.seen().len(), tokens_left(&mut connection).await), (10, 10_000 - 10 * 30));
}

async fn each_api_is_settled_from_its_answer_and_a_broken_stream_is_charged(lab: Lab) {
    let _origin = model(&lab, watch::channel(true).1).await;
    let cell = lab.start(&limited("tokens = 10_000"));
    let (mut connection, mut left) = (cell.connect("https://api.test", Http::V2).await, 10_000);
    for path in ["v1/messages", "v1/chat/completions", "v1/responses", "v1beta/models/m:generateContent"] {
        for stream in [false, true] {
            let asked = ask(&format!("POST https://api.test/{path}"), &json!({"stream": stream}));
            assert_eq!(connection.send(asked).await.status, 200);
            left -= 30;
            assert_eq!(tokens_left(&mut connection).await, left, "{path} {stream}");
        }
    }
    assert_eq!(connection.send(ask("POST https://api.test/v1/embeddings", &json!({}))).await.status, 400);
    assert_eq!(tokens_left(&mut connection).await, left);
    let batch = connection.send(ask("POST https://api.test/v1/messages/batches", &json!({}))).await;
    assert_eq!(batch.verdict(), "403 limit_exceeded");

    let stalling = ask(MESSAGES, &json!({"stream": true, "stalls": true, "max_tokens": 500}));
    connection.begin(stalling).await.unwrap().frame().await.unwrap().unwrap();
    while !lab.log().iter().any(|record| record["tokens_out"] == 500) {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    assert_eq!(tokens_left(&mut connection).await, left - 510);
    let usage = &json(&lab, "usage --json ../home/cell.jsonl").await["usage"][0];
    assert_eq!([&usage["requests"], &usage["tokens_in"], &usage["tokens_out"]], [10, 90, 660]);
    connection.send(ask(MESSAGES, &json!({"stream": true, "fails": true, "max_tokens": 300}))).await;
    assert_eq!(tokens_left(&mut connection).await, left - 510 - 310);

    let unseen = ask("POST https://api.test/v1/responses", &json!({"background": true}));
    assert_eq!(connection.send(unseen).await.status, 200);
    assert!(connection.send(ask(MESSAGES, &json!({"max_tokens": 1}))).await.text().contains("all are spent"));
}

async fn a_call_that_is_too_large_to_read_is_refused_on_any_path_and_an_upload_is_not(lab: Lab) {
    let (_origin, cell) = (lab.https(443).await, lab.start(&limited("tokens = 10_000")));
    let filler = " ".repeat(33 << 20);
    for (start, status) in [("{\"model\": \"m\"", 403), ("", 403), ("--boundary", 200)] {
        let asked = request("POST https://api.test/invoke", &[], format!("{start}{filler}}}"));
        assert_eq!(cell.send(asked).await.status, status, "{start}");
    }
    for (coding, status) in [("aws-chunked", 200), ("lz4", 403)] {
        let asked =
            request("POST https://api.test/file", &[("content-encoding", coding)], "1\r\na\r\n0\r\n\r\n");
        assert_eq!(cell.send(asked).await.status, status, "{coding}");
    }
}

async fn counts_survive_a_reload_and_a_crash_and_are_shared_by_label(lab: Lab) {
    let (origin, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let rule = allow_any("hosts = ['api.test']");
    let (own, shared) =
        (rule.clone() + &limit("requests = 2"), rule + &limit("requests = 3\nshared_by = 'team'"));
    let alone = Port::attach(&lab, "alone", &own, "").await;
    let first = Port::attach(&lab, "first", &shared, "--label team=red").await;
    let second = Port::attach(&lab, "second", &shared, "--label team=red").await;
    let other = Port::attach(&lab, "other", &shared, "--label team=blue").await;
    let statuses = async || -> [Answer; 4] {
        [
            alone.get("api.test").await,
            first.get("api.test").await,
            second.get("api.test").await,
            other.get("api.test").await,
        ]
    };
    assert_eq!(statuses().await.map(|it| it.status), [200; 4]);

    std::fs::rename(lab.policy(&format!("# A comment.\n{own}")), lab.path("work/alone.toml")).unwrap();
    order(&lab, "reload alone").await.ok();
    assert_eq!(statuses().await.map(|it| it.status), [200, 200, 403, 200]);
    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(statuses().await.map(|it| it.status), [403, 403, 403, 200]);

    assert_eq!(origin.seen().len(), 8);
    let usage = json(&lab, "usage --by label:team --json").await;
    let rows: Vec<_> = usage["usage"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["name"], it["requests"], it["denied"]]))
        .collect();
    assert_eq!(json!(rows), json!([["", 2, 1], ["blue", 3, 0], ["red", 3, 3]]));
}

async fn a_daily_limit_holds_across_the_runs_of_a_project(lab: Lab) {
    let _origin = lab.https(443).await;
    for status in [200, 403] {
        let cell = lab.start(&limited("requests = 1\nper = '1d'"));
        let answer = cell.fetch(GET).await;
        assert!(
            answer.status == status && (status == 200 || answer.text().contains("starts again in")),
            "{answer:?}"
        );
        cell.finish();
    }
}

cellgate_lab::tests![
    past_a_rate_is_429_and_past_a_total_403_and_neither_is_sent,
    a_hundred_requests_at_once_cannot_overshoot,
    each_api_is_settled_from_its_answer_and_a_broken_stream_is_charged,
    a_call_that_is_too_large_to_read_is_refused_on_any_path_and_an_upload_is_not,
    counts_survive_a_reload_and_a_crash_and_are_shared_by_label,
    a_daily_limit_holds_across_the_runs_of_a_project,
];
