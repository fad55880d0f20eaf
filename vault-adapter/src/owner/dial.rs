//! The owner's dialler, with the one rule for parent proxies.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use cellgate_policy_lang::{Host, ParentProxy};
use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpStream, lookup_host};
use tokio::task::JoinSet;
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

const HEAD_START: Duration = Duration::from_millis(250);

/// Gives the parent proxy's `Proxy-Authorization`, which may have to be fetched.
pub(crate) type Login = Arc<dyn Fn() -> BoxFuture<'static, Result<HeaderValue, BoxError>> + Send + Sync>;

/// Opens every connection that is the owner's and not a cell's: directly, or by CONNECT through a parent proxy.
#[derive(Clone)]
pub struct OwnerDialler {
    parent: Parent,
    /// A store's address can come from a key file or a variable, and its answer goes into requests.
    pub(super) refuses_metadata: bool,
}

#[derive(Clone)]
enum Parent {
    OfPolicy(Option<ParentProxy>, Option<Login>),
    OfEnvironment,
}

#[derive(Clone)]
struct Direct {
    refuses_metadata: bool,
}

impl OwnerDialler {
    /// For a machine that has no policy: its parent is what `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY` say.
    pub fn of_environment() -> Self {
        Self { parent: Parent::OfEnvironment, refuses_metadata: false }
    }

    pub(crate) fn of_policy(parent: Option<&ParentProxy>, login: Option<Login>) -> Self {
        Self { parent: Parent::OfPolicy(parent.cloned(), login), refuses_metadata: false }
    }

    /// The parent proxy that its policy names.
    pub fn parent(&self) -> Option<&ParentProxy> {
        let Parent::OfPolicy(parent, _) = &self.parent else { return None };
        parent.as_ref()
    }

    /// A TCP stream to the host and port of `url`.
    pub async fn dial(&self, url: &Uri) -> Result<TcpStream, BoxError> {
        let (target, mut direct) = (with_port(url)?, Direct { refuses_metadata: self.refuses_metadata });
        let host: Host = target.host().ok_or("not an absolute URL")?.parse()?;
        // Here too, since no name is resolved on the way through a parent.
        if let (Host::Address(address), true) = (&host, self.refuses_metadata) {
            refuse_metadata(address.ip())?;
        }
        let Some((parent, login)) = self.parent_for(&target, &host).await? else {
            return Ok(direct.call(target).await?.into_inner());
        };
        #[expect(clippy::disallowed_types, reason = "the owner's dialler opens its tunnel")]
        let mut tunnel = hyper_util::client::legacy::connect::proxy::Tunnel::new(parent, direct);
        if let Some(login) = login {
            tunnel = tunnel.with_auth(login);
        }
        let tunnelled = tunnel.call(target).await;
        Ok(tunnelled
            .map_err(|cause| format!("the parent proxy: {}", super::with_causes(&cause)))?
            .into_inner())
    }

    async fn parent_for(
        &self,
        target: &Uri,
        host: &Host,
    ) -> Result<Option<(Uri, Option<HeaderValue>)>, BoxError> {
        match &self.parent {
            Parent::OfPolicy(Some(parent), login) if !parent.is_bypassed_by(host) && !is_local(host) => {
                let login = match login {
                    Some(login) => Some(login().await?),
                    None => None,
                };
                Ok(Some((format!("http://{}", parent.origin()).parse()?, login)))
            }
            Parent::OfPolicy(..) => Ok(None),
            Parent::OfEnvironment => match Matcher::from_env().intercept(target) {
                Some(parent) if parent.uri().scheme_str() != Some("http") => {
                    Err("HTTPS_PROXY or ALL_PROXY must be an http:// URL".into())
                }
                Some(parent) => Ok(Some((with_port(parent.uri())?, parent.basic_auth().cloned()))),
                None => Ok(None),
            },
        }
    }
}

impl Service<Uri> for Direct {
    type Response = TokioIo<TcpStream>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, target: Uri) -> Self::Future {
        let refuses_metadata = self.refuses_metadata;
        Box::pin(async move {
            let authority = target.authority().map_or("", |authority| authority.as_str());
            let addresses: Vec<_> = lookup_host(authority).await?.collect();
            addresses
                .iter()
                .filter(|_| refuses_metadata)
                .try_for_each(|address| refuse_metadata(address.ip()))?;
            let stream = first_to_answer(addresses).await?;
            stream.set_nodelay(true)?;
            Ok(TokioIo::new(stream))
        })
    }
}

/// An address that is silent, as IPv6 is on some networks, does not keep the next from being tried.
async fn first_to_answer(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let (mut untried, mut attempts) = (addresses.into_iter(), JoinSet::new());
    let mut failure = io::Error::other("the name has no address");
    loop {
        if let Some(address) = untried.next() {
            #[expect(clippy::disallowed_methods, reason = "this is the owner's dialler")]
            attempts.spawn(TcpStream::connect(address));
        }
        tokio::select! {
            ended = attempts.join_next() => match ended.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(cause)) => failure = cause,
                None => return Err(failure),
            },
            () = tokio::time::sleep(HEAD_START), if untried.len() > 0 => {}
        }
    }
}

/// The scheme, host and port of `url`, with the port spelled out.
fn with_port(url: &Uri) -> Result<Uri, BoxError> {
    let (scheme, host) = url.scheme_str().zip(url.host()).ok_or("not an absolute URL")?;
    let port = url.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
    Ok(format!("{scheme}://{host}:{port}").parse()?)
}

/// A parent proxy's loopback is not the owner's.
fn is_local(host: &Host) -> bool {
    match host {
        Host::Name(name) => name.as_str() == "localhost",
        Host::Address(address) => address.ip().is_loopback(),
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
