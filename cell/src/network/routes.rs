//! Routes every address to the loopback device, where the capture rules see it.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::{fs, io};

use super::netlink::{self, Attributes, CREATE, EXCLUSIVE, IPV4, IPV6, REPLACE};
use super::{OWN_ADDRESS, OWN_ADDRESS_V6, octets};

pub(super) const LOOPBACK: u32 = 1;
const DECOY: u32 = 100;
const DECOY_NAME: &str = "cell0";
/// For a namespace whose main table is someone else's.
const OWN_TABLE: u8 = 198;
const OWN_ADDRESSES: [IpAddr; 2] = [IpAddr::V4(OWN_ADDRESS), IpAddr::V6(OWN_ADDRESS_V6)];

/// For a new namespace.
pub(super) fn send_everything_to_loopback(ipv6: bool) -> io::Result<()> {
    if ipv6 {
        // A namespace can inherit "disabled" from the host. Only the loopback needs IPv6.
        fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")?;
        fs::write("/proc/sys/net/ipv6/conf/lo/disable_ipv6", "0")?;
    }
    add_routes(&netlink::open(None)?, ipv6, libc::RT_TABLE_MAIN)
}

/// For a namespace that has, or may yet be given, routes of its own. They stay, and are never reached.
pub(super) fn overrule_with_loopback(ipv6: bool) -> io::Result<()> {
    let socket = &netlink::open(None)?;
    add_routes(socket, ipv6, OWN_TABLE)?;
    own_addresses(ipv6).try_for_each(|own| {
        unless(&[libc::EEXIST], socket, own_table_first(own).message(libc::RTM_NEWRULE, CREATE | EXCLUSIVE))
    })
}

/// Undoes [`overrule_with_loopback`], or as much of it as was done. The loopback stays up.
pub(super) fn withdraw() -> io::Result<()> {
    use libc::{EADDRNOTAVAIL, EAFNOSUPPORT, ENODEV, ENOENT, ENXIO, EOPNOTSUPP, ESRCH};
    let socket = &netlink::open(None)?;
    let mut removals = vec![link(0, decoy_name()).message(libc::RTM_DELLINK, 0)];
    for own in OWN_ADDRESSES {
        removals.push(own_table_first(own).message(libc::RTM_DELRULE, 0));
        removals.push(default_route(own, OWN_TABLE).message(libc::RTM_DELROUTE, 0));
        removals.push(address(LOOPBACK, own).message(libc::RTM_DELADDR, 0));
    }
    let is_absent = [EADDRNOTAVAIL, EAFNOSUPPORT, ENODEV, ENOENT, ENXIO, EOPNOTSUPP, ESRCH];
    removals.into_iter().try_for_each(|removal| unless(&is_absent, socket, removal))
}

fn add_routes(socket: &OwnedFd, ipv6: bool, table: u8) -> io::Result<()> {
    let mut changes = vec![link(LOOPBACK, Attributes::new()).message(libc::RTM_NEWLINK, 0)];
    for own in own_addresses(ipv6) {
        changes.push(address(LOOPBACK, own).message(libc::RTM_NEWADDR, CREATE | REPLACE));
        changes.push(default_route(own, table).message(libc::RTM_NEWROUTE, CREATE | REPLACE));
    }
    netlink::request(socket, &changes)?;
    // Only the look of being online depends on this, so a kernel without bridges is no failure.
    let _ = add_decoy(socket);
    Ok(())
}

/// Browsers call themselves offline unless a device besides the loopback is up. An empty bridge
/// is one, and leads nowhere.
fn add_decoy(socket: &OwnedFd) -> io::Result<()> {
    let kind = Attributes::new().text(libc::IFLA_INFO_KIND, "bridge");
    let bridge = link(DECOY, decoy_name().nested(libc::IFLA_LINKINFO, &kind));
    netlink::request(socket, &[bridge.message(libc::RTM_NEWLINK, CREATE | EXCLUSIVE)])?;
    netlink::request(socket, &[address(DECOY, OWN_ADDRESS.into()).message(libc::RTM_NEWADDR, CREATE)])
}

fn decoy_name() -> Attributes {
    Attributes::new().text(libc::IFLA_IFNAME, DECOY_NAME)
}

fn own_addresses(ipv6: bool) -> impl Iterator<Item = IpAddr> {
    OWN_ADDRESSES.into_iter().filter(move |own| ipv6 || own.is_ipv4())
}

fn unless(harmless: &[i32], socket: &OwnedFd, request: Vec<u8>) -> io::Result<()> {
    match netlink::request(socket, &[request]) {
        Err(error) if error.raw_os_error().is_some_and(|code| harmless.contains(&code)) => Ok(()),
        outcome => outcome,
    }
}

/// A device, address, route or rule, described alike for adding and for deleting.
struct Object {
    header: Vec<u8>,
    attributes: Attributes,
}

impl Object {
    fn message(&self, kind: u16, flags: u16) -> Vec<u8> {
        netlink::message(kind, flags, &self.header, &self.attributes)
    }
}

/// A device that is up.
fn link(device: u32, attributes: Attributes) -> Object {
    let up = libc::IFF_UP.to_ne_bytes();
    Object { header: [[0; 4], device.to_ne_bytes(), up, up].concat(), attributes }
}

fn address(device: u32, address: IpAddr) -> Object {
    const SKIP_DUPLICATE_DETECTION: u8 = 0x2;
    let (family, prefix) = if address.is_ipv4() { (IPV4, 32) } else { (IPV6, 128) };
    let header = [[family, prefix, SKIP_DUPLICATE_DETECTION, libc::RT_SCOPE_UNIVERSE], device.to_ne_bytes()];
    Object { header: header.concat(), attributes: Attributes::new().bytes(libc::IFA_LOCAL, &octets(address)) }
}

fn default_route(source: IpAddr, table: u8) -> Object {
    // A unicast route keeps `bind` to a foreign address failing as on any host. IPv6 has no such
    // choice: it delivers only what a local route covers.
    let (family, scope, kind) = match source {
        IpAddr::V4(_) => (IPV4, libc::RT_SCOPE_LINK, libc::RTN_UNICAST),
        IpAddr::V6(_) => (IPV6, libc::RT_SCOPE_UNIVERSE, libc::RTN_LOCAL),
    };
    let attributes = Attributes::new()
        .bytes(libc::RTA_OIF, &LOOPBACK.to_ne_bytes())
        .bytes(libc::RTA_PREFSRC, &octets(source));
    Object { header: vec![family, 0, 0, 0, table, libc::RTPROT_BOOT, scope, kind, 0, 0, 0, 0], attributes }
}

/// The rule that comes right after the one for the namespace's own addresses.
fn own_table_first(family_of: IpAddr) -> Object {
    const LOOK_UP: u8 = 1;
    const PRIORITY: u16 = 6;
    let family = if family_of.is_ipv4() { IPV4 } else { IPV6 };
    Object {
        header: vec![family, 0, 0, 0, OWN_TABLE, 0, 0, LOOK_UP, 0, 0, 0, 0],
        attributes: Attributes::new().bytes(PRIORITY, &1_u32.to_ne_bytes()),
    }
}
