//! The addresses that a cell has for itself.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The cell's own address, and its resolver's. It is never given to a name.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub(crate) const OWN_ADDRESS_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xce11, 0, 0, 0, 0, 0, 1);

/// Whether traffic to `address` stays within the cell.
pub(crate) fn stays_in_cell(address: IpAddr) -> bool {
    address.is_loopback() || address.is_unspecified() || address == OWN_ADDRESS || address == OWN_ADDRESS_V6
}

/// The `localhost` at which a connection to `address` arrives, if it does.
pub(crate) fn as_localhost(address: IpAddr) -> Option<IpAddr> {
    let localhost = if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    (address == localhost || address.is_unspecified()).then_some(localhost)
}
