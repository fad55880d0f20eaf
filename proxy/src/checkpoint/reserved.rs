//! Ports of this machine that no cell may dial, whatever its policy says and whichever process serves it.
//!
//! Each has a Unix socket with an abstract name. Like the port, that belongs to the network namespace, and goes
//! with the last process that holds it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

/// Keeps every cell from the listener at `address`, for as long as the result is open.
pub fn reserve(address: SocketAddr) -> io::Result<OwnedFd> {
    let ip = Some(address.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
    UnixDatagram::bind_addr(&name(ip, address.port())?).map(OwnedFd::from)
}

/// `is_own` says whether an address is this machine's.
pub(super) fn is_reserved(address: SocketAddr, is_own: fn(IpAddr) -> io::Result<bool>) -> io::Result<bool> {
    // The kernel takes a connection to the unspecified address to the loopback.
    let ip = match address.ip().to_canonical() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    let probe = UnixDatagram::unbound()?;
    let exists = |ip| match probe.connect_addr(&name(ip, address.port())?) {
        Err(cause) if cause.kind() == ErrorKind::ConnectionRefused => Ok(false),
        connected => connected.map(|()| true),
    };
    Ok(exists(Some(ip))? || exists(None)? && (ip.is_loopback() || is_own(ip)?))
}

/// `None` stands for every address.
fn name(ip: Option<IpAddr>, port: u16) -> io::Result<net::SocketAddr> {
    let ip = ip.map_or("*".to_owned(), |ip| ip.to_string());
    net::SocketAddr::from_abstract_name(format!("cellgate/reserved/{ip}/{port}"))
}
