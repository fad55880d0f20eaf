//! Where a cell's captured traffic goes: to its proxy, or on a paired machine to the tunnel that leads there.

use std::net::SocketAddr;
use std::sync::Arc;

use cellgate_policy_lang::Caller;
use cellgate_proxy::{Flow, Proxy};
use tokio::net::TcpStream;

pub(crate) trait Outlet: Send + Sync + 'static {
    /// Awaited before each connection is accepted.
    fn ready(&self) -> impl Future<Output = ()> + Send;
    fn connection(self: &Arc<Self>, caller: Caller, dialled: SocketAddr, stream: TcpStream);
    fn dns_connection(self: &Arc<Self>, stream: TcpStream);
    fn dns_query(&self, query: &[u8]) -> Option<Vec<u8>>;
    fn refused_datagram(&self, caller: Caller, destination: SocketAddr);
}

impl Outlet for Proxy {
    fn ready(&self) -> impl Future<Output = ()> + Send {
        Self::ready(self)
    }

    fn connection(self: &Arc<Self>, caller: Caller, dialled: SocketAddr, stream: TcpStream) {
        self.accept(Flow::new(caller, self.origin_at(dialled), stream));
    }

    fn dns_connection(self: &Arc<Self>, stream: TcpStream) {
        self.accept_dns(stream);
    }

    fn dns_query(&self, query: &[u8]) -> Option<Vec<u8>> {
        self.answer_dns(query)
    }

    fn refused_datagram(&self, caller: Caller, destination: SocketAddr) {
        self.record_refused_datagram(caller, self.origin_at(destination));
    }
}
