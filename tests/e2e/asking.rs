//! Traffic that is held for the owner: `pending`, `approve` and `reject`.

use cellgate_lab::{Cell, Http, KEY, Lab, allow, request};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::gateway::{finish, json, order, until};

const DELETE: &str = "DELETE https://api.test/repos/a?q=hidden";

fn ask(lines: &str) -> String {
    allow(lines).replace("[[allow]]", "[[ask]]")
}

fn asking_before_deletes() -> String {
    allow("hosts = ['api.test']\nsecret = 'key'")
        + &ask("name = 'deletes'\nhosts = ['api.test']\nmethods = ['DELETE']")
}

fn start(lab: &Lab, policy: &str, flags: &[&str]) -> Cell {
    lab.policy(policy);
    let log = lab.path("home/cell.jsonl");
    let words = ["run", "--policy", "policy.toml", "--name", "lab", "--log", log.to_str().unwrap()];
    Cell::start(lab.cellgate(&[&words, flags, &["--"]].concat()))
}

/// Waits for the first question to hold this many attempts, and answers it.
async fn answer(lab: &Lab, waiting: usize, words: &str) -> Value {
    let question = until(lab, "pending --json", |all| all[0]["waiting"] == waiting).await[0].clone();
    order(lab, &format!("{words} {}", question["id"].as_str().unwrap())).await.ok();
    question
}

fn answers(lab: &Lab) -> Vec<String> {
    lab.log().iter().filter_map(|record| Some(record["answer"].as_str()?.to_owned())).collect()
}

async fn a_held_request_goes_nowhere_until_it_is_approved_once_or_for_good(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = start(&lab, &asking_before_deletes(), &["--ask-timeout", "5m"]);
    let owner = async {
        until(&lab, "pending --json", |all| all[0]["waiting"] == 2).await;
        assert_eq!((origin.connections(), lab.names_asked().len()), (0, 0));
        assert!(order(&lab, "pending").await.ok().contains("api.test:443 with secret key <- "));
        let question = answer(&lab, 2, "approve").await;
        // The repeat is asked about in its turn.
        answer(&lab, 1, "approve").await;
        question
    };
    let (first, repeat, question) = tokio::join!(cell.fetch(DELETE), cell.fetch(DELETE), owner);

    assert_eq!([first.verdict(), repeat.verdict()], ["200", "200"]);
    let shown =
        ["cell", "host", "method", "path", "rule", "secret"].map(|key| question[key].as_str().unwrap());
    assert_eq!(shown, ["lab", "api.test", "DELETE", "/repos/a", "deletes", "key"]);
    assert!(question["port"] == 443 && question["program"].as_str().unwrap().ends_with("/client"));
    assert_eq!(origin.seen()[0].header("authorization"), format!("Bearer {KEY}"));

    assert_eq!(tokio::join!(cell.fetch(DELETE), answer(&lab, 1, "reject")).0.verdict(), "403 denied_by_rule");
    assert_eq!(tokio::join!(cell.fetch(DELETE), answer(&lab, 1, "approve --always")).0.verdict(), "200");
    assert_eq!(cell.fetch(DELETE).await.verdict(), "200");
    let other = "DELETE https://api.test/repos/b";
    assert_eq!(tokio::join!(cell.fetch(other), answer(&lab, 1, "reject --always")).0.status, 403);
    assert_eq!(cell.fetch(other).await.verdict(), "403 denied_by_rule");

    assert_eq!(origin.seen().len(), 4);
    assert_eq!(
        answers(&lab),
        [
            "asked",
            "approved_once",
            "asked",
            "approved_once",
            "asked",
            "rejected_once",
            "asked",
            "approved",
            "asked",
            "rejected"
        ]
    );
    assert!(
        lab.log().iter().any(|record| record["decision"] == "allow" && record["question"] == question["id"])
    );
}

async fn one_approval_passes_the_one_request_that_was_shown(lab: Lab) {
    let origin = lab.https(443).await;
    let policy =
        allow("hosts = ['api.test']\nsecret = 'key'") + &ask("hosts = ['api.test']\nmethods = ['POST']");
    let cell = start(&lab, &policy, &["--ask-timeout", "5m"]);
    let post = |body: String| cell.send(request("POST https://api.test/notes?to=team", &[], body));
    let owner = async {
        let all = until(&lab, "pending --json", |all| all.as_array().unwrap().len() == 3).await;
        let shown = order(&lab, "pending").await.ok();
        assert!(
            shown.contains("| ?to=team")
                && shown.contains("| second")
                && !shown.contains(['\x1b', '\u{202e}']),
            "{shown}"
        );
        assert!(!shown.contains(KEY) && !all.to_string().contains(KEY));
        for question in all.as_array().unwrap() {
            let word = if question["preview"][1] == "second" { "approve" } else { "reject" };
            order(&lab, &format!("{word} {}", question["id"].as_str().unwrap())).await.ok();
        }
    };
    let hostile = format!("\x1b[2J\u{202e}third {KEY}");
    let (first, second, third, ()) =
        tokio::join!(post("first".into()), post(format!("{}second", " ".repeat(5000))), post(hostile), owner);

    assert_eq!(
        (first.status, second.text().trim(), third.status, origin.seen().len()),
        (403, "second", 403, 1)
    );
    let log = lab.log();
    assert!(log.iter().any(|record| record["answer"] == "approved_once" && record["approver"].is_string()));
    assert!(!serde_json::json!(log).to_string().contains("second"));
}

async fn a_header_that_may_choose_the_action_is_shown_and_must_be_the_same(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = start(&lab, &ask("hosts = ['api.test']\nmethods = ['POST']"), &["--ask-timeout", "0"]);
    let post = async |target, attempt| {
        let headers = [("x-amz-target", target), ("x-amz-date", attempt), ("x-request-id", attempt)];
        cell.send(request("POST https://api.test/", &headers, "{}")).await.status
    };
    assert_eq!(post("DescribeTable", "1").await, 403);
    assert_eq!(
        answer(&lab, 0, "approve").await["preview"],
        serde_json::json!(["x-amz-target: DescribeTable", "{}"])
    );
    assert_eq!([post("DeleteTable", "2").await, post("DescribeTable", "3").await], [403, 200]);
    assert_eq!(origin.seen().len(), 1);
}

async fn a_long_query_or_header_hides_neither_another_header_nor_the_body(lab: Lab) {
    let _origin = lab.https(443).await;
    let cell = start(&lab, &ask("hosts = ['api.test']\nmethods = ['POST']"), &["--ask-timeout", "0"]);
    let filler = "a".repeat(5000);
    let headers = [("filler", filler.as_str()), ("x-amz-target", "DeleteTable")];
    cell.send(request(&format!("POST https://api.test/?{filler}"), &headers, "{}")).await;

    let question = answer(&lab, 0, "reject").await;
    let lines = Vec::from_iter(question["preview"].as_array().unwrap().iter().map(|it| it.as_str().unwrap()));
    assert_eq!(lines[2..4], ["x-amz-target: DeleteTable", "{}"]);
    assert!(lines[..2].iter().all(|line| line.ends_with("a…") && line.len() < 2100), "{lines:?}");
}

async fn an_answer_for_a_time_covers_that_action_whatever_its_values_until_then(lab: Lab) {
    let _origin = lab.https(443).await;
    let cell = start(
        &lab,
        &ask("hosts = ['api.test']\ngraphql = { operations = 'mutation' }"),
        &["--ask-timeout", "0"],
    );
    let mutate = async |field: &str| {
        let body = serde_json::json!({"query": format!("mutation {{ {field} }}")}).to_string();
        cell.send(request("POST https://api.test/graphql", &[("content-type", "application/json")], body))
            .await
            .status
    };
    mutate("addComment(text: 1)").await;
    let question = answer(&lab, 0, "approve --for 1h").await;
    assert!(
        question["action"] == "mutation addComment"
            && question["preview"][0] == "mutation { addComment(text: 1) }"
    );
    assert_eq!(
        [mutate("addComment(text: 2)").await, mutate("addComment(text: 3)").await, mutate("deleteRef").await],
        [200, 200, 403]
    );

    answer(&lab, 0, "approve --for 1s").await;
    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    assert_eq!(mutate("deleteRef").await, 403);
    mutate(&"long".repeat(20_000)).await;
    assert_eq!(lab.decisions().last().unwrap(), "deny api.test:443 limit_exceeded");
}

async fn with_no_answer_in_time_the_question_stays_and_one_retry_passes(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = start(&lab, &asking_before_deletes(), &["--ask-timeout", "0"]);
    let refused = cell.fetch(DELETE).await;
    assert_eq!([refused.verdict(), cell.fetch(DELETE).await.verdict()], ["403 awaiting_approval"; 2]);

    let question = answer(&lab, 0, "approve").await;
    assert!(question["count"] == 2 && refused.text().contains(question["id"].as_str().unwrap()));
    assert_eq!(
        [cell.fetch(DELETE).await.verdict(), cell.fetch(DELETE).await.verdict()],
        ["200", "403 awaiting_approval"]
    );
    let overridden = request("POST https://api.test/repos/a", &[("x-http-method-override", "DELETE")], "");
    assert_eq!(cell.send(overridden).await.verdict(), "403 ambiguous_request");
    assert_eq!(origin.seen().len(), 1);
    assert!(order(&lab, "approve 00000000").await.stderr.contains("no question has the id"));
}

async fn a_client_that_gives_up_is_logged_and_its_retry_gets_the_approval(lab: Lab) {
    let (plain, listener) = (lab.http(80).await, lab.listen(5432).await);
    let cell = start(&lab, &ask("hosts = ['a.test']\nports = [80, 5432]"), &["--ask-timeout", "5m"]);

    for (address, opening) in
        [("a.test:80", "GET /x HTTP/1.1\r\nHost: a.test\r\n\r\n"), ("a.test:5432", "\0")]
    {
        let mut impatient = cell.tcp(address).unwrap();
        impatient.write_all(opening.as_bytes()).await.unwrap();
        until(&lab, "pending --json", |all| all[0]["waiting"] == 1).await;
        drop(impatient);
        answer(&lab, 0, "approve").await;
    }
    assert_eq!(plain.connections(), 0);
    assert_eq!(lab.decisions(), ["deny a.test:80 awaiting_approval", "deny a.test:5432 awaiting_approval"]);

    assert_eq!(cell.fetch("GET http://a.test/x").await.verdict(), "200");
    let mut retry = cell.tcp("a.test:5432").unwrap();
    retry.write_all(b"\x07").await.unwrap();
    assert_eq!(listener.accept().await.unwrap().0.read_u8().await.unwrap(), 7);
}

async fn approving_a_host_for_good_covers_that_program_and_port_alone(lab: Lab) {
    let origin = lab.http(80).await;
    let other = lab.copy_client("bin/other");
    let cell =
        start(&lab, &ask("programs = '*'\nhosts = ['a.test']\nports = [80, 81]"), &["--ask-timeout", "0"]);
    for path in ["x", "y"] {
        assert_eq!(cell.fetch(&format!("GET http://a.test/{path}")).await.status, 403);
    }
    answer(&lab, 0, "approve --always").await;

    assert_eq!(json(&lab, "pending --json").await, serde_json::json!([]));
    assert_eq!(cell.fetch("POST http://a.test/z").await.verdict(), "200");
    assert_eq!(cell.fetch("GET http://a.test:81/x").await.verdict(), "403 awaiting_approval");
    assert_eq!(
        cell.as_program(&other, cell.fetch("GET http://a.test/x")).await.verdict(),
        "403 awaiting_approval"
    );
    assert_eq!(origin.lines(), ["POST /z"]);
}

async fn unmatched_traffic_is_asked_about_up_to_a_bound_and_no_private_address_opens_unasked(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = start(&lab, "unmatched = 'ask'", &["--ask-timeout", "0"]);
    for number in 0..64 {
        assert_eq!(
            cell.fetch(&format!("GET http://host{number}.test/")).await.verdict(),
            "403 awaiting_approval"
        );
    }
    assert_eq!(cell.fetch("GET https://late.test/").await.verdict(), "403 limit_exceeded");

    let first = until(&lab, "pending --json", Value::is_array).await[0]["id"].clone();
    assert!(order(&lab, &format!("approve {}", first.as_str().unwrap())).await.stderr.contains("--private"));
    assert_eq!(cell.fetch("GET http://host0.test/").await.verdict(), "403 awaiting_approval");
    answer(&lab, 0, "reject").await;
    assert_eq!(cell.fetch("GET https://late.test/").await.verdict(), "403 awaiting_approval");
    assert_eq!(origin.connections(), 0);
}

async fn what_is_held_follows_a_reload_and_is_cut_by_a_revocation(lab: Lab) {
    let origin = lab.https(443).await;
    let cell = start(&lab, &asking_before_deletes(), &["--ask-timeout", "5m"]);
    let reload_with = async |policy: String| {
        until(&lab, "pending --json", |all| all[0]["waiting"] == 1).await;
        lab.policy(&policy);
        order(&lab, "reload lab").await.ok()
    };
    let denying =
        asking_before_deletes() + "[[deny]]\nprograms = '*'\nhosts = 'api.test'\nmethods = 'DELETE'\n";
    assert_eq!(tokio::join!(cell.fetch(DELETE), reload_with(denying)).0.verdict(), "403 denied_by_rule");

    lab.policy(&asking_before_deletes());
    order(&lab, "reload lab").await.ok();
    let mut connection = cell.connect(DELETE.trim_start_matches("DELETE "), Http::V2).await;
    let revoke = async {
        until(&lab, "pending --json", |all| all[0]["waiting"] == 1).await;
        order(&lab, "revoke lab").await.ok()
    };
    let response = tokio::join!(connection.begin(request(DELETE, &[], "")), revoke).0;
    assert!(response.is_err() || response.unwrap().status() == 403);
    assert_eq!((json(&lab, "pending --json").await, origin.connections()), (serde_json::json!([]), 0));
}

async fn the_owner_is_notified_by_a_program_that_the_cell_cannot_change(lab: Lab) {
    lab.https(443).await;
    let script = format!(
        "#!/bin/sh\n{{ echo \"$1\"; cat; }} > {}\ncellgate approve \"$CELLGATE_QUESTION\"\n",
        lab.path("home/notice").display()
    );
    lab.write("work/notify", &script);
    let refused = finish(lab.cellgate(&["run", "--notify", "./notify", "--", "true"])).await;
    assert!(
        refused.code == Some(125) && refused.stderr.contains("outside the cell's writable"),
        "{refused:?}"
    );

    lab.write("bin/notify", &script);
    let cell = start(&lab, &asking_before_deletes(), &["--notify", "notify", "--ask-timeout", "5m"]);
    assert_eq!(cell.fetch("DELETE https://api.test/$(reboot)").await.verdict(), "200");

    let notice = std::fs::read_to_string(lab.path("home/notice")).unwrap();
    let (line, details) = notice.split_once('\n').unwrap();
    assert!(line.starts_with("cell lab asks: api.test:443") && line.contains("DELETE /$(reboot)"), "{line}");
    assert_eq!(serde_json::from_str::<Value>(details).unwrap()["method"], "DELETE");
    assert!(cell.finish().stderr.contains(line));
}

cellgate_lab::tests![
    a_held_request_goes_nowhere_until_it_is_approved_once_or_for_good,
    one_approval_passes_the_one_request_that_was_shown,
    a_header_that_may_choose_the_action_is_shown_and_must_be_the_same,
    a_long_query_or_header_hides_neither_another_header_nor_the_body,
    an_answer_for_a_time_covers_that_action_whatever_its_values_until_then,
    with_no_answer_in_time_the_question_stays_and_one_retry_passes,
    a_client_that_gives_up_is_logged_and_its_retry_gets_the_approval,
    approving_a_host_for_good_covers_that_program_and_port_alone,
    unmatched_traffic_is_asked_about_up_to_a_bound_and_no_private_address_opens_unasked,
    what_is_held_follows_a_reload_and_is_cut_by_a_revocation,
    the_owner_is_notified_by_a_program_that_the_cell_cannot_change,
];
