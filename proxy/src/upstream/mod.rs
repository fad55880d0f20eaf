//! Everything on the far side: resolving, dialling, verifying, and keeping connections for reuse.

mod dial;
mod handshake;
mod parent;
mod pool;
mod rewind;
mod send;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use cellgate_certs::Roots;
use cellgate_policy_lang::{Origin, ParentProxy, Policy, Scope};
use cellgate_vault_adapter::Vault;
use dial::Resolver;
pub(crate) use dial::admitted;
use handshake::TlsClients;
pub(crate) use pool::Lease;
use pool::{Lane, Pool};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::fault::Fault;
use crate::journal::Clearance;
use crate::tasks::Tasks;

/// For the lookup, the connection and the TLS handshake together. Nothing after them has a time limit.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// What a request needs of its connection.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum Wire {
    /// The origin picks HTTP/2 or HTTP/1.1.
    Tls,
    /// For an upgrade, which HTTP/2 lacks.
    TlsHttp1,
    PlainHttp1,
    PlainHttp2,
}

impl Wire {
    fn is_encrypted(self) -> bool {
        matches!(self, Self::Tls | Self::TlsHttp1)
    }
}

/// A TCP stream to an origin.
pub(crate) struct Dialled {
    pub(crate) stream: TcpStream,
    /// What the origin said in the same read as a parent proxy's answer.
    pub(crate) early: Bytes,
    /// Unknown through a parent proxy.
    address: Option<IpAddr>,
}

/// A stream dialled before its flow proved to be HTTP. Some servers accept only once, so it is not wasted.
pub(crate) struct Spare {
    dialled: Dialled,
    scope: Scope,
}

impl Dialled {
    pub(crate) fn spare(self, clearance: &Clearance) -> Spare {
        Spare { dialled: self, scope: clearance.permit().scope() }
    }
}

pub(crate) struct Upstreams {
    policy: Arc<Policy>,
    vault: Arc<Vault>,
    resolver: Resolver,
    tls: TlsClients,
    pool: Arc<Pool>,
    tasks: Tasks,
}

impl Upstreams {
    pub(crate) fn new(policy: Arc<Policy>, roots: Arc<Roots>, vault: Arc<Vault>, tasks: &Tasks) -> Self {
        Self {
            policy,
            vault,
            resolver: Resolver::new(),
            tls: TlsClients::new(roots),
            pool: Pool::new(tasks),
            tasks: tasks.clone(),
        }
    }

    pub(crate) fn parent_for(&self, origin: &Origin) -> Option<&ParentProxy> {
        let parent = self.policy.upstream().proxy()?;
        (!origin.host.is_owner_loopback() && !parent.is_bypassed_by(&origin.host)).then_some(parent)
    }

    /// The parent that is to read this request, as opposed to tunnelling it.
    pub(crate) fn forwarder_for(&self, origin: &Origin, wire: Wire) -> Option<&ParentProxy> {
        self.parent_for(origin).filter(|_| wire == Wire::PlainHttp1)
    }

    /// A byte stream to the cleared origin.
    pub(crate) async fn tunnel(&self, clearance: &Clearance) -> Result<Dialled, Fault> {
        let dialled = in_time(clearance, self.dial(clearance)).await?;
        clearance.reaches(dialled.address)?;
        Ok(dialled)
    }

    /// An HTTP connection to the cleared origin, verified if it is under TLS.
    pub(crate) async fn lease(
        &self,
        clearance: &Clearance,
        wire: Wire,
        spare: Option<Spare>,
    ) -> Result<Lease, Fault> {
        let lane = Lane { origin: clearance.origin().clone(), scope: clearance.permit().scope(), wire };
        let spare = spare
            .filter(|spare| spare.scope == lane.scope && self.forwarder_for(&lane.origin, wire).is_none());
        let lease = match spare {
            Some(spare) => self.pool.admit(
                lane,
                Box::pin(in_time(clearance, self.handshake(spare.dialled, clearance, wire))).await?,
            ),
            None => match self.pool.take(&lane) {
                Some(lease) => lease,
                None => Box::pin(in_time(clearance, self.connect(clearance, lane))).await?,
            },
        };
        clearance.reaches(lease.address)?;
        Ok(lease)
    }

    async fn connect(&self, clearance: &Clearance, lane: Lane) -> Result<Lease, Fault> {
        // A burst of first requests should share one HTTP/2 connection, not open one each.
        let _turn = self.pool.turn_to_dial(&lane).await;
        if let Some(lease) = self.pool.take(&lane) {
            return Ok(lease);
        }
        let dialled = match self.forwarder_for(&lane.origin, lane.wire) {
            Some(parent) => dial::parent(&self.resolver, clearance, parent).await?,
            None => self.dial(clearance).await?,
        };
        let connection = self.handshake(dialled, clearance, lane.wire).await?;
        Ok(self.pool.admit(lane, connection))
    }

    async fn dial(&self, clearance: &Clearance) -> Result<Dialled, Fault> {
        let Some(proxy) = self.parent_for(clearance.origin()) else {
            return dial::origin(&self.resolver, clearance).await;
        };
        let authorization = self.vault.parent_authorization().await?;
        parent::tunnel(
            dial::parent(&self.resolver, clearance, proxy).await?,
            clearance.origin(),
            authorization,
        )
        .await
    }
}

async fn in_time<T>(clearance: &Clearance, work: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
    timeout(CONNECT_TIMEOUT, work).await.unwrap_or_else(|_| {
        Err(Fault::unreachable(clearance.origin(), format_args!("no connection in {CONNECT_TIMEOUT:?}")))
    })
}
