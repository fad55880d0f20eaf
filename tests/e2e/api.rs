//! The API: who may call it, its limits, and its events.

use cellgate_lab::{Connection, Http, Lab};
use http_body_util::BodyExt;
use serde_json::Value::Null;
use serde_json::json;

use crate::gateway::{
    API, Api, Gateway, Port, STATE, TENANT, allow_any, cell_with, order, records, shell, until,
};

async fn each_role_can_do_its_own_and_a_revoked_token_nothing(lab: Lab) {
    let reader = Api::token(&lab, "made-before", "reader").await;
    let (_gateway, admin) = Api::start(&lab, "").await;
    let (approver, stranger) = (Api::token(&lab, "alice", "approver").await, Api(format!("{}0", admin.0)));
    admin.put("one", Null).await;

    for (line, body, least) in [
        ("GET /v1/cells", Null, 1),
        ("GET /v1/cells/one", Null, 1),
        ("GET /v1/questions", Null, 1),
        ("GET /v1/usage", Null, 1),
        ("POST /v1/questions/0/approve", Null, 2),
        ("POST /v1/questions/0/reject", Null, 2),
        ("GET /v1/cells/one/guest", Null, 3),
        ("PUT /v1/cells/two", cell_with("two", Null), 3),
        ("PUT /v1/cells/one/secrets/key", json!({"value": "another-key"}), 3),
        ("POST /v1/cells/one/reload", Null, 3),
        ("POST /v1/cells/one/revoke", Null, 3),
        ("DELETE /v1/cells/one", Null, 3),
        ("POST /v1/tokens", json!({"name": "more", "role": "admin"}), 3),
        ("POST /v1/owner/cells", json!({}), 4),
        ("POST /v1/owner/upgrade", Null, 4),
        ("POST /v1/owner/cells/two/allow", json!({}), 4),
    ] {
        for (rank, caller) in [&stranger, &reader, &approver, &admin].into_iter().enumerate() {
            let expected = match rank {
                0 => "401 unauthorized",
                _ if rank < least => "403 forbidden",
                _ if line.contains("/0/") => "404 not_found",
                _ => "200",
            };
            assert_eq!(caller.verdict(line, body.clone()).await, expected, "{line} as {rank}");
        }
    }
    for line in ["GET /healthz", "GET /readyz", "GET /openapi.json"] {
        stranger.ok(line, Null).await;
    }
    assert_eq!(shell(&lab, &format!("grep -rlF {} ~", admin.0)).await.code, Some(1));

    let stream = reader.begin("GET /v1/events", Null).await;
    order(&lab, "token revoke made-before").await.ok();
    stream.collect().await.unwrap();
    assert_eq!(reader.verdict("GET /v1/cells", Null).await, "401 unauthorized");
    assert_eq!(order(&lab, "token create alice --role admin").await.code, Some(5));
    assert!(order(&lab, "token list").await.ok().contains("alice     approver"));
}

async fn bad_input_is_refused_with_its_cause_and_never_repeats_a_secret(lab: Lab) {
    let (_gateway, admin) = Api::start(&lab, "").await;
    for (fields, verdict, cause) in [
        (json!({"policy": "version = "}), "422 invalid_policy", "policy:1"),
        (json!({"policy": "#".repeat(1 << 20)}), "413 too_large", "1 MiB"),
        (json!({"secrets": {}}), "422 secret_unavailable", "no value was supplied"),
        (json!({"secrets": {"key": "hunter2", "kye": "hunter2"}}), "400 invalid_request", "`kye`"),
        (json!({"secrets": "hunter2"}), "400 invalid_request", "under its name"),
        (json!({"lables": {}}), "400 invalid_request", "unknown field `lables`"),
        (json!({"labels": {"a b": ""}}), "400 invalid_request", "cannot be a label"),
        (json!({"ttl": "soon"}), "400 invalid_request", "a lifetime is"),
        (json!({"interface": "tap0"}), "400 invalid_request", "exactly one of"),
        (json!({"listen": API}), "422 source_unusable", "cannot listen"),
        (json!({"listen": null, "netns": "/run/netns/none"}), "422 source_unusable", "/run/netns/none"),
    ] {
        let answer = admin.call("PUT /v1/cells/one", cell_with("one", fields)).await;
        assert_eq!(
            format!("{} {}", answer.status, answer.json()["code"].as_str().unwrap()),
            verdict,
            "{cause}"
        );
        assert!(answer.text().contains(cause) && !answer.text().contains("hunter2"), "{}", answer.text());
    }
    assert_eq!(admin.verdict("GET /v1/cells?labels=a=b", Null).await, "400 invalid_request");
    assert_eq!(admin.verdict("PUT /v1/cells/..%2Fa", cell_with("a", Null)).await, "400 invalid_request");
    assert_eq!(admin.ok("GET /v1/cells", Null).await, json!({"cells": []}));
}

async fn beyond_loopback_it_needs_tls(lab: Lab) {
    let refused = order(&lab, "serve --api 0.0.0.0:7070").await;
    assert!(refused.code == Some(2) && refused.stderr.contains("needs TLS"), "{refused:?}");

    let (chain, key) = lab.certificate(&["gateway.test"]);
    let flags =
        ["--api", "0.0.0.0:7070", "--api-cert", chain.to_str().unwrap(), "--api-key", key.to_str().unwrap()];
    let _gateway = Gateway::start(&lab, &flags);
    let port = Port { address: API.into(), ca: std::fs::read_to_string(lab.path("etc/lab-ca.pem")).unwrap() };
    let stream = port.secure(port.dial().await.unwrap(), "gateway.test").await.unwrap();
    assert_eq!(
        Connection::over(stream, Http::V1).await.fetch("GET https://gateway.test/healthz").await.status,
        200
    );
}

async fn no_rule_opens_it_to_a_cell_of_this_process_or_of_another(lab: Lab) {
    let (_gateway, _neighbour) = (Gateway::start(&lab, &["--api", API]), lab.http(7071).await);
    let policy =
        allow_any("hosts = ['api.test', 'host.cellgate.internal', '127.0.0.1']\nports = [7070, 7071]");
    let (port, run) = (Port::attach(&lab, "one", &policy, "").await, lab.start(&policy));

    for (number, verdict) in [(7070, "403 denied_by_rule"), (7071, "200")] {
        let hosts =
            ["api.test", "host.cellgate.internal", "127.0.0.1"].map(|host| format!("{host}:{number}"));
        let mut streams = vec![(&hosts[1], run.tcp(&hosts[1]).unwrap())];
        for host in &hosts {
            streams.push((host, port.tunnel(host).await));
        }
        for (host, stream) in streams {
            let answer =
                Connection::over(stream, Http::V1).await.fetch(&format!("GET http://{host}/healthz")).await;
            assert_eq!(answer.verdict(), verdict, "{host}");
        }
    }
}

async fn events_resume_with_no_gap_or_repeat_across_a_crash_and_past_a_stalled_reader(lab: Lab) {
    lab.https(443).await;
    let (gateway, admin) = Api::start(&lab, "").await;
    let (mut live, _stalled) =
        (admin.begin("GET /v1/events", Null).await, admin.begin("GET /v1/events", Null).await);
    let ports = [admin.put("one", json!({"labels": {"tenant": "a"}})).await, admin.put("two", Null).await];
    let first = live.frame().await.unwrap().unwrap().into_data().unwrap();
    assert!(
        first.starts_with(b"id: 1\ndata: {") && str::from_utf8(&first).unwrap().contains(r#"{"tenant":"a"}"#)
    );
    // More than the stalled reader's buffers hold.
    let (mut connection, path) = (ports[0].connect("api.test").await, "x".repeat(4000));
    for _ in 0..1500 {
        assert_eq!(connection.fetch(&format!("GET https://api.test/{path}")).await.status, 200);
    }
    let mut events = admin.events(0).await;
    ports[1].get("api.test").await;
    drop(gateway);

    let _gateway = Api::gateway(&lab);
    ports[1].get("other.test").await;
    order(&lab, "run --name mine -- true").await.ok();
    for cell in ["one", "two"] {
        admin.ok(&format!("DELETE /v1/cells/{cell}"), Null).await;
    }
    events.extend(admin.events(events.last().unwrap().0).await);
    assert!(
        events.iter().map(|event| event.0).eq(1..=events.len() as u64) && events == admin.events(0).await
    );
    for cell in ["one", "two", "mine"] {
        assert!(
            events.iter().map(|event| &event.1).filter(|it| it["cell"] == cell).eq(&records(&lab, cell)),
            "{cell}"
        );
    }
    assert_eq!(admin.verdict("GET /v1/events?after=99999", Null).await, "404 not_found");
}

async fn an_approver_lets_a_held_request_through(lab: Lab) {
    let origin = lab.https(443).await;
    let (_gateway, admin) = Api::start(&lab, "").await;
    let asking = format!("{TENANT}[[ask]]\nprograms = ['*']\nhosts = ['api.test']\n");
    let (port, approver) =
        (admin.put("one", json!({"policy": asking})).await, Api::token(&lab, "alice", "approver").await);
    let held = tokio::spawn(async move { port.get("api.test").await.verdict() });
    until(&lab, "pending --json", |questions| questions[0].is_object()).await;

    let question = &approver.ok("GET /v1/questions", Null).await["questions"][0];
    assert!(
        question["cell"] == "one" && question["host"] == "api.test" && origin.seen().is_empty(),
        "{question}"
    );
    approver.ok(&format!("POST /v1/questions/{}/approve", question["id"].as_str().unwrap()), Null).await;
    assert_eq!(held.await.unwrap(), "200");
}

async fn a_script_can_tell_failures_apart_by_status_and_by_json(lab: Lab) {
    lab.write("work/tenant.toml", TENANT);
    lab.write("work/key", "\u{feff}key-from-a-file\r\n");
    let attach =
        "attach one --policy tenant.toml --listen 127.0.0.1:3128 --secret key=key --label job=7 --ttl 1h";
    let fails = async |line: &str, status, code: &str| {
        let failed = order(&lab, &format!("{line} --json")).await;
        let said: serde_json::Value = serde_json::from_str(&failed.stdout).unwrap();
        assert_eq!((failed.code, said["code"].as_str()), (Some(status), Some(code)), "{line}: {failed:?}");
    };
    fails(attach, 3, "unavailable").await;
    fails("detach one", 3, "unavailable").await;

    let _gateway = Gateway::start(&lab, &[]);
    fails(&attach.replace("--secret key=key", ""), 6, "secret_unavailable").await;
    let made = crate::gateway::json(&lab, &format!("{attach} --json")).await;
    assert_eq!(made["env"], crate::gateway::json(&lab, "env one --json").await);
    fails(attach, 5, "conflict").await;
    fails(&attach.replace("one", "two"), 7, "source_unusable").await;
    fails(&attach.replace("one", "two").replace("tenant.toml", "key"), 2, "invalid_policy").await;
    fails("approve 0", 4, "not_found").await;
    fails("reject 0", 4, "not_found").await;
    for command in ["ca", "env", "reload", "revoke", "detach"] {
        fails(&format!("{command} two"), 4, "not_found").await;
        assert!(crate::gateway::json(&lab, &format!("{command} one --json")).await.is_object());
    }
    assert!(
        records(&lab, "one")[0]["labels"]["job"] == "7"
            && !lab.path(&format!("{STATE}/cells/one.json")).exists()
    );
}

cellgate_lab::tests![
    each_role_can_do_its_own_and_a_revoked_token_nothing,
    bad_input_is_refused_with_its_cause_and_never_repeats_a_secret,
    beyond_loopback_it_needs_tls,
    no_rule_opens_it_to_a_cell_of_this_process_or_of_another,
    events_resume_with_no_gap_or_repeat_across_a_crash_and_past_a_stalled_reader,
    an_approver_lets_a_held_request_through,
    a_script_can_tell_failures_apart_by_status_and_by_json,
];
