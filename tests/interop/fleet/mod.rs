//! Gateways that share a real PostgreSQL.

mod database;
mod faults;
mod sharing;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use cellgate_lab::{Cell, Finished, Lab, Owner, Test};
use serde_json::Value;

pub(crate) const FLEET_KEY: &str = "the-labs-fleet-key-of-32-characters";
pub(crate) const PASSWORD: &str = "hunter2/of+the@database";
const LOCAL_URL: &str = "postgres://cellgate@127.0.0.1/fleet";

pub(crate) fn tests() -> Vec<Test> {
    [database::tests(), faults::tests(), sharing::tests()].into_iter().flatten().collect()
}

/// It listens on every address, and has a certificate for `db.test`. The user `cellgate` owns the database `fleet`.
pub(crate) struct Postgres {
    start: Command,
    stop: Command,
}

impl Postgres {
    pub(crate) fn new(lab: &Lab) -> Self {
        assert_eq!(lab.owner, Owner::Nobody, "PostgreSQL does not run as root");
        let programs =
            fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap().path().join("bin");
        let (folder, (certificate, key)) = (lab.path("etc/postgres"), lab.certificate(&["db.test"]));
        fs::create_dir(&folder).unwrap();
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
        let script = |text: &str| {
            let mut command = lab.command("sh");
            command.args([
                "-ec",
                &format!("PATH={programs:?}:$PATH; cd {folder:?}; export PGDATA=data; {text}"),
            ]);
            command
        };
        let set_up = format!(
            "initdb -N -U owner; cp {certificate:?} data/server.crt; install -m 600 {key:?} data/server.key
            cp ../lab-ca.pem data; printf '%s\\n' 'ssl = on' \"ssl_ca_file = 'lab-ca.pem'\" >>data/postgresql.conf
            printf '%s\\n' 'host all owner 127.0.0.1/32 trust' 'local all all scram-sha-256' \\
                'hostssl certified all all trust clientcert=verify-ca' 'host all all all scram-sha-256' >data/pg_hba.conf"
        );
        Finished::of(&mut script(&set_up)).ok();
        let start = script("pg_ctl start -l log -o \"-k $PWD -h '*' -F\"");
        let mut postgres = Self { start, stop: script("pg_ctl stop -m immediate") };
        postgres.start();
        let create = [
            format!("create user cellgate password '{PASSWORD}'"),
            "create database fleet owner cellgate".into(),
        ];
        Finished::of(lab.command("psql").args([
            "-h127.0.0.1",
            "-Uowner",
            "postgres",
            "-c",
            &create[0],
            "-c",
            &create[1],
        ]))
        .ok();
        postgres
    }

    fn start(&mut self) {
        tokio::task::block_in_place(|| Finished::of(&mut self.start).ok());
    }

    /// With no warning to its clients.
    fn crash(&mut self) {
        tokio::task::block_in_place(|| Finished::of(&mut self.stop).ok());
    }
}

fn sql(lab: &Lab, text: &str) -> String {
    let words = ["-h127.0.0.1", "-Uowner", "-qAt", "-vON_ERROR_STOP=1", "fleet", "-c", text];
    Finished::of(lab.command("psql").args(words)).ok().trim_end().to_owned()
}

/// Its state is in `home/gateway-N`, and it pairs on port 744N. It is killed when this is dropped.
struct Gateway<'a> {
    lab: &'a Lab,
    number: usize,
    /// Whether it is in the namespace `gateway-N`, at 10.9.N.2.
    is_apart: bool,
    process: Option<Child>,
}

impl<'a> Gateway<'a> {
    fn stopped(lab: &'a Lab, number: usize) -> Self {
        Self { lab, number, is_apart: false, process: None }
    }

    /// One of the fleet, on the lab's loopback.
    async fn start(lab: &'a Lab, number: usize, flags: &str) -> Self {
        let mut gateway = Self::stopped(lab, number);
        gateway.serve(&format!("--database {LOCAL_URL} {flags}")).await;
        gateway
    }

    fn command(&self, line: &str) -> Command {
        let enter = if self.is_apart {
            format!("nsenter --net=/run/netns/gateway-{}", self.number)
        } else {
            String::new()
        };
        let mut command = self.lab.command("sh");
        command.args(["-ec", &format!("exec {enter} {line}")]);
        command.env("CELLGATE_HOME", self.lab.path(&format!("home/gateway-{}", self.number)));
        command.env("CELLGATE_FLEET_KEY", FLEET_KEY).env("PGPASSWORD", PASSWORD);
        command
    }

    async fn serve(&mut self, flags: &str) {
        let mut serve = self.command(&format!("cellgate serve --pairing 0.0.0.0:744{} {flags}", self.number));
        let said = File::create(self.lab.path(&format!("etc/gateway-{}.log", self.number))).unwrap();
        self.process = Some(serve.stdin(Stdio::null()).stderr(said).spawn().unwrap());
        while !self.said().contains("cellgate: serving") {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "{}", self.said());
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
    }

    fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().and_then(|()| process.wait()).unwrap();
        }
    }

    fn terminate(&mut self) {
        let mut process = self.process.take().unwrap();
        rustix::process::kill_process(
            rustix::process::Pid::from_child(&process),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        assert!(process.wait().unwrap().success(), "{}", self.said());
    }

    fn said(&self) -> String {
        fs::read_to_string(self.lab.path(&format!("etc/gateway-{}.log", self.number))).unwrap_or_default()
    }

    async fn order(&self, line: &str) -> Finished {
        finish(self.command(&format!("cellgate {line}"))).await
    }

    async fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.order(&format!("{line} --json")).await.ok()).unwrap()
    }

    /// The body of the API's answer to a line such as `GET /v1/cells`.
    async fn call(&self, line: &str, body: &str) -> String {
        let (method, path) = line.split_once(' ').unwrap();
        let socket = "--unix-socket $CELLGATE_HOME/control/serve.sock";
        finish(self.command(&format!("curl -sS {socket} -X {method} -d '{body}' 'http://gateway{path}'")))
            .await
            .ok()
    }

    async fn get(&self, path: &str) -> Value {
        serde_json::from_str(&self.call(&format!("GET {path}"), "").await).unwrap()
    }

    /// The fleet's records so far, as they are in their logs. It asserts that their numbers have no gap.
    async fn records(&self) -> Vec<String> {
        let stream = self.call("GET /v1/events?after=0&follow=false", "").await;
        let record = |(event, number): (&str, u64)| {
            event.strip_prefix(&format!("id: {number}\ndata: ")).unwrap().to_owned()
        };
        stream.split_terminator("\n\n").zip(1..).map(record).collect()
    }

    /// Every line of its own logs.
    fn logged(&self) -> Vec<String> {
        let logs =
            fs::read_dir(self.lab.path(&format!("home/gateway-{}/logs", self.number))).into_iter().flatten();
        let texts: Vec<_> = logs.filter_map(|log| fs::read_to_string(log.unwrap().path()).ok()).collect();
        texts.iter().flat_map(|text| text.lines()).map(str::to_owned).collect()
    }

    fn url(&self) -> String {
        let said = self.said();
        let pin = said.split_once("pair with cellgate://").unwrap().1.split(['/', '\n']).nth(1).unwrap();
        let host = if self.is_apart { format!("10.9.{}.2", self.number) } else { "127.0.0.1".to_owned() };
        format!("cellgate://{host}:744{}/{pin}", self.number)
    }

    /// Its name in the fleet.
    fn name(&self) -> String {
        self.said().split_once("this is gateway ").unwrap().1.split(' ').next().unwrap().to_owned()
    }

    async fn invite(&self, policy: &str, flags: &str) -> String {
        self.order(&format!("invite --policy {} {flags}", write_policy(self.lab, "invited", policy)))
            .await
            .ok()
            .trim()
            .to_owned()
    }

    /// Attaches a cell on a port. Gives the curl that goes through it.
    async fn attach(&self, name: &str, policy: &str, flags: &str) -> String {
        let policy = write_policy(self.lab, name, policy);
        let attached =
            self.json(&format!("attach {name} --policy {policy} --listen 127.0.0.1:0 {flags}")).await;
        let ca = self.lab.write(&format!("etc/{name}.pem"), attached["ca_pem"].as_str().unwrap());
        format!("curl -s --cacert {ca:?} -x {}", attached["env"]["HTTPS_PROXY"].as_str().unwrap())
    }
}

impl Drop for Gateway<'_> {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("gateway {} said:\n{}", self.number, self.said());
        }
    }
}

fn write_policy(lab: &Lab, name: &str, policy: &str) -> String {
    fs::rename(lab.policy(policy), lab.path(&format!("etc/{name}.toml"))).unwrap();
    format!("../etc/{name}.toml")
}

/// `cellgate run` on the machine that keeps its state in `home/NAME`, up to and including `--`.
fn run_command(lab: &Lab, name: &str, gateways: &[&Gateway<'_>], invitation: &str) -> Command {
    let mut run = lab.cellgate(&["run", "--name", name]);
    run.args(gateways.iter().map(|gateway| format!("--gateway={}", gateway.url()))).arg("--");
    run.env("CELLGATE_HOME", lab.path(&format!("home/{name}")))
        .env("CELLGATE_INVITE", invitation)
        .env_remove("LAB_KEY");
    run
}

fn start_cell(lab: &Lab, name: &str, gateways: &[&Gateway<'_>], invitation: &str) -> Cell {
    tokio::task::block_in_place(|| Cell::start(run_command(lab, name, gateways, invitation)))
}

/// A connection that the machine cannot carry is reset.
async fn is_open(cell: &Cell) -> bool {
    cell.tls("api.test:443", "api.test", &[]).await.is_ok()
}

async fn finish(mut command: Command) -> Finished {
    tokio::task::spawn_blocking(move || Finished::of(&mut command)).await.unwrap()
}

/// What a script prints, whatever its status.
async fn sh(lab: &Lab, script: &str) -> String {
    let mut command = lab.command("sh");
    command.args(["-c", script]);
    finish(command).await.stdout
}

/// The harness's time limit bounds this.
async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);
    eprintln!("{:.0?}: waiting until {what}", BEGAN.elapsed());
    while !is_so().await {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

#[track_caller]
fn assert_refused(finished: &Finished, cause: &str) {
    assert!(finished.code != Some(0) && finished.stderr.contains(cause), "{cause}: {finished:#?}");
}
