//! The pairing port, and the gateway's own key.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use cellgate_certs::PeerKey;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use super::joins::network_of;
use super::link::Link;
use crate::error::{GatewayError, Problem};
use crate::pairing::{BoxError, PairingUrl};
use crate::serve::cells::Cells;
use crate::{port, stored};

/// Connections that have not shown an approved key: how many, from all and from one network, and for how long.
const MOST_STRANGERS: usize = 1024;
const MOST_FROM_ONE: usize = 128;
const STRANGERS_TIME: Duration = Duration::from_secs(10);

#[derive(Deserialize, Serialize)]
struct SavedKey {
    key: String,
}

/// Binds the port, and gives the work of serving it. Call inside the runtime.
pub(in crate::serve) fn open(
    address: SocketAddr,
    cells: &Arc<Cells>,
) -> Result<impl Future<Output = ()> + use<>, GatewayError> {
    let key = own_key(&cells.premises.state.join("pairing-key.json"))?;
    let cannot_listen = |cause| Problem::Listen { address, cause };
    let listener = port::listen(address).map_err(cannot_listen)?;
    let reachable = port::as_dialled(listener.local_addr().map_err(cannot_listen)?);
    let url: PairingUrl = format!("cellgate://{reachable}/{}", key.fingerprint()).parse()?;
    cells.machines.url.get_or_init(|| url);
    Ok(serve(listener, key.server()?.into(), Arc::clone(cells)))
}

fn own_key(path: &Path) -> Result<PeerKey, GatewayError> {
    if path.exists() {
        return Ok(PeerKey::restore(&stored::read::<SavedKey>(path)?.key)?);
    }
    let key = PeerKey::generate()?;
    stored::write(path, &SavedKey { key: key.save() }).map(|()| key)
}

async fn serve(listener: TcpListener, tls: TlsAcceptor, cells: Arc<Cells>) {
    let strangers = Arc::new(Strangers::default());
    loop {
        let (stream, peer) = port::accept(&listener).await;
        let Some(stranger) = strangers.enter(network_of(peer.ip())) else { continue };
        let (tls, cells) = (tls.clone(), Arc::clone(&cells));
        tokio::spawn(async move {
            let greeted = tokio::time::timeout(STRANGERS_TIME, greet(stream, peer.ip(), &tls, &cells)).await;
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
    cells: &Cells,
) -> Result<Option<Link>, BoxError> {
    stream.set_nodelay(true)?;
    let stream = tls.accept(stream).await?;
    let key = PeerKey::fingerprint_of_peer(stream.get_ref().1).ok_or("the machine showed no key")?;
    Link::greet(stream, &key, peer.to_canonical(), cells).await
}

#[derive(Default)]
struct Strangers(Mutex<HashMap<IpAddr, usize>>);

struct Stranger(Arc<Strangers>, IpAddr);

impl Strangers {
    fn enter(self: &Arc<Self>, network: IpAddr) -> Option<Stranger> {
        let mut counts = self.0.lock();
        if counts.values().sum::<usize>() >= MOST_STRANGERS || counts.get(&network) >= Some(&MOST_FROM_ONE) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_key_saved_in_format_1_keeps_its_fingerprint() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples/format-1/pairing-key.json");
        assert!(path.exists());
        assert_eq!(
            own_key(&path).unwrap().fingerprint(),
            "c79e38a6d74784b06fa6f226c700ea54c5909ebc89eeef3d064bf557f6248735"
        );
    }
}
