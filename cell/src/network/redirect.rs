//! Captures what guests send through one of the host's own devices, and lets nothing else through it.
//!
//! Unlike a namespace's capture this rewrites destinations. That needs no route or setting of the
//! host, so one table is all there is to undo, and it works on a bridge under `br_netfilter`, which
//! forgets the socket that tproxy chose.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::net::{SocketType, sockopt};

use super::dhcp::{self, DhcpSocket};
use super::links::{Address, Link};
use super::mark::Mark;
use super::nftables::{self, Hook, Rule, TCP, Table, UDP};
use super::{
    CAPTURE_PORT, Capture, DNS_PORT, DnsSocket, Network, RefusedDatagrams, new_socket, refused, unless_taken,
};
use crate::channel::Descriptors;
use crate::error::During;
use crate::sys::socket::set_option;
use crate::{CellError, Identity, Step};

const BEFORE_REASSEMBLY: i32 = -450;
const BEFORE_OTHER_NAT: i32 = -190;
/// Where the search for a log group that nothing else on the host uses begins.
const FIRST_LOG_GROUP: u16 = 0x8000;

/// The rules of one device. They outlast this value, and the process.
pub(crate) struct Redirect {
    device: String,
    pub(crate) socket: OwnedFd,
}

impl Redirect {
    pub(crate) fn of(device: &str) -> io::Result<Self> {
        Ok(Self::owned_by(device, nftables::open()?))
    }

    pub(crate) fn owned_by(device: &str, socket: OwnedFd) -> Self {
        Self { device: device.to_owned(), socket }
    }

    pub(crate) fn install(
        &self,
        link: &Link,
        addresses: &[Address],
        mark: Mark,
    ) -> Result<Network, CellError> {
        // First, because binding fails if another cell has the device.
        let dns = bound_to(link, SocketType::DGRAM).during(Step::Sockets)?;
        let listener = bound_to(link, SocketType::STREAM).during(Step::Sockets)?;
        rustix::net::listen(&listener, i32::MAX).during(Step::Sockets)?;
        let (group, reports) = free_log_group().during(Step::Capture)?;
        // Another server may have the port to itself. Guests then need static addresses.
        let dhcp =
            dhcp::open(link).inspect_err(|error| tracing::debug!(%error, "there will be no DHCP")).ok();
        self.rules(addresses, group).replace_and_own(&self.socket).during(Step::Capture)?;
        let sockets: Vec<_> = [dns, reports, listener].into_iter().chain(dhcp).collect();
        Self::network(link, addresses, mark, sockets.into()).during(Step::Sockets)
    }

    pub(crate) fn network(
        link: &Link,
        addresses: &[Address],
        mark: Mark,
        mut sockets: Descriptors,
    ) -> io::Result<Network> {
        Ok(Network {
            dns: DnsSocket(sockets.required()?),
            refused: RefusedDatagrams::new(sockets.required()?, Identity::unavailable())
                .only_through(link.index),
            listeners: vec![sockets.required()?.into()],
            dhcp: sockets
                .next()
                .zip(addresses.first())
                .map(|(it, address)| DhcpSocket::new(it, link, address)),
            forwarded: Vec::new(),
            capture: Capture { device: Some(mark) },
        })
    }

    /// Leaves the rules if the device has since become another cell's.
    pub(crate) fn remove(&self, link: Option<&Link>) -> io::Result<()> {
        let delete = || self.table().delete(&self.socket);
        link.map_or_else(delete, |link| unless_taken(|| bound_to(link, SocketType::DGRAM), delete))
    }

    fn table(&self) -> Table {
        Table::named(&format!("cellgate-{}", self.device))
    }

    fn rules(&self, addresses: &[Address], log_group: u16) -> Table {
        let guest = || Rule::new().in_through(&self.device);

        // A guest with no address cannot be redirected. tproxy matches only while cellgate's own socket is there,
        // so no other server on the host hears the guest meanwhile.
        let dhcp = || guest().protocol(UDP).port(dhcp::SERVER_PORT);
        let server = addresses.first().map(|address| IpAddr::from(address.own));
        let mut screen =
            Vec::from_iter(server.map(|own| dhcp().family(own).hand_to(own, dhcp::SERVER_PORT).accept()));
        // The host would send its errors about a packet to whatever source the packet claims.
        screen.extend([dhcp().discard(), guest().not_unicast().discard()]);
        screen.extend(addresses.iter().map(|address| guest().sent_from(address.neighbours).accept()));
        screen.push(guest().discard());

        let divert = vec![
            guest().protocol(TCP).redirect(CAPTURE_PORT),
            guest().protocol(UDP).port(DNS_PORT).redirect(CAPTURE_PORT),
        ];
        let admit = vec![
            guest().answering().accept(),
            dhcp().accept(),
            guest().redirected().protocol(TCP).port(CAPTURE_PORT).accept(),
            guest().redirected().protocol(UDP).port(CAPTURE_PORT).accept(),
            guest().redirected().discard(),
            // A stray segment. Answering it with a reset could end a live connection.
            guest().protocol(TCP).discard(),
            guest().log(log_group).refuse(),
        ];
        // The host's own programs would otherwise pass for guests.
        let from_host = addresses.iter().flat_map(|address| {
            let local = || Rule::new().in_through("lo").to(address.own.into());
            [
                local().protocol(TCP).port(CAPTURE_PORT).reset(),
                local().protocol(UDP).port(CAPTURE_PORT).refuse(),
            ]
        });
        let forward = vec![guest().discard(), Rule::new().out_through(&self.device).discard()];

        self.table()
            .filter("screen", Hook::Prerouting, BEFORE_REASSEMBLY, screen)
            .nat("divert", Hook::Prerouting, BEFORE_OTHER_NAT, divert)
            .filter("admit", Hook::Prerouting, 0, admit)
            .filter("host", Hook::Input, 0, from_host.collect())
            .filter("forward", Hook::Forward, 0, forward)
    }
}

/// Every device has the same port. A socket sees only its own device's packets, and answers only through it.
fn bound_to(link: &Link, kind: SocketType) -> io::Result<OwnedFd> {
    let socket = new_socket(false, kind)?;
    set_option(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, link.index)?;
    if kind == SocketType::STREAM {
        sockopt::set_socket_reuseaddr(&socket, true)?;
    } else {
        set_option(&socket, libc::SOL_IP, libc::IP_PKTINFO, 1)?;
    }
    rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, CAPTURE_PORT)))?;
    Ok(socket)
}

fn free_log_group() -> io::Result<(u16, OwnedFd)> {
    let socket = refused::open()?;
    let mut failure = io::Error::from(io::ErrorKind::ResourceBusy);
    for group in FIRST_LOG_GROUP..=u16::MAX {
        match refused::subscribe(&socket, group) {
            Ok(()) => return Ok((group, socket)),
            // What the kernel says of a group that is taken.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => failure = error,
            Err(error) => return Err(error),
        }
    }
    Err(failure)
}
