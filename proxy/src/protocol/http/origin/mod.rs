//! The cell's HTTP client: connections to origins, kept for reuse. Nothing else sends a cell's request.

mod handshake;
mod pool;
mod pulse;
mod rewind;
mod send;

use std::sync::Arc;
use std::time::Instant;

use cellgate_policy_lang::ParentProxy;

pub(super) use self::pool::Lease;
use self::pool::{Lessons, Pool, PoolKey};
pub(super) use self::rewind::Uploading;
pub(super) use self::send::{Failed, Sent};
use crate::checkpoint::{Bound, Clearance, Fault, Tasks};
use crate::net::{Dialler, Spare, in_time};

/// What a request needs of its connection.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) enum Transport {
    /// The origin picks HTTP/2 or HTTP/1.1.
    Tls,
    /// The same, but apart from the requests for which an origin has demanded HTTP/1.1.
    TlsGrpc,
    /// For an upgrade, which HTTP/2 lacks.
    TlsHttp1,
    PlainHttp1,
    PlainHttp2,
}

impl Transport {
    fn is_encrypted(self) -> bool {
        matches!(self, Self::Tls | Self::TlsGrpc | Self::TlsHttp1)
    }

    /// The parent that is to read the request, as opposed to tunnelling it.
    pub(super) fn forwarder(self, clearance: &Clearance) -> Option<&ParentProxy> {
        clearance.snapshot().parent_for(clearance.origin()).filter(|_| self == Self::PlainHttp1)
    }
}

pub(super) struct Origins {
    dialler: Arc<Dialler>,
    pool: Arc<Pool>,
    tasks: Tasks,
}

impl Origins {
    pub(super) fn new(dialler: Arc<Dialler>, tasks: &Tasks) -> Self {
        Self { dialler, pool: Pool::new(tasks), tasks: tasks.clone() }
    }

    pub(super) fn forget(&self) {
        self.pool.clear();
    }

    /// An HTTP connection to the cleared origin, verified if it is under TLS. A kept one will do if the origin has
    /// spoken on it since `heard_since`.
    pub(super) async fn lease(
        &self,
        clearance: &Clearance,
        transport: Transport,
        spare: Option<Spare>,
        heard_since: Option<Instant>,
    ) -> Result<Lease, Fault> {
        let origin = clearance.origin();
        let shows_one = clearance.terms().certificate_grant().is_some();
        let identity = if shows_one { Box::pin(Bound::client_certificate(clearance)).await? } else { None };
        let key = PoolKey {
            origin: origin.clone(),
            scope: clearance.terms().scope(),
            transport,
            width: clearance.width(),
            certificate: identity.and_then(|it| it.cert.first().cloned()),
        };
        let spare = spare
            .filter(|_| transport.forwarder(clearance).is_none())
            .and_then(|spare| spare.claim(clearance));
        let lease = match spare {
            Some(dialled) => self.pool.admit(
                key,
                Box::pin(in_time(origin, self.handshake(dialled, clearance, transport, Lessons::default())))
                    .await?,
            ),
            None => match self.pool.take(&key, heard_since) {
                Some(lease) => lease,
                None => Box::pin(in_time(origin, self.connect(clearance, key, heard_since))).await?,
            },
        };
        clearance.reaches(lease.link.address)?;
        Ok(lease)
    }

    async fn connect(
        &self,
        clearance: &Clearance,
        key: PoolKey,
        heard_since: Option<Instant>,
    ) -> Result<Lease, Fault> {
        // A burst of first requests should share one HTTP/2 connection, not open one each.
        let _turn = self.pool.turn_to_dial(&key).await;
        if let Some(lease) = self.pool.take(&key, heard_since) {
            return Ok(lease);
        }
        let (transport, lessons) = (key.transport, self.pool.make_way(&key));
        let dialled = match transport.forwarder(clearance) {
            Some(parent) => self.dialler.dial_parent(clearance, parent).await?,
            None => self.dialler.dial(clearance).await?,
        };
        let link = self.handshake(dialled, clearance, transport, lessons).await?;
        Ok(self.pool.admit(key, link))
    }
}
