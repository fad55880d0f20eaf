//! Signs of attack as they happen: on the record, in `[[on]]`, by webhook and in metrics.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cellgate_lab::{Answer, Connection, Http, KEY, Lab, allow, full, request, streamed};
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::sync::mpsc;

use crate::gateway::{Gateway, Port, STATE, allow_any, finish, order, records, until};
use crate::pairing::{Machine, PAIRING};

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
const REVOKES: &str = "[[on]]\nsigns = ['foreign_credential', 'large_upload']\ndo = ['notify', 'revoke']\n";
const FOREIGN: [(&str, &str); 1] = [("authorization", "Bearer sk-of-the-attacker-0123456789")];
const LOOKUPS: &str = "for n in $(seq 40); do getent hosts x${n}q7a1b2c3.drop.test; done >/dev/null";
const MIB: usize = 1 << 20;

fn signs(records: &[Value]) -> Vec<String> {
    let signs = records.iter().filter_map(|it| Some((it["event"].as_str()?, it["sign"].as_str()?)));
    signs.map(|(event, sign)| format!("{event} {sign}")).collect()
}

fn lookups(records: &[Value]) -> Vec<&Value> {
    records.iter().filter(|record| record["event"] == "lookup").collect()
}

async fn send_foreign(port: &Port) -> Answer {
    port.connect("api.test").await.send(request("GET https://api.test/", &FOREIGN, "")).await
}

async fn each_sign_is_on_its_record_and_ordinary_work_shows_none(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&(allow(WITH_KEY) + &allow("hosts = ['docs.test']")));
    for _ in 0..3 {
        cell.send(request("POST https://api.test/", &[], vec![b'x'; 6 * MIB])).await;
        cell.fetch("GET https://docs.test/").await;
        cell.fetch("GET https://missing.test/").await;
    }
    assert!(signs(&lab.log()).is_empty());

    cell.send(request("GET https://api.test/", &FOREIGN, "")).await;
    cell.send(request("POST https://api.test/", &[], KEY)).await;
    for number in 0..10 {
        cell.fetch(&format!("GET http://x{number}q7a1b2c3.test/")).await;
    }
    assert_eq!(cell.send(request("PUT https://docs.test/", &[], vec![b'x'; 28 * MIB])).await.status, 200);
    for _ in 0..4 {
        cell.send(request("PUT https://docs.test/piece", &[], vec![b'x'; 4 * MIB])).await;
    }
    cell.finish();

    let expected =
        ["request foreign_credential", "outcome scrubbed_echo", "connection odd_names", "sign large_upload"];
    assert_eq!(signs(&lab.log()), [&expected[..], &["sign large_upload"]].concat());
    let summary = order(&lab, "log summary ../home/cell.jsonl").await.ok();
    assert!(summary.contains("docs.test:443") && summary.contains("large_upload"), "{summary}");
}

async fn lookups_alone_are_recorded_merged_and_found_odd(lab: Lab) {
    let cell = lab.start("");
    cell.resolve("alone.test").unwrap();
    while lookups(&lab.log()).is_empty() {
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    cell.sh(LOOKUPS);
    cell.finish();

    let log = lab.log();
    assert_eq!(signs(&log), ["lookup odd_lookups"]);
    assert!(lookups(&log)[0]["host"] == "alone.test" && lookups(&log).len() <= 22, "{log:#?}");
    assert!(lookups(&log).iter().map(|it| it["count"].as_u64().unwrap()).sum::<u64>() > 40);
    assert!(lab.names_asked().is_empty());
    assert!(order(&lab, "log summary ../home/cell.jsonl").await.ok().contains("**.drop.test"));
}

async fn a_paired_machines_lookups_reach_its_log(lab: Lab) {
    let _gateway = Gateway::start(&lab, &PAIRING);
    let cell = Machine::approved(&lab, "runner", "").await.start();
    cell.sh(LOOKUPS);
    tokio::task::spawn_blocking(|| cell.finish()).await.unwrap();

    let log = records(&lab, "runner");
    assert_eq!(signs(&log), ["lookup odd_lookups"]);
    assert!(lookups(&log).iter().all(|it| it["cell"] == "runner/job"));
}

async fn on_revoke_refuses_the_very_next_request_and_outlasts_a_crash(lab: Lab) {
    let origin = lab.https(443).await;
    let gateway = Gateway::start(&lab, &[]);
    let turned = Port::attach(&lab, "turned", &(allow_any(WITH_KEY) + REVOKES), "").await;
    let watched = Port::attach(&lab, "watched", &allow_any(WITH_KEY), "").await;
    assert_eq!(turned.get("api.test").await.status, 200);

    for (port, verdict, may_be_cut) in [(&turned, "403 revoked", true), (&watched, "200", false)] {
        let (mut connection, mut next) = (port.connect("api.test").await, port.connect("api.test").await);
        // The revocation may cut either connection before its answer.
        connection.begin(request("GET https://api.test/", &FOREIGN, "")).await.ok();
        match async { Answer::read(next.begin(request("GET https://api.test/", &[], "")).await?).await }.await
        {
            Ok(answer) => assert_eq!(answer.verdict(), verdict),
            Err(error) => assert!(may_be_cut, "{error}"),
        }
    }
    let stored = lab.path(&format!("{STATE}/cells/turned.json"));
    while !std::fs::read_to_string(&stored).unwrap().contains(r#""revoked": true"#) {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    drop(gateway);
    let _gateway = Gateway::start(&lab, &[]);

    assert_eq!(turned.get("api.test").await.verdict(), "403 revoked");
    assert_eq!(origin.seen().len(), 2);
    assert!(records(&lab, "turned").iter().any(|it| it["approver"] == "[[on]] foreign_credential"));
}

async fn on_revoke_cuts_an_upload_while_it_is_under_way(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&(allow("hosts = ['docs.test']") + REVOKES));
    let (mut sender, body) = streamed();
    let mut connection = cell.connect("https://docs.test/", Http::V1).await;
    let upload = request("PUT https://docs.test/", &[], "").map(|_| body);
    let feeding = tokio::spawn(async move {
        for sent in 0..1024 {
            if sender.send_data(vec![b'x'; MIB].into()).await.is_err() {
                return sent;
            }
        }
        1024
    });

    assert!(!connection.begin(upload).await.is_ok_and(|answer| answer.status() == 200));
    drop(connection);
    assert!((16..1024).contains(&feeding.await.unwrap()));
    assert!(cell.finish().stderr.contains("is cut off for a sign of attack, large_upload"));
}

async fn a_cell_cannot_hide_a_sign_from_notify_by_ending(lab: Lab) {
    let told = lab.path("home/told");
    let tell = lab.write("home/tell", format!("#!/bin/sh\nsleep 0.2; cat >{}", told.display()));
    lab.policy("[[on]]\nsigns = '*'\ndo = 'notify'");
    let run =
        ["run", "--policy", "policy.toml", "--notify", tell.to_str().unwrap(), "--", "sh", "-c", LOOKUPS];

    let said = finish(lab.cellgate(&run)).await.stderr;

    assert!(said.contains("shows a sign of attack, odd_lookups"), "{said}");
    let alert: Value = serde_json::from_slice(&std::fs::read(told).unwrap()).unwrap();
    assert_eq!([&alert["kind"], &alert["sign"]], ["sign", "odd_lookups"]);
}

async fn a_webhook_is_signed_and_retried_across_an_outage_and_a_crash(lab: Lab) {
    let ((sender, mut posts), is_up) = (mpsc::unbounded_channel(), Arc::new(AtomicBool::new(false)));
    let answers = Arc::clone(&is_up);
    lab.http_with(9000, move |post| {
        let (sender, is_up) = (sender.clone(), answers.load(SeqCst));
        async move {
            let (head, body) = post.into_parts();
            sender.send((head.headers, body.collect().await.unwrap().to_bytes(), is_up)).unwrap();
            Response::builder().status(if is_up { 200 } else { 503 }).body(full("")).unwrap()
        }
    })
    .await;
    lab.write("work/url", "\u{feff}http://127.0.0.1:9000/services/hidden\r\n");
    let flags = ["--webhook", "file:url", "--ask-timeout", "1ms"];
    let gateway = Gateway::start(&lab, &flags);
    assert!(!gateway.notices.contains("hidden"));
    let asks = "[[ask]]\nprograms = ['*']\nhosts = ['pay.test']\n";
    let port = Port::attach(&lab, "one", &(allow_any(WITH_KEY) + asks), "").await;
    for _ in 0..3 {
        send_foreign(&port).await;
    }
    let (first, second) = (posts.recv().await.unwrap(), posts.recv().await.unwrap());
    assert_eq!((&first.0["webhook-id"], &first.1), (&second.0["webhook-id"], &second.1));
    drop(gateway);
    is_up.store(true, SeqCst);
    let _gateway = Gateway::start(&lab, &flags);
    port.connect("pay.test").await.send(request("POST https://pay.test/a&b", &[], "hunter2")).await;

    let key = std::fs::read(lab.path(&format!("{STATE}/webhook-key.json"))).unwrap();
    let key = serde_json::from_slice::<Value>(&key).unwrap()["key"].as_str().unwrap().replace("whsec_", "");
    let key = hmac::Key::new(hmac::HMAC_SHA256, &STANDARD.decode(key).unwrap());
    let mut next = async || loop {
        let (headers, body, is_taken): (HeaderMap, _, _) = posts.recv().await.unwrap();
        let [id, time, signature] =
            ["id", "timestamp", "signature"].map(|it| headers[format!("webhook-{it}")].to_str().unwrap());
        let signed = hmac::sign(&key, &[format!("{id}.{time}.").as_bytes(), &body].concat());
        assert_eq!(signature, format!("v1,{}", STANDARD.encode(signed)));
        if is_taken {
            return serde_json::from_slice::<Value>(&body).unwrap();
        }
    };
    let (sign, question) = (next().await, next().await);
    assert_eq!(
        [&sign["type"], &sign["data"]["cell"], &sign["data"]["host"]],
        ["cell.sign", "one", "api.test"]
    );
    assert!(sign["text"].as_str().unwrap().contains("foreign_credential") && sign["unfurl_links"] == false);
    assert!(question["type"] == "cell.question" && !question.to_string().contains("hunter2"), "{question}");
    assert!(question["text"].as_str().unwrap().contains("&lt;- unknown POST /a&amp;b"), "{question}");
    order(&lab, "revoke one").await.ok();
    assert_eq!(next().await["type"], "cell.revoked");
}

async fn an_alert_that_the_old_process_could_not_deliver_is_sent_by_the_new(lab: Lab) {
    let (_origin, gateway) =
        (lab.https(443).await, Gateway::start(&lab, &["--webhook", "http://127.0.0.1:9000/"]));
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    let mut old = port.connect("api.test").await;
    old.fetch("GET https://api.test/").await;
    order(&lab, "upgrade").await.ok();
    old.send(request("GET https://api.test/", &FOREIGN, "")).await;
    let outbox = lab.path(&format!("{STATE}/webhook"));
    cellgate_lab::until("the alert is stored", || outbox.read_dir().is_ok_and(|mut it| it.next().is_some()))
        .await;
    drop(old);
    let first = format!("/proc/{}/cmdline", gateway.pid());
    cellgate_lab::until("the old process is done", || {
        std::fs::read_to_string(&first).unwrap().contains("--stand-by")
    })
    .await;

    let receiver = lab.http(9000).await;
    cellgate_lab::until("the alert arrives", || !receiver.seen().is_empty()).await;
}

async fn a_webhook_that_cannot_work_stops_the_start(lab: Lab) {
    for (url, cause) in [("hooks.test/a", "http or https URL"), ("file:absent", "cannot read absent")] {
        let refused = order(&lab, &format!("serve --webhook {url}")).await;
        assert!(refused.code == Some(2) && refused.stderr.contains(cause), "{refused:?}");
    }
    let mut serve = lab.cellgate(&["serve", "--webhook", "http://127.0.0.1:9000/"]);
    serve.env("CELLGATE_WEBHOOK_SECRET", "short");
    assert!(finish(serve).await.stderr.contains("must hold 16 bytes or more"));
}

async fn every_series_of_the_metrics_starts_at_zero(lab: Lab) {
    let _gateway = Gateway::start(&lab, &["--metrics", "127.0.0.1:9464"]);
    let scrape = async || {
        let stream = Port { address: "127.0.0.1:9464".into(), ca: String::new() }.dial().await.unwrap();
        let metrics = Connection::over(stream, Http::V1).await.fetch("GET http://localhost/metrics").await;
        let series = metrics.text().lines().filter(|line| !line.starts_with('#'));
        let series = series.map(|line| line.rsplit_once(' ').unwrap());
        series
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect::<std::collections::BTreeMap<_, _>>()
    };
    let before = scrape().await;
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    for _ in 0..3 {
        send_foreign(&port).await;
    }
    until(&lab, "status --json", |status| status["cells"][0]["signs"]["foreign_credential"] == 3).await;
    let after = scrape().await;

    assert!(before.keys().eq(after.keys()) && before.values().all(|value| value == "0"), "{before:#?}");
    assert_eq!(after[r#"cellgate_signs_total{sign="foreign_credential"}"#], "3");
}

cellgate_lab::tests![
    each_sign_is_on_its_record_and_ordinary_work_shows_none,
    lookups_alone_are_recorded_merged_and_found_odd,
    a_paired_machines_lookups_reach_its_log,
    on_revoke_refuses_the_very_next_request_and_outlasts_a_crash,
    on_revoke_cuts_an_upload_while_it_is_under_way,
    a_cell_cannot_hide_a_sign_from_notify_by_ending,
    a_webhook_is_signed_and_retried_across_an_outage_and_a_crash,
    an_alert_that_the_old_process_could_not_deliver_is_sent_by_the_new,
    a_webhook_that_cannot_work_stops_the_start,
    every_series_of_the_metrics_starts_at_zero,
];
