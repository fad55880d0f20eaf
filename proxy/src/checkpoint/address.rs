//! Which of the addresses that a name resolved to may be dialled.

use std::io;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};

use cellgate_policy_lang::{Destination, Reason, Terms};
use rustix::io::Errno;

use super::Fault;
use super::reserved::is_reserved;

/// Those that the terms admit, or why the first is refused if there are none.
pub(crate) fn admitted(terms: &Terms, addresses: &[IpAddr]) -> Result<Vec<Destination>, Fault> {
    let mut refusal = None;
    let mut destinations = Vec::new();
    for &address in addresses {
        let admitted = match terms.admit(address, true) {
            // It is refused only if it is this machine's.
            Err(denial) if terms.admit(address, false).is_ok() => match is_own(address.to_canonical()) {
                Ok(true) => Err(denial),
                Ok(false) => terms.admit(address, false),
                Err(cause) => {
                    let why = format_args!("its address cannot be told from this machine's own: {cause}");
                    return Err(Fault::unreachable(terms.origin(), why));
                }
            },
            admitted => admitted,
        };
        match admitted {
            Ok(destination) => match is_reserved(destination.socket_addr(), is_own) {
                Ok(false) => destinations.push(destination),
                Ok(true) => {
                    let why = format!("{} is cellgate's own API, which no rule can open.", terms.origin());
                    return Err(Fault { address: Some(address), ..Fault::new(Reason::DeniedByRule, why) });
                }
                Err(cause) => {
                    let why = format_args!("it cannot be told from cellgate's own API: {cause}");
                    return Err(Fault::unreachable(terms.origin(), why));
                }
            },
            Err(denial) => {
                refusal = refusal.or_else(|| Some(Fault { address: Some(address), ..denial.into() }))
            }
        }
    }
    refusal.filter(|_| destinations.is_empty()).map_or(Ok(destinations), Err)
}

/// Asks the kernel for the route, which costs the same however many interfaces there are. No packet is sent.
fn is_own(address: IpAddr) -> io::Result<bool> {
    // IPv4 routes only from an address of its own. IPv6 picks the destination as the source if it is its own.
    let source = if address.is_ipv4() { address } else { Ipv6Addr::UNSPECIFIED.into() };
    match UdpSocket::bind((source, 0)) {
        Ok(probe) => Ok(probe.connect((address, 9)).is_ok() && probe.local_addr()?.ip() == address),
        Err(cause) => match Errno::from_io_error(&cause) {
            Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT) => Ok(false),
            _ => Err(cause),
        },
    }
}
