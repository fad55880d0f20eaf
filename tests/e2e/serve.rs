//! `cellgate serve`, with cells that are attached by `--listen`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use base64::Engine;
use cellgate_lab::{Answer, Connection, Http, KEY, Lab, Owner, allow, request, streamed};
use http::Response;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::gateway::{Gateway, Port, STATE, allow_any, finish, json, order, records, until};
use crate::wire::{read_head, read_rest};

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";

async fn connect_socks_and_plain_http_each_give_the_same_flow(lab: Lab) {
    let (secure, plain) = (lab.https(443).await, lab.http(80).await);
    let _gateway = Gateway::start(&lab, &[]);
    let policy = allow_any(WITH_KEY) + &allow_any("hosts = ['docs.test']\nports = [80]");
    let port = Port::attach(&lab, "one", &policy, "").await;

    assert_eq!(port.get("api.test").await.verdict(), "200");
    assert_eq!(port.get("other.test").await.verdict(), "403 host_not_allowed");
    for (host, verdict) in [("api.test", "200"), ("bad.test", "403 host_not_allowed")] {
        let mut socks = port.dial().await.unwrap();
        socks
            .write_all(&[b"\x05\x01\x00\x05\x01\x00\x03\x08", host.as_bytes(), &[1, 187]].concat())
            .await
            .unwrap();
        let mut replies = [0; 12];
        socks.read_exact(&mut replies).await.unwrap();
        assert_eq!(replies[..4], [5, 0, 5, 0]);
        let mut connection = Connection::over(port.secure(socks, host).await.unwrap(), Http::V1).await;
        assert_eq!(connection.fetch(&format!("GET https://{host}/")).await.verdict(), verdict);
    }
    // The second request must not ride on the first one's decision.
    let mut proxied = port.dial().await.unwrap();
    let get = |host| {
        format!("GET http://{host}/a HTTP/1.1\r\nHost: {host}\r\nProxy-Authorization: Basic eDp5\r\n\r\n")
    };
    proxied.write_all((get("docs.test") + &get("other.test")).as_bytes()).await.unwrap();
    assert!(read_head(&mut proxied).await.contains("connection: close"));

    let keys: Vec<String> = secure.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, [format!("Bearer {KEY}"), format!("Bearer {KEY}")]);
    assert_eq!(
        (plain.lines(), plain.seen()[0].header("proxy-authorization")),
        (vec!["GET /a".into()], "".into())
    );
    let log = records(&lab, "one");
    assert_eq!(
        log.iter().filter(|record| record["decision"] == "deny" && record["program"] == "unknown").count(),
        2
    );
    let variables = order(&lab, "env one").await.ok();
    assert!(variables.contains(&format!("\nHTTPS_PROXY=http://{}\n", port.address)), "{variables}");
    assert!(variables.starts_with("API_KEY=") && !variables.contains(KEY));
}

async fn a_port_beyond_loopback_takes_only_its_own_cells_token(lab: Lab) {
    let origin = lab.http(80).await;
    let _gateway = Gateway::start(&lab, &[]);
    lab.policy(&allow_any("hosts = ['docs.test']\nports = [80]"));
    let mut tokens = Vec::new();
    for (name, number) in [("one", 3128), ("two", 3129)] {
        order(&lab, &format!("attach {name} --policy policy.toml --listen 0.0.0.0:{number}")).await.ok();
        let variables = order(&lab, &format!("env {name}")).await.ok();
        tokens.push(
            variables.split_once(&format!("//{name}:")).unwrap().1.split_once('@').unwrap().0.to_owned(),
        );
    }
    let port = Port { address: "127.0.0.1:3128".into(), ca: String::new() };

    for (token, status, socks_status) in [("", 407, 1), (&tokens[1], 407, 1), (&tokens[0], 200, 0)] {
        let login = base64::prelude::BASE64_STANDARD.encode(format!("one:{token}"));
        let mut client = port.dial().await.unwrap();
        let head = format!(
            "GET http://docs.test/ HTTP/1.1\r\nHost: docs.test\r\nProxy-Authorization: Basic {login}\r\n\r\n"
        );
        client.write_all(head.as_bytes()).await.unwrap();
        assert!(read_head(&mut client).await.starts_with(&format!("HTTP/1.1 {status}")));

        let mut socks = port.dial().await.unwrap();
        let length = [u8::try_from(token.len()).unwrap()];
        socks
            .write_all(&[b"\x05\x02\x00\x02\x01\x01u".as_slice(), &length, token.as_bytes()].concat())
            .await
            .unwrap();
        assert_eq!(socks.read_u32().await.unwrap().to_be_bytes(), [5, 2, 1, socks_status]);
    }
    let mut anonymous = port.dial().await.unwrap();
    anonymous.write_all(b"\x05\x01\x00").await.unwrap();
    assert_eq!(anonymous.read_u16().await.unwrap(), 0x05ff);
    assert_eq!(origin.lines(), ["GET /"]);
    let shown = order(&lab, "status --json").await.ok()
        + &records(&lab, "one").iter().map(|it| it.to_string()).collect::<String>();
    assert!(!shown.contains(&tokens[0]));
}

async fn attach_warns_of_rules_that_cannot_match_and_detach_leaves_only_the_log(lab: Lab) {
    lab.policy(&allow("name = 'named'\nhosts = ['api.test']"));
    let attach = "attach one --policy policy.toml --listen 127.0.0.1:3128";
    let refused = order(&lab, attach).await;
    assert!(
        refused.code == Some(3) && refused.stderr.contains("Start `cellgate serve` first"),
        "{refused:?}"
    );

    let _gateway = Gateway::start(&lab, &[]);
    assert!(order(&lab, "serve").await.stderr.contains("already running"));
    let listening = |table| fs::read_to_string(table).unwrap().matches(" 0A ").count();
    assert_eq!(listening("/proc/net/tcp") + listening("/proc/net/tcp6"), 0);
    assert!(order(&lab, attach).await.stderr.contains("rule `named` can never match"));
    assert!(order(&lab, attach).await.stderr.contains("already attached"));
    assert!(
        order(&lab, &attach.replace("one", "two")).await.stderr.contains("cannot listen on 127.0.0.1:3128")
    );
    let port = Port { address: "127.0.0.1:3128".into(), ca: order(&lab, "ca one").await.ok() };
    assert_eq!(port.get("api.test").await.verdict(), "403 program_unknown");

    order(&lab, "detach one").await.ok();
    assert!(port.dial().await.is_err());
    assert_eq!(fs::read_dir(lab.path(&format!("{STATE}/cells"))).unwrap().count(), 0);
    assert_eq!(json(&lab, "status --json").await["cells"], serde_json::json!([]));
    order(&lab, &format!("log verify {}", lab.path(&format!("{STATE}/logs/one.jsonl")).display())).await.ok();
    assert!(order(&lab, "detach one").await.stderr.contains("no cell is named `one`"));
}

async fn cells_come_back_after_a_crash_or_say_why_not(lab: Lab) {
    let origin = lab.https(443).await;
    let gateway = Gateway::start(&lab, &[]);
    let mut ports = Vec::new();
    for name in ["kept", "revoked", "edited"] {
        ports.push(Port::attach(&lab, name, &allow_any(WITH_KEY), "").await);
    }
    assert_eq!(ports[0].get("api.test").await.verdict(), "200");
    order(&lab, "revoke revoked").await.ok();
    fs::rename(lab.policy(&allow_any("hosts = ['**']\ninspect = true")), lab.path("work/edited.toml"))
        .unwrap();
    lab.write(&format!("{STATE}/cells/later.json"), "{\"v\": 99}");
    drop(gateway);
    assert!(ports[0].dial().await.is_err());

    let gateway = Gateway::start(&lab, &[]);
    assert_eq!(ports[0].get("api.test").await.verdict(), "200");
    assert_eq!(ports[1].get("api.test").await.verdict(), "403 revoked");
    assert_eq!(ports[2].get("api.test").await.verdict(), "200");
    assert_eq!(ports[2].get("other.test").await.verdict(), "403 host_not_allowed");
    for notice in ["keeps the last good one until `cellgate reload edited`", "version 99, is newer"] {
        assert!(gateway.notices.contains(notice), "{}", gateway.notices);
    }
    order(&lab, "reload edited").await.ok();
    assert_eq!(ports[2].get("other.test").await.verdict(), "200");

    assert_eq!(origin.seen().len(), 4);
    let log = records(&lab, "kept");
    assert_eq!(log.iter().filter(|record| record["event"] == "start").count(), 2);
    assert!(log.iter().zip(1..).all(|(record, seq)| record["seq"] == seq));
    let saved = fs::metadata(lab.path(&format!("{STATE}/cells/kept.json"))).unwrap();
    assert_eq!(saved.permissions().mode() & 0o777, 0o600);
}

async fn shutdown_lets_open_streams_end_and_closes_every_log(lab: Lab) {
    let (mut feed, body) = streamed();
    let body = Arc::new(std::sync::Mutex::new(Some(body)));
    let handler = move |_| std::future::ready(Response::new(body.lock().unwrap().take().unwrap()));
    lab.https_with(443, &[Http::V1], handler).await;
    let gateway = Gateway::start(&lab, &["--grace", "1m"]);
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    let mut connection = port.connect("api.test").await;
    let response = connection.begin(request("GET https://api.test/", &[], "")).await.unwrap();

    gateway.terminate();
    while port.dial().await.is_ok() {}
    feed.send_data("the end".into()).await.unwrap();
    drop(feed);
    assert_eq!(Answer::read(response).await.unwrap().text(), "the end");
    drop(connection);

    assert_eq!(gateway.exit_code().await, Some(0));
    assert_eq!(records(&lab, "one").last().unwrap()["event"], "stop");
    assert_eq!(json(&lab, "status --json").await["serving"], false);
}

async fn metrics_count_decisions_and_name_nothing_that_a_cell_chose(lab: Lab) {
    lab.https(443).await;
    let _gateway = Gateway::start(&lab, &["--metrics", "127.0.0.1:9464"]);
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    for host in ["api.test", "a.test", "b.test"] {
        port.get(host).await;
    }
    order(&lab, "detach one").await.ok();

    let scraper = Port { address: "127.0.0.1:9464".into(), ca: String::new() };
    let mut connection = Connection::over(scraper.dial().await.unwrap(), Http::V1).await;
    let metrics = connection.fetch("GET http://localhost/metrics").await;
    for line in [
        "cellgate_decisions_total{decision=\"allow\"} 1\n",
        "cellgate_decisions_total{decision=\"deny\",reason=\"host_not_allowed\"} 2\n",
        "cellgate_transferred_bytes_total{direction=\"in\"} 2\n",
        "cellgate_cells{state=\"running\"} 0\n",
    ] {
        assert!(metrics.text().contains(line), "{line} in {}", metrics.text());
    }
    assert!(!metrics.text().contains(".test") && !metrics.text().contains("\"one"));
}

async fn no_cell_and_no_other_user_can_give_orders(mut lab: Lab) {
    let state = lab.path("state");
    let with_state = |lab: &Lab, program: &str, words: &[&str]| {
        let mut command = lab.command(program);
        command.args(words).env("CELLGATE_HOME", &state);
        command
    };
    lab.owner = Owner::Root;
    let _gateway = Gateway::of(with_state(&lab, "cellgate", &["serve"]));
    assert!(finish(with_state(&lab, "cellgate", &["status"])).await.ok().contains("is serving"));

    // The same user and files, but a network of its own: all that an attached namespace is known to lack.
    let sandboxed = finish(with_state(&lab, "unshare", &["--net", "cellgate", "status"])).await;
    assert!(sandboxed.stderr.contains("only from its own network namespace"), "{sandboxed:?}");
    let in_cell = format!("CELLGATE_HOME={} cellgate status", state.display());
    assert!(
        !finish(with_state(&lab, "cellgate", &["run", "--", "sh", "-c", &in_cell]))
            .await
            .stdout
            .contains("serving")
    );
    for path in [state.join("control"), state.join("control/serve.sock")] {
        assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0);
    }
}

async fn two_hundred_cells_share_no_secret_authority_or_placeholder(lab: Lab) {
    let origin = lab.https(443).await;
    let _gateway = Gateway::start(&lab, &[]);
    let mut ports = Vec::new();
    for number in 0..200 {
        let file = lab.write(&format!("etc/key{number}"), format!("the-key-of-cell-{number}"));
        let secret =
            format!("[secret.key]\nfrom = 'file:{}'\ninject = 'bearer'\nenv = 'API_KEY'\n", file.display());
        let policy = allow_any(&format!("hosts = ['api{number}.test']\nsecret = 'key'")) + &secret;
        ports.push(Port::attach(&lab, &format!("cell{number}"), &policy, "").await);
    }

    for (number, port) in ports.iter().enumerate() {
        let next = (number + 1) % ports.len();
        assert_eq!(port.get(&format!("api{number}.test")).await.verdict(), "200");
        assert_eq!(port.get(&format!("api{next}.test")).await.verdict(), "403 host_not_allowed");
        let host = format!("api{number}.test");
        assert!(ports[next].secure(port.tunnel(&format!("{host}:443")).await, &host).await.is_err());
    }
    let seen: Vec<_> =
        origin.seen().iter().map(|seen| (seen.host.clone(), seen.header("authorization"))).collect();
    let expected: Vec<_> =
        (0..200).map(|n| (format!("api{n}.test"), format!("Bearer the-key-of-cell-{n}"))).collect();
    assert_eq!((seen, origin.connections()), (expected, 200));

    // A neighbour's placeholder is a foreign credential, or at most stands for this cell's own key.
    let variables = order(&lab, "env cell1").await.ok();
    let borrowed = format!("Bearer {}", variables.lines().next().unwrap().strip_prefix("API_KEY=").unwrap());
    ports[0]
        .connect("api0.test")
        .await
        .send(request("GET https://api0.test/", &[("authorization", &borrowed)], ""))
        .await;
    assert!(
        origin.seen()[200..].iter().all(|seen| seen.header("authorization") == "Bearer the-key-of-cell-0")
    );
    assert_eq!(json(&lab, "status --json").await["cells"].as_array().unwrap().len(), 200);
}

async fn a_cell_that_floods_or_fills_its_limit_leaves_its_neighbour_served_and_its_log_exact(lab: Lab) {
    lab.https(443).await;
    let _gateway = Gateway::start(&lab, &[]);
    let rule = "hosts = ['api.test']\nsecret = 'key'\nmethods = ['GET']";
    let noisy = Arc::new(Port::attach(&lab, "noisy", &allow_any(rule), "--max-connections 20").await);
    let quiet = Port::attach(&lab, "quiet", &allow_any(rule), "").await;

    let (mut flood, denied) = (JoinSet::new(), Arc::new(AtomicUsize::new(0)));
    for _ in 0..20 {
        let (mut connection, denied) = (noisy.connect("api.test").await, Arc::clone(&denied));
        flood.spawn(async move {
            for _ in 0..150 {
                assert_eq!(
                    connection.fetch("PUT https://api.test/").await.verdict(),
                    "403 request_not_allowed"
                );
                denied.fetch_add(1, SeqCst);
            }
            connection
        });
    }
    assert!(read_rest(&mut noisy.tunnel("api.test:443").await).await.1.is_err());
    let mut served = 0;
    while denied.load(SeqCst) < 3000 {
        assert_eq!(quiet.get("api.test").await.verdict(), "200");
        served += 1;
    }
    let _still_open = flood.join_all().await;

    let count = |cell, reason| records(&lab, cell).iter().filter(|record| record["reason"] == reason).count();
    assert_eq!([count("noisy", "request_not_allowed"), count("noisy", "limit_exceeded")], [3000, 1]);
    assert!(served > 0);
    until(&lab, "status --json", |status| status["cells"][1]["allowed"] == served).await;
}

async fn a_store_that_hangs_for_one_cell_holds_up_no_other(lab: Lab) {
    let (mut feed, body) = streamed();
    let body = Arc::new(std::sync::Mutex::new(Some(body)));
    lab.https_with(443, &[Http::V1], move |_| {
        std::future::ready(Response::new(body.lock().unwrap().take().unwrap()))
    })
    .await;
    let _gateway = Gateway::start(&lab, &[]);
    lab.write("etc/slow.toml", "version = 1\n[secret.key]\nfrom = 'command:sleep 600'\ninject = 'bearer'\n");
    let slow = format!("attach slow --policy {} --listen 127.0.0.1:0", lab.path("etc/slow.toml").display());
    let mut attaching = lab.cellgate(&slow.split(' ').collect::<Vec<_>>()).spawn().unwrap();
    until(&lab, "status --json", |status| status["cells"][0]["state"] == "closed").await;

    let port = Port::attach(&lab, "other", &allow_any(WITH_KEY), "").await;
    let mut connection = port.connect("api.test").await;
    let mut response = connection.begin(request("GET https://api.test/", &[], "")).await.unwrap();
    feed.send_data("flows\n".into()).await.unwrap();
    assert_eq!(response.frame().await.unwrap().unwrap().into_data().unwrap(), "flows\n");
    assert!(order(&lab, "revoke other").await.ok().contains("1 connection cut"));
    assert_eq!(attaching.try_wait().unwrap(), None);
    attaching.kill().and_then(|()| attaching.wait()).unwrap();
}

cellgate_lab::tests![
    connect_socks_and_plain_http_each_give_the_same_flow,
    a_port_beyond_loopback_takes_only_its_own_cells_token,
    attach_warns_of_rules_that_cannot_match_and_detach_leaves_only_the_log,
    cells_come_back_after_a_crash_or_say_why_not,
    shutdown_lets_open_streams_end_and_closes_every_log,
    metrics_count_decisions_and_name_nothing_that_a_cell_chose,
    no_cell_and_no_other_user_can_give_orders,
    two_hundred_cells_share_no_secret_authority_or_placeholder,
    a_cell_that_floods_or_fills_its_limit_leaves_its_neighbour_served_and_its_log_exact,
    a_store_that_hangs_for_one_cell_holds_up_no_other,
];
