//! Which addresses are globally reachable, after IANA's special-purpose registries of 2025-10-09.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv4Net, Ipv6Net};

/// The well-known NAT64 prefix. An IPv6-only network reaches all of IPv4 through it.
const NAT64: IpNet = v6([0x64, 0xff9b, 0, 0], 96);

/// The only IPv6 block that is allocated for global unicast.
const GLOBAL_UNICAST: IpNet = v6([0x2000, 0, 0, 0], 3);

/// Narrower blocks come before the blocks that hold them.
const SPECIAL: [(IpNet, &str); 25] = [
    (v4([0, 0, 0, 0], 8), "local"),
    (v4([10, 0, 0, 0], 8), "private"),
    (v4([100, 64, 0, 0], 10), "carrier-grade NAT"),
    (v4([127, 0, 0, 0], 8), "loopback"),
    (v4([169, 254, 0, 0], 16), "link-local"),
    (v4([172, 16, 0, 0], 12), "private"),
    (v4([192, 0, 0, 0], 24), "reserved"),
    (v4([192, 0, 2, 0], 24), "documentation"),
    (v4([192, 88, 99, 0], 24), "6to4 relay"),
    (v4([192, 168, 0, 0], 16), "private"),
    (v4([198, 18, 0, 0], 15), "benchmarking or VPN"),
    (v4([198, 51, 100, 0], 24), "documentation"),
    (v4([203, 0, 113, 0], 24), "documentation"),
    (v4([224, 0, 0, 0], 4), "multicast"),
    (v4([240, 0, 0, 0], 4), "reserved"),
    (IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::LOCALHOST, 128)), "loopback"),
    (v6([0x64, 0xff9b, 1, 0], 48), "local NAT64"),
    (v6([0x2001, 0, 0, 0], 32), "Teredo"),
    (v6([0x2001, 0, 0, 0], 23), "reserved"),
    (v6([0x2001, 0xdb8, 0, 0], 32), "documentation"),
    (v6([0x2002, 0, 0, 0], 16), "6to4"),
    (v6([0x3fff, 0, 0, 0], 20), "documentation"),
    (v6([0xfc00, 0, 0, 0], 7), "private"),
    (v6([0xfe80, 0, 0, 0], 10), "link-local"),
    (v6([0xff00, 0, 0, 0], 8), "multicast"),
];

/// Globally reachable, though inside a special block.
const EXCEPTIONS: [IpNet; 9] = [
    v4([192, 0, 0, 9], 32),
    v4([192, 0, 0, 10], 32),
    ietf_anycast(1),
    ietf_anycast(2),
    ietf_anycast(3),
    v6([0x2001, 3, 0, 0], 32),
    v6([0x2001, 4, 0x112, 0], 48),
    v6([0x2001, 0x20, 0, 0], 28),
    v6([0x2001, 0x30, 0, 0], 28),
];

impl crate::Address {
    /// Whether a cell could reach it without a rule's `addresses`.
    pub fn is_globally_reachable(&self) -> bool {
        purpose(self.ip()).is_none()
    }
}

/// What `ip` is set aside for, or `None` if it is globally reachable.
pub(crate) fn purpose(ip: IpAddr) -> Option<&'static str> {
    let ip = final_destination(ip);
    if EXCEPTIONS.iter().any(|block| block.contains(&ip)) {
        return None;
    }
    match SPECIAL.iter().find(|(block, _)| block.contains(&ip)) {
        Some((_, purpose)) => Some(purpose),
        None => (ip.is_ipv6() && !GLOBAL_UNICAST.contains(&ip)).then_some("reserved"),
    }
}

/// Where packets sent to `ip` end up: a mapped or NAT64 address stands for the IPv4 address in it.
pub(crate) fn final_destination(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V6(v6) if NAT64.contains(&ip) => {
            let [.., a, b, c, d] = v6.octets();
            IpAddr::from([a, b, c, d])
        }
        _ => ip.to_canonical(),
    }
}

/// Whether `network` is one address or lies within one special block, unlike `0.0.0.0/0`.
pub(crate) fn is_deliberate(network: &IpNet) -> bool {
    network.prefix_len() == network.max_prefix_len()
        || SPECIAL.iter().any(|(block, _)| block.contains(network))
}

const fn v4([a, b, c, d]: [u8; 4], prefix: u8) -> IpNet {
    IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), prefix))
}

const fn v6([a, b, c, d]: [u16; 4], prefix: u8) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(a, b, c, d, 0, 0, 0, 0), prefix))
}

const fn ietf_anycast(last: u16) -> IpNet {
    IpNet::V6(Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 1, 0, 0, 0, 0, 0, last), 128))
}
