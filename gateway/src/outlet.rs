//! Where a cell's captured traffic goes: to its proxy, or on a paired machine to the tunnel that leads there.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use cellgate_policy_lang::{Caller, Origin};
use cellgate_proxy::{Flow, Proxy};
use tokio::net::TcpStream;

use crate::visitors::VisitReport;

/// Takes all that crosses one cell's wall.
pub trait Outlet: Send + Sync + 'static {
    /// Awaited before each connection is accepted.
    fn ready(&self) -> impl Future<Output = ()> + Send;
    /// A connection that the cell made. `guest` is its sender, behind an interface.
    fn connection(
        self: &Arc<Self>,
        guest: Option<IpAddr>,
        caller: Caller,
        dialled: SocketAddr,
        stream: TcpStream,
    );
    /// One to a port of its `localhost` that stands for the owner's.
    fn forwarded(self: &Arc<Self>, caller: Caller, origin: Origin, stream: TcpStream);
    /// A connection to the cell's resolver.
    fn dns_connection(self: &Arc<Self>, stream: TcpStream);
    /// Gives the reply, if there is one.
    fn dns_query(&self, query: &[u8]) -> Option<Vec<u8>>;
    /// A packet that the cell's kernel rules refused.
    fn refused_datagram(&self, guest: Option<IpAddr>, caller: Caller, destination: SocketAddr);
    /// Whether the cell is cut off, so that its published ports serve nobody.
    fn is_cut_off(&self) -> bool;
    /// Records a visit to a published port, and only then runs `relay`, until it ends or the cell is cut off.
    fn visit(&self, port: u16, relay: impl Future + Send) -> impl Future<Output = ()> + Send;
    /// Records a visit that was turned away, and says whether it could.
    fn refused_visit(&self, visit: VisitReport) -> impl Future<Output = bool> + Send;
}

impl Outlet for Proxy {
    fn ready(&self) -> impl Future<Output = ()> + Send {
        Self::ready(self)
    }

    fn connection(
        self: &Arc<Self>,
        guest: Option<IpAddr>,
        caller: Caller,
        dialled: SocketAddr,
        stream: TcpStream,
    ) {
        self.accept(Flow::new(caller, self.origin_at(dialled), stream).by_guest(guest));
    }

    fn forwarded(self: &Arc<Self>, caller: Caller, origin: Origin, stream: TcpStream) {
        self.accept(Flow::new(caller, origin, stream));
    }

    fn dns_connection(self: &Arc<Self>, stream: TcpStream) {
        self.accept_dns(stream);
    }

    fn dns_query(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.answer_dns(query)
    }

    fn refused_datagram(&self, guest: Option<IpAddr>, caller: Caller, destination: SocketAddr) {
        self.record_refused_datagram(guest, caller, self.origin_at(destination));
    }

    fn is_cut_off(&self) -> bool {
        self.is_revoked()
    }

    async fn visit(&self, port: u16, relay: impl Future + Send) {
        if let Some(visit) = self.clear_visit(port).await {
            visit.run(async { drop(relay.await) }).await;
        }
    }

    async fn refused_visit(&self, visit: VisitReport) -> bool {
        let Some((reason, detail)) = visit.refusal() else { return false };
        self.refuse_visit(visit.port, reason, detail).await.is_ok()
    }
}
