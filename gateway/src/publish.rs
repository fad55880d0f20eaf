//! Makes ports of the cell's loopback reachable on the host's, for a development server or a login callback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::Inbound;
use cellgate_policy_lang::CellSettings;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::error::{GatewayError, Problem};
use crate::outlet::Outlet;
use crate::port;
use crate::visitors::{RefusalLimit, VisitRefusal, require_owner};

/// `localhost` means either, to the visitor and to the server alike.
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const MAX_VISITORS: usize = 256;

/// Ports that are bound, and not yet served.
pub(crate) struct PublishedPorts {
    listeners: Vec<(u16, TcpListener)>,
    serves_all_users: bool,
}

/// Ports that are being served.
pub(crate) struct Published {
    ports: JoinSet<()>,
    closing: CancellationToken,
}

impl PublishedPorts {
    /// Call inside the runtime.
    pub(crate) fn bind(settings: &CellSettings) -> Result<Self, GatewayError> {
        let mut listeners = Vec::new();
        for (&port, address) in
            settings.publish().iter().flat_map(|port| LOOPBACKS.map(|address| (port, address)))
        {
            match port::bind((address, port).into()) {
                Ok(listener) => listeners.push((port, listener)),
                // The host has no IPv6.
                Err(cause) if address.is_ipv6() && cause.kind() != io::ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Problem::Publish { port, cause }.into()),
            }
        }
        Ok(Self { listeners, serves_all_users: settings.publish_to_all_users() })
    }

    pub(crate) fn serve(self, cell: &Inbound, outlet: &Arc<impl Outlet>) -> Published {
        let Self { listeners, serves_all_users } = self;
        let (closing, refusals) = (CancellationToken::new(), RefusalLimit::default());
        let serve = |(number, listener)| {
            let (cell, outlet, refusals) = (cell.clone(), Arc::clone(outlet), refusals.clone());
            Arc::new(Port { number, cell, serves_all_users, outlet, refusals })
                .serve(listener, closing.clone())
        };
        Published { ports: listeners.into_iter().map(serve).collect(), closing }
    }
}

impl Published {
    /// Gives what the cell sent last, such as the page that ends a login, time to arrive.
    pub(crate) async fn close(self, grace: Duration) {
        self.closing.cancel();
        let _cut_short = tokio::time::timeout(grace, self.ports.join_all()).await;
    }
}

struct Port<O> {
    number: u16,
    cell: Inbound,
    serves_all_users: bool,
    outlet: Arc<O>,
    refusals: RefusalLimit,
}

impl<O: Outlet> Port<O> {
    async fn serve(self: Arc<Self>, listener: TcpListener, closing: CancellationToken) {
        let mut visits = JoinSet::new();
        while let Some((visitor, _)) = closing.run_until_cancelled(port::accept(&listener)).await {
            while visits.try_join_next().is_some() {}
            // Until the stream has ended well, closing it is a reset: a broken one must not look complete.
            let will_reset = visitor.set_zero_linger().is_ok();
            match self.check(&visitor).await {
                Err(why) => self.refusals.record(self.number, why, |it| self.outlet.refused_visit(it)).await,
                Ok(()) if will_reset && visits.len() < MAX_VISITORS => {
                    let port = Arc::clone(&self);
                    visits.spawn(async move { port.outlet.visit(port.number, port.relay(visitor)).await });
                }
                Ok(()) => {}
            }
        }
        visits.join_all().await;
    }

    async fn check(&self, visitor: &TcpStream) -> Result<(), VisitRefusal> {
        if self.outlet.is_cut_off() {
            return Err(VisitRefusal::Revoked);
        }
        if self.serves_all_users { Ok(()) } else { require_owner(visitor).await }
    }

    async fn relay(&self, mut visitor: TcpStream) -> io::Result<()> {
        let mut server = self.connect().await?;
        server.set_zero_linger()?;
        [&visitor, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut visitor, &mut server).await?;
        Ok([visitor, server]
            .iter()
            .try_for_each(|stream| rustix::net::sockopt::set_socket_linger(stream, None))?)
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        let [first, second] = LOOPBACKS;
        match self.connect_to(first).await {
            Ok(server) => Ok(server),
            Err(_) => self.connect_to(second).await,
        }
    }

    async fn connect_to(&self, address: IpAddr) -> io::Result<TcpStream> {
        let cell = self.cell.clone();
        let socket = tokio::task::spawn_blocking(move || cell.socket_for(address)).await??;
        #[expect(clippy::disallowed_methods, reason = "into the cell, on a socket of its own network")]
        TcpSocket::from_std_stream(socket).connect((address, self.number).into()).await
    }
}
