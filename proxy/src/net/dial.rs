//! The only code that resolves a name or opens a connection for a cell.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Destination, Host, Origin, ParentProxy};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::{Dialled, keep_alive};
use crate::checkpoint::{Clearance, Fault, admitted};

/// How long one address may stay silent before the next is tried beside it (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
/// Each lookup holds a thread that other cells share, and one that hangs cannot be cancelled.
const MAX_LOOKUPS: usize = 64;

/// Resolves once, and dials only those of the addresses that the terms admit.
pub(super) async fn origin(resolver: &Resolver, clearance: &Clearance) -> Result<Dialled, Fault> {
    let origin = clearance.origin();
    let unreachable = |cause: io::Error| Fault::unreachable(origin, cause);
    let destinations = admitted(clearance.terms(), &resolver.resolve(origin).await.map_err(unreachable)?)?;
    let stream =
        first_to_answer(destinations.iter().map(Destination::socket_addr)).await.map_err(unreachable)?;
    Ok(Dialled { address: stream.peer_addr().ok().map(|peer| peer.ip()), stream, early: Bytes::new() })
}

/// The owner named the parent, so its address needs no guard.
pub(super) async fn parent(
    resolver: &Resolver,
    clearance: &Clearance,
    parent: &ParentProxy,
) -> Result<Dialled, Fault> {
    let proxy = parent.origin();
    let connect = async {
        first_to_answer(
            resolver.resolve(proxy).await?.into_iter().map(|address| (address, proxy.port).into()),
        )
        .await
    };
    let stream = connect.await.map_err(|cause| {
        Fault::unreachable(
            clearance.origin(),
            format_args!("the parent proxy {proxy} is out of reach: {cause}"),
        )
    })?;
    Ok(Dialled { stream, early: Bytes::new(), address: None })
}

/// Asks the system's resolver, so that hosts files, VPN split DNS and NSS modules all apply.
pub(super) struct Resolver(Arc<Semaphore>);

impl Resolver {
    pub(super) fn new() -> Self {
        Self(Arc::new(Semaphore::new(MAX_LOOKUPS)))
    }

    async fn resolve(&self, origin: &Origin) -> io::Result<Vec<IpAddr>> {
        let name = match &origin.host {
            host if host.is_owner_loopback() => {
                return Ok(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]);
            }
            Host::Address(address) => return Ok(vec![address.ip()]),
            Host::Name(name) => name.clone(),
        };
        let turn = Arc::clone(&self.0).acquire_owned().await.map_err(io::Error::other)?;
        let look_up = move || {
            let _turn = turn;
            Ok((name.as_str(), 0).to_socket_addrs()?.map(|found| found.ip()).collect())
        };
        tokio::task::spawn_blocking(look_up).await?
    }
}

async fn first_to_answer(addresses: impl ExactSizeIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut waiting = alternating_families(addresses).into_iter();
    let mut attempts = JoinSet::new();
    let mut failure = None;
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(connect(address));
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(cause)) => failure = failure.or(Some(cause)),
                None => return Err(failure.unwrap_or_else(|| io::Error::other("the name has no address"))),
            },
            () = tokio::time::sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}

/// Keeps the resolver's first choice first, so that a broken family costs one stagger and not one an address.
fn alternating_families(addresses: impl Iterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut seen = [0, 0];
    let mut ranked: Vec<(u32, SocketAddr)> = addresses
        .map(|address| {
            let [v4, v6] = &mut seen;
            let rank = if address.is_ipv4() { v4 } else { v6 };
            *rank += 1;
            (*rank, address)
        })
        .collect();
    ranked.sort_by_key(|&(rank, _)| rank);
    ranked.into_iter().map(|(_, address)| address).collect()
}

async fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    #[expect(clippy::disallowed_methods, reason = "this is the cell's dialler")]
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    keep_alive(&stream)?;
    Ok(stream)
}
