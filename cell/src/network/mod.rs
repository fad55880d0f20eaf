//! The cell's network: no link to anything, and sockets that receive whatever it tries to send.

pub(crate) mod borrowed;
mod capture;
mod dhcp;
pub(crate) mod links;
pub(crate) mod mark;
mod netlink;
mod nftables;
mod peer;
pub(crate) mod redirect;
mod refused;
mod routes;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{fs, io, thread};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

pub use self::dhcp::DhcpSocket;
use self::mark::Mark;
pub use self::peer::local_user;
pub use self::refused::{RefusedDatagram, RefusedDatagrams};
use crate::addresses::{OWN_ADDRESS, OWN_ADDRESS_V6};
use crate::channel::Descriptors;
use crate::error::During;
use crate::sys::socket::{self, Envelope};
use crate::{CellError, Identity, Step};

/// Where captured connections are delivered, on the cell's loopback.
const CAPTURE_PORT: u16 = 1;
const DNS_PORT: u16 = 53;
/// With this set, an accepted socket inherits the mark that names the connecting program.
const INHERIT_MARKS: &str = "/proc/sys/net/ipv4/tcp_fwmark_accept";

/// Everything that a cell sends arrives on one of these. All are non-blocking.
pub struct Network {
    /// Every TCP connection. One that was dialled to port 53 is DNS.
    pub listeners: Vec<TcpListener>,
    /// Connections to the ports of `[cell] forward`.
    pub forwarded: Vec<TcpListener>,
    /// DNS over UDP, to whichever address.
    pub dns: DnsSocket,
    /// Every other datagram. The sender has already been given an error.
    pub refused: RefusedDatagrams,
    /// For the guests of a device, unless another server has the port.
    pub dhcp: Option<DhcpSocket>,
    /// Tells where each accepted connection was going.
    pub capture: Capture,
}

/// How connections were brought to a [`Network`]'s listeners.
#[derive(Clone, Copy, Debug)]
pub struct Capture {
    /// Present if destinations were rewritten, as they are for the guests of a device.
    device: Option<Mark>,
}

impl Capture {
    /// Whether each connection comes from a guest with an address of its own.
    pub fn has_guests(self) -> bool {
        self.device.is_some()
    }

    /// The address that the cell dialled.
    pub fn dialled(self, accepted: BorrowedFd<'_>) -> io::Result<SocketAddr> {
        if let Some(mark) = self.device {
            // The listener knows its device by number, which a later one can be given.
            mark.device(accepted)?;
            return Ok(sockopt::ip_original_dst(accepted)?.into());
        }
        Ok(rustix::net::getsockname(accepted)?.try_into()?)
    }
}

impl Network {
    /// Takes over the sockets that [`wire`] and [`forward`] returned.
    pub(crate) fn adopt(
        mut sockets: Descriptors,
        forwarded: Vec<OwnedFd>,
        identity: Identity,
    ) -> io::Result<Self> {
        Ok(Self {
            dns: DnsSocket(sockets.required()?),
            refused: RefusedDatagrams::new(sockets.required()?, identity),
            listeners: sockets.map(TcpListener::from).collect(),
            forwarded: forwarded.into_iter().map(TcpListener::from).collect(),
            dhcp: None,
            capture: Capture { device: None },
        })
    }
}

/// Receives the cell's DNS queries over UDP.
#[derive(Debug)]
pub struct DnsSocket(OwnedFd);

/// Who sent a query, and which resolver they expect the answer from.
#[derive(Clone, Debug)]
pub struct ReplyTo(Envelope);

impl DnsSocket {
    /// Reads one query into `buffer` and returns its length.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, ReplyTo)> {
        socket::receive_datagram(self, buffer).map(|(length, envelope)| (length, ReplyTo(envelope)))
    }

    /// Sends `answer` from the address that the query went to.
    pub fn reply(&self, to: &ReplyTo, answer: &[u8]) -> io::Result<()> {
        socket::answer_datagram(self, to.0.clone(), answer)
    }
}

impl AsFd for DnsSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for DnsSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Wires the calling process's network namespace, and returns the sockets of a [`Network`].
pub(crate) fn wire() -> Result<Vec<OwnedFd>, CellError> {
    let ipv6 = fs::exists("/proc/sys/net/ipv6").during(Step::Addresses)?;
    routes::send_everything_to_loopback(ipv6).during(Step::Addresses)?;
    nftables::open().and_then(|socket| capture::table(ipv6, &[]).create(&socket)).during(Step::Capture)?;
    fs::write(INHERIT_MARKS, "1").during(Step::Addresses)?;
    open_sockets(ipv6)
}

/// Takes these ports of the calling process's `localhost`, so that no server in the cell can.
pub(crate) fn forward(ports: &[u16]) -> io::Result<Vec<OwnedFd>> {
    let mut loopbacks = vec![IpAddr::from(Ipv4Addr::LOCALHOST)];
    loopbacks.extend(fs::exists("/proc/sys/net/ipv6")?.then_some(IpAddr::from(Ipv6Addr::LOCALHOST)));
    ports
        .iter()
        .flat_map(|&port| loopbacks.iter().map(move |&address| listener((address, port).into())))
        .collect()
}

fn open_sockets(ipv6: bool) -> Result<Vec<OwnedFd>, CellError> {
    let dns = dns_socket(ipv6).during(Step::Sockets)?;
    let reports = refused::open().during(Step::Capture)?;
    refused::subscribe(&reports, capture::LOG_GROUP).during(Step::Capture)?;
    let mut sockets = vec![
        dns,
        reports,
        listener((Ipv4Addr::LOCALHOST, CAPTURE_PORT).into()).during(Step::Sockets)?,
        listener((OWN_ADDRESS, DNS_PORT).into()).during(Step::Sockets)?,
    ];
    if ipv6 {
        sockets.push(listener((Ipv6Addr::LOCALHOST, CAPTURE_PORT).into()).during(Step::Sockets)?);
    }
    Ok(sockets)
}

/// Does `work` while holding the port that `claim` binds, or nothing if a live cell has that port.
fn unless_taken(
    claim: impl Fn() -> io::Result<OwnedFd>,
    work: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    // A socket that was just closed lives on in any child that has yet to `exec`.
    for _ in 0..20 {
        match claim() {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                thread::sleep(Duration::from_millis(10))
            }
            claimed => return claimed.and_then(|_held| work()),
        }
    }
    Ok(())
}

fn listener(address: SocketAddr) -> io::Result<OwnedFd> {
    let listener = transparent_socket(address.is_ipv6(), SocketType::STREAM)?;
    // Accepted sockets inherit this, so they do not keep the cell from binding their ports.
    sockopt::set_socket_reuseaddr(&listener, true)?;
    rustix::net::bind(&listener, &address)?;
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

fn dns_socket(ipv6: bool) -> io::Result<OwnedFd> {
    let dns = transparent_socket(ipv6, SocketType::DGRAM)?;
    let any: IpAddr = if ipv6 {
        sockopt::set_ipv6_v6only(&dns, false)?;
        socket::set_option(&dns, libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        socket::set_option(&dns, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        Ipv4Addr::UNSPECIFIED.into()
    };
    rustix::net::bind(&dns, &SocketAddr::new(any, DNS_PORT))?;
    Ok(dns)
}

/// A socket that may speak for addresses that are not its own.
fn transparent_socket(ipv6: bool, kind: SocketType) -> io::Result<OwnedFd> {
    let transparent = new_socket(ipv6, kind)?;
    let (level, name) =
        if ipv6 { (libc::SOL_IPV6, libc::IPV6_TRANSPARENT) } else { (libc::SOL_IP, libc::IP_TRANSPARENT) };
    socket::set_option(&transparent, level, name, 1)?;
    Ok(transparent)
}

pub(crate) fn new_socket(ipv6: bool, kind: SocketType) -> io::Result<OwnedFd> {
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    Ok(rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?)
}

/// An address as the kernel takes it.
fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

#[cfg(fuzzing)]
pub(crate) fn parse_any(input: &[u8]) {
    dhcp::parse_any(input);
    refused::destination(input);
    netlink::messages(input).for_each(|(kind, body)| _ = netlink::attribute(body, kind));
}
