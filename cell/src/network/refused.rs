//! The kernel's log of the datagrams that the capture rules refused.
//!
//! Attribute numbers are those of `linux/netfilter/nfnetlink_log.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use cellgate_policy_lang::Caller;
use rustix::net::RecvFlags;

use super::netlink::{self, Attributes, field};
use super::nftables::{self, UDP};
use crate::{Identity, sys};

/// Reports the datagrams that the cell was not allowed to send.
pub struct RefusedDatagrams {
    socket: OwnedFd,
    identity: Identity,
    device: Option<u32>,
}

/// A datagram that went nowhere.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RefusedDatagram {
    /// The port is 0 if the protocol has none.
    pub destination: SocketAddr,
    /// Known only if the socket was connected.
    pub caller: Caller,
    /// Who sent it, if it came through a device.
    pub guest: Option<IpAddr>,
}

impl RefusedDatagrams {
    pub(super) fn new(socket: OwnedFd, identity: Identity) -> Self {
        Self { socket, identity, device: None }
    }

    /// The rules that a dead gateway left on another device may log to the same group.
    pub(super) fn only_through(self, device: u32) -> Self {
        Self { device: Some(device), ..self }
    }

    /// Reads the next reports, or fails with `WouldBlock`.
    pub fn receive(&self) -> io::Result<Vec<RefusedDatagram>> {
        let mut buffer = [0; 8192];
        let (length, _) = rustix::net::recv(&self.socket, &mut buffer, RecvFlags::empty())?;
        let reports = netlink::messages(buffer.get(..length).unwrap_or_default());
        Ok(reports.filter_map(|(_, report)| self.parse(report.get(4..)?)).collect())
    }

    fn parse(&self, attributes: &[u8]) -> Option<RefusedDatagram> {
        const MARK: u16 = 2;
        const INPUT_DEVICE: u16 = 4;
        const PACKET: u16 = 9;
        let number = |kind| field(netlink::attribute(attributes, kind)?, 0).map(u32::from_be_bytes);
        if self.device.is_some() && self.device != number(INPUT_DEVICE) {
            return None;
        }
        let packet = netlink::attribute(attributes, PACKET)?;
        // A device's rules let only IPv4 come this far.
        let guest = self.device.and_then(|_| field::<4>(packet, 12)).map(IpAddr::from);
        let caller = self.identity.sender(number(MARK).unwrap_or(0));
        Some(RefusedDatagram { destination: destination(packet)?, caller, guest })
    }
}

impl AsFd for RefusedDatagrams {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for RefusedDatagrams {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}

pub(super) fn open() -> io::Result<OwnedFd> {
    let socket = nftables::open()?;
    // A flood then loses reports, where it would otherwise make reading fail.
    sys::socket::set_option(&socket, libc::SOL_NETLINK, libc::NETLINK_NO_ENOBUFS, 1)?;
    Ok(socket)
}

/// Asks for the headers of each packet that is logged to `group`, as soon as it is logged.
pub(super) fn subscribe(socket: &OwnedFd, group: u16) -> io::Result<()> {
    const CONFIGURE: u16 = 0x0401;
    const BIND: [u8; 1] = [1];
    const COPY_64_BYTES: [u8; 6] = [0, 0, 0, 64, 2, 0];
    const QUEUE_LENGTH: u16 = 5;

    let settings = Attributes::new().bytes(1, &BIND).bytes(2, &COPY_64_BYTES).number(QUEUE_LENGTH, 1);
    let header = [[0, 0], group.to_be_bytes()].concat();
    netlink::request(socket, &[netlink::message(CONFIGURE, 0, &header, &settings)])
}

pub(super) fn destination(packet: &[u8]) -> Option<SocketAddr> {
    let first = packet.first()?;
    let (address, protocol, header_length) = match first >> 4 {
        4 => (IpAddr::from(field::<4>(packet, 16)?), packet.get(9)?, usize::from(first & 0xf) * 4),
        6 => (IpAddr::from(field::<16>(packet, 24)?), packet.get(6)?, 40),
        _ => return None,
    };
    let port = field(packet, header_length + 2).filter(|_| *protocol == UDP).map_or(0, u16::from_be_bytes);
    Some(SocketAddr::new(address, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_is_read_only_from_a_whole_header() {
        let mut packet = [0; 28];
        (packet[0], packet[9]) = (0x45, UDP);
        packet[16..24].copy_from_slice(&[192, 0, 2, 7, 0, 0, 1, 187]);
        assert_eq!(destination(&packet), "192.0.2.7:443".parse().ok());
        packet[9] = 1;
        assert_eq!(destination(&packet), "192.0.2.7:0".parse().ok());
        assert_eq!(destination(&packet[..19]), None);
    }
}
