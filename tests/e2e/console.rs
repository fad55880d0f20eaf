//! Who can reach the console, and what its routes let each role do. The page itself is tested in a browser.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use cellgate_lab::{Answer, Connection, Http, Lab, Owner, request};
use serde_json::Value::Null;
use serde_json::{Value, json};

use crate::gateway::{API, Api, Gateway, Port, STATE, TENANT, allow_any, order, records, shell, until};

/// `cellgate console`, where the tests' [`Api`] calls.
struct Console(Child);

impl Console {
    fn start(lab: &Lab) -> (Self, Api) {
        let mut process = lab.cellgate(&["console", "--listen", API]).stdout(Stdio::piped()).spawn().unwrap();
        let link = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        (Self(process), Api(link.strip_prefix("http://127.0.0.1:7070/#token=").unwrap().to_owned()))
    }
}

impl Drop for Console {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait().map(drop)).unwrap_or_default();
    }
}

async fn send(line: &str, headers: &[(&str, &str)]) -> Answer {
    let stream = Port { address: API.into(), ca: String::new() }.dial().await.unwrap();
    Connection::over(stream, Http::V1).await.send(request(line, headers, "")).await
}

async fn group(caller: &Api, host: &str) -> Value {
    caller.ok(&format!("GET /v1/overview?host={host}"), Null).await["groups"][0].take()
}

fn route(method: &str, group: &Value, end: &str) -> String {
    format!("{method} /v1/groups/{}/{end}", group["id"].as_str().unwrap())
}

async fn assert_closed_to_other_sites(token: &Api) {
    let login = format!("Bearer {}", token.0);
    for (url, header, status) in [
        ("127.0.0.1:7070/v1/overview", ("sec-fetch-site", "same-origin"), 200),
        ("localhost:7070/v1/overview", ("origin", "http://localhost:7070"), 200),
        ("127.0.0.1:7070/", ("sec-fetch-site", "cross-site"), 200),
        ("rebound.test:7070/v1/overview", ("origin", "http://rebound.test:7070"), 403),
        ("rebound.test:7070/", ("accept", "*/*"), 403),
        ("127.0.0.1:7070/v1/overview", ("origin", "http://127.0.0.1:8000"), 403),
        ("127.0.0.1:7070/v1/overview", ("origin", "null"), 403),
        ("127.0.0.1:7070/v1/overview", ("sec-fetch-site", "same-site"), 403),
    ] {
        let answer = send(&format!("GET http://{url}"), &[("authorization", &login), header]).await;
        assert_eq!(answer.status, status, "{url} {header:?}");
    }
    for path in ["overview", "events", "cells", "questions", "limits", "stories/a", "groups/a", "me"] {
        assert_eq!(send(&format!("GET http://{API}/v1/{path}"), &[]).await.status, 401, "{path}");
    }
    let page = send(&format!("GET http://{API}/"), &[]).await;
    let policy = page.headers["content-security-policy"].to_str().unwrap();
    assert!(policy.starts_with("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
}

async fn a_gateways_page_is_closed_to_other_sites_and_rebound_names(lab: Lab) {
    let (_gateway, admin) = Api::start(&lab, "").await;
    assert_closed_to_other_sites(&admin).await;
}

async fn the_console_is_closed_to_those_and_to_cells_and_other_users(mut lab: Lab) {
    let refused = order(&lab, "console --listen 0.0.0.0:7070").await;
    assert!(refused.code == Some(2) && refused.stderr.contains("only on loopback"), "{refused:?}");
    lab.owner = Owner::Root;
    let (_console, owner) = Console::start(&lab);
    assert_closed_to_other_sites(&owner).await;

    let cell = lab.start(&allow_any("hosts = ['host.cellgate.internal']\nports = [7070]"));
    assert_eq!(cell.fetch("GET http://host.cellgate.internal:7070/").await.verdict(), "403 denied_by_rule");

    if lab.has_real_root_for("another user's call") {
        let call = format!("GET /v1/me HTTP/1.0\\r\\nAuthorization: Bearer {}\\r\\n\\r\\n", owner.0);
        // Another user is answered and cut off at once, perhaps between two of bash's writes.
        let script = format!(
            "bash -c 'trap \"\" PIPE; exec 3<>/dev/tcp/127.0.0.1/7070; printf \"{call}\" >&3; head -1 <&3'"
        );
        assert!(shell(&lab, &script).await.ok().contains(" 200 "));
        lab.owner = Owner::Nobody;
        assert!(shell(&lab, &script).await.stdout.contains(" 403 "));
    }
}

async fn assert_roles(lab: &Lab, port: &Port) {
    port.get("packages.example").await;
    let mut callers = Vec::new();
    for role in ["reader", "approver", "admin"] {
        callers.push(Api::token(lab, role, role).await);
    }
    let denied = group(&callers[0], "packages.example").await;
    for (line, body, least) in [
        ("GET /v1/stories/one/chains".into(), Null, 0),
        ("GET /v1/cells/one/policy".into(), Null, 0),
        (route("PUT", &denied, "review"), Null, 1),
        (route("DELETE", &denied, "review"), Null, 1),
        (route("POST", &denied, "rule"), json!({"cell": "one"}), 2),
        ("POST /v1/cells/one/revoke".into(), Null, 2),
    ] {
        for (rank, caller) in callers.iter().enumerate() {
            let expected = if rank < least { "403 forbidden" } else { "200" };
            assert_eq!(caller.verdict(&line, body.clone()).await, expected, "{line} as {rank}");
        }
    }
    assert_eq!(records(lab, "one").last().unwrap()["approver"], "token:admin");
}

async fn a_gateway_obeys_roles(lab: Lab) {
    let _gateway = Gateway::start(&lab, &["--api", API]);
    assert_roles(&lab, &Port::attach(&lab, "one", "", "").await).await;
}

async fn the_console_obeys_roles_and_has_no_route_that_the_page_does_not_need(lab: Lab) {
    let (_gateway, (_console, owner)) = (Gateway::start(&lab, &[]), Console::start(&lab));
    assert_roles(&lab, &Port::attach(&lab, "one", "", "").await).await;
    for line in ["POST /v1/tokens", "PUT /v1/cells/two", "POST /v1/owner/cells/one/allow"] {
        assert_eq!(owner.verdict(line, Null).await, "404 not_found", "{line}");
    }
}

async fn a_rule_is_the_one_that_was_shown_and_stays_under_the_ceiling(lab: Lab) {
    let (_gateway, admin) = Api::start(&lab, &allow_any("hosts = ['missing.test']")).await;
    let port = admin.put("one", Null).await;
    for host in ["missing.test", "beyond.example"] {
        port.get(host).await;
    }
    let beyond = route("POST", &group(&admin, "beyond.example").await, "rule");
    let rule = group(&admin, "beyond.example").await["remedy"]["rule"].take();
    let order = json!({"cell": "one", "confirm": rule});
    assert_eq!(admin.verdict(&beyond, order.clone()).await, "403 policy_not_permitted");

    let denying = format!("{TENANT}\n[[deny]]\nprograms = '*'\nhosts = 'beyond.example'");
    admin.put("one", json!({"policy": denying})).await;
    assert_eq!(admin.verdict(&beyond, order.clone()).await, "403 policy_not_permitted");
    admin.put("one", Null).await;
    let accepting = admin.verdict("POST /v1/cells/one/reload", json!({"accept": "0123"})).await;
    assert_eq!(accepting, "403 forbidden");

    let owners = Port::attach(&lab, "owners", "", "").await;
    let for_owners = json!({"cell": "owners", "confirm": rule});
    assert_eq!(admin.verdict(&beyond, for_owners.clone()).await, "409 conflict");
    owners.get("beyond.example").await;
    assert_eq!(admin.verdict(&beyond, for_owners).await, "403 policy_not_permitted");

    let under = route("POST", &group(&admin, "missing.test").await, "rule");
    assert_eq!(admin.verdict(&under, order).await, "409 conflict");
    let shown = admin.ok(&under, json!({"cell": "one"})).await;
    assert_eq!(port.get("missing.test").await.verdict(), "403 host_not_allowed");
    admin.ok(&under, json!({"cell": "one", "confirm": shown["rule"]})).await;
    assert_eq!(port.get("missing.test").await.verdict(), "502 upstream_unreachable");
}

async fn a_reviewed_group_comes_back_only_if_it_changes(lab: Lab) {
    let (_gateway, admin) = Api::start(&lab, "").await;
    let rule = allow_any("hosts = ['api.test']\npaths = ['/open']");
    let first = Port::attach(&lab, "job-20260131-093000-7", &rule, "").await;
    let next = Port::attach(&lab, "job-20260131-094500-8", &rule, "").await;
    let changed = async |host| group(&admin, host).await["review"]["changed"].take();
    let review = async |host| {
        admin.ok(&route("PUT", &group(&admin, host).await, "review"), json!({"note": "known"})).await;
        // Decisions that are this close share a sum.
        tokio::time::sleep(std::time::Duration::from_millis(110)).await;
    };
    first.get("api.test").await;
    review("api.test").await;
    next.get("api.test").await;
    assert_eq!(changed("api.test").await, Null);
    let mut connection = next.connect("api.test").await;
    connection.fetch("GET https://api.test/other").await;
    assert_eq!(changed("api.test").await, "it has tried another request");

    review("api.test").await;
    connection.fetch(&format!("DELETE https://api.test/{}", "long".repeat(100))).await;
    assert_eq!(changed("api.test").await, "it has tried another request");

    review("api.test").await;
    assert_eq!(changed("api.test").await, Null);
    for _ in 0..100 {
        next.get("api.test").await;
    }
    assert_eq!(changed("api.test").await, "it has happened ten times as often");

    let mismatch = async || first.connect("api.test").await.fetch("GET https://other.test/open").await;
    mismatch().await;
    review("api.test").await;
    assert_eq!(admin.ok("GET /v1/overview", Null).await["totals"]["signs"], 0);
    mismatch().await;
    assert_eq!(changed("api.test").await, "it has happened again");
}

async fn the_overview_follows_a_log_through_rotation_and_past_a_namesake(lab: Lab) {
    let (_gateway, admin) = Api::start(&lab, "").await;
    let denied = async || admin.ok("GET /v1/overview", Null).await["totals"]["denied"].take();
    let port = Port::attach(&lab, "one", "[log]\nrotate_at = '4 KiB'", "").await;
    for count in 1..=40 {
        port.get("denied.test").await;
        assert_eq!(denied().await, count);
    }
    let overview = admin.ok("GET /v1/overview", Null).await;
    let unchanged = format!("GET /v1/overview?unless={}", overview["version"].as_str().unwrap());
    assert!(admin.call(&unchanged, Null).await.status == 204 && overview["notices"] == json!([]));

    order(&lab, "detach one").await.ok();
    until(&lab, "status --json", |status| status["cells"] == json!([])).await;
    denied().await;
    std::fs::remove_dir_all(lab.path(&format!("{STATE}/logs/one.jsonl.parts"))).unwrap();
    std::fs::remove_file(lab.path(&format!("{STATE}/logs/one.jsonl"))).unwrap();
    Port::attach(&lab, "one", "", "").await.get("denied.test").await;
    assert_eq!(denied().await, 41);
}

cellgate_lab::tests![
    a_gateways_page_is_closed_to_other_sites_and_rebound_names,
    the_console_is_closed_to_those_and_to_cells_and_other_users,
    a_gateway_obeys_roles,
    the_console_obeys_roles_and_has_no_route_that_the_page_does_not_need,
    a_rule_is_the_one_that_was_shown_and_stays_under_the_ceiling,
    a_reviewed_group_comes_back_only_if_it_changes,
    the_overview_follows_a_log_through_rotation_and_past_a_namesake,
];
