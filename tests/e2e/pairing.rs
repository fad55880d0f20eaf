//! Paired machines. Here both sides share the lab's network, and each has its own state directory.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use cellgate_lab::{Answer, Cell, Finished, Http, KEY, Lab, allow};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::gateway::{Gateway, STATE, allow_any, finish, json, order, records, shell, until};
use crate::live::{endless, open_raw, open_stream, still_flows};
use crate::wire::{read_head, read_rest};

pub(crate) const PAIRING: [&str; 2] = ["--pairing", "127.0.0.1:7443"];
const WITH_KEY: &str = "hosts = ['api.test']\nsecret = 'key'";
const RAW: &str = "hosts = ['db.test']\nports = [5432]";

/// It has neither the owner's key nor the gateway's state.
pub(crate) struct Machine<'a> {
    lab: &'a Lab,
    name: &'static str,
    url: String,
}

impl<'a> Machine<'a> {
    async fn new(lab: &'a Lab, name: &'static str) -> Self {
        Self { lab, name, url: json(lab, "status --json").await["pairing_url"].as_str().unwrap().to_owned() }
    }

    pub(crate) async fn approved(lab: &'a Lab, name: &'static str, policy: &str) -> Self {
        let machine = Self::new(lab, name).await;
        machine.set_policy(policy);
        let code = machine.ask_to_join().await;
        order(lab, &format!("approve {code} --policy ../etc/{name}.toml")).await.ok();
        machine
    }

    fn set_policy(&self, policy: &str) {
        fs::rename(self.lab.policy(policy), self.lab.path(&format!("etc/{}.toml", self.name))).unwrap();
    }

    fn cellgate(&self, arguments: &[&str]) -> Command {
        let mut command = self.lab.cellgate(arguments);
        command.env("CELLGATE_HOME", self.lab.path(&format!("home/{}", self.name))).env_remove("LAB_KEY");
        command
    }

    async fn ask_to_join(&self) -> String {
        let said = finish(self.cellgate(&["pair", &self.url, "--name", self.name])).await.ok();
        said.split_once("code is ").unwrap().1.split_whitespace().next().unwrap().to_owned()
    }

    fn run_command(&self, cell: &str) -> Command {
        self.cellgate(&["run", "--gateway", &self.url, "--name", cell, "--"])
    }

    pub(crate) fn start(&self) -> Cell {
        Cell::start(self.run_command("job"))
    }

    async fn run(&self, script: &str) -> Finished {
        let mut run = self.run_command("script");
        run.args(["sh", "-c", script]);
        finish(run).await
    }

    async fn until_it_is(&self, state: &str) -> Value {
        let find = |status: &Value| {
            let mut machines = status["machines"].as_array().unwrap().iter();
            machines.find(|it| it["name"] == self.name && it["state"] == state).cloned()
        };
        find(&until(self.lab, "status --json", |status| find(status).is_some()).await).unwrap()
    }
}

/// A connection that the machine cannot carry is reset.
async fn is_open(cell: &Cell) -> bool {
    cell.tls("api.test:443", "api.test", &[]).await.is_ok()
}

async fn until_open(cell: &Cell) {
    while !is_open(cell).await {
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
}

async fn approve_takes_a_policy_that_a_cell_wrote_only_with_accept(lab: Lab) {
    let origin = lab.http(80).await;
    let _gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::new(&lab, "runner").await;
    let approve = format!("approve {} --policy planted.toml", machine.ask_to_join().await);
    lab.write("work/draft", format!("version = 1\n{}", allow_any("hosts = ['docs.test']\nports = [80]")));
    lab.run("", &["cp", "draft", "planted.toml"]).ok();

    let refused = order(&lab, &approve).await;
    let accept = refused.stderr.split_once("To accept it, run:\n").unwrap().1.to_owned();
    assert_fails(refused, 2, "+ any program -> docs.test");
    assert_fails(order(&lab, &format!("{approve} --accept 00")).await, 2, "a cell could have written");
    assert_fails(machine.run("true").await, 125, "awaiting_approval");
    assert!(origin.seen().is_empty());

    assert!(shell(&lab, &accept).await.ok().starts_with("runner is approved"));
    assert_eq!(machine.start().fetch("GET http://docs.test/").await.status, 200);
    assert_eq!(origin.seen().len(), 1);
}

#[track_caller]
fn assert_fails(finished: Finished, code: i32, cause: &str) {
    assert!(finished.code == Some(code) && finished.stderr.contains(cause), "{finished:#?}");
}

async fn a_machine_gets_nothing_until_it_is_approved_and_then_its_policy(lab: Lab) {
    let origin = lab.https(443).await;
    let _gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::new(&lab, "runner").await;
    assert_fails(machine.run("touch ran").await, 125, "not paired");

    let code = machine.ask_to_join().await;
    assert_eq!(machine.ask_to_join().await, code);
    let pending = &json(&lab, "pending --json").await[0];
    assert_eq!([&pending["id"], &pending["code"], &pending["machine"]], [&code, &code, "runner"]);
    assert!(order(&lab, "pending").await.ok().contains(&format!("with code {code}")));
    machine.until_it_is("awaiting_approval").await;
    assert_fails(machine.run("touch ran").await, 125, "awaiting_approval");
    assert_fails(order(&lab, &format!("approve {code}")).await, 2, "--policy");
    assert_fails(order(&lab, &format!("approve {code} --policy missing.toml")).await, 2, "missing.toml");
    assert!(!lab.path("work/ran").exists());

    machine.set_policy(&allow(WITH_KEY));
    order(&lab, &format!("approve {code} --policy ../etc/runner.toml")).await.ok();
    machine.until_it_is("offline").await;
    let (cell, copy) = (machine.start(), lab.copy_client("work/client"));
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    assert_eq!(cell.fetch("GET https://other.test/").await.verdict(), "403 host_not_allowed");
    let by_copy = cell.as_program(&copy, cell.fetch("GET https://api.test/")).await;
    assert_eq!(by_copy.verdict(), "403 program_not_allowed");

    assert_eq!((origin.seen().len(), origin.seen()[0].header("authorization")), (1, format!("Bearer {KEY}")));
    assert_ne!(cell.variable("API_KEY").unwrap(), KEY);
    assert_eq!(machine.until_it_is("online").await["cells"][0], "job");
    cell.finish().ok();
    let log = records(&lab, "runner");
    let request = log.iter().find(|record| record["decision"] == "allow").unwrap();
    assert_eq!([&request["cell"], &request["secret"]], ["runner/job", "key"]);
    assert_eq!(request["program"], lab.path("bin/client").to_str().unwrap());
    assert!(log.iter().any(|record| record["event"] == "exec" && record["program"] == copy.as_str()));
    assert!(order(&lab, "log show --denied --cell runner").await.ok().contains("other.test"));
    assert!(!lab.path("home/runner/logs").exists());
}

async fn a_rejected_machine_a_namesake_and_another_gateways_url_get_nowhere(lab: Lab) {
    let _gateway = Gateway::start(&lab, &PAIRING);
    let first = Machine::approved(&lab, "runner", "").await;
    let mut second = Machine::new(&lab, "second").await;

    assert_fails(finish(second.cellgate(&["pair", &second.url, "--name", "runner"])).await, 2, "--name");
    order(&lab, &format!("reject {}", second.ask_to_join().await)).await.ok();
    assert_fails(second.run("true").await, 125, "not paired");
    let pin = second.url.rsplit('/').next().unwrap().to_owned();
    let kept = lab.path(&format!("home/second/gateways/{pin}/machine.json"));
    fs::write(&kept, fs::read_to_string(&kept).unwrap().replace("\"second\"", "\"runner\"")).unwrap();
    assert_fails(second.run("true").await, 125, "not paired");

    second.url = second.url.replace(&pin, &"0".repeat(64));
    assert_fails(finish(second.cellgate(&["pair", &second.url])).await, 2, "does not hold the key");
    assert_fails(
        finish(second.cellgate(&["pair", "https://gateway.test"])).await,
        2,
        "cellgate://HOST:PORT/",
    );
    assert_fails(
        finish(first.cellgate(&["run", "--gateway", &first.url, "--preset", "pypi", "true"])).await,
        125,
        "--preset",
    );
    assert_eq!(json(&lab, "pending --json").await, serde_json::json!([]));
    assert_eq!(first.run("echo ran").await.ok(), "ran\n");
}

async fn streams_cross_the_tunnel_whole_with_their_half_closes_and_their_resets(lab: Lab) {
    lab.https(443).await;
    let _gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::approved(&lab, "runner", &(allow(WITH_KEY) + &allow(RAW))).await;
    let cell = machine.start();
    let large: String = (0..600_000).map(|number| format!("{number},")).collect();

    for http in Http::BOTH {
        let request = cellgate_lab::request("POST https://api.test/", &[], large.clone());
        assert!(cell.connect("https://api.test", http).await.send(request).await.body == large);
    }
    let (mut client, mut server) = open_raw(&lab, &cell).await;
    client.write_all(b"question").await.unwrap();
    client.shutdown().await.unwrap();
    assert!(matches!(read_rest(&mut server).await, (text, Ok(_)) if text == "question"));
    server.write_all(b"answer").await.unwrap();
    drop(server);
    assert!(matches!(read_rest(&mut client).await, (text, Ok(_)) if text == "answer"));

    for resets_the_client in [true, false] {
        let (client, server) = open_raw(&lab, &cell).await;
        let (broken, mut other) = if resets_the_client { (client, server) } else { (server, client) };
        broken.set_zero_linger().unwrap();
        drop(broken);
        assert!(
            other.read_u8().await.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionReset)
        );
    }
}

async fn revoking_cuts_streams_and_outlasts_a_restart(lab: Lab) {
    lab.https_with(443, &Http::BOTH, endless).await;
    let gateway = Gateway::start(&lab, &PAIRING);
    let policy = allow(WITH_KEY) + &allow(RAW);
    let (machine, other) =
        (Machine::approved(&lab, "runner", &policy).await, Machine::approved(&lab, "other", &policy).await);
    let (cell, neighbour) = (machine.start(), other.start());
    let (stream, mut spared) = (open_stream(&cell, Http::V1).await, open_stream(&neighbour, Http::V1).await);
    let (mut client, mut server) = open_raw(&lab, &cell).await;

    assert_eq!(order(&lab, "revoke runner").await.ok(), "runner is revoked; 2 connections cut\n");
    assert!(Answer::read(stream).await.is_err());
    assert!(read_rest(&mut client).await.1.is_err() && read_rest(&mut server).await.1.is_err());
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "403 revoked");
    still_flows(&mut spared).await;

    drop(gateway);
    let _gateway = Gateway::start(&lab, &PAIRING);
    until_open(&neighbour).await;
    assert!(!is_open(&cell).await);
    machine.until_it_is("revoked").await;
    assert_fails(machine.run("true").await, 125, "revoked");
    assert!(cell.finish().stderr.contains("revoked"));

    let again = Machine::approved(&lab, "runner", &policy).await;
    assert_eq!(again.start().fetch("GET https://api.test/").await.verdict(), "200");
}

async fn the_cell_is_closed_while_the_gateway_is_away_and_no_event_is_lost_or_doubled(lab: Lab) {
    let origin = lab.https_with(443, &Http::BOTH, endless).await;
    let mut gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::approved(&lab, "runner", &allow(WITH_KEY)).await;
    let cell = machine.start();

    for round in 0..3 {
        let stream = open_stream(&cell, Http::V2).await;
        cell.sh(&format!("for n in $(seq 20); do mkdir before-{round}-$n; done"));
        drop(gateway);
        assert!(Answer::read(stream).await.is_err() && !is_open(&cell).await);
        cell.sh(&format!("for n in $(seq 20); do mkdir away-{round}-$n; done"));
        gateway = Gateway::start(&lab, &PAIRING);
        until_open(&cell).await;
    }
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    cell.finish().ok();

    let log = records(&lab, "runner");
    let numbers: Vec<u64> = log.iter().filter_map(|record| record["run_seq"].as_u64()).collect();
    assert!(numbers.iter().copied().eq(1..=numbers.len() as u64), "{numbers:?}");
    assert_eq!(log.iter().filter(|record| record["change"] == "created" && record["file"].as_str().unwrap().contains("-0-")).count(), 40);
    assert!(log.iter().any(|record| record["reason"] == "upstream_unreachable" && record["run"].is_string()));
    assert_eq!(origin.seen().len(), 4);
}

async fn events_that_outlive_their_run_arrive_with_the_next(lab: Lab) {
    let gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::approved(&lab, "runner", "").await;
    let cell = machine.start();
    drop(gateway);
    cell.sh("mkdir unseen");
    assert!(tokio::task::spawn_blocking(|| cell.finish()).await.unwrap().stderr.contains("wait here"));
    assert_fails(machine.run("true").await, 125, "cannot reach the gateway");

    let _gateway = Gateway::start(&lab, &PAIRING);
    machine.run("true").await.ok();
    machine.run("true").await.ok();

    let is_it = |record: &&Value| record["file"].as_str().is_some_and(|file| file.ends_with("/unseen"));
    let log = records(&lab, "runner");
    assert_eq!(log.iter().filter(is_it).map(|record| &record["cell"]).collect::<Vec<_>>(), ["runner/job"]);
}

async fn events_sent_again_are_recognised_after_the_log_has_rotated(lab: Lab) {
    let gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::approved(&lab, "runner", "[log]\nrotate_at = '4 KiB'\nkeep_parts = 100").await;
    let cell = machine.start();
    drop(gateway);
    cell.sh("mkdir unseen");
    tokio::task::spawn_blocking(|| cell.finish()).await.unwrap();
    let only_entry = |folder: PathBuf| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    let unsent = only_entry(only_entry(lab.path("home/runner/gateways")).join("unsent"));
    let events = fs::read(&unsent).unwrap();

    let gateway = Gateway::start(&lab, &PAIRING);
    machine.run("true").await.ok();
    machine.run("for n in $(seq 40); do mkdir filler-$n; done").await.ok();
    let is_it = |line: &&str| line.contains("/unseen\"");
    assert!(!records(&lab, "runner").iter().any(|record| is_it(&record.to_string().as_str())));

    // As if the gateway had died before its receipt left.
    drop(gateway);
    fs::write(&unsent, events).unwrap();
    let _gateway = Gateway::start(&lab, &PAIRING);
    machine.run("true").await.ok();
    assert!(!unsent.exists());
    assert_eq!(order(&lab, "log show --json").await.ok().lines().filter(is_it).count(), 1);
}

async fn a_reload_reaches_the_machines_programs_and_questions_reach_the_owner(lab: Lab) {
    lab.https(443).await;
    let _gateway = Gateway::start(&lab, &PAIRING);
    let tool = lab.copy_client("bin/tool");
    let machine = Machine::approved(&lab, "runner", &(allow(WITH_KEY) + "[cell]\nenv = ['COLOUR']\n")).await;
    let mut run = machine.run_command("job");
    run.env("COLOUR", "green").env("SHAPE", "round");
    let cell = Cell::start(run);
    assert_eq!((cell.variable("COLOUR"), cell.variable("SHAPE")), (Some("green".into()), None));

    let ask = allow("hosts = ['ask.test']\ninspect = true").replace("[[allow]]", "[[ask]]");
    machine.set_policy(&(allow(&format!("programs = ['tool']\n{WITH_KEY}")) + &ask));
    order(&lab, "reload runner").await.ok();
    until_open(&cell).await;
    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "403 program_not_allowed");
    assert_eq!(cell.as_program(&tool, cell.fetch("GET https://api.test/")).await.verdict(), "200");

    let approve = async {
        let pending = until(&lab, "pending --json", |pending| pending[0].is_object()).await;
        order(&lab, &format!("approve {}", pending[0]["id"].as_str().unwrap())).await.ok();
    };
    assert_eq!(tokio::join!(cell.fetch("GET https://ask.test/"), approve).0.verdict(), "200");
}

#[expect(clippy::disallowed_methods, reason = "the test is the parent proxy")]
async fn a_machine_reaches_its_gateway_through_a_parent_proxy(lab: Lab) {
    lab.https(443).await;
    let (_gateway, parent) = (Gateway::start(&lab, &PAIRING), lab.listen(3128).await);
    let mut machine = Machine::approved(&lab, "runner", &allow(WITH_KEY)).await;
    machine.url = machine.url.replace("127.0.0.1", "missing.test");
    assert_fails(machine.run("true").await, 125, "cannot reach the gateway at missing.test:7443");

    let (heard, head) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        let mut client = parent.accept().await.unwrap().0;
        heard.send(read_head(&mut client).await).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
        let mut gateway = tokio::net::TcpStream::connect(PAIRING[1]).await.unwrap();
        tokio::io::copy_bidirectional(&mut client, &mut gateway).await
    });
    let mut run = machine.run_command("job");
    run.env("HTTPS_PROXY", "http://user:word@127.0.0.1:3128");
    let cell = tokio::task::spawn_blocking(|| Cell::start(run)).await.unwrap();

    assert_eq!(cell.fetch("GET https://api.test/").await.verdict(), "200");
    let head = head.await.unwrap();
    assert!(head.starts_with("CONNECT missing.test:7443 ") && head.contains("dXNlcjp3b3Jk"), "{head}");
    let saved = fs::read_to_string(lab.path(&format!("{STATE}/cells/runner.json"))).unwrap();
    assert!(saved.contains("\"paired\""), "{saved}");
}

async fn a_revoked_key_does_not_come_back_under_another_name(lab: Lab) {
    let _gateway = Gateway::start(&lab, &PAIRING);
    let machine = Machine::approved(&lab, "runner", "").await;
    order(&lab, "revoke runner").await.ok();

    finish(machine.cellgate(&["pair", &machine.url, "--name", "renamed"])).await.ok();
    let code = json(&lab, "pending --json").await[0]["id"].as_str().unwrap().to_owned();
    order(&lab, &format!("approve {code} --policy ../etc/runner.toml")).await.ok();

    let [old, new] = ["runner", "renamed"].map(|name| {
        let saved = fs::read(lab.path(&format!("home/.local/state/cellgate/cells/{name}.json"))).unwrap();
        serde_json::from_slice::<Value>(&saved).unwrap()["attachment"]["source"].clone()
    });
    assert!(!old.is_null() && old != new, "{old} {new}");
}

cellgate_lab::tests![
    a_machine_gets_nothing_until_it_is_approved_and_then_its_policy,
    approve_takes_a_policy_that_a_cell_wrote_only_with_accept,
    a_rejected_machine_a_namesake_and_another_gateways_url_get_nowhere,
    streams_cross_the_tunnel_whole_with_their_half_closes_and_their_resets,
    revoking_cuts_streams_and_outlasts_a_restart,
    the_cell_is_closed_while_the_gateway_is_away_and_no_event_is_lost_or_doubled,
    events_that_outlive_their_run_arrive_with_the_next,
    events_sent_again_are_recognised_after_the_log_has_rotated,
    a_reload_reaches_the_machines_programs_and_questions_reach_the_owner,
    a_machine_reaches_its_gateway_through_a_parent_proxy,
    a_revoked_key_does_not_come_back_under_another_name,
];
