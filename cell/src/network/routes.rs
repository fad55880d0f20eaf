//! Routes every address to the loopback device, where the capture rules see it.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use super::netlink::{self, Attributes, CREATE, IPV4, IPV6};
use super::{OWN_ADDRESS, OWN_ADDRESS_V6, octets};

pub(super) const LOOPBACK: u32 = 1;
const DECOY: u32 = 100;

pub(super) fn send_everything_to_loopback(ipv6: bool) -> io::Result<()> {
    let socket = netlink::open(None)?;
    let own = OWN_ADDRESS.into();
    netlink::request(
        &socket,
        &[link_up(LOOPBACK, 0, &Attributes::new()), address(LOOPBACK, own), default_route(own)],
    )?;
    if ipv6 {
        // A namespace can inherit "disabled" from the host. Only the loopback needs IPv6.
        fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")?;
        fs::write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", "0")?;
        let own = OWN_ADDRESS_V6.into();
        netlink::request(&socket, &[address(LOOPBACK, own), default_route(own)])?;
    }
    // Only the look of being online depends on this, so a kernel without bridges is no failure.
    let _ = add_decoy(&socket);
    Ok(())
}

/// Browsers call themselves offline unless a device besides the loopback is up. An empty bridge
/// is one, and leads nowhere.
fn add_decoy(socket: &OwnedFd) -> io::Result<()> {
    let kind = Attributes::new().text(libc::IFLA_INFO_KIND, "bridge");
    let bridge = Attributes::new().text(libc::IFLA_IFNAME, "cell0").nested(libc::IFLA_LINKINFO, &kind);
    netlink::request(socket, &[link_up(DECOY, CREATE, &bridge), address(DECOY, OWN_ADDRESS.into())])
}

fn link_up(device: u32, flags: u16, attributes: &Attributes) -> Vec<u8> {
    let up = libc::IFF_UP.to_ne_bytes();
    let header = [[0; 4], device.to_ne_bytes(), up, up].concat();
    netlink::message(libc::RTM_NEWLINK, flags, &header, attributes)
}

fn address(device: u32, address: IpAddr) -> Vec<u8> {
    const SKIP_DUPLICATE_DETECTION: u8 = 0x2;
    let (family, prefix) = if address.is_ipv4() { (IPV4, 32) } else { (IPV6, 128) };
    let header = [[family, prefix, SKIP_DUPLICATE_DETECTION, libc::RT_SCOPE_UNIVERSE], device.to_ne_bytes()];
    let attributes = Attributes::new().bytes(libc::IFA_LOCAL, &octets(address));
    netlink::message(libc::RTM_NEWADDR, CREATE, &header.concat(), &attributes)
}

fn default_route(source: IpAddr) -> Vec<u8> {
    // A unicast route keeps `bind` to a foreign address failing as on any host. IPv6 has no such
    // choice: it delivers only what a local route covers.
    let (family, scope, kind) = match source {
        IpAddr::V4(_) => (IPV4, libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
        IpAddr::V6(_) => (IPV6, libc::RT_SCOPE_UNIVERSE, libc::RTN_LOCAL),
    };
    let header = [family, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0];
    let attributes = Attributes::new()
        .bytes(libc::RTA_OIF, &LOOPBACK.to_ne_bytes())
        .bytes(libc::RTA_PREFSRC, &octets(source));
    netlink::message(libc::RTM_NEWROUTE, CREATE, &header, &attributes)
}
