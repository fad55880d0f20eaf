//! The same day's work in each kind of cell, and a search of each for the key.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cellgate_lab::{Cell, Finished, Lab, Net, Server, descendants, writable_memory};
use memchr::memmem::find;
use serde_json::Value;

use super::git::make_repositories;
use super::{for_any_program, forge, outside};

/// It leaves a connection open, so that a client's memory can be searched.
const WORK: &str = "set -e
    git clone -q deploy@forge.test:acme/widgets.git; git -C widgets commit -q --allow-empty -m signed; git -C widgets push -q
    echo copied >a; scp -q a deploy@forge.test:a; rsync deploy@forge.test:a b; echo get a c | sftp -qb - deploy@forge.test >/dev/null
    cat b c; /usr/bin/python3 client.py cellgate-placeholder-ssh
    ssh deploy@forge.test 'cat ../.ssh/id_ed25519' >printed; ssh -qtt deploy@forge.test 'cat ../.ssh/id_ed25519' >>printed
    grep -c '[*][*][*][*]' printed
    ssh -n deploy@forge.test 'echo held open; exec sleep 100' >open 2>&1 &
    until [ -s open ]; do sleep 0.05; done";

async fn prepare(lab: &Lab) -> (Server, String) {
    let forge = forge(lab).await;
    make_repositories(lab);
    lab.write("work/client.py", include_str!("paramiko_client.py"));
    (forge, for_any_program() + "[cell]\nsign_commits = true\n")
}

/// `processes` are those that must hold no key.
fn work_and_search(lab: &Lab, cell: &Cell, setup: &str, processes: impl Fn() -> Vec<u32>) {
    assert_eq!(cell.sh(&format!("{setup}\n{WORK}")), "copied\ncopied\nSENT EARLY, SENT LATE 3 \n2\n");
    outside(lab, "git -C server/acme/widgets.git verify-commit main");

    let file = fs::read_to_string(lab.path("home/.ssh/id_ed25519")).unwrap();
    let lines: Vec<_> = file.lines().filter(|line| !line.starts_with('-')).collect();
    let decoded = STANDARD.decode(lines.concat()).unwrap();
    // OpenSSH's format has the seed here, just before the second copy of the public key.
    let (seed, public) = (&decoded[161..193], &decoded[193..225]);
    assert!(find(&decoded[..100], public).is_some());
    let memory: Vec<u8> = processes().into_iter().flat_map(writable_memory).collect();
    let files = ["work/printed", "work/open"].map(|name| fs::read(lab.path(name)).unwrap()).concat();
    assert!(find(&memory, b"SSH-2.0-cellgate").is_some() || find(&memory, b"held open").is_some());
    for place in [&memory, &files] {
        assert!(find(place, seed).is_none() && find(place, lines[3].as_bytes()).is_none());
    }
}

async fn a_rootless_cell(lab: Lab) {
    let (_forge, policy) = prepare(&lab).await;
    let cell = lab.start(&policy);
    let skipped = usize::from(!lab.has_real_root_for("searching pid 1's memory"));

    work_and_search(&lab, &cell, "", || descendants(cell.pid()).split_off(skipped));
}

async fn an_attached_namespace(lab: Lab) {
    let (_forge, policy) = prepare(&lab).await;
    lab.policy(&policy);
    let _gateway = gateway(&lab).await;
    let guest = lab.guest("one", "nameserver 127.0.0.53\n");
    Net::of(guest.pid()).raise_loopback();
    outside(
        &lab,
        &format!("cellgate attach one --policy ../work/policy.toml --netns /proc/{}/ns/net", guest.pid()),
    );
    let known_hosts = outside(&lab, "cellgate ca one --ssh");
    // The guest has the lab's files, so it is given a home of its own.
    let setup = "mount -t tmpfs home /root; export HOME=/root; mkdir ~/.ssh; mount -t tmpfs settings /etc/ssh
        curl -s cellgate.internal/known_hosts >~/.ssh/known_hosts; cp ~/.ssh/known_hosts /etc/ssh/ssh_known_hosts
        curl -s cellgate.internal/git-signer >~/signer; chmod +x ~/signer
        printf '[user]\\nname=A\\nemail=a@a.test\\nsigningkey=cellgate\\n[commit]\\ngpgsign\\n[gpg]\\nformat=ssh\\n' >~/.gitconfig
        git config --global gpg.ssh.program ~/signer";

    work_and_search(&lab, &guest, setup, || in_network_of(guest.pid()));

    assert_eq!(guest.sh("cat /root/.ssh/known_hosts"), known_hosts);
}

async fn a_paired_machine(lab: Lab) {
    let (_forge, policy) = prepare(&lab).await;
    fs::rename(lab.policy(&policy), lab.path("home/policy.toml")).unwrap();
    let _gateway = gateway(&lab).await;
    let ask = |line: &str| serde_json::from_str::<Value>(&outside(&lab, line)).unwrap();
    let url = loop {
        if let Some(url) = ask("cellgate status --json")["pairing_url"].as_str() {
            break url.to_owned();
        }
    };
    outside(&lab, "mkdir machine; cp .gitconfig machine");
    let on_machine = |words: &[&str]| {
        let mut command = lab.cellgate(words);
        command.env("HOME", lab.path("home/machine"));
        command
    };
    Finished::of(&mut on_machine(&["pair", &url, "--name", "runner"])).ok();
    outside(
        &lab,
        &format!("cellgate approve {} --policy policy.toml", ask("cellgate pending --json")[0]["id"]),
    );
    let cell = Cell::start(on_machine(&["run", "--gateway", &url, "--"]));
    let has_root = lab.has_real_root_for("searching the machine's own processes");

    work_and_search(&lab, &cell, "", || {
        let all = [vec![cell.pid()], descendants(cell.pid())].concat();
        all[if has_root { 0 } else { 2 }..].to_vec()
    });
}

async fn gateway(lab: &Lab) -> Server {
    lab.serve(&mut lab.cellgate(&["serve", "--pairing", "127.0.0.1:7443"]), 7443).await
}

fn in_network_of(pid: u32) -> Vec<u32> {
    let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
    descendants(1).into_iter().filter(|&other| network(other) == network(pid)).collect()
}

cellgate_lab::tests![a_rootless_cell, an_attached_namespace, a_paired_machine];
