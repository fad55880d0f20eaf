//! Helpers for tests of `serve`, and of the orders that an owner gives to running cells.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use cellgate_lab::{Answer, Connection, Finished, Http, Lab, allow, request};
use rustix::process::{Pid, Signal, kill_process};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::wire::read_head;

pub(crate) const STATE: &str = "home/.local/state/cellgate";

/// As `cellgate_lab::tests!`, and each test is run a second time with root as the owner.
macro_rules! tests_for_both_owners {
    ($($test:ident),+ $(,)?) => {
        pub(crate) fn tests() -> Vec<cellgate_lab::Test> {
            let module = module_path!().split_once("::").map_or("", |(_suite, module)| module);
            vec![$(
                cellgate_lab::Test { name: format!("{module}::{}", stringify!($test)), body: |lab| Box::pin($test(lab)) },
                cellgate_lab::Test {
                    name: format!("{module}::{}::as_root", stringify!($test)),
                    body: |mut lab| {
                        lab.owner = cellgate_lab::Owner::Root;
                        Box::pin($test(lab))
                    },
                }
            ),+]
        }
    };
}
pub(crate) use tests_for_both_owners;

/// An `[[allow]]` rule for a cell whose programs cannot be known.
pub(crate) fn allow_any(lines: &str) -> String {
    allow(&format!("programs = ['*']\n{lines}"))
}

/// Runs a command to its end, without holding up the test's own servers and clients.
pub(crate) async fn finish(mut command: Command) -> Finished {
    tokio::task::spawn_blocking(move || Finished::of(&mut command)).await.unwrap()
}

/// `cellgate` with these words.
pub(crate) async fn order(lab: &Lab, line: &str) -> Finished {
    finish(lab.cellgate(&line.split_whitespace().collect::<Vec<_>>())).await
}

/// A shell script, as the owner.
pub(crate) async fn shell(lab: &Lab, script: &str) -> Finished {
    let mut command = lab.command("sh");
    command.args(["-ec", script]);
    finish(command).await
}

pub(crate) async fn json(lab: &Lab, line: &str) -> Value {
    serde_json::from_str(&order(lab, line).await.ok()).unwrap()
}

/// Asks until the answer passes `check`. The harness's time limit bounds this.
pub(crate) async fn until(lab: &Lab, line: &str, check: impl Fn(&Value) -> bool) -> Value {
    loop {
        let answer = json(lab, line).await;
        if check(&answer) {
            return answer;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// The records of a log in the state directory.
pub(crate) fn records(lab: &Lab, cell: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(lab.path(&format!("{STATE}/logs/{cell}.jsonl"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// `cellgate serve`, which is killed when this is dropped.
pub(crate) struct Gateway {
    process: Child,
    /// What it said before it began to serve.
    pub(crate) notices: String,
    _stderr: Lines<BufReader<ChildStderr>>,
}

impl Gateway {
    pub(crate) fn start(lab: &Lab, arguments: &[&str]) -> Self {
        Self::of(lab.cellgate(&[&["serve"], arguments].concat()))
    }

    pub(crate) fn of(mut serve: Command) -> Self {
        let mut process = serve.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut stderr, mut notices) =
            (BufReader::new(process.stderr.take().unwrap()).lines(), String::new());
        loop {
            match stderr.next().unwrap_or_else(|| panic!("serve ended: {notices}")).unwrap() {
                line if line == "cellgate: serving" => return Self { process, notices, _stderr: stderr },
                line => notices += &format!("{line}\n"),
            }
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn terminate(&self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
    }

    pub(crate) async fn exit_code(mut self) -> Option<i32> {
        loop {
            if let Some(status) = self.process.try_wait().unwrap() {
                return status.code();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait().map(drop)).unwrap_or_default();
    }
}

/// A cell that was attached with `--listen`, as its sandbox knows it.
pub(crate) struct Port {
    pub(crate) address: String,
    pub(crate) ca: String,
}

impl Port {
    /// Writes the policy to `work/NAME.toml`, and attaches it on a free loopback port.
    pub(crate) async fn attach(lab: &Lab, name: &str, policy: &str, flags: &str) -> Self {
        std::fs::rename(lab.policy(policy), lab.path(&format!("work/{name}.toml"))).unwrap();
        let said = order(lab, &format!("attach {name} --policy {name}.toml --listen 127.0.0.1:0 {flags}"))
            .await
            .ok();
        let address = said.split_once("(listen ").unwrap().1.split_once(')').unwrap().0.to_owned();
        Self { address, ca: order(lab, &format!("ca {name}")).await.ok() }
    }

    #[expect(clippy::disallowed_methods, reason = "the test is the proxy's client")]
    pub(crate) async fn dial(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(&self.address).await
    }

    pub(crate) async fn tunnel(&self, target: &str) -> TcpStream {
        let mut stream = self.dial().await.unwrap();
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
        assert!(read_head(&mut stream).await.starts_with("HTTP/1.1 200"));
        stream
    }

    /// TLS that trusts this cell's authority alone.
    pub(crate) async fn secure(
        &self,
        stream: TcpStream,
        host: &str,
    ) -> std::io::Result<TlsStream<TcpStream>> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.ca.as_bytes()).unwrap()).unwrap();
        let config =
            rustls::ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(roots)
                .with_no_client_auth();
        TlsConnector::from(Arc::new(config)).connect(host.to_owned().try_into().unwrap(), stream).await
    }

    pub(crate) async fn connect(&self, host: &str) -> Connection {
        let stream = self.tunnel(&format!("{host}:443")).await;
        Connection::over(self.secure(stream, host).await.unwrap(), Http::V1).await
    }

    pub(crate) async fn get(&self, host: &str) -> Answer {
        self.connect(host).await.fetch(&format!("GET https://{host}/")).await
    }
}

/// Where the tests have `serve` offer its API.
pub(crate) const API: &str = "127.0.0.1:7070";
/// A tenant's policy that sends the supplied secret `key` to `api.test`.
pub(crate) const TENANT: &str = "version = 1\n[secret.key]\nfrom = 'supplied'\ninject = 'bearer'\nenv = 'API_KEY'\n\
    [[allow]]\nprograms = ['*']\nhosts = ['api.test']\naddresses = ['127.0.0.0/8']\nsecret = 'key'\n";

/// The holder of a token.
#[derive(Clone)]
pub(crate) struct Api(pub(crate) String);

impl Api {
    /// A gateway whose ceiling opens `api.test` and has `more` besides, and its admin.
    pub(crate) async fn start(lab: &Lab, more: &str) -> (Gateway, Self) {
        let ceiling = lab.policy(&(allow_any("hosts = ['api.test']") + more));
        std::fs::rename(ceiling, lab.path("work/ceiling.toml")).unwrap();
        (Self::gateway(lab), Self::token(lab, "platform", "admin").await)
    }

    pub(crate) fn gateway(lab: &Lab) -> Gateway {
        Gateway::start(lab, &["--api", API, "--ceiling", "ceiling.toml"])
    }

    pub(crate) async fn token(lab: &Lab, name: &str, role: &str) -> Self {
        Self(order(lab, &format!("token create {name} --role {role}")).await.ok().trim_end().to_owned())
    }

    /// `line` is as in `GET /v1/cells`. A null body is none.
    pub(crate) async fn begin(&self, line: &str, body: Value) -> http::Response<hyper::body::Incoming> {
        let stream = Port { address: API.into(), ca: String::new() }.dial().await.unwrap();
        let (line, login) = (line.replace(" /", " http://gateway/"), format!("Bearer {}", self.0));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let mut connection = Connection::over(stream, Http::V1).await;
        connection.begin(request(&line, &[("authorization", &login)], body)).await.unwrap()
    }

    pub(crate) async fn call(&self, line: &str, body: Value) -> Answer {
        Answer::read(self.begin(line, body).await).await.unwrap()
    }

    /// `200`, or a failure as in `404 not_found`.
    pub(crate) async fn verdict(&self, line: &str, body: Value) -> String {
        let answer = self.call(line, body).await;
        format!("{} {}", answer.status, answer.json()["code"].as_str().unwrap_or_default()).trim_end().into()
    }

    pub(crate) async fn ok(&self, line: &str, body: Value) -> Value {
        let answer = self.call(line, body).await;
        assert_eq!(answer.status, 200, "{line}: {}", answer.text());
        answer.json()
    }

    /// Makes a cell on a free port. It is a [`TENANT`] with the key `key-of-NAME`, unless `fields` say otherwise.
    pub(crate) async fn put(&self, name: &str, fields: Value) -> Port {
        let made = self.ok(&format!("PUT /v1/cells/{name}"), cell_with(name, fields)).await;
        let address = made["env"]["HTTPS_PROXY"].as_str().unwrap().trim_start_matches("http://").to_owned();
        Port { address, ca: made["ca_pem"].as_str().unwrap().to_owned() }
    }

    /// Each event after a cursor, up to the present.
    pub(crate) async fn events(&self, after: u64) -> Vec<(u64, Value)> {
        let stream = self.call(&format!("GET /v1/events?after={after}&follow=false"), Value::Null).await;
        let event = |text: &str| {
            let (id, record) = text.strip_prefix("id: ").unwrap().split_once("\ndata: ").unwrap();
            (id.parse().unwrap(), serde_json::from_str(record).unwrap())
        };
        stream.text().split_terminator("\n\n").map(event).collect()
    }
}

pub(crate) fn cell_with(name: &str, fields: Value) -> Value {
    let secrets = serde_json::json!({"key": format!("key-of-{name}")});
    let mut cell = serde_json::json!({"policy": TENANT, "secrets": secrets, "listen": "127.0.0.1:0"});
    cell.as_object_mut().unwrap().extend(fields.as_object().cloned().unwrap_or_default());
    cell
}

/// The keys that an origin has been sent, in order.
pub(crate) fn keys(origin: &cellgate_lab::Origin) -> Vec<String> {
    origin.seen().iter().map(|seen| seen.header("authorization").replace("Bearer ", "")).collect()
}
