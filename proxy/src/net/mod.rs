//! Streams, on both sides: what a client's first bytes say, and from a [`Clearance`] to a verified origin.

mod dial;
mod flow;
mod liveness;
mod opening;
mod parent;
mod throttle;
mod tls;

use std::net::IpAddr;
use std::time::Duration;

use bytes::Bytes;
use cellgate_policy_lang::{Origin, ParentProxy, Scope};
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::dial::Resolver;
pub(crate) use self::flow::{Client, Duplex, Stream, close_in_order, read_held};
pub use self::flow::{Flow, Tunnel};
pub use self::liveness::delivered;
pub(crate) use self::liveness::{Watch, Watched, keep_alive};
pub(crate) use self::opening::{Opening, read as read_opening, wait_for_first_bytes};
pub(crate) use self::parent::refused as refused_by_parent;
pub(crate) use self::throttle::Throttled;
pub(crate) use self::tls::{no_tls_for_login, tls_fault, verify};
use crate::checkpoint::{Clearance, Fault, Transfer};

/// For the lookup, the connection and the TLS handshake together. Nothing after them has a time limit.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// The cell's dialler. Nothing else opens a connection on a cell's behalf.
pub(crate) struct Dialler {
    resolver: Resolver,
}

/// A TCP stream to an origin.
pub(crate) struct Dialled {
    pub(crate) stream: TcpStream,
    /// What the origin said in the same read as a parent proxy's answer.
    pub(crate) early: Bytes,
    /// Unknown through a parent proxy.
    pub(crate) address: Option<IpAddr>,
}

/// A stream dialled for one protocol, before its client proved to speak another. Some servers accept only once,
/// so it is not wasted.
pub(crate) struct Spare {
    dialled: Dialled,
    scope: Scope,
}

impl Dialler {
    pub(crate) fn new() -> Self {
        Self { resolver: Resolver::new() }
    }

    /// A byte stream to the cleared origin, through the parent proxy if that is the way.
    pub(crate) async fn dial(&self, clearance: &Clearance) -> Result<Dialled, Fault> {
        let Some(proxy) = clearance.snapshot().parent_for(clearance.origin()) else {
            return dial::origin(&self.resolver, clearance).await;
        };
        let authorization = clearance.snapshot().vault.parent_authorization().await?;
        parent::tunnel(self.dial_parent(clearance, proxy).await?, clearance.origin(), authorization).await
    }

    /// A stream to the parent proxy itself, for a request that it is to read.
    pub(crate) async fn dial_parent(
        &self,
        clearance: &Clearance,
        parent: &ParentProxy,
    ) -> Result<Dialled, Fault> {
        dial::parent(&self.resolver, clearance, parent).await
    }
}

impl Dialled {
    pub(crate) fn spare(self, transfer: &Transfer) -> Spare {
        Spare { dialled: self, scope: transfer.terms().scope() }
    }
}

impl Spare {
    /// `None` unless it was dialled on the same terms.
    pub(crate) fn claim(self, clearance: &Clearance) -> Option<Dialled> {
        (self.scope == clearance.terms().scope()).then_some(self.dialled)
    }
}

/// Gives up on `connecting` if it takes too long.
pub(crate) async fn in_time<T>(
    origin: &Origin,
    connecting: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    timeout(CONNECT_TIMEOUT, connecting).await.unwrap_or_else(|_| {
        Err(Fault::unreachable(origin, format_args!("no connection in {CONNECT_TIMEOUT:?}")))
    })
}
