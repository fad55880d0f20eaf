//! The TCP ports that the owner asks the gateway to open.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::error::{GatewayError, Problem};
use crate::heritage::inherit_or;

const BACKLOG: u32 = 4096;
/// Errors in accepting are shortages, of descriptors above all, that only time cures.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// A port for the gateway's life, which an upgrade hands on. Also gives the address, with the port that was
/// chosen if it was 0. Call inside the runtime.
pub fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr), GatewayError> {
    let socket = inherit_or(&format!("port {address}"), || Ok(bind(address)?.into_std()?.into()));
    located(address, socket.and_then(|socket| TcpListener::from_std(socket.into())))
}

/// `listener` was asked for at `address`.
pub(crate) fn located(
    address: SocketAddr,
    listener: io::Result<TcpListener>,
) -> Result<(TcpListener, SocketAddr), GatewayError> {
    let located = listener.and_then(|listener| listener.local_addr().map(|bound| (listener, bound)));
    Ok(located.map_err(|cause| Problem::Listen { address, cause })?)
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Tries until it succeeds.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) => tracing::warn!(%error, "cannot accept a connection"),
        }
        tokio::time::sleep(PAUSE_AFTER_ERROR).await;
    }
}

/// An address by which clients can reach a listener. For one on every address, this machine's likeliest. It blocks.
pub fn as_dialled(listening: SocketAddr) -> SocketAddr {
    if !listening.ip().is_unspecified() {
        return listening;
    }
    let mut own = if_addrs::get_if_addrs().into_iter().flatten().map(|interface| interface.ip());
    let own = own.find(|ip| ip.is_ipv4() && !ip.is_loopback());
    SocketAddr::new(own.unwrap_or(Ipv4Addr::LOCALHOST.into()), listening.port())
}

/// What to count a client under, since one IPv6 host has a whole /64 to choose from.
pub fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
