//! `cellgate upgrade`: what goes on, what still binds the old process, and a successor that cannot start.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cellgate_lab::{Answer, Cell, Connection, Http, KEY, Lab, Origin, Owner, full, request, streamed};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value::{self, Null};
use serde_json::json;
use tokio::sync::watch;

use crate::attach::{WITH_KEY, attach, routed_guest};
use crate::gateway::{Api, Gateway, Port, TENANT, allow_any, keys, order, records, shell, until};
use crate::live::{endless, open_stream, still_flows};
use crate::pairing::{Machine, PAIRING};

/// `/stream` ticks until it is told to end, and then echoes the key.
async fn origin(lab: &Lab) -> (Origin, watch::Sender<bool>) {
    let (end, is_over) = watch::channel(false);
    let answer = move |request: Request<Incoming>| {
        let is_over = is_over.clone();
        async move {
            if request.uri().path() != "/stream" {
                request.collect().await.unwrap();
                return Response::new(full("ok"));
            }
            let (mut feed, body) = streamed();
            tokio::spawn(async move {
                while !*is_over.borrow() && feed.send_data("tick ".into()).await.is_ok() {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                feed.send_data(format!("{KEY} end").into()).await
            });
            Response::new(body)
        }
    };
    (lab.https_with(443, &[Http::V2, Http::V1], answer).await, end)
}

async fn upgrade(lab: &Lab) -> Value {
    crate::gateway::json(lab, "upgrade --json").await
}

async fn stream_of(port: &Port) -> Response<Incoming> {
    port.connect("api.test").await.begin(request("GET https://api.test/stream", &[], "")).await.unwrap()
}

/// Makes requests until told to stop, each on a new connection or for as long as one is kept. Gives how many.
async fn load(port: Arc<Port>, keeps_alive: bool, is_done: Arc<AtomicBool>) -> usize {
    let (mut kept, mut count) = (None, 0);
    while !is_done.load(SeqCst) {
        let mut connection = if let Some(kept) = kept.take() { kept } else { port.connect("api.test").await };
        let answer = connection.fetch("GET https://api.test/").await;
        assert_eq!(answer.verdict(), "200");
        kept = Some(connection).filter(|_| keeps_alive && !answer.headers.contains_key("connection"));
        count += 1;
    }
    count
}

/// By an address that was looked up earlier.
async fn fetch_at(guest: &Cell, address: std::net::IpAddr) -> String {
    let mut connection = Connection::over(guest.tcp(&format!("{address}:80")).unwrap(), Http::V1).await;
    connection.fetch("GET http://plain.test/").await.verdict()
}

async fn until_gone(process: &Value) {
    while fs::read(format!("/proc/{process}/cmdline")).is_ok_and(|words| !words.is_empty()) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

async fn under_load_nothing_fails_streams_end_whole_and_each_log_is_one_run(lab: Lab) {
    let ((origin, end), _plain) = (origin(&lab).await, lab.http(80).await);
    let gateway = Gateway::start(&lab, &[]);
    let port = Arc::new(Port::attach(&lab, "port", &allow_any(WITH_KEY), "").await);
    let guest = lab.guest("inside", "nameserver 10.0.0.1\n");
    let policy = allow_any(WITH_KEY) + &allow_any("hosts = ['plain.test']\nports = [80]");
    attach(&lab, "inside", &policy, &format!("--netns /proc/{}/ns/net", guest.pid())).await;
    let looked_up = guest.resolve("plain.test").unwrap();
    let is_done = Arc::new(AtomicBool::new(false));
    let clients =
        [false, false, true, true].map(|it| tokio::spawn(load(Arc::clone(&port), it, Arc::clone(&is_done))));

    let (mut streams, mut successors) = (Vec::new(), Vec::new());
    for _ in 0..3 {
        streams.extend([open_stream(&guest, Http::V1).await, open_stream(&guest, Http::V2).await]);
        let upgraded = upgrade(&lab).await;
        assert!(upgraded["cells"] == 2 && upgraded["connections"].as_u64() >= Some(2), "{upgraded}");
        successors.push(upgraded["pid"].clone());
        guest.resolve(&format!("new-{}.test", successors.len())).unwrap();
        assert_eq!(fetch_at(&guest, looked_up).await, "200");
    }
    end.send_replace(true);
    for stream in streams {
        let whole = Answer::read(stream).await.unwrap();
        assert!(whole.text().ends_with(" end") && !whole.text().contains(KEY), "{}", whole.text());
    }
    until_gone(&successors[1]).await;
    is_done.store(true, SeqCst);
    let mut sent = 0;
    for client in clients {
        sent += client.await.unwrap();
    }

    // The process that was started still stands for the gateway.
    gateway.terminate();
    assert_eq!(gateway.exit_code().await, Some(0));
    assert_eq!(keys(&origin), vec![KEY; sent + 6]);
    for (cell, requests) in [("port", sent), ("inside", 9)] {
        let records = records(&lab, cell);
        let count = |event: &str| records.iter().filter(|record| record["event"] == event).count();
        assert_eq!(
            ["start", "request", "outcome", "stop"].map(count),
            [1, requests, requests + count("connection"), 1],
            "{cell}"
        );
        order(&lab, &format!("log verify {cell}")).await.ok();
    }
}

async fn revoking_narrowing_and_deleting_reach_the_old_processes(lab: Lab) {
    let origin = lab.https_with(443, &[Http::V1], endless).await;
    let (_gateway, admin) = Api::start(&lab, "").await;
    let (mut ports, mut streams) = (Vec::new(), Vec::new());
    for name in ["rotated", "revoked", "narrowed", "deleted"] {
        ports.push(admin.put(name, Null).await);
        streams.push(stream_of(ports.last().unwrap()).await);
    }
    let mut idle = ports[0].connect("api.test").await;
    idle.fetch("GET https://api.test/").await;
    let events = admin.begin("GET /v1/events", Null).await;
    upgrade(&lab).await;
    upgrade(&lab).await;
    events.collect().await.unwrap();

    admin.ok("PUT /v1/cells/rotated/secrets/key", json!({"value": "rotated-key"})).await;
    assert_eq!(admin.ok("POST /v1/cells/revoked/revoke", Null).await["cut"], 1);
    admin.put("narrowed", json!({"policy": format!("{TENANT}methods = ['POST']")})).await;
    admin.ok("DELETE /v1/cells/deleted", Null).await;
    for stream in streams.split_off(1) {
        assert!(Answer::read(stream).await.is_err());
    }
    still_flows(&mut streams[0]).await;
    assert!(
        idle.begin(request("GET https://api.test/", &[], "")).await.is_err()
            && ports[3].dial().await.is_err()
    );
    ports[0].get("api.test").await;
    assert_eq!(keys(&origin)[4..], ["key-of-rotated", "rotated-key"]);
    let last: Vec<_> = records(&lab, "deleted").iter().rev().take(2).map(|it| it["event"].clone()).collect();
    assert_eq!(last, ["stop", "outcome"]);
}

async fn a_sign_of_attack_in_the_old_process_revokes_the_cell_in_the_new(lab: Lab) {
    let (origin, gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let policy = allow_any(WITH_KEY) + "[[on]]\nsigns = ['foreign_credential']\ndo = ['revoke']";
    let port = Port::attach(&lab, "one", &policy, "").await;
    let mut old = port.connect("api.test").await;
    old.fetch("GET https://api.test/").await;
    upgrade(&lab).await;

    let foreign = request("GET https://api.test/", &[("authorization", "Bearer sk-of-a-stranger")], "");
    old.begin(foreign).await.ok();
    until(&lab, "status --json", |status| status["cells"][0]["state"] == "revoked").await;
    gateway.terminate();
    gateway.exit_code().await;
    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!((port.get("api.test").await.verdict(), origin.seen().len()), ("403 revoked".into(), 1));
}

async fn both_processes_spend_from_one_upload_limit(lab: Lab) {
    let (origin, _gateway) = (lab.https(443).await, Gateway::start(&lab, &[]));
    let port = Port::attach(&lab, "one", &allow_any("hosts = ['api.test']\nupload_limit = 35000"), "").await;
    let post = async |connection: &mut Connection| {
        connection.send(request("POST https://api.test/", &[], vec![b'x'; 10_000])).await.verdict()
    };
    let mut old = [port.connect("api.test").await, port.connect("api.test").await];
    let mut verdicts = vec![post(&mut old[0]).await];
    upgrade(&lab).await;
    let mut new = port.connect("api.test").await;
    verdicts.extend([
        post(&mut old[0]).await,
        post(&mut new).await,
        post(&mut old[1]).await,
        post(&mut new).await,
    ]);

    assert_eq!(verdicts, ["200", "200", "200", "403 limit_exceeded", "403 limit_exceeded"]);
    assert_eq!(origin.seen().len(), 3);
}

async fn the_owners_answers_and_session_rules_carry_over(lab: Lab) {
    let (origin, _gateway) = (lab.https(443).await, Gateway::start(&lab, &["--ask-timeout", "1s"]));
    let policy = allow_any("hosts = ['api.test']\nmethods = ['GET']").replace("[[allow]]", "[[ask]]");
    let port = Port::attach(&lab, "one", &policy, "").await;
    let fetch = async |path: &str| {
        port.connect("api.test").await.fetch(&format!("GET https://api.test/{path}")).await.verdict()
    };
    for (path, answer) in [
        ("always", "approve --always"),
        ("hour", "approve --for 1h"),
        ("once", "approve"),
        ("never", "reject --always"),
    ] {
        assert_eq!(fetch(path).await, "403 awaiting_approval");
        let pending = crate::gateway::json(&lab, "pending --json").await;
        order(&lab, &format!("{answer} {}", pending[0]["id"].as_str().unwrap())).await.ok();
    }
    order(&lab, "allow other.test --cell one --session --private").await.ok();
    let mut old = port.connect("api.test").await;
    assert_eq!(old.fetch("GET https://api.test/always").await.verdict(), "200");
    upgrade(&lab).await;
    assert_eq!(old.fetch("GET https://api.test/once").await.verdict(), "403 awaiting_approval");
    upgrade(&lab).await;

    for (path, verdict) in [
        ("always", "200"),
        ("hour", "200"),
        ("never", "403 denied_by_rule"),
        ("once", "200"),
        ("once", "403 awaiting_approval"),
    ] {
        assert_eq!(fetch(path).await, verdict, "{path}");
    }
    assert_eq!((port.get("other.test").await.verdict(), origin.seen().len()), ("200".into(), 5));
}

async fn if_the_new_binary_cannot_start_the_old_one_carries_on(lab: Lab) {
    let (_origin, key) = (lab.https_with(443, &[Http::V1], endless).await, lab.write("etc/key", KEY));
    let install = |target: &str| {
        fs::remove_file(lab.path("bin/current")).ok();
        symlink(target, lab.path("bin/current")).unwrap();
    };
    assert_eq!(order(&lab, "upgrade").await.code, Some(3));
    install("cellgate");
    let mut serve = lab.command("current");
    serve.arg("serve");
    let _gateway = Gateway::of(serve);
    let secret = format!("[secret.key]\nfrom = 'file:{}'\ninject = 'bearer'\n", key.display());
    let port = Port::attach(&lab, "one", &(allow_any(WITH_KEY) + &secret), "").await;
    let mut stream = stream_of(&port).await;

    lab.write("bin/broken", "#!/bin/sh\nexit 3\n");
    fs::remove_file(&key).unwrap();
    for (binary, cause) in
        [("absent", "cannot run"), ("broken", "status 3"), ("cellgate", "cannot open cell one")]
    {
        install(binary);
        let failed = order(&lab, "upgrade").await;
        assert!(failed.code == Some(8) && failed.stderr.contains(cause), "{failed:?}");
        assert!(order(&lab, "status").await.ok().contains("running"));
        assert_eq!(port.get("api.test").await.verdict(), "200");
    }
    fs::write(&key, KEY).unwrap();
    assert!(order(&lab, "upgrade").await.ok().contains("is serving 1 cell"));
    still_flows(&mut stream).await;
}

/// The first process runs the binary afresh after an upgrade, and has no signal handler for a moment.
async fn a_signal_to_stop_holds_while_the_first_process_replaces_itself(lab: Lab) {
    let gateway = Gateway::start(&lab, &[]);
    let words = format!("/proc/{}/cmdline", gateway.pid());
    let signalled = tokio::task::spawn_blocking(move || {
        while !fs::read_to_string(&words).unwrap().contains("--stand-by") {}
        gateway.terminate();
        gateway
    });
    let successor = upgrade(&lab).await["pid"].clone();
    assert_eq!(signalled.await.unwrap().exit_code().await, Some(0));
    until_gone(&successor).await;
}

async fn killing_either_process_is_a_crash_of_the_whole_gateway(lab: Lab) {
    let (_origin, gateway) = (lab.https_with(443, &[Http::V1], endless).await, Gateway::start(&lab, &[]));
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    let successor = upgrade(&lab).await["pid"].clone();
    drop(gateway);
    until_gone(&successor).await;
    // A process loses its command line a moment before its sockets.
    while port.dial().await.is_ok() {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }

    let gateway = Gateway::start(&lab, &[]);
    let stream = stream_of(&port).await;
    shell(&lab, &format!("kill -KILL {}", upgrade(&lab).await["pid"])).await.ok();
    assert!(Answer::read(stream).await.is_err());
    assert_eq!(gateway.exit_code().await, Some(1));

    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(port.get("api.test").await.verdict(), "200");
}

async fn a_paired_machine_finishes_its_stream_and_moves_to_the_new_process(lab: Lab) {
    let ((_origin, end), _gateway) = (origin(&lab).await, Gateway::start(&lab, &PAIRING));
    let cell = Machine::approved(&lab, "runner", &allow_any(WITH_KEY)).await.start();
    let stream = open_stream(&cell, Http::V1).await;
    upgrade(&lab).await;
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    end.send_replace(true);
    assert!(Answer::read(stream).await.unwrap().text().ends_with(" end"));

    until(&lab, "status --json", |status| status["machines"][0]["state"] == "online").await;
    while cell.tls("api.test:443", "api.test", &[]).await.is_err() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
}

async fn an_interface_goes_on_and_its_records_name_the_guest(mut lab: Lab) {
    lab.owner = Owner::Root;
    let (_plain, _gateway) = (lab.http(80).await, Gateway::start(&lab, &[]));
    let guest = routed_guest(&lab, "one", 1);
    attach(&lab, "one", &allow_any("hosts = ['plain.test']\nports = [80]"), "--interface one").await;
    let looked_up = guest.resolve("plain.test").unwrap();
    upgrade(&lab).await;

    guest.udp("other.test:443").send(b"x").unwrap();
    assert_eq!(fetch_at(&guest, looked_up).await, "200");
    order(&lab, "detach one").await.ok();
    let decided = records(&lab, "one").into_iter().filter(|record| record["decision"].is_string());
    assert_eq!(decided.map(|record| record["guest"].clone()).collect::<Vec<_>>(), ["10.77.1.2"; 3]);
}

cellgate_lab::tests![
    under_load_nothing_fails_streams_end_whole_and_each_log_is_one_run,
    revoking_narrowing_and_deleting_reach_the_old_processes,
    a_sign_of_attack_in_the_old_process_revokes_the_cell_in_the_new,
    both_processes_spend_from_one_upload_limit,
    the_owners_answers_and_session_rules_carry_over,
    if_the_new_binary_cannot_start_the_old_one_carries_on,
    a_signal_to_stop_holds_while_the_first_process_replaces_itself,
    killing_either_process_is_a_crash_of_the_whole_gateway,
    a_paired_machine_finishes_its_stream_and_moves_to_the_new_process,
    an_interface_goes_on_and_its_records_name_the_guest,
];
