//! Sandboxes that others make: containers under runc, Podman and Docker, pods, and a virtual machine.

mod cni;
mod compose;
mod docker;
mod kubernetes;
mod old_kernel;
mod podman;
mod qemu;
mod runc;
mod systemd;

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use cellgate_lab::{Finished, KEY, Lab, Net, Origin, Test, allow};
use rustix::mount::{MountFlags, mount};
use serde_json::Value;

const STATE: &str = "home/.local/state/cellgate";
/// `curl` has the key added, and `stranger`, which is a copy of it, is refused.
const SCENE: &str =
    "curl -sS -H \"Authorization: Bearer $API_KEY\" https://api.test/; stranger -sS https://api.test/";

const SERVING: &str = "cellgate status --json | jq .serving | grep -x true";
const SERVICES: &str = "search.tools.svc.cluster.local collector.monitoring.svc.cluster.local";

pub(crate) fn tests() -> Vec<Test> {
    let modules = [
        cni::tests,
        compose::tests,
        docker::tests,
        kubernetes::tests,
        old_kernel::tests,
        podman::tests,
        qemu::tests,
        runc::tests,
        systemd::tests,
    ];
    modules.into_iter().flat_map(|tests| tests()).collect()
}

/// A program that runs until this is dropped.
struct Daemon(Child);

impl Daemon {
    /// Starts `command`, and waits until `is_ready`. What it prints is in `etc/NAME.log`.
    fn start(lab: &Lab, name: &str, command: &mut Command, is_ready: impl Fn() -> bool) -> Self {
        let path = lab.path(&format!("etc/{name}.log"));
        let log = File::create(&path).unwrap();
        let child = command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn();
        let mut daemon = Self(child.unwrap());
        while !is_ready() {
            assert_eq!(daemon.0.try_wait().unwrap(), None, "{}", fs::read_to_string(&path).unwrap());
            std::thread::sleep(Duration::from_millis(50));
        }
        daemon
    }

    fn gateway(lab: &Lab) -> Self {
        Self::start(lab, "serve", &mut lab.cellgate(&["serve"]), || status(lab)["serving"] == true)
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait().map(drop)).unwrap_or_default();
    }
}

fn sh(lab: &Lab, script: &str) -> Finished {
    Finished::of(lab.command("sh").args(["-ec", script]))
}

fn status(lab: &Lab) -> Value {
    serde_json::from_str(&sh(lab, "cellgate status --json").ok()).unwrap()
}

/// Where the install script unpacked a Debian package.
fn unpacked(name: &str) -> PathBuf {
    Path::new(&std::env::var("CELLGATE_TOOLS").unwrap()).join(name).join("root")
}

/// Makes `work/rootfs`, of BusyBox and this machine's curl, and keeps engines out of the machine's own folders.
fn prepare(lab: &Lab) {
    for folder in ["/run", "/dev/shm", "/var/tmp"] {
        mount("tmpfs", folder, "tmpfs", MountFlags::empty(), None).unwrap();
    }
    symlink("cellgate", lab.path("bin/cellgate-runtime")).unwrap();
    let script = r"mkdir -p rootfs/bin rootfs/tools rootfs/etc/ssl/certs rootfs/tmp
        cp /bin/busybox rootfs/bin
        for applet in $(busybox --list | grep -vx busybox); do ln -s busybox rootfs/bin/$applet; done
        cp -L --parents $(ldd /usr/bin/curl | grep -o '/[^ ]*') rootfs
        # Its name leads through an absolute link, to a path that the host does not have.
        cp /usr/bin/curl rootfs/tools/curl && ln -s /tools/curl rootfs/bin/curl
        cp /usr/bin/curl rootfs/bin/stranger
        touch rootfs/etc/ssl/certs/ca-certificates.crt";
    sh(lab, script).ok();
}

/// Copies the repository's `deploy` to `work/deploy`, since the lab's user may be unable to read the checkout.
fn copy_deploy(lab: &Lab) {
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy");
    Finished::of(Command::new("cp").arg("-r").arg(deploy).arg(lab.path("work"))).ok();
}

fn policy_for_curl(lab: &Lab) -> String {
    lab.policy(&allow("programs = ['curl']\nhosts = ['api.test']\nsecret = 'key'")).display().to_string()
}

/// Each decision in every cell's log, as `allow /tools/curl api.test`.
fn decisions(lab: &Lab) -> Vec<String> {
    let records = sh(lab, &format!("cat {}/logs/*.jsonl", lab.path(STATE).display())).ok();
    let decision = |line| {
        let record: Value = serde_json::from_str(line).unwrap();
        let parts: Option<Vec<&str>> =
            ["decision", "program", "host"].iter().map(|it| record[it].as_str()).collect();
        Some(parts?.join(" "))
    };
    records.lines().filter_map(decision).collect()
}

/// What must come of running [`SCENE`] this many times, the last of which printed `output`.
#[track_caller]
fn assert_scene(lab: &Lab, api: &Origin, output: &str, times: usize) {
    assert!(output.starts_with("ok{") && output.contains("program_not_allowed"), "{output}");
    let keys: Vec<String> = api.seen().iter().map(|seen| seen.header("authorization")).collect();
    assert_eq!(keys, vec![format!("Bearer {KEY}"); times]);
    assert_eq!(decisions(lab), ["allow /tools/curl api.test", "deny /bin/stranger api.test"].repeat(times));
}

#[track_caller]
fn assert_refused(attempt: &Finished, why: &str) {
    assert!(attempt.code != Some(0) && !attempt.stdout.contains("started"), "{attempt:?}");
    assert!(attempt.stderr.contains(why) || attempt.stdout.contains(why), "no {why:?} in {attempt:?}");
}

#[track_caller]
fn assert_nothing_is_left(lab: &Lab) {
    for folder in ["cells", "containers"] {
        let left: Vec<_> = fs::read_dir(lab.path(STATE).join(folder)).into_iter().flatten().collect();
        assert!(left.is_empty(), "{left:?}");
    }
}

/// Namespaces in which the lab's user is root, and an engine can make bridges. The lab's ports 443 and 4318
/// are reachable there, as `api.test` and as two services of a cluster.
struct Host {
    _holder: Daemon,
    pid: u32,
}

impl Host {
    fn new(lab: &Lab) -> Self {
        let hosts = lab.write("etc/inner-hosts", format!("127.0.0.1 localhost api.test {SERVICES}\n"));
        let script = format!(
            "ip link set lo up; mount --bind {hosts:?} /etc/hosts
            for folder in /run /var/lib; do mount -t tmpfs tmpfs $folder; done
            mount --make-rshared /; touch ready; exec sleep 170"
        );
        let mut unshare = lab.command("unshare");
        unshare.args(["--map-root-user", "--net", "--mount", "--uts", "--ipc", "sh", "-ec", &script]);
        let holder = Daemon::start(lab, "host", &mut unshare, || lab.path("work/ready").exists());
        let pid = holder.0.id();
        for port in [443, 4318] {
            let listener = Net::of(pid).within(|| std::net::TcpListener::bind(("127.0.0.1", port)).unwrap());
            listener.set_nonblocking(true).unwrap();
            tokio::spawn(relay_to_lab(tokio::net::TcpListener::from_std(listener).unwrap()));
        }
        Self { _holder: holder, pid }
    }

    fn command(&self, lab: &Lab, script: &str) -> Command {
        let (engines, work) = (unpacked("docker").join("usr"), lab.path("work"));
        let script = format!("cd {work:?}; PATH={0:?}/bin:{0:?}/sbin:$PATH\n{script}", engines);
        let mut nsenter = lab.command("nsenter");
        nsenter.args(["--preserve-credentials", "-U", "-n", "-m", "-u", "-i", "-t", &self.pid.to_string()]);
        nsenter.args(["sh", "-ec", &script]);
        nsenter
    }

    fn sh(&self, lab: &Lab, script: &str) -> Finished {
        Finished::of(&mut self.command(lab, script))
    }

    /// Repeats `script` until it succeeds. The harness's time limit bounds this.
    fn until(&self, lab: &Lab, script: &str) -> String {
        eprintln!("waiting for: {script}");
        self.sh(lab, &format!("until output=$({script}); do sleep 0.3; done; printf %s \"$output\"")).ok()
    }

    /// Starts a program, and waits until the script `probe` succeeds.
    fn start(&self, lab: &Lab, line: &str, probe: &str) -> Daemon {
        let (name, mut command) =
            (line.split(' ').next().unwrap(), self.command(lab, &format!("exec {line}")));
        Daemon::start(lab, name, &mut command, || self.sh(lab, probe).code == Some(0))
    }

    fn gateway(&self, lab: &Lab) -> Daemon {
        self.start(lab, "cellgate serve", SERVING)
    }
}

#[expect(clippy::disallowed_methods, reason = "the test dials its own origin")]
async fn relay_to_lab(listener: tokio::net::TcpListener) {
    while let Ok((mut inner, _)) = listener.accept().await {
        let mut outer = tokio::net::TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut inner, &mut outer).await });
    }
}

/// A `runc` for a [`Host`], which has only one group to give terminals to.
fn write_runc_for_one_id(lab: &Lab) {
    let script = "#!/bin/sh\nfor word; do\n\
        [ \"$last\" != --bundle ] || sed -i 's/\"gid=5\"/\"gid=0\"/' \"$word/config.json\"; last=$word\n\
        done\nexec /usr/sbin/runc \"$@\"\n";
    lab.write("bin/runc", script);
}
