//! Makes ports of the cell's loopback reachable on the host's, for a development server or a login callback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::Inbound;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::error::{GatewayError, Problem};

/// `localhost` means either, to the visitor and to the server alike.
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const MOST_VISITORS: usize = 256;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// Records a visit to a port. False if it could not.
pub(crate) type RecordVisit = Arc<dyn Fn(u16) -> bool + Send + Sync>;

pub(crate) struct Published {
    doors: JoinSet<()>,
    closing: CancellationToken,
}

impl Published {
    pub(crate) fn open(
        ports: &[u16],
        cell: &Inbound,
        record: &RecordVisit,
        runtime: &Runtime,
    ) -> Result<Self, GatewayError> {
        let (mut doors, closing) = (JoinSet::new(), CancellationToken::new());
        for (&port, address) in ports.iter().flat_map(|port| LOOPBACKS.map(|address| (port, address))) {
            match runtime.block_on(TcpListener::bind((address, port))) {
                Ok(listener) => {
                    let door = Door { port, cell: cell.clone(), record: Arc::clone(record) };
                    doors.spawn_on(door.serve(listener, closing.clone()), runtime.handle());
                }
                // The host has no IPv6.
                Err(cause) if address.is_ipv6() && cause.kind() != io::ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Problem::Publish { port, cause }.into()),
            }
        }
        Ok(Self { doors, closing })
    }

    /// Gives what the cell sent last, such as the page that ends a login, time to arrive.
    pub(crate) async fn close(self, grace: Duration) {
        self.closing.cancel();
        let _cut_short = tokio::time::timeout(grace, self.doors.join_all()).await;
    }
}

#[derive(Clone)]
struct Door {
    port: u16,
    cell: Inbound,
    record: RecordVisit,
}

impl Door {
    async fn serve(self, listener: TcpListener, closing: CancellationToken) {
        let mut visits = JoinSet::new();
        while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
            while visits.try_join_next().is_some() {}
            match accepted {
                // No log, no traffic.
                Ok((visitor, _)) if visits.len() < MOST_VISITORS && (self.record)(self.port) => {
                    visits.spawn(self.clone().relay(visitor));
                }
                Ok(_) => {}
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            }
        }
        visits.join_all().await;
    }

    async fn relay(self, mut visitor: TcpStream) -> io::Result<()> {
        // Until the stream has ended well, closing it is a reset: a broken one must not look complete.
        visitor.set_zero_linger()?;
        let mut server = self.connect().await?;
        [&visitor, &server].iter().try_for_each(|stream| stream.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut visitor, &mut server).await?;
        Ok(rustix::net::sockopt::set_socket_linger(&visitor, None)?)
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
        TcpSocket::from_std_stream(socket).connect((address, self.port).into()).await
    }
}
