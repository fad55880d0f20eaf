//! OpenSSH's server behind cellgate, and its clients, git, rsync and Paramiko in cells that hold no key.
//!
//! ```text
//!  ssh, git, scp, ... ─▶ cellgate ─▶ sshd on forge.test:22, as uid 65534, with its files in home/server
//! ```

mod cells;
mod git;
mod logins;
mod sessions;

use std::fs;

use cellgate_lab::{Finished, Lab, Server, Test, allow};

pub(crate) fn tests() -> Vec<Test> {
    [cells::tests(), git::tests(), logins::tests(), sessions::tests()].into_iter().flatten().collect()
}

const FROM_FILE: &str = "file:~/.ssh/id_ed25519";

/// A secret from `source`, and a rule with it and these lines.
fn policy(source: &str, lines: &str) -> String {
    let hosts = if lines.contains("hosts =") { "" } else { "hosts = ['forge.test']" };
    let rule = allow(&format!("secret = 'ssh'\n{hosts}\n{lines}"));
    format!("[secret.ssh]\nfrom = '{source}'\ninject = {{ ssh = 'deploy' }}\n{rule}")
}

fn for_any_program() -> String {
    policy(FROM_FILE, "programs = ['*']")
}

/// A script as the owner, in the home.
fn outside(lab: &Lab, script: &str) -> String {
    Finished::of(lab.command("sh").args(["-ec", script]).current_dir(lab.path("home"))).ok()
}

fn inside(lab: &Lab, policy: &str, script: &str) -> Finished {
    lab.run(policy, &["sh", "-ec", script])
}

/// Gives the owner a key that the server takes, and hashed `known_hosts`, as after a first `ssh forge.test`.
async fn forge(lab: &Lab) -> Server {
    // sshd without root lets only its own uid in, and needs a shell for it.
    let (own, served) = (lab.path("home"), lab.path("home/server"));
    let users = format!(
        "root:x:0:0::/:/bin/sh\nme:x:65534:65534::{}:/bin/sh\ndeploy:x:65534:65534::{}:/bin/sh\n",
        own.display(),
        served.display()
    );
    rustix::mount::mount_bind(lab.write("etc/passwd", users), "/etc/passwd").unwrap();
    // Nor can it give a terminal to the group `tty`.
    rustix::mount::mount_bind(lab.write("etc/group", "root:x:0:\nnogroup:x:65534:\n"), "/etc/group").unwrap();
    outside(
        lab,
        "mkdir -p .ssh server; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519; cp .ssh/id_ed25519.pub server/allowed
         ssh-keygen -q -t ed25519 -N '' -f server/host_key
         echo forge.test $(cat server/host_key.pub) >.ssh/known_hosts; ssh-keygen -q -H -f .ssh/known_hosts 2>&1
         git config --global user.name A; git config --global user.email a@a.test; git config --global init.defaultBranch main",
    );
    sshd(lab, 22, "HostKey SERVER/host_key").await
}

/// `SERVER` stands for the server's folder.
async fn sshd(lab: &Lab, port: u16, settings: &str) -> Server {
    fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").unwrap();
    let common = "AuthorizedKeysFile SERVER/allowed\nStrictModes no\nPidFile none\nAcceptEnv *\nLogLevel VERBOSE\n\
                  RekeyLimit 1M\nPermitUserRC no\nSubsystem sftp internal-sftp";
    let text = format!("Port {port}\n{settings}\n{common}\n")
        .replace("SERVER", lab.path("home/server").to_str().unwrap());
    let (file, log) =
        (lab.write(&format!("etc/sshd-{port}"), text), lab.path(&format!("home/sshd-{port}.log")));
    lab.serve(lab.command("/usr/sbin/sshd").arg("-D").arg("-E").arg(log).arg("-f").arg(file), port).await
}

fn server_log(lab: &Lab, port: u16) -> String {
    fs::read_to_string(lab.path(&format!("home/sshd-{port}.log"))).unwrap()
}

/// Each decision, as `allow channel exec` or `deny foreign_credential`.
fn actions(lab: &Lab) -> Vec<String> {
    let brief = |record: serde_json::Value| {
        let decision = record["decision"].as_str()?;
        Some(format!("{decision} {}", record["reason"].as_str().or(record["action"].as_str())?))
    };
    lab.log().into_iter().filter_map(brief).collect()
}

#[track_caller]
fn assert_refused(run: &Finished, status: i32, text: &str) {
    assert!(
        run.code == Some(status) && run.stderr.contains(text),
        "expected {status} and {text:?}: {run:#?}"
    );
}
