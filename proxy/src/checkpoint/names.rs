//! Checks that a client names, in its TLS and in its requests, the host that it dialled.

use cellgate_policy_lang::{Host, Origin};
use http::uri::Authority;

use super::Fault;

/// Proof that the client's TLS asked for this host.
pub(crate) struct Sni(Host);

/// Proof that a request's `Host`, and its target if that has one, name this host and its port.
pub(crate) struct HostHeader(Host);

impl Sni {
    pub(super) fn host(&self) -> &Host {
        &self.0
    }

    /// `None` if the client named no host. TLS has no way to name an address, so there none is needed,
    /// nor through a forwarded port, which may have been dialled as 127.0.0.1.
    pub(crate) fn check(server_name: Option<&str>, origin: &Origin) -> Result<Option<Self>, Fault> {
        match server_name {
            None if matches!(origin.host, Host::Name(_)) && !origin.host.is_owner_loopback() => Ok(None),
            Some(name) if is_forwarded_name(name, origin) => Ok(Some(Self(origin.host.clone()))),
            Some(name) if name.parse::<Host>().ok().as_ref() != Some(&origin.host) => {
                Err(Fault::host_mismatch(origin, &format!("TLS server name, {name},")))
            }
            _ => Ok(Some(Self(origin.host.clone()))),
        }
    }
}

impl HostHeader {
    pub(super) fn host(&self) -> &Host {
        &self.0
    }

    /// `authorities` are all that the request gives.
    pub(crate) fn check<'a>(
        mut authorities: impl Iterator<Item = &'a [u8]>,
        origin: &Origin,
    ) -> Result<Self, Fault> {
        if !authorities.all(|authority| names(authority, origin)) {
            return Err(Fault::host_mismatch(origin, "Host header or request target"));
        }
        Ok(Self(origin.host.clone()))
    }
}

/// Through a forwarded port, a client knows the owner's loopback by the names that it has there too.
fn is_forwarded_name(name: &str, origin: &Origin) -> bool {
    origin.host.is_owner_loopback()
        && ["localhost", "127.0.0.1", "[::1]"].iter().any(|own| name.eq_ignore_ascii_case(own))
}

/// Only spellings that every server reads alike: no userinfo, escapes, or odd forms of an address.
fn names(authority: &[u8], origin: &Origin) -> bool {
    let Ok(authority) = Authority::try_from(authority) else { return false };
    let host = authority.host();
    let same_port = match authority.as_str().strip_prefix(host) {
        Some("") => true,
        Some(port) => port
            .strip_prefix(':')
            .is_some_and(|port| !port.starts_with('+') && port.parse() == Ok(origin.port)),
        None => false,
    };
    same_port
        && match &origin.host {
            _ if is_forwarded_name(host, origin) => true,
            Host::Name(name) => host.strip_suffix('.').unwrap_or(host).eq_ignore_ascii_case(name.as_str()),
            Host::Address(address) => host
                .trim_matches(['[', ']'])
                .parse::<std::net::IpAddr>()
                .is_ok_and(|ip| ip.to_canonical() == address.ip()),
        }
}
