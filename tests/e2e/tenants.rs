//! Cells that a platform makes: their policies, secrets and lifetimes, and those that a file declares.

use std::fs;

use cellgate_lab::{KEY, Lab};
use serde_json::Value::Null;
use serde_json::json;

use crate::gateway::{
    API, Api, Gateway, Port, STATE, TENANT, allow_any, cell_with, keys, order, records, shell, until,
};

async fn a_supplied_key_is_added_rotated_kept_encrypted_and_gone_with_its_cell(lab: Lab) {
    let origin = lab.https(443).await;
    let (gateway, admin) = Api::start(&lab, "").await;
    let port = admin.put("one", Null).await;
    let mut kept_open = port.connect("api.test").await;
    kept_open.fetch("GET https://api.test/").await;
    admin.ok("PUT /v1/cells/one/secrets/key", json!({"value": "rotated-key-of-one"})).await;
    assert_eq!(
        admin.verdict("PUT /v1/cells/one/secrets/key", json!({"value": ""})).await,
        "422 secret_unavailable"
    );
    assert_eq!(admin.verdict("PUT /v1/cells/one/secrets/kye", json!({"value": "a"})).await, "404 not_found");
    kept_open.fetch("GET https://api.test/").await;
    drop(gateway);

    let _gateway = Api::gateway(&lab);
    port.get("api.test").await;
    assert_eq!(keys(&origin), ["key-of-one", "rotated-key-of-one", "rotated-key-of-one"]);
    assert_eq!(shell(&lab, "grep -rl key-of-one ~").await.code, Some(1));
    for route in ["cells", "cells/one", "cells/one/guest", "status", "events?after=0&follow=false"] {
        assert!(!admin.call(&format!("GET /v1/{route}"), Null).await.text().contains("key-of-one"));
    }
    admin.ok("DELETE /v1/cells/one", Null).await;
    assert_eq!(fs::read_dir(lab.path(&format!("{STATE}/cells"))).unwrap().count(), 0);
    let without = cell_with("one", json!({"secrets": {}}));
    assert_eq!(admin.verdict("PUT /v1/cells/one", without).await, "422 secret_unavailable");
}

async fn putting_a_cell_again_changes_only_what_differs(lab: Lab) {
    let origin = lab.https(443).await;
    let (_gateway, admin) = Api::start(&lab, "").await;
    let (port, twin) = tokio::join!(admin.put("one", Null), admin.put("one", Null));
    assert_eq!((&port.address, &port.ca, records(&lab, "one").len()), (&twin.address, &twin.ca, 2));

    admin.put("one", json!({"policy": format!("{TENANT}methods = ['POST']"), "secrets": {}})).await;
    assert_eq!(port.get("api.test").await.verdict(), "403 request_not_allowed");
    assert_eq!(
        admin.verdict("PUT /v1/cells/one", cell_with("one", json!({"listen": "127.0.0.1:9"}))).await,
        "409 conflict"
    );
    admin.put("one", json!({"labels": {"tenant": "a"}, "secrets": {}})).await;
    admin.put("two", json!({"labels": {"tenant": "b"}, "ttl": 1.0})).await;
    assert_eq!(
        (port.get("api.test").await.verdict(), keys(&origin)),
        ("200".into(), vec!["key-of-one".into()])
    );

    let listed = admin.ok("GET /v1/cells?label=tenant=a", Null).await;
    assert!(listed["cells"][0]["name"] == "one" && listed["cells"][1].is_null(), "{listed}");
    until(&lab, "status --json", |status| status["cells"][1].is_null()).await;
    assert_eq!(records(&lab, "two").last().unwrap()["event"], "stop");
    admin.ok("POST /v1/cells/one/revoke", Null).await;
    assert_eq!(admin.put("one", Null).await.get("api.test").await.verdict(), "403 revoked");

    Port::attach(&lab, "owners", "", "").await;
    assert_eq!(admin.verdict("PUT /v1/cells/owners", cell_with("owners", Null)).await, "409 conflict");
}

async fn a_tenant_gets_nothing_of_the_gateway_but_what_the_ceiling_grants(lab: Lab) {
    let origin = lab.https(443).await;
    let shared = |host| {
        let secret = "[secret.shared]\nfrom = 'env:LAB_KEY'\ninject = 'bearer'\n";
        json!({"policy": allow_any(&format!("hosts = ['{host}']\nsecret = 'shared'")) + secret, "secrets": {}})
    };
    let (gateway, admin) = Api::start(&lab, shared("shared.test")["policy"].as_str().unwrap()).await;
    let command =
        TENANT.replace("'supplied'", &format!("'command:touch {}'", lab.path("work/ran").display()));
    for fields in
        [shared("api.test"), json!({"policy": command}), json!({"policy": TENANT.replace("api.", "*.api.")})]
    {
        assert_eq!(
            admin.verdict("PUT /v1/cells/one", cell_with("one", fields)).await,
            "403 policy_not_permitted"
        );
    }
    let port = admin.put("one", shared("shared.test")).await;
    port.get("shared.test").await;
    assert_eq!(
        admin.verdict("PUT /v1/cells/one", cell_with("one", shared("api.test"))).await,
        "403 policy_not_permitted"
    );
    drop(gateway);

    // Without the ceiling, what it granted is gone, and no name leads to a private address.
    let gateway = Gateway::start(&lab, &["--api", API]);
    assert!(
        gateway.notices.contains("cell one is closed") && port.dial().await.is_err(),
        "{}",
        gateway.notices
    );
    assert_eq!(admin.verdict("PUT /v1/cells/two", cell_with("two", Null)).await, "403 policy_not_permitted");
    let public = admin.put("two", json!({"policy": TENANT.replace("addresses = ['127.0.0.0/8']", "")})).await;
    assert_eq!(public.get("api.test").await.verdict(), "403 private_address");
    assert!(keys(&origin) == [KEY] && !lab.path("work/ran").exists());
}

async fn a_tenant_shares_counts_only_by_its_labels_and_cannot_touch_the_ceilings(lab: Lab) {
    let limit = |keys: &str| format!("[[limit]]\nname = 'model'\nhosts = ['api.test']\n{keys}\n");
    let origin = lab.https(443).await;
    let (_gateway, admin) = Api::start(&lab, &limit("requests = 3\nper = '1d'\nshared_by = 'plan'")).await;
    let cell = |tenant: &str, keys: &str| json!({"policy": format!("{TENANT}{}", limit(keys)), "labels": {"tenant": tenant, "plan": "free"}});
    let own = "requests = 1\nshared_by = 'tenant'";
    let mut verdicts = Vec::new();
    for (name, tenant) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
        verdicts.push(admin.put(name, cell(tenant, own)).await.get("api.test").await.verdict());
    }
    assert_eq!(verdicts, ["200", "403 limit_exceeded", "200"]);
    for name in ["a1", "a3"] {
        let unlabelled = cell_with(name, cell("a", "requests = 1\nshared_by = 'team'"));
        assert_eq!(
            admin.verdict(&format!("PUT /v1/cells/{name}"), unlabelled).await,
            "403 policy_not_permitted"
        );
    }

    // With the ceiling's name and label, and a count that starts again each second.
    let port = admin.put("c1", cell("c", "requests = 9\nper = '1s'\nshared_by = 'plan'")).await;
    assert_eq!(port.get("api.test").await.verdict(), "200");
    tokio::time::sleep(std::time::Duration::from_millis(1100)).await;
    assert_eq!((port.get("api.test").await.verdict(), origin.seen().len()), ("403 limit_exceeded".into(), 3));

    admin.ok("DELETE /v1/cells/a1", Null).await;
    let usage = admin.ok("GET /v1/usage?by=label:tenant&since=1h", Null).await;
    let rows = usage["usage"].as_array().unwrap().iter();
    let rows: Vec<_> = rows.map(|row| json!([row["name"], row["requests"], row["denied"]])).collect();
    assert_eq!(json!(rows), json!([["a", 1, 1], ["b", 1, 0], ["c", 1, 1]]));
    assert_eq!(admin.verdict("GET /v1/usage?by=tenant", Null).await, "400 invalid_request");
}

async fn a_cell_that_lacks_a_secret_at_a_restart_opens_when_it_is_there(lab: Lab) {
    let (origin, gateway, file) =
        (lab.https(443).await, Gateway::start(&lab, &[]), lab.write("etc/key", "first-key"));
    let secret = format!("[secret.key]\nfrom = 'file:{}'\ninject = 'bearer'\n", file.display());
    let port =
        Port::attach(&lab, "one", &(allow_any("hosts = ['api.test']\nsecret = 'key'") + &secret), "").await;
    drop(gateway);
    fs::remove_file(&file).unwrap();

    let gateway = Gateway::start(&lab, &[]);
    assert!(
        gateway.notices.contains("tried again by itself") && port.dial().await.is_err(),
        "{}",
        gateway.notices
    );
    fs::write(&file, "second-key").unwrap();
    until(&lab, "status --json", |status| status["cells"][0]["state"] == "running").await;
    port.get("api.test").await;
    assert_eq!(keys(&origin), ["second-key"]);
}

async fn declared_cells_follow_their_file_and_decide_readiness(lab: Lab) {
    let (origin, probe) = (lab.https(443).await, Api(String::new()));
    lab.policy(&TENANT.replace("version = 1", ""));
    let declare = |name, port| {
        format!(
            "[cell.{name}]\npolicy = 'policy.toml'\nlisten = '127.0.0.1:{port}'\nsecrets.key = '{name}.key'\n"
        )
    };
    let start = |text: String| {
        lab.write("work/cells.toml", text);
        Gateway::start(&lab, &["--api", API, "--cells", "cells.toml"])
    };
    lab.write("work/one.key", "key-of-one");
    let gateway = start(declare("one", 3128) + &declare("two", 3129));
    assert_eq!(probe.verdict("GET /readyz", Null).await, "503 unavailable");
    lab.write("work/two.key", "key-of-two");
    until(&lab, "status --json", |status| status["cells"][1]["state"] == "running").await;
    probe.ok("GET /readyz", Null).await;
    let port = Port { address: "127.0.0.1:3128".into(), ca: order(&lab, "ca one").await.ok() };
    port.get("api.test").await;
    drop(gateway);

    lab.write("work/one.key", "new-key-of-one");
    let gateway = start(format!("\u{feff}{}labels.team = 'red'", declare("one", 3128).replace('\n', "\r\n")));
    port.get("api.test").await;
    let cells = &crate::gateway::json(&lab, "status --json").await["cells"];
    assert!(cells[0]["labels"]["team"] == "red" && cells[1].is_null(), "{cells}");
    lab.write("work/one.key", "last-key-of-one");
    lab.write("work/cells.toml", declare("one", 3128) + &declare("two", 3129));
    order(&lab, "upgrade").await.ok();
    port.get("api.test").await;
    let cells = &crate::gateway::json(&lab, "status --json").await["cells"];
    assert!(cells[0]["labels"] == json!({}) && cells[1]["state"] == "running", "{cells}");
    assert_eq!(keys(&origin), ["key-of-one", "new-key-of-one", "last-key-of-one"]);
    drop(gateway);

    let mistyped = declare("one", 3128).replace("listen", "lisen");
    for (text, cause) in [(mistyped.as_str(), "unknown field `lisen`"), ("", "it is empty")] {
        lab.write("work/cells.toml", text);
        let refused = order(&lab, "serve --cells cells.toml").await;
        assert!(refused.code == Some(2) && refused.stderr.contains(cause), "{refused:?}");
    }
    assert!(lab.path(&format!("{STATE}/cells/one.json")).exists());
}

cellgate_lab::tests![
    a_supplied_key_is_added_rotated_kept_encrypted_and_gone_with_its_cell,
    putting_a_cell_again_changes_only_what_differs,
    a_tenant_gets_nothing_of_the_gateway_but_what_the_ceiling_grants,
    a_tenant_shares_counts_only_by_its_labels_and_cannot_touch_the_ceilings,
    a_cell_that_lacks_a_secret_at_a_restart_opens_when_it_is_there,
    declared_cells_follow_their_file_and_decide_readiness,
];
