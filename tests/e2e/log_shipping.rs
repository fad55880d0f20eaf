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

/// A collector that is to answer 200 refuses any request with this in it. One that is to answer 202 does not.
const BAD: &str = "bad-record.test";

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
                let is_bad = status == StatusCode::OK && String::from_utf8_lossy(&body).contains(BAD);
                let status = if is_bad { StatusCode::BAD_REQUEST } else { status };
                let body: Value = serde_json::from_slice(&body).unwrap();
                let records = body["resourceLogs"][0]["scopeLogs"][0]["logRecords"].as_array().unwrap();
                let bodies =
                    records.iter().map(|record| record["body"]["stringValue"].as_str().unwrap().to_owned());
                accepted.send_modify(|lines| lines.extend(bodies.filter(|_| status.is_success())));
                let wait = if status == StatusCode::TOO_MANY_REQUESTS { "1" } else { "0" };
                Response::builder().status(status).header("retry-after", wait).body(full("{}")).unwrap()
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

async fn shipping_goes_on_through_an_upgrade(lab: Lab) {
    let mut collector = Collector::start(&lab, Some(StatusCode::SERVICE_UNAVAILABLE)).await;
    let _gateway = Gateway::of(as_json(lab.cellgate(&["serve"])));
    let port = Port::attach(&lab, "one", OTLP, "").await;
    port.get("before.test").await;
    order(&lab, "upgrade").await.ok();
    port.get("after.test").await;
    collector.answer.send_replace(Some(StatusCode::OK));
    collector.wait_for("after.test").await;

    assert!(stored(&lab, "one").lines().all(|line| collector.text().contains(line)));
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

    let ended = Finished::of(run("ended").arg("true"));
    assert!(
        ended.code == Some(0) && ended.stderr.contains("has not all reached collector.test:4318"),
        "{ended:?}"
    );
    assert!(ship(&lab).stderr.contains("logs are still waiting"));
    let collector = Collector::start(&lab, Some(StatusCode::OK)).await;
    assert!(ship(&lab).ok().ends_with("behind: 1\n") && ship(&lab).ok().ends_with("behind: 0\n"));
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

fn ship(lab: &Lab) -> Finished {
    Finished::of(&mut as_json(lab.cellgate(&["log", "ship", "--policy", "policy.toml"])))
}

fn set_aside(lab: &Lab) -> String {
    Finished::of(lab.command("sh").args(["-c", "cat ~/.local/state/cellgate/set-aside/*/*"])).stdout
}

async fn one_bad_record_is_set_aside_and_the_rest_go_on(lab: Lab) {
    let mut collector = Collector::start(&lab, None).await;
    let cell = Cell::start(as_json(lab.run_command(OTLP)));
    collector.wait_for_a_request().await;
    for host in ["a.test", "b.test", BAD, "c.test", "d.test"] {
        cell.fetch(&format!("GET https://{host}/")).await;
    }
    collector.answer.send_replace(Some(StatusCode::OK));
    collector.wait_for("d.test").await;
    let run = cell.finish();

    let log = stored(&lab, "../home/cell.jsonl");
    let (bad, good): (Vec<_>, Vec<_>) = log.split_inclusive('\n').partition(|line| line.contains(BAD));
    assert_eq!((collector.text(), set_aside(&lab), bad.len()), (good.concat(), bad.concat(), 1));
    assert_eq!(run.stderr.matches("answered 400 Bad Request to record ").count(), 1, "{run:?}");

    let later = Finished::of(as_json(lab.run_command(OTLP)).arg("true"));
    assert!(!later.stderr.contains("400"), "{later:?}");
    assert!(
        ship(&lab).stderr.contains("the records that it refuses are in") && set_aside(&lab) == bad.concat()
    );
    collector.answer.send_replace(Some(StatusCode::ACCEPTED));
    ship(&lab).ok();
    assert!(collector.text().ends_with(bad[0]) && set_aside(&lab).is_empty());
}

async fn a_refused_request_is_not_repeated_and_its_records_go_with_the_next_run(lab: Lab) {
    let collector = Collector::start(&lab, Some(StatusCode::UNAUTHORIZED)).await;
    let cell = Cell::start(as_json(lab.run_command(OTLP)));
    collector.wait_for_a_request().await;
    cell.fetch("GET https://a.test/").await;
    let run = cell.finish();

    let log = stored(&lab, "../home/cell.jsonl");
    assert_eq!(set_aside(&lab), log);
    assert_eq!(run.stderr.matches("OTEL_EXPORTER_OTLP_HEADERS").count(), 1, "{run:?}");
    assert!(collector.origin.seen().len() <= log.lines().count());

    collector.answer.send_replace(Some(StatusCode::OK));
    Finished::of(as_json(lab.run_command(OTLP)).arg("true")).ok();
    assert!(
        log.lines().all(|line| collector.text().matches(line).count() == 1) && set_aside(&lab).is_empty()
    );
}

async fn retry_after_is_kept_to_even_as_the_cell_ends(lab: Lab) {
    let collector = Collector::start(&lab, None).await;
    let cell = Cell::start(as_json(lab.run_command(OTLP)));
    collector.wait_for_a_request().await;
    let refused = std::time::Instant::now();
    collector.answer.send_replace(Some(StatusCode::TOO_MANY_REQUESTS));

    let run = cell.finish();

    assert!(collector.origin.seen().len() as u64 <= 1 + refused.elapsed().as_secs(), "{run:?}");
    assert!(set_aside(&lab).is_empty() && run.stderr.contains("has not all reached"), "{run:?}");
}

cellgate_lab::tests![
    one_bad_record_is_set_aside_and_the_rest_go_on,
    a_refused_request_is_not_repeated_and_its_records_go_with_the_next_run,
    retry_after_is_kept_to_even_as_the_cell_ends,
    a_gateway_ships_each_cell_and_catches_up_after_a_restart,
    records_arrive_live_at_the_collector_that_the_environment_names,
    shipping_goes_on_through_an_upgrade,
    a_collector_that_stalls_or_fails_holds_nothing_up_and_then_gets_everything,
    what_an_absent_collector_missed_goes_with_a_later_run_or_on_request,
];
