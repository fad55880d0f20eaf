//! What a test is handed: a folder, an owner, origins, and ways to start cellgate.

use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs};

use aws_lc_rs::digest::{SHA256, digest};
use http::{Request, Response};
use hyper::body::Incoming;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::pki::Pki;
use crate::seal::{self, NOBODY};
use crate::{Body, Cell, Http, Origin, dns, origin};

/// The owner's API key. Every command that the lab starts has it in `LAB_KEY`.
pub const KEY: &str = "sk-lab-7f3a9c1e5b8d2046/real+key";

/// An `[[allow]]` rule with these lines, for `client` unless they name programs, that may reach the lab's loopback.
pub fn allow(lines: &str) -> String {
    let programs = if lines.contains("programs =") { "" } else { "programs = ['client']\n" };
    format!("\n[[allow]]\n{programs}addresses = ['127.0.0.0/8', '::1/128']\n{lines}\n")
}

/// Who starts cellgate.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Owner {
    /// Uid 65534, with no privilege. The default.
    Nobody,
    /// The machine's root if the tests were started by it, and otherwise a user namespace's.
    Root,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl From<Output> for Finished {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Finished {
    /// Runs a command to its end, with no input.
    pub fn of(command: &mut Command) -> Self {
        command
            .stdin(Stdio::null())
            .output()
            .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"))
            .into()
    }

    /// Its standard output, having asserted that it succeeded.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, Some(0), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self.stdout
    }
}

/// Another program's server, which is killed when this is dropped.
pub struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait().map(drop)).unwrap_or_default();
    }
}

/// One test's world. Its folder has `bin` (first on `PATH`), `home`, `work` (the working directory) and `etc`.
pub struct Lab {
    folder: PathBuf,
    /// Who starts the next command.
    pub owner: Owner,
    pki: Arc<Pki>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Lab {
    pub(crate) async fn open(folder: &Path) -> Self {
        let lab = Self {
            folder: folder.to_owned(),
            owner: Owner::Nobody,
            pki: Pki::new(),
            asked: dns::start().await,
        };
        lab.write("etc/lab-ca.pem", lab.pki.root());
        lab
    }

    /// Whether [`Owner::Root`] is the machine's. If not, the test's report says that `check` was left out.
    pub fn has_real_root_for(&self, check: &str) -> bool {
        let has_root = seal::has_every_uid();
        if !has_root {
            println!("{}{check}", crate::harness::LEFT_OUT);
        }
        has_root
    }

    /// A path in the lab's folder.
    pub fn path(&self, relative: &str) -> PathBuf {
        self.folder.join(relative)
    }

    /// Writes a file in the lab's folder, executable if it begins with `#!`, and the folders above it.
    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, &content).unwrap();
        if content.as_ref().starts_with(b"#!") {
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        path
    }

    /// Copies `client` to a path in the lab's folder, where it is another program.
    pub fn copy_client(&self, relative: &str) -> String {
        fs::copy(self.path("bin/client"), self.path(relative)).unwrap();
        self.path(relative).to_str().unwrap().to_owned()
    }

    /// Writes `work/policy.toml`: the version, the lab's CA, the bearer secret `key` (whose placeholder is in
    /// `API_KEY`) if the text uses it, then the text.
    pub fn policy(&self, text: &str) -> PathBuf {
        let roots = format!("[upstream]\nca_files = [{:?}]\n", self.path("etc/lab-ca.pem"));
        let text = if text.contains("[upstream]\n") {
            text.replace("[upstream]\n", &roots)
        } else {
            format!("{text}\n{roots}")
        };
        let uses_key = text.contains("secret = 'key'") && !text.contains("[secret.key]");
        let key = if uses_key {
            "[secret.key]\nfrom = 'env:LAB_KEY'\ninject = 'bearer'\nenv = 'API_KEY'\n"
        } else {
            ""
        };
        self.write("work/policy.toml", format!("version = 1\n{text}\n{key}"))
    }

    /// Any program, as the owner, in `work`, with a clean environment. Gives the owner `home` and `work` first.
    pub fn command(&self, program: &str) -> Command {
        let mut command = match self.owner {
            Owner::Root => Command::new(program),
            Owner::Nobody => Command::new(self.path("bin/client")),
        };
        if self.owner == Owner::Nobody {
            command.args([seal::AS_NOBODY, program]);
        }
        if seal::has_every_uid() {
            let id = if self.owner == Owner::Root { 0 } else { NOBODY };
            ["home", "work"].iter().for_each(|name| hand_over(&self.path(name), id));
        }
        let tools = env::var("CELLGATE_LAB_PATH").map(|tools| tools + ":").unwrap_or_default();
        let path =
            format!("{}:{tools}/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin", self.path("bin").display());
        command.env_clear().env("PATH", path).env("HOME", self.path("home")).env("LAB_KEY", KEY);
        command
            .envs(env::var_os("CELLGATE_TRACE").map(|level| ("CELLGATE_TRACE", level)))
            .current_dir(self.path("work"));
        command
    }

    /// The built binary, as the owner.
    pub fn cellgate(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(self.path("bin/cellgate").to_str().unwrap());
        command.args(arguments);
        command
    }

    /// `cellgate run` under this [`Lab::policy`], logging to `home/cell.jsonl`, up to and including `--`.
    pub fn run_command(&self, policy: &str) -> Command {
        self.policy(policy);
        let log = self.path("home/cell.jsonl");
        self.cellgate(&[
            "run",
            "--policy",
            "policy.toml",
            "--name",
            "lab",
            "--log",
            log.to_str().unwrap(),
            "--",
        ])
    }

    /// Runs a command in a cell, to its end.
    pub fn run(&self, policy: &str, command: &[&str]) -> Finished {
        Finished::of(self.run_command(policy).args(command))
    }

    /// Starts a cell for the test to act in.
    pub fn start(&self, policy: &str) -> Cell {
        Cell::start(self.run_command(policy))
    }

    /// The records of every run so far, having asserted their numbers and their chain.
    pub fn log(&self) -> Vec<Value> {
        let mut previous = "0".repeat(64);
        let text = fs::read_to_string(self.path("home/cell.jsonl")).unwrap();
        let records = text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')).zip(1..).map(
            |(line, seq)| {
                let record: Value = serde_json::from_str(line).unwrap();
                assert_eq!(
                    (record["seq"].as_u64(), record["prev"].as_str()),
                    (Some(seq), Some(previous.as_str())),
                    "{line}"
                );
                previous = hex::encode(digest(&SHA256, line.as_bytes()));
                record
            },
        );
        records.collect()
    }

    /// Each decision in the log, as `allow api.test:443` or `deny api.test:443 host_not_allowed`.
    pub fn decisions(&self) -> Vec<String> {
        let decisions = self.log().into_iter().filter_map(|record| {
            let (decision, host) = (record["decision"].as_str()?, record["host"].as_str()?);
            let reason = record["reason"].as_str().unwrap_or_default();
            Some(format!("{decision} {host}:{} {reason}", record["port"]).trim_end().to_owned())
        });
        decisions.collect()
    }

    /// Every name that the lab's DNS server has been asked for.
    pub fn names_asked(&self) -> Vec<String> {
        self.asked.lock().clone()
    }

    /// A listener on both loopback families, for an origin that the test scripts byte by byte.
    pub async fn listen(&self, port: u16) -> TcpListener {
        TcpListener::bind(("::", port)).await.unwrap()
    }

    /// TLS for such an origin. It has a good certificate for any name but `impostor.test` and `self-signed.test`.
    pub fn tls(&self, alpn: &[&str]) -> TlsAcceptor {
        self.pki.acceptor(alpn)
    }

    /// Writes `etc/origin.pem` and `etc/origin.key` for another program's server, and gives their paths.
    pub fn certificate(&self, names: &[&str]) -> (PathBuf, PathBuf) {
        let (certificate, key) = self.pki.issue(names);
        (self.write("etc/origin.pem", certificate.pem()), self.write("etc/origin.key", key.serialize_pem()))
    }

    /// An HTTPS origin that answers `ok`, or echoes the request's body.
    pub async fn https(&self, port: u16) -> Origin {
        self.https_with(port, &[Http::V2, Http::V1], origin::echo).await
    }

    /// The same without TLS.
    pub async fn http(&self, port: u16) -> Origin {
        self.http_with(port, origin::echo).await
    }

    /// An HTTPS origin that speaks these versions, and answers by `handler`.
    pub async fn https_with<H, F>(&self, port: u16, versions: &[Http], handler: H) -> Origin
    where
        H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let alpn: Vec<&str> = versions.iter().map(|version| version.alpn()).collect();
        Origin::start(self.listen(port).await, Some(self.tls(&alpn)), handler)
    }

    /// An origin without TLS that speaks either version, and answers by `handler`.
    pub async fn http_with<H, F>(&self, port: u16, handler: H) -> Origin
    where
        H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        Origin::start(self.listen(port).await, None, handler)
    }

    /// Starts another program's server, and waits until it listens on this loopback port.
    pub async fn serve(&self, command: &mut Command, port: u16) -> Server {
        let child = command
            .stdin(Stdio::null())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let mut server = Server(child);
        while TcpStream::connect(("127.0.0.1", port)).await.is_err() {
            assert_eq!(server.0.try_wait().unwrap(), None, "{command:?} ended before it listened");
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        server
    }
}

/// Skips what it cannot reach or change: a test may have mounted or be removing something there.
fn hand_over(path: &Path, id: u32) {
    // Even a change to the same owner would taint a running container's programs.
    if path.symlink_metadata().is_ok_and(|file| (file.uid(), file.gid()) != (id, id)) {
        lchown(path, Some(id), Some(id)).unwrap_or_default();
    }
    if !path.is_symlink() {
        fs::read_dir(path).into_iter().flatten().flatten().for_each(|entry| hand_over(&entry.path(), id));
    }
}
