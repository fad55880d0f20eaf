//! `serve --api`: the routes on a TCP port, for whoever has a token.

use std::error::Error;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cellgate_gateway::{BoundFrontend, Frontend, Pass, Service, inherit_or, port};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::{out_of_patience, serve};
use crate::access::{Arrival, Way};

/// Further clients wait their turn.
const MAX_CONNECTIONS: usize = 1024;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);
/// How long a client that was answered early may go on sending, so that no reset overtakes the answer.
const LINGER: Duration = Duration::from_secs(2);

type BoxError = Box<dyn Error + Send + Sync>;

/// Where a gateway offers its API.
pub struct ApiPort {
    /// Port 0 picks a free one.
    pub address: SocketAddr,
    /// The PEM files of a certificate chain and its key. Any address but loopback needs them.
    pub tls: Option<(PathBuf, PathBuf)>,
}

impl Frontend for ApiPort {
    fn bind(&self, service: &Arc<Service>) -> Result<BoundFrontend, BoxError> {
        if self.tls.is_none() && !self.address.ip().to_canonical().is_loopback() {
            let advice = "Give --api-cert and --api-key, or name a loopback address";
            return Err(format!(
                "--api {} needs TLS, since calls carry tokens and secrets. {advice}",
                self.address
            )
            .into());
        }
        let tls = self.tls.as_ref().map(|(chain, key)| acceptor(chain, key)).transpose()?;
        let (listener, address) = port::listen(self.address)?;
        let reservation = inherit_or(&format!("reservation {address}"), || cellgate_proxy::reserve(address))
            .map_err(|cause| format!("cannot close {address} to cells: {cause}. Name another port"))?;
        let notice = format!("the API is at {}://{address}", if tls.is_some() { "https" } else { "http" });
        Ok(BoundFrontend { notice, serve: Box::pin(accept(listener, reservation, tls, Arc::clone(service))) })
    }
}

async fn accept(
    listener: TcpListener,
    _reservation: OwnedFd,
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&room).acquire_owned().await {
        let (Ok((stream, _)), pass) = service.gate().admit(|cx| listener.poll_accept(cx)).await else {
            tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            continue;
        };
        let connection = connection(stream, tls.clone(), Arc::clone(&service), pass);
        service.gate().spawn(async move {
            connection.await.unwrap_or_else(|error| tracing::debug!(%error, "a client of the API left"));
            drop(place);
        });
    }
}

async fn connection(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    service: Arc<Service>,
    pass: Pass,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let stream = stream.into_std()?;
    let (mut rest, stream) = (TcpStream::from_std(stream.try_clone()?)?, TcpStream::from_std(stream)?);
    let arrival = Arrival { service: Arc::clone(&service), way: Way::Port { has_tls: tls.is_some() } };
    match tls {
        None => serve(stream, arrival, pass).await,
        Some(tls) => tokio::select! {
            secured = tls.accept(stream) => serve(secured?, arrival, pass).await,
            () = out_of_patience(service.gate()) => return Ok(()),
        },
    }
    rest.shutdown().await?;
    tokio::time::timeout(LINGER, tokio::io::copy(&mut rest, &mut tokio::io::sink())).await?.map(drop)
}

fn acceptor(chain: &Path, key: &Path) -> Result<TlsAcceptor, BoxError> {
    let read = |path: &Path| {
        let text = std::fs::read(path).map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
        Ok::<_, BoxError>(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text).to_vec())
    };
    let lacks = |path: &Path, what| format!("{} holds no {what} in PEM", path.display());
    let certificates = CertificateDer::pem_slice_iter(&read(chain)?).collect::<Result<Vec<_>, _>>();
    let certificates =
        certificates.ok().filter(|all| !all.is_empty()).ok_or_else(|| lacks(chain, "certificate"))?;
    let secret =
        PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|_| lacks(key, "unencrypted private key"))?;
    let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(certificates, secret)
        .map_err(|cause| format!("{} is not the key of {}: {cause}", key.display(), chain.display()))?;
    Ok(Arc::new(config).into())
}
