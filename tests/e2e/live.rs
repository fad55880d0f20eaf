//! `status`, `reload` and `revoke`, on a cell of `run`.

use std::fs;

use cellgate_lab::{Answer, Cell, Http, KEY, Lab, allow, full, request, streamed};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::gateway::{json, order};
use crate::wire::read_rest;

const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
const RAW: &str = "hosts = ['db.test']\nports = [5432]";

/// `/stream` never ends. Other paths echo the key.
pub(crate) async fn endless(request: Request<Incoming>) -> Response<cellgate_lab::Body> {
    if request.uri().path() != "/stream" {
        return Response::new(full(KEY));
    }
    let (mut feed, body) = streamed();
    tokio::spawn(async move {
        while feed.send_data("tick ".into()).await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    });
    Response::new(body)
}

pub(crate) async fn open_stream(cell: &Cell, http: Http) -> Response<Incoming> {
    let mut connection = cell.connect("https://api.test", http).await;
    let mut response = connection.begin(request("GET https://api.test/stream", &[], "")).await.unwrap();
    response.frame().await.unwrap().unwrap();
    response
}

/// Both ends of a connection that is passed through.
pub(crate) async fn open_raw(lab: &Lab, cell: &Cell) -> (TcpStream, TcpStream) {
    let listener = lab.listen(5432).await;
    let mut client = cell.tcp("db.test:5432").unwrap();
    client.write_all(b"\0").await.unwrap();
    let mut origin = listener.accept().await.unwrap().0;
    origin.read_u8().await.unwrap();
    (client, origin)
}

pub(crate) async fn still_flows(response: &mut Response<Incoming>) {
    for _ in 0..20 {
        response.frame().await.unwrap().unwrap();
    }
}

async fn revoke_ends_open_streams_as_errors_and_refuses_all_that_follows(lab: Lab) {
    let origin = lab.https_with(443, &[Http::V2, Http::V1], endless).await;
    let cell = lab.start(&(allow(WITH_KEY) + &allow(RAW)));
    let streams = [open_stream(&cell, Http::V1).await, open_stream(&cell, Http::V2).await];
    let (mut client, mut server) = open_raw(&lab, &cell).await;
    let status = &json(&lab, "status --json").await["cells"][0];
    assert_eq!([&status["name"], &status["source"], &status["state"]], ["lab", "run", "running"]);
    assert_eq!([&status["connections"], &status["allowed"]], [3, 3]);

    assert_eq!(order(&lab, "revoke lab").await.ok(), "lab is revoked; 3 connections cut\n");
    for stream in streams {
        assert!(Answer::read(stream).await.is_err());
    }
    assert!(read_rest(&mut client).await.1.is_err() && read_rest(&mut server).await.1.is_err());
    order(&lab, "reload lab").await.ok();
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "403 revoked");

    assert_eq!(origin.seen().len(), 2);
    assert_eq!(json(&lab, "status --json").await["cells"][0]["state"], "revoked");
    cell.finish();
    assert_eq!(lab.decisions().iter().filter(|line| line.ends_with("revoked")).count(), 4);
    assert!(lab.log().iter().any(|record| record["event"] == "approval" && record["answer"] == "revoked"));
    assert_eq!(order(&lab, "status").await.ok(), "No cell is running.\n");
}

async fn reload_cuts_what_the_new_policy_forbids_and_nothing_else(lab: Lab) {
    lab.https_with(443, &[Http::V2, Http::V1], endless).await;
    let cell = lab.start(&(allow(WITH_KEY) + &allow(RAW)));
    let mut stream = open_stream(&cell, Http::V1).await;
    let mut idle = cell.connect("https://api.test", Http::V2).await;
    let (mut client, _server) = open_raw(&lab, &cell).await;

    lab.policy(&(allow(WITH_KEY) + &allow("hosts = ['new.test']\ninspect = true")));
    assert_eq!(cell.fetch("GET https://new.test/").await.verdict(), "403 host_not_allowed");
    let said = order(&lab, "reload lab").await.ok();
    assert!(said.contains("+ client -> new.test") && said.ends_with("1 connection cut\n"), "{said}");
    assert!(read_rest(&mut client).await.1.is_err());
    still_flows(&mut stream).await;
    assert_eq!(cell.fetch("GET https://new.test/").await.verdict(), "200");

    lab.policy(&(allow(WITH_KEY) + "[[deny]]\nprograms = '*'\nhosts = 'api.test'\npaths = '/stream'\n"));
    order(&lab, "reload lab").await.ok();
    assert!(Answer::read(stream).await.is_err());
    assert_eq!(idle.fetch("GET https://api.test/stream").await.verdict(), "403 denied_by_rule");
    assert_eq!(idle.fetch("GET https://api.test/").await.verdict(), "200");
    cell.finish();
    assert_eq!(lab.log().iter().filter(|record| record["event"] == "policy").count(), 3);
}

async fn reload_cuts_a_stream_whose_terms_have_tightened(lab: Lab) {
    lab.https_with(443, &[Http::V1], endless).await;
    let cell = lab.start(&allow(WITH_KEY));
    let no_private_address = format!("[[allow]]\nprograms = 'client'\n{WITH_KEY}");
    let by_another_name = format!("[[deny]]\nprograms = {:?}\nhosts = 'api.test'\n", lab.path("bin/client"));

    for tighter in [
        allow("hosts = ['api.test']\ninspect = true"),
        allow(&format!("{WITH_KEY}\nupload_limit = 1000")),
        allow(WITH_KEY).replace("[[allow]]", "[[ask]]"),
        no_private_address,
        allow(WITH_KEY) + &by_another_name,
    ] {
        let stream = open_stream(&cell, Http::V1).await;
        lab.policy(&tighter);
        assert!(order(&lab, "reload lab").await.ok().ends_with("1 connection cut\n"), "{tighter}");
        assert!(Answer::read(stream).await.is_err());
        lab.policy(&allow(WITH_KEY));
        order(&lab, "reload lab").await.ok();
    }
}

async fn a_policy_that_cannot_be_put_in_force_leaves_the_last_good_one(lab: Lab) {
    let origin = lab.https(443).await;
    lab.write("work/key.txt", "a-key-that-the-cell-can-read");
    let cell = lab.start(&allow(WITH_KEY));
    let from = |source| allow(WITH_KEY) + &format!("[secret.key]\nfrom = '{source}'\ninject = 'bearer'\n");

    for (policy, complaint) in [
        ("[[allow]]\nhots = 1".to_owned(), "policy.toml:3"),
        (from("env:UNSET"), "UNSET"),
        (from("file:key.txt"), "the running cell can see"),
    ] {
        lab.policy(&policy);
        let refused = order(&lab, "reload lab").await;
        let status = if complaint == "UNSET" { 6 } else { 2 };
        assert!(refused.code == Some(status) && refused.stderr.contains(complaint), "{refused:?}");
        assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    }
    assert!(origin.seen().iter().all(|seen| seen.header("authorization") == format!("Bearer {KEY}")));
}

async fn a_replaced_policy_file_that_the_cell_could_write_widens_nothing_unless_accepted(lab: Lab) {
    lab.https(443).await;
    let cell = lab.start(&(allow(WITH_KEY) + &allow(RAW)));
    // As editors save: the cell could write to the new file before it is made read-only again.
    fs::remove_file(lab.path("work/policy.toml")).unwrap();
    lab.policy(&allow(WITH_KEY));
    order(&lab, "reload lab").await.ok();

    let planted = allow("hosts = ['evil.test']\ninspect = true");
    let widened = fs::read_to_string(lab.path("work/policy.toml")).unwrap() + &planted;
    lab.write("work/policy.toml", &widened);
    let refused = order(&lab, "reload lab").await;
    assert!(refused.stderr.contains("+ client -> evil.test") && refused.code == Some(2), "{refused:?}");
    let fingerprint = refused.stderr.split_once("--accept ").unwrap().1.split_once('.').unwrap().0;
    lab.write("work/policy.toml", format!("{widened}# more"));
    assert_eq!(order(&lab, &format!("reload lab --accept {fingerprint}")).await.code, Some(2));
    assert_eq!(cell.fetch("GET https://evil.test/").await.verdict(), "403 host_not_allowed");

    lab.write("work/policy.toml", &widened);
    order(&lab, &format!("reload lab --accept {fingerprint}")).await.ok();
    assert_eq!(cell.fetch("GET https://evil.test/").await.verdict(), "200");
}

async fn a_secret_stays_masked_after_a_reload_drops_it(lab: Lab) {
    lab.https_with(443, &[Http::V1], endless).await;
    let cell = lab.start(&allow(WITH_KEY));
    lab.policy(&allow("hosts = ['api.test']\ninspect = true"));
    for _ in 0..2 {
        order(&lab, "reload lab").await.ok();
        let echo = cell.fetch("GET https://api.test/").await;
        assert!(echo.text().len() == KEY.len() && echo.text() != KEY, "{echo:?}");
    }
}

async fn reload_loses_no_request_and_teaches_the_cell_new_programs(lab: Lab) {
    let origin = lab.https(443).await;
    let other = lab.copy_client("bin/other");
    let cell = lab.start(&allow(WITH_KEY));
    lab.policy(&allow(&format!("programs = ['client', 'other']\n{WITH_KEY}")));

    let reloads = async {
        for _ in 0..5 {
            assert!(order(&lab, "reload lab").await.ok().ends_with("0 connections cut\n"));
        }
    };
    let requests = async {
        loop {
            assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
        }
    };
    tokio::select! { () = reloads => {}, () = requests => {} }
    assert!(!origin.seen().is_empty());
    assert_eq!(cell.as_program(&other, cell.fetch("GET https://api.test/")).await.verdict(), "200");
}

async fn a_link_from_one_policy_file_to_another_widens_nothing(lab: Lab) {
    lab.https(443).await;
    let deny = "[[deny]]\nprograms = ['*']\nhosts = ['api.test']\nmethods = ['DELETE']\n";
    lab.write("work/allow.toml", allow("hosts = ['api.test']\ninspect = true"));
    lab.write("work/deny.toml", deny);
    let cell = lab.start("include = ['allow.toml', 'deny.toml']\n");
    fs::remove_file(lab.path("work/deny.toml")).unwrap();
    // As a cell could, in the moment after the owner has removed the file.
    std::os::unix::fs::symlink("allow.toml", lab.path("work/deny.toml")).unwrap();

    let refused = order(&lab, "reload lab").await;
    assert!(refused.stderr.contains("--accept") && refused.code == Some(2), "{refused:?}");
    assert_eq!(cell.fetch("DELETE https://api.test/").await.verdict(), "403 denied_by_rule");
}

async fn a_file_among_the_shared_tools_cannot_become_a_secret(lab: Lab) {
    let cell = lab.start("");
    for (folder, code) in [("bin", Some(2)), ("home", Some(0))] {
        let key = lab.write(&format!("{folder}/later-key"), KEY);
        lab.policy(&format!("[secret.later]\nfrom = 'file:{}'\ninject = 'bearer'\n", key.display()));
        assert_eq!(cell.read(key.to_str().unwrap()).is_ok(), code != Some(0));
        assert_eq!(order(&lab, "reload lab").await.code, code, "{folder}");
    }
}

async fn an_open_response_is_searched_for_values_that_come_after_it(lab: Lab) {
    let (mut feed, body) = streamed();
    let body = std::sync::Arc::new(std::sync::Mutex::new(Some(body)));
    let answer = move |_| std::future::ready(Response::new(body.lock().unwrap().take().unwrap_or(full(KEY))));
    lab.https_with(443, &[Http::V1], answer).await;
    let key = lab.write("home/key", KEY);
    let secret = format!("[secret.key]\nfrom = 'file:{}'\ninject = 'bearer'\nttl = '0s'\n", key.display());
    let cell = lab.start(&(allow(WITH_KEY) + &secret));
    feed.send_data("open ".into()).await.unwrap();
    let stream = open_stream(&cell, Http::V1).await;

    let [rotated, reloaded] = ["second-value-0123456789", "third-value-0123456789"];
    fs::write(&key, rotated).unwrap();
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    fs::write(&key, reloaded).unwrap();
    for _ in 0..14 {
        assert!(order(&lab, "reload lab").await.ok().ends_with("0 connections cut\n"));
    }
    feed.send_data(format!("{KEY} {rotated} {reloaded}").into()).await.unwrap();
    drop(feed);

    let masks = [KEY, rotated, reloaded].map(|value| "*".repeat(value.len()));
    assert_eq!(Answer::read(stream).await.unwrap().text(), masks.join(" "));
    assert_eq!(cell.fetch("GET https://api.test/").await.text(), masks[0]);
}

async fn a_response_that_was_not_searched_is_cut_when_its_host_gets_a_secret(lab: Lab) {
    lab.https_with(443, &[Http::V1], endless).await;
    let cell = lab.start(&allow("hosts = ['api.test']\ninspect = true"));
    let stream = open_stream(&cell, Http::V1).await;

    lab.policy(&allow(WITH_KEY));
    assert!(order(&lab, "reload lab").await.ok().ends_with("1 connection cut\n"));
    assert!(Answer::read(stream).await.is_err());
}

cellgate_lab::tests![
    revoke_ends_open_streams_as_errors_and_refuses_all_that_follows,
    reload_cuts_what_the_new_policy_forbids_and_nothing_else,
    reload_cuts_a_stream_whose_terms_have_tightened,
    a_policy_that_cannot_be_put_in_force_leaves_the_last_good_one,
    a_replaced_policy_file_that_the_cell_could_write_widens_nothing_unless_accepted,
    a_secret_stays_masked_after_a_reload_drops_it,
    reload_loses_no_request_and_teaches_the_cell_new_programs,
    a_link_from_one_policy_file_to_another_widens_nothing,
    a_file_among_the_shared_tools_cannot_become_a_secret,
    an_open_response_is_searched_for_values_that_come_after_it,
    a_response_that_was_not_searched_is_cut_when_its_host_gets_a_secret,
];
