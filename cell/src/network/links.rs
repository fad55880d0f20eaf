//! Reads a namespace's network devices and their addresses, and takes devices down.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use super::netlink::{self, Attributes, DUMP, IPV4, attribute, field};
use super::routes::LOOPBACK;

/// Made in every namespace once their modules are loaded. They send only through other devices.
const IDLE_TUNNELS: &[&str] =
    &["erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0"];
const LINK_HEADER: usize = 16;

pub(crate) struct Link {
    pub(crate) index: u32,
    pub(crate) name: String,
    /// As `ip link add type` has it, and empty for hardware. A tap is a `tun`.
    pub(crate) kind: String,
    /// The bridge that it is a port of.
    pub(crate) master: Option<u32>,
    /// A veth's other end, by its index in `peer_namespace`.
    peer: Option<u32>,
    peer_namespace: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct Subnet {
    pub(super) address: Ipv4Addr,
    pub(super) prefix: u8,
}

/// One IPv4 address of a device.
pub(crate) struct Address {
    pub(super) own: Ipv4Addr,
    pub(super) neighbours: Subnet,
}

/// The devices of the namespace in which this was opened, wherever it is used.
pub(crate) struct Links(pub(super) OwnedFd);

impl Links {
    pub(crate) fn open() -> io::Result<Self> {
        netlink::open(None).map(Self)
    }

    pub(crate) fn all(&self) -> io::Result<Vec<Link>> {
        let answers = self.dump(libc::RTM_GETLINK, &[0; LINK_HEADER])?;
        answers.iter().map(|body| Link::parse(body).ok_or(io::ErrorKind::InvalidData.into())).collect()
    }

    pub(crate) fn addresses(&self, link: &Link) -> io::Result<Vec<Address>> {
        let parse = |body: &Vec<u8>| {
            let ([_, prefix], attributes) = (field(body, 0)?, body.get(8..)?);
            let address = |kind| field::<4>(attribute(attributes, kind)?, 0).map(Ipv4Addr::from);
            let neighbours = Subnet { address: address(libc::IFA_ADDRESS)?, prefix };
            let own = address(libc::IFA_LOCAL)?;
            (field(body, 4)? == link.index.to_ne_bytes()).then_some(Address { own, neighbours })
        };
        Ok(self.dump(libc::RTM_GETADDR, &[IPV4, 0, 0, 0, 0, 0, 0, 0])?.iter().filter_map(parse).collect())
    }

    pub(crate) fn has_default_route(&self, link: &Link) -> io::Result<bool> {
        let is_default = |route: &Vec<u8>| {
            let device = route.get(12..).and_then(|attributes| number(attributes, libc::RTA_OIF));
            route.get(1) == Some(&0) && device == Some(link.index)
        };
        Ok(self.dump(libc::RTM_GETROUTE, &[0; 12])?.iter().any(is_default))
    }

    /// Stops all traffic on `link`, raw frames included. A veth is cut at its end in the `outer`
    /// namespace if it has one there, since no privilege inside can then restore it.
    pub(crate) fn cut(&self, link: &Link, outer: &Self, outer_namespace: &File) -> io::Result<()> {
        let leads_there = link.peer_namespace.is_some() && link.peer_namespace == self.id_of(outer_namespace);
        match link.peer.filter(|_| link.kind == "veth" && leads_there) {
            Some(peer) => outer.take_down(peer).or_else(|_| self.take_down(link.index)),
            None => self.take_down(link.index),
        }
    }

    fn take_down(&self, device: u32) -> io::Result<()> {
        let header = [[0; 4], device.to_ne_bytes(), [0; 4], libc::IFF_UP.to_ne_bytes()].concat();
        netlink::request(&self.0, &[netlink::message(libc::RTM_NEWLINK, 0, &header, &Attributes::new())])
    }

    /// The number by which this namespace's devices refer to another.
    fn id_of(&self, namespace: &File) -> Option<u32> {
        const ID: u16 = 1;
        const DESCRIPTOR: u16 = 3;
        let which = Attributes::new().bytes(DESCRIPTOR, &namespace.as_raw_fd().to_ne_bytes());
        let answers = netlink::query(&self.0, &netlink::message(libc::RTM_GETNSID, 0, &[0; 4], &which));
        number(answers.ok()?.first()?.get(4..)?, ID)
    }

    fn dump(&self, kind: u16, header: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        netlink::query(&self.0, &netlink::message(kind, DUMP, header, &Attributes::new()))
    }
}

impl AsFd for Links {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Link {
    fn parse(body: &[u8]) -> Option<Self> {
        let attributes = body.get(LINK_HEADER..)?;
        let text = |value: &[u8]| String::from_utf8_lossy(value).trim_end_matches('\0').to_owned();
        let kind =
            attribute(attributes, libc::IFLA_LINKINFO).and_then(|it| attribute(it, libc::IFLA_INFO_KIND));
        Some(Self {
            index: u32::from_ne_bytes(field(body, 4)?),
            name: text(attribute(attributes, libc::IFLA_IFNAME)?),
            kind: kind.map(text).unwrap_or_default(),
            master: number(attributes, libc::IFLA_MASTER),
            peer: number(attributes, libc::IFLA_LINK),
            peer_namespace: number(attributes, libc::IFLA_LINK_NETNSID),
        })
    }

    /// Whether a packet sent on it could arrive outside its namespace. A bridge's ports count themselves.
    pub(crate) fn may_lead_out(&self) -> bool {
        let is_idle_tunnel = IDLE_TUNNELS.contains(&self.name.as_str())
            && self.peer_namespace.is_none()
            && ["erspan", "gre", "gretap", "ip6gre", "ip6tnl", "ipip", "sit", "vti", "vti6"]
                .contains(&self.kind.as_str());
        !(self.index == LOOPBACK || is_idle_tunnel || ["bridge", "dummy"].contains(&self.kind.as_str()))
    }
}

fn number(attributes: &[u8], kind: u16) -> Option<u32> {
    field(attribute(attributes, kind)?, 0).map(u32::from_ne_bytes)
}
