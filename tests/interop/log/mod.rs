//! The report in Chromium, OCSF against its published schema, and OTLP read by OpenTelemetry's own messages.

use std::fs;
use std::process::Command;

use cellgate_lab::{Cell, Finished, Lab, Owner, allow};
use serde_json::{Value, json};

const BUILDER: &str = include_str!("../../../audit/tests/samples/format-1/logs/builder.jsonl");
const TRIAGE: &str = include_str!("../../../audit/tests/samples/format-1/logs/triage.jsonl");
const SAMPLE_KEY: &str = include_str!("../../../audit/tests/samples/format-1/log.key");
const MARKUP: &str = "</script><img src=x onerror=alert(1)>";

pub(crate) fn python(lab: &Lab, script: &str) -> Command {
    lab.write("work/script.py", script);
    let mut python = lab.command(&crate::credentials::installed("log/bin/python"));
    python.arg("script.py");
    python
}

fn install_samples(lab: &Lab) {
    for (name, text) in
        [("logs/builder.jsonl", BUILDER), ("logs/triage.jsonl", TRIAGE), ("log.key", SAMPLE_KEY)]
    {
        lab.write(&format!("home/.local/state/cellgate/{name}"), text);
    }
}

async fn the_report_works_in_a_browser(lab: Lab) {
    install_samples(&lab);
    lab.write("work/hostile.jsonl", BUILDER.replace("/usr/bin/python3", MARKUP));
    Finished::of(&mut lab.cellgate(&["log", "report", "--out", "report.html"])).ok();
    Finished::of(&mut lab.cellgate(&["log", "report", "hostile.jsonl", "--out", "hostile.html"])).ok();

    Finished::of(python(&lab, include_str!("report.py")).arg(MARKUP).env("TMPDIR", lab.path("home"))).ok();
}

async fn ocsf_events_are_valid(lab: Lab) {
    install_samples(&lab);
    lab.https(443).await;
    let cell = lab.start(&allow("hosts = ['api.test']\nsecret = 'key'"));
    for line in ["PATCH https://api.test/a%20b", "PROPFIND https://api.test/", "GET http://_odd-.test/"] {
        cell.fetch(line).await;
    }
    cell.fetch("GET http://[::ffff:198.18.9.9]/").await;
    cell.sh("for n in $(seq 10); do getent hosts x${n}q7a1b2c3.drop.test; done");
    cell.finish();

    let export = ["log", "export", "--format", "ocsf", "builder", "triage", "../home/cell.jsonl"];
    let events = lab.write("work/events.jsonl", Finished::of(&mut lab.cellgate(&export)).ok());
    let checked =
        python(&lab, include_str!("ocsf.py")).stdin(fs::File::open(events).unwrap()).output().unwrap();

    let types = Finished::from(checked).ok();
    assert_eq!(types.lines().count(), 26 + lab.decisions().len() + 1);
    for kind in [
        "200401 Detection Finding",
        "400104 Error",
        "400105 Blocked",
        "400106 Allowed",
        "400206 Blocked",
        "400209 Allowed",
        "400299 Allowed",
    ] {
        assert!(types.contains(kind), "{kind} in {types}");
    }
}

async fn a_collector_reads_both_encodings_and_its_copy_verifies(lab: Lab) {
    let _collector = lab.serve(&mut python(&lab, include_str!("collector.py")), 4318).await;
    lab.https(443).await;

    for protocol in ["http/protobuf", "http/json"] {
        let mut run =
            lab.run_command(&(allow("hosts = ['api.test']") + "[log]\notlp = 'http://127.0.0.1:4318'"));
        run.env("OTEL_EXPORTER_OTLP_PROTOCOL", protocol).env("OTEL_RESOURCE_ATTRIBUTES", "team=red%20team");
        let cell = Cell::start(run);
        cell.fetch("GET https://api.test:8443/").await;
        let run = cell.finish();
        assert_eq!(run.stderr.matches("127.0.0.1:4318 dropped 1 of record").count(), 1, "{run:?}");
        assert!(run.stderr.contains(r": no \u{1b}[31mdenials"), "{run:?}");
    }

    let collected = fs::read_to_string(lab.path("work/collected.jsonl")).unwrap();
    let records: Vec<Value> = collected.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let denials: Vec<_> =
        records.iter().filter(|record| record["eventName"] == "cellgate.connection").collect();
    assert_eq!(denials.len(), 2);
    for denial in denials {
        assert_eq!(denial["severityNumber"], "SEVERITY_NUMBER_WARN");
        assert_eq!(denial["server.port"], json!({ "intValue": "8443" }));
        assert_eq!(
            denial["cellgate.matched"],
            json!({ "arrayValue": { "values": [{ "stringValue": "client" }] } })
        );
        let texts = ["cellgate.reason", "service.name", "team"].map(|name| &denial[name]["stringValue"]);
        assert_eq!(texts, ["port_not_allowed", "cellgate", "red team"]);
        assert_eq!(denial["timeUnixNano"].as_str().unwrap().len(), 19);
    }
    let bodies =
        records.iter().map(|record| format!("{}\n", record["body"]["stringValue"].as_str().unwrap()));
    lab.write("work/copy.jsonl", bodies.collect::<String>());
    assert!(Finished::of(&mut lab.cellgate(&["log", "verify", "copy.jsonl"])).ok().contains("intact"));
}

/// The cell goes on until it sees its own log synced, in a trace of cellgate's system calls.
async fn the_log_reaches_the_disk_while_the_cell_runs_and_when_it_ends(mut lab: Lab) {
    lab.policy("[cell]\nrecord_changes = false");
    for owner in [Owner::Nobody, Owner::Root] {
        lab.owner = owner;
        let mut traced = lab.command("strace");
        traced.args("-f -b execve -y -e trace=write,fdatasync -o trace".split(' '));
        traced.args("cellgate run --policy policy.toml --name traced -- timeout 60 sh -c".split(' '));
        Finished::of(traced.arg("until grep -q 'fdatasync.*traced.jsonl' trace; do sleep 0.1; done")).ok();

        let trace = fs::read_to_string(lab.path("work/trace")).unwrap();
        let calls: Vec<_> = trace.lines().filter(|line| line.contains("traced.jsonl>")).collect();
        let thread = |line: &str| line.split(' ').next().unwrap().to_owned();
        let syncer = thread(calls.iter().find(|line| line.contains(" fdatasync(")).unwrap());
        assert!(!calls.iter().any(|line| line.contains(" write(") && thread(line) == syncer), "{calls:#?}");
        assert!(calls.last().unwrap().contains(" fdatasync("), "{calls:#?}");
    }
}

/// Both requests have arrived and have no answer. Then the packets of one are dropped, in the lab's own network.
async fn a_dead_connection_to_a_collector_is_replaced_and_a_quiet_one_is_not(lab: Lab) {
    let listener = lab.listen(4318).await;
    lab.policy("[log]\notlp = 'http://127.0.0.1:4318'");
    let mut held = Vec::new();
    for name in ["quiet", "dead"] {
        let mut run = lab.cellgate(&["run", "--policy", "policy.toml", "--name", name, "--"]);
        run.env("OTEL_EXPORTER_OTLP_TIMEOUT", "600000");
        let (cell, (connection, from)) = (Cell::start(run), listener.accept().await.unwrap());
        connection.readable().await.unwrap();
        held.push((cell, connection, from.port().to_string()));
    }
    let drop_packets = ["-A", "INPUT", "-p", "tcp", "--sport", &held[1].2, "-j", "DROP"];
    Finished::of(std::process::Command::new("/usr/sbin/iptables").args(drop_packets)).ok();

    let _replacement = listener.accept().await.unwrap();

    let told: Vec<_> =
        held.drain(..).map(|(cell, _open, _)| cell.kill().stderr.contains("not taking records")).collect();
    assert_eq!(told, [false, true]);
}

cellgate_lab::tests![
    a_dead_connection_to_a_collector_is_replaced_and_a_quiet_one_is_not,
    the_log_reaches_the_disk_while_the_cell_runs_and_when_it_ends,
    the_report_works_in_a_browser,
    ocsf_events_are_valid,
    a_collector_reads_both_encodings_and_its_copy_verifies,
];
