//! Each behaviour of an origin, fetched by real clients directly and through a cell. The two must agree, or the
//! difference must be in [`DIFFERENCES`] and, with its reason, in the manual.

mod behaviours;
mod origin;
pub(crate) mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cellgate_lab::{Finished, Lab, allow};
use serde_json::json;

use self::behaviours::Behaviour;

/// The first speaks only HTTP/1.1. The second offers HTTP/2 too, so cellgate speaks that whatever the client does.
const PORTS: [u16; 2] = [443, 8443];

/// A behaviour, what the client gets through a cell, and why.
const DIFFERENCES: &[(&str, &str, &str)] = &[
    ("no-answer", "502", EXPLAINED),
    ("two-lengths", "502", AMBIGUOUS),
    ("transfer-gzip", "502", AMBIGUOUS),
    ("bad-header-line", "502", AMBIGUOUS),
    ("closes-on-reuse-get", "200", SENT_AGAIN),
    ("http11-required", "200", SENT_AGAIN),
    ("refused-stream", "200", SENT_AGAIN),
    ("early-answer", "429", READ_AWAY),
    ("early-answer-late-body", "429", READ_AWAY),
    ("early-answer-then-close", "413", READ_AWAY),
    ("repeated-length", "200", TIDIED),
    ("listed-length", "200", TIDIED),
    ("length-and-chunks", "200", TIDIED),
    ("bare-line-feeds", "200", TIDIED),
    ("unasked-continue", "200", INTERIM),
    ("early-hints", "200", INTERIM),
];
const EXPLAINED: &str = "The agent is told that it was the origin that hung up.";
const AMBIGUOUS: &str = "cellgate and the client could disagree on where the response ends.";
const SENT_AGAIN: &str = "cellgate sends it again, which some clients would not.";
const READ_AWAY: &str = "cellgate reads the rest of the upload, so the client always sees the answer.";
const TIDIED: &str = "cellgate rewrites the headers, so a strict client accepts them.";
const INTERIM: &str = "cellgate drops a 1xx response that the client did not ask for.";

type Results = BTreeMap<(u16, String), String>;

/// Each line is `PORT NAME STATUS whole|broken LENGTH CRC HEADERS`, with a result for each request of the case.
async fn fetch_all(lab: &Lab, policy: Option<&str>, client: &str) -> Results {
    let program =
        if client.starts_with("node") { ["node", "clients.mjs"] } else { ["python3", "clients.py"] };
    let mut command = policy.map_or_else(|| lab.command("env"), |policy| lab.run_command(policy));
    if policy.is_none() {
        for variable in ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"] {
            command.env(variable, lab.path("etc/lab-ca.pem"));
        }
    }
    command.args(program).arg(client);
    let printed = tokio::task::spawn_blocking(move || Finished::of(&mut command)).await.unwrap().ok();
    let results = printed.lines().map(|line| {
        let [port, name, result] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        ((port.parse().unwrap(), name.to_owned()), result.to_owned())
    });
    results.collect()
}

async fn compare(lab: Lab, client: &str) {
    let table: Arc<[Behaviour]> = behaviours::all().await.into();
    origin::serve(&lab, PORTS[0], &["http/1.1"], &table).await;
    origin::serve(&lab, PORTS[1], &["h2", "http/1.1"], &table).await;
    let is_served = |port, it: &Behaviour| if port == PORTS[0] { it.over_http1 } else { it.over_http2 };
    // Node's HTTP/2 client has no other version to fall back on.
    let ports = PORTS.into_iter().skip((client == "node-http2").into());
    let cases = ports.flat_map(|port| table.iter().filter(move |it| is_served(port, it)).map(move |it| {
        json!({"port": port, "name": it.name, "method": it.method, "upload": it.upload, "times": it.times, "headers": it.asks})
    }));
    let cases: Vec<_> = cases.collect();
    lab.write("work/cases.json", json!(cases).to_string());
    lab.write("work/clients.py", include_str!("clients.py"));
    lab.write("work/clients.mjs", include_str!("clients.mjs"));

    let direct = fetch_all(&lab, None, client).await;
    assert_eq!(direct.len(), cases.len());
    assert!(direct[&(PORTS[1], "plain".into())].starts_with("200 whole 1000 "), "{direct:#?}");

    let mut wrong = BTreeSet::new();
    for secret in ["", "secret = 'key'"] {
        let policy = allow(&format!("programs = ['*']\nhosts = ['*.api.test']\nports = {PORTS:?}\n{secret}"));
        let through = fetch_all(&lab, Some(&policy), client).await;
        for (case @ (port, name), expected) in &direct {
            let got = &through[case];
            let is_listed = |&(listed, status, _): &(&str, &str, &str)| {
                listed == name && got.split(" | ").all(|one| one.starts_with(&format!("{status} whole")))
            };
            if got != expected && !DIFFERENCES.iter().any(is_listed) {
                wrong.insert(format!("{port} {name} {secret}: `{expected}` directly, `{got}` in a cell"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

async fn curl_http1(lab: Lab) {
    compare(lab, "curl-http1").await;
}

async fn curl_http2(lab: Lab) {
    compare(lab, "curl-http2").await;
}

async fn python_requests(lab: Lab) {
    compare(lab, "requests").await;
}

async fn python_httpx_http2(lab: Lab) {
    compare(lab, "httpx").await;
}

async fn node_fetch(lab: Lab) {
    compare(lab, "node-fetch").await;
}

async fn node_http2(lab: Lab) {
    compare(lab, "node-http2").await;
}

async fn the_manual_gives_each_difference_and_its_reason(_: Lab) {
    let (manual, table) = (include_str!("../../../docs/compatibility.md"), behaviours::all().await);
    for (name, _, reason) in DIFFERENCES {
        assert!(table.iter().any(|behaviour| behaviour.name == *name), "{name} is not tested");
        let mut rows = manual.lines().filter(|row| row.contains(&format!("`{name}`")));
        assert!(rows.any(|row| row.contains(reason)), "the manual lacks {name}: {reason}");
    }
}

cellgate_lab::tests![
    curl_http1,
    curl_http2,
    python_requests,
    python_httpx_http2,
    node_fetch,
    node_http2,
    the_manual_gives_each_difference_and_its_reason,
];
