//! Hands what a cell's network captures to its outlet: connections, DNS queries and refused packets.

use std::io::{self, ErrorKind::WouldBlock};
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use cellgate_cell::{Capture, DnsSocket, Identity, Network, RefusedDatagrams};
use cellgate_policy_lang::{Host, Origin};
use rustix::net::{SocketFlags, accept_with};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::outlet::Outlet;

const DNS_PORT: u16 = 53;
const MAX_QUERY: usize = 4096;
/// Errors here are shortages, of descriptors above all, that only time cures.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);

pub(crate) struct Intake {
    sources: JoinSet<()>,
    cell_gone: CancellationToken,
    /// In the order in which another process expects them.
    sockets: Vec<Arc<dyn AsFd + Send + Sync>>,
}

impl Intake {
    pub(crate) fn start(
        network: Network,
        identity: &Identity,
        outlet: &Arc<impl Outlet>,
    ) -> io::Result<Self> {
        let mut intake =
            Self { sources: JoinSet::new(), cell_gone: CancellationToken::new(), sockets: Vec::new() };
        intake.watch(network.dns, outlet, false, |socket, outlet| answer(socket, &**outlet))?;
        intake.watch(network.refused, outlet, false, |refused, outlet| record(refused, &**outlet))?;
        for listener in network.listeners {
            let (identity, capture) = (identity.clone(), network.capture);
            intake.watch(listener, outlet, true, move |listener, outlet| {
                accept(listener, capture, &identity, outlet)
            })?;
        }
        for listener in network.forwarded {
            let identity = identity.clone();
            intake.watch(listener, outlet, true, move |listener, outlet| {
                forward(listener, &identity, outlet)
            })?;
        }
        if let Some(dhcp) = network.dhcp {
            intake.watch(dhcp, outlet, false, |socket, _| socket.answer())?;
        }
        Ok(intake)
    }

    /// Takes in what the cell left queued when it ended, so that it too is decided and recorded.
    pub(crate) async fn drain(self) {
        self.cell_gone.cancel();
        self.sources.join_all().await;
    }

    /// Closes the sockets of a cell that goes on running, and might never stop sending.
    pub(crate) async fn close(mut self) {
        self.sources.shutdown().await;
    }

    /// Stops reading, and gives the sockets, in which all that comes waits for another process.
    pub(crate) async fn hand_over(mut self) -> io::Result<Vec<OwnedFd>> {
        self.sources.shutdown().await;
        self.sockets.iter().map(|socket| socket.as_fd().try_clone_to_owned()).collect()
    }

    /// Calls `take_one` whenever the source has something, and after the cell has gone until it has nothing.
    fn watch<S, O: Outlet>(
        &mut self,
        source: S,
        outlet: &Arc<O>,
        is_paced: bool,
        take_one: impl Fn(&S, &Arc<O>) -> io::Result<()> + Send + Sync + 'static,
    ) -> io::Result<()>
    where
        S: AsFd + AsRawFd + Send + Sync + 'static,
    {
        let source = Arc::new(source);
        self.sockets.push(Arc::clone(&source) as _);
        #[expect(
            deprecated,
            reason = "its successor is unsafe; each source owns one descriptor for its whole life"
        )]
        let source = AsyncFd::with_interest(source, Interest::READABLE)?;
        let (cell_gone, outlet) = (self.cell_gone.clone(), Arc::clone(outlet));
        self.sources.spawn(async move {
            let take_one = |source: &Arc<S>| take_one(source, &outlet);
            while let Some(taken) =
                cell_gone.run_until_cancelled(source.async_io(Interest::READABLE, take_one)).await
            {
                if let Err(error) = taken {
                    tracing::warn!(%error, "cannot take in the cell's traffic");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
                // A socket that is never empty must not keep this thread from other cells.
                tokio::task::coop::consume_budget().await;
                if is_paced {
                    cell_gone.run_until_cancelled(outlet.ready()).await;
                }
            }
            while take_one(source.get_ref()).is_ok() {}
        });
        Ok(())
    }
}

fn accept(
    listener: &TcpListener,
    capture: Capture,
    identity: &Identity,
    outlet: &Arc<impl Outlet>,
) -> io::Result<()> {
    let socket = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
    let caller = identity.caller(socket.as_fd());
    let stream = TcpStream::from_std(socket.into())?;
    let dialled = capture.dialled(stream.as_fd())?;
    if dialled.port() == DNS_PORT {
        outlet.dns_connection(stream);
    } else if dialled.ip().to_canonical().is_loopback() {
        // The cell found the listener on its own localhost. That must not be taken for the host's.
        stream.set_zero_linger()?;
    } else {
        let guest = capture.has_guests().then(|| stream.peer_addr().ok()).flatten().map(|peer| peer.ip());
        outlet.connection(guest, caller, dialled, stream);
    }
    Ok(())
}

fn forward(listener: &TcpListener, identity: &Identity, outlet: &Arc<impl Outlet>) -> io::Result<()> {
    let socket = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
    let origin = Origin { host: Host::owner_loopback(), port: listener.local_addr()?.port() };
    outlet.forwarded(identity.caller(socket.as_fd()), origin, TcpStream::from_std(socket.into())?);
    Ok(())
}

fn answer(socket: &DnsSocket, outlet: &impl Outlet) -> io::Result<()> {
    let mut query = [0; MAX_QUERY];
    let (length, asker) = socket.receive(&mut query)?;
    let Some(reply) = query.get(..length).and_then(|query| outlet.dns_query(query)) else { return Ok(()) };
    // A reply that is lost is asked for again. Its error must not read as "no more queries".
    if let Err(error) = socket.reply(&asker, &reply) {
        tracing::debug!(%error, "a DNS reply was not sent");
    }
    Ok(())
}

fn record(refused: &RefusedDatagrams, outlet: &impl Outlet) -> io::Result<()> {
    let datagrams = refused.receive()?;
    if datagrams.is_empty() {
        return Err(WouldBlock.into());
    }
    for datagram in datagrams {
        outlet.refused_datagram(datagram.guest, datagram.caller, datagram.destination);
    }
    Ok(())
}
