//! A running cell, driven from outside through its agent.

use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, OnceLock};

use http::Request;
use rustix::net::{SocketAddrUnix, connect};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::agent::{self, Order, Reply};
use crate::{Answer, Body, Connection, Finished, Http, request};

/// `cellgate run`, with the lab's `client` program as its command.
pub struct Cell {
    run: Child,
    orders: OwnedFd,
    roots: OnceLock<Arc<RootCertStore>>,
}

impl Cell {
    /// Starts a `cellgate run ... --` command, to which the agent is added, and waits until the agent answers.
    pub fn start(mut run: Command) -> Self {
        let path = run.get_current_dir().unwrap().join("agent.socket");
        run.args(["client", agent::SERVE])
            .arg(&path)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut cell =
            Self { run: run.spawn().unwrap(), orders: agent::unix_socket(), roots: OnceLock::new() };
        while connect(&cell.orders, &SocketAddrUnix::new(&path).unwrap()).is_err() {
            if cell.run.try_wait().unwrap().is_some() {
                panic!("the cell did not start: {:#?}", cell.finish());
            }
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        assert!(cell.variable("PATH").is_some());
        cell
    }

    /// The process id of `cellgate run`.
    pub fn pid(&self) -> u32 {
        self.run.id()
    }

    /// Lets the agent exit, and waits for `run`.
    pub fn finish(self) -> Finished {
        drop(self.orders);
        self.run.wait_with_output().unwrap().into()
    }

    /// Ends `cellgate run` with SIGKILL.
    pub fn kill(mut self) -> Finished {
        self.run.kill().unwrap();
        self.run.wait_with_output().unwrap().into()
    }

    /// Has another file, which must be a copy of `client`, act as the agent during `scene`.
    pub async fn as_program<T>(&self, program: &str, scene: impl Future<Output = T>) -> T {
        agent::send(self.orders.as_fd(), &Order::Become(program.into()), None);
        let result = scene.await;
        assert_eq!(self.order(&Order::Leave).unwrap().0, "exit status: 0");
        result
    }

    /// What a shell script in the cell prints, standard error last.
    pub fn sh(&self, script: &str) -> String {
        self.order(&Order::Shell(script.into())).unwrap().0
    }

    /// A variable of the cell's environment.
    pub fn variable(&self, name: &str) -> Option<String> {
        self.order(&Order::Variable(name.into())).ok().map(|(value, _)| value)
    }

    /// A file, as the cell sees it.
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut content = Vec::new();
        File::from(self.handle(&Order::Open(path.into()))?).read_to_end(&mut content)?;
        Ok(content)
    }

    /// The first address that the cell's resolver gives.
    pub fn resolve(&self, name: &str) -> io::Result<IpAddr> {
        Ok(self.order(&Order::Resolve(name.into()))?.0.parse().unwrap())
    }

    /// A UDP socket that the agent connected to `HOST:PORT`.
    pub fn udp(&self, address: &str) -> UdpSocket {
        self.handle(&Order::Datagram(address.into())).unwrap().into()
    }

    /// A TCP connection that the agent made to `HOST:PORT`.
    pub fn tcp(&self, address: &str) -> io::Result<TcpStream> {
        let stream = std::net::TcpStream::from(self.handle(&Order::Connect(address.into()))?);
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        TcpStream::from_std(stream)
    }

    /// A TLS client that trusts what the cell's programs are told to trust.
    pub fn tls_client(&self, alpn: &[&str]) -> ClientConfig {
        let roots = self.roots.get_or_init(|| {
            let pem = self.read(&self.variable("NODE_EXTRA_CA_CERTS").unwrap()).unwrap();
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).map(Result::unwrap));
            Arc::new(roots)
        });
        let mut config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(Arc::clone(roots))
            .with_no_client_auth();
        config.alpn_protocols = alpn.iter().map(|protocol| protocol.as_bytes().to_vec()).collect();
        config
    }

    /// TLS to `HOST:PORT`, asking for `server_name`.
    pub async fn tls(
        &self,
        address: &str,
        server_name: &str,
        alpn: &[&str],
    ) -> io::Result<TlsStream<TcpStream>> {
        let connector = TlsConnector::from(Arc::new(self.tls_client(alpn)));
        connector.connect(server_name.to_owned().try_into().unwrap(), self.tcp(address)?).await
    }

    /// An HTTP connection to a URL's origin.
    pub async fn connect(&self, url: &str, http: Http) -> Connection {
        let url: http::Uri = url.parse().unwrap();
        let (host, is_tls) = (url.host().unwrap(), url.scheme_str() == Some("https"));
        let address = format!("{host}:{}", url.port_u16().unwrap_or(if is_tls { 443 } else { 80 }));
        if is_tls {
            Connection::over(
                self.tls(&address, host.trim_matches(['[', ']']), &[http.alpn()]).await.unwrap(),
                http,
            )
            .await
        } else {
            Connection::over(self.tcp(&address).unwrap(), http).await
        }
    }

    /// One HTTP/1.1 request on a new connection.
    pub async fn send(&self, request: Request<Body>) -> Answer {
        self.connect(&request.uri().to_string(), Http::V1).await.send(request).await
    }

    /// The same, for a line such as `GET https://api.test/` with no headers or body.
    pub async fn fetch(&self, line: &str) -> Answer {
        self.send(request(line, &[], "")).await
    }

    fn handle(&self, order: &Order) -> io::Result<OwnedFd> {
        Ok(self.order(order)?.1.unwrap())
    }

    fn order(&self, order: &Order) -> io::Result<(String, Option<OwnedFd>)> {
        agent::send(self.orders.as_fd(), order, None);
        match agent::receive::<Reply>(self.orders.as_fd()).expect("the agent has gone") {
            (Ok(text), handle) => Ok((text, handle)),
            (Err((code, message)), _) => {
                Err(code.map_or(io::Error::other(message), io::Error::from_raw_os_error))
            }
        }
    }
}
