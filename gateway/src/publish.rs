//! Makes ports of the cell's loopback reachable on the host's, for a development server or a login callback.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use cellgate_cell::Inbound;
use cellgate_policy_lang::CellSettings;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::error::{GatewayError, Problem};
use crate::visitors::{Refused, Visitors, require_owner};

/// `localhost` means either, to the visitor and to the server alike.
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const MOST_VISITORS: usize = 256;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

/// Cuts a cell's published ports, visits under way included. Each of those holds a receiver.
#[derive(Clone, Default)]
pub(crate) struct Cutoff(watch::Sender<bool>);

impl Cutoff {
    /// Returns how many visits were open.
    pub(crate) fn cut(&self) -> usize {
        let open = self.0.receiver_count();
        self.0.send_replace(true);
        open
    }

    pub(crate) fn restore(&self) {
        self.0.send_if_modified(std::mem::take);
    }

    pub(crate) fn is_cut(&self) -> bool {
        *self.0.borrow()
    }
}

pub(crate) struct Published {
    doors: JoinSet<()>,
    closing: CancellationToken,
}

impl Published {
    pub(crate) fn open(
        settings: &CellSettings,
        cell: &Inbound,
        visitors: &Visitors,
        cutoff: &Cutoff,
        runtime: &Runtime,
    ) -> Result<Self, GatewayError> {
        let (mut doors, closing) = (JoinSet::new(), CancellationToken::new());
        for (&port, address) in
            settings.publish().iter().flat_map(|port| LOOPBACKS.map(|address| (port, address)))
        {
            match runtime.block_on(TcpListener::bind((address, port))) {
                Ok(listener) => {
                    let door = Door {
                        port,
                        cell: cell.clone(),
                        serves_all_users: settings.publish_to_all_users(),
                        visitors: visitors.clone(),
                        cutoff: cutoff.clone(),
                    };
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
    serves_all_users: bool,
    visitors: Visitors,
    cutoff: Cutoff,
}

impl Door {
    async fn serve(self, listener: TcpListener, closing: CancellationToken) {
        let mut visits = JoinSet::new();
        while let Some(accepted) = closing.run_until_cancelled(listener.accept()).await {
            while visits.try_join_next().is_some() {}
            match accepted {
                Ok((visitor, _)) => {
                    // Until the stream has ended well, closing it is a reset: a broken one must not look complete.
                    let (will_reset, cut) = (visitor.set_zero_linger().is_ok(), self.cutoff.0.subscribe());
                    match self.check(&visitor) {
                        Err(why) => self.visitors.refuse(self.port, why),
                        // No log, no traffic.
                        Ok(())
                            if will_reset
                                && visits.len() < MOST_VISITORS
                                && self.visitors.admit(self.port) =>
                        {
                            visits.spawn(self.clone().relay_until(cut, visitor));
                        }
                        Ok(()) => {}
                    }
                }
                Err(_) => tokio::time::sleep(PAUSE_AFTER_ERROR).await,
            }
        }
        visits.join_all().await;
    }

    fn check(&self, visitor: &TcpStream) -> Result<(), Refused> {
        if self.cutoff.is_cut() {
            return Err(Refused::Revoked);
        }
        if self.serves_all_users { Ok(()) } else { require_owner(visitor) }
    }

    async fn relay_until(self, mut cut: watch::Receiver<bool>, visitor: TcpStream) {
        tokio::select! {
            biased;
            _ = cut.wait_for(|is_cut| *is_cut) => {}
            _ = self.relay(visitor) => {}
        }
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
        TcpSocket::from_std_stream(socket).connect((address, self.port).into()).await
    }
}
