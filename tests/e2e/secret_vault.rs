//! What only a cluster of Vault Enterprise does, from a stand-in. The interop suite has the real Vault.

use std::collections::VecDeque;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cellgate_lab::{Cell, Finished, Http, Lab, Origin, allow, full};
use http::{Request, Response};
use hyper::body::Incoming;
use serde_json::json;

cellgate_lab::tests![
    passing_trouble_is_waited_out,
    lasting_trouble_is_named_after_a_few_tries,
    a_standby_leads_to_the_active_node_unless_that_drops_tls,
];

/// A status, and one header to go with it.
type Trouble = (u16, &'static str, &'static str);

/// Has a secret in the namespace `admin/team`, and first answers with each of `troubles`.
async fn vault(lab: &Lab, port: u16, troubles: &[Trouble]) -> Origin {
    let troubles = Arc::new(Mutex::new(VecDeque::from(troubles.to_vec())));
    let handler = move |request: Request<Incoming>| {
        let data = match request.uri().path() {
            "/v1/sys/internal/ui/mounts/team/kv/api" => {
                json!({ "path": "admin/team/kv/", "options": { "version": "2" } })
            }
            "/v1/team/kv/data/api" => json!({ "data": { "key": "\u{feff}from-the-child\r\n" } }),
            _ => return std::future::ready(Response::builder().status(404).body(full("{}")).unwrap()),
        };
        assert_eq!(
            [&request.headers()["x-vault-namespace"], &request.headers()["x-vault-token"]],
            ["admin", "t0ken"]
        );
        let (status, name, value) = troubles.lock().unwrap().pop_front().unwrap_or((200, "age", "0"));
        let body = full(json!({ "data": data }).to_string());
        std::future::ready(Response::builder().status(status).header(name, value).body(body).unwrap())
    };
    lab.https_with(port, &[Http::V1], handler).await
}

fn run(lab: &Lab, port: u16) -> Command {
    let secret = "[secret.key]\nfrom = 'vault:team/kv/api#key'\ninject = 'bearer'\n";
    let mut run = lab.run_command(&(allow("hosts = ['api.test']\nsecret = 'key'") + secret));
    run.env("VAULT_ADDR", format!("https://vault.test:{port}"));
    run.envs([("VAULT_TOKEN", "t0ken\r"), ("VAULT_NAMESPACE", "admin")]);
    run
}

fn reads(vault: &Origin) -> usize {
    vault.lines().iter().filter(|line| line.contains("/team/")).count()
}

async fn passing_trouble_is_waited_out(lab: Lab) {
    let troubles = [
        (429, "retry-after", "2"),
        (412, "age", "0"),
        (200, "age", "0"),
        (503, "age", "0"),
        (500, "age", "0"),
    ];
    let (vault, api, started) = (vault(&lab, 8200, &troubles).await, lab.https(443).await, Instant::now());

    let cell = Cell::start(run(&lab, 8200));
    cell.fetch("GET https://api.test/").await;

    assert_eq!(api.seen()[0].header("authorization"), "Bearer from-the-child");
    assert!(reads(&vault) == 6 && started.elapsed() > Duration::from_secs(3));
}

async fn lasting_trouble_is_named_after_a_few_tries(lab: Lab) {
    for (port, trouble, tries, cause) in [
        (8200, (503, "age", "0"), 3, "healthy"),
        (8201, (429, "retry-after", "3600"), 1, "limiting requests"),
        (8202, (501, "age", "0"), 1, "501"),
    ] {
        let vault = vault(&lab, port, &[trouble; 9]).await;

        let run = Finished::of(run(&lab, port).env("VAULT_MAX_RETRIES", "2").arg("true"));

        assert!(run.code == Some(125) && run.stderr.contains(cause) && reads(&vault) == tries, "{run:?}");
    }
    let quoted = Finished::of(run(&lab, 8200).env("VAULT_TOKEN", "\"t0ken\"").arg("true"));
    assert!(quoted.stderr.contains("$VAULT_TOKEN: the value has quotes"), "{quoted:?}");
}

async fn a_standby_leads_to_the_active_node_unless_that_drops_tls(lab: Lab) {
    let (active, plain) = (vault(&lab, 8200, &[]).await, lab.http(80).await);
    vault(&lab, 8201, &[(307, "location", "https://active.test:8200/v1/sys/internal/ui/mounts/team/kv/api")])
        .await;
    vault(&lab, 8202, &[(307, "location", "http://active.test/v1/sys/internal/ui/mounts/team/kv/api")]).await;

    Finished::of(run(&lab, 8201).arg("true")).ok();
    assert!(Finished::of(run(&lab, 8202).arg("true")).stderr.contains("307"));
    assert_eq!((reads(&active), plain.connections()), (1, 0));
}
