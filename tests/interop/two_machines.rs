//! An agent does a day's work on a machine that holds no secret.
//!
//! ```text
//!  the machine's namespace                 the lab's namespace
//!  agent ─▶ cellgate run ── veth ──▶ cellgate serve ─▶ nginx: an index, git and a model, all behind the key
//! ```

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use cellgate_lab::{Finished, KEY, Lab, Owner, allow, descendants, writable_memory};
use serde_json::Value;

use crate::packages::{FROM_INDEX, publish_wheel, serve_git};
use crate::stand_in::{self, ANSWER};

const STREAM_A_REPLY: &str = "
import anthropic, os
client = anthropic.Anthropic(base_url='https://api.test', auth_token=os.environ['API_KEY'])
with client.messages.stream(model='stand-in', max_tokens=9, messages=[{'role': 'user', 'content': 'hi'}]) as reply:
    print(''.join(reply.text_stream))
";

async fn an_agent_installs_streams_and_pushes_and_its_machine_holds_no_secret(mut lab: Lab) {
    lab.owner = Owner::Root;
    lab.http_with(8081, stand_in::answer).await;
    let _servers =
        serve_git(&lab, "location /v1/ { proxy_pass http://127.0.0.1:8081; proxy_buffering off; }").await;
    publish_wheel(&lab);
    let policy =
        lab.policy(&allow("programs = ['pip', 'python3', 'git']\nhosts = ['api.test']\nsecret = 'key'"));
    fs::rename(policy, lab.path("etc/policy.toml")).unwrap();

    let network =
        "mount -t tmpfs none /run; ip netns add machine; ip link add wan type veth peer eth0 netns machine
        ip address add 10.9.0.1/30 dev wan; ip link set wan up
        ip -n machine address add 10.9.0.2/30 dev eth0; ip -n machine link set eth0 up";
    Finished::of(lab.command("sh").args(["-ec", network])).ok();
    let on_gateway = |words: &[&str]| {
        let mut command = lab.cellgate(words);
        command.env("CELLGATE_HOME", lab.path("etc/gateway"));
        command
    };
    let on_machine = |words: &[&str]| {
        let mut command = lab.command("nsenter");
        command.arg("--net=/run/netns/machine").args(words).env_remove("LAB_KEY");
        command
    };
    let ask =
        |words: &[&str]| serde_json::from_str::<Value>(&Finished::of(&mut on_gateway(words)).ok()).unwrap();
    let _gateway = lab.serve(&mut on_gateway(&["serve", "--pairing", "0.0.0.0:7443"]), 7443).await;
    let url = loop {
        if let Some(url) = ask(&["status", "--json"])["pairing_url"].as_str() {
            break url.to_owned();
        }
    };
    Finished::of(&mut on_machine(&["cellgate", "pair", &url, "--name", "runner"])).ok();
    let id = ask(&["pending", "--json"])[0]["id"].as_str().unwrap().to_owned();
    Finished::of(&mut on_gateway(&["approve", &id, "--policy", "../etc/policy.toml"])).ok();

    let work = format!(
        "pip install -q --disable-pip-version-check {FROM_INDEX}; python3 -c \"{STREAM_A_REPLY}\"
         git clone -q https://api.test/project.git one; cd one; git commit -q --allow-empty -m 'From afar'
         git push -q origin HEAD:main; echo $API_KEY; read wait"
    );
    let mut run = on_machine(&["cellgate", "run", "--gateway", &url, "--", "sh", "-ec", &work]);
    let mut run = run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let printed = BufReader::new(run.stdout.take().unwrap()).lines().take(3).map(Result::unwrap);
    let printed: Vec<String> = tokio::task::spawn_blocking(|| printed.collect()).await.unwrap();

    assert_eq!(printed[..2], ["hello", ANSWER]);
    let pushed =
        Finished::of(Command::new("git").arg("-C").arg(lab.path("site/project.git")).arg("log")).ok();
    assert!(pushed.contains("From afar"), "{pushed}");
    assert_eq!(Finished::of(&mut on_machine(&["ss", "-Hltun"])).ok(), "");
    let processes = [vec![run.id()], descendants(run.id())].concat();
    let memory: Vec<u8> = processes.iter().flat_map(|&pid| writable_memory(pid)).collect();
    let environments: Vec<u8> =
        processes.iter().flat_map(|pid| fs::read(format!("/proc/{pid}/environ")).unwrap()).collect();
    let files = [contents(&lab.path("home")), contents(&lab.path("work"))].concat();
    let saved: Value =
        serde_json::from_slice(&fs::read(lab.path("etc/gateway/cells/runner.json")).unwrap()).unwrap();
    let authority = saved["authority"].as_str().unwrap().split_once("PRIVATE KEY-----").unwrap().1;
    let holds = |haystack: &[u8], needle: &str| memchr::memmem::find(haystack, needle.as_bytes()).is_some();
    assert!(holds(&memory, &printed[2]) && holds(&environments, &printed[2]) && holds(&files, "From afar"));
    for place in [&memory, &environments, &files] {
        assert!(!holds(place, KEY) && !holds(place, authority.split_whitespace().nth(1).unwrap()));
    }
    run.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(run.wait().unwrap().success());
}

fn contents(path: &Path) -> Vec<u8> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| contents(&entry.unwrap().path())).collect(),
        Err(_) => fs::read(path).unwrap(),
    }
}

cellgate_lab::tests![an_agent_installs_streams_and_pushes_and_its_machine_holds_no_secret];
