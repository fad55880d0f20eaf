//! Live OTLP: a collector that is slow, failing or absent holds nothing up and misses nothing.

use std::collections::HashSet;
use std::fs;
use std::process::Command;

use cellgate_lab::{Cell, Finished, Http, Lab, Origin, allow, full};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;
use tokio::sync::watch;

use crate::gateway::{Gateway, Port, order};

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
const OTLP: &str = "[log]\notlp = 'https://collector.test:4318'\n";

/// Takes OTLP's JSON, and keeps the body of each record that it accepts.
struct Collector {
    origin: Origin,
    /// With `None`, it holds each request until there is an answer.
    answer: watch::Sender<Option<StatusCode>>,
    lines: watch::Receiver<Vec<String>>,
}

impl Collector {
    async fn start(lab: &Lab, first_answer: Option<StatusCode>) -> Self {
        let ((answer, answers), (accepted, lines)) =
            (watch::channel(first_answer), watch::channel(Vec::new()));
        let handler = move |request: Request<Incoming>| {
            let (mut answers, accepted) = (answers.clone(), accepted.clone());
            async move {
                let body = request.into_body().collect().await.unwrap().to_bytes();
                let status = answers.wait_for(Option::is_some).await.unwrap().unwrap();
                let body: Value = serde_json::from_slice(&body).unwrap();
                let records = body["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap();
                let bodies =
                    records.iter().map(|record| record["body"]["stringValue"].as_str().unwrap().to_owned());
                accepted.send_modify(|lines| lines.extend(bodies.filter(|_| status.is_success())));
                Response::builder().status(status).body(full("{}")).unwrap()
            }
        };
        Self { origin: lab.https_with(4318, &[Http::V1], handler).await, answer, lines }
    }

    async fn wait_for(&mut self, text: &str) {
        self.lines.wait_for(|lines| lines.iter().any(|line| line.contains(text))).await.unwrap();
    }

    async fn wait_for_a_request(&self) {
        while self.origin.seen().is_empty() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }

    fn text(&self) -> String {
        self.lines.borrow().iter().map(|line| format!("{line}\n")).collect()
    }
}

fn as_json(mut command: Command) -> Command {
    command.env("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json").env("OTEL_EXPORTER_OTLP_TIMEOUT", "170000");
    command
}

fn stored(lab: &Lab, log: &str) -> String {
    Finished::of(&mut lab.cellgate(&["log", "show", "--json", log])).ok()
}

async fn records_arrive_live_at_the_collector_that_the_environment_names(lab: Lab) {
    let mut collector = Collector::start(&lab, Some(StatusCode::OK)).await;
    let mut run = as_json(lab.run_command(""));
    run.env("OTEL_EXPORTER_OTLP_ENDPOINT", "https://collector.test:4318");
    run.env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20collectors-token");
    let cell = Cell::start(run);

    assert_eq!(
        cell.fetch("POST https://collector.test:4318/v1/logs").await.verdict(),
        "403 host_not_allowed"
    );
    assert_eq!(cell.variable("OTEL_EXPORTER_OTLP_HEADERS"), None);
    collector.wait_for("host_not_allowed").await;
    cell.finish().ok();

    assert_eq!(collector.text(), stored(&lab, "../home/cell.jsonl"));
    let seen = collector.origin.seen().pop().unwrap();
    assert_eq!([seen.header("authorization"), seen.line], ["Bearer collectors-token", "POST /v1/logs"]);
    let outbox =
        fs::read_dir(lab.path("home/.local/state/cellgate/outbox")).unwrap().next().unwrap().unwrap();
    assert_eq!(fs::read_dir(outbox.path()).unwrap().count(), 0);
}

async fn a_collector_that_stalls_or_fails_holds_nothing_up_and_then_gets_everything(lab: Lab) {
    let api = lab.https(443).await;
    let mut collector = Collector::start(&lab, None).await;
    let policy = allow(WITH_KEY) + OTLP + "rotate_at = '32 KiB'\n";
    let cell = Cell::start(as_json(lab.run_command(&policy)));
    collector.wait_for_a_request().await;

    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    for number in 0..400 {
        assert_eq!(connection.fetch(&format!("GET https://api.test/{number}")).await.verdict(), "200");
    }
    drop(connection);
    assert_eq!((api.seen().len(), collector.text()), (400, String::new()));
    collector.answer.send_replace(Some(StatusCode::SERVICE_UNAVAILABLE));
    while collector.origin.seen().len() < 2 {
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    collector.answer.send_replace(Some(StatusCode::OK));
    collector.wait_for("/399").await;
    let run = cell.finish();

    assert_eq!(collector.text(), stored(&lab, "../home/cell.jsonl"));
    assert_eq!(run.stderr.matches("not taking records: it answered 503").count(), 1, "{run:?}");
}

async fn what_an_absent_collector_missed_goes_with_a_later_run_or_on_request(lab: Lab) {
    lab.policy(OTLP);
    let run = |name| as_json(lab.cellgate(&["run", "--policy", "policy.toml", "--name", name, "--"]));
    let ship = || Finished::of(&mut as_json(lab.cellgate(&["log", "ship", "--policy", "policy.toml"])));

    let ended = Finished::of(run("ended").arg("true"));
    assert!(
        ended.code == Some(0) && ended.stderr.contains("has not all reached collector.test:4318"),
        "{ended:?}"
    );
    assert!(ship().stderr.contains("logs are still waiting"));
    let collector = Collector::start(&lab, Some(StatusCode::OK)).await;
    assert!(ship().ok().ends_with("behind: 1\n") && ship().ok().ends_with("behind: 0\n"));
    assert_eq!(collector.text(), stored(&lab, "ended"));

    collector.answer.send_replace(Some(StatusCode::BAD_GATEWAY));
    Cell::start(run("killed")).kill();
    collector.answer.send_replace(Some(StatusCode::OK));
    Finished::of(run("later").arg("true")).ok();
    assert!(["killed", "later"].iter().all(|name| collector.text().contains(&stored(&lab, name))));
}

async fn a_gateway_ships_each_cell_and_catches_up_after_a_restart(lab: Lab) {
    let mut collector = Collector::start(&lab, Some(StatusCode::OK)).await;
    let serve = || Gateway::of(as_json(lab.cellgate(&["serve"])));
    let gateway = serve();
    let (one, two) = (Port::attach(&lab, "one", OTLP, "").await, Port::attach(&lab, "two", OTLP, "").await);

    one.get("live.test").await;
    collector.wait_for("live.test").await;
    collector.wait_for("two.toml").await;
    collector.answer.send_replace(Some(StatusCode::SERVICE_UNAVAILABLE));
    two.get("missed.test").await;
    gateway.terminate();
    assert_eq!(gateway.exit_code().await, Some(0));
    assert!(!collector.text().contains("missed.test"));

    collector.answer.send_replace(Some(StatusCode::OK));
    let _gateway = serve();
    collector.wait_for("missed.test").await;
    for name in ["one", "two"] {
        order(&lab, &format!("detach {name}")).await.ok();
        let (text, own) = (collector.text(), format!("\"cell\":\"{name}\""));
        let mut shipped: Vec<_> = text.lines().filter(|line| line.contains(&own)).collect();
        // A request that was cut short by the restart is sent again.
        let mut seen = HashSet::new();
        shipped.retain(|line| seen.insert(*line));
        assert_eq!(shipped, stored(&lab, name).lines().collect::<Vec<_>>());
    }
}

cellgate_lab::tests![
    a_gateway_ships_each_cell_and_catches_up_after_a_restart,
    records_arrive_live_at_the_collector_that_the_environment_names,
    a_collector_that_stalls_or_fails_holds_nothing_up_and_then_gets_everything,
    what_an_absent_collector_missed_goes_with_a_later_run_or_on_request,
];
