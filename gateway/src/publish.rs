//! Makes ports of the cell's loopback reachable on the host's, for a development server or a login callback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::Inbound;
use cellgate_policy_lang::{CellSettings, Publication};
use parking_lot::Mutex;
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
const MAX_PORTS: usize = 1024;
/// A port that is free for IPv4 may be taken for IPv6.
const TRIES_FOR_A_FREE_PORT: usize = 16;

/// Starts to serve a port of the cell on a listener.
type Serve = Box<dyn Fn(&mut JoinSet<()>, u16, TcpListener) + Send + Sync>;

/// Ports that are bound, and not yet served.
pub(crate) struct PublishedPorts {
    bound: Vec<(Publication, Vec<TcpListener>)>,
    serves_all_users: bool,
}

/// Ports that are being served.
pub(crate) struct Published {
    ports: Mutex<(Vec<Publication>, JoinSet<()>)>,
    serve: Serve,
    closing: CancellationToken,
}

impl PublishedPorts {
    /// Call inside the runtime.
    pub(crate) fn bind(settings: &CellSettings) -> Result<Self, GatewayError> {
        let bound = settings.publish().iter().map(|&wanted| bind(wanted)).collect::<Result<_, _>>()?;
        Ok(Self { bound, serves_all_users: settings.publish_to_all_users() })
    }

    pub(crate) fn serve(self, cell: &Inbound, outlet: &Arc<impl Outlet>) -> Arc<Published> {
        let Self { bound, serves_all_users } = self;
        let (closing, refusals) = (CancellationToken::new(), RefusalLimit::default());
        let (cell, outlet, closed) = (cell.clone(), Arc::clone(outlet), closing.clone());
        let serve: Serve = Box::new(move |tasks, number, listener| {
            let (cell, outlet, refusals) = (cell.clone(), Arc::clone(&outlet), refusals.clone());
            tasks.spawn(
                Arc::new(Port { number, cell, serves_all_users, outlet, refusals })
                    .serve(listener, closed.clone()),
            );
        });
        let mut tasks = JoinSet::new();
        let serve_all = |(port, listeners): (Publication, Vec<TcpListener>)| {
            listeners.into_iter().for_each(|listener| serve(&mut tasks, port.cell, listener));
            port
        };
        let ports = bound.into_iter().map(serve_all).collect();
        Arc::new(Published { ports: Mutex::new((ports, tasks)), serve, closing })
    }
}

impl Published {
    /// Each with the port that it has on the host.
    pub(crate) fn ports(&self) -> Vec<Publication> {
        self.ports.lock().0.clone()
    }

    /// Gives the port that it got. Asking again gives the same. Call inside the runtime.
    pub(crate) fn add(&self, wanted: Publication) -> Result<Publication, GatewayError> {
        let (ports, tasks) = &mut *self.ports.lock();
        let is_same = |port: &&Publication| {
            port.cell == wanted.cell && [0, wanted.cell, port.host].contains(&wanted.host)
        };
        if let Some(port) = ports.iter().find(is_same) {
            return Ok(*port);
        }
        if self.closing.is_cancelled() || ports.len() >= MAX_PORTS {
            let cause = io::Error::other(format!("the cell has ended, or has {MAX_PORTS} published ports"));
            return Err(Problem::Publish { port: wanted.host, cause }.into());
        }
        let (port, listeners) = bind(wanted)?;
        listeners.into_iter().for_each(|listener| (self.serve)(tasks, port.cell, listener));
        ports.push(port);
        Ok(port)
    }

    /// Gives what the cell sent last, such as the page that ends a login, time to arrive.
    pub(crate) async fn close(&self, grace: Duration) {
        self.closing.cancel();
        let tasks = std::mem::take(&mut self.ports.lock().1);
        let _cut_short = tokio::time::timeout(grace, tasks.join_all()).await;
    }
}

/// On the port that was asked for or, if that is taken, on a free one.
fn bind(wanted: Publication) -> Result<(Publication, Vec<TcpListener>), GatewayError> {
    let is_taken =
        |bound: &io::Result<_>| bound.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AddrInUse);
    let mut tries = [wanted.host].into_iter().chain([0; TRIES_FOR_A_FREE_PORT]).map(bind_both);
    let bound = tries.find(|bound| !is_taken(bound)).unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()));
    let (host, listeners) = bound.map_err(|cause| Problem::Publish { port: wanted.host, cause })?;
    Ok((Publication { host, ..wanted }, listeners))
}

fn bind_both(port: u16) -> io::Result<(u16, Vec<TcpListener>)> {
    let [four, six] = LOOPBACKS;
    let first = port::bind((four, port).into())?;
    let port = first.local_addr()?.port();
    match port::bind((six, port).into()) {
        Ok(second) => Ok((port, vec![first, second])),
        Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => Err(cause),
        // The host has no IPv6.
        Err(_) => Ok((port, vec![first])),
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
