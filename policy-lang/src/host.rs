//! Destinations, each in its one spelling: what a policy matches is what gets dialled.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;

use crate::printable;

const OWNER_LOOPBACK: &str = "host.cellgate.internal";
const ITSELF: &str = "cellgate.internal";
const MAX_NAME_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// A host and a TCP port.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Origin {
    /// The name or address that the program dialled.
    pub host: Host,
    /// The port that it dialled.
    pub port: u16,
}

/// A DNS name or an IP address.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub enum Host {
    /// A name, not yet resolved.
    Name(DnsName),
    /// A bare address.
    Address(Address),
}

/// A name in lower-case ASCII, with no trailing dot. Cheap to clone.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct DnsName(Arc<str>);

/// An IP address. IPv4-mapped IPv6 is held as IPv4.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Address(IpAddr);

/// Text that is neither a DNS name nor an IP address.
#[derive(Clone, Debug, Eq, PartialEq, thiserror::Error)]
#[error("`{0}` is not a host; write a name such as api.example.com, or an IP address")]
pub struct InvalidHost(String);

impl Host {
    /// `host.cellgate.internal`.
    pub fn owner_loopback() -> Self {
        Self::Name(DnsName(OWNER_LOOPBACK.into()))
    }

    /// Whether this is `cellgate.internal`, where cellgate itself answers.
    pub fn is_cellgate(&self) -> bool {
        matches!(self, Self::Name(name) if name.as_str() == ITSELF)
    }

    /// Whether this is `host.cellgate.internal`, the owner's loopback. No wildcard allows it.
    pub fn is_owner_loopback(&self) -> bool {
        matches!(self, Self::Name(name) if name.as_str() == OWNER_LOOPBACK)
    }
}

impl FromStr for Host {
    type Err = InvalidHost;

    fn from_str(text: &str) -> Result<Self, InvalidHost> {
        if let Ok(ip) = text.parse::<Ipv6Addr>() {
            return Ok(IpAddr::from(ip).into());
        }
        let invalid = || InvalidHost(printable(text).into_owned());
        // The URL parser would decode an escape that an origin reading the same text would not.
        if text.contains('%') {
            return Err(invalid());
        }
        // Clients read `0x7f.1` as an address, so it must never pass as a name.
        match url::Host::parse(text).map_err(|_| invalid())? {
            url::Host::Domain(ascii) => DnsName::from_ascii(&ascii).map(Self::Name).ok_or_else(invalid),
            url::Host::Ipv4(ip) => Ok(IpAddr::from(ip).into()),
            url::Host::Ipv6(ip) => Ok(IpAddr::from(ip).into()),
        }
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        Self::Address(Address(ip.to_canonical()))
    }
}

impl DnsName {
    fn from_ascii(ascii: &str) -> Option<Self> {
        let name = ascii.strip_suffix('.').unwrap_or(ascii);
        let is_label = |label: &str| {
            (1..=MAX_LABEL_BYTES).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
        };
        (name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label)).then(|| Self(name.into()))
    }

    /// The name's one spelling.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Address {
    /// The address itself.
    pub fn ip(&self) -> IpAddr {
        self.0
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Host::Address(Address(IpAddr::V6(ip))) => write!(f, "[{ip}]:{}", self.port),
            host => write!(f, "{host}:{}", self.port),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.0.fmt(f),
        }
    }
}

impl fmt::Display for DnsName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
