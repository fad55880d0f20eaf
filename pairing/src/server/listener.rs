//! Accepts machines' connections, and bounds what those that are not approved can take.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::PeerKey;
use cellgate_gateway::port::{self, network_of};
use cellgate_gateway::{BoundFrontend, Frontend, Service};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::link::Link;
use super::receipts::Receipts;
use crate::protocol::{BoxError, PairingUrl};

/// Connections that have not shown an approved key: how many, from all and from one network, and for how long.
const MAX_STRANGERS: usize = 1024;
const MAX_FROM_ONE: usize = 128;
const STRANGERS_TIME: Duration = Duration::from_secs(10);

/// Where a gateway accepts paired machines.
pub struct PairingPort(pub SocketAddr);

impl Frontend for PairingPort {
    fn bind(&self, service: &Arc<Service>) -> Result<BoundFrontend, BoxError> {
        let key = service.store().gateway_key()?;
        let (listener, address) = port::listen(self.0)?;
        let url: PairingUrl =
            format!("cellgate://{}/{}", port::as_dialled(address), key.fingerprint()).parse()?;
        service.set_pairing_url(url.to_string());
        let serve = Box::pin(serve(listener, key.server()?.into(), Arc::clone(service)));
        Ok(BoundFrontend { notice: format!("machines pair with {url}"), serve })
    }
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, service: Arc<Service>) {
    let (strangers, receipts) = (Arc::new(Strangers::default()), Arc::new(Receipts::default()));
    loop {
        let (stream, peer) = port::accept(&listener).await;
        let Some(stranger) = strangers.enter(network_of(peer.ip())) else { continue };
        let (tls, service, receipts) = (tls.clone(), Arc::clone(&service), Arc::clone(&receipts));
        tokio::spawn(async move {
            let greeted =
                tokio::time::timeout(STRANGERS_TIME, greet(stream, peer.ip(), &tls, service, &receipts))
                    .await;
            drop(stranger);
            match greeted {
                Ok(Ok(Some(link))) => link.serve().await,
                Ok(Err(error)) => tracing::debug!(%error, %peer, "a connection to the pairing port failed"),
                _ => {}
            }
        });
    }
}

async fn greet(
    stream: TcpStream,
    peer: IpAddr,
    tls: &TlsAcceptor,
    service: Arc<Service>,
    receipts: &Receipts,
) -> Result<Option<Link>, BoxError> {
    stream.set_nodelay(true)?;
    let stream = tls.accept(stream).await?;
    let key = PeerKey::fingerprint_of_peer(stream.get_ref().1).ok_or("the machine showed no key")?;
    Link::greet(stream, &key, peer.to_canonical(), service, receipts).await
}

#[derive(Default)]
struct Strangers(Mutex<HashMap<IpAddr, usize>>);

struct Stranger(Arc<Strangers>, IpAddr);

impl Strangers {
    fn enter(self: &Arc<Self>, network: IpAddr) -> Option<Stranger> {
        let mut counts = self.0.lock();
        if counts.values().sum::<usize>() >= MAX_STRANGERS || counts.get(&network) >= Some(&MAX_FROM_ONE) {
            return None;
        }
        *counts.entry(network).or_default() += 1;
        Some(Stranger(Arc::clone(self), network))
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        let left = counts.remove(&self.1).map(|count| count - 1).filter(|&left| left > 0);
        counts.extend(left.map(|left| (self.1, left)));
    }
}
