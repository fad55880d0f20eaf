//! Opens the owner's connections, to anywhere but a cloud's metadata service.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::task::{Context, Poll};

use cellgate_policy_lang::Host;
use http::Uri;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tower_service::Service;

use crate::{BoxError, BoxFuture};

/// The metadata services that are not link-local: Alibaba's, Azure's host agent, AWS's and Google's.
const METADATA: [IpAddr; 5] = [
    IpAddr::V4(Ipv4Addr::new(100, 100, 100, 200)),
    IpAddr::V4(Ipv4Addr::new(168, 63, 129, 16)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
    IpAddr::V6(Ipv6Addr::new(0xfd20, 0xce, 0, 0, 0, 0, 0, 0x254)),
];

#[derive(Clone)]
pub(super) struct Dialler;

impl Service<Uri> for Dialler {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        Box::pin(async move {
            let authority = target.authority().map_or("", |authority| authority.as_str());
            let addresses: Vec<_> = lookup_host(authority).await?.collect();
            addresses.iter().try_for_each(|address| refuse_metadata(address.ip()))?;
            #[expect(
                clippy::disallowed_methods,
                reason = "the owner's traffic, to an address the owner chose"
            )]
            TcpStream::connect(addresses.as_slice()).await.map(TokioIo::new)
        })
    }
}

/// The scheme, host and port of `url`, with the port spelled out.
pub(super) fn with_port(url: &Uri) -> Result<Uri, BoxError> {
    let (scheme, host) = url.scheme_str().zip(url.host()).ok_or("not an absolute URL")?;
    let port = url.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
    Ok(format!("{scheme}://{host}:{port}").parse()?)
}

/// A parent proxy's loopback is not the owner's.
pub(super) fn is_local(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str() == "localhost",
        Host::Address(address) => address.ip().is_loopback(),
    }
}

/// Covers a request through a parent proxy too, where no name is resolved here.
pub(super) fn refuse_metadata_host(host: &Host) -> io::Result<()> {
    match host {
        Host::Address(address) => refuse_metadata(address.ip()),
        Host::Name(_) => Ok(()),
    }
}

fn refuse_metadata(address: IpAddr) -> io::Result<()> {
    let address = address.to_canonical();
    let is_link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    if is_link_local || METADATA.contains(&address) {
        return Err(io::Error::other(format!("{address} is a link-local or cloud metadata address")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::refuse_metadata;

    #[test]
    fn metadata_addresses_are_refused_and_private_ones_are_not() {
        let is_refused = |address: &str| refuse_metadata(address.parse().unwrap()).is_err();

        for address in
            ["169.254.169.254", "::ffff:169.254.170.2", "fd00:ec2::254", "100.100.100.200", "fe80::1"]
        {
            assert!(is_refused(address), "{address}");
        }
        for address in ["127.0.0.1", "10.0.0.8", "fd00::8", "203.0.113.8"] {
            assert!(!is_refused(address), "{address}");
        }
    }
}
