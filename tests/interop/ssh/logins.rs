//! Which keys log in, and to which servers.

use std::fs;

use cellgate_lab::{Finished, Lab, Server};

use super::{FROM_FILE, actions, assert_refused, forge, inside, outside, policy, server_log, sshd};

const HELLO: &str = "ssh forge.test echo hello";

/// The owner's agent, at `home/agent`.
pub(super) async fn agent(lab: &Lab) -> Server {
    // The lab waits for a port, and an agent has none, so it is given the forge's.
    let script = "ssh-agent -D -a ../home/agent >/dev/null";
    let agent = lab.serve(lab.command("sh").args(["-c", &format!("exec {script}")]), 22).await;
    outside(lab, "until [ -S agent ]; do sleep 0.02; done");
    agent
}

pub(super) fn with_agent(lab: &Lab, policy: &str, script: &str) -> Finished {
    Finished::of(
        lab.run_command(policy).args(["sh", "-ec", script]).env("SSH_AUTH_SOCK", lab.path("home/agent")),
    )
}

async fn every_kind_of_key_logs_in_however_it_was_saved(lab: Lab) {
    let _forge = forge(&lab).await;
    outside(
        &lab,
        r"new() { name=$1; shift; ssh-keygen -q -N '' -f $name $*; cat $name.pub >>server/allowed; }
          new rsa -t rsa -b 2048; new p384 -t ecdsa -b 384; new pkcs1 -t rsa -b 2048 -m PEM; new pkcs8 -t ecdsa -m PKCS8
          (printf '\357\273\277\r\n'; sed 's/^/  /; s/$/ \r/' .ssh/id_ed25519) >windows
          cellgate secret set deploy <rsa
          ssh-keygen -q -N '' -t ed25519 -f ca; ssh-keygen -q -N '' -t ed25519 -f certified
          ssh-keygen -q -s ca -I me -n deploy certified.pub; echo cert-authority $(cat ca.pub) >>server/allowed
          ssh-keygen -q -N '' -t ed25519 -f stranger; ssh-keygen -q -N secret -a 1 -t ed25519 -f locked; head -3 rsa >cut",
    );
    let run = |source: &str| inside(&lab, &policy(source, "programs = ['ssh']"), HELLO);

    for source in
        ["store:deploy", "file:~/p384", "file:~/pkcs1", "file:~/pkcs8", "file:~/windows", "file:~/certified"]
    {
        assert_eq!(run(source).ok(), "hello\n", "{source}");
    }
    assert_refused(&run("file:~/stranger"), 255, "did not accept the owner's key");
    assert_refused(&run("file:~/locked"), 125, "from = \"ssh-agent:SHA256:");
    assert_refused(&run("file:~/rsa.pub"), 125, "public half");
    assert_refused(&run("file:~/cut"), 125, "not an SSH private key");
}

async fn the_owners_agent_logs_in_and_stays_out_of_reach(lab: Lab) {
    let (_forge, _agent) = (forge(&lab).await, agent(&lab).await);
    let from = |source: &str| policy(source, "programs = ['ssh']") + "[cell]\nenv = ['SSH_AUTH_SOCK']";
    assert_refused(&inside(&lab, &from("ssh-agent"), HELLO), 125, "$SSH_AUTH_SOCK is not set");
    assert_refused(&with_agent(&lab, &from("ssh-agent"), HELLO), 125, "run `ssh-add`");

    // The second key is confined to the forge, so it signs only if cellgate tells the agent where it is.
    let fingerprints = outside(
        &lab,
        "export SSH_AUTH_SOCK=agent; ssh-keygen -q -N '' -t ed25519 -f stranger; ssh-keygen -q -N '' -t rsa -b 2048 -f rsa
         cat rsa.pub >>server/allowed; ssh-add -q stranger; ssh-add -q -H .ssh/known_hosts -h forge.test rsa
         for key in stranger rsa .ssh/id_ed25519; do ssh-keygen -lf $key | cut -d' ' -f2; done",
    );
    let keys: Vec<_> = fingerprints.lines().map(|it| from(&format!("ssh-agent:{it}"))).collect();

    assert_eq!(
        with_agent(&lab, &from("ssh-agent"), "echo $SSH_AUTH_SOCK; ssh forge.test echo hello").ok(),
        "\nhello\n"
    );
    assert_eq!(with_agent(&lab, &keys[1], HELLO).ok(), "hello\n");
    assert_refused(&with_agent(&lab, &keys[0], HELLO), 255, "did not accept");
    assert_refused(&with_agent(&lab, &keys[2], HELLO), 125, "no key with that fingerprint");
}

async fn an_impostor_is_told_no_user_key_or_command(lab: Lab) {
    let forge = forge(&lab).await;
    let policy = policy(FROM_FILE, "programs = ['ssh']\nhosts = ['forge.test', 'new.test']");
    assert_eq!(inside(&lab, &policy, HELLO).ok(), "hello\n");
    assert_refused(&inside(&lab, &policy, "ssh new.test true"), 255, "upstream_untrusted");
    assert!(!lab.names_asked().contains(&"new.test".to_owned()));

    drop(forge);
    outside(
        &lab,
        "rm sshd-22.log; ssh-keygen -q -t ed25519 -N '' -f server/impostor; ssh-keygen -q -t ecdsa -N '' -f server/curve",
    );
    for key in ["impostor", "curve"] {
        let _impostor = sshd(&lab, 22, &format!("HostKey SERVER/{key}\nLogLevel DEBUG3")).await;
        assert_refused(&inside(&lab, &policy, HELLO), 255, "upstream_untrusted");
    }

    let heard = server_log(&lab, 22);
    assert!(
        heard.contains("cellgate") && !heard.contains("deploy") && !heard.contains("userauth"),
        "{heard}"
    );
    let detail =
        lab.log().into_iter().rev().find_map(|record| record["detail"].as_str().map(str::to_owned)).unwrap();
    assert!(detail.contains("may be an impostor") && detail.contains(".ssh/known_hosts:1"), "{detail}");
}

async fn a_host_is_known_by_its_authority_or_by_any_of_its_keys(lab: Lab) {
    let _forge = forge(&lab).await;
    outside(
        &lab,
        "cd server; ssh-keygen -q -t ed25519 -N '' -f ca; ssh-keygen -q -t rsa -b 2048 -N '' -f rsa
         ssh-keygen -q -s ca -h -I forge -n forge.test host_key.pub",
    );
    let _certified = sshd(
        &lab,
        2222,
        "HostKey SERVER/host_key\nHostKey SERVER/rsa\nHostCertificate SERVER/host_key-cert.pub",
    )
    .await;
    let policy =
        policy(FROM_FILE, "programs = ['ssh']\nhosts = ['*.forge.test', 'forge.test']\nports = [2222]")
            + "[upstream]\nknown_hosts = '~/team_hosts'";
    let key = |name: &str| fs::read_to_string(lab.path(&format!("home/server/{name}.pub"))).unwrap();
    let authority = format!("@cert-authority * {}", key("ca"));

    for (known, host, is_trusted) in [
        (authority.clone(), "forge.test", true),
        (authority.clone(), "www.forge.test", false),
        (format!("{authority}@revoked * {}", key("host_key")), "forge.test", false),
        (
            format!("\u{feff}# ours\r\n[*.forge.test]:2222 {}", key("rsa").replace('\n', "\r\n")),
            "www.forge.test",
            true,
        ),
        (String::new(), "forge.test", false),
    ] {
        lab.write("home/team_hosts", &known);
        let run = inside(&lab, &policy, &format!("ssh -p 2222 {host} true"));
        assert_eq!(run.code == Some(0), is_trusted, "{host}, {known}: {run:?}");
        assert_eq!(actions(&lab).pop().unwrap() == "error upstream_untrusted", !is_trusted);
    }
}

async fn no_cell_makes_a_host_known(lab: Lab) {
    let _forge = forge(&lab).await;
    outside(&lab, "cp .ssh/known_hosts ../work/hosts");
    let policy = policy(FROM_FILE, "programs = ['ssh']") + "[upstream]\nknown_hosts = 'hosts'";
    assert_eq!(
        inside(&lab, &policy, &format!("! sh -c 'echo >>hosts'; ! mv hosts other; {HELLO}")).ok(),
        "hello\n"
    );

    // A cell under another policy can write the file.
    lab.write("home/other.toml", "version = 1");
    let other =
        ["run", "--policy", "../home/other.toml", "--", "sh", "-c", "echo '* ssh-ed25519 AAAA' >>hosts"];
    Finished::of(&mut lab.cellgate(&other)).ok();
    assert_refused(&inside(&lab, &policy, HELLO), 125, "a change in a known_hosts file");
}

cellgate_lab::tests![
    every_kind_of_key_logs_in_however_it_was_saved,
    the_owners_agent_logs_in_and_stays_out_of_reach,
    an_impostor_is_told_no_user_key_or_command,
    a_host_is_known_by_its_authority_or_by_any_of_its_keys,
    no_cell_makes_a_host_known,
];
