//! `policy suggest` and `policy replay`, on logs with awkward contents.

use serde_json::{Value, json};

use crate::Desk;

/// Each record is a connection from `/opt/a` to `a.test:443`, but for the fields given.
fn log(records: &[Value]) -> String {
    let line = |(index, fields): (usize, &Value)| {
        let mut record = json!({
            "v": 1, "seq": index + 1, "time": "", "cell": "c", "prev": "",
            "event": "connection", "program": "/opt/a", "host": "a.test", "port": 443,
        });
        record.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        format!("{record}\n")
    };
    records.iter().enumerate().map(line).collect()
}

fn denied(reason: &str, mut fields: Value) -> Value {
    (fields["decision"], fields["reason"]) = (json!("deny"), json!(reason));
    fields
}

#[test]
fn a_suggestion_allows_what_was_denied_when_appended_to_the_policy() {
    let records = [
        denied("host_not_allowed", json!({ "port": 22 })),
        denied("program_not_allowed", json!({ "program": "/opt/python", "script": "/opt/b.py" })),
        denied("request_not_allowed", json!({ "event": "request", "method": "PUT", "path": "/a%2fb" })),
    ];
    let desk = Desk::with(&[("log", &log(&records)), ("old.toml", "version = 1\n[cell]\nenv = 'A'\n")]);
    assert_eq!(desk.output(0, "policy replay old.toml log"), "0 of 3 decisions would change\n");

    desk.write(
        "new.toml",
        &format!("version = 1\n[cell]\nenv = 'A'\n{}", desk.output(0, "policy suggest log")),
    );
    let replay = desk.output(1, "policy replay new.toml log");
    assert!(
        replay.starts_with("Now allowed:\n") && replay.ends_with("3 of 3 decisions would change\n"),
        "{replay}"
    );
    desk.output(1, "policy explain new.toml --program /opt/python a.test:443");
}

#[test]
fn a_hostile_log_gets_no_rule_and_stays_text() {
    let breakout = "/x\n[[allow]]\nprograms=['*']\nhosts=['**']\u{1b}[2J\u{202e}";
    let records = [
        denied("host_not_allowed", json!({ "program": breakout })),
        denied("request_not_allowed", json!({ "event": "request", "method": "GET", "path": breakout })),
        denied("request_not_allowed", json!({ "event": "request", "method": breakout, "path": "/" })),
        denied("host_not_allowed", json!({ "host": breakout })),
        denied("host_not_allowed", json!({ "host": "**" })),
        denied("host_not_allowed", json!({ "host": "169.254.169.254" })),
        denied("host_not_allowed", json!({ "host": "host.cellgate.internal" })),
        denied("host_not_allowed", json!({ "event": "datagram", "host": "8.8.8.8" })),
        denied("private_address", json!({ "address": "10.0.0.1" })),
        denied("program_unknown", json!({ "program": "unknown" })),
        denied("program_tainted", json!({ "tainted": "LD_PRELOAD" })),
    ];
    let desk =
        Desk::with(&[("log", &log(&records)), ("open.toml", "allow = { programs = '*', hosts = '**' }")]);
    let suggestion = desk.output(0, "policy suggest log");
    assert!(suggestion.lines().all(|line| line.is_empty() || line.starts_with('#')), "{suggestion}");
    for output in [suggestion, desk.output(1, "policy replay open.toml log")] {
        assert!(output.contains("\\u{1b}") && !output.contains(['\u{1b}', '\u{202e}']), "{output}");
    }
}

#[test]
fn replay_follows_addresses_launchers_and_secrets() {
    let get = |host| json!({ "event": "request", "decision": "allow", "host": host, "method": "GET", "path": "/", "rule": "r" });
    let records = [
        get("was-open.test"),
        json!({ "event": "outcome", "answers": 1, "address": "10.0.0.1" }),
        get("now-open.test"),
        denied("private_address", json!({ "answers": 3, "address": "10.0.0.1" })),
        json!({ "event": "outcome", "answers": 3 }),
        get("key.test"),
        json!({ "decision": "allow", "host": "key.test", "rule": "r" }),
        denied("program_not_allowed", json!({ "launchers": ["/opt/make"] })),
        denied("foreign_credential", json!({})),
    ];
    let policy = r#"secret.key = { from = "env:A", inject = "bearer" }
        allow = [
            { programs = "/opt/a", hosts = "was-open.test" },
            { name = "lan", programs = "/opt/a", hosts = "now-open.test", addresses = "10.0.0.0/8" },
            { programs = "/opt/a", hosts = "key.test", secret = "key" },
            { name = "build", programs = "/opt/make", children = true, hosts = "a.test" },
        ]"#;
    let desk = Desk::with(&[("log", &log(&records)), ("p.toml", policy)]);
    assert_eq!(
        desk.output(1, "policy replay p.toml log").lines().collect::<Vec<_>>(),
        [
            "Now allowed:",
            "     1  /opt/a GET https://now-open.test/  (was private_address; rule lan, no secret)",
            "     1  /opt/a a.test:443  (was program_not_allowed; rule build, no secret)",
            "Now decided by request:",
            "     1  /opt/a key.test:443  (was passed through)",
            "Now denied:",
            "     1  /opt/a GET https://was-open.test/  (private_address)",
            "Other secrets:",
            "     1  /opt/a GET https://key.test/  (was no secret, now secret key)",
            "5 of 5 decisions would change; 1 more did not depend on rules alone",
        ]
    );
}

#[test]
fn a_damaged_line_is_passed_over_but_a_file_that_is_no_log_is_refused() {
    let whole = log(&[denied("host_not_allowed", json!({}))]);
    let desk =
        Desk::with(&[("cut", &format!("{whole}{{\"v\":1,\"se")), ("policy", "version = 1\n"), ("empty", "")]);
    let run = desk.run("policy suggest cut");
    assert!(run.code == 0 && run.stdout.contains("a.test") && run.stderr.contains("line 2"), "{run:?}");
    assert_eq!(desk.output(0, "policy suggest empty"), "# Nothing was denied.\n");
    desk.output(2, "policy suggest policy");
    desk.output(2, "policy suggest absent");
}
