//! A cell's ports on the host serve only its owner and root, and `revoke` cuts everything.

use std::fs;
use std::os::unix::fs::fchown;

use cellgate_lab::{Answer, Cell, Http, Lab, Net, Owner, allow, request};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::attach::WITH_KEY;
use crate::gateway::{Gateway, Port, allow_any, json, order, records, tests_for_both_owners};
use crate::live::endless;
use crate::pairing::{Machine, PAIRING};
use crate::wire::{read_head, read_rest};

const STRANGER: u32 = 4242;
const AS_STRANGER: &str = "connecting as another user";
const PUBLISH: &str = "[cell]\npublish = [3000]\n";
const STREAM: &str = "GET https://api.test/stream";
const PUBLISHED: &str = "127.0.0.1:3000";

/// Root, the owner and a stranger. Only the machine's root can make a socket that is another user's.
fn users(lab: &Lab) -> Vec<u32> {
    if !lab.has_real_root_for(AS_STRANGER) {
        return vec![0];
    }
    vec![0, if lab.owner == Owner::Root { 0 } else { 65534 }, STRANGER]
}

pub(crate) async fn dial_as(user: u32, address: &str) -> std::io::Result<TcpStream> {
    let socket = if address.starts_with('[') { TcpSocket::new_v6() } else { TcpSocket::new_v4() }.unwrap();
    fchown(&socket, Some(user), None).unwrap();
    socket.connect(address.parse().unwrap()).await
}

/// Port 3000 in the cell that `run` made.
pub(crate) fn server_in(cell: &Cell) -> TcpListener {
    let init = fs::read_to_string(format!("/proc/{0}/task/{0}/children", cell.pid())).unwrap();
    let network = |process: &str| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
    let init = init.split_whitespace().find(|child| network(child) != network("self")).unwrap();
    let listener = Net::of(init.parse().unwrap()).within(|| std::net::TcpListener::bind(PUBLISHED).unwrap());
    listener.set_nonblocking(true).unwrap();
    TcpListener::from_std(listener).unwrap()
}

/// Both ends of a visit, unless it was reset before the cell saw it.
async fn visit(user: u32, address: &str, server: &TcpListener) -> Option<(TcpStream, TcpStream)> {
    let mut visitor = dial_as(user, address).await.ok()?;
    let mut served = tokio::select! {
        biased;
        accepted = server.accept() => accepted.unwrap().0,
        read = visitor.read_u8() => return read.map(|byte| panic!("a refused visitor got {byte}")).ok(),
    };
    served.write_u8(7).await.unwrap();
    assert_eq!(visitor.read_u8().await.unwrap(), 7);
    Some((visitor, served))
}

fn refusals(log: &[Value]) -> Vec<String> {
    let refused = log.iter().filter(|record| record["event"] == "inbound" && record["decision"] == "deny");
    refused.map(|record| format!("{} {}", record["reason"].as_str().unwrap(), record["detail"])).collect()
}

async fn a_loopback_port_serves_the_owner_and_root_and_others_only_with_a_token(lab: Lab) {
    let (origin, _gateway) = (lab.http(80).await, Gateway::start(&lab, &[]));
    lab.policy(&allow_any("hosts = ['docs.test']\nports = [80]"));
    for line in
        ["four --listen 127.0.0.1:3128", "six --listen [::1]:3129", "shared --listen 127.0.0.1:3130 --token"]
    {
        order(&lab, &format!("attach {line} --policy policy.toml")).await.ok();
    }
    let variables = order(&lab, "env shared").await.ok();
    let token = variables.split_once("//shared:").unwrap().1.split_once('@').unwrap().0;
    let status = async |user, address, token: &str| {
        let mut client = dial_as(user, address).await.unwrap();
        let head = format!(
            "GET http://docs.test/ HTTP/1.1\r\nHost: docs.test\r\nProxy-Authorization: Bearer {token}\r\n\r\n"
        );
        client.write_all(head.as_bytes()).await.unwrap();
        read_head(&mut client).await.split(' ').nth(1).unwrap().to_owned()
    };

    let mut served = 0;
    for user in users(&lab) {
        for address in ["127.0.0.1:3128", "[::ffff:127.0.0.1]:3128", "[::1]:3129"] {
            assert_eq!(
                status(user, address, token).await,
                if user == STRANGER { "403" } else { "200" },
                "{address}"
            );
            served += usize::from(user != STRANGER);
        }
        let mut socks = dial_as(user, "127.0.0.1:3128").await.unwrap();
        socks.write_all(b"\x05\x01\x00").await.unwrap();
        assert_eq!(socks.read_u16().await.unwrap(), if user == STRANGER { 0x05ff } else { 0x0500 });
        assert_eq!(status(user, "127.0.0.1:3130", "wrong").await, "407");
        assert_eq!(status(user, "127.0.0.1:3130", token).await, "200");
        served += 1;
    }
    assert_eq!(origin.seen().len(), served);
    assert!(refusals(&records(&lab, "shared"))[0].contains("token"));
    if lab.has_real_root_for(AS_STRANGER) {
        let refusal = &refusals(&records(&lab, "four"))[0];
        assert!(refusal.starts_with("user_not_allowed") && refusal.contains("user 4242"), "{refusal}");
        assert!(order(&lab, "log show --denied").await.ok().contains("user_not_allowed"));
    }
    for _ in 0..50 {
        status(0, "127.0.0.1:3130", "wrong").await;
    }
    assert_eq!(refusals(&records(&lab, "shared")).len(), 20, "a stranger cannot fill the log");
    order(&lab, "log summary").await.ok();
}

async fn a_published_port_serves_other_users_only_if_the_policy_says_so(lab: Lab) {
    fs::rename(lab.policy(PUBLISH), lab.path("work/before.toml")).unwrap();
    for to_all in [false, true] {
        let cell = lab.start(&format!("{PUBLISH}publish_to_all_users = {to_all}"));
        let server = server_in(&cell);
        for (user, address) in
            users(&lab).into_iter().flat_map(|user| [(user, PUBLISHED), (user, "[::1]:3000")])
        {
            assert_eq!(
                visit(user, address, &server).await.is_some(),
                to_all || user != STRANGER,
                "{user} {address}"
            );
        }
        cell.finish();
    }
    let refused = refusals(&lab.log());
    assert_eq!(refused.len(), if lab.has_real_root_for(AS_STRANGER) { 2 } else { 0 });
    assert!(refused.iter().all(|refusal| refusal.contains("publish_to_all_users")));
    let diff = order(&lab, "policy diff before.toml policy.toml").await;
    assert!(diff.code == Some(1) && diff.stdout.contains("+ [cell] publish_to_all_users = true"), "{diff:?}");
}

async fn assert_revoke_cuts_the_port(lab: &Lab, cell: &Cell, name: &str) {
    let server = server_in(cell);
    let (mut visitor, mut served) = visit(0, PUBLISHED, &server).await.unwrap();
    order(lab, &format!("revoke {name}")).await.ok();
    assert!(read_rest(&mut visitor).await.1.is_err() && read_rest(&mut served).await.1.is_err());
    assert!(visit(0, PUBLISHED, &server).await.is_none());
}

async fn revoke_cuts_a_published_port(lab: Lab) {
    assert_revoke_cuts_the_port(&lab, &lab.start(PUBLISH), "lab").await;
    assert!(refusals(&lab.log())[0].starts_with("revoked"));
}

async fn revoke_cuts_a_published_port_on_a_paired_machine(lab: Lab) {
    let _gateway = Gateway::start(&lab, &PAIRING);
    let cell = Machine::approved(&lab, "runner", PUBLISH).await.start();
    assert_revoke_cuts_the_port(&lab, &cell, "runner").await;
}

async fn revoke_cuts_a_gateway_that_is_draining_and_lasts(lab: Lab) {
    lab.https_with(443, &[Http::V1], endless).await;
    let gateway = Gateway::start(&lab, &["--grace", "1h"]);
    let port = Port::attach(&lab, "one", &allow_any(WITH_KEY), "").await;
    let mut connection = port.connect("api.test").await;
    let response = connection.begin(request(STREAM, &[], "")).await.unwrap();

    gateway.terminate();
    while port.dial().await.is_ok() {}
    let late = order(&lab, "attach two --policy one.toml --listen 127.0.0.1:0").await;
    assert!(late.stderr.contains("shutting down"), "{late:?}");
    assert_eq!(order(&lab, "revoke one").await.ok(), "one is revoked; 1 connection cut\n");
    assert!(Answer::read(response).await.is_err());
    assert_eq!(gateway.exit_code().await, Some(0));
    assert_eq!(records(&lab, "one").last().unwrap()["event"], "stop");

    let _gateway = Gateway::start(&lab, &[]);
    assert_eq!(json(&lab, "status --json").await["cells"][0]["state"], "revoked");
}

async fn revoke_cuts_a_run_whose_command_has_ended(lab: Lab) {
    lab.https_with(443, &[Http::V1], endless).await;
    let cell = lab.start(&allow(WITH_KEY));
    let mut connection = cell.connect("https://api.test/", Http::V1).await;
    let response = connection.begin(request(STREAM, &[], "")).await.unwrap();
    let children = format!("/proc/{0}/task/{0}/children", cell.pid());
    let is_running = |child: &str| fs::read_link(format!("/proc/{child}/ns/net")).is_ok();

    let finished = tokio::task::spawn_blocking(move || cell.finish());
    while fs::read_to_string(&children).unwrap().split_whitespace().any(is_running) {
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
    assert_eq!(order(&lab, "revoke lab").await.ok(), "lab is revoked; 1 connection cut\n");
    assert!(Answer::read(response).await.is_err());
    finished.await.unwrap().ok();
}

tests_for_both_owners![
    a_loopback_port_serves_the_owner_and_root_and_others_only_with_a_token,
    a_published_port_serves_other_users_only_if_the_policy_says_so,
    revoke_cuts_a_published_port,
    revoke_cuts_a_published_port_on_a_paired_machine,
    revoke_cuts_a_gateway_that_is_draining_and_lasts,
    revoke_cuts_a_run_whose_command_has_ended,
];
